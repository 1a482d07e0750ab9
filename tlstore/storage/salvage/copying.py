"""Copying every row that can be read from a damaged file into a temporary database, where SQL works again."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import apsw

from tlstore.errors import Conflict
from tlstore.results import Problem
from tlstore.storage import audit, schema
from tlstore.storage._checksum import of_message
from tlstore.storage.engine import files
from tlstore.storage.engine.connection import TEMPORARY, Options, Tx, translate
from tlstore.storage.salvage import headers, layout
from tlstore.storage.salvage.pages import Pages
from tlstore.storage.salvage.trees import Record, Trees
from tlstore.storage.tables import blobs, message_rows
from tlstore.storage.tables.keys import MAX_SID, at_of, position_at, sid_of, sql_sid

_ID_INDEX = "sqlite_autoindex_sessions_1"
# They only say where other rows are, and nothing is lost with them.
_DERIVED = "edits", "blob_refs", "metadata_index"


class Salvage(NamedTuple):
    """`tx` is a store in the present format. Its pages and headers are sound, but its other rows may not be."""

    tx: Tx
    lost: list[Problem]


@contextmanager
def of_file(path: str) -> Iterator[Salvage]:
    """It changes no file and takes no lock. Raises `Conflict` if the store is written meanwhile."""
    tx = Tx(TEMPORARY, readonly=False, timeout=0)
    try:
        before = files.versions(path, path + "-wal")
        with files.RawFile(path) as file:
            lost = _copy(path, Pages(file, path + "-wal"), tx)
        if files.versions(path, path + "-wal") != before:
            raise Conflict(f"{path} changed while it was read; stop the programs that write to it, and retry")
        yield Salvage(tx, lost)
    except apsw.Error as error:
        raise translate(error, Options(path, "full", 0, True)) from error
    finally:
        tx.discard()


@contextmanager
def page_copy(tx: Tx) -> Iterator[str]:
    """A temporary file with the pages that a read sees, sound or not."""
    with tempfile.TemporaryDirectory(prefix="tlstore-") as folder:
        path = os.path.join(folder, "damaged.db")
        target = apsw.Connection(path)
        try:
            target.execute("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF").fetchall()
            with target.backup("main", tx.original().connection, "main") as backup:
                backup.step(-1)
        finally:
            target.close(force=True)
        yield path


def _copy(path: str, pages: Pages, tx: Tx) -> list[Problem]:
    trees = Trees(pages)
    version, roots = layout.layout_of(path, pages.header, trees)
    tx.rows("PRAGMA journal_mode = OFF")
    layout.create(tx, version)
    root = roots.get(_ID_INDEX, 0)
    index = [(values[0], values[1]) for _, values in trees.records(root, has_rowid=False) if len(values) == 2]
    lost, incomplete = [], set()
    if pages.cut_off:
        lost.append(Problem("integrity", None, f"the last {pages.cut_off:,} commits or more, since the WAL is damaged"))
    for (table,) in tx.rows("SELECT name FROM sqlite_schema WHERE type = 'table'"):
        if table not in _DERIVED and (losses := _copy_table(trees, roots.get(table), table, tx, index)):
            lost += [Problem("integrity", None, text) for text in losses]
            incomplete.add(table)
    blobs.reindex(tx)
    schema.upgrade(tx, path)
    # Reading an id back undoes its escapes.
    pairs = [(tx.value("SELECT CAST(? AS TEXT)", id.encode()), sid) for id, sid in index if isinstance(id, str)]
    lost += headers.identify(tx, pairs, "sessions" in incomplete, bool(trees.damaged[root]))
    lost += headers.reset_bad_columns(tx)
    _return_strays(tx)
    for rule in audit.orphan_rules():
        lost += [Problem(rule.kind, id, text) for id, text in audit.breaches(tx, rule)]
    return lost


def _return_strays(tx: Tx) -> None:
    """Give a message back to its session if one bit of its key has flipped. Its checksum says whose it is."""
    sids = {sid for (sid,) in tx.rows("SELECT sid FROM sessions")}
    unowned = f"{sql_sid()} NOT IN (SELECT sid FROM sessions UNION SELECT sid FROM detached)"
    columns = f"checksum, id, created_at, turn_id, archived, summary, {blobs.BODY}"
    for table in message_rows.TABLE.parts:
        for (at,) in tx.rows(f"SELECT at FROM {table} WHERE {unowned}"):
            ((checksum, *values),) = tx.rows(f"SELECT {columns} FROM {table} m WHERE at = ?", at)
            for sid in sids.intersection(sid_of(at) ^ 1 << bit for bit in range(MAX_SID.bit_length())):
                if of_message(home := at_of(sid, position_at(at)), *values) == checksum:
                    tx.run(f"UPDATE OR IGNORE {table} SET at = ? WHERE at = ?", home, at)


def _indexed_first(records: Iterator[Record], index: list[tuple[Any, Any]]) -> Iterator[Record]:
    """A header whose id has turned into another's must not take that one's place. `headers.identify` names it."""
    sids, doubtful, taken = dict(index), [], set()
    for sid, values in records:
        if len(values) > 1 and sids.get(values[1]) == sid:
            taken.add(values[1])
            yield sid, values
        else:
            doubtful.append((sid, values))
    for sid, values in doubtful:
        yield sid, [values[0], b"%d" % (sid or 0), *values[2:]] if len(values) > 1 and values[1] in taken else values


def _copy_table(trees: Trees, root: int | None, table: str, tx: Tx, index: list[tuple[Any, Any]]) -> list[str]:
    """Returns what was lost."""
    if root is None:
        return [f"the table {table} cannot be found"]
    columns, cursor, dropped = layout.columns_of(tx, table), tx.connection.cursor(), 0
    # A body is read as bytes, and a header is mended column by column. Any other text must be valid.
    texts = [name for name, kind in zip(*columns[:2], strict=True) if kind == "TEXT" and name != "body"]
    records = trees.records(root, has_rowid=columns.rowid is not None, checksummed="checksum" in columns.names)
    for rowid, values in _indexed_first(records, index) if table == "sessions" else records:
        # A row that is older than a column has no value for it.
        row: dict[str, Any] = dict(zip(columns.names, values, strict=False))
        if columns.rowid is not None:
            row[columns.rowid] = rowid
        garbled = table != "sessions" and any(isinstance(row.get(name), bytes) for name in texts)
        if garbled or not 0 < len(values) <= len(columns.names):
            dropped += 1
            continue
        cursor.execute(
            f"INSERT OR IGNORE INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", [*row.values()]
        )
        dropped += not tx.connection.changes()
    pages = sorted(trees.damaged[root])
    named = ", ".join(map(str, pages[:10])) + ", ..." * (len(pages) > 10)
    losses = [f"rows of {table} on {len(pages):,} damaged pages ({named})"] if pages else []
    return losses + ([f"{dropped:,} rows of {table} that cannot be read"] if dropped else [])
