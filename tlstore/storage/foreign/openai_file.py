"""The tables of an OpenAI Agents `SQLiteSession`, whose names a user can choose.

Keys come from the indexes, and each row is then read alone.
"""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from tlstore.model.limits import MESSAGE_BYTES
from tlstore.storage.foreign.source import Source

_SESSION_COLUMNS = {"session_id", "created_at", "updated_at"}
_SESSION_ID = "CAST(ifnull(session_id, '') AS BLOB)"
_ITEM = f"created_at, iif(octet_length(message_data) > {MESSAGE_BYTES}, NULL, ifnull(CAST(message_data AS BLOB), x''))"


class Rows(NamedTuple):
    """One session's messages in one table, in order."""

    table: str
    session_id: Any
    rowids: list[int]


class Item(NamedTuple):
    """A message row. `data` is None if it is past the limit."""

    created_at: Any
    data: bytes | None


def _quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def _message_tables(source: Source) -> list[str]:
    return [
        _quoted(name) for name in source.tables if source.has(name, "id", "session_id", "message_data", "created_at")
    ]


def recognises(source: Source) -> bool:
    return bool(_message_tables(source))


def conversations(source: Source) -> Iterator[Rows]:
    for table in _message_tables(source):
        keys = source.keys(f"SELECT {_SESSION_ID}, rowid FROM {table} ORDER BY session_id, id")
        for session_id, own in groupby(keys, itemgetter(0)):
            yield Rows(table, session_id, [rowid for _, rowid in own])


def item(source: Source, table: str, rowid: int) -> Item:
    return Item(*source.row(table, _ITEM, rowid))


def on_other_branches(source: Source) -> set[tuple[Any, ...]]:
    """The session and rowid of each message that an `AdvancedSQLiteSession` keeps outside its main branch."""
    if not source.has("message_structure", "session_id", "message_id", "branch_id"):
        return set()
    grouped = "message_structure GROUP BY session_id, message_id"
    return set(source.keys(f"SELECT {_SESSION_ID}, message_id FROM {grouped} HAVING NOT max(branch_id = 'main')"))


def sessions(source: Source) -> Iterator[tuple[str, Any, int]]:
    """The table, id and rowid of each session's own row."""
    for table in [_quoted(name) for name, columns in source.tables.items() if columns == _SESSION_COLUMNS]:
        for session_id, rowid in source.keys(f"SELECT {_SESSION_ID}, rowid FROM {table} ORDER BY session_id"):
            yield table, session_id, rowid


def created_at(source: Source, table: str, rowid: int) -> Any:
    return source.row(table, "created_at", rowid)[0]
