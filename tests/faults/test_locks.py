"""Lock holders that stop or die, files closed behind SQLite's back, and readers that walk away."""

import contextlib
import os
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tlstore
from tests.faults.children import Child, children, wait_until
from tests.messages import contents, user
from tests.systems import needs_fork, needs_signals, patches_children
from tlstore.storage.engine import writer
from tlstore.storage.engine.readers import ReaderPool
from tlstore.storage.locks import guard
from tlstore.storage.locks.writer_queue import WriterQueue

# Far beyond any wait that a test asks for, and far below the default timeout.
LATE = 10


@contextlib.contextmanager
def holder(path, *, with_child=False):
    """A process that has stopped in the middle of a write."""
    with tlstore.open(path) as repo:
        repo.durable("chat").append([user("before")])
    holding, ended = path.with_name("holding"), path.with_name("ended")

    def hold():
        repo = tlstore.open(path)
        with repo.transaction():
            repo.durable("chat").append([user("never")])
            if with_child:  # It outlives its parent, until the test ends.
                Child(wait_until, ended.exists)
            holding.touch()
            time.sleep(600)

    try:
        with Child(hold) as child:
            wait_until(holding.exists)
            yield child
    finally:
        ended.touch()


@pytest.fixture(params=["queue", "sqlite"])
def waiting_in(request, monkeypatch):
    """Without the queue, as behind another program, writers wait in SQLite's busy handler."""
    if request.param == "sqlite":
        monkeypatch.setattr(writer, "WriterQueue", lambda path, enabled: WriterQueue(path, enabled=False))


def test_behind_a_stopped_writer_others_time_out_on_time_and_readers_carry_on(path, waiting_in):
    timeout, threads = 0.4, 30
    with holder(path), tlstore.open(path, timeout=timeout) as repo:

        def wait(_):
            start = time.monotonic()
            with pytest.raises(tlstore.Timeout, match="held the lock"):
                repo.rename("chat", "Trip")
            return time.monotonic() - start

        with ThreadPoolExecutor(threads) as executor:
            waits = executor.map(wait, range(threads))
            assert contents(repo.durable("chat").read_messages()) == ["before"]
            waits = list(waits)
    # Had each thread started its clock only on reaching the front, the last would wait for all of them.
    assert 0.9 * timeout < min(waits) <= max(waits) < timeout * threads / 2


@needs_signals
def test_ctrl_c_ends_a_wait_for_the_lock(path, waiting_in):
    with holder(path) as stopped, tlstore.open(path) as repo:
        start = time.monotonic()
        previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGUSR1]).start()
                repo.rename("chat", "Trip")
        finally:
            signal.signal(signal.SIGUSR1, previous)
        assert time.monotonic() - start < LATE
        stopped.kill()
        with ThreadPoolExecutor(1) as executor:
            assert executor.submit(repo.rename, "chat", "Trip").result()


def write_after_the_holder_is_killed(path, timeout):
    with holder(path, with_child=True) as stopped, tlstore.open(path, timeout=timeout) as repo:
        stopped.kill()
        repo.durable("chat").append([user("after")])
        return contents(repo.durable("chat").read_messages())


@needs_fork
def test_a_killed_writer_frees_the_lock_though_its_forked_child_lives(path):
    assert write_after_the_holder_is_killed(path, LATE) == ["before", "after"]


@needs_fork
def test_without_dropping_the_queue_at_a_fork_the_child_blocks_everyone(path, monkeypatch):
    monkeypatch.setattr(WriterQueue, "abandon", lambda _: None, raising=False)
    with pytest.raises(tlstore.Timeout):
        write_after_the_holder_is_killed(path, 0.2)


def write_while_files_are_opened_and_closed(path):
    """Returns the acknowledged commits that are missing afterwards."""
    tlstore.open(path).close()
    meddled = path.with_name("meddled")

    def meddle(stop):
        while not stop.is_set():
            for suffix in ("", "-wal", "-shm", "-lock"):
                with contextlib.suppress(FileNotFoundError), open(f"{path}{suffix}", "rb") as file:
                    file.read(100)
            with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(path)) as connection:
                connection.execute("SELECT count(*) FROM sessions").fetchall()
            meddled.touch()

    def write(number):
        texts = [f"{number}-{index}" for index in range(25)]
        if number:
            wait_until(meddled.exists)
            for text in texts:
                with tlstore.open(path) as repo:
                    repo.durable("chat").append([user(text)])
            return texts
        stop = threading.Event()
        with tlstore.open(path) as repo, ThreadPoolExecutor(1) as executor:
            chat = repo.durable("chat")
            meddling = executor.submit(meddle, stop)
            try:
                for text in texts:
                    wait_until(meddled.exists)
                    chat.append([user(text)])
                    time.sleep(0.004)
            finally:
                stop.set()
            meddling.result()
        return texts

    with children(write, 4) as writers:
        acknowledged = {text for writer in writers for text in writer.result()}
    with tlstore.open(path) as repo:
        return acknowledged - set(contents(repo.durable("chat").read_messages())) or repo.check()


def test_opening_and_closing_the_files_in_a_writing_process_loses_no_commit(path):
    assert not write_while_files_are_opened_and_closed(path)


@patches_children
def test_without_the_guard_copying_the_file_loses_commits(tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "protect", lambda _: None)

    def is_harmed(attempt):
        (folder := tmp_path / str(attempt)).mkdir()
        try:
            return write_while_files_are_opened_and_closed(folder / "store.db")
        except (ChildProcessError, EOFError, tlstore.StorageError):
            return True  # The store was damaged, or a writer died of its truncated index.

    assert any(map(is_harmed, range(10)))


def largest_wal(path, megabytes):
    """How large the WAL gets while a feed and a page lie half read."""
    with tlstore.open(path, durability="process") as repo, tlstore.open(path) as reader:
        for number in range(5):
            repo.durable(f"chat {number}").append([user("one"), user("two")])
        feed, page = reader.watch(0), iter(reader.durable("chat 0").transcript(limit=2))
        assert next(feed).id == "chat 0"
        assert next(page).content == "one"
        largest = 0
        for number in range(megabytes):
            repo.state.set("test", "value", chr(ord("a") + number % 26) * (1 << 20))
            largest = max(largest, os.path.getsize(f"{path}-wal"))
        assert next(feed).id == "chat 1"
        return largest


def test_abandoned_readers_leave_the_wal_bounded(path):
    assert largest_wal(path, 200) < 8 << 20


@patches_children
def test_without_ending_each_read_the_wal_grows(path, monkeypatch):
    monkeypatch.setattr(ReaderPool, "take_back", lambda *_: None)
    monkeypatch.setattr(ReaderPool, "wait_for_reads", lambda *_: True)
    assert Child(largest_wal, path, 20).result() > 16 << 20
