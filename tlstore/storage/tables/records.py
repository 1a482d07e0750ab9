"""The `records` table: ordered keys with opaque values, kept with a session."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NamedTuple

from tlstore.model.header import Header
from tlstore.storage._checksum import of_record
from tlstore.storage.engine.connection import DamageError, Tx, decoded
from tlstore.storage.tables import fields
from tlstore.storage.tables.registry import Table, register
from tlstore.storage.tables.shapes import Content, Key, Name, Opaque, Row

_KEY = "WHERE sid = ? AND space = ? AND key = ?"


class Summary(NamedTuple):
    """What a listing needs of a session: some of its header, one record, and a fresh copy of its metadata."""

    id: str
    revision: int
    title: str | None
    head: int
    context_epoch: int
    length: int
    record: bytes
    metadata: dict[str, Any]


class RecordRow(Row, tag="record"):
    space: Name
    key: Annotated[Key, Content.NAME]
    value: Opaque


register(
    Table(
        "records",
        owner="sid",
        fork=None,
        row=RecordRow,
        key="space, key",
        checksum=lambda sid, values: of_record(sid, values["space"], values["key"], values["value"]),
        label="record {key!r:.60}",
        rank=7,
    )
)


def get(tx: Tx, header: Header, space: str, key: str) -> bytes | None:
    row = tx.row(f"SELECT value, checksum FROM records {_KEY}", header.sid, space, key)
    return None if row is None else _verified(header.sid, header.id, space, key, *row)


def _verified(sid: int, id: str, space: str, key: str, value: bytes, checksum: int) -> bytes:
    """Unlike JSON, a framework's bytes can be anything, and its decoder would run whatever they have become."""
    if not 0 <= of_record(sid, space, key, value) == checksum:
        raise DamageError(f"record {key!r:.60} of session {id!r} is damaged; run `tlstore check`")
    return value


def put(tx: Tx, header: Header, space: str, items: Iterable[tuple[str, bytes]], replace: bool) -> None:
    action = "UPDATE SET value = excluded.value, checksum = excluded.checksum" if replace else "NOTHING"
    tx.run_many(
        f"INSERT INTO records VALUES (?, ?, ?, ?, ?) ON CONFLICT DO {action}",
        [(header.sid, space, key, value, of_record(header.sid, space, key, value)) for key, value in items],
    )


def remove(tx: Tx, header: Header, space: str, keys: Iterable[str]) -> int:
    return sum(tx.run(f"DELETE FROM records {_KEY}", header.sid, space, key) for key in keys)


def scan(
    tx: Tx, header: Header, space: str, prefix: str, cursor: str | None, limit: int, reverse: bool
) -> list[tuple[str, bytes]]:
    # No UTF-8 string has the byte FF, so it bounds everything that starts with the prefix.
    low, high = "key >= ?3", "key < ?3 || x'ff'"
    if cursor is not None and reverse:
        high = "key < min(?5, ?3 || x'ff') AND +key < ?5"
    elif cursor is not None:
        low = "key >= max(?5, ?3) AND +key > ?5"
    arguments = [header.sid, space, prefix, limit] + ([] if cursor is None else [cursor])
    rows = tx.rows(
        f"SELECT key, value, checksum FROM records WHERE sid = ?1 AND space = ?2 AND {low} AND {high} "
        f"ORDER BY key {'DESC' if reverse else ''} LIMIT ?4",
        *arguments,
    )
    return [(key, _verified(header.sid, header.id, space, key, value, checksum)) for key, value, checksum in rows]


def keys(tx: Tx, header: Header, space: str, prefix: str, before: str | None, limit: int) -> list[str]:
    """The last keys with a prefix that are below `before`, in falling order. It reads no values."""
    rows = tx.rows(
        "SELECT key FROM records WHERE sid = ?1 AND space = ?2 AND key >= ?3 AND key < coalesce(?4, ?3 || x'ff') "
        "ORDER BY key DESC LIMIT ?5",
        header.sid,
        space,
        prefix,
        None if before is None else prefix + before,
        limit,
    )
    return [key for (key,) in rows]


def indexed(tx: Tx, space: str, prefix: str, limit: int) -> list[tuple[str, int]]:
    """The id and revision of the session of each record with a prefix, by falling key, in an indexed space."""
    sql = (
        "SELECT id, revision FROM records CROSS JOIN sessions USING (sid) WHERE space = ?1 AND space GLOB '*.index' "
        "AND key >= ?2 AND key < ?2 || x'ff' ORDER BY key DESC LIMIT ?3"
    )
    return tx.rows(sql, space, prefix, limit)


def summaries(tx: Tx, ids: Sequence[str], space: str, key: str) -> list[Summary]:
    """Those of some sessions that have a record, in any order."""
    sql = (
        "SELECT id, revision, title, head, context_epoch, message_count - archived_count, value, sid, checksum "
        "FROM sessions CROSS JOIN records USING (sid) WHERE space = ? AND key = ? AND NOT rewinding AND id IN"
    )
    found = {}
    for id, revision, title, head, epoch, length, value, sid, checksum in tx.rows_among(sql, space, key, among=ids):
        value = _verified(sid, id, space, key, value, checksum)
        found[sid] = Summary(id, revision, title, head, epoch, length, value, {})
    for sid, name, raw in fields.metadata_among(tx, list(found)):
        found[sid].metadata[name] = decoded(raw, f"metadata[{name!r}] of session {found[sid].id!r}")
    return list(found.values())


def session_ids(tx: Tx, space: str) -> list[str]:
    """The ids of the sessions that have a record in a space."""
    sql = "SELECT id FROM sessions s WHERE EXISTS (SELECT 1 FROM records WHERE sid = s.sid AND space = ?)"
    return [id for (id,) in tx.rows(sql, space)]
