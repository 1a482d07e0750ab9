"""Rules about the source that import-linter cannot state, since it sees no attributes."""

import ast
import re
from pathlib import Path

import pytest

import tlstore
from tlstore.adapters import interface
from tlstore.transaction.records import SessionRecords

PACKAGE = Path(tlstore.__file__).parent
ADAPTERS = sorted(path for path in (PACKAGE / "adapters").rglob("*.py") if "interface" not in path.parts)
INTERFACE_CLASSES = interface.Backend, interface.StoreTx, interface.StoredSession, SessionRecords


def foreign_attributes(path):
    """The attribute names that a module reads on anything but `self`."""
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    return {n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", None) != "self"}


@pytest.fixture(scope="module")
def documented():
    page = (Path(__file__).parents[1] / "docs" / "adapters.md").read_text(encoding="utf-8")
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", page))))


def test_the_adapter_page_has_every_name_of_the_interface(documented):
    own = {name for cls in INTERFACE_CLASSES for name in vars(cls) if not name.startswith("_")}
    own -= {"tx", "check_lease", "allow"}  # private to `SessionTx`, and overridden only to add checks
    assert {*interface.__all__, *own} - documented == set()


@pytest.mark.parametrize("path", ADAPTERS, ids=lambda path: path.relative_to(PACKAGE).as_posix())
def test_an_adapter_uses_no_undocumented_attribute_of_the_interface(path, documented):
    # These also name a dict's method and the adapters' own attributes.
    names = {name for cls in INTERFACE_CLASSES for name in dir(cls) if not name.startswith("__")} - {
        "update",
        "fields",
        "delta",
    }
    assert foreign_attributes(path) & {*names, "_access", "_sessions"} - documented == set()


def test_only_the_model_and_the_merge_read_a_messages_private_fields():
    private = {"_body", "_born", "_archived", "_summary", "_with", "_fill", "_needs_stdlib_json"}
    users = {
        path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py") if foreign_attributes(path) & private
    }
    assert {name for name in users if not name.startswith("model/")} <= {
        "storage/tables/editor.py",
        "storage/tables/messages.py",
        "transcript/merging.py",
        "transcript/rewrites.py",
    }


def test_only_these_modules_make_a_plain_lock():
    """Each takes it on a thread that gets no Ctrl-C, or as a one-way signal. Others need `OwnedLock` on Python 3.14."""
    plain = re.compile(r"\b(threading|_thread)\.(R?Lock|allocate_lock|Condition|Event|\w*Semaphore)\(")
    makers = [path for path in PACKAGE.rglob("*.py") if plain.search(path.read_text(encoding="utf-8"))]
    assert {path.relative_to(PACKAGE).as_posix() for path in makers} == {
        "adapters/claude_agent.py",
        "scheduling/polling.py",
        "storage/engine/groups.py",
    }
