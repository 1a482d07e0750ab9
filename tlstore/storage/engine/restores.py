"""Noticing that a store has gone back to a backup, and keeping its revisions from repeating.

Every copy that SQLite makes, into a file or out of one, changes the schema version in the file's header. The store
records that number, so the first write after a restore sees the difference. It then skips ahead to a revision taken
from the clock, and records the skipped range: whatever was read at one of those revisions has been undone.
"""

import time

from tlstore.model.codec import decode, encode
from tlstore.storage.engine._cursor import Cursor

# Schema versions that mark a file as a copy which nothing has written to yet. The first is what SQLite's backup leaves.
BACKUP, RESTORED = 1, 0x7E570000
# Only a store that has been restored has revisions this high.
FIRST_SKIPPED_TO = 1 << 40

# The revisions after the first number, up to the second.
Undone = list[list[int]]


def schema_version(tx: Cursor) -> int:
    return int(tx.value("PRAGMA schema_version"))


def record_schema_version(tx: Cursor) -> None:
    """Call this after changing the schema, or the change is taken for a restore."""
    tx.run("REPLACE INTO settings VALUES ('schema_version', ?)", schema_version(tx))


def is_unrecorded(tx: Cursor) -> bool:
    return bool(tx.value("SELECT value FROM settings WHERE name = 'schema_version'") != schema_version(tx))


def undone(tx: Cursor) -> Undone:
    raw = tx.value("SELECT value FROM settings WHERE name = 'undone_revisions'")
    try:
        return [[int(low), int(high)] for low, high in ([] if raw is None else decode(raw))]
    except (ValueError, TypeError):  # Damaged, so nothing that was read before can be trusted.
        return [[0, time.time_ns() // 1000]]


def record(tx: Cursor, kept: int, latest: int) -> int:
    """Record that the revisions after `kept` have been undone, and return the last that is skipped."""
    import random

    ranges = undone(tx)
    skipped = max(time.time_ns() // 1000, FIRST_SKIPPED_TO, latest, *(high for _, high in ranges))
    ranges = [pair for pair in ranges if pair[0] < kept] + [[kept, skipped]]
    tx.run("REPLACE INTO settings VALUES ('undone_revisions', ?)", encode(ranges, "revisions"))
    if schema_version(tx) in (BACKUP, RESTORED):
        # Random, so that no other backup of this store has recorded the number that restoring it here would give.
        tx.run(f"PRAGMA schema_version = {random.SystemRandom().randrange(1 << 16, 1 << 30)}")
    record_schema_version(tx)
    return skipped
