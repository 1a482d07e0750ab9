"""The tables of ADK's `SqliteSessionService`, and of its `DatabaseSessionService` on SQLite.

Both have the same names. The second writes times as text, and orders events of one instant by id.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tlstore.errors import InvalidInput
from tlstore.storage.foreign.source import Source, names

_STATE = "CAST(ifnull(state, '{}') AS BLOB)"


class Key(NamedTuple):
    """A row, and the names that lead to it: an app's, a user's and a session's."""

    rowid: int
    names: tuple[Any, ...]


class SessionRow(NamedTuple):
    state: bytes
    create_time: Any
    update_time: Any


class EventRow(NamedTuple):
    invocation_id: Any
    timestamp: Any
    data: bytes


def recognises(source: Source) -> bool:
    return source.has("sessions", "app_name", "user_id", "id", "state") and source.has("events", "invocation_id")


def pickles_events(source: Source) -> bool:
    """Whether this is the first schema of `DatabaseSessionService`."""
    return not source.has("events", "event_data")


def is_sqlalchemy(source: Source) -> bool:
    return source.has("adk_internal_metadata")


def keys(source: Source, table: str) -> Iterator[Key]:
    """The rows of `sessions`, `user_states` or `app_states`."""
    columns = ("app_name", "user_id", "id")[: 1 + ("app_states", "user_states", "sessions").index(table)]
    sql = f"SELECT rowid, {names(*columns)} FROM {table} ORDER BY {', '.join(columns)}"
    for row in source.keys(sql) if source.has(table) else ():
        yield Key(row[0], row[1:])


def state(source: Source, table: str, rowid: int) -> bytes:
    raw: bytes = source.row(table, _STATE, rowid)[0]
    return raw


def session(source: Source, rowid: int) -> SessionRow:
    return SessionRow(*source.row("sessions", f"{_STATE}, create_time, update_time", rowid))


def event_ids(source: Source, session: Key) -> list[tuple[Any, ...]]:
    """The rowid and id of each event, in the order that ADK reads them."""
    sql = f"SELECT rowid, {names('id')} FROM events WHERE app_name = ? AND user_id = ? AND session_id = ? ORDER BY "
    try:
        return list(source.keys(f"{sql}timestamp, {'id' if is_sqlalchemy(source) else 'rowid'}", *session.names))
    except InvalidInput:
        # A time is on a damaged page. The index alone still gives the order in which they were stored.
        return list(source.keys(f"{sql}+rowid", *session.names))


def event(source: Source, rowid: int) -> EventRow:
    return EventRow(*source.row("events", "invocation_id, timestamp, CAST(ifnull(event_data, '{}') AS BLOB)", rowid))
