"""Racing to create a file, and refusing one that is not ours."""

import contextlib
import os
import socket
import sqlite3

import pytest

import tlstore
from tests.faults.children import children
from tests.systems import WINDOWS, is_private, patches_children
from tlstore.storage import schema
from tlstore.storage.engine import opening


def create_together(path, count=16):
    def create(number):
        with socket.create_connection(address) as start:
            start.recv(1)
        with tlstore.open(path) as repo:
            repo.create(f"session {number}")

    with socket.create_server(("127.0.0.1", 0), backlog=count) as server:
        address = server.getsockname()
        with children(create, count) as racing:
            for waiting in [server.accept()[0] for _ in racing]:
                waiting.close()
            for child in racing:
                child.result()
    with tlstore.open(path) as repo:
        assert len(repo.list()) == count
        assert repo.check() == []


def test_sixteen_processes_create_one_file_at_once(tmp_path):
    for attempt in range(3):
        create_together(tmp_path / f"{attempt}.db")
    assert is_private(tmp_path / "0.db")


@patches_children
def test_without_a_recheck_under_the_lock_creation_races(tmp_path, monkeypatch):
    version_of, first = schema.version_of, {}
    monkeypatch.setattr(schema, "version_of", lambda tx, path: first.setdefault(path, version_of(tx, path)))
    # A late creator removes the first one's -shm, and then fails on its tables. Either may be the first to report.
    with pytest.raises(ChildProcessError, match=r"already exists|-shm was deleted"):
        for attempt in range(20):
            create_together(tmp_path / f"{attempt}.db")


def execute(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def newer(path):
    tlstore.open(path).close()
    execute(path, "PRAGMA user_version = 99")


def files(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


REFUSED = {
    "directory": (lambda path: path.mkdir(), "is a directory"),
    **({} if WINDOWS else {"pipe": (os.mkfifo, "not a regular file")}),
    "text": (lambda path: path.write_text("notes\n" * 500), "not a SQLite database"),
    "one byte": (lambda path: path.write_text("\n"), "not a SQLite database"),
    "foreign": (lambda path: execute(path, "CREATE TABLE t (x)"), "another program's"),
    "foreign WAL": (lambda path: execute(path, "PRAGMA journal_mode = WAL; CREATE TABLE t (x)"), "another program's"),
    "newer": (newer, "upgrade tlstore"),
}


def assert_refused_untouched(path, cause, **options):
    before = files(path.parent)
    with pytest.raises(tlstore.Error, match=cause) as raised:
        tlstore.open(path, **options)
    assert str(path) in str(raised.value)
    assert files(path.parent) == before


@pytest.mark.parametrize("readonly", [False, True])
@pytest.mark.parametrize("kind", REFUSED)
def test_a_path_that_is_not_a_store_is_refused_and_untouched(path, kind, readonly):
    make, cause = REFUSED[kind]
    make(path)
    assert_refused_untouched(path, cause, readonly=readonly)


def test_without_the_unlocked_check_files_appear_beside_a_foreign_database(path, monkeypatch):
    monkeypatch.setattr(opening, "_refuse_foreign", lambda _: None)
    make, cause = REFUSED["foreign WAL"]
    make(path)
    with pytest.raises(AssertionError):
        assert_refused_untouched(path, cause)


def test_a_file_upgraded_while_it_is_open_takes_no_more_writes(repo, path):
    repo.create("chat")
    with children(lambda _: execute(path, "PRAGMA user_version = 99"), 1) as (upgrader,):
        upgrader.result()
    for _ in range(2):
        with pytest.raises(tlstore.Unsupported, match="upgrade tlstore"):
            repo.rename("chat", "Trip")
