"""Finding the index's rows whose message has been edited or removed, and erasing them in short transactions."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from tlstore.search import erasing, long_text, table, text, vocabulary
from tlstore.storage.engine.connection import DamageError, Tx
from tlstore.storage.tables import messages, search_index, sessions
from tlstore.storage.tables.keys import span, sql_position

T = TypeVar("T")

# What one transaction erases. Erasing is much slower than adding.
_BATCH_ROWS = 100
_BATCH_BYTES = 4 << 10
# Erasing a row costs about as much as indexing this many anew.
_ERASE_COST = 40
_ALWAYS_IN_PLACE_BYTES = 256 << 10
# Looking up the words of a run costs about as much as erasing this many rows, or bytes.
_RUN_ROWS, _RUN_BYTES = 4, 2 << 10
# With nothing to erase, a scan of fewer revisions than this is cheaper to repeat than to record.
_WORTH_RECORDING = 1000

_ORPHANS = "SELECT sid FROM search_marks m WHERE born IS NOT (SELECT born FROM sessions WHERE sid = m.sid)"
_ROWS_BETWEEN = (
    f"SELECT id, at, size + coalesce(length(bits), 0), {vocabulary.sql_first('id')} "
    "FROM search_rows LEFT JOIN search_filters USING (id) WHERE at BETWEEN ? AND ?"
)
_UNSEEN_EDITS = (
    "SELECT at FROM sessions s INDEXED BY sessions_by_revision CROSS JOIN search_marks m USING (sid, born) "
    "CROSS JOIN edits e INDEXED BY edits_by_revision ON e.sid = s.sid AND e.revision >= max(m.head, ?2 + 1) "
    f"WHERE s.revision > max(?1, ?2) AND (e.revision, {sql_position()}) > (m.head, m.edit) "
    f"AND {sql_position()} <= m.position"
)


class IndexDatabase(Protocol):
    """Where an index is kept: the store's `Database`, or a `PrivateIndex`."""

    path: str

    def read(self, body: Callable[[Tx], T]) -> T: ...
    def write(self, body: Callable[[Tx], T]) -> T: ...
    def transaction(self, timeout: float | None) -> AbstractContextManager[object]: ...


class _Row(NamedTuple):
    id: int
    at: int
    size: int
    run: int


class _Stale(NamedTuple):
    """As of `revision`: the stale rows, and the deleted sessions that still have a mark."""

    revision: int
    rows: list[_Row]
    orphans: list[int]
    must_merge: bool
    worth_recording: bool


def write(database: IndexDatabase, timeout: float | None, body: Callable[[Tx], T]) -> T:
    """`Database.write`, with its own bound on the wait for the lock."""
    with database.transaction(timeout):
        return database.write(body)


def _find(thorough: bool, tx: Tx) -> _Stale | None:
    """None if the index is not of this version."""
    if (indexed := table.revision(tx)) is None:
        return None
    latest, cleaned = sessions.latest_revision(tx), table.cleaned(tx)
    deleted = tx.value("SELECT 1 FROM deletions WHERE revision > ? LIMIT 1", cleaned) is not None
    orphans = [sid for (sid,) in tx.rows(_ORPHANS)] if deleted or thorough else []
    rows = [row for sid in orphans for row in tx.rows(_ROWS_BETWEEN, *span(sid))]
    for (at,) in (edits := tx.rows(_UNSEEN_EDITS, indexed, cleaned)):
        if (held := tx.rows(_ROWS_BETWEEN, at, at)) and not _has_same_text(tx, at):
            rows += held
    worth_recording = deleted or bool(edits) or latest - max(indexed, cleaned) > _WORTH_RECORDING
    return _Stale(
        latest,
        [_Row(id, at, size or 0, run) for id, at, size, run in rows],
        orphans,
        erasing.must_merge(tx),
        worth_recording,
    )


def _has_same_text(tx: Tx, at: int) -> bool:
    """Archiving a message is an edit too."""
    now = messages.bodies(tx, at - 1, at)
    return bool(now) and table.holds(tx, long_text.entry(text.document(at, now[0][1])))


def _is_quicker_to_rebuild(rows: list[_Row], tx: Tx) -> bool:
    runs = len({row.run for row in rows})
    if sum(row.size for row in rows) + runs * _RUN_BYTES <= _ALWAYS_IN_PLACE_BYTES:
        return False
    enough = "SELECT 1 FROM search_docsize LIMIT 1 OFFSET ?"
    return tx.value(enough, (len(rows) + runs * _RUN_ROWS) * _ERASE_COST) is None


def _next_batch(rows: list[_Row]) -> list[int]:
    """Take keys off the end of a list."""
    ats, size = list[int](), 0
    while rows and len(ats) < _BATCH_ROWS and size < _BATCH_BYTES:
        row = rows.pop()
        ats.append(row.at)
        size += row.size
    return ats


def erase_stale(database: IndexDatabase, timeout: float | None = None, *, thorough: bool) -> None:
    """Leave no text in the index that the messages have lost, without indexing any new one.

    An index of another version is dropped, and so is one that is quicker to rebuild. Without `thorough`, deleted
    sessions are looked for only if the change feed has one. `timeout` bounds each wait for the lock.
    """
    if not database.read(search_index.exists):
        return
    stale = database.read(partial(_find, thorough))
    if stale is None or (stale.rows and database.read(partial(_is_quicker_to_rebuild, stale.rows))):
        drop(database, timeout)
        return
    rows, orphans = sorted(stale.rows, reverse=True), stale.orphans[:]
    words: erasing.Words = {}

    def look_up(ats: list[int], tx: Tx) -> None:
        if table.revision(tx) is not None:
            erasing.look_up(tx, ats, words)

    def step(ats: list[int], tx: Tx) -> bool:
        """Erase a batch, and return whether there is more. Another process may have got to any row first."""
        if table.revision(tx) is None:
            return False
        erasing.erase(tx, [at for at in ats if not table.is_current(tx, at)], words)
        if not rows:
            done, orphans[:] = orphans[: messages.BATCH_ROWS], orphans[messages.BATCH_ROWS :]
            for sid in done:
                if tx.value(f"{_ORPHANS} AND sid = ?", sid) is not None and not tx.row(_ROWS_BETWEEN, *span(sid)):
                    tx.run("DELETE FROM search_marks WHERE sid = ?", sid)
            if not orphans:
                table.set_cleaned(tx, stale.revision)
        return bool(rows or orphans) or erasing.merge_some(tx)

    more = bool(rows or orphans or stale.must_merge or stale.worth_recording)
    while more:
        database.read(partial(look_up, ats := _next_batch(rows)))
        more = write(database, timeout, partial(step, ats))
    # Another process is dropping the index, or died doing so.
    if (stale.rows or stale.must_merge) and database.read(lambda tx: search_index.exists(tx) and table.is_retired(tx)):
        drop(database, timeout)


def drop(database: IndexDatabase, timeout: float | None = None) -> None:
    """Remove the index in any state, in short transactions. No search reads it after the first."""
    try:
        write(database, timeout, table.retire)
        while write(database, timeout, erasing.drop_some):
            pass
    except DamageError:
        write(database, timeout, table.drop)


def remove_deleted_text(database: IndexDatabase, *, thorough: bool) -> None:
    """`erase_stale`, except that a damaged index is dropped. The next search builds a new one."""
    try:
        erase_stale(database, thorough=thorough)
    except DamageError:
        drop(database)
