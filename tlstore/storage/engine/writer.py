"""The writer's state machine: its locks, connection, transaction, savepoints and hooks.

    idle --lock--> locked --begin--> writing --commit--> locked --end--> idle

`end` leads to idle from any state. An interrupt can arrive at any call, so `end` is repeatable, and callers run it
through `complete`. Several writes share one commit by each taking a `Savepoint` between `begin` and `commit`.
"""

import contextlib
import os
import time
from collections.abc import Callable
from functools import partial

import apsw

from tlstore._owned_lock import OwnedLock
from tlstore.errors import Error, InvalidInput, StorageError, Unsupported
from tlstore.log import WARNING, log
from tlstore.storage.engine import residue
from tlstore.storage.engine._cleanup import combined, complete
from tlstore.storage.engine._precheck import Precheck
from tlstore.storage.engine.connection import FAILURES, MEMORY, Options, Tx, failed_commit, timed_out, translate
from tlstore.storage.engine.identity import FileIdentity
from tlstore.storage.engine.opening import reconnect
from tlstore.storage.engine.tasks import current_task
from tlstore.storage.engine.wal import Wal
from tlstore.storage.locks.writer_queue import WriterQueue

Hooks = list[Callable[[], object]]
_MAX_CACHED_HEADERS = 1024
_LONG_WAIT = 5.0


class Writer:
    def __init__(self, options: Options, check_usable: Callable[[], None]) -> None:
        self._options, self._check_usable = options, check_usable
        self.queue = WriterQueue(options.path, enabled=options.path != MEMORY and not options.readonly)
        self.tx: Tx | None = None
        # These are None for a store in memory, and for one that is only read.
        self._precheck: Precheck | None = None
        self._wal: Wal | None = None
        self._identity: FileIdentity | None = None
        self.task: object = None  # The task whose `transaction()` block is open. Others on its thread stay out of it.
        self.last_revision = 0  # The store's revision after this process's last commit.
        self._due: Hooks = []  # The hooks of the transaction that has just ended, last first.
        # A commit hook may add work here. The same thread does it once the lock is free, so it may write.
        self.afterwards: Hooks = []
        self.reset_locks()

    def reset_locks(self) -> None:
        # Threads pass the gate to reach the mutex, so the last holder cannot jump back in ahead of a waiter.
        self.gate, self.mutex = OwnedLock(), OwnedLock()

    def attach(self, tx: Tx) -> Tx:
        """Take a new connection as the writer's own, or close it and raise."""
        try:
            if tx.path != MEMORY and not self._options.readonly:
                tx.value("PRAGMA user_version")  # Opens the WAL of a file that has just been switched to one.
                precheck = self._precheck = Precheck(os.fsencode(os.path.dirname(tx.path)))
                self._identity, self._wal = FileIdentity(tx.path, precheck), Wal(tx, self._options, precheck)
            self.tx = tx
        except BaseException:
            tx.discard()
            raise
        return tx

    def detach(self, *, checkpoint: bool) -> None:
        """Close the connection. With `checkpoint`, the file's last connection folds the WAL into the database."""
        if (tx := self.tx) is None:
            return
        try:
            if checkpoint and self._identity is not None and self._identity.moved():
                checkpoint = False  # SQLite would delete side files that may be another store's by now.
                self._rescue_commits(tx, self._identity)
            elif checkpoint and not self._options.readonly:
                # While others have the store open, the WAL would keep the pages that held removed text.
                with contextlib.suppress(*FAILURES):
                    residue.empty_wal(tx)
        finally:
            try:
                for handle in (self._wal, self._precheck):
                    if handle is not None:
                        handle.close()
                tx.close(checkpoint=checkpoint)
            finally:
                self.tx = self._wal = self._identity = self._precheck = None

    @staticmethod
    def _rescue_commits(tx: Tx, identity: FileIdentity) -> None:
        """Fold the WAL into the database that it has been parted from."""
        with contextlib.suppress(*FAILURES):
            if tx.roll_back() and not identity.has_successor():
                residue.empty_wal(tx)

    def exclude_threads(self, timeout: float) -> bool:
        """Take the mutex in turn, and return whether that was in time."""
        gate, mutex, deadline = self.gate, self.mutex, time.monotonic() + timeout
        try:
            return gate.acquire(timeout) and (mutex.acquire(0) or mutex.acquire(deadline - time.monotonic()))
        finally:
            gate.release()

    def lock(self, timeout: float) -> Tx:
        """Exclude other threads, then other processes, and return the connection. Even if this raises, call `end`."""
        options, deadline = self._options, time.monotonic() + timeout
        locked = (not self.gate.is_held() and self.mutex.acquire(0)) or self.exclude_threads(timeout)
        self._check_usable()
        try:
            if not locked or not self.queue.acquire(deadline - time.monotonic()):
                raise timed_out(options.path, options.timeout)
            if (tx := self.tx) is None:
                tx = self.attach(reconnect(options))
        except FAILURES as error:
            raise translate(error, options) from error
        tx.busy_timeout = deadline - time.monotonic()
        return tx

    def begin(self, timeout: float) -> Tx:
        if self._options.readonly:
            raise Unsupported(f"{self._options.path} was opened with readonly=True")
        asked = time.monotonic()
        tx = self.lock(timeout)
        try:
            tx.run("BEGIN IMMEDIATE")
            known, tx.known_version = tx.known_version, -1
            if tx.connection.data_version() != known or len(tx.headers) > _MAX_CACHED_HEADERS:
                if self._wal is not None:
                    self._wal.catch_up()
                tx.follow_file()
                tx.load_store_state()
        except FAILURES as error:
            raise translate(error, tx) from error
        tx.committed_revision, tx.now = tx.revision, time.time()
        tx.writing = tx.remembers = True
        if (waited := time.monotonic() - asked) > _LONG_WAIT:
            self.afterwards.append(partial(log, WARNING, "a write to %s waited %.1f s for the lock", tx.path, waited))
        return tx

    def current(self) -> Tx:
        """The calling thread's transaction, if it can still commit."""
        if (tx := self.tx) is None or not tx.writing or not self.mutex.is_mine():
            self._check_usable()
            raise InvalidInput(
                f"{self._options.path}: this call is neither inside its thread's transaction nor clear of it; "
                "end a transaction on the thread that began it, and do not write from a signal handler"
            )
        if self.task is not None and self.task is not current_task():
            raise InvalidInput(
                f"{self._options.path}: another task on this thread has a transaction open, and this write would share "
                "its fate; do not await inside `with repo.transaction():`, or use tlstore.aio"
            )
        _check_alive(tx)
        return tx

    def commit(self) -> None:
        self.task = None
        tx, precheck, wal, oversized = self.current(), self._precheck, self._wal, False
        try:
            if precheck is None or wal is None:
                tx.run("COMMIT")
            elif precheck.passes():
                wal.commit()
            else:
                oversized = self._commit_with_checks(tx)
            if wal is not None and wal.inherited:
                wal.sync_inherited()
        except apsw.Error as error:
            if wal is not None and isinstance(error, apsw.IOError):
                wal.may_have_hole = True
            raise failed_commit(error, tx) from error
        self._due, tx.on_commit, tx.on_rollback, tx.writing = tx.on_commit[::-1], [], [], False
        tx.known_version, self.last_revision = tx.connection.data_version(), tx.revision
        if oversized and wal is not None:
            wal.shrink()

    def _commit_with_checks(self, tx: Tx) -> bool:
        assert self._identity is not None
        assert self._wal is not None
        try:
            self._identity.check()
        except StorageError:
            self._rescue_commits(tx, self._identity)
            raise
        return self._wal.commit_and_measure()

    def end(self) -> None:
        """Roll back whatever was not committed, run the hooks, and release whatever was locked."""
        if not self.mutex.is_mine():
            return
        self.task = None
        if (tx := self.tx) is not None:
            tx.remembers = False
            if tx.writing:
                self._due, tx.on_commit, tx.on_rollback, tx.writing = tx.on_rollback, [], [], False
                tx.failure, tx.depth = None, 0
            if tx.connection.in_transaction and not tx.roll_back() and tx.path != MEMORY:
                with contextlib.suppress(apsw.Error):
                    self.detach(checkpoint=False)
        self.queue.release()
        if self._due:
            run_hooks(self._due, 0)
        if not self.afterwards:
            self.mutex.release()
            return
        later, self.afterwards[:] = self.afterwards[:], ()
        self.mutex.release()
        for work in later:
            work()


class Savepoint:
    """A write inside another. If it cannot be undone alone, nothing of the transaction commits."""

    __slots__ = ("_commit_hooks", "_depth", "_open", "_revision", "_rollback_hooks", "_tx", "cause")

    def __init__(self, tx: Tx) -> None:
        # Named by depth, so that one left behind by an interrupt is never taken for an outer one.
        self._tx, self._depth, self._open = tx, tx.depth, False
        self._commit_hooks, self._rollback_hooks, self._revision = len(tx.on_commit), len(tx.on_rollback), tx.revision
        self.cause: Error | None = None

    def begin(self) -> Tx:
        tx = self._tx
        self._run(f"SAVEPOINT s{self._depth}")
        self._open, tx.depth = True, self._depth + 1
        tx.now = time.time()
        return tx

    def release(self) -> None:
        _check_alive(self._tx)
        self._open = False
        self._run(f"RELEASE s{self._depth}")

    def end(self) -> None:
        tx = self._tx
        tx.depth = self._depth
        if not self._open or not tx.writing:
            return
        del tx.on_commit[self._commit_hooks :]
        run_hooks(tx.on_rollback, self._rollback_hooks)
        tx.headers.clear()
        try:
            if tx.failure is None:
                tx.run(f"ROLLBACK TO s{self._depth}")
                tx.load_store_state()
                tx.revision, self._open = self._revision, False
                tx.run(f"RELEASE s{self._depth}")
        except apsw.Error as error:
            forbid_commit(tx, self.cause or error)

    def _run(self, sql: str) -> None:
        try:
            self._tx.run(sql)
        except apsw.Error as error:
            failure = translate(error, self._tx)
            forbid_commit(self._tx, failure)
            raise failure from error


def forbid_commit(tx: Tx, cause: Exception) -> None:
    """Keep a transaction from committing. A callback may swallow the error, and what follows must not land alone."""
    tx.failure = tx.failure or str(cause).removeprefix(f"{tx.path}: ")
    if not tx.connection.in_transaction:
        with contextlib.suppress(apsw.Error):
            tx.run("BEGIN")


def _check_alive(tx: Tx) -> None:
    if tx.failure is not None or not tx.writing or not tx.connection.in_transaction:
        cause = "" if tx.failure is None else f" ({tx.failure})"
        raise StorageError(f"{tx.path}: an earlier failure{cause} rolled the whole transaction back; retry it")


def run_hooks(hooks: Hooks, keep: int) -> None:
    """Run and remove all but the first `keep` hooks, last first. One that fails does not stop the others."""
    errors = []
    while len(hooks) > keep:
        try:
            complete(hooks[-1])
        except BaseException as error:
            errors.append(error)
        hooks.pop()
    if errors:
        raise combined(errors)
