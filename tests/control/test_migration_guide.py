import functools
import inspect
import re
from pathlib import Path

import pytest

import tlstore

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs" / "bamboo-and-talos.md").read_text(encoding="utf-8")
SECTIONS = {
    "bamboo-session-repository": "Bamboo's SessionRepository",
    "bamboo-runtime-session-persistence": "Bamboo's RuntimeSessionPersistence",
    "talos-durable-session": "Talos's DurableSession",
}
OURS = re.compile(r"`(tlstore|repo|run|chat|session|port)\.([\w.]+)(\(.*?\))?`")


def mapped(title):
    """The methods that a section's tables map to a name of ours."""
    section = GUIDE.split(f"\n## {title}\n")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \| (.*?) \|", section, re.MULTILINE)
    return {name for theirs, ours in cells if OURS.search(ours) for name in re.findall(r"`(\w+)`", theirs)}


def test_each_name_and_keyword_in_the_guide_exists(store):
    names = OURS.findall(GUIDE)
    assert len(names) > 70
    with store.acquire("s", "run") as run:
        owners = {"tlstore": tlstore, "repo": store, "run": run, "port": tlstore.RuntimeSessionPersistence}
        owners |= {"chat": store.durable("s"), "session": store.load("s")}
        for owner, dotted, arguments in names:
            found = functools.reduce(getattr, dotted.split("."), owners[owner])
            for keyword in re.findall(r"(\w+)=", arguments):
                assert keyword in inspect.signature(found).parameters


def test_the_guide_lists_exactly_the_ports_methods():
    methods = {name for name in vars(tlstore.RuntimeSessionPersistence) if not name.startswith("_")}
    assert mapped("Bamboo's RuntimeSessionPersistence") == methods


@pytest.mark.parametrize("page", SECTIONS)
def test_the_migration_guide_maps_every_method_of_the_original(page):
    file = ROOT.parent / "shared" / "reference" / f"{page}.txt"
    if not file.exists():
        pytest.skip("the original's API pages are not part of the project")
    # The trait's page is older than the repository's, which shows two more of its methods.
    later = {"save_finalized_runtime_session", "load_runtime_admission_snapshot"} if "persistence" in page else set()
    assert mapped(SECTIONS[page]) == set(re.findall(r"\bfn (\w+)", file.read_text(encoding="utf-8"))) | later
