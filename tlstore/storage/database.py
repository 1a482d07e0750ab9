"""The one way to read and the one way to write, for every thread of a process."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import TypeVar

import apsw

from tlstore.errors import InvalidInput, StorageError, Unsupported
from tlstore.storage import opening
from tlstore.storage.cache import Cache
from tlstore.storage.connection import FAILURES, MEMORY, Tx, timed_out, translate
from tlstore.storage.opening import Options
from tlstore.storage.queue import WriterQueue

T = TypeVar("T")

_IDLE_READERS = 8
_REMEMBERED_HEADERS = 1024
_FORK_WAIT = 5.0
_CLOSE_WAIT = 0.25


class _NoQueue(WriterQueue):
    """A store in memory or a read-only one has no other process to be fair to."""

    def acquire(self, timeout: float) -> bool:
        return True


class Database:
    """A database file: one writer connection behind a fair lock, a pool of readers, and the cache."""

    def __init__(self, options: Options, cache_bytes: int) -> None:
        self.options = options
        self.path = options.path
        self.cache = Cache(cache_bytes)
        self.closed = False
        # The unstored end of each redacted draft, by session and turn.
        self.draft_tails: dict[tuple[int, str], str] = {}
        self._queue = (_NoQueue if self.path == MEMORY or options.readonly else WriterQueue)(self.path)
        self._writer: Tx | None = None
        self._idle: list[Tx] = []
        self._reset_locks()
        with _registry_lock:
            _databases.add(self)
        try:
            with self._mutex:
                self._check_usable()
                self._writer = opening.prepare(options, self._queue)
        except BaseException as error:
            self.closed = True
            self._queue.close()
            if isinstance(error, FAILURES):
                raise self._translate(error) from error
            raise

    def _reset_locks(self) -> None:
        # Writers pass the gate to reach the mutex, so the last holder cannot jump back in ahead of a waiter.
        self._gate, self._mutex = threading.RLock(), threading.RLock()
        self._pool_lock = threading.RLock()
        self._busy: set[Tx] = set()
        self._owner: int | None = None

    def in_transaction(self) -> bool:
        """Whether the calling thread is inside a write."""
        return self._owner == get_ident()

    def read(self, body: Callable[[Tx], T]) -> T:
        """Run `body` on one consistent view. Inside a write, that is the write's own."""
        try:
            if self._owner == get_ident():
                return body(self._current())
            if self.path == MEMORY:
                return self.exclusively(body)
            tx = None
            try:
                with self._pool_lock:
                    self._check_usable()
                    tx = self._idle.pop() if self._idle else opening.connect(self.options, writer=False)
                    self._busy.add(tx)
                tx.run("BEGIN")
                return body(tx)
            finally:
                if tx is not None:
                    self._return(tx)
        except apsw.Error as error:
            raise self._translate(error) from error

    def _return(self, tx: Tx) -> None:
        reusable = False
        try:
            if tx.connection.in_transaction:
                tx.run("ROLLBACK")
            reusable = not self.closed and len(self._idle) < _IDLE_READERS
        finally:
            if reusable:
                self._idle.append(tx)
            else:
                tx.close(checkpoint=False)
            self._busy.discard(tx)

    def write(self, body: Callable[[Tx], T]) -> T:
        """Run `body` in a `BEGIN IMMEDIATE` transaction, or under a savepoint of this thread's own."""
        if self._owner == get_ident():
            with self.transaction() as tx:
                try:
                    return body(tx)
                except apsw.Error as error:
                    raise self._translate(error) from error
        try:
            result = body(self._begin(self.options.timeout))
            self._commit()
        except apsw.Error as error:
            raise self._translate(error) from error
        finally:
            self._end()
        return result

    @contextlib.contextmanager
    def transaction(self, timeout: float | None = None) -> Iterator[Tx]:
        """`write` as a block. The block's own exceptions pass through untouched."""
        if self._owner != get_ident():
            try:
                yield self._begin(self.options.timeout if timeout is None else timeout)
                self._commit()
            finally:
                self._end()
            return
        tx = self._current()
        marks = len(tx.on_commit), len(tx.on_rollback)
        self._control(tx, "SAVEPOINT nested")
        tx.now = time.time()
        try:
            yield tx
        except BaseException:
            del tx.on_commit[marks[0] :]
            while len(tx.on_rollback) > marks[1]:
                tx.on_rollback.pop()()
            tx.headers.clear()
            if tx.writing:
                self._undo_savepoint(tx)
            raise
        self._control(self._current(), "RELEASE nested")

    def _undo_savepoint(self, tx: Tx) -> None:
        # A full disk has already rolled everything back. If only the undo fails, nothing may commit.
        if tx.connection.in_transaction:
            try:
                tx.rows("ROLLBACK TO nested; RELEASE nested")
                tx.load_store_state()
            except apsw.Error:
                self._roll_back(tx)

    def exclusively(self, body: Callable[[Tx], T]) -> T:
        """Run `body` on the writer's connection, in its turn but outside any transaction."""
        if self._owner == get_ident():
            raise InvalidInput("this call cannot run inside a transaction; move it after the block")
        try:
            tx = self._lock(self.options.timeout)
            tx.known_version = -1
            return body(tx)
        except apsw.Error as error:
            raise self._translate(error) from error
        finally:
            self._end()

    def _lock(self, timeout: float) -> Tx:
        """Take this process's turn. The caller runs `_end` whatever happens."""
        start = time.monotonic()
        try:
            locked = self._gate.acquire(True, timeout) and self._mutex.acquire(
                True, max(0.0, start + timeout - time.monotonic())
            )
        finally:
            _release(self._gate)
        try:
            if not locked or not self._check_usable()._queue.acquire(max(0.0, start + timeout - time.monotonic())):
                raise timed_out(self.path, self.options.timeout)
            if self._writer is None:
                self._writer = opening.connect(self.options, writer=True)
        except FAILURES as error:
            raise self._translate(error) from error
        self._writer.patience = start + timeout - time.monotonic()
        return self._writer

    def _begin(self, timeout: float) -> Tx:
        if self.options.readonly:
            raise Unsupported(f"{self.path} was opened with readonly=True")
        tx = self._lock(timeout)
        try:
            tx.run("BEGIN IMMEDIATE")
            version = tx.connection.data_version()
            if version != tx.known_version or len(tx.headers) > _REMEMBERED_HEADERS:
                tx.load_store_state()
        except apsw.Error as error:
            raise self._translate(error) from error
        tx.known_version, tx.committed_revision, tx.now = -1, tx.revision, time.time()
        tx.writing = True
        self._owner = get_ident()
        return tx

    def _commit(self) -> None:
        tx = self._current()
        try:
            tx.run("COMMIT")
        except apsw.Error as error:
            raise translate(error, self.path, self.options.timeout, committing=True) from error
        tx.known_version = tx.connection.data_version()
        tx.writing, self._owner = False, None
        tx.on_rollback.clear()
        self._queue.release()
        if tx.on_commit:
            hooks, tx.on_commit = tx.on_commit, []
            _run_all(hooks)

    def _end(self) -> None:
        """Roll back whatever was not committed, and release whatever was locked."""
        if not self._mutex._is_owned():  # type: ignore[attr-defined]
            return
        try:
            tx = self._writer
            if tx is not None and (tx.writing or tx.connection.in_transaction):
                tx.writing, self._owner = False, None
                tx.on_commit.clear()
                self._roll_back(tx)
                while tx.on_rollback:
                    tx.on_rollback.pop()()
        finally:
            try:
                self._queue.release()
            finally:
                self._mutex.release()

    def _roll_back(self, tx: Tx) -> None:
        # The error that led here is the one to report, and SQLite ends the transaction even if this fails.
        with contextlib.suppress(apsw.Error):
            tx.run("ROLLBACK")

    def _current(self) -> Tx:
        tx = self._check_usable()._writer
        if tx is None or not tx.connection.in_transaction:
            raise StorageError(f"{self.path}: an earlier failure rolled the whole transaction back; retry it")
        return tx

    def _control(self, tx: Tx, sql: str) -> None:
        try:
            tx.run(sql)
        except apsw.Error as error:
            self._roll_back(tx)
            raise self._translate(error) from error

    def _translate(self, error: BaseException) -> Exception:
        return translate(error, self.path, self.options.timeout)

    def _check_usable(self) -> "Database":
        if self.closed:
            raise InvalidInput(f"the repository for {self.path} is closed")
        if _unusable and self.path in _unusable:
            raise StorageError(
                f"{self.path} was in use when this process was forked, so the child cannot open it safely; "
                "fork outside a transaction, or use the spawn start method"
            )
        return self

    def close(self) -> None:
        """Wait for a write in progress, then close every connection."""
        if self._owner == get_ident():
            raise InvalidInput("a repository cannot be closed inside its own transaction")
        with self._mutex, self._pool_lock:
            if self.closed:
                return
            self.closed = True
            self.cache.clear()
            try:
                # The last close deletes the WAL, which must not race another process's first open.
                self._disconnect(checkpoint=self._queue.acquire(_CLOSE_WAIT))
            except FAILURES as error:
                raise self._translate(error) from error
            finally:
                self._queue.release()
                self._queue.close()

    def _disconnect(self, checkpoint: bool) -> None:
        while self._idle:
            self._idle.pop().close(checkpoint=checkpoint and self._writer is None)
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close(checkpoint=checkpoint)

    def __del__(self) -> None:
        if not self.closed:
            with contextlib.suppress(*FAILURES):
                self._disconnect(checkpoint=False)
                self._queue.close()

    def _before_fork(self) -> None:
        """Stop new work and close the connections: one that crosses a fork loses commits."""
        self._paused = []
        deadline = time.monotonic() + _FORK_WAIT
        self._quiet = self._owner != get_ident()
        for lock in (self._gate, self._mutex, self._pool_lock):
            if self._quiet and lock.acquire(True, max(0.0, deadline - time.monotonic())):
                self._paused.append(lock)
            else:
                self._quiet = False
        while self._quiet and self._busy:
            self._quiet = time.monotonic() < deadline
            time.sleep(0.001)
        if self._quiet and self.path != MEMORY:
            self._disconnect(checkpoint=False)

    def _after_fork_in_parent(self) -> None:
        while self._paused:
            self._paused.pop().release()

    def _after_fork_in_child(self) -> None:
        if not self._quiet:
            if self.path == MEMORY:
                self.closed = True
            else:
                _unusable.add(self.path)
            _abandon([self._writer, *self._idle, *self._busy])
            self._writer, self._idle = None, []
        self._reset_locks()
        self._queue.abandon()
        self.cache.after_fork()


def _release(lock: "threading.RLock") -> None:
    if lock._is_owned():  # type: ignore[attr-defined]
        lock.release()


def _run_all(hooks: list[Callable[[], object]]) -> None:
    """Run every hook even if one raises: each belongs to a different committed write."""
    failure = None
    for hook in hooks:
        try:
            hook()
        except BaseException as error:
            failure = failure or error
    if failure is not None:
        raise failure


def _abandon(connections: list[Tx | None]) -> None:
    """Keep the parent's connections from ever being closed here, which would roll back under its feet."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(connections))


_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
_forking: list[Database] = []
_unusable: set[str] = set()
_registry_lock = threading.RLock()


def _before_fork() -> None:
    _registry_lock.acquire()
    _forking.extend(database for database in _databases if not database.closed)
    for database in _forking:
        database._before_fork()


def _after_fork_in_parent() -> None:
    while _forking:
        _forking.pop()._after_fork_in_parent()
    _registry_lock.release()


def _after_fork_in_child() -> None:
    global _registry_lock
    _registry_lock = threading.RLock()
    while _forking:
        _forking.pop()._after_fork_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
