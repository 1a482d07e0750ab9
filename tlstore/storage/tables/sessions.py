"""The `sessions` table: headers and the change feed."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated, Any

from tlstore.errors import NotFound, SessionDeleted, StorageError
from tlstore.model.header import COLUMNS, DEFAULT_QUEUE, Header, Status
from tlstore.storage.engine.connection import LATEST_REVISION, Tx
from tlstore.storage.schema import MARK_FRAMEWORKS
from tlstore.storage.tables import detached
from tlstore.storage.tables.keys import MAX_SID, span, sql_beyond
from tlstore.storage.tables.registry import Table, register
from tlstore.storage.tables.shapes import Content, Counter, Flag, Id, LastPosition, Name, Priority, Row, Text, Time

_SELECT = f"SELECT {', '.join(COLUMNS)} FROM sessions"
_BY_ID = f"{_SELECT} WHERE id = ?"
_INSERT = (
    f"INSERT INTO sessions ({', '.join(COLUMNS)}) "
    f"VALUES (coalesce(nullif(?, 0), {detached.NEXT_SID}), {', '.join('?' * len(COLUMNS[1:]))})"
)
_SET_HEAD = (
    "UPDATE sessions SET revision = ?, head = ?, updated_at = ?, last_message_at = ?, "
    "last_position = ?, message_count = ?, archived_count = ? WHERE sid = ?"
)
# How many revisions a session stays `recent` for, at least. At most twice as many sessions are.
_RECENT = 256
_LAST_MESSAGE = "SELECT created_at, at FROM {} WHERE at BETWEEN ? AND ? ORDER BY at DESC LIMIT 1"


class SessionRow(Row, tag="session"):
    id: Name
    uuid: Id
    parent_id: Id | None
    created_at: Time
    updated_at: Time
    title: Text | None
    title_by_person: Flag
    title_version: Counter
    metadata_version: Counter
    pinned: Flag
    model: Text | None
    status: Status
    context_epoch: Counter
    last_position: LastPosition
    delivered: LastPosition
    woken_at: Time | None
    ready_at: Time | None
    epoch: Counter
    attempt: Counter
    revision: Counter
    parent_uuid: Id | None
    queue: Name = DEFAULT_QUEUE
    priority: Priority = 0
    parked: Flag = 0
    error: Text | None = None
    timer_at: Time | None = None
    retry_at: Time | None = None
    queued_at: Time | None = None
    framework: Id | None = None


class DeletionRow(Row, tag="deletion"):
    id: Annotated[str, Content.NAME]
    uuid: str


_AS_EXPORTED = {
    # A run does not come along, so its work waits for another, as if its lease had expired.
    "woken_at": "iif(run_id IS NULL, woken_at, coalesce(woken_at, updated_at))",
    "ready_at": "iif(run_id IS NULL, ready_at, coalesce(woken_at, updated_at))",
    "epoch": "epoch + (run_id NOT NULL)",
    "parent_uuid": "(SELECT uuid FROM sessions WHERE id = m.parent_id)",
}

# A fork or an import creates this row before it turns to the other tables.
TABLE = register(
    Table(
        "sessions",
        owner="sid",
        fork=None,
        row=SessionRow,
        key="sid",
        computed=_AS_EXPORTED,
        local={"run_id": Content.NAME},
        problem="header",
        rank=0,
    )
)
register(
    Table(
        "deletions",
        owner="store",
        fork=None,
        row=DeletionRow,
        key="revision",
        exported="FALSE",
        label="the change feed's entry for the deleted session {id!r}",
    )
)
register(Table("settings", owner="store", fork=None))


def find(tx: Tx, id: str) -> Header | None:
    """A session's header. A writer gets one shared object per session, which `update` keeps current."""
    tx.last_id = id
    if tx.remembers and (header := tx.headers.get(id)) is not None:
        return header
    row = tx.row(_BY_ID, id)
    if row is None:
        return None
    header = Header(*row)
    if tx.writing:
        tx.headers[id] = header
    return header


def get(tx: Tx, id: str) -> Header:
    header = find(tx, id)
    if header is None:
        raise NotFound(f"there is no session {id!r}")
    return header


def get_lifetime(tx: Tx, known: Header) -> Header:
    """The present header of the lifetime that `known` came from."""
    header = find(tx, known.id)
    if header is None or header.born != known.born or header.uuid != known.uuid:
        raise SessionDeleted(f"session {known.id!r} was deleted, or is from another store; load or create it again")
    return header


def select(tx: Tx, source: str, *values: Any) -> list[Header]:
    """The headers that the SQL after `FROM` selects. They are for reading only."""
    return [Header(*row) for row in tx.rows(f"{_SELECT.removesuffix('sessions')}{source}", *values)]


def with_message_id(tx: Tx, message_id: str, framework: str | None) -> list[str]:
    """The ids of a framework's sessions that have been given a message with an id, whether or not it is still there."""
    pattern = "????????-????-7*"  # that of `message_ids_by_uuid`
    source = "sessions s CROSS JOIN message_ids m USING (sid) WHERE"
    if fnmatchcase(message_id, pattern):
        source = f"message_ids m CROSS JOIN sessions s USING (sid) WHERE m.id GLOB '{pattern}' AND"
    return [id for (id,) in tx.rows(f"SELECT s.id FROM {source} m.id = ? AND framework IS ?", message_id, framework)]


def by_sid(tx: Tx, sid: int) -> Header | None:
    row = tx.row(f"{_SELECT} WHERE sid = ?", sid)
    return None if row is None else Header(*row)


def sids(tx: Tx) -> list[int]:
    return [sid for (sid,) in tx.rows("SELECT sid FROM sessions NOT INDEXED ORDER BY sid")]


def sid_after(tx: Tx, sid: int) -> int | None:
    found: int | None = tx.value(
        f"SELECT sid FROM sessions WHERE {sql_beyond('sid', '>', '?1')} ORDER BY 1 LIMIT 1", sid
    )
    return found


def is_any_rewinding(tx: Tx) -> bool:
    return tx.value("SELECT 1 FROM sessions WHERE rewinding > 0 LIMIT 1") is not None


def being_rewound(tx: Tx) -> list[Header]:
    return [Header(*row) for row in tx.rows(f"{_SELECT} WHERE rewinding > 0")]


def changed_after(tx: Tx, after: int) -> Iterator[Header]:
    """Sessions by rising revision."""
    sql = f"{_SELECT} WHERE {sql_beyond('revision', '>', '?1')} ORDER BY revision LIMIT 16"
    while page := [Header(*row) for row in tx.rows(sql, after)]:
        yield from page
        after = page[-1].revision


def was_deleted(tx: Tx, known: Header) -> bool:
    return tx.value("SELECT 1 FROM deletions WHERE id IN (?, '') AND uuid = ?", known.id, known.uuid) is not None


def blank_deletions(tx: Tx, id: str) -> None:
    """Take an id out of the change feed's entries for its deleted lifetimes."""
    tx.run("UPDATE deletions SET id = '' WHERE id = ?", id)


def copy_deletions(source: Tx, tx: Tx) -> None:
    """Start a new store's change feed with another's deletions, at revisions that the other has not used."""
    used = "SELECT max(revision) FROM {} WHERE typeof(revision) = 'integer' AND revision < 1 << 53"
    tx.revision = max(tx.revision, *(source.value(used.format(table)) or 0 for table in ("sessions", "deletions")))
    for id, uuid in source.rows("SELECT id, uuid FROM deletions ORDER BY revision"):
        tx.run("INSERT INTO deletions (revision, id, uuid) VALUES (?, ?, ?)", tx.next_revision(), id, uuid)


def last_message_at(tx: Tx, header: Header) -> float:
    """What that column should be, from the stored messages."""
    table = "history" if header.archived_count else "messages"
    found = tx.value(_LAST_MESSAGE.format(table), *span(header.sid)) if header.message_count else None
    return header.created_at if found is None else found


def set_head(tx: Tx, header: Header, head: int, last_message_at: float) -> None:
    """Store a change to the transcript, with the counts that `header` has for it. Every commit runs this."""
    if not header.recent and head - header.head < _RECENT:
        # First, so that the next statement has no entry of `sessions_by_message` to move.
        update(tx, header, recent=_make_recent(tx, head))
    # Another session, or this one's control plane, may have taken a later revision.
    revision = head if head > header.revision else header.revision
    counts = header.last_position, header.message_count, header.archived_count
    tx.run(_SET_HEAD, revision, head, tx.now, last_message_at, *counts, header.sid)
    header.revision, header.head, header.updated_at, header.last_message_at = revision, head, tx.now, last_message_at


def _make_recent(tx: Tx, revision: int) -> int:
    """The value of `recent` for a session in use. Those that have had one for long go back to the index, in a batch.

    An index on `last_message_at` would cost every commit a page, so recent sessions are left out of it, and a listing
    sorts those few. It is right whichever sessions are recent.
    """
    where, oldest = "WHERE recent > 0 AND recent < ?", revision - revision % _RECENT - _RECENT
    if oldest == tx.oldest_recent:
        return revision
    if expired := tx.rows(f"SELECT id FROM sessions {where}", oldest):
        tx.run(f"UPDATE sessions SET recent = 0 {where}", oldest)
    for (id,) in expired:
        if id in tx.headers:
            tx.headers[id].recent = 0
    tx.oldest_recent = oldest
    return revision


def insert(tx: Tx, header: Header) -> Header:
    """Store a copy of a header as a new lifetime, under a new revision. A `sid` of 0 becomes the next free one."""
    header = header.copy()
    header.born = header.revision = header.head = header.control = tx.next_revision()
    header.last_message_at, header.recent = last_message_at(tx, header), _make_recent(tx, header.born)
    tx.run(_INSERT, *header.row())
    header.sid = tx.connection.last_insert_rowid()
    if header.sid > MAX_SID:
        raise StorageError(f"{tx.path} has run out of session numbers; export it and import into a new store")
    tx.headers[header.id] = header
    return header


@lru_cache(maxsize=256)
def _update_sql(names: tuple[str, ...]) -> str:
    return f"UPDATE sessions SET {', '.join(f'{name} = ?' for name in names)} WHERE sid = ?"


def update(tx: Tx, header: Header, **columns: Any) -> None:
    """Change columns without a new revision. Only the indexes of the named ones are touched."""
    tx.run(_update_sql(tuple(columns)), *columns.values(), header.sid)
    header.update(columns)


def touch(tx: Tx, header: Header, **columns: Any) -> None:
    """Change columns under a new revision."""
    update(tx, header, revision=tx.next_revision(), updated_at=tx.now, **columns)


def announce(tx: Tx, header: Header, **columns: Any) -> None:
    """`touch` for the queue and for leases: `watch` reports the change, but `updated_at` stays."""
    update(tx, header, revision=tx.next_revision(), **columns)


def touch_control(tx: Tx, header: Header, **columns: Any) -> None:
    """Change columns under a new revision that snapshots must pick up."""
    revision = tx.next_revision()
    update(tx, header, revision=revision, control=revision, updated_at=tx.now, **columns)


@contextmanager
def keeping_age(tx: Tx, header: Header) -> Iterator[None]:
    """Leave `updated_at` as it is, whatever the block changes. That is for maintenance and for leases."""
    updated_at = header.updated_at
    yield
    if header.updated_at != updated_at:
        update(tx, header, updated_at=updated_at)


def mark_framework(tx: Tx, header: Header) -> None:
    """Give an imported session the mark that an export of format 1 lacks."""
    if header.framework is None:
        header.framework = tx.value(f"{MARK_FRAMEWORKS} WHERE sid = ? RETURNING framework", header.sid)


def children(tx: Tx, id: str) -> list[str]:
    return [child for (child,) in tx.rows("SELECT id FROM sessions WHERE parent_id = ? ORDER BY born", id)]


def family(tx: Tx, root: Header) -> list[Header]:
    """A session and its descendants, parents first."""
    seen = {root.id}
    for member in (members := [root]):
        # Only a damaged file has a cycle.
        found = [get(tx, id) for id in children(tx, member.id) if id not in seen]
        seen.update(child.id for child in found)
        members += found
    return members


def remove(tx: Tx, family: list[Header]) -> None:
    """Delete sessions, leaving their entries in the change feed. `detached.sweep` deletes the rest of their rows."""
    for header in family:
        tx.run("DELETE FROM sessions WHERE sid = ?", header.sid)
        tx.run("INSERT INTO deletions VALUES (?, ?, ?)", tx.next_revision(), header.id, header.uuid)
        tx.headers.pop(header.id, None)
    detached.discard(tx, [header.sid for header in family])


def renumber(tx: Tx, header: Header, sid: int) -> None:
    """Give a session the rows of another number in place of its own."""
    old = header.sid
    update(tx, header, sid=sid)
    detached.discard(tx, [old])


def latest_revision(tx: Tx) -> int:
    return int(tx.value(f"SELECT {LATEST_REVISION}"))


def changes(tx: Tx, after: int, id: str | None, uuid: str | None, limit: int) -> list[tuple[Any, ...]]:
    """Rows of (revision, id, uuid, head, deleted) by rising revision: each session's latest, and deletions.

    With an `id`, only its rows, and the deletion of the lifetime `uuid` even if its id has been erased.
    """
    only = "" if id is None else "AND id IN (?3, '') AND (id != '' OR uuid = ?4)"
    arguments = (after, limit) if id is None else (after, limit, id, uuid)
    later = sql_beyond("revision", ">", "?1")
    return tx.rows(
        f"SELECT revision, id, uuid, head, 0 FROM sessions WHERE {later} {only} UNION ALL "
        f"SELECT revision, id, uuid, revision, 1 FROM deletions WHERE {later} {only} ORDER BY 1 LIMIT ?2",
        *arguments,
    )


def set_holder(tx: Tx, sid: int, holder: int) -> None:
    tx.headers.pop(tx.value("UPDATE sessions SET holder = ? WHERE sid = ? RETURNING id", holder, sid), None)


def requires_lease(tx: Tx) -> bool:
    return tx.value("SELECT 1 FROM settings WHERE name = 'require_lease'") is not None


def set_require_lease(tx: Tx, required: bool) -> None:
    tx.run("DELETE FROM settings WHERE name = 'require_lease'")
    if required:
        tx.run("INSERT INTO settings VALUES ('require_lease', 1)")
    tx.require_lease = required
