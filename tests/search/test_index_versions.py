"""An index that another version of tlstore built."""

import shutil

import pytest

import tlstore
from tests.format import sample
from tests.maintenance.files import found, sql, stored_bytes
from tests.messages import user

OTHER_VERSIONS = {
    "0.1.0": "DROP TABLE search_state; INSERT INTO search_marks VALUES (0, 0, 1000, 0, 0)",
    "0.1.0, after it dropped a newer index": "INSERT INTO search_marks VALUES (0, 0, 1000, 0, 0)",
    "before today's secrets were masked": "UPDATE search_state SET version = 3",
    "later": "UPDATE search_state SET version = version + 1",
}


@pytest.fixture(params=OTHER_VERSIONS)
def outdated(request, path):
    """A store whose index lacks a message, and holds a word that no message has."""
    with tlstore.open(path, durability="process") as repo:
        repo.durable("a").append([user("walrus")])
        repo.search("walrus")
    stray = "INSERT INTO search (search) VALUES ('delete-all'); INSERT INTO search VALUES ('zqcanary')"
    sql(path, f"PRAGMA secure_delete = ON; {stray}; {OTHER_VERSIONS[request.param]}")
    assert b"zqcanary" in stored_bytes(path)
    return path


def test_an_index_of_another_version_is_neither_searched_nor_reported_when_readonly(outdated):
    with tlstore.open(outdated, readonly=True) as reader:
        assert (found(reader, "walrus"), found(reader, "zqcanary"), reader.check()) == (["a"], [], [])


@pytest.mark.parametrize("call", ["search", "delete", "scrub"])
def test_an_index_of_another_version_is_removed_with_all_its_text(outdated, call):
    with tlstore.open(outdated) as repo:
        getattr(repo, call)("nothing")
        assert repo.check() == []
    assert b"zqcanary" not in stored_bytes(outdated)
    with tlstore.open(outdated) as repo:
        assert (found(repo, "walrus"), repo.check()) == (["a"], [])


def test_the_index_in_a_released_file_gives_the_same_hits_before_and_after_its_rebuild(path):
    shutil.copyfile(sample.FOLDER / "format-1.db", path)
    with tlstore.open(path) as repo, tlstore.open(path, readonly=True) as reader:
        assert reader.check() == []
        assert sorted(reader.search("zebra")) == sorted(repo.search("zebra")) != []
        assert reader.check() == []
