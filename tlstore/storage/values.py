"""Every table's values and names, a page at a time, for calls that must overlook none."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables.keys import MAX_POSITION

_PAGE = 200
_PAGE_BYTES = 1 << 20


class Table(NamedTuple):
    """A table with a rowid: its column of values, the columns that name a row, and a session's rows."""

    name: str
    value: str
    names: str
    owned: str


_BY_AT = f"at BETWEEN ?1 << 32 AND (?1 << 32) + {MAX_POSITION}"
FIELDS = Table("fields", "value", "space, key", "sid = ?1")
INBOX = Table("inbox", "body", "kind, id", _BY_AT)
USAGE = Table("usage", "record", "model, key", _BY_AT)
RECORDS = Table("records", "value", "space, key", "sid = ?1")
STATE = Table("state", "value", "namespace, key", "?1 = 0")


class Row(NamedTuple):
    rowid: int
    group: str | None
    key: str | None
    raw: bytes | None


def batches(tx: Tx, table: Table, sid: int) -> list[list[int]]:
    """The rowids of a session's rows, in groups that are quick to read and to rewrite. `state` belongs to sid 0."""
    groups, size = list[list[int]](), 0
    sql = f"SELECT rowid, coalesce(octet_length({table.value}), 0) FROM {table.name} WHERE {table.owned}"
    for rowid, length in tx.rows(sql, sid):
        if not groups or len(groups[-1]) >= _PAGE or size >= _PAGE_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(rowid)
        size += length
    return groups


def rows(tx: Tx, table: Table, sid: int, rowids: list[int]) -> list[Row]:
    sql = (
        f"SELECT rowid, {table.names}, CAST({table.value} AS BLOB) FROM {table.name} WHERE rowid = ?2 AND {table.owned}"
    )
    return [Row(*row) for rowid in rowids for row in tx.rows(sql, sid, rowid)]


def scan(tx: Tx, table: Table, sid: int) -> Iterator[Row]:
    for rowids in batches(tx, table, sid):
        yield from rows(tx, table, sid, rowids)


def rewrite(tx: Tx, table: Table, old: Row, new: Row, revision: int) -> None:
    """Replace a row in place. A new key that another row has is numbered, so that neither value is lost."""
    group, key = table.names.split(", ")
    name, number = new.key, 1
    while name != old.key and not tx.run(
        f"UPDATE OR IGNORE {table.name} SET {key} = ? WHERE rowid = ?", name, old.rowid
    ):
        number += 1
        name = f"{number} {new.key}"
    tx.run(f"UPDATE {table.name} SET {group} = ?, {table.value} = ? WHERE rowid = ?", new.group, new.raw, old.rowid)
    if table is FIELDS:
        tx.run("UPDATE fields SET revision = ? WHERE rowid = ?", revision, old.rowid)


def message_names(tx: Tx, sid: int) -> Iterator[str]:
    """The ids of a session's turns, and those of its messages that the store did not choose."""
    for table, column in (("turns", "id"), ("message_ids", "id"), ("drafts", "turn_id")):
        after = ""
        sql = f"SELECT DISTINCT {column} FROM {table} WHERE sid = ? AND {column} > ? ORDER BY 1 LIMIT 1000"
        while page := tx.rows(sql, sid, after):
            yield from (name for (name,) in page)
            after = page[-1][0]


def deleted_ids(tx: Tx, after: int) -> list[tuple[Any, ...]]:
    """The next (revision, id) pairs that the change feed keeps of deleted sessions."""
    return tx.rows("SELECT revision, id FROM deletions WHERE revision > ? ORDER BY revision LIMIT 1000", after)


def replace_draft(tx: Tx, sid: int, turn_id: str, text: str) -> None:
    """Put one chunk in the place of a draft's first."""
    where = "sid = ?1 AND turn_id = ?2"
    tx.run(
        f"DELETE FROM drafts WHERE {where} AND sequence > (SELECT min(sequence) FROM drafts WHERE {where})",
        sid,
        turn_id,
    )
    tx.run(f"UPDATE drafts SET text = ?3 WHERE {where}", sid, turn_id, text)
