"""The `usage` table."""

from typing import Any

from tlstore.model.header import Header
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables.keys import span, sql_beyond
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


def add(tx: Tx, header: Header, key: str | None, model: str | None, raw: bytes) -> bool:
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
            tx.now,
            raw,
        )
    )


def page(tx: Tx, header: Header | None, after: int, limit: int) -> list[tuple[Any, ...]]:
    """Rows of (at, session id, model, record) after one, for a session or for the store."""
    low, high = (0, (1 << 63) - 1) if header is None else span(header.sid)
    return tx.rows(
        "SELECT at, id, usage.model, record FROM usage CROSS JOIN sessions USING (sid) "
        f"WHERE {sql_beyond('at', '>', '?1')} AND at <= ? ORDER BY at LIMIT ?",
        max(low, after),
        high,
        limit,
    )
