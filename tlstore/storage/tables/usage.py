"""The `usage` table."""

from typing import NamedTuple

from tlstore.model.header import Header
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables.keys import MAX_POSITION, position_at, span, sql_at
from tlstore.storage.tables.registry import Table, register
from tlstore.storage.tables.shapes import JsonObject, Name, Position, Row, Text, Time


class UsageRow(Row, tag="usage"):
    key: Name | None
    model: Text | None
    created_at: Time
    sequence: Position
    record: JsonObject


register(
    Table(
        "usage", owner="at, sid", fork=None, row=UsageRow, sequence="sequence", label="usage record {sequence}", rank=6
    )
)


def add(tx: Tx, header: Header, key: str | None, model: str | None, raw: bytes, at: float) -> bool:
    """Append a record. Returns False if its key is taken."""
    low, high = span(header.sid)
    return bool(
        tx.run(
            "INSERT OR IGNORE INTO usage VALUES "
            "(coalesce((SELECT max(at) FROM usage WHERE at BETWEEN ?1 AND ?2), ?1) + 1, ?, ?, ?, ?, ?)",
            low,
            high,
            header.sid,
            key,
            model,
            at,
            raw,
        )
    )


def add_many(tx: Tx, header: Header, records: list[tuple[str, str | None, float, bytes]]) -> None:
    """Append records whose keys are free. Each is its key, model, time and JSON."""
    low, high = span(header.sid)
    first = (tx.value("SELECT max(at) FROM usage WHERE at BETWEEN ? AND ?", low, high) or low) + 1
    rows = [(at, header.sid, *record) for at, record in enumerate(records, first)]
    tx.insert_many("usage", "(?, ?, ?, ?, ?, ?)", rows)


def remove(tx: Tx, header: Header, key: str) -> bool:
    return tx.run("DELETE FROM usage WHERE key = ? AND sid = ?", key, header.sid) > 0


def by_key(tx: Tx, keys: list[str]) -> dict[str, dict[str, tuple[bytes, float]]]:
    """For each of some keys that is taken, the record and the time that each session has under it, by session id."""
    sql = "SELECT key, s.id, record, u.created_at FROM usage u CROSS JOIN sessions s USING (sid) WHERE key IN"
    found: dict[str, dict[str, tuple[bytes, float]]] = {}
    for key, id, raw, at in tx.rows_among(sql, among=keys):
        found.setdefault(key, {})[id] = raw, at
    return found


class Record(NamedTuple):
    """`day` is in UTC."""

    session_id: str
    at: int
    model: str | None
    day: str
    raw: bytes


class Scope(NamedTuple):
    """One session or all, the start of their ids, and the times from `since` up to but not including `until`."""

    id: str | None
    prefix: str = ""
    since: float | None = None
    until: float | None = None


def page(tx: Tx, scope: Scope, after: Record | None, limit: int) -> list[Record]:
    """The records after one, by session id and then oldest first. Other sessions' records are not read."""
    from tlstore.storage.tables.selection import Sql, id_range

    last_id, last = ("", 0) if after is None else (after.session_id, after.at)
    ids = id_range(scope.prefix, last_id or None)
    if scope.id is not None:
        ids = Sql(f"s.id = ? AND {ids.text}", (scope.id, *ids.values))
    rows = tx.rows(
        "SELECT s.id, at, u.model, date(CAST(u.created_at AS INTEGER), 'unixepoch'), record FROM sessions s "
        f"CROSS JOIN usage u ON at > {sql_at('s.sid', 'iif(s.id = ?, ?, 0)')} "
        f"AND at <= {sql_at('s.sid', MAX_POSITION)} "
        f"WHERE {ids.text} AND coalesce(u.created_at >= ?, TRUE) AND coalesce(u.created_at < ?, TRUE) "
        "AND (+s.id, +at) > (?, ?) ORDER BY s.id, at LIMIT ?",  # As in `keys.sql_beyond`.
        last_id,
        position_at(last),
        *ids.values,
        scope.since,
        scope.until,
        last_id,
        last,
        limit,
    )
    return [Record._make(row) for row in rows]
