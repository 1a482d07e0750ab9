"""Checksums in SQL: moving them with their rows, and giving them to the rows of format 1."""

from collections.abc import Iterator
from typing import Any

from tlstore.storage._checksum import MODULUS, of_message, of_record, shift
from tlstore.storage.engine._cursor import Cursor

_PAGE = 500


def sql_moved(sid: int = 0, archived: int = 0) -> str:
    """A message's checksum once these are added to its sid and its archive number. A wrong one stays wrong."""
    return f"(checksum + {shift(sid, 0, archived)}) % {MODULUS}"


def add_to_format_1(cursor: Cursor) -> None:
    """A part of the step to format 2."""
    large = "SELECT CAST(body AS BLOB) FROM blob_refs JOIN blobs ON id = blob WHERE hash = ?"
    for table in ("messages", "archive"):
        columns = "id, created_at, turn_id, archived, summary, blob, CAST(body AS BLOB)"
        for page in _pages(cursor, table, columns):
            sums = [
                (of_message(at, id, created_at, turn_id, archived, summary, body or cursor.value(large, blob)), at)
                for at, id, created_at, turn_id, archived, summary, blob, body in page
            ]
            cursor.run_many(f"UPDATE {table} SET checksum = ? WHERE at = ?", sums)
    value = "SELECT CAST(value AS BLOB) FROM records WHERE rowid = ?"
    for page in _pages(cursor, "records", "coalesce(CAST(sid AS INTEGER), 0), space, key"):
        sums = [(of_record(sid, space, key, cursor.value(value, rowid)), rowid) for rowid, sid, space, key in page]
        cursor.run_many("UPDATE records SET checksum = ? WHERE rowid = ?", sums)


def _pages(cursor: Cursor, table: str, columns: str) -> Iterator[list[Any]]:
    # The plus has SQLite test every row, so that keys which damage has put out of order cannot make a cycle.
    sql, after = f"SELECT rowid, {columns} FROM {table} WHERE rowid > ?1 AND +rowid > ?1 ORDER BY 1 LIMIT {_PAGE}", 0
    while page := cursor.rows(sql, after):
        yield page
        after = page[-1][0]
