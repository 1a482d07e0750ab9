"""The index that a read-only repository keeps for itself."""

import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import tlstore
from tests.format import sample
from tests.maintenance.files import churn, found, sql
from tests.messages import user
from tests.systems import needs_fork
from tlstore.search import index


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(index, "BATCH_ROWS", 24)


@pytest.fixture
def reads(monkeypatch):
    """A function that tells how many messages have been indexed or scanned since it was last called."""
    counts, next_step = [], index.next_step

    def counted(*arguments):
        counts.append(len((step := next_step(*arguments)).bodies))
        return step

    def taken():
        total, counts[:] = sum(counts), []
        return total

    monkeypatch.setattr(index, "next_step", counted)
    return taken


def fill(repo):
    repo.durable("a").append([user("filler")] * 99 + [user("walrus")])


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


@pytest.mark.parametrize("state", ["open", "closed", "backup", "restored", "only a log"])
def test_the_second_search_builds_it_and_changes_no_file(repo, path, tmp_path, reads, state):
    fill(repo)
    if state == "backup":
        repo.backup(path := tmp_path / "backup")
    elif state == "restored":
        repo.backup(tmp_path / "backup")
        tlstore.restore(tmp_path / "backup", path := tmp_path / "restored")
    elif state == "only a log":
        for suffix in ("", "-wal"):
            shutil.copyfile(f"{path}{suffix}", tmp_path / f"copy{suffix}")
        path = tmp_path / "copy"
    if state != "open":
        repo.close()
    before = state == "open" or files_in(tmp_path)
    with tlstore.open(path, readonly=True) as reader:
        assert (found(reader, "walrus"), reads(), reader._access.database.sidecar.tx) == (["a"], 100, None)
        assert [(found(reader, "walrus"), reads()) for _ in range(3)] == [(["a"], 100), (["a"], 0), (["a"], 0)]
        assert not reader.stats().search_indexed
        assert state == "open" or files_in(tmp_path) == before


@pytest.mark.parametrize("from_backup", [False, True])
def test_it_keeps_no_writer_out_and_reads_only_what_one_adds(repo, path, tmp_path, reads, from_backup):
    fill(repo)
    if from_backup:
        repo.backup(path := tmp_path / "backup")
    repo.close()
    with tlstore.open(path, readonly=True) as reader:
        reader.update_search_index()
        with tlstore.open(path, timeout=1) as writer:
            writer.durable("b").append([user("walrus")])
            reads()
            assert (sorted(found(reader, "walrus")), reads()) == (["a", "b"], 101 if from_backup else 1)
            writer.delete("a")
            assert found(reader, "walrus") == ["b"]


def test_it_starts_from_the_stores_own_index(repo, path, reads):
    fill(repo)
    repo.update_search_index()
    assert (reads(), repo.stats().search_indexed) == (100, True)
    with tlstore.open(path, readonly=True) as reader:
        reader.update_search_index()
        assert reader._access.database.sidecar.tx is None
        repo.durable("b").append([user("walrus")])
        assert [(sorted(found(reader, "walrus")), reads()) for _ in range(2)] == [(["a", "b"], 1), (["a", "b"], 0)]


@pytest.mark.parametrize("damage", ["DELETE FROM search_state", "UPDATE search_data SET block = x'ffff' WHERE id > 10"])
def test_it_takes_the_place_of_a_damaged_index(repo, path, reads, damage):
    fill(repo)
    repo.search("walrus")
    repo.close()
    sql(path, damage)
    with tlstore.open(path, readonly=True) as reader:
        assert [found(reader, "walrus") for _ in range(3)] == [["a"]] * 3
        reads()
        assert (found(reader, "walrus"), reads()) == (["a"], 0)


@pytest.mark.parametrize("seed", range(4))
def test_it_agrees_with_a_scan_through_every_kind_of_change(repo, path, seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr("tlstore.search.stale._ALWAYS_IN_PLACE_BYTES", 0)  # A removal then drops the index.
    churn(repo, seed, sessions=3, steps=60)
    with tlstore.open(path, readonly=True) as reader:
        reader.update_search_index()
        for step, id in enumerate(["s0", "s1", "s2"]):
            session = repo.load(id)
            session.messages[::2] = [old.replace(content=f"shared w{step}") for old in session.messages[::2]]
            session.messages += [user("shared") for _ in range(30)]
            repo.save(session)
            if step:
                repo.delete("new")
                repo.branch(id, before=repo.load(id).messages[-5].id)
            repo.durable("new").append([user(f"shared w{step}")] * 3)
            for query, options in [("shared", {}), ("w0", {}), ("sha", {"partial": True, "set_aside": True})]:
                with tlstore.open(path, readonly=True) as fresh:
                    expected = sorted(fresh.search(query, limit=999, **options))
                assert sorted(reader.search(query, limit=999, **options)) == expected != []
        assert not reader._access.database.sidecar.is_new and reader._access.database.sidecar.tx is not None


def test_it_forgets_what_a_restore_took_back(repo, path, tmp_path):
    fill(repo)
    repo.backup(tmp_path / "backup")
    repo.durable("a").append([user("later")])
    with tlstore.open(path, readonly=True) as reader:
        reader.update_search_index()
        with closing(sqlite3.connect(tmp_path / "backup")) as old, closing(sqlite3.connect(path)) as live:
            old.backup(live)
        repo.durable("a").append([user("instead")])
        assert (found(reader, "later"), found(reader, "instead")) == ([], ["a"])


def test_a_failure_of_its_file_costs_no_result(repo, path):
    fill(repo)
    with tlstore.open(path, readonly=True) as reader:
        reader.update_search_index()
        reader._access.database.sidecar.tx.rows("PRAGMA max_page_count = 1")  # As if the disk were full.
        repo.durable("b").append([user(" ".join(f"w{n}" for n in range(5000)) + " walrus")])
        assert (sorted(found(reader, "walrus")), reader._access.database.sidecar.tx) == (["a", "b"], None)


def test_a_store_of_format_1_has_one_too(path, reads):
    shutil.copyfile(sample.FOLDER / "format-1.db", path)
    with tlstore.open(path, readonly=True) as reader:
        expected = sorted(reader.search("zebra"))
        reader.update_search_index()
        reads()
        assert (sorted(reader.search("zebra")), reads()) == (expected, 0)
        with tlstore.open(path) as writer:
            writer.durable("new")
            with writer.acquire("new", "run") as run:
                run.durable("new").append([user("zebra")])
            assert len(reader.search("zebra")) == len(expected) + 1 > 1


def test_a_later_page_does_not_build_it(repo, path, reads):
    fill(repo)
    with tlstore.open(path, readonly=True) as reader:
        first = reader.search("filler", limit=50)
        rest = reader.search("filler", cursor=tlstore.SearchHit(*first[-1]), limit=50)
        assert (len({*first, *rest}), reader._access.database.sidecar.tx) == (99, None)


def test_threads_share_one(repo, path, reads):
    fill(repo)
    with tlstore.open(path, readonly=True) as reader, ThreadPoolExecutor(4) as pool:
        reader.search("walrus")
        assert list(pool.map(found, [reader] * 12, ["walrus"] * 12)) == [["a"]] * 12
        assert reads() == 200


@needs_fork
def test_parent_and_child_of_a_fork_each_have_their_own(repo, path):
    fill(repo)
    with tlstore.open(path, readonly=True) as reader:
        reader.update_search_index()
        repo.durable("b").append([user("seal")])
        if not (child := os.fork()):
            try:
                os._exit(found(reader, "seal") != ["b"])
            finally:
                os._exit(2)
        assert (os.waitpid(child, 0)[1], found(reader, "seal"), found(reader, "walrus")) == (0, ["b"], ["a"])


def test_updating_is_refused_inside_a_transaction(repo):
    with repo.transaction(), pytest.raises(tlstore.InvalidInput, match="inside a transaction"):
        repo.update_search_index()
