"""Text that any call removed leaves the files by the next purge or close, and never enters a backup."""

import asyncio

import pytest

import tlstore
from tests.maintenance import removals
from tests.maintenance.files import found, sql, stored_bytes
from tests.messages import user
from tlstore.search import erasing, index
from tlstore.storage.tables import detached
from tlstore.transaction import rewinding


@pytest.mark.parametrize("seed", range(8))
def test_after_random_writes_and_removals_no_removed_text_is_in_the_files(tmp_path, seed):
    faults, checks = removals.run(tmp_path, seed)
    assert (faults, checks > 0) == ([], True)


@pytest.mark.parametrize("purge", ["delete", "erase", "scrub", "close"])
def test_cleared_text_leaves_the_index_and_the_wal_while_another_repository_is_open(repo, path, purge):
    from tlstore.adapters.openai_agents import TLStoreSession

    repo.durable("kept").append([user("walrus")])
    with tlstore.open(path) as other:
        session = TLStoreSession("a", other)
        asyncio.run(session.add_items([user("zqcanary")]))
        assert found(other, "zqcanary") == ["a"]
        asyncio.run(session.clear_session())
        other.close() if purge == "close" else getattr(other, purge)("nobody")
        assert b"zqcanary" not in stored_bytes(path)
    assert (repo.stats().search_indexed, found(repo, "walrus"), repo.check()) == (True, ["kept"], [])


@pytest.mark.parametrize("purge", ["delete", "close", "backup"])
@pytest.mark.parametrize("removal", ["rewind", "delete"])
def test_the_rest_of_a_long_removal_that_was_cut_short_goes_too(repo, path, tmp_path, removal, purge, monkeypatch):
    repo.durable("kept").append([user("walrus")])
    ids = repo.durable("a").append([user("zqcanary")] * 30).entry_ids
    repo.search("anything")
    with monkeypatch.context() as patch:  # As if the process died after the first transaction.
        patch.setattr(rewinding, "STEP", 7)
        patch.setattr(rewinding, "_finish_if_possible", lambda *_: None)
        patch.setattr(detached, "_SWEEP_SECONDS", -1)
        patch.setattr("tlstore.maintenance.delete.purge", lambda _: None)
        repo.rewind("a", before=ids[0]) if removal == "rewind" else repo.delete("a")
    assert sql(path, "SELECT count(*) FROM messages") > [(1,)]
    with tlstore.open(path, readonly=purge == "backup") as other:
        if purge == "backup":
            other.backup(path := tmp_path / "copy")
        else:
            other.close() if purge == "close" else other.delete("nobody")
        assert b"zqcanary" not in stored_bytes(path)
    with tlstore.open(path) as after:
        assert (after.check(), found(after, "walrus"), after.stats().messages) == ([], ["kept"], 1)


def test_a_close_neither_indexes_new_messages_nor_erases_archived_ones(repo, path, monkeypatch):
    repo.durable("a").append([user("walrus"), user("seal")])
    repo.search("anything")
    session = repo.load("a")
    staged = session.copy()
    staged.archive(through=session.messages[0].id, summary="recap")
    repo.checkpoint_retrieval_window(session, staged)
    with monkeypatch.context() as patch:
        patch.setattr(index.IndexBatch, "texts", lambda _: pytest.fail("indexed"))
        patch.setattr(erasing, "_padded", lambda *_: pytest.fail("erased"))
        repo.close()
    with tlstore.open(path) as reopened:
        assert found(reopened, "walrus") == found(reopened, "recap") == ["a"]


def test_a_segment_that_an_unfinished_merge_has_used_up_keeps_no_deleted_word(repo, path):
    repo.durable("gone").append([user("azqcanary")])
    for part in range(3):
        repo.search("anything")
        repo.durable("kept").append([user(" ".join(f"w{part}x{number}" for number in range(2000)))])
    repo.search("anything")
    sql(path, "PRAGMA secure_delete = ON; INSERT INTO search (search, rank) VALUES ('usermerge', 4), ('merge', 2)")
    sql(path, "INSERT INTO search (search, rank) VALUES ('usermerge', 16)")
    assert repo.delete("gone").residue is None
    assert (b"zqcanary" in stored_bytes(path), repo.stats().search_indexed, repo.check()) == (False, True, [])


def test_no_page_of_the_index_stays_filed_under_a_deleted_word(repo, path):
    repo.durable("kept").append([user(" ".join(f"w{number}kept" for number in range(500)))])
    repo.durable("gone").append([user(" ".join(f"w{n}zqcanary{end}" for n in range(500))) for end in "abcde"])
    repo.search("anything")
    assert any(b"zqcanary" in key for (key,) in sql(path, "SELECT CAST(term AS BLOB) FROM search_idx"))
    assert repo.delete("gone").residue is None
    assert (b"zqcanary" in stored_bytes(path), repo.stats().search_indexed, repo.check()) == (False, True, [])
    assert all(found(repo, f"w{number}kept") == ["kept"] for number in range(500))


def test_no_delete_of_a_large_session_leaves_a_word_for_the_next(repo, path):
    for word, count in ("azqcanary", 5000), ("bzqcanary", 300):
        repo.durable("s").append([user(f"{word} hello {number % 50}") for number in range(count)])
        repo.search("anything")
        assert repo.delete("s").residue is None
        assert b"zqcanary" not in stored_bytes(path)
