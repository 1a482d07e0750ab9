"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import tlstore

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

RUNNER = """
import ast, asyncio, inspect, sys
code = compile(sys.stdin.read(), sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
outcome = eval(code, {"__name__": "__main__"})
if inspect.iscoroutine(outcome):
    asyncio.run(outcome)
"""


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    command = [sys.executable, "-c", RUNNER, page.name]
    done = subprocess.run(command, input=examples(page), cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_api_page_has_every_public_name(repo):
    documented = set(re.findall(r"`(?:tlstore)?\.?(\w+)", (ROOT / "docs" / "api.md").read_text(encoding="utf-8")))
    session = repo.create("chat")
    with repo.acquire("chat", "run") as run:
        things = [repo, run, repo.durable("chat"), session, tlstore.Message({})]
        things += [value for name, value in vars(repo).items() if name not in ("_access", "persistence")]
        names = {name for thing in things for name in dir(thing) if not name.startswith("_")}
    for name in tlstore.__all__:
        exported = getattr(tlstore, name)
        if not (isinstance(exported, type) and issubclass(exported, tlstore.Error)):
            names |= {name, *getattr(exported, "_fields", ())}
    assert names - documented == set()
