"""Group commit: one thread runs the writes that are waiting together in one transaction, each under a savepoint.

Awaited writes always come here, and a blocking one does when another is in its way. The thread is never a caller's,
so Ctrl-C cannot break off somebody else's write. If one write ends the whole transaction, as by filling the disk, each
is made again alone.
"""

import contextlib
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar, cast

from tlstore.errors import Conflict, Error, NotFound, OutcomeUnknown, StorageError, Timeout
from tlstore.storage.engine import wal
from tlstore.storage.engine._cleanup import complete
from tlstore.storage.engine.connection import Options, Tx, timed_out
from tlstore.storage.engine.writer import Hooks, Writer, run_hooks

T = TypeVar("T")

IDLE_SECONDS = 2.0
_LARGEST_GROUP = 128
# How far a write may miss its timeout. A lone one counts it afresh, and one with a shorter timeout never queues.
_LATENESS = 0.02
_SHORTEST_GATHERING, _LONGEST_GATHERING = 0.001, 0.01
# How soon a thread that has committed alone is back, if it writes again at once.
_HOLDER_RETURNS = 0.00025
_LONGEST_COMMIT = 0.1
# A sleep, because on Windows a lock's timeout is rounded up to 16 ms.
_GATHERING_STEP = 0.00005


class Job:
    """A call to make on another thread, in the caller's `contextvars` context."""

    __slots__ = (
        "_claims",
        "afterwards",
        "call",
        "context",
        "deadline",
        "error",
        "needs_encoding",
        "needs_retry",
        "repeatable",
        "result",
    )

    # Whether it may start before the lock is taken, after which its caller can no longer withdraw it.
    may_start_unlocked = True

    def __init__(self, call: Callable[[], Any], timeout: float) -> None:
        self.call, self.context, self.deadline = call, copy_context(), time.monotonic() + timeout
        self.needs_encoding = False
        self.repeatable = True  # Whether the call may be made again after it was rolled back.
        self.needs_retry = False  # Its group was rolled back, so `report` or the caller must make the call alone.
        self.result: Any = None
        self.error: BaseException | None = None
        self.afterwards: Hooks = []  # What its commit hooks have left to do once the lock is free.
        self._claims: list[bool] = []

    def claim(self) -> bool:
        """Take the job in order to run or fail it. False if it was withdrawn first."""
        self._claims.append(True)
        return self._claims[0]

    def withdraw(self) -> bool:
        """Make sure that the job never runs. False if it was claimed first. It is repeatable."""
        self._claims.append(False)
        return not self._claims[0]

    def is_withdrawn(self) -> bool:
        return bool(self._claims) and not self._claims[0]

    def encode(self) -> None:
        """Run the first half of a call that returns its write."""
        if self.needs_encoding:
            self.needs_encoding = False
            self.run()
            self.call, self.result, self.repeatable = self.result, None, self.error is None

    def run(self) -> None:
        if self.error is None:
            try:
                self.result = self.context.run(self.call)
            except BaseException as error:
                self.error = error

    def run_hooks(self, hooks: Hooks) -> None:
        """Run hooks, last first. Their failure is this job's alone."""
        try:
            self.context.run(run_hooks, hooks, 0)
        except BaseException as error:
            self.error = error

    @staticmethod
    def report(jobs: list[Any]) -> None:
        """Give jobs of this class their outcomes."""
        raise NotImplementedError


class _BlockingJob(Job):
    __slots__ = ("_done", "_pid", "_wake")

    may_start_unlocked = False

    def __init__(self, call: Callable[[], Any], timeout: float) -> None:
        super().__init__(call, timeout)
        self._done, self._wake, self._pid = False, threading.Lock(), os.getpid()
        self._wake.acquire()

    def wait(self, seconds: float) -> bool:
        """Whether the outcome has come, within these seconds and by the deadline."""
        return self._wake.acquire(timeout=max(0, min(seconds, self.deadline - time.monotonic())))

    def settle(self) -> None:
        """Withdraw the job, or else wait for its outcome, so that it changes nothing after its caller has left."""
        while not self._done and not self.withdraw():
            if self._pid != os.getpid():
                raise OutcomeUnknown("a signal handler forked during this write, which the parent will finish")
            self._wake.acquire(timeout=1)

    @staticmethod
    def report(jobs: list["_BlockingJob"]) -> None:
        for job in jobs:
            job._done = True
            job._wake.release()


class Groups:
    """A database's waiting writes, and the thread that commits them. It starts on demand and ends when idle.

    A caller takes no lock here, since an interrupt or a signal handler may come between any two of its steps.
    """

    def __init__(self, options: Options, writer: Writer) -> None:
        self._options, self._writer = options, writer
        self._linger = IDLE_SECONDS
        self._commit_seconds = self._last_commit_seconds = 0.0
        self.reset()

    def reset(self) -> None:
        """A forked child has neither the thread nor those who wait for it."""
        self.active = False  # A group is forming or committing, so a write had better join one.
        self._jobs: deque[Job] = deque()
        self._thread: int | None = None
        self._away_since = math.inf  # When the thread turned to one job's own work, which may be long.
        self._serving, self._wakeup = threading.Lock(), threading.Lock()

    def submit(self, job: Job) -> None:
        """Queue a job. If no thread can start, this raises `RuntimeError` and the job never runs."""
        self._jobs.append(job)
        self._wake_thread()
        if self._thread is None:
            try:
                threading.Thread(target=self._serve, name="tlstore-commits", daemon=True).start()
            except RuntimeError:
                if job.withdraw():
                    raise

    def can_wait(self) -> bool:
        """Whether the calling thread may wait for the group's thread."""
        return not (
            self._thread == threading.get_ident()
            or self._writer.mutex.is_mine()
            or self._writer.gate.is_mine()  # A signal handler has interrupted this thread's wait for the lock.
            or self._options.timeout < _LATENESS
            or sys.is_finalizing()
        )

    def write(self, call: Callable[[], T], stay: bool = False) -> T:
        """Make a write in a shared commit, and return once that is durable.

        Unless told to `stay`, it goes alone if the thread is kept away, as by the purge after an awaited delete.
        """
        options = self._options
        job = _BlockingJob(call, options.timeout)
        settle = job.settle
        try:
            try:
                self.submit(job)
            except RuntimeError:
                if job.withdraw():
                    return call()
            while not job.wait(_LONGEST_COMMIT) and (now := time.monotonic()) < job.deadline:
                if not stay and now - self._away_since > _LONGEST_COMMIT and job.withdraw():
                    return call()
        finally:
            complete(settle)
        if job.withdraw():
            raise timed_out(options.path, options.timeout)
        if job.needs_retry:
            return call()
        for work in job.afterwards:
            work()
        try:
            if job.error is not None:
                raise job.error
            return cast("T", job.result)
        finally:
            job.result = job.error = None  # Its traceback refers to the job.

    def drain(self) -> None:
        """Wait for the writes that are queued."""
        if not all(job.is_withdrawn() for job in self._jobs.copy()) and self.can_wait():
            with contextlib.suppress(Error):
                self.write(lambda: None, stay=True)

    def close(self) -> None:
        """`drain`, and let the thread end."""
        self.drain()
        self._linger = 0
        self._wake_thread()

    def _wake_thread(self) -> None:
        try:  # noqa: SIM105 (every awaited write passes here)
            self._wakeup.release()
        except RuntimeError:  # An earlier wake-up is still pending.
            pass

    def _serve(self) -> None:
        # Several threads may have been started. One serves, and looks again after it has stepped down.
        while self._jobs and self._serving.acquire(blocking=False):
            try:
                self._thread = threading.get_ident()
                while self._jobs or self._wakeup.acquire(timeout=self._linger):
                    if self._jobs:
                        self._next_group()
            finally:
                self._thread, self.active = None, False
                self._serving.release()

    def _next_group(self) -> None:
        jobs, writer = self._jobs, self._writer
        self.active = True
        if writer.mutex.is_held() and self._wait_for_holder():
            self._gather(len(jobs) + 1, _HOLDER_RETURNS)
        while jobs and jobs[0].is_withdrawn():
            jobs.popleft()
        done = [] if not jobs else self._run_first() if self._is_lone() else self._commit()
        expected = len(done) + len(jobs)
        self.active = expected > 1
        self._away_since = time.monotonic()
        _report(done)
        del done
        self._away_since = math.inf
        if self.active:
            self._gather(expected, self._commit_seconds / 3)
            self.active = bool(jobs)

    def _wait_for_holder(self) -> bool:
        """Whether the thread that has the lock is soon done. It may have another write to make."""
        try:
            return self._writer.exclude_threads(min(_LONGEST_COMMIT, max(0, self._jobs[0].deadline - time.monotonic())))
        finally:
            self._writer.mutex.release()

    def _is_lone(self) -> bool:
        first = self._jobs[0]
        on_time = first.deadline - time.monotonic() > self._options.timeout - _LATENESS
        return len(self._jobs) == 1 and first.may_start_unlocked and on_time

    def _gather(self, expected: int, patience: float) -> None:
        """Give the last commit's writers a moment to come back. Otherwise they and the rest take turns, in halves.

        The first has `patience` seconds, and a step in which no other follows ends it. It lasts no longer than a
        commit, and on a fast disk it is not worth it.
        """
        if (longest := min(self._commit_seconds, _LONGEST_GATHERING)) < _SHORTEST_GATHERING:
            return
        jobs, now = self._jobs, time.monotonic()
        end, give_up = now + longest, now + patience
        while (count := len(jobs)) < min(expected, _LARGEST_GROUP) and now < min(end, give_up):
            time.sleep(_GATHERING_STEP)
            now = time.monotonic()
            if len(jobs) > count:
                give_up = now + _GATHERING_STEP

    def _run_first(self) -> list[Job]:
        """Let the first job make its own transaction, which needs no savepoint."""
        if not (job := self._jobs.popleft()).claim():
            return []
        self._away_since = time.monotonic()
        job.encode()
        job.run()
        return [job]

    def _commit(self) -> list[Job]:
        """Run jobs in one transaction, and return those that have their outcome."""
        jobs, writer, group = self._jobs, self._writer, list[Job]()
        self._away_since = time.monotonic()
        for index in range(min(len(jobs), _LARGEST_GROUP)):
            jobs[index].encode()
        self._away_since = math.inf
        try:
            try:
                tx = writer.begin(max(0.0, jobs[0].deadline - time.monotonic()))
                while jobs and not jobs[0].needs_encoding and len(group) < _LARGEST_GROUP and tx.failure is None:
                    if (job := jobs.popleft()).claim():
                        group.append(job)
                        self._run_in(tx, job)
                self._end_group(tx, len(group))
            finally:
                complete(writer.end)
        except BaseException as error:
            if not group and jobs:
                if not isinstance(error, Timeout):
                    return self._run_first()  # There is no transaction to share, so each call reports for itself.
                group = self._expired()
            _fail(group, error)
        return group

    def _run_in(self, tx: Tx, job: Job) -> None:
        before = len(tx.on_commit)
        job.run()
        if hooks := tx.on_commit[before:]:
            tx.on_commit[before:] = [partial(self._publish, job, hooks[::-1])]

    def _publish(self, job: Job, hooks: Hooks) -> None:
        job.run_hooks(hooks)
        job.afterwards += self._writer.afterwards
        self._writer.afterwards.clear()

    def _end_group(self, tx: Tx, size: int) -> None:
        start, connection = time.monotonic(), tx.connection
        try:
            connection.wal_autocheckpoint(min(wal.CHECKPOINT_PAGES * max(size, 1), wal.SHARED_CHECKPOINT_PAGES))
            self._writer.commit()
        finally:
            connection.wal_autocheckpoint(wal.CHECKPOINT_PAGES)
        seconds = time.monotonic() - start
        # The lesser of two, so that one checkpoint does not pass for a slow disk.
        self._commit_seconds, self._last_commit_seconds = min(seconds, self._last_commit_seconds), seconds

    def _expired(self) -> list[Job]:
        jobs, now = self._jobs, time.monotonic()
        expired = [jobs.popleft()]
        while jobs and jobs[0].deadline <= now:
            expired.append(jobs.popleft())
        return [job for job in expired if job.claim()]


def _report(jobs: list[Job]) -> None:
    """Blocking callers come first, since they do their own `afterwards`."""
    if len(jobs) == 1:
        jobs[0].report(jobs)
        return
    kinds: dict[type[Job], list[Job]] = {_BlockingJob: []}
    for job in jobs:
        kinds.setdefault(type(job), []).append(job)
    for kind, own in kinds.items():
        kind.report(own)


def _fail(jobs: list[Job], error: BaseException) -> None:
    """Settle the jobs of a transaction that did not commit."""
    rolled_back = isinstance(error, StorageError) and not isinstance(error, OutcomeUnknown)
    for job in jobs:
        if rolled_back and job.repeatable and len(jobs) > 1:
            job.result, job.error, job.needs_retry = None, None, True
        # A refusal may rest on an earlier write of the group, which has now never happened.
        elif job.error is None or (job is not jobs[0] and isinstance(job.error, Conflict | NotFound)):
            job.result, job.error = None, error
            if isinstance(error, Error):  # Each caller adds its own traceback.
                job.error = type(error)(*error.args)
                job.error.__cause__ = error.__cause__
