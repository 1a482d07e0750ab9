"""Going through the whole store: its sessions, its names and its size."""

import os
from contextlib import suppress
from typing import Any

from tlstore.storage.engine.connection import LATEST_REVISION, MEMORY, Tx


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
