"""The files beside a store: who owns them, when they are made, and how large they get."""

import contextlib
import os
import shutil
import signal
import sqlite3
import time

import pytest

import tlstore
from tests.faults.children import Child, children, wait_until
from tests.messages import contents, user
from tests.systems import needs_modes, removes_open_files
from tlstore.storage.engine import wal

NOBODY = 65534


@needs_modes
def test_side_files_take_the_owner_and_mode_of_the_database(path):
    tlstore.open(path).close()
    os.unlink(f"{path}-lock")
    if not os.geteuid():
        os.chown(path, NOBODY, NOBODY)
    path.chmod(0o660)
    with tlstore.open(path) as repo:
        repo.create("s")
        found = [file.stat() for file in path.parent.iterdir()]
    assert len(found) == 4
    assert len({(file.st_uid, file.st_gid, file.st_mode) for file in found}) == 1


@pytest.mark.parametrize("left", [[""], ["", "-wal"]], ids=["closed", "copied after a crash"])
def test_reading_makes_no_file(path, tmp_path_factory, left):
    folder = tmp_path_factory.mktemp("copy")
    with tlstore.open(path) as repo:
        repo.durable("s").append([user("hello")])
        if "-wal" not in left:
            repo.close()
        for suffix in left:
            shutil.copy(f"{path}{suffix}", folder)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with tlstore.open(folder / path.name, readonly=True) as reader:
        assert contents(reader.durable("s").read_messages()) == ["hello"]
        assert reader.check() == []
        reader.backup(path.with_name("backup.db"))
        assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_reader_of_a_closed_store_sees_a_writer_that_came_and_went(path):
    with tlstore.open(path) as repo:
        repo.create("s")
    with tlstore.open(path, readonly=True) as reader:
        assert reader.durable("s").read_messages() == []
        with tlstore.open(path) as repo:
            repo.durable("s").append([user("hello")])
        assert contents(reader.durable("s").read_messages()) == ["hello"]


def test_a_read_of_a_closed_store_that_a_writer_overtakes_gives_no_result(path):
    def overtaken(tx):
        with tlstore.open(path) as repo:
            repo.durable("s").append([user("x" * 3_000_000)])

    tlstore.open(path).close()
    with tlstore.open(path, readonly=True) as reader:
        with pytest.raises(tlstore.StorageError, match="retry"):
            reader._access.read(overtaken)
        assert len(reader.load("s").messages) == 1


@removes_open_files
def test_writers_outlive_the_emptying_of_the_lock_file(path):
    def write(number):
        with tlstore.open(path, durability="process") as repo:
            for turn in range(400):
                repo.durable(str(number)).commit_turn(str(turn), [user("hello")])

    tlstore.open(path).close()
    with children(write, 3) as writers:
        while not all(writer.has_ended() for writer in writers):
            os.truncate(f"{path}-lock", 0)
            time.sleep(0.0005)
        for writer in writers:
            writer.result()
    with tlstore.open(path) as repo:
        assert repo.stats().messages == 1200


@removes_open_files
def test_a_bus_error_elsewhere_still_ends_the_process(path, spawn):
    source = """
        import mmap, resource, sys, tlstore
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        tlstore.open(sys.argv[1]).create("s")
        with open(sys.argv[1] + ".own", "w+b") as file:
            file.truncate(10)
            mapping = mmap.mmap(file.fileno(), 10)
            file.truncate(0)
            mapping[0]
    """
    assert spawn(source, path).wait(60) == -signal.SIGBUS


def largest_wal_under_overlapping_reads(path):
    def read():
        with contextlib.ExitStack() as stack:
            pair = [stack.enter_context(contextlib.closing(sqlite3.connect(path))) for _ in range(2)]
            while True:
                pair[0].execute("BEGIN")
                pair[0].execute("SELECT count(*) FROM state").fetchall()
                pair[1].rollback()
                pair.reverse()
                reading.touch()
                time.sleep(0.01)

    largest, reading = 0, path.with_suffix(".reading")
    with tlstore.open(path, durability="process") as repo, Child(read):
        wait_until(reading.exists)
        for number in range(600):
            repo.state.set("app", "key", f"{number} " * 20_000)
            largest = max(largest, os.path.getsize(f"{path}-wal"))
    return largest


def test_the_wal_stays_bounded_while_reads_overlap(path):
    assert largest_wal_under_overlapping_reads(path) < 2 * wal.KEPT_BYTES


def test_without_waiting_for_readers_the_wal_keeps_growing(tmp_path, monkeypatch):
    monkeypatch.setattr(wal.Wal, "shrink", lambda _: None)
    # If the reads change over between a commit and its checkpoint, SQLite can start the WAL again by itself.
    assert any(largest_wal_under_overlapping_reads(tmp_path / f"{n}.db") > 2 * wal.KEPT_BYTES for n in range(10))


def test_a_repository_collected_after_its_modules_were_emptied_prints_nothing(path, spawn):
    source = """
        import os, sys, tlstore
        os.dup2(1, 2)
        repo = tlstore.open(sys.argv[1])
        repo.create("s")
        # A frozen app's importer keeps modules alive, so at exit their globals are set to None.
        sys.kept = list(sys.modules.values())
    """
    child = spawn(source, path)
    assert (child.stdout.read(), child.wait()) == ("", 0)
    with tlstore.open(path) as repo:
        assert repo.load("s").id == "s"
