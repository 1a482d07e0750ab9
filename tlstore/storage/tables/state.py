"""The `state` table."""

from itertools import accumulate
from typing import Annotated, Any

from tlstore.storage.engine.connection import Tx, decoded
from tlstore.storage.tables.messages import BATCH_BYTES, BATCH_ROWS
from tlstore.storage.tables.registry import Table, register
from tlstore.storage.tables.shapes import Content, Json, Key, Name, Row

# Below a namespace, the fingerprints of the values that an import put there. `join_key` never gives such a part.
IMPORTED = "%imported"


class StateRow(Row, tag="state"):
    namespace: Name
    key: Annotated[Key, Content.KEY]
    value: Json


TABLE = register(
    Table("state", owner="store", fork=None, row=StateRow, key="rowid", label="state {key!r:.60} of {namespace!r:.60}")
)


def get(tx: Tx, namespace: str, key: str, default: Any) -> Any:
    raw = tx.value("SELECT value FROM state WHERE namespace = ? AND key = ?", namespace, key)
    return default if raw is None else decoded(raw, f"state {key!r} of {namespace!r}")


def put(tx: Tx, namespace: str, key: str, raw: bytes) -> None:
    tx.run(
        "INSERT INTO state VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET value = excluded.value",
        namespace,
        key,
        raw,
    )


def remove(tx: Tx, namespace: str, key: str) -> bool:
    return tx.run("DELETE FROM state WHERE namespace = ? AND key = ?", namespace, key) > 0


def remove_some(tx: Tx, namespace: str) -> bool:
    """Remove a batch of a namespace's values, and return whether it had any."""
    size, sql = 0, "SELECT rowid, length(value) FROM state WHERE namespace = ? LIMIT ?"
    for rowid, length in (rows := tx.rows(sql, namespace, BATCH_ROWS)):
        tx.run("DELETE FROM state WHERE rowid = ?", rowid)
        if (size := size + length) >= BATCH_BYTES:
            break
    return bool(rows)


def erase_fingerprints(tx: Tx, name: str) -> None:
    """Set to null those of each namespace that owns a session or a namespace: a short value can be guessed from one."""
    for owner in accumulate(f"{part}/" for part in name.split("/")):
        tx.run("UPDATE state SET value = ? WHERE namespace = ?", b"null", owner + IMPORTED)


def items(tx: Tx, namespace: str) -> dict[str, Any]:
    rows = tx.rows("SELECT rowid, key, value FROM state WHERE namespace = ?", namespace)
    return {key: decoded(raw, f"state {key!r} of {namespace!r}") for _, key, raw in sorted(rows)}
