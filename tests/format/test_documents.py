"""A `Session.to_dict()` document of each release keeps loading and saving.

`session-N.json` is what a release wrote for `edited(repo)` on a copy of `format-1.db`, and `session-1.pickle` is a
snapshot that 0.1.0 pickled. They never change.
"""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import tlstore
from tests.format.freeze import edited
from tlstore.model import header

FOLDER = Path(__file__).parent


@pytest.fixture
def repo(path):
    shutil.copyfile(FOLDER / "format-1.db", path)
    with tlstore.open(path) as repository:
        yield repository


@pytest.fixture(params=[*sorted(file.name for file in FOLDER.glob("session-*.json")), "present"])
def document(request, repo):
    if request.param == "present":
        return json.loads(json.dumps(edited(repo).to_dict()))
    return json.loads((FOLDER / request.param).read_text(encoding="utf-8"))


def test_a_restored_document_shows_every_field_of_its_snapshot(repo, document):
    restored, expected = tlstore.Session.from_dict(document), edited(repo)
    fields = [name for name in dir(expected) if name[0] != "_" and not callable(getattr(expected, name))]
    assert {"title_version", "questions", "archives"} < set(fields)
    for name in set(fields) - {"messages"}:
        assert getattr(restored, name) == getattr(expected, name), name
    assert [(m.id, m.archived, m.to_dict()) for m in restored.messages] == [
        (m.id, m.archived, m.to_dict()) for m in expected.messages
    ]


def test_a_restored_document_saves_its_changes_over_later_ones(repo, document):
    title = repo.load("chat").title
    repo.rename("chat", None)
    repo.rename("chat", title, generated=True)  # A run's save never replaces a person's title.
    with repo.acquire("chat", "worker") as run:
        run.durable("chat").append([{"role": "user", "content": "meanwhile"}])
        run.update("chat", lambda session: session.metadata.update(other=2))
        run.save(tlstore.Session.from_dict(document))
    saved = repo.load("chat", cached=False)
    assert [m.text for m in saved.messages[6:]] == [
        "inserted",
        "unsaved edit",
        "a rare zebra",
        "meanwhile",
        "unsaved message",
    ]
    assert (saved.title, saved.metadata["added"], saved.metadata["other"]) == ("Unsaved title", 1, 2)
    assert repo.check() == []


def test_a_new_header_column_neither_enters_a_document_nor_is_needed_in_one(repo, document, monkeypatch):
    session = edited(repo)
    monkeypatch.setattr(header, "COLUMNS", (*header.COLUMNS, "later"))
    monkeypatch.setattr(header.Header, "later", 0, raising=False)
    assert not {"later", "sid", "message_count", "run_id"} & session.to_dict()["base"]["header"].keys()
    assert tlstore.Session.from_dict(document).revision == session.revision
    document["base"]["header"]["unknown"] = 1
    assert tlstore.Session.from_dict(document).revision == session.revision


def test_a_snapshot_that_the_first_release_pickled_keeps_its_base_and_its_changes():
    session = pickle.loads(Path(__file__).with_name("session-1.pickle").read_bytes())
    for copy in (session, pickle.loads(pickle.dumps(session))):
        assert (copy.id, copy.revision, copy.title, copy.messages[0].text) == ("a", 2, "t", "x")


def test_a_document_of_a_newer_version_asks_for_an_upgrade(repo):
    newer = {"id": "chat", "version": edited(repo).to_dict()["version"] + 1, "messages": "in another shape"}
    with pytest.raises(tlstore.Unsupported, match=r"session 'chat' has version 3.*upgrade tlstore"):
        tlstore.Session.from_dict(newer)


def test_a_document_whose_version_is_not_a_number_is_refused(document):
    with pytest.raises(tlstore.InvalidInput, match="not the result of"):
        tlstore.Session.from_dict(document | {"version": "2"})
