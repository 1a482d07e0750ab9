"""The one way to read and the one way to write, for every thread of a process.

An interrupt can arrive at any call. So each cleanup step can be repeated, and `complete` repeats it until it ends.
"""

import contextlib
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeVar

import apsw

from tlstore.errors import Error, InvalidInput, StorageError, Unsupported
from tlstore.storage.engine import forking
from tlstore.storage.engine._cleanup import Block, complete
from tlstore.storage.engine.cache import Cache
from tlstore.storage.engine.connection import FAILURES, MEMORY, Tx, failed_commit, translate
from tlstore.storage.engine.opening import Options
from tlstore.storage.engine.pool import Pool

T = TypeVar("T")
_Hooks = list[Callable[[], object]]
_Steps = tuple[Callable[[], Tx], Callable[[], None], Callable[[], None]]

_REMEMBERED_HEADERS = 1024


class Database:
    """A database file: its transactions, and the cache of what they have committed."""

    def __init__(self, options: Options, cache_bytes: int) -> None:
        self.options = options
        self.path = options.path
        self.cache = Cache(cache_bytes)
        # The unstored end of each redacted draft, by session and turn.
        self.draft_tails: dict[tuple[int, str], str] = {}
        # What is left to do for the transaction that has just ended, last first.
        self._due: _Hooks = []
        # A commit hook may add work here. The same thread does it once the lock is free, so it may write.
        self.afterwards: _Hooks = []
        self._pool = Pool(options)
        try:
            forking.register(self._pool, self.cache)
            self._pool.open()
        except BaseException as error:
            self._close(patient=False)
            if isinstance(error, FAILURES):
                raise self._translate(error) from error
            raise

    @property
    def closed(self) -> bool:
        return self._pool.closed

    def in_transaction(self) -> bool:
        """Whether the calling thread is inside a write."""
        pool = self._pool
        return bool(pool.mutex._is_owned()) and pool.writer is not None and pool.writer.writing

    def read(self, body: Callable[[Tx], T]) -> T:
        """Run `body` on one consistent view. Inside a write, that is the write's own."""
        pool = self._pool
        if pool.mutex._is_owned() and (tx := pool.writer) is not None and (tx.writing or self.path == MEMORY):
            try:
                return body(self._current() if tx.writing else tx)
            except apsw.Error as error:
                failure = self._translate(error)
                if tx.writing and not tx.connection.in_transaction:
                    _doom(tx, failure)
                raise failure from error
        if self.path == MEMORY:
            return self._alone(body, changes=False)
        loan: list[Tx] = []
        take_back = partial(pool.take_back, loan)
        try:
            pool.lend(loan)
            loan[0].run("BEGIN")
            return body(loan[0])
        except apsw.Error as error:
            raise self._translate(error) from error
        finally:
            complete(take_back)

    def try_read_nowait(self, body: Callable[[Tx], T]) -> T | None:
        """A short `read` for an event loop's own thread. It returns None where it would have to wait, or fails.

        It borrows the idle writer, whose pages and headers are current unless another connection has committed.
        """
        pool = self._pool
        if self.path == MEMORY or pool.mutex._is_owned():
            return None
        try:
            if not pool.mutex.acquire(False) or (tx := pool.writer) is None:
                return None
            pool.check_usable()
            tx.patience = 0
            tx.run("BEGIN")
            tx.value("PRAGMA data_version")  # Begins the read, which is when the connection learns of commits.
            tx.remembers = tx.connection.data_version() == tx.known_version
            return body(tx)
        except apsw.Error:
            return None
        finally:
            complete(self._end)

    def write(self, body: Callable[[Tx], T]) -> T:
        """Run `body` in a `BEGIN IMMEDIATE` transaction, or under a savepoint of this thread's own."""
        if self._pool.mutex._is_owned():
            savepoint = _Savepoint(self._current())
            try:
                result = body(savepoint.begin())
                savepoint.release()
            except apsw.Error as error:
                savepoint.cause = self._translate(error)
                raise savepoint.cause from error
            finally:
                complete(savepoint.end)
            return result
        try:
            result = body(self._begin(self.options.timeout))
            self._commit()
        except apsw.Error as error:
            raise self._translate(error) from error
        finally:
            complete(self._end)
        return result

    def transaction(self, timeout: float | None = None) -> AbstractContextManager[Tx]:
        """`write` as a block. The block's own exceptions pass through untouched."""
        return Block(partial(self._plan, timeout))

    def block(self, check: Callable[[Tx], object] | None) -> AbstractContextManager[None]:
        """`transaction` for a user's code, after a check. Wrapping it in Python would let Ctrl-C leave it open."""

        def enter(_: Tx) -> None:
            if check is not None:
                self.read(check)

        return Block(partial(self._plan, None), enter)

    def _plan(self, timeout: float | None) -> _Steps:
        if self._pool.mutex._is_owned():
            savepoint = _Savepoint(self._current())
            return savepoint.begin, savepoint.release, savepoint.end
        return partial(self._begin, self.options.timeout if timeout is None else timeout), self._commit, self._end

    def exclusively(self, body: Callable[[Tx], T]) -> T:
        """Run `body` on the writer's connection, in its turn but outside any transaction."""
        if self._pool.mutex._is_owned():
            raise InvalidInput("this call cannot run inside a transaction; move it after the block")
        return self._alone(body, changes=True)

    def _alone(self, body: Callable[[Tx], T], changes: bool) -> T:
        try:
            try:
                tx = self._pool.lock(self.options.timeout)
            except OSError as error:
                raise self._translate(error) from error
            if changes:
                tx.known_version = -1
            return body(tx)
        except apsw.Error as error:
            raise self._translate(error) from error
        finally:
            complete(self._end)

    def _begin(self, timeout: float) -> Tx:
        if self.options.readonly:
            raise Unsupported(f"{self.path} was opened with readonly=True")
        try:
            tx = self._pool.lock(timeout)
            tx.run("BEGIN IMMEDIATE")
            known, tx.known_version = tx.known_version, -1
            if tx.connection.data_version() != known or len(tx.headers) > _REMEMBERED_HEADERS:
                tx.load_store_state()
        except FAILURES as error:
            raise self._translate(error) from error
        tx.committed_revision, tx.now = tx.revision, time.time()
        tx.writing = tx.remembers = True
        return tx

    def _commit(self) -> None:
        tx = self._current()
        try:
            tx.run("COMMIT")
        except apsw.Error as error:
            raise failed_commit(error, tx) from error
        self._due, tx.on_commit, tx.on_rollback, tx.writing = tx.on_commit[::-1], [], [], False
        tx.known_version = tx.connection.data_version()

    def _end(self) -> None:
        """Roll back whatever was not committed, run the hooks, and release whatever was locked."""
        pool = self._pool
        if not pool.mutex._is_owned():
            return
        if (tx := pool.writer) is not None:
            tx.remembers = False
            if tx.writing:
                self._due, tx.on_commit, tx.on_rollback, tx.writing = tx.on_rollback, [], [], False
                tx.failure, tx.depth = None, 0
            if tx.connection.in_transaction:
                pool.roll_back(tx)
        pool.queue.release()
        if self._due:
            _run_hooks(self._due, 0)
        if not self.afterwards:
            pool.mutex.release()
            return
        later, self.afterwards = self.afterwards, []
        pool.mutex.release()
        for work in later:
            work()

    def _current(self) -> Tx:
        """The calling thread's transaction, if it can still commit."""
        pool = self._pool
        tx = pool.writer
        if tx is None or not tx.writing or not pool.mutex._is_owned():
            pool.check_usable()
            raise InvalidInput(
                f"{self.path}: this call is neither inside its thread's transaction nor clear of it; "
                "end a transaction on the thread that began it, and do not write from a signal handler"
            )
        _check_alive(tx)
        return tx

    def _translate(self, error: BaseException) -> Error:
        return translate(error, self.path, self.options.timeout)

    def close(self) -> None:
        """Wait for the calls in progress, then close every connection."""
        if self._pool.mutex._is_owned():
            raise InvalidInput("a repository cannot be closed inside its own transaction")
        try:
            self._close(patient=True)
        except FAILURES as error:
            raise self._translate(error) from error

    def _close(self, patient: bool) -> None:
        self._pool.close(patient=patient)
        forking.unregister(self._pool)
        self.cache.clear()

    def __del__(self) -> None:
        # Besides a fork, only a thread that will never finish its transaction can hold the lock now.
        pool = self._pool
        if pool.mutex.acquire(True, 1.0):
            pool.mutex.release()
            with contextlib.suppress(*FAILURES):
                pool.close(patient=False)
                forking.unregister(pool)


class _Savepoint:
    """A write inside another. If it cannot be undone alone, nothing of the transaction commits."""

    __slots__ = ("_depth", "_marks", "_open", "_tx", "cause")

    def __init__(self, tx: Tx) -> None:
        # Named by depth, so that one left behind by an interrupt is never taken for an outer one.
        self._tx, self._depth, self._open = tx, tx.depth, False
        self._marks = len(tx.on_commit), len(tx.on_rollback), tx.revision
        self.cause: Error | None = None

    def begin(self) -> Tx:
        tx = self._tx
        self._control(f"SAVEPOINT s{self._depth}")
        self._open, tx.depth = True, self._depth + 1
        tx.now = time.time()
        return tx

    def release(self) -> None:
        _check_alive(self._tx)
        self._open = False
        self._control(f"RELEASE s{self._depth}")

    def end(self) -> None:
        tx = self._tx
        tx.depth = self._depth
        if not self._open or not tx.writing:
            return
        del tx.on_commit[self._marks[0] :]
        _run_hooks(tx.on_rollback, self._marks[1])
        tx.headers.clear()
        try:
            if tx.failure is None:
                tx.run(f"ROLLBACK TO s{self._depth}")
                tx.load_store_state()
                tx.revision, self._open = self._marks[2], False
                tx.run(f"RELEASE s{self._depth}")
        except (apsw.Error, Unsupported) as error:
            _doom(tx, self.cause or error)

    def _control(self, sql: str) -> None:
        tx = self._tx
        try:
            tx.run(sql)
        except apsw.Error as error:
            failure = translate(error, tx.path, tx.timeout)
            _doom(tx, failure)
            raise failure from error


def _doom(tx: Tx, cause: Exception) -> None:
    """Keep a transaction from committing. A callback may swallow the error, and what follows must not land alone."""
    tx.failure = tx.failure or str(cause).removeprefix(f"{tx.path}: ")
    if not tx.connection.in_transaction:
        with contextlib.suppress(apsw.Error):
            tx.run("BEGIN")


def _check_alive(tx: Tx) -> None:
    if tx.failure is not None or not tx.writing or not tx.connection.in_transaction:
        cause = "" if tx.failure is None else f" ({tx.failure})"
        raise StorageError(f"{tx.path}: an earlier failure{cause} rolled the whole transaction back; retry it")


def _run_hooks(hooks: _Hooks, keep: int) -> None:
    """Run and remove all but the first `keep` hooks, last first. One that raises gets a second try."""
    failure = None
    while len(hooks) > keep:
        try:
            hooks[-1]()
        except BaseException as error:
            failure = failure or error
            with contextlib.suppress(Exception):
                hooks[-1]()
        hooks.pop()
    if failure is not None:
        raise failure
