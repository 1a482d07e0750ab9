"""One poll serves all of a repository's watchers and waiting workers, and misses nothing."""

import asyncio
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import tlstore
from tests.messages import user
from tests.sql import traced
from tlstore.scheduling import file_events, polling


def wait_until_polled(repo, count):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        poller = polling._pollers.get(repo._access.database)
        if poller and sum(map(len, [*poller._watchers.values(), *poller._waiters.values()])) >= count:
            return
        time.sleep(0.01)
    pytest.fail("the waiters never began to wait")


def test_many_idle_watchers_and_workers_share_one_poll_and_each_hears_its_own_change(path, other):
    ids = [other.create(f"s{number}").id for number in range(40)]

    async def main():
        async with tlstore.aio.open(path) as repo:
            watchers = [asyncio.ensure_future(anext(repo.watch(id=id))) for id in ids]
            workers = [asyncio.ensure_future(repo.acquire_next("worker", wait=60)) for _ in ids]
            await asyncio.to_thread(wait_until_polled, repo.sync, 80)
            await asyncio.sleep(0.3)
            began = time.monotonic()
            with traced() as trace:
                await asyncio.sleep(0.3)
            assert trace.statements.count("BEGIN") <= (time.monotonic() - began) / polling._INTERVAL + 5
            for id in ids:
                other.inbox.deliver(id, user("Hi"))
            assert [change.id for change in await asyncio.gather(*watchers)] == ids
            assert sorted(run.id for run in await asyncio.gather(*workers)) == sorted(ids)

    asyncio.run(main())


@pytest.mark.parametrize("place", ["file", "memory"])
def test_a_watcher_misses_no_change_that_races_with_its_wait(path, place):
    with tlstore.open(path if place == "file" else ":memory:", durability="process") as repo:
        repo.create("s")
        changes, turn = repo.watch(id="s", timeout=20), threading.Semaphore()

        def write():
            for number in range(40):
                turn.acquire()
                time.sleep(number % 5 / 5000)
                repo.rename("s", str(number))

        threading.Thread(target=write, daemon=True).start()
        began = time.monotonic()
        for _ in range(40):
            assert next(changes).id == "s"
            turn.release()
        assert time.monotonic() - began < 20, "a change was found only when the watcher timed out"


@pytest.mark.skipif(sys.platform != "linux", reason="inotify")
def test_a_commit_wakes_a_worker_without_waiting_for_the_next_poll(store, other, monkeypatch):
    monkeypatch.setattr(polling, "_WATCHED_INTERVAL", 600)
    monkeypatch.setattr(polling, "_FIRST_PAUSE", 600)
    monkeypatch.setattr(polling, "_SPACING", 0.5)  # A poll waits this long, by when the commit is done.
    monkeypatch.setattr(polling, "_BURST", 0)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(store.acquire_next, "worker", wait=25)
        wait_until_polled(store, 1)
        time.sleep(1.2)
        other.queue.wake("a")
        assert waiting.result(20).id == "a"


@pytest.mark.parametrize("platform", [sys.platform, "without inotify"])
def test_a_waiting_worker_wakes_for_a_timer_and_a_waiting_acquire_for_a_release(store, other, monkeypatch, platform):
    monkeypatch.setattr(file_events, "sys", SimpleNamespace(platform=platform))
    store.queue.wake("a", at=time.time() + 0.2)
    with ThreadPoolExecutor() as pool:
        with pool.submit(store.acquire_next, "worker", wait=60).result(30) as run:
            second = pool.submit(other.acquire, run.id, "second", wait=60)
            wait_until_polled(other, 1)
        assert second.result(30).id == "a"


def test_closing_a_repository_ends_its_waits_with_an_error(store):
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(next, store.watch(timeout=60)), pool.submit(store.acquire_next, "worker", wait=60)]
        wait_until_polled(store, 2)
        store.close()
        assert [type(wait.exception(30)) for wait in waits] == [tlstore.InvalidInput] * 2


def test_a_runs_watcher_is_fenced_when_the_run_loses_its_lease(store):
    with ThreadPoolExecutor() as pool, store.acquire("s", "first") as run:
        waiting = pool.submit(next, run.watch(id="a", timeout=60))
        wait_until_polled(store, 1)
        store.acquire("s", "second", force=True)
        assert isinstance(waiting.exception(30), tlstore.Fenced)


def test_the_polling_thread_ends_when_nobody_waits(store):
    others = set(threading.enumerate())
    assert store.acquire_next("worker", wait=0.05) is None
    (thread,) = set(threading.enumerate()) - others
    thread.join(30)
    assert not thread.is_alive()
