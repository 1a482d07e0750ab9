"""Ctrl-C at every point of a call where Python can deliver it."""

import asyncio
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

import tlstore
from tests.faults.children import Child
from tests.messages import contents, user
from tests.systems import patches_children
from tlstore.adapters.interface import sharing
from tlstore.aio.dispatch import dispatcher_for
from tlstore.storage.engine import database
from tlstore.storage.tables import messages


def interrupted(call, point):
    """Raise at one start of a Python function or return from a built-in. Returns the error, with its frames."""
    points = itertools.count()

    def profile(frame, event, argument):
        if event in ("call", "c_return") and frame.f_code is not interrupted.__code__ and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
    return None if next(points) <= point else "ignored, as in a finalizer"


def turn(repo, id):
    chat = repo.durable(id)
    return lambda: chat.commit_turn("turn", [user("one"), user("two")]), None


def save(repo, id):
    session = repo.create(id)
    session.messages += [user("one"), user("two")]
    return lambda: repo.save(session), session


def transaction(repo, id):
    session = repo.create(id)
    session.messages.append(user("one"))
    chat = repo.durable(id)

    def write():
        with repo.transaction():
            repo.save(session)
            chat.commit_turn("turn", [user("two")])

    return write, session


def failing(repo, id):
    """The interrupt meets the cleanup of another error."""
    write, session = transaction(repo, id)

    def fail_then_write():
        try:
            with repo.transaction():
                repo.save(session)
                raise KeyError
        except KeyError:
            write()

    return fail_then_write, session


def read(repo, id):
    turn(repo, id)[0]()
    return lambda: repo.load(id), None


def interrupt_everywhere(path, example):
    options = {"timeout": 0.2, "durability": "process"}
    with tlstore.open(path, **options) as repo, ThreadPoolExecutor(1) as thread:
        other = repo if path == ":memory:" else tlstore.open(path, **options)
        for point in itertools.count():
            id = f"chat {point}"
            call, session = example(repo, id)
            # Keeping the error keeps its frames, as an `except` block or a prompt does.
            error = interrupted(call, point)
            assert not repo._access.database._readers.lent
            assert thread.submit(repo.rename, id, "from a thread").result()
            assert other.rename(id, "from elsewhere")
            assert contents(other.durable(id).read_messages()) in ([], ["one", "two"])
            call()
            assert contents(other.durable(id).read_messages()) == ["one", "two"]
            assert repo.load(id) == other.load(id, cached=False)
            if session is not None:
                repo.save(session)
                assert session == repo.load(id)
            if error is None:
                break
        assert repo.check() == []
        other.close()
    return point


@pytest.mark.parametrize("example", [turn, save, transaction, failing, read])
def test_an_interrupted_call_lands_whole_or_not_at_all_and_frees_its_locks(path, example):
    assert interrupt_everywhere(path, example) > 20


@pytest.mark.parametrize("example", [turn, read])
def test_an_interrupted_call_in_memory_lands_whole_or_not_at_all(example):
    assert interrupt_everywhere(":memory:", example) > 20


def test_an_interrupted_long_read_leaves_no_thread_on_its_connection(path, monkeypatch):
    def slow_pages(*arguments):
        for page in pages(*arguments):
            fetching.add(token := object())
            time.sleep(0.003)
            fetching.discard(token)
            yield page

    pages, fetching, texts = messages._arrays, set(), [str(number) for number in range(1600)]
    monkeypatch.setattr(messages, "_arrays", slow_pages)
    with tlstore.open(path, durability="process", cache_bytes=1) as repo:
        (chat := repo.durable("chat")).append(map(user, texts))
        assert contents(chat.read_messages()) == texts
        for point in itertools.count():
            error = interrupted(chat.read_messages, point)
            assert not fetching
            assert not repo._access.database._readers.lent
            if error is None:
                break
        assert contents(chat.read_messages()) == texts
    assert point > 50


@patches_children
def test_without_repeating_an_interrupted_cleanup_the_lock_stays_held(path, monkeypatch):
    monkeypatch.setattr(database, "complete", lambda step: step())
    with pytest.raises(ChildProcessError, match="held the lock"):
        Child(interrupt_everywhere, path, turn).result()


def test_a_transaction_that_swallows_an_interrupt_keeps_each_call_whole(repo):
    for point in itertools.count():
        call, _ = transaction(repo, id := f"chat {point}")
        with repo.transaction():
            repo.rename(id, "kept")
            error = interrupted(call, point)
        session = repo.load(id)
        assert (session.title, contents(session.messages)) in [("kept", []), ("kept", ["one", "two"])]
        if error is None:
            break
    assert repo.check() == []


CALLS_WITH_LOCKS = {
    "a snapshot": lambda repo, session: session.copy(),
    "a lease": lambda repo, _: repo.acquire("chat", "run", force=True).release(),
    "a wait for work": lambda repo, _: repo.acquire_next("run", queues=["empty"], wait=0.005),
    "an awaited read": lambda repo, _: dispatcher_for(repo._access.database).read(int),
    "an adapter's path": lambda repo, _: sharing.resolve(repo.path, repo),
}


@pytest.mark.parametrize("name", CALLS_WITH_LOCKS)
def test_another_thread_can_repeat_an_interrupted_call(path, name):
    async def attempt(point):
        return interrupted(lambda: CALLS_WITH_LOCKS[name](repo, session), point)

    def repeat():
        asyncio.run(attempt(-1))
        repeated.set()

    with tlstore.open(path, durability="process") as repo:
        session, repeated = repo.create("chat"), threading.Event()
        repeat()
        for point in itertools.count():
            error = asyncio.run(attempt(point))
            repeated.clear()
            threading.Thread(target=repeat, daemon=True).start()
            assert repeated.wait(30)
            if error is None:
                break
        sharing.release(repo)
    assert point > 10


def test_another_thread_can_search_a_read_only_store_after_an_interrupted_search(repo, path):
    (chat := repo.durable("chat")).append([user("walrus")])
    with tlstore.open(path, readonly=True) as reader:
        reader.update_search_index()
        for point in itertools.count():
            error = interrupted(lambda: reader.search("walrus"), point)
            hits = SimpleQueue()
            threading.Thread(target=lambda hits=hits: hits.put(reader.search("walrus")), daemon=True).start()
            assert [hit.session_id for hit in hits.get(timeout=30)] == [chat.id]
            if error is None:
                break
    assert point > 20
