"""The awaited calls and properties that do more than run their blocking twin in a thread."""

import asyncio
import contextlib
import threading

import pytest

import tlstore
from tests.aio.blocking import Blocking
from tlstore import aio

BAD_CALLS = [
    lambda repo: repo.load_or_create("s", model=7),
    lambda repo: repo.load_or_create("s", parent_id=""),
    lambda repo: repo.load_or_create("s", metadata={"k": object()}),
    lambda repo: repo.load_or_create("new", parent_id="missing"),
    lambda repo: repo.durable(7),
    lambda repo: repo.durable("missing", create=False),
    lambda repo: repo.durable("s").read_messages(-1),
    lambda repo: repo.watch(-1),
    lambda repo: repo.watch(id=""),
    lambda repo: repo.watch(timeout="1"),
    lambda repo: repo.acquire("s", ""),
    lambda repo: repo.acquire("s", "run", wait=-1),
    lambda repo: repo.acquire_next("run", ttl=0),
]


@pytest.mark.parametrize("attempt", BAD_CALLS)
def test_an_awaited_call_refuses_what_its_blocking_twin_refuses(store, attempt):
    store.durable("s").read_messages()
    with pytest.raises(tlstore.Error) as blocking:
        attempt(store)
    with asyncio.Runner() as runner, pytest.raises(blocking.type) as awaited:
        attempt(Blocking(aio.SessionRepository(store), runner))
    assert str(awaited.value) == str(blocking.value)


def test_atomically_refuses_what_is_not_a_function(store):
    with pytest.raises(tlstore.InvalidInput):
        asyncio.run(aio.SessionRepository(store).atomically(None))


@contextlib.asynccontextmanager
async def locked(store, write):
    """Holds the write lock until the block ends, and fails if the event loop got stuck in the block."""
    holding, done = threading.Event(), threading.Event()

    def hold(sync):
        write(sync)
        holding.set()
        return done.wait(10)

    task = asyncio.ensure_future(store.atomically(hold))
    await asyncio.to_thread(holding.wait)
    yield
    done.set()
    assert await task


@pytest.mark.parametrize("in_memory", [True, False])
def test_no_property_and_no_watch_waits_for_the_lock(path, in_memory):
    async def main():
        async with aio.open(":memory:" if in_memory else path) as store:
            chat, _ = await store.durable("s"), await store.create("later")
            async with store.acquire("s", "run", ttl=600) as run:
                async with locked(store, lambda sync: sync.interrupt("s")):
                    assert not run.interrupted
                    for thing in (store, run, chat):
                        for name in dir(thing):
                            getattr(thing, name)
                    feeds = [store.watch(timeout=0), run.watch(timeout=0)]
                assert [[change.id async for change in feed] for feed in feeds] == [["s"], ["s"]]
                async with asyncio.timeout(20):
                    while True:
                        async with locked(store, lambda sync: None):
                            if run.interrupted:
                                break

    asyncio.run(main())
