"""The `fields` table: a session's keyed JSON values, a row each so that one changes without the rest."""

from typing import Any

from tlstore.model.codec import encode
from tlstore.model.control import GUARDED, QUESTIONS, SNAPSHOT_SPACES, Fields
from tlstore.model.header import Header
from tlstore.storage.engine.connection import Tx, decoded

_LOAD = (
    "SELECT rowid, space, key, iif(revision > ?, value, NULL) FROM fields WHERE sid = ? "
    f"AND space IN {SNAPSHOT_SPACES!r}"
)


def _decode(header: Header, space: str, key: str, raw: bytes) -> Any:
    return decoded(raw, f"{space}[{key!r}] of session {header.id!r}")


def load(tx: Tx, header: Header, known: Fields, known_revision: int) -> Fields:
    """The fields that a snapshot holds. Values unchanged since `known_revision` are taken from `known`."""
    if known_revision == header.control:
        return known
    fields: Fields = {}
    for _, space, key, raw in sorted(tx.rows(_LOAD, known_revision, header.sid)):
        if raw is not None:
            value = _decode(header, space, key, raw)
        elif key in known.get(space, ()):
            value = known[space][key]
        else:
            value = get(tx, header, space, key)
        fields.setdefault(space, {})[key] = value
    return fields


def get(tx: Tx, header: Header, space: str, key: str, default: Any = None) -> Any:
    raw = tx.value("SELECT value FROM fields WHERE sid = ? AND space = ? AND key = ?", header.sid, space, key)
    return default if raw is None else _decode(header, space, key, raw)


def items(tx: Tx, header: Header, space: str) -> dict[str, Any]:
    rows = tx.rows("SELECT rowid, key, value FROM fields WHERE sid = ? AND space = ?", header.sid, space)
    return {key: _decode(header, space, key, raw) for _, key, raw in sorted(rows)}


def holds(tx: Tx, header: Header) -> Fields:
    """The session's questions and child wait, without the rest of its fields."""
    if not header.holds:
        return {}
    wait = get(tx, header, GUARDED, "child_wait")
    return {QUESTIONS: items(tx, header, QUESTIONS), GUARDED: {"child_wait": wait}}


def put(tx: Tx, header: Header, space: str, key: str, value: object) -> None:
    """Store a value. Call `sessions.touch_control` first: readers find the change by that revision."""
    put_encoded(tx, header, space, key, encode(value, key))


def put_encoded(tx: Tx, header: Header, space: str, key: str, raw: bytes) -> None:
    tx.run(
        "INSERT INTO fields VALUES (?, ?, ?, ?, ?) "
        "ON CONFLICT DO UPDATE SET revision = excluded.revision, value = excluded.value",
        *(header.sid, space, key, header.control, raw),
    )


def remove(tx: Tx, header: Header, space: str, key: str) -> None:
    tx.run("DELETE FROM fields WHERE sid = ? AND space = ? AND key = ?", header.sid, space, key)


def size(tx: Tx, header: Header, space: str) -> int:
    sql = "SELECT total(octet_length(key) + length(value)) FROM fields WHERE sid = ? AND space = ?"
    return int(tx.value(sql, header.sid, space))


def copy(tx: Tx, source: Header, target: Header, space: str) -> None:
    tx.run(
        "INSERT INTO fields SELECT ?, space, key, ?, value FROM fields WHERE sid = ? AND space = ? ORDER BY rowid",
        *(target.sid, target.control, source.sid, space),
    )
