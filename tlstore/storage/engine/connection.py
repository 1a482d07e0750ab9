"""One SQLite connection, the state of its transaction, and the translation of its errors."""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, cast

import apsw

from tlstore.errors import Error, InvalidInput, OutcomeUnknown, StorageError, Timeout, Unsupported
from tlstore.model.codec import decode
from tlstore.model.header import Header
from tlstore.storage import schema
from tlstore.storage.engine import restores
from tlstore.storage.engine._cursor import Cursor
from tlstore.storage.locks import guard

MEMORY = ":memory:"
TEMPORARY = ""  # SQLite makes a file with mode 0600, and unlinks it at once.
FAILURES = (apsw.Error, OSError)
# What a sound statement raises when the file's contents are at fault, and not the disk or a lock.
DAMAGE = (apsw.CorruptError, apsw.SQLError, apsw.ConstraintError)
_ROWS_AT_ONCE = 20
_LIST_LENGTH = 512
_FEW_PAGES = 100


class DamageError(StorageError):
    """The file does not hold what tlstore wrote."""


class Options(NamedTuple):
    path: str
    durability: str
    timeout: float
    readonly: bool


class Tx(Cursor):
    """A connection, as the code inside a transaction sees it."""

    def __init__(self, path: str, *, readonly: bool, timeout: float, uri: str | None = None) -> None:
        self.path = path
        self.timeout = self.busy_timeout = timeout
        self._busy_since = 0.0
        flags = apsw.SQLITE_OPEN_READONLY if readonly else apsw.SQLITE_OPEN_READWRITE
        self._protected = path not in (MEMORY, TEMPORARY)
        if self._protected:
            guard.protect(path)
        try:
            self.connection = apsw.Connection(
                uri or path, flags | (apsw.SQLITE_OPEN_URI if uri else 0), statementcachesize=256
            )
        except BaseException:
            self._unprotect()
            raise
        super().__init__(self.connection)
        # Otherwise SQLite plans with the bound values, and so prepares a statement with `LIMIT ?` again on every run.
        self.connection.config(apsw.SQLITE_DBCONFIG_ENABLE_QPSG, True)
        self.connection.set_busy_handler(self._keep_waiting)
        self.writing = False
        self.last_id: str | None = None  # the session to look at first, if a failure may come from damage
        self.now = 0.0
        self.depth = 0  # open savepoints
        self.failure: str | None = None  # why this transaction can no longer commit
        # A hook may be interrupted and run again, so it must be repeatable. It must not write to the store.
        self.on_commit: list[Callable[[], object]] = []
        self.on_rollback: list[Callable[[], object]] = []
        # What the writer knows of the file. It holds until another connection commits or this one rolls back.
        self.known_version = -1
        self.headers: dict[str, Header] = {}
        self.remembers = False  # whether `headers` holds for the present transaction
        self.revision = 0
        self.require_lease = False
        self.oldest_recent = 0  # no session has been `recent` since before this revision
        self.committed_revision = 0
        self._schema_version: int | None = None  # the last that was found recorded in the file
        self._undone: restores.Undone = []
        self._functions: set[str] = set()

    def _keep_waiting(self, attempts: int) -> bool:
        """SQLite's busy handler. Sleeping in Python lets Ctrl-C through."""
        now = time.monotonic()
        if not attempts:
            self._busy_since = now
        left = self._busy_since + self.busy_timeout - now
        if left > 0:
            time.sleep(min(left, 0.0001 * (attempts + 1), 0.01))
        return left > 0

    def is_current(self) -> bool:
        """Whether a new read would see the latest commit. Only a read-only connection can fall behind."""
        return True

    def check_read(self) -> None:
        """Raise if the read that has just ended may not have seen one state of the store."""

    def original(self) -> "Tx":
        """The connection to the store's own file, where this one is to a copy."""
        return self

    def next_revision(self) -> int:
        """A revision that the store has never used."""
        self.revision += 1
        return self.revision

    def is_committed(self, revision: int) -> bool:
        """Whether a revision that this transaction sees is sure to outlive it."""
        return not self.writing or revision <= self.committed_revision

    def is_undone(self, revision: int) -> bool:
        """Whether a restore has taken back a revision, and the store has been written to since."""
        ranges = self._undone if self.writing else restores.undone(self)
        return bool(ranges) and any(low < revision <= high for low, high in ranges)

    def follow_file(self) -> None:
        """At the start of a write, deal with what others may have done to the whole file: an upgrade, or a restore."""
        version = restores.schema_version(self)
        if self.value("PRAGMA user_version") != len(schema.LADDER):
            schema.upgrade(self, self.path)  # It refuses a newer format.
        elif version == self._schema_version:
            return
        if restores.is_unrecorded(self):
            self.record_restore()
        else:
            self._schema_version = version
        self._undone = restores.undone(self)

    def record_restore(self) -> None:
        latest = self.value(f"SELECT {LATEST_REVISION}")
        restores.record(self, latest, latest)

    def record_schema_version(self) -> None:
        restores.record_schema_version(self)

    def load_store_state(self) -> None:
        """Forget the remembered headers, and reread the store's revision and settings."""
        self.headers.clear()
        self.oldest_recent = 0
        ((self.revision, self.require_lease),) = self.rows(
            f"SELECT {LATEST_REVISION}, EXISTS (SELECT 1 FROM settings WHERE name = 'require_lease')"
        )
        if self._undone:
            self.revision = max(self.revision, self._undone[-1][1])

    @contextlib.contextmanager
    def reading_once(self) -> Iterator[None]:
        """Reuse a few buffers for a long read's pages. Filling the whole page cache costs a page fault for each."""
        size = self.value("PRAGMA cache_size")
        try:
            self.run(f"PRAGMA cache_size = {_FEW_PAGES}")
            yield
        finally:
            self.run(f"PRAGMA cache_size = {size}")

    def rows_among(self, sql: str, *values: Any, among: Sequence[Any]) -> list[Any]:
        """The rows of a query that ends in `IN`. The lists have few lengths, so their statements stay prepared."""
        found = []
        for start in range(0, len(among), _LIST_LENGTH):
            some = among[start : start + _LIST_LENGTH]
            padding = [None] * ((1 << (len(some) - 1).bit_length()) - len(some))
            found += self.rows(f"{sql} (?{', ?' * (len(some) + len(padding) - 1)})", *values, *some, *padding)
        return found

    def insert_many(self, into: str, row: str, rows: Sequence[tuple[Any, ...]]) -> None:
        """`run_many` for an `INSERT`, given the SQL of one row's values. Many rows to a statement take half the time.

        After an error some of them may be stored, so the caller must roll back.
        """
        sql, bulk = f"INSERT OR FAIL INTO {into} VALUES ", len(rows) - len(rows) % _ROWS_AT_ONCE
        groups = (tuple(chain.from_iterable(rows[at : at + _ROWS_AT_ONCE])) for at in range(0, bulk, _ROWS_AT_ONCE))
        self.run_many(sql + ", ".join([row] * _ROWS_AT_ONCE), groups)
        self.run_many(sql + row, rows[bulk:])

    def define(self, name: str, function: Callable[..., Any]) -> None:
        """Make a function callable from SQL. Defining it a second time would discard the prepared statements."""
        if name not in self._functions:
            self.connection.create_scalar_function(name, function)
            self._functions.add(name)

    def tokenize(self, text: str, tokenizer: str, *arguments: str) -> list[str]:
        """The terms that an FTS5 tokenizer finds in a text."""
        split = self.connection.fts5_tokenizer(tokenizer, list(arguments))
        found = split(text.encode(), apsw.FTS5_TOKENIZE_DOCUMENT, None, include_offsets=False, include_colocated=False)
        return cast("list[str]", found)

    def close(self, *, checkpoint: bool) -> None:
        """Close. With `checkpoint`, the file's last connection folds the WAL into the database."""
        try:
            self.connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, not checkpoint)
        except apsw.ConnectionClosedError:
            pass
        finally:
            self.connection.close(force=True)
            self._unprotect()

    def discard(self) -> None:
        with contextlib.suppress(apsw.Error):
            self.close(checkpoint=False)

    def roll_back(self) -> bool:
        """Return whether the connection is free of any transaction now. A full disk has already rolled it back."""
        try:
            if self.connection.in_transaction:
                self.run("ROLLBACK")
        except apsw.ConnectionClosedError:
            return False
        except apsw.Error:
            return not self.connection.in_transaction
        return True

    def _unprotect(self) -> None:
        if self._protected:
            self._protected = False
            guard.unprotect(self.path)


@contextlib.contextmanager
def scratch(sql: str) -> Iterator[Tx]:
    """A temporary database in memory, inside a transaction that has run `sql`."""
    tx = Tx(MEMORY, readonly=False, timeout=0)
    try:
        tx.rows(f"BEGIN; {sql}")
        yield tx
    finally:
        tx.close(checkpoint=False)


@contextlib.contextmanager
def private(path: str) -> Iterator[Tx]:
    """A connection to a file that nothing else has open."""
    tx = Tx(path, readonly=False, timeout=0)
    try:
        tx.rows("PRAGMA secure_delete = ON; PRAGMA fullfsync = ON")
        yield tx
    finally:
        tx.close(checkpoint=True)


LATEST_REVISION = (
    "max(coalesce((SELECT max(revision) FROM sessions), 0), coalesce((SELECT max(revision) FROM deletions), 0))"
)


def timed_out(path: str, timeout: float) -> Timeout:
    return Timeout(f"{path}: another writer held the lock for over {timeout:g} s; retry, or raise `timeout`")


def damaged(path: str, cause: object) -> DamageError:
    return DamageError(f"{path} is damaged ({cause}); restore a backup, or save the rest with `tlstore recover`")


def not_a_database(path: str) -> Unsupported:
    return Unsupported(
        f"{path} is not a SQLite database; give tlstore a file of its own, or if it was a store, run `tlstore recover`"
    )


def failed_commit(error: apsw.Error, tx: Tx) -> Error:
    """The tlstore error for a `COMMIT` that raised. Recovery may still find what a failed write or sync left."""
    if isinstance(error, (apsw.BusyError, apsw.FullError, *DAMAGE)):
        return translate(error, tx)
    number = tx.connection.system_errno if isinstance(error, apsw.IOError) else 0
    cause = f"{error}: {os.strerror(number)}" if number else error
    return OutcomeUnknown(f"{tx.path}: the commit failed ({cause}) but may have landed; retrying it is safe")


def translate(error: BaseException, source: Options | Tx) -> Error:
    """The tlstore error for one of `FAILURES`."""
    path = source.path
    if isinstance(error, apsw.BusyError):
        return timed_out(path, source.timeout)
    if isinstance(error, apsw.FullError) or (isinstance(error, OSError) and error.errno == errno.ENOSPC):
        return StorageError(f"{path}: the disk is full, and nothing was written; free some space and retry")
    if isinstance(error, apsw.NotADBError):
        return not_a_database(path)
    if isinstance(error, apsw.TooBigError):
        return InvalidInput(f"{path}: a value is too large for SQLite")
    if isinstance(error, apsw.CorruptError):
        return damaged(path, error)
    return (DamageError if isinstance(error, DAMAGE) else StorageError)(f"{path}: {error}")


def decoded(raw: bytes, what: str) -> Any:
    """Decode stored JSON, or raise a `StorageError` that names it."""
    try:
        return decode(raw)
    except (ValueError, TypeError, RecursionError) as error:
        raise StorageError(f"{what} is damaged ({error}); run `tlstore check`") from None
