PYTHON ?= python3
NATIVE := pyproject.toml setup.py $(shell find tlstore -name '*.pyx' -o -name '*.pxi' -o -name '*.pxd')

.PHONY: demo docs test test-ui lint bench stress asan wheel test-windows check-macos check-frozen clean

demo: .venv-demo/installed
	.venv-demo/bin/tlstore demo

docs: .venv/installed
	.venv/bin/python docs/reference.py docs/api.md

test: .venv/installed
	.venv/bin/pytest $(ARGS)

test-ui: .venv/installed
	.venv/bin/pytest tests/ui/browser $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/python -m mypy.stubtest --ignore-missing-stub $$(find tlstore -name '*.pyi' | sed 's/\.pyi$$//; s,/,.,g')
	.venv/bin/lint-imports

bench: .venv/installed
	.venv/bin/pytest benchmarks -q --timeout=0 --benchmark-quiet $(ARGS)

stress: .venv/installed
	.venv/bin/python -m tests.stress.damage 2000
	.venv/bin/python -m tests.stress.workers
	TLSTORE_EXAMPLES=200 .venv/bin/pytest -q --timeout=0 tests/scheduling/test_queue_model.py tests/control/test_machine.py
	.venv/bin/python -m tests.robustness.churn 1000000
	.venv/bin/python -m tests.maintenance.every_format
	.venv/bin/python -m tests.stress $(ARGS)

asan: .venv/installed
	bash .ci/asan

test-windows: .venv/installed
	bash .ci/windows $(ARGS)

check-macos: .venv/installed
	bash .ci/macos $(ARGS)

check-frozen:
	PYTHON=$(PYTHON) bash .ci/frozen $(ARGS)

wheel: .venv/installed
	rm -rf dist
	.venv/bin/python -m build

clean:
	rm -rf .venv .venv-demo build dist *.egg-info
	find tlstore \( -name '*.so' -o -name '*.pyd' \) -delete

.venv-demo/installed: $(NATIVE)
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/installed: $(NATIVE)
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@
