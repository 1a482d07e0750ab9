"""The one way to read and the one way to write, for every thread of a process."""

import contextlib
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

import apsw

from tlstore.errors import Error, InvalidInput, StorageError
from tlstore.storage.engine import blame
from tlstore.storage.engine._cleanup import Block, complete
from tlstore.storage.engine.cache import Cache
from tlstore.storage.engine.connection import FAILURES, MEMORY, Options, Tx, damaged, translate
from tlstore.storage.engine.lifecycle import Connections
from tlstore.storage.engine.sidecar import Sidecar
from tlstore.storage.engine.tasks import current_task
from tlstore.storage.engine.writer import Savepoint, forbid_commit

T = TypeVar("T")
_Steps = tuple[Callable[[], Tx], Callable[[], None], Callable[[], None]]  # begin, commit and end


class Database:
    """A database file: its transactions, and the cache of what they have committed."""

    def __init__(self, options: Options, cache_bytes: int) -> None:
        self.options, self.path, self.cache = options, options.path, Cache(cache_bytes)
        # The unstored end of each redacted draft and its masking context, by session and turn.
        self.draft_tails: dict[tuple[int, str], tuple[str, str]] = {}
        # What to call with the outcome when such a turn ends.
        self.draft_watchers: dict[tuple[int, str], Callable[[str], None]] = {}
        self._connections = Connections(options, self.cache)
        self._writer, self._readers = self._connections.writer, self._connections.readers
        self.groups = self._connections.groups
        # Given a session's id and a read, it describes damage that it finds, looking at that session first.
        self.diagnose: Callable[[str | None, Tx], str | None] | None = None
        self.afterwards = self._writer.afterwards
        try:
            self._connections.open()
        except BaseException as error:
            self._connections.close(wait=False)
            if isinstance(error, FAILURES):
                raise translate(error, options) from error
            raise

    @property
    def closed(self) -> bool:
        return self._connections.closed

    @property
    def sidecar(self) -> Sidecar:
        return self._connections.sidecar

    @property
    def has_reader(self) -> bool:
        return bool(self._readers.idle or self._readers.lent)

    def in_transaction(self) -> bool:
        """Whether the calling thread is inside a write."""
        writer = self._writer
        return writer.mutex.is_mine() and writer.tx is not None and writer.tx.writing

    def read(self, body: Callable[[Tx], T]) -> T:
        """Run `body` on one consistent view. Inside a write, that is the write's own."""
        writer = self._writer
        if (
            writer.mutex.is_mine()
            and (tx := writer.tx) is not None
            and (self.path == MEMORY or (tx.writing and (writer.task is None or writer.task is current_task())))
        ):
            try:
                return body(writer.current() if tx.writing else tx)
            except Exception as error:
                if (failure := self.translated(error, tx)) is None:
                    raise
                if tx.writing and not tx.connection.in_transaction:
                    forbid_commit(tx, failure)
                raise failure from error
        if self.path == MEMORY:
            return self._run_locked(body, changes=False)
        loan: list[Tx] = []
        take_back = partial(self._readers.take_back, loan)
        try:
            self._readers.lend(loan)
            loan[0].run("BEGIN")
            return self._read_checked(body, loan[0]) if self.options.readonly else body(loan[0])
        except Exception as error:
            if (failure := self.translated(error, loan[0] if loan else None)) is None:
                raise
            raise failure from error
        finally:
            complete(take_back)

    def translated(self, error: Exception, tx: Tx | None = None) -> Error | None:
        """The tlstore error for an exception, or None if it is to pass as it is.

        Damage can make sound code raise almost anything. Such an error is put down to it only if some is found.
        """
        if isinstance(error, apsw.Error):
            return None if blame.is_users(error) else translate(error, self.options)
        if isinstance(error, Error) or self.diagnose is None or self.path == MEMORY or not blame.may_be_damage(error):
            return None
        loan: list[Tx] = []
        take_back = partial(self._readers.take_back, loan)
        try:
            self._readers.lend(loan)  # The failed write's own view may be halfway through a change.
            loan[0].run("BEGIN")
            found = self.diagnose(None if tx is None else tx.last_id, loan[0])
        except Exception as failure:
            error.add_note(f"Looking for damage also raised {failure!r}")
            return None
        finally:
            complete(take_back)
        return None if found is None else damaged(self.path, found)

    def _read_checked(self, body: Callable[[Tx], T], tx: Tx) -> T:
        try:
            return body(tx)
        finally:
            try:
                tx.check_read()
            except StorageError:
                self.cache.clear()
                raise

    @property
    def last_revision(self) -> int:
        """The store's revision after this process's last commit."""
        return self._writer.last_revision

    def read_unless_locked(self, body: Callable[[Tx], T]) -> T | None:
        """`read`, or None if it would wait. That is so only in memory, where reads share the writer's connection."""
        self._connections.check_usable()  # Closing holds the readers' gate.
        writer = self._writer
        if self.path != MEMORY or writer.mutex.is_mine():
            return self.read(body)
        try:
            return self.read(body) if writer.mutex.acquire(0) else None
        finally:
            complete(writer.end)

    def try_read_nowait(self, body: Callable[[Tx], T]) -> T | None:
        """A short `read` for an event loop's own thread. It returns None where it would have to wait, or fails.

        It borrows the idle writer, whose pages and headers are current unless another connection has committed.
        """
        writer = self._writer
        if self.path == MEMORY or writer.mutex.is_mine():
            return None
        try:
            if not writer.mutex.acquire(0) or (tx := writer.tx) is None:
                return None
            self._connections.check_usable()
            tx.busy_timeout = 0
            tx.run("BEGIN")
            tx.value("PRAGMA data_version")  # Begins the read, which is when the connection learns of commits.
            tx.remembers = tx.connection.data_version() == tx.known_version
            return body(tx)
        except Exception as error:
            if isinstance(error, Error) or not (isinstance(error, apsw.Error) or blame.may_be_damage(error)):
                raise
            return None
        finally:
            complete(writer.end)

    def write(self, body: Callable[[Tx], T], shared: bool = False) -> T:
        """Run `body` in a `BEGIN IMMEDIATE` transaction, or under a savepoint of this thread's own.

        A `shared` write that would have to wait joins a group instead, so its body may run on another thread, and
        again if the group is rolled back.
        """
        writer = self._writer
        if writer.mutex.is_mine():
            savepoint = Savepoint(writer.current())
            try:
                result = body(savepoint.begin())
                savepoint.release()
            except Exception as error:
                savepoint.cause = self.translated(error, writer.tx)
                if savepoint.cause is None:
                    raise
                raise savepoint.cause from error
            finally:
                complete(savepoint.end)
            return result
        if shared and (self.groups.active or writer.mutex.is_held()) and self.groups.can_wait():
            return self.groups.write(partial(self.write, body))
        try:
            result = body(writer.begin(self.options.timeout))
            writer.commit()
        except Exception as error:
            if (failure := self.translated(error, writer.tx)) is None:
                raise
            raise failure from error
        finally:
            complete(writer.end)
        return result

    def transaction(self, timeout: float | None = None) -> AbstractContextManager[Tx]:
        """`write` as a block. The block's own exceptions pass through untouched."""
        return Block(partial(self._steps, timeout))

    def block(self, check: Callable[[Tx], object] | None) -> AbstractContextManager[None]:
        """`transaction` for a user's code, after a check. Wrapping it in Python would let Ctrl-C leave it open."""

        def enter(_: Tx) -> None:
            if check is not None:
                self.read(check)

        return Block(self._steps_of_task, enter)

    def _steps_of_task(self) -> _Steps:
        """The steps of a block in which the caller may await, and so let other tasks run on this thread."""
        writer, task = self._writer, current_task()
        (begin, commit, end), outer = self._steps(None), writer.task
        nested = writer.mutex.is_mine()

        def claim() -> Tx:
            tx, writer.task = begin(), task
            return tx

        def give_back() -> None:
            if writer.mutex.is_mine():
                writer.task = outer
            end()

        return claim, commit, give_back if nested else end

    def _steps(self, timeout: float | None) -> _Steps:
        writer = self._writer
        if writer.mutex.is_mine():
            savepoint = Savepoint(writer.current())
            return savepoint.begin, savepoint.release, savepoint.end
        return partial(writer.begin, self.options.timeout if timeout is None else timeout), writer.commit, writer.end

    def exclusively(self, body: Callable[[Tx], T]) -> T:
        """Run `body` on the writer's connection, holding its locks but outside any transaction."""
        if self._writer.mutex.is_mine():
            raise InvalidInput("this call cannot run inside a transaction; move it after the block")
        return self._run_locked(body, changes=True)

    def _run_locked(self, body: Callable[[Tx], T], changes: bool) -> T:
        try:
            tx = self._writer.lock(self.options.timeout)
            if changes:
                tx.known_version = -1
            return body(tx)
        except apsw.Error as error:
            raise translate(error, self.options) from error
        finally:
            complete(self._writer.end)

    def close(self) -> None:
        """Wait for the calls in progress, then close every connection."""
        if self._writer.mutex.is_mine():
            raise InvalidInput("a repository cannot be closed inside its own transaction")
        try:
            self._connections.close(wait=True)
        except FAILURES as error:
            raise translate(error, self.options) from error
        self.cache.clear()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        try:
            # Besides a fork, only a thread that will never finish its transaction can hold the lock now.
            if self._writer.mutex.acquire(1.0):
                self._writer.mutex.release()
                with contextlib.suppress(*FAILURES):
                    self._connections.close(wait=False)
                # The connections refer to each other, so they would keep the cache until a full collection.
                self.cache.clear()
        except:  # noqa: E722 (even the built-in names may be gone)
            # At exit, modules may have been emptied already. apsw then closes the connections as they are collected.
            if not is_finalizing():
                raise


class PerDatabase(WeakKeyDictionary[Database, T]):
    """One owner of threads for each database. A forked child has none of the parent's threads, so it starts empty."""

    def __init__(self, make: Callable[[Database], T]) -> None:
        super().__init__()
        self._make = make
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.clear)

    def of(self, database: Database) -> T:
        """The database's own, which is made on first use."""
        return self.get(database) or self.setdefault(database, self._make(database))
