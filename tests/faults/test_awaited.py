"""Cancellation, a held lock and failures in a shared commit."""

import asyncio
import contextlib
import threading
import time

import pytest

import tlstore
from tests.faults.operations import together
from tests.faults.test_full_disk import HUGE, page_limit
from tests.messages import contents, user
from tlstore import aio
from tlstore.aio import dispatch
from tlstore.storage.engine import database


@pytest.fixture
def awaited(repo):
    return aio.SessionRepository(repo)


async def settle(awaited):
    """Let the writes that are under way end, and then those that their ending starts."""
    for _ in range(2):
        await awaited.atomically(lambda _: None)


@contextlib.contextmanager
def locked(path):
    with tlstore.open(path) as other, other.transaction():
        yield


async def cancel_at(step, coroutine, repo, disk):
    task = asyncio.ensure_future(coroutine)
    if step == "not started":
        task.cancel()
    elif step == "waiting for the lock":
        with repo.transaction():
            await asyncio.sleep(0.01)
            task.cancel()
    elif step in ("write", "sync"):
        reached, cancelled = threading.Event(), threading.Event()
        disk.fault = lambda event: event.kind == step and (reached.set(), cancelled.wait(60))
        await asyncio.to_thread(reached.wait, 60)
        task.cancel()
        cancelled.set()
        disk.fault = None
    else:
        # Step through the turns of the loop that carry the result back, the commit being over.
        revision = repo.list()[0].revision, repo.list()[0].run_id
        with repo.transaction():
            await asyncio.sleep(0.01)
        while (repo.list()[0].revision, repo.list()[0].run_id) == revision:
            time.sleep(0.001)
        time.sleep(0.02)
        for _ in range(step):
            await asyncio.sleep(0)
        task.cancel()
    return (await asyncio.gather(task, return_exceptions=True))[0]


STEPS = ["not started", "waiting for the lock", "write", "sync", 0, 1, 2, 3]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("kind", ["turn", "save"])
def test_a_cancelled_write_is_whole_or_absent_and_its_retry_lands_once(disk, repo, awaited, kind, step):
    async def scenario():
        chat, session = await awaited.durable("chat"), await awaited.load("chat")
        session.messages += [user("one"), user("two")]

        def write():
            return awaited.save(session) if kind == "save" else chat.commit_turn("turn", [user("one"), user("two")])

        await cancel_at(step, write(), repo, disk)
        assert contents(await chat.read_messages()) in ([], ["one", "two"])
        await write()
        assert contents(await chat.read_messages()) == contents(session.messages) == ["one", "two"]

    asyncio.run(scenario())


async def holder_after_cancelling(step, repo, awaited, disk):
    await awaited.load_or_create("chat")
    outcome = await cancel_at(step, awaited.acquire("chat", "run"), repo, disk)
    if isinstance(outcome, aio.Execution):
        await outcome.release()
    await settle(awaited)
    return repo.list()[0].run_id


@pytest.mark.parametrize("step", STEPS)
def test_a_cancelled_acquire_leaves_no_lease(disk, repo, awaited, step):
    assert asyncio.run(holder_after_cancelling(step, repo, awaited, disk)) is None


def test_without_giving_back_a_dropped_result_its_lease_stays(disk, repo, awaited, monkeypatch):
    monkeypatch.delattr(dispatch._ReturnableFuture, "cancel")
    assert any(asyncio.run(holder_after_cancelling(step, repo, awaited, disk)) for step in [0, 1, 2, 3] * 3)


async def ticks_behind_a_held_lock(path, seconds):
    async with aio.open(path, timeout=seconds * 20) as repo:
        await repo.create("chat")
        with locked(path):
            write, ticks, end = asyncio.ensure_future(repo.rename("chat", "Trip")), 0, time.monotonic() + seconds
            while time.monotonic() < end:
                await asyncio.sleep(0.01)
                ticks += (await repo.load("chat")).title is None and not write.done()
        await asyncio.wait([write])
        return ticks, write.exception() or (await repo.load("chat")).title


def test_the_loop_keeps_ticking_and_reading_while_the_lock_is_held(path):
    ticks, title = asyncio.run(ticks_behind_a_held_lock(path, 2))
    assert ticks > 5
    assert title == "Trip"


def test_without_a_writer_thread_the_event_loop_stops_ticking(path, monkeypatch):
    def in_place(_, job):
        job.encode()
        job.run()
        dispatch._resolve([job])
        return job.future

    monkeypatch.setattr(dispatch.Dispatcher, "_queue", in_place)
    assert asyncio.run(ticks_behind_a_held_lock(path, 0.02))[0] == 0


def test_queued_writes_each_time_out_on_their_own_clock(path):
    timeout, count = 1.5, 10

    async def scenario():
        async with aio.open(path, timeout=timeout) as repo:
            await repo.create("chat")

            async def wait(number):
                await asyncio.sleep(number * 0.005)
                start = time.monotonic()
                with pytest.raises(tlstore.Timeout):
                    await repo.rename("chat", "Trip")
                return time.monotonic() - start

            with locked(path):
                return await asyncio.gather(*map(wait, range(count)))

    waits = asyncio.run(scenario())
    # A clock that started only when the first write gave up would run out at twice the timeout.
    assert 0.9 * timeout < min(waits) <= max(waits) < 1.8 * timeout


async def one_of_a_group_fails(awaited):
    chat = await awaited.durable("chat")

    def fail(repo):
        repo.durable("chat").append([user("undone")])
        raise KeyError("mine")

    outcomes = await together(awaited, chat.append([user("one")]), awaited.atomically(fail), chat.append([user("two")]))
    assert [type(outcome) for outcome in outcomes] == [tlstore.TurnCommit, KeyError, tlstore.TurnCommit]
    return contents(await chat.read_messages())


def test_when_one_write_of_a_shared_commit_fails_the_others_land(disk, repo, awaited):
    repo.create("chat")
    disk.events.clear()
    assert asyncio.run(one_of_a_group_fails(awaited)) == ["one", "two"]
    assert [event.kind for event in disk.events].count("sync") == 1


def test_without_its_savepoint_the_failed_write_lands_too(awaited, monkeypatch):
    monkeypatch.setattr(database.Savepoint, "end", lambda _: None)
    assert "undone" in asyncio.run(one_of_a_group_fails(awaited))


def test_when_a_full_disk_ends_a_shared_commit_the_writes_that_fit_land_in_order(repo, awaited):
    async def scenario():
        chat = await awaited.durable("chat")
        with page_limit(repo):
            appends = (chat.append(iter([message])) for message in (user("before"), HUGE, user("after")))
            return await together(awaited, awaited.create("new"), awaited.create("new"), chat.append([{1}]), *appends)

    names = ["Session", "Conflict", "InvalidInput", "TurnCommit", "StorageError", "TurnCommit"]
    assert [type(outcome).__name__ for outcome in asyncio.run(scenario())] == names
    assert contents(repo.durable("chat").read_messages()) == ["before", "after"]


def test_when_a_full_disk_ends_a_shared_commit_no_callback_runs_twice(repo, awaited):
    calls = []

    def create(sync):
        calls.append("create")
        sync.create("new")

    async def scenario():
        chat = await awaited.durable("chat")
        with page_limit(repo):
            writes = awaited.atomically(create), awaited.atomically(create), awaited.update("chat", calls.append)
            return await together(awaited, *writes, chat.append([HUGE]))

    # The second `create` met a session that was then rolled back, so it must not report a conflict.
    assert all(
        type(error) is tlstore.StorageError and "disk is full" in str(error) for error in asyncio.run(scenario())
    )
    assert (len(calls), repo.load("new")) == (3, None)
