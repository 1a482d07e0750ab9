"""The threads behind the async interface, and group commit."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tlstore.errors import Conflict, Error, NotFound, Timeout
from tlstore.storage.engine.database import Database

T = TypeVar("T")

_LARGEST_GROUP = 128
_IDLE_SECONDS = 2.0
# A lone write skips the savepoint and counts its timeout afresh, unless that would make it later than this.
_LATENESS = 0.02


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


_Future = asyncio.Future[Any] | concurrent.futures.Future[Any]


class _Job:
    __slots__ = ("call", "context", "deadline", "error", "future", "loop", "needs_encoding", "result")

    def __init__(self, call: Callable[[], Any], timeout: float, future: _Future | None = None) -> None:
        self.call, self.needs_encoding = call, False
        self.context = contextvars.copy_context()
        self.deadline = time.monotonic() + timeout
        self.future = asyncio.get_running_loop().create_future() if future is None else future
        self.loop = self.future.get_loop() if isinstance(self.future, asyncio.Future) else None
        self.result: Any = None
        self.error: BaseException | None = None

    def encode(self) -> None:
        """Run the first half of a call that returns its write."""
        if self.needs_encoding:
            self.needs_encoding = False
            self.run()
            self.call, self.result = self.result, None

    def run(self) -> None:
        """Make the call, unless its caller has gone or it has failed. Once begun, it finishes."""
        if not self.future.cancelled() and self.error is None:
            try:
                self.result = self.context.run(self.call)
            except StopIteration as error:  # A future refuses it.
                self.error = RuntimeError(f"the callback raised {error!r}")
            except BaseException as error:
                self.error = error


def _resolve(jobs: list[_Job]) -> None:
    for job in jobs:
        if job.future.cancelled():
            if isinstance(job.future, _ReturnableFuture):
                job.future.give_back(job.result)
        elif job.error is None:
            job.future.set_result(job.result)
        else:
            job.future.set_exception(job.error)


def _report(jobs: list[_Job]) -> None:
    """Wake each event loop once for all of its jobs."""
    for loop in {job.loop for job in jobs}:
        own = [job for job in jobs if job.loop is loop]
        if loop is None:
            _resolve(own)
        else:
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(_resolve, own)


class _Workers:
    """Threads that start on demand and end when idle."""

    def __init__(self, size: int, serve: Callable[[_Job], None]) -> None:
        self.jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._size, self._serve = size, serve
        self._lock = threading.Lock()
        self._threads = self._unfinished = 0

    def submit(self, job: _Job) -> "asyncio.Future[Any]":
        with self._lock:
            # The thread comes first: if it cannot start, the call has failed and must not run later.
            if self._threads < self._size and self._unfinished >= self._threads:
                threading.Thread(target=self._work, name="tlstore-aio", daemon=True).start()
                self._threads += 1
            self._unfinished += 1
            self.jobs.put(job)
        return cast("asyncio.Future[Any]", job.future)

    def finish(self, jobs: list[_Job]) -> None:
        with self._lock:
            self._unfinished -= len(jobs)
        _report(jobs)

    def stop(self) -> None:
        for _ in range(self._threads):
            self.jobs.put(None)

    def _work(self) -> None:
        while True:
            try:
                job = self.jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                job = None
            if job is not None:
                self._serve(job)
                del job  # An idle thread keeps no result, and no repository, alive.
                continue
            with self._lock:
                if self._unfinished < self._threads:
                    self._threads -= 1
                    return


class Dispatcher:
    """Runs the sync interface off the event loop, for one database. Each method returns a future."""

    def __init__(self, database: Database) -> None:
        self._database = weakref.ref(database)  # A dead proxy would break `isinstance` for whoever walks the heap.
        self._timeout = database.options.timeout
        self._writes = _Workers(1, self._write_group)
        self._reads = _Workers(4, lambda job: self._run_alone(self._reads, job))
        self._long = _Workers(16, lambda job: self._run_alone(self._long, job))

    def read(self, call: Callable[[], T]) -> "asyncio.Future[T]":
        """For a call that never waits for the write lock."""
        return self._reads.submit(_Job(call, 0))

    async def read_soon(self, try_nowait: Callable[[], T | None], call: Callable[[], T]) -> T:
        """`read`, unless `try_nowait` has the result at once: a hop to a thread costs more than a cached read."""
        await asyncio.sleep(0)  # A task that polls must still let the others run.
        result = try_nowait()
        return await self.read(call) if result is None else result

    def write(self, call: Callable[[], T], discard: Callable[[T], object] | None = None) -> "asyncio.Future[T]":
        """For a call that is one transaction. `discard` gets a result whose caller was cancelled."""
        future = None
        if discard is not None:
            future = _ReturnableFuture(loop=asyncio.get_running_loop())
            future.discard = discard
        return self._writes.submit(_Job(call, self._timeout, future))

    def write_blocking(self, call: Callable[[], T]) -> T:
        """`write` for a thread that has no event loop, and waits for the result."""
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._writes.submit(_Job(call, self._timeout, future))
        return future.result()

    def encode_then_write(self, encode: Callable[[], Callable[[], T]]) -> "asyncio.Future[T]":
        """`write` for the call that `encode` returns. A group runs each `encode` before it takes the lock."""
        job = _Job(encode, self._timeout)
        job.needs_encoding = True
        return self._writes.submit(job)

    def long(self, call: Callable[[], T]) -> "asyncio.Future[T]":
        """For a call that takes the write lock as it needs it, and so cannot share a commit."""
        return self._long.submit(_Job(call, 0))

    async def drain(self) -> None:
        """Wait until every write submitted so far has its outcome."""
        with contextlib.suppress(Error):
            await self.write(lambda: None)

    def stop(self) -> None:
        for workers in (self._writes, self._reads, self._long):
            workers.stop()

    @staticmethod
    def _run_alone(workers: _Workers, job: _Job) -> None:
        job.encode()
        job.run()
        workers.finish([job])

    def _write_group(self, first: _Job) -> None:
        workers, jobs = self._writes, [first]
        if workers.jobs.empty() and first.deadline - time.monotonic() > self._timeout - _LATENESS:
            self._run_alone(workers, first)
            return
        while len(jobs) < _LARGEST_GROUP and not workers.jobs.empty():
            if (job := workers.jobs.get()) is not None:
                jobs.append(job)
        for job in jobs:
            job.encode()
        while jobs:
            done = self._commit_together(jobs)
            workers.finish(jobs[:done])
            del jobs[:done]

    def _commit_together(self, jobs: list[_Job]) -> int:
        """Run jobs in one transaction, each under a savepoint, and return how many have their outcome."""
        started, database = 0, self._database()
        try:
            assert database is not None
            with database.transaction(max(0.0, jobs[0].deadline - time.monotonic())) as tx:
                for job in jobs:
                    started += 1
                    job.run()
                    if tx.failure is not None:
                        break
        except Timeout as error:
            now = time.monotonic()
            started = max(started, 1, sum(job.deadline <= now for job in jobs))
            _fail(jobs[:started], error)
        except BaseException as error:
            # With none started, there is no transaction to share, and each call reports for itself.
            if not started:
                jobs[0].run()
                return 1
            _fail(jobs[:started], error)
        return started


def _fail(jobs: list[_Job], error: BaseException) -> None:
    for job in jobs:
        # A refusal may rest on an earlier write of the group, which has now never happened.
        if job.error is None or (job is not jobs[0] and isinstance(job.error, Conflict | NotFound)):
            job.result, job.error = None, type(error)(*error.args) if isinstance(error, Error) else error


_dispatchers: "weakref.WeakKeyDictionary[Database, Dispatcher]" = weakref.WeakKeyDictionary()


def dispatcher_for(database: Database) -> Dispatcher:
    """The one dispatcher of a database, so that all who write to it share commits."""
    return _dispatchers.get(database) or _dispatchers.setdefault(database, Dispatcher(database))


if hasattr(os, "register_at_fork"):
    # A child has none of the parent's threads.
    os.register_at_fork(after_in_child=_dispatchers.clear)
