"""Opening another program's database, without changing it or the files beside it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import apsw

from tlstore.errors import InvalidInput, Unsupported
from tlstore.storage.schema import APPLICATION_ID

MAGIC = b"SQLite format 3\0"

_FAILURES = apsw.Error, UnicodeDecodeError


class Source:
    """One consistent view of the file. `tables` has the columns of each plain table, by name."""

    def __init__(self, connection: apsw.Connection) -> None:
        self._connection = connection
        plain = "SELECT name FROM pragma_table_list WHERE schema = 'main' AND type = 'table' ORDER BY name"
        self.tables: dict[str, set[str]] = {
            name: {column for (column,) in self.rows("SELECT name FROM pragma_table_info(?)", name)}
            for (name,) in self.rows(plain)
        }

    def has(self, table: str, *columns: str) -> bool:
        return table in self.tables and self.tables[table].issuperset(columns)

    def rows(self, sql: str, *values: Any) -> Iterator[Any]:
        """Raises `InvalidInput` on reaching damage."""
        try:
            yield from self._connection.execute(sql, values)
        except _FAILURES as error:
            raise _unreadable(error) from None

    def keys(self, sql: str, *values: Any) -> Iterator[tuple[Any, ...]]:
        """`rows` with columns from `names`. A name that is not UTF-8 stays bytes, so that only its own row is lost."""
        for row in self.rows(sql, *values):
            yield tuple(map(_decoded, row))

    def row(self, table: str, columns: str, rowid: int) -> Any:
        """One row, so that a damaged page costs only the rows on it. Raises `InvalidInput`."""
        for row in self.rows(f"SELECT {columns} FROM {table} WHERE rowid = ?", rowid):
            return row
        raise InvalidInput("the database's index names a row that its table lacks")


def names(*columns: str) -> str:
    """SQL that selects columns of text for `Source.keys`."""
    return ", ".join(f"iif(typeof({column}) = 'text', CAST({column} AS BLOB), NULL)" for column in columns)


def _decoded(value: Any) -> Any:
    try:
        return value.decode() if type(value) is bytes else value
    except UnicodeDecodeError:
        return value


def _unreadable(error: Exception) -> InvalidInput:
    return InvalidInput(f"the database cannot be read ({error})")


def _uri(path: str, stack: contextlib.ExitStack) -> tuple[str, bool]:
    """How to open the file, and whether that takes no locks. Even a read-only open would create a WAL."""
    if os.path.exists(f"{path}-wal") and not os.path.exists(f"{path}-shm"):
        # Nobody has it open, and reading its WAL needs an index file, so that is made beside a copy.
        copy = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "copy")
        shutil.copyfile(path, copy)
        shutil.copyfile(f"{path}-wal", f"{copy}-wal")
        return Path(copy).as_uri(), False
    if os.path.exists(f"{path}-wal") or os.path.exists(f"{path}-journal"):
        return f"{Path(path).as_uri()}?readonly_shm=1", False
    return f"{Path(path).as_uri()}?immutable=1", True


@contextlib.contextmanager
def opened(path: str) -> Iterator[Source]:
    """Raises `Unsupported` for a store of tlstore's, and `InvalidInput` for a damaged file."""
    path = os.path.realpath(path)
    with contextlib.ExitStack() as stack:
        uri, unlocked = _uri(path, stack)
        before = os.stat(path).st_mtime_ns
        try:
            connection = apsw.Connection(uri, apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI)
            stack.callback(connection.close, True)
            connection.set_busy_timeout(5000)
            connection.execute("PRAGMA trusted_schema = OFF; BEGIN")
            if connection.pragma("application_id") == APPLICATION_ID:
                raise Unsupported("this is a tlstore database; run `tlstore export` on it, and import the result")
        except _FAILURES as error:
            raise _unreadable(error) from None
        yield Source(connection)
        if unlocked and os.stat(path).st_mtime_ns != before:
            raise InvalidInput("the database changed while it was read; import it again")
