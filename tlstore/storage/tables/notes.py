"""The `notes` table: an app's own values about a message, in the transcript or set aside."""

from collections.abc import Iterable
from typing import Any

from tlstore.model.header import Header
from tlstore.storage.engine.connection import Tx, decoded
from tlstore.storage.tables.registry import Fork, Table, register
from tlstore.storage.tables.shapes import Id, JsonObject, Row


class NotesRow(Row, tag="notes"):
    id: Id
    value: JsonObject


def has_any(tx: Tx, header: Header) -> bool:
    return tx.value("SELECT 1 FROM notes WHERE sid = ? LIMIT 1", header.sid) is not None


def _fork(_: Table, fork: Fork) -> None:
    if has_any(fork.tx, fork.source):
        sql = (
            "INSERT INTO notes SELECT ?1, n.id, value FROM history m CROSS JOIN notes n "
            "ON n.sid = ?2 AND n.id = m.id WHERE at > ?3 AND at <= ?4"
        )
        fork.tx.run(sql, fork.target.sid, fork.source.sid, *fork.keys)


register(Table("notes", owner="sid", fork=_fork, row=NotesRow, key="id", label="the notes of message {id!r}", rank=10))


def get(tx: Tx, header: Header, ids: Iterable[str]) -> dict[str, dict[str, Any]]:
    """The notes of those messages that have any."""
    if not has_any(tx, header):
        return {}
    found = ((id, tx.value("SELECT value FROM notes WHERE sid = ? AND id = ?", header.sid, id)) for id in ids)
    return {id: decoded(raw, f"the notes of message {id!r}") for id, raw in found if raw is not None}


def put(tx: Tx, header: Header, id: str, raw: bytes) -> None:
    tx.run("INSERT OR REPLACE INTO notes VALUES (?, ?, ?)", header.sid, id, raw)


def remove(tx: Tx, header: Header, ids: Iterable[str]) -> None:
    if has_any(tx, header):
        tx.run_many("DELETE FROM notes WHERE sid = ? AND id = ?", [(header.sid, id) for id in ids])
