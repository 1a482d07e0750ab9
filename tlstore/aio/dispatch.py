"""The threads behind the async interface. Its writes go to `storage/engine/groups.py`."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from tlstore._owned_lock import OwnedLock
from tlstore.errors import Error
from tlstore.storage.engine.database import Database, PerDatabase
from tlstore.storage.engine.groups import IDLE_SECONDS, Job

T = TypeVar("T")


class _ReturnableFuture(asyncio.Future[Any]):
    """The future of a result that must be given back if its caller never gets it."""

    discard: Callable[[Any], object] | None = None

    def cancel(self, msg: Any = None) -> bool:
        # A task that is cancelled between the result's arrival and its own next step asks this, and drops it.
        if self.done() and not self.cancelled() and self.exception() is None:
            self.give_back(self.result())
        return super().cancel(msg)

    def give_back(self, result: object) -> None:
        discard, self.discard = self.discard, None
        if discard is not None and result is not None:
            discard(result)


class _Job(Job):
    __slots__ = ("future",)

    def __init__(self, call: Callable[[], Any], timeout: float, future: "asyncio.Future[Any] | None" = None) -> None:
        Job.__init__(self, call, timeout)
        self.future = asyncio.get_running_loop().create_future() if future is None else future

    def run(self) -> None:
        """Make the call, unless its caller has gone. Once begun, it finishes."""
        if not self.future.cancelled():
            Job.run(self)

    @staticmethod
    def report(jobs: list["_Job"]) -> None:
        """Wake each event loop once for all of its jobs."""
        by_loop: dict[asyncio.AbstractEventLoop, list[_Job]] = {}
        for job in jobs:
            if job.needs_retry:
                job.run()
            elif job.afterwards:
                job.run_hooks(job.afterwards[::-1])
            by_loop.setdefault(job.future.get_loop(), []).append(job)
        for loop, own in by_loop.items():
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(_resolve, own)


def _resolve(jobs: list[_Job]) -> None:
    for job in jobs:
        if job.future.cancelled():
            if isinstance(job.future, _ReturnableFuture):
                job.future.give_back(job.result)
        elif job.error is None:
            job.future.set_result(job.result)
        elif isinstance(job.error, StopIteration):  # A future refuses it.
            job.future.set_exception(RuntimeError(f"the callback raised {job.error!r}"))
        else:
            job.future.set_exception(job.error)


class _Workers:
    """Threads that start on demand and end when idle."""

    def __init__(self, size: int) -> None:
        self.jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._size = size
        self._lock = OwnedLock()
        self._threads = self._unfinished = 0

    def submit(self, job: _Job) -> "asyncio.Future[Any]":
        with self._lock:
            # The thread comes first: if it cannot start, the call has failed and must not run later.
            if self._threads < self._size and self._unfinished >= self._threads:
                threading.Thread(target=self._work, name="tlstore-aio", daemon=True).start()
                self._threads += 1
            self._unfinished += 1
            self.jobs.put(job)
        return job.future

    def stop(self) -> None:
        for _ in range(self._threads):
            self.jobs.put(None)

    def _work(self) -> None:
        while True:
            try:
                job = self.jobs.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                job = None
            if job is not None:
                job.run()
                with self._lock:
                    self._unfinished -= 1
                job.report([job])
                del job  # An idle thread keeps no result, and no repository, alive.
                continue
            with self._lock:
                if self._unfinished < self._threads:
                    self._threads -= 1
                    return


class Dispatcher:
    """Runs the sync interface off the event loop, for one database. Each method returns a future."""

    def __init__(self, database: Database) -> None:
        self._groups, self._timeout = database.groups, database.options.timeout
        self._reads, self._long = _Workers(4), _Workers(16)

    def read(self, call: Callable[[], T]) -> "asyncio.Future[T]":
        """For a call that never waits for the write lock."""
        return self._reads.submit(_Job(call, 0))

    async def read_soon(self, try_nowait: Callable[[], T | None], call: Callable[[], T]) -> T:
        """`read`, unless `try_nowait` has the result at once: a hop to a thread costs more than a cached read."""
        await asyncio.sleep(0)  # A task that polls must still let the others run.
        result = try_nowait()
        return await self.read(call) if result is None else result

    def write(self, call: Callable[[], T], discard: Callable[[T], object] | None = None) -> "asyncio.Future[T]":
        """For a call that is one repeatable transaction. `discard` gets a result whose caller was cancelled."""
        future = None
        if discard is not None:
            future = _ReturnableFuture(loop=asyncio.get_running_loop())
            future.discard = discard
        return self._queue(_Job(call, self._timeout, future))

    def write_once(self, call: Callable[[], T]) -> "asyncio.Future[T]":
        """`write` for a call that runs a user's code, or uses something up. It fails if its group does."""
        job = _Job(call, self._timeout)
        job.repeatable = False
        return self._queue(job)

    def encode_then_write(self, encode: Callable[[], Callable[[], T]]) -> "asyncio.Future[T]":
        """`write` for the call that `encode` returns. A group runs each `encode` before it takes the lock."""
        job = _Job(encode, self._timeout)
        job.needs_encoding = True
        return self._queue(job)

    def long(self, call: Callable[[], T]) -> "asyncio.Future[T]":
        """For a call that takes the write lock as it needs it, and so cannot share a commit."""
        return self._long.submit(_Job(call, 0))

    async def drain(self) -> None:
        """Wait until every write submitted so far has its outcome."""
        with contextlib.suppress(Error):
            await self.write(lambda: None)

    def stop(self) -> None:
        self._reads.stop()
        self._long.stop()

    def _queue(self, job: _Job) -> "asyncio.Future[Any]":
        self._groups.submit(job)
        return job.future


dispatcher_for = PerDatabase(Dispatcher).of
