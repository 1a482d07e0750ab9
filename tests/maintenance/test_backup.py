import os
import threading

import apsw
import pytest

import tlstore
from tests.maintenance.files import found, sql, stored_bytes
from tests.messages import user
from tests.systems import is_private
from tlstore.storage import backups
from tlstore.storage.tables import detached
from tlstore.transaction import staging


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "copies").mkdir()
    return tmp_path / "copies"


def test_a_backup_is_consistent_and_private_while_another_process_writes(repo, path, folder, spawn):
    source = """
        import itertools, sys, tlstore
        repo = tlstore.open(sys.argv[1], durability="process")
        for number in itertools.count():
            with repo.transaction():
                for id in "ab":
                    repo.durable(id).append([{"role": "user", "content": "walrus " * 50}])
            if number == 20:
                print("writing")
    """
    assert spawn(source, path).stdout.readline() == "writing\n"
    repo.backup(folder / "copy.db")
    assert os.listdir(folder) == ["copy.db"]
    assert is_private(folder / "copy.db")
    with tlstore.open(folder / "copy.db") as copy:
        assert len(copy.load("a").messages) == len(copy.load("b").messages) > 20
        assert copy.check() == []


def test_a_store_in_memory_and_a_readonly_one_can_be_copied(folder):
    with tlstore.open(":memory:") as repo:
        repo.durable("a").append([user("walrus")])
        repo.search("walrus")
        repo.backup(folder / "first.db")
    with tlstore.open(folder / "first.db", readonly=True) as first:
        first.backup(folder / "second.db")
    with tlstore.open(folder / "second.db") as second:
        assert found(second, "walrus") == ["a"]
        assert second.delete("a").residue is None


def test_a_backup_holds_no_removed_text(repo, chat, path, folder, spawn):
    chat.append([user("walrus"), user("zyzzyva")])
    repo.search("zyzzyva")
    chat.pop()
    careless = "PRAGMA secure_delete = OFF; CREATE TABLE t AS SELECT printf('%.*c', 9000, 'q'); DROP TABLE t"
    assert not spawn(
        "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])", path, careless
    ).wait()
    repo.backup(folder / "copy.db")
    copied = (folder / "copy.db").read_bytes()
    assert b"zyzzyva" not in copied
    assert b"q" * 100 not in copied
    with tlstore.open(folder / "copy.db") as copy:
        assert found(copy, "walrus") == ["s"]


def test_a_backup_leaves_out_the_rows_of_an_unfinished_delete(repo, chat, path, folder, monkeypatch):
    chat.append([user("zyzzyva"), user("zyzzyva " * 1000)])
    with monkeypatch.context() as patch:
        patch.setattr(detached, "_SWEEP_SECONDS", -1)
        patch.setattr(staging, "sweep", lambda _: None)
        repo.delete("s")
    assert b"zyzzyva" in path.read_bytes()
    repo.backup(folder / "copy.db")
    assert b"zyzzyva" not in (folder / "copy.db").read_bytes()
    with tlstore.open(folder / "copy.db") as copy:
        assert copy.check() == []


def test_a_backup_never_overwrites(repo, path, folder, monkeypatch):
    (folder / "taken").write_text("mine")
    (folder / "stale-wal").write_text("log")
    for target in (folder / "taken", folder / "stale", path):
        with pytest.raises(tlstore.Conflict):
            repo.backup(target)
    monkeypatch.setattr(backups, "finish", lambda *_: (folder / "raced").write_text("mine"))
    with pytest.raises(tlstore.Conflict):
        repo.backup(folder / "raced")
    assert {file.name: file.read_text() for file in folder.iterdir()} == {
        "taken": "mine",
        "stale-wal": "log",
        "raced": "mine",
    }


def test_backup_refuses_bad_targets(repo, path, folder):
    for target in (None, "", ":memory:", f"{path}-journal"):
        with pytest.raises(tlstore.InvalidInput):
            repo.backup(target)
    with pytest.raises(tlstore.NotFound):
        repo.backup(folder / "missing" / "copy.db")
    with repo.transaction(), pytest.raises(tlstore.InvalidInput):
        repo.backup(folder / "copy.db")


@pytest.mark.parametrize(
    ("fault", "raised"), [(apsw.FullError, tlstore.StorageError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_a_failed_backup_leaves_no_file(repo, folder, monkeypatch, fault, raised):
    def fail(tx, target, copy=backups.copy_to):
        copy(tx, target)
        raise fault

    monkeypatch.setattr(backups, "copy_to", fail)
    with pytest.raises(raised):
        repo.backup(folder / "copy.db")
    assert os.listdir(folder) == []


def test_stats_count_what_is_stored(repo, path):
    assert repo.stats()[:8] == (0,) * 8
    repo.durable("a").append([user("short"), user("long " * 1000)])
    repo.create("b")
    repo.inbox.deliver("b", user("wake"))
    repo.load("a")
    with repo.acquire("a", "run"):
        stats = repo.stats()
    assert stats[:7] == (2, 2, 0, 1, 1, 1, 1)
    assert stats.revision == repo.list()[0].revision
    assert 5000 < stats.cache_bytes < stats.cache_capacity
    assert stats.wal_bytes > 0
    repo.close()
    assert stats.file_bytes == path.stat().st_size


@pytest.mark.parametrize("name", ["\udcff.db", "\ud800.db"])
def test_a_name_that_sqlite_cannot_open_is_refused_before_any_file_is_made(repo, tmp_path, name):
    (folder := tmp_path / "empty").mkdir()
    for use in (tlstore.open, repo.backup):
        with pytest.raises(tlstore.InvalidInput, match="UTF-8"):
            use(folder / name)
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("restored", [False, True], ids=["opened", "restored"])
def test_a_delete_leaves_no_text_in_a_store_that_began_as_a_backup(repo, tmp_path, restored):
    repo.durable("a").append([user("zqcanary " * 30)] * 100)
    repo.backup(copy := tmp_path / "copy.db")
    if restored:
        tlstore.restore(copy, copy := tmp_path / "restored.db")
    with tlstore.open(copy) as store:
        assert store.delete("a").residue is None
        assert b"zqcanary" not in stored_bytes(copy)


def test_damage_is_named_even_if_it_makes_the_copy_fail(repo, path, folder, monkeypatch):
    def fail(tx, target):
        raise apsw.IOError

    (id,) = repo.durable("a").append([user("walrus")]).entry_ids
    sql(path, "UPDATE messages SET body = replace(body, 'walrus', 'walnus')")
    monkeypatch.setattr(backups, "copy_to", fail)
    with pytest.raises(tlstore.StorageError, match=id):
        repo.backup(folder / "copy.db")


def test_a_backup_is_verified_where_no_thread_can_start(repo, path, folder, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    (id,) = repo.durable("a").append([user("walrus")]).entry_ids
    monkeypatch.setattr(threading.Thread, "start", refuse)
    repo.backup(folder / "sound.db")
    sql(path, "UPDATE messages SET body = replace(body, 'walrus', 'walnus')")
    with pytest.raises(tlstore.StorageError, match=id):
        repo.backup(folder / "damaged.db")
    assert os.listdir(folder) == ["sound.db"]
