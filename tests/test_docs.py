"""The manual's examples run, and its links lead somewhere."""

import builtins
import contextlib
import pathlib
import re
import shutil
import subprocess
import sys
import types
import typing
from pathlib import Path

import pytest

import tlstore

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = ROOT / "docs" / "api.md"
FIRST_RELEASE = "7f204c7"
FIRST_RELEASE_PAGES = [
    "README.md",
    "docs/cli.md",
    "docs/concurrency.md",
    "docs/durability.md",
    "docs/frameworks.md",
    "docs/guide.md",
]

RUNNER = """
import ast, asyncio, inspect, sys
code = compile(sys.stdin.read(), sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
outcome = eval(code, {"__name__": "__main__"})
if inspect.iscoroutine(outcome):
    asyncio.run(outcome)
"""


def read(page):
    return page.read_text(encoding="utf-8")


def examples(text):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


def run_examples(text, name, folder):
    command = [sys.executable, "-c", RUNNER, name]
    done = subprocess.run(command, input=examples(text), cwd=folder, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if examples(read(page))], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    run_examples(read(page), page.name, tmp_path)


@pytest.mark.parametrize("name", FIRST_RELEASE_PAGES)
def test_the_examples_of_the_first_release_still_run(name, tmp_path):
    command = ["git", "show", f"{FIRST_RELEASE}:{name}"]
    if not shutil.which("git") or (shown := subprocess.run(command, cwd=ROOT, capture_output=True)).returncode:
        pytest.skip("it needs git and the project's history")
    assert examples(shown.stdout.decode())
    run_examples(shown.stdout.decode(), name, tmp_path)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", read(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / (name or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in read(PAGES[0])] == []


def test_the_api_reference_has_every_public_name(repo):
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"```pyi(.*?)```", read(REFERENCE), re.DOTALL))))
    session = repo.create("chat")
    with repo.acquire("chat", "run") as run:
        things = [repo, run, repo.durable("chat"), session, tlstore.Message({})]
        things += [value for name, value in vars(repo).items() if not name.startswith("_")]
        names = {name for thing in things for name in dir(thing) if not name.startswith("_")}
    for name in tlstore.__all__:
        names |= {name, *getattr(getattr(tlstore, name), "_fields", ())}
    assert names - documented == set()


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    page = tmp_path_factory.mktemp("reference") / "api.md"
    subprocess.run([sys.executable, ROOT / "docs" / "reference.py", page], check=True)
    return read(page)


def test_the_api_reference_explains_every_type_in_its_signatures(generated):
    signatures = "\n".join(re.findall(r"```pyi(.*?)```", generated, re.DOTALL))
    used = set(re.findall(r"(?<![\w.])[A-Z][a-z]\w+", signatures))
    explained = set(re.findall(r"^(?:class )?(\w+)", signatures, re.MULTILINE))
    standard = {name for module in (builtins, contextlib, pathlib, types, typing) for name in dir(module)}
    assert used - explained - standard == set()


def test_the_api_reference_is_current(generated):
    assert read(REFERENCE) == generated, "run `make docs`"
