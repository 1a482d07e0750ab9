"""The `detached` table: session numbers whose rows belong to no session, so that nothing reads them.

With a `token`, a fork or an import is still writing the rows. Without one, they wait to be deleted.
"""

import time
from time import monotonic

from tlstore.model.header import Header
from tlstore.storage.engine.connection import Tx, damaged
from tlstore.storage.tables import registry
from tlstore.storage.tables.keys import MAX_SID
from tlstore.storage.tables.registry import Table, register

register(Table("detached", owner="store", fork=None))

NEXT_SID = "max(coalesce((SELECT max(sid) FROM sessions), 0), coalesce((SELECT max(sid) FROM detached), 0)) + 1"
# How long one transaction goes on deleting.
_SWEEP_SECONDS = 0.005
# A writer that has been silent this long is taken for dead. If it is not, it starts again.
_ABANDONED_SECONDS = 60
# A copy must not outlive the deletion, rewind or scrub of its source.
_STALE = (
    "(token IS NULL OR abs(?1 - touched_at) > ?2 OR source_id NOT NULL AND NOT EXISTS "
    "(SELECT 1 FROM sessions WHERE id = source_id AND uuid = source_uuid AND context_epoch = source_epoch))"
)
_CONDEMN = (
    "UPDATE detached SET token = NULL WHERE sid = ?1 AND ?1 BETWEEN 1 AND ?2 "
    "AND NOT EXISTS (SELECT 1 FROM sessions WHERE sid = ?1)"
)


def reserve(tx: Tx, sid: int, token: int, source: Header | None) -> None:
    named = (None, None, None) if source is None else (source.id, source.uuid, source.context_epoch)
    tx.run("INSERT OR REPLACE INTO detached VALUES (?, ?, ?, ?, ?, ?)", sid, token, tx.now, *named)


def renew(tx: Tx, sid: int, token: int) -> bool:
    """Whether the reservation still stands."""
    return tx.run("UPDATE detached SET touched_at = ? WHERE sid = ? AND token = ?", tx.now, sid, token) > 0


def release(tx: Tx, sid: int) -> None:
    tx.run("DELETE FROM detached WHERE sid = ?", sid)


def is_reserved(tx: Tx, token: int) -> bool:
    return tx.value("SELECT 1 FROM detached WHERE token = ?", token) is not None


def abandon(tx: Tx, token: int) -> None:
    tx.run("UPDATE detached SET token = NULL WHERE token = ?", token)


def abandon_all(tx: Tx) -> None:
    tx.run("UPDATE detached SET token = NULL")


def discard(tx: Tx, sids: list[int]) -> None:
    """Delete the rows of sessions that are gone, or as many as is quick. `sweep` deletes the rest."""
    deadline = monotonic() + _SWEEP_SECONDS
    left = [(sid,) for sid in sids if not _delete_rows(tx, sid, deadline)]
    tx.run_many("INSERT INTO detached (sid) VALUES (?)", left)


def needs_sweeping(tx: Tx) -> bool:
    return tx.value(f"SELECT 1 FROM detached WHERE {_STALE} LIMIT 1", time.time(), _ABANDONED_SECONDS) is not None


def sweep(tx: Tx) -> bool:
    """Delete some of the rows that nothing will use, and return whether there are more."""
    deadline = monotonic() + _SWEEP_SECONDS
    while (sid := tx.value(f"SELECT sid FROM detached WHERE {_STALE} LIMIT 1", tx.now, _ABANDONED_SECONDS)) is not None:
        # Only damage makes a row that its key does not find, which would come up for ever, or one for a live session.
        if not tx.run(_CONDEMN, sid, MAX_SID):
            raise damaged(tx.path, f"the record of an unfinished deletion has a wrong session number, {sid}")
        if not _delete_rows(tx, sid, deadline):
            return True
        release(tx, sid)
    return False


def _delete_rows(tx: Tx, sid: int, deadline: float) -> bool:
    """Whether they are all gone. It starts with few at a time, since each may be huge."""
    if monotonic() > deadline:
        return False
    for table in registry.of_sessions():
        limit = 8
        while table.delete_some(tx, sid, limit) >= limit:
            if monotonic() > deadline:
                return False
            limit = min(limit * 4, 512)
    return True
