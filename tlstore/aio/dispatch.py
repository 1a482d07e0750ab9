"""The threads behind the async interface. Its writes go to `storage/engine/groups.py`."""

import asyncio
import contextlib
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator
from contextvars import Context
from typing import Any, Generic, TypeVar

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


class Uncancellable(Generic[T]):
    """Awaits `future` to its end, and only then lets a cancellation of the task through.

    It is a future as far as a task can tell, but refuses `cancel`, so the task holds the cancellation until it
    wakes. A shield would cost every write another turn of the event loop.
    """

    __slots__ = ("_asyncio_future_blocking", "_waiter", "future", "get_loop")

    def __init__(self, future: "asyncio.Future[T]") -> None:
        self.future, self.get_loop = future, future.get_loop
        self._waiter: tuple[Callable[[Any], object], Context] | None = None

    def add_done_callback(self, callback: Callable[[Any], object], *, context: Context | None = None) -> None:
        self.future.add_done_callback(callback, context=context)
        if context is not None:
            self._waiter = callback, context

    def cancel(self, msg: object = None) -> bool:
        return False

    def done(self) -> bool:
        return self.future.done()

    def __await__(self) -> Generator[Any, None, T]:
        self._asyncio_future_blocking = True
        yield self
        return self.future.result()


class _Job(Job):
    __slots__ = ("awaited", "future")

    def __init__(self, call: Callable[[], Any], timeout: float, future: "asyncio.Future[Any] | None" = None) -> None:
        Job.__init__(self, call, timeout)
        self.future = asyncio.get_running_loop().create_future() if future is None else future
        self.awaited: Uncancellable[Any] | None = None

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
            try:  # noqa: SIM105 (every awaited call passes here)
                loop.call_soon_threadsafe(_resolve if len(own) > 1 else _resolve_and_resume, own)
            except RuntimeError:  # The loop has closed, so nobody is waiting.
                pass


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


def _resolve_and_resume(jobs: list[_Job]) -> None:
    """`_resolve` for one job. Its task goes on at once, where the future would leave it to the loop's next turn."""
    (job,) = jobs
    waiter = job.awaited and job.awaited._waiter
    is_taken = waiter and job.future.remove_done_callback(waiter[0])
    _resolve(jobs)
    if waiter and is_taken:
        waiter[1].run(waiter[0], job.future)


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
        try:
            self._reads = _spare_reads.pop()
        except IndexError:
            self._reads = _Workers(4)
        self._long = _Workers(16)
        self._has_written = False  # Since the last `read_soon`.

    def read(self, call: Callable[[], T]) -> "asyncio.Future[T]":
        """For a call that never waits for the write lock."""
        return self._reads.submit(_Job(call, 0))

    async def read_soon(self, try_nowait: Callable[[], T | None], call: Callable[[], T]) -> T:
        """`read`, unless `try_nowait` has the result at once: a hop to a thread costs more than a cached read."""
        if self._has_written:
            self._has_written = False
        else:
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

    def write_to_end(self, call: Callable[[], T]) -> Uncancellable[T]:
        """`write` for a call that lands or fails before its caller can be cancelled."""
        job = _Job(call, self._timeout)
        job.awaited = Uncancellable(self._queue(job))
        return job.awaited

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

    def retire(self) -> None:
        """`stop`, but leave the reading threads to the next dispatcher, unless another has."""
        if _spare_reads:
            self._reads.stop()
        else:
            _spare_reads.append(self._reads)
        self._long.stop()

    def _queue(self, job: _Job) -> "asyncio.Future[Any]":
        self._has_written = True
        self._groups.submit(job)
        return job.future


dispatcher_for = PerDatabase(Dispatcher).of

# A closed database's reading threads, for the next: some programs open and close a file for each request.
_spare_reads: deque[_Workers] = deque()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_spare_reads.clear)
