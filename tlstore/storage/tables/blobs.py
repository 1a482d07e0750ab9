"""Large message bodies, each stored once and counted."""

from binascii import crc32

from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables.registry import Table, register

# A smaller body fits in the page of its row, where sharing it would cost more pages than it saves.
THRESHOLD = 3800

# The body of a row of `messages`, `archive` or `history`, wherever it is kept.
TEXT = "coalesce(body, (SELECT blobs.body FROM blob_refs JOIN blobs ON blobs.id = blob_refs.blob WHERE hash = m.blob))"
BODY = f"CAST({TEXT} AS BLOB)"
# Its length in bytes, without reading it: a large body's key starts with that.
SIZE = "coalesce(octet_length(body), blob >> 32, 0)"


def hash_of(raw: bytes) -> int:
    return len(raw) << 32 | crc32(raw)


def _store(tx: Tx, raw: bytes) -> int | None:
    """Take a reference to a body. Returns None if another body has its hash, and the row must keep it."""
    key = hash_of(raw)
    blob = tx.value("SELECT blob FROM blob_refs WHERE hash = ?", key)
    if blob is None:
        tx.run("INSERT INTO blobs (body) VALUES (CAST(? AS TEXT))", raw)
        tx.run("INSERT INTO blob_refs VALUES (?, last_insert_rowid(), 1)", key)
    elif tx.value("SELECT body = CAST(? AS TEXT) FROM blobs WHERE id = ?", raw, blob):
        retain(tx, key)
    else:
        return None
    return key


def columns(tx: Tx, raw: bytes) -> tuple[int | None, bytes | None]:
    """The `blob` and `body` of a new row, taking a reference if the body is large."""
    key = _store(tx, raw) if len(raw) > THRESHOLD else None
    return (None, raw) if key is None else (key, None)


def retain(tx: Tx, key: int) -> None:
    tx.run("UPDATE blob_refs SET refs = refs + 1 WHERE hash = ?", key)


def release(tx: Tx, key: int) -> None:
    for blob, refs in tx.rows("UPDATE blob_refs SET refs = refs - 1 WHERE hash = ? RETURNING blob, refs", key):
        if not refs:
            tx.run("DELETE FROM blob_refs WHERE hash = ?", key)
            tx.run("DELETE FROM blobs WHERE id = ?", blob)


def reindex(tx: Tx) -> None:
    """Fill an empty `blob_refs` from the bodies, so that each can be found. The counts of uses are not kept."""
    for (id,) in tx.rows("SELECT id FROM blobs"):
        raw = tx.value("SELECT CAST(body AS BLOB) FROM blobs WHERE id = ?", id)
        tx.run("INSERT OR IGNORE INTO blob_refs VALUES (?, ?, 1)", hash_of(raw), id)


def release_between(tx: Tx, low: int, high: int) -> None:
    """Give up the references of a span of message rows, before they are deleted."""
    for (key,) in tx.rows("SELECT blob FROM history WHERE at BETWEEN ? AND ? AND blob NOT NULL", low, high):
        release(tx, key)


# The rows of messages carry these bodies in and out.
register(Table("blobs", owner="store", fork=None, parts=("blobs", "blob_refs")))
