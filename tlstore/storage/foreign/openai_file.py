"""The tables of an OpenAI Agents `SQLiteSession`, whose names a user can choose."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tlstore.model.limits import MESSAGE_BYTES
from tlstore.storage.foreign.source import Source

_SESSION_COLUMNS = {"session_id", "created_at", "updated_at"}


class Item(NamedTuple):
    """A message row. With no `number`, it is the session's own row. `data` is None if it is past the limit.

    `other_branch` marks a message that an `AdvancedSQLiteSession` keeps outside its main branch.
    """

    session_id: str
    number: int | None
    created_at: Any
    data: bytes | None
    other_branch: bool = False


def _quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def _message_tables(source: Source) -> list[str]:
    return [
        _quoted(name) for name in source.tables if source.has(name, "id", "session_id", "message_data", "created_at")
    ]


def recognises(source: Source) -> bool:
    return bool(_message_tables(source))


def items(source: Source) -> Iterator[Item]:
    """Each session's messages in order, then the sessions' own rows."""
    id = "coalesce(CAST(session_id AS TEXT), '')"
    data = f"iif(octet_length(message_data) > {MESSAGE_BYTES}, NULL, coalesce(CAST(message_data AS BLOB), x''))"
    other_branch = "0"
    if source.has("message_structure", "session_id", "message_id", "branch_id"):
        other_branch = (
            "(session_id, id) IN (SELECT session_id, message_id FROM message_structure "
            "GROUP BY session_id, message_id HAVING NOT max(branch_id = 'main'))"
        )
    for table in _message_tables(source):
        query = f"SELECT {id}, coalesce(id, 0), created_at, {data}, {other_branch} FROM {table} ORDER BY session_id, id"
        for session_id, number, created_at, body, is_other in source.rows(query):
            yield Item(session_id, number, created_at, body, bool(is_other))
    for table in [_quoted(name) for name, columns in source.tables.items() if columns == _SESSION_COLUMNS]:
        yield from map(Item._make, source.rows(f"SELECT {id}, NULL, created_at, NULL, 0 FROM {table}"))
