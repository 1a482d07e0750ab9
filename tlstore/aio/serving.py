"""What a `Worker` does while it serves. Plain and async handlers share this one loop, and so share commits."""

import asyncio
import contextlib
import inspect
import math
import os
import threading
import time
import traceback
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from tlstore import execution, repository
from tlstore._owned_lock import OwnedLock
from tlstore.aio import waiting
from tlstore.aio.dispatch import dispatcher_for
from tlstore.aio.repository import Execution
from tlstore.errors import Error, InvalidInput, StorageError, Timeout
from tlstore.log import INFO, WARNING, log
from tlstore.scheduling import leases, queue
from tlstore.scheduling.leases import Lease
from tlstore.scheduling.queue import Ending, Terms
from tlstore.storage.engine.connection import Tx

# From this attempt on, a session whose last run died runs with no other in the process. One death is usually chance.
_ISOLATE_FROM = 3
_GATE_POLL = 0.01
_ERROR_PAUSE = 1.0
_END_FRAMES = 5
# How long a cancelled handler has for its cleanup, before it is fenced.
_CLEANUP = 1.0
# How long after the grace a thread hands the work back, if the event loop has not.
_OVERDUE = _CLEANUP + 0.5


class _Gate:
    """The handlers of all of a process's workers. A session that may be killing the process goes through alone."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = OwnedLock()
        self._running: set[Lease] = set()
        self.suspects: list[Lease] = []
        self.services: set[Service] = set()

    def try_enter(self, lease: Lease) -> bool:
        with self._lock:
            if self.suspects and (self.suspects[0] is not lease or self._running):
                return False
            self._running.add(lease)
            return True

    def leave(self, lease: Lease) -> None:
        with self._lock:
            self._running.discard(lease)
            if lease in self.suspects:
                self.suspects.remove(lease)


_gate = _Gate()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_gate.reset)


class _Watchdog:
    """Hands a worker's leases back after the grace, from a thread, since a handler may be blocking the event loop."""

    def __init__(self) -> None:
        self._lock = OwnedLock()
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._deadlines: SimpleQueue[float | None] = SimpleQueue()  # Its `put` is safe in a signal handler.

    def add(self, lease: Lease) -> None:
        with self._lock:
            self._leases.add(lease)

    def expire_in(self, seconds: float) -> None:
        self._deadlines.put(time.monotonic() + seconds)

    def start(self) -> None:
        threading.Thread(target=self._watch, name="tlstore-grace", daemon=True).start()

    def cancel(self) -> None:
        self._deadlines.put(None)

    def _watch(self) -> None:
        first = self._deadlines.get()
        try:
            while first is not None:
                another = self._deadlines.get(timeout=max(first - time.monotonic(), 0))
                first = None if another is None else min(first, another)
        except Empty:
            with self._lock:
                held = [lease for lease in self._leases if lease.fence.is_ours()]
            for lease in held:
                with contextlib.suppress(Error):  # It then expires.
                    lease.release(leases.INTERRUPTED)


def _is_async(handler: Callable[..., object]) -> bool:
    if isinstance(handler, partial):
        return _is_async(handler.func)
    return inspect.iscoroutinefunction(handler) or inspect.iscoroutinefunction(type(handler).__call__)


class Service:
    """One call of `Worker.serve`."""

    def __init__(self, handler: Callable[[Any], Any], terms: Terms, concurrency: int) -> None:
        self._handler, self._terms, self._concurrency = handler, terms, concurrency
        self._call = self._call_async if _is_async(handler) else self._call_plain
        self._loop = asyncio.get_running_loop()
        self._stopping: asyncio.Future[None] = self._loop.create_future()
        self._grace_over: asyncio.Future[None] = self._loop.create_future()
        self._stop_requested = False
        self._slots: set[asyncio.Task[None]] = set()
        self._watchdog = _Watchdog()

    def stop(self, grace: float) -> None:
        """From any thread, or a signal handler."""
        self._stop_requested = True
        self._watchdog.expire_in(grace + _OVERDUE)
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nothing is left to stop.
            self._loop.call_soon_threadsafe(self._begin_grace, grace)

    def _begin_grace(self, grace: float) -> None:
        _settle(self._stopping, None)
        self._loop.call_later(grace, _settle, self._grace_over, None)

    async def serve(self, store: str | os.PathLike[str] | repository.SessionRepository) -> None:
        if isinstance(store, repository.SessionRepository):
            await self._serve(store)
            return
        # Not the loop's own executor, which the calls of cancelled handlers may still be filling.
        executor = ThreadPoolExecutor(1)
        try:
            repo = await self._loop.run_in_executor(executor, repository.open, store)
            try:
                await self._serve(repo)
            finally:
                await self._loop.run_in_executor(executor, repo.close)
        finally:
            executor.shutdown(wait=False)

    async def _serve(self, repo: repository.SessionRepository) -> None:
        self._access, self._database = repo._access, repo._access.database
        log(INFO, "%s is serving the queues %r", self._terms.run_id, list(self._terms.queues))
        self._watchdog.start()
        _gate.services.add(self)
        filling = asyncio.create_task(self._fill_slots())
        try:
            await asyncio.wait([filling, self._stopping], return_when=asyncio.FIRST_COMPLETED)
            if filling.done():
                filling.result()
            filling.cancel()
            log(INFO, "%s is stopping, with %d runs to finish", self._terms.run_id, len(self._slots))
            await asyncio.wait([filling, *self._slots])
        finally:
            self._stop_requested = True
            self._begin_grace(0)
            filling.cancel()
            await asyncio.wait([filling, *self._slots])
            _gate.services.discard(self)
            self._watchdog.cancel()
            await self._await_hand_backs()

    async def _await_hand_backs(self) -> None:
        """A lease that was being taken when its task was cancelled is handed back by a write that follows that one."""
        for _ in range(2):
            await dispatcher_for(self._database).drain()

    def _take_next(self, tx: Tx) -> Lease | None:
        terms = self._terms._replace(alone=self._concurrency == 1 and len(_gate.services) == 1)
        if (lease := leases.take_next(self._database, terms, tx)) is not None:
            self._watchdog.add(lease)
        return lease

    async def _fill_slots(self) -> None:
        """Start a slot for each session that is ready while there is room."""
        while not self._stop_requested:
            if len(self._slots) >= self._concurrency:
                await asyncio.wait(self._slots, return_when=asyncio.FIRST_COMPLETED)
            elif _gate.suspects:
                await asyncio.sleep(_GATE_POLL)
            else:
                try:
                    lease = await waiting.take_when_ready(self._database, self._terms.queues, self._take_next, math.inf)
                except (Timeout, StorageError) as error:
                    log(WARNING, "%s could not take work (%s), and will try again", self._terms.run_id, error)
                    await asyncio.sleep(_ERROR_PAUSE)
                else:
                    slot = asyncio.create_task(self._run_slot(self._isolate_if_suspect(lease)))
                    self._slots.add(slot)
                    slot.add_done_callback(self._slots.discard)
        await self._stopping

    def _isolate_if_suspect(self, lease: Lease | None) -> Lease | None:
        """Close the gate for a session that has to run alone."""
        if lease is None or lease.work.terms.alone or not queue.last_run_died(lease.work.found):
            return lease
        if lease.fence.start.attempt >= min(_ISOLATE_FROM, self._terms.max_attempts or _ISOLATE_FROM):
            _gate.suspects.append(lease)
        return lease

    async def _run_slot(self, lease: Lease | None) -> None:
        """Run one session after another, for as long as each release finds the next one ready."""
        while lease is not None:
            try:
                ending = await self._handle(lease) if await self._pass_gate(lease) else leases.INTERRUPTED
            except asyncio.CancelledError:  # The loop is shutting down, and has cancelled every task.
                waiting.hand_back(self._database, lease)
                raise
            finally:
                _gate.leave(lease)
            lease = self._isolate_if_suspect(await self._finish(lease, ending))

    async def _pass_gate(self, lease: Lease) -> bool:
        """Wait until the handler may start. False if the worker is stopping, or the lease is lost."""
        while not self._stop_requested and not _gate.try_enter(lease):
            await asyncio.sleep(_GATE_POLL)
        if not self._stop_requested and lease in _gate.suspects:
            log(INFO, "session %r runs alone, since its last run died", lease.fence.start.id)
            try:
                await dispatcher_for(self._database).write(lease.mark_alone)
            except Error:
                return False
        return not self._stop_requested

    async def _handle(self, lease: Lease) -> Ending:
        call = self._call(lease)
        either: list[asyncio.Future[Any]] = [call, self._grace_over]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not call.done():
            call.cancel()
            await asyncio.wait([call], timeout=_CLEANUP)
            return leases.INTERRUPTED
        if (error := call.result()) is None:
            return leases.DONE
        _log_failure(lease, error)
        return leases.failure(error)

    def _call_async(self, lease: Lease) -> "asyncio.Future[BaseException | None]":
        async def call() -> BaseException | None:
            try:
                await self._handler(Execution(execution.Execution(self._access, lease)))
            except (KeyboardInterrupt, GeneratorExit):
                raise
            except BaseException as error:
                return error
            return None

        return asyncio.create_task(call())

    def _call_plain(self, lease: Lease) -> "asyncio.Future[BaseException | None]":
        future: asyncio.Future[BaseException | None] = self._loop.create_future()

        def call() -> None:
            raised = None
            try:
                _refuse_awaitable(self._handler(execution.Execution(self._access, lease)))
            except BaseException as error:
                raised = error
            with contextlib.suppress(RuntimeError):  # The loop has closed: this run was fenced long ago.
                self._loop.call_soon_threadsafe(_settle, future, raised)

        # A daemon, so that a handler which outlasts the grace does not keep the process alive.
        threading.Thread(target=call, name="tlstore-handler", daemon=True).start()
        return future

    async def _finish(self, lease: Lease, ending: Ending) -> Lease | None:
        """Release a lease and take the next, in one commit."""

        def body(tx: Tx) -> Lease | None:
            lease.release(ending)
            if self._stop_requested or _gate.suspects:
                return None
            return self._take_next(tx)

        while True:
            try:
                return await waiting.take(self._database, partial(self._database.write, body))
            except Error as error:
                log(WARNING, "session %r could not be released (%s)", lease.fence.start.id, error)
                if not isinstance(error, Timeout) or self._grace_over.done():
                    lease.abandon()
                    return None
                await asyncio.sleep(_GATE_POLL)


def _settle(future: "asyncio.Future[Any]", result: object) -> None:
    if not future.done():
        future.set_result(result)


def _refuse_awaitable(result: object) -> None:
    if isinstance(result, Awaitable):
        if inspect.iscoroutine(result):
            result.close()
        raise InvalidInput("the handler returned an awaitable; make it an `async def`, or a functools.partial of one")


def _log_failure(lease: Lease, error: BaseException) -> None:
    """The exception's text and its source lines are left out, since they may quote a message."""
    start, cause = lease.fence.start, leases.first_cause(error)
    stack = [*traceback.walk_tb(error.__traceback__)][1:]
    if cause is not error:
        stack += traceback.walk_tb(cause.__traceback__)
    frames = [f"{frame.f_code.co_filename}:{line}" for frame, line in stack]
    if len(frames) > 2 * _END_FRAMES:  # The user's own code is at the start, and a client library's at the end.
        frames[_END_FRAMES:-_END_FRAMES] = ["..."]
    where = " > ".join(frames)
    log(WARNING, "attempt %d of session %r raised %s, at %s", start.attempt, start.id, type(cause).__name__, where)
