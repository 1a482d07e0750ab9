"""Going through the whole store: its sessions, its size, and a copy of it."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import apsw

from tlstore.errors import StorageError
from tlstore.storage.engine import restores
from tlstore.storage.engine.connection import LATEST_REVISION, MEMORY, Tx, private


def root_ids(tx: Tx, prefix: str, after: str) -> list[str]:
    """The next ids of sessions that have a prefix and no parent."""
    rows = tx.rows(
        "SELECT id FROM sessions WHERE id >= max(?1, ?2) AND +id > ?2 AND id < ?1 || x'ff' AND parent_id IS NULL "
        "ORDER BY id LIMIT 200",
        prefix,
        after,
    )
    return [id for (id,) in rows]


def owned_names(tx: Tx, table: str, column: str, owner: str) -> list[str]:
    """The values of an indexed column that are `owner`, or start with it and a slash."""
    # "0" is the character after "/".
    owned = f"{column} = ?1 OR ({column} >= ?1 || '/' AND {column} < ?1 || '0')"
    return [name for (name,) in tx.rows(f"SELECT DISTINCT {column} FROM {table} WHERE {owned} ORDER BY 1", owner)]


def parents(tx: Tx) -> dict[str, str | None]:
    """Every session with its parent, oldest change first."""
    return dict(tx.rows("SELECT id, parent_id FROM sessions ORDER BY revision"))


def session_count(tx: Tx) -> int:
    return int(tx.value("SELECT count(*) FROM sessions"))


def counts(tx: Tx, leased: int, ready: int) -> tuple[Any, ...]:
    """The first fields of `Stats`, from the headers and small indexes alone."""
    (row,) = tx.rows(
        "SELECT count(*), coalesce(sum(message_count), 0), coalesce(sum(archived_count), 0), "
        "(SELECT count(*) FROM blob_refs), ?, ?, "
        "(SELECT count(*) FROM inbox INDEXED BY inbox_pending WHERE state = 'pending' AND kind = 'input' "
        "AND sid NOT IN (SELECT sid FROM detached)), "
        f"{LATEST_REVISION} FROM sessions",
        leased,
        ready,
    )
    size, wal = tx.value("PRAGMA page_size"), 0
    if tx.path != MEMORY:
        with suppress(FileNotFoundError):
            wal = os.path.getsize(tx.path + "-wal")
    return *row, tx.value("PRAGMA page_count") * size, tx.value("PRAGMA freelist_count") * size, wal


def copy_to(tx: Tx, path: str) -> None:
    """End the read, and fill an empty file with the store's rows at one moment. Unused bytes are not copied."""
    source = tx.original()
    source.roll_back()
    # The copy inherits this. Without it, a page that splits keeps a copy of the rows that left it.
    source.connection.pragma("secure_delete", True)
    source.connection.execute("VACUUM INTO ?", (path,))
    source.check_read()


def finish_backup(path: str, trim: Callable[[Tx], object]) -> None:
    """Let `trim` drop what the copy should not hold, and mark it as a backup, which has no WAL."""
    try:
        with private(path) as tx:
            tx.rows("PRAGMA journal_mode = OFF; BEGIN")
            trim(tx)
            tx.rows(f"PRAGMA incremental_vacuum; PRAGMA schema_version = {restores.BACKUP}; COMMIT")
    except apsw.Error as error:
        raise StorageError(str(error)) from error
