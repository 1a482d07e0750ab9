"""The cached read that runs on the event loop's own thread, and so must never wait."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tlstore
from tests.faults.children import Child, wait_until
from tests.faults.test_interrupts import interrupted
from tests.messages import contents, user
from tests.systems import needs_fork
from tlstore import aio
from tlstore.aio.dispatch import Dispatcher


@pytest.fixture
def chat(repo):
    """An awaited session whose messages are cached."""
    repo.durable("a").append([user("one")])
    repo.durable("a").read_messages()
    return asyncio.run(aio.SessionRepository(repo).durable("a"))


def read(chat):
    return contents(asyncio.run(chat.read_messages()))


def try_read_nowait(repo):
    return repo._access.database.try_read_nowait(lambda tx: tx.value("SELECT count(*) FROM sessions"))


def test_a_cached_read_needs_no_thread_while_another_connection_holds_the_lock(path, chat, monkeypatch):
    monkeypatch.delattr(Dispatcher, "read")
    with tlstore.open(path) as other, other.transaction():
        other.durable("a").append([user("uncommitted")])
        assert read(chat) == ["one"]


def test_a_nowait_read_gives_way_to_a_write_of_its_own_repository(repo, chat):
    with ThreadPoolExecutor(1) as thread, repo.transaction():
        repo.durable("a").append([user("uncommitted")])
        assert thread.submit(try_read_nowait, repo).result(60) is None
        assert thread.submit(read, chat).result(60) == ["one"]


def test_a_nowait_read_never_sees_a_write_that_was_rolled_back(repo, chat):
    with pytest.raises(ZeroDivisionError), repo.transaction():
        repo.durable("a").delete()
        repo.create("a")
        raise ZeroDivisionError
    assert read(chat) == ["one"]


def test_a_nowait_read_sees_another_connections_commit(path, chat):
    with tlstore.open(path) as other:
        other.durable("a").append([user("two")])
        assert read(chat) == ["one", "two"]
        other.delete("a")
        with pytest.raises(tlstore.SessionDeleted):
            read(chat)


def test_a_nowait_read_gives_way_to_a_waiting_close(repo, chat):
    database, finish = repo._access.database, threading.Event()
    with ThreadPoolExecutor(2) as threads:
        reading = threads.submit(database.read, lambda _: finish.wait(60))
        wait_until(lambda: database._readers.lent)
        repo.list()
        assert try_read_nowait(repo) == 1
        threads.submit(repo.close)
        wait_until(lambda: database.closed)
        assert try_read_nowait(repo) is None
        finish.set()
        assert reading.result()
    with pytest.raises(tlstore.InvalidInput, match="closed"):
        read(chat)


@needs_fork
def test_after_a_fork_both_sides_connect_in_a_thread(repo, chat):
    def use():
        return try_read_nowait(repo), read(chat)

    assert Child(use).result() == use() == (None, ["one"])


def test_an_interrupt_at_any_point_leaves_other_threads_able_to_read(repo, chat):
    with ThreadPoolExecutor(1) as thread:
        for point in itertools.count():
            error = interrupted(lambda: try_read_nowait(repo), point)
            assert not repo._access.database._readers.lent
            assert thread.submit(try_read_nowait, repo).result() == 1
            if error is None:
                break
    assert point > 10
