"""The connections that one repository has open, and the locks that share them between threads."""

import contextlib
import os
import threading
import time
from threading import get_ident
from typing import Any

import apsw

from tlstore.errors import InvalidInput, StorageError
from tlstore.storage.engine import opening
from tlstore.storage.engine.connection import FAILURES, MEMORY, Tx, timed_out
from tlstore.storage.engine.opening import Options
from tlstore.storage.locks.writer_queue import WriterQueue

_IDLE_READERS = 8
_READS_WAIT = 5.0
_QUEUE_WAIT = 0.25

# The files that were in use when this process was forked. SQLite's record of their locks is the parent's.
_inherited: set[str] = set()


class _NoQueue(WriterQueue):
    """A store in memory or a read-only one has no other process to be fair to."""

    def acquire(self, timeout: float) -> bool:
        return True


class Pool:
    """One writer connection behind a fair lock, and readers on demand. Errors are the driver's own."""

    def __init__(self, options: Options) -> None:
        self.options, self.path = options, options.path
        self.closed = self._has_forked = self._forked_in_use = False
        self.queue = (_NoQueue if self.path == MEMORY or options.readonly else WriterQueue)(self.path)
        self.writer: Tx | None = None
        self._idle: list[Tx] = []
        self._reset_locks()

    def _reset_locks(self) -> None:
        # Writers pass the gate to reach the mutex, so the last holder cannot jump back in ahead of a waiter.
        self._gate: Any = threading.RLock()
        self.mutex: Any = threading.RLock()
        self._readers_gate: Any = threading.RLock()
        self._readers_lock = threading.RLock()
        self._lent: dict[Tx, int] = {}
        self._paused: list[Any] = []
        self._quiet = False

    def check_usable(self) -> None:
        if self.closed:
            raise InvalidInput(f"the repository for {self.path} is closed")
        if self._forked_in_use or (_inherited and self.path in _inherited):
            raise StorageError(
                f"{self.path} was in use when this process was forked, so the child cannot open it safely; "
                "fork outside a transaction, or use the spawn start method"
            )

    def open(self) -> None:
        with self.mutex:
            self.check_usable()
            self.writer = opening.prepare(self.options, self.queue)

    def lock(self, timeout: float) -> Tx:
        """Take this thread's turn, then this process's. Whatever happens, the caller releases `queue` and `mutex`."""
        deadline, gate, locked = time.monotonic() + timeout, self._gate, False
        try:
            if gate.acquire(True, timeout):
                locked = self.mutex.acquire(False) or self.mutex.acquire(True, _left(deadline))
                gate.release()
        except BaseException:
            _release(gate)
            raise
        self.check_usable()
        if not locked or not self.queue.acquire(deadline - time.monotonic()):
            raise timed_out(self.path, self.options.timeout)
        if (tx := self.writer) is None:
            tx = self.writer = opening.connect(self.options, writer=True)
            opening.sync_recovered(tx, self.options)
        tx.patience = deadline - time.monotonic()
        return tx

    def roll_back(self, tx: Tx) -> None:
        """End the writer's transaction. The error that led here is the one to report, so this raises none."""
        if not _rolled_back(tx) and self.path != MEMORY:
            self.writer = None
            _drop(tx)

    def lend(self, loan: list[Tx]) -> None:
        """Put a reader in `loan`. Unlike a returned value, that cannot be lost to an interrupt."""
        with self._readers_gate:
            self.check_usable()
            if not self._idle:
                self._idle.append(opening.connect(self.options, writer=False))
            with self._readers_lock:
                tx = self._idle[-1]
                self._lent[tx] = get_ident()
                del self._idle[-1]
                loan.append(tx)

    def take_back(self, loan: list[Tx]) -> None:
        """End the read of a `loan`, if it still has one."""
        if not loan or (tx := loan[0]) not in self._lent:
            return
        reusable = _rolled_back(tx)
        with self._readers_lock:
            if reusable and not self.closed and len(self._idle) < _IDLE_READERS:
                del self._lent[tx], loan[0]
                self._idle.append(tx)
                return
        _drop(tx)
        del self._lent[tx], loan[0]

    def is_reading(self) -> bool:
        return bool(self._lent)

    def _await_reads(self, deadline: float) -> bool:
        while self._lent and get_ident() not in self._lent.copy().values() and time.monotonic() < deadline:
            time.sleep(0.001)
        return not self._lent

    def close(self, *, patient: bool) -> None:
        """Wait for the calls in progress, and close. Unless `patient`, wait for no other process."""
        with self._gate, self.mutex, self._readers_gate:
            try:
                was_open, self.closed = not self.closed, True
                self._await_reads(time.monotonic() + _READS_WAIT * patient)
                checkpoint = False
                # The last close deletes the WAL, which must not race another process's first open.
                with contextlib.suppress(*FAILURES):
                    if was_open and patient:
                        self._reconnect_for_checkpoint()
                    checkpoint = self.writer is not None and self.queue.acquire(_QUEUE_WAIT * patient)
                self._disconnect(checkpoint)
            finally:
                self.queue.close()

    def _reconnect_for_checkpoint(self) -> None:
        """A fork closes the writer but leaves the WAL, without which the database file is not the whole store."""
        usable = not (self._forked_in_use or self.path in _inherited or self.options.readonly)
        if self.writer is None and self._has_forked and usable and os.path.exists(self.path + "-wal"):
            self.writer = opening.connect(self.options._replace(timeout=_QUEUE_WAIT), writer=True)

    def _disconnect(self, checkpoint: bool) -> None:
        with self._readers_lock:
            while self._idle:
                _drop(self._idle[-1])
                self._idle.pop()
        if (writer := self.writer) is not None:
            try:
                writer.close(checkpoint=checkpoint)
            finally:
                self.writer = None

    def pause(self, deadline: float) -> None:
        """Before a fork, stop new work and close the connections: one that crosses a fork loses commits."""
        if self.mutex._is_owned():
            return
        for lock in (self._gate, self.mutex, self._readers_gate):
            self._paused.append(lock)
            if not lock.acquire(True, _left(deadline)):
                return
        if self._await_reads(deadline):
            if self.path != MEMORY:
                self._has_forked = self._has_forked or self.writer is not None
                self._disconnect(checkpoint=False)
            self._quiet = True

    def resume(self) -> None:
        """After a fork, in the parent."""
        self._quiet = False
        while self._paused:
            _release(self._paused[-1])
            self._paused.pop()

    def adopt(self) -> list[Tx]:
        """After a fork, in the child. Returns the connections that `pause` could not close."""
        stranded = [] if self._quiet else [*filter(None, [self.writer]), *self._idle, *self._lent]
        # Held with no connection in sight, the mutex may belong to a thread that was opening one.
        if not self._quiet and (stranded or not self.closed):
            self._forked_in_use = True
            if self.path != MEMORY:
                _inherited.add(self.path)
            self.writer, self._idle = None, []
        for tx in stranded:
            tx.writing = False
        self._reset_locks()
        self.queue.abandon()
        return stranded


def _release(lock: Any) -> None:
    if lock._is_owned():
        lock.release()


def _left(deadline: float) -> float:
    return max(0.0, deadline - time.monotonic())


def _rolled_back(tx: Tx) -> bool:
    """Whether the connection is free of any transaction now. A full disk has already rolled it back."""
    try:
        if tx.connection.in_transaction:
            tx.run("ROLLBACK")
    except apsw.ConnectionClosedError:
        return False
    except apsw.Error:
        return not tx.connection.in_transaction
    return True


def _drop(tx: Tx) -> None:
    with contextlib.suppress(apsw.Error):
        tx.close(checkpoint=False)
