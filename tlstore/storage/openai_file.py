"""Reading the database of an OpenAI Agents `SQLiteSession`, without changing it or the files beside it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import apsw

from tlstore.errors import InvalidInput, Unsupported
from tlstore.model.limits import MESSAGE_BYTES
from tlstore.storage.schema import APPLICATION_ID

MAGIC = b"SQLite format 3\0"


class Item(NamedTuple):
    """A message row. With no `number`, it is the session's own row. `data` is None if it is past the limit.

    `other_branch` marks a message that an `AdvancedSQLiteSession` keeps outside its main branch.
    """

    session_id: str
    number: int | None
    created_at: Any
    data: bytes | None
    other_branch: bool = False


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


def _columns(connection: apsw.Connection, table: str) -> set[Any]:
    return {column for (column,) in connection.execute("SELECT name FROM pragma_table_info(?)", (table,))}


def _tables(connection: apsw.Connection) -> tuple[list[str], list[str]]:
    """The quoted names of the session tables and the message tables, which a user can choose."""
    if connection.pragma("application_id") == APPLICATION_ID:
        raise Unsupported("this is a tlstore database; run `tlstore export` on it, and import the result")
    sessions, messages = [], []
    plain = "SELECT name FROM pragma_table_list WHERE schema = 'main' AND type = 'table' ORDER BY name"
    for (name,) in connection.execute(plain).fetchall():
        columns = _columns(connection, str(name))
        quoted = '"{}"'.format(str(name).replace('"', '""'))
        if columns >= {"id", "session_id", "message_data", "created_at"}:
            messages.append(quoted)
        elif columns == {"session_id", "created_at", "updated_at"}:
            sessions.append(quoted)
    if not messages:
        raise Unsupported("this SQLite database has no table of an OpenAI Agents SQLiteSession")
    return sessions, messages


def _items(connection: apsw.Connection) -> Iterator[Item]:
    sessions, messages = _tables(connection)
    id = "coalesce(CAST(session_id AS TEXT), '')"
    data = f"iif(octet_length(message_data) > {MESSAGE_BYTES}, NULL, coalesce(CAST(message_data AS BLOB), x''))"
    other_branch = "0"
    if _columns(connection, "message_structure") >= {"session_id", "message_id", "branch_id"}:
        other_branch = (
            "(session_id, id) IN (SELECT session_id, message_id FROM message_structure "
            "GROUP BY session_id, message_id HAVING NOT max(branch_id = 'main'))"
        )
    for table in messages:
        query = f"SELECT {id}, coalesce(id, 0), created_at, {data}, {other_branch} FROM {table} ORDER BY session_id, id"
        for session_id, number, created_at, body, is_other in connection.execute(query):
            yield Item(session_id, number, created_at, body, bool(is_other))
    for table in sessions:
        yield from map(Item._make, connection.execute(f"SELECT {id}, NULL, created_at, NULL, 0 FROM {table}"))


def items(path: str) -> Iterator[Item]:
    """Each session's messages in order, then the sessions' own rows.

    Raises `Unsupported` for any other database, and `InvalidInput` for a damaged one.
    """
    path = os.path.realpath(path)
    with contextlib.ExitStack() as stack:
        uri, unlocked = _uri(path, stack)
        before = os.stat(path).st_mtime_ns
        try:
            connection = apsw.Connection(uri, apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI)
            stack.callback(connection.close, True)
            connection.set_busy_timeout(5000)
            connection.execute("PRAGMA trusted_schema = OFF; BEGIN")
            yield from _items(connection)
        except (apsw.Error, UnicodeDecodeError) as error:
            raise InvalidInput(f"the database cannot be read ({error})") from None
        if unlocked and os.stat(path).st_mtime_ns != before:
            raise InvalidInput("the database changed while it was read; import it again")
