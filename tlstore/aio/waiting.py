"""Awaiting the poller's wake-ups, and the next session's lease."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from tlstore.aio.dispatch import dispatcher_for
from tlstore.errors import SessionBusy
from tlstore.scheduling import leases, polling
from tlstore.scheduling.leases import Lease
from tlstore.scheduling.queue import Terms
from tlstore.storage.engine.connection import Tx
from tlstore.storage.engine.database import Database

T = TypeVar("T")


async def wait_for(
    database: Database, topic: polling.Topic, attempt: Callable[[], Awaitable[T | None]], seconds: float
) -> T | None:
    """`polling.wait_for`, awaited."""
    deadline = time.monotonic() + seconds
    if (result := await attempt()) is not None or not seconds:
        return result
    loop, woken = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(woken.set)

    with polling.subscription(database, topic, wake):
        while (result := await attempt()) is None and (left := deadline - time.monotonic()) > 0:
            timer = loop.call_later(min(left, 86400), woken.set)
            try:
                await woken.wait()
            finally:
                timer.cancel()
            woken.clear()
    return result


def take(database: Database, attempt: Callable[[], Lease | None]) -> "asyncio.Future[Lease | None]":
    """Make a write that may return a lease. If the caller is cancelled, the lease is handed back."""
    return dispatcher_for(database).write(attempt, partial(hand_back, database))


def hand_back(database: Database, lease: Lease | None) -> None:
    """Release a lease for a task that has been cancelled, and so cannot wait for that."""
    if lease is not None:
        release = dispatcher_for(database).write(partial(lease.release, leases.INTERRUPTED))
        release.add_done_callback(asyncio.Future.exception)


async def acquire(database: Database, id: str, terms: Terms, force: bool, wait: float) -> Lease:
    refusals: list[SessionBusy] = []
    attempt = partial(leases.try_acquire, database, id, terms, force, refusals)
    if (lease := await wait_for(database, leases.Free(id), partial(take, database, attempt), wait)) is None:
        raise refusals[0]
    return lease


async def take_when_ready(
    database: Database, queues: tuple[str, ...], take_next: Callable[[Tx], Lease | None], wait: float
) -> Lease | None:
    ready = leases.Ready(queues)

    async def attempt() -> Lease | None:
        while not await dispatcher_for(database).read(partial(database.read, ready.delay)):
            if lease := await take(database, partial(database.write, take_next)):
                return lease
        return None

    return await wait_for(database, ready, attempt, wait)
