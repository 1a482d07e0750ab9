"""Putting a dumped session into a store, whole or not at all."""

from collections.abc import Iterable
from itertools import islice, takewhile, zip_longest
from typing import Any, Literal, NamedTuple

from tlstore._fastmerge import same
from tlstore.errors import Conflict
from tlstore.model.control import QUESTIONS, wait_in
from tlstore.model.header import Header
from tlstore.scheduling import queue
from tlstore.storage.engine.connection import Tx, decoded
from tlstore.storage.tables import fields, messages, registry, sessions, state
from tlstore.transaction.access import Access
from tlstore.transaction.session import SessionTx
from tlstore.transfer.native import dump
from tlstore.transfer.native.dump import Row

# A session's place in the ready queue and its count of runs, which a lease changes without a revision.
_SCHEDULE = "woken_at", "ready_at", "epoch", "attempt"
# What it keeps wherever it goes.
_CARRIED = [name for name in sessions.TABLE.columns if name not in (*_SCHEDULE, "revision", "parent_uuid")]


class Restored(NamedTuple):
    """`orphaned` means that the session's parent is not in the store, so that it became a root."""

    outcome: Literal["created", "extended", "unchanged"]
    messages: int
    orphaned: bool


def restore(access: Access, session: dict[str, Any], rows: Iterable[Row]) -> Restored:
    """Store a session from checked and filtered rows, which may be iterated several times.

    Raises `Conflict` if its id is taken, unless by an untouched earlier copy that it only adds to.
    """

    def body(tx: Tx) -> Restored:
        parent = None if session["parent_id"] is None else sessions.find(tx, session["parent_id"])
        if parent is not None and parent.uuid != session["parent_uuid"]:
            parent = None
        id, columns = session["id"], {name: session[name] for name in (*_CARRIED, *_SCHEDULE) if name != "id"}
        stored = sessions.find(tx, id)
        if stored is not None and stored.parent_id is None:
            parent = None  # Its descendants are already rooted at it.
        if parent is None:
            columns["parent_id"] = None
        if stored is not None:
            if _is_same(tx, stored, columns, rows):
                return Restored("unchanged", 0, False)
            _require_earlier_copy(tx, stored, columns, rows)
        # Revisions of the old store live on in receipts and in callers' hands, so none may be used again.
        tx.revision = max(tx.revision, session["revision"])
        if stored is None:
            count = _load(SessionTx.create(access, tx, id, parent, **columns), rows)
            return Restored("created", count, columns["parent_id"] != session["parent_id"])
        revision, columns["epoch"] = tx.next_revision(), max(stored.epoch, columns["epoch"])
        sessions.update(tx, stored, revision=revision, head=revision, control=revision, drafting=0, **columns)
        for table in registry.with_rows():
            if table not in (sessions.TABLE, messages.TABLE):
                table.delete(tx, stored.sid, table.exported)
        added = islice(rows, stored.message_count, None)
        return Restored("extended", _load(SessionTx(access, tx, stored), added), False)

    return access.write(body)


def _equal(ours: Iterable[Row], theirs: Iterable[Row]) -> bool:
    return all(one == other for one, other in zip_longest(ours, theirs))


def _is_same(tx: Tx, stored: Header, columns: dict[str, Any], rows: Iterable[Row]) -> bool:
    alike = all(getattr(stored, name) == value for name, value in columns.items() if name in _CARRIED)
    return alike and _equal(islice(dump.rows(tx, stored), 1, None), rows)


def _require_earlier_copy(tx: Tx, stored: Header, columns: dict[str, Any], rows: Iterable[Row]) -> None:
    if (stored.uuid, stored.parent_id) != (columns["uuid"], columns["parent_id"]):
        raise Conflict("the store has another session with this id; delete that one, or import into another store")
    # Only creating a session, or restoring one, leaves these three equal.
    untouched = stored.revision == stored.head == stored.control and stored.run_id is None
    later = stored.updated_at < columns["updated_at"] and stored.last_position <= columns["last_position"]
    kept = takewhile(lambda row: row[0] == "message" and row[1]["position"] <= stored.last_position, rows)
    if not (untouched and later and _equal(messages.TABLE.export(tx, stored.sid), kept)):
        raise Conflict("the store's copy of it differs, and was kept; delete that copy to import this one")


def _load(session: SessionTx, rows: Iterable[Row]) -> int:
    """Add the rows, bring the header in line with them, and return how many were messages."""
    tx, header = session.tx, session.header
    before = header.message_count
    tables = {table.kind: table for table in registry.with_rows()}
    for kind, values in rows:
        tables[kind].insert(tx, header, values)
    session.check_metadata_size()
    header.holds = 1
    waits = wait_in(fields.holds(tx, header)) is not None
    sessions.update(
        tx,
        header,
        message_count=header.message_count,
        archived_count=header.archived_count,
        drafting=header.drafting,
        holds=len(fields.items(tx, header, QUESTIONS)) + waits,
    )
    # This finds the deadlines. The place in the ready queue also depends on what past runs saw, so it is kept.
    ready_at = header.ready_at
    queue.reschedule(tx, header)
    if header.ready_at is not None:
        sessions.update(tx, header, ready_at=header.woken_at if ready_at is None else ready_at)
    return header.message_count - before


def restore_state(access: Access, values: list[dict[str, Any]]) -> list[int]:
    """Store the shared values that are absent. Returns the indexes of those that the store has otherwise."""

    def body(tx: Tx) -> list[int]:
        kept = []
        for index, row in enumerate(values):
            stored = state.get(tx, row["namespace"], row["key"], ...)
            if stored is ...:
                state.put(tx, row["namespace"], row["key"], row["value"])
            elif not same(stored, decoded(row["value"], "a shared value")):
                kept.append(index)
        return kept

    return access.write(body)


def has(access: Access, id: str, uuid: str) -> bool:
    header = access.read(lambda tx: sessions.find(tx, id))
    return header is not None and header.uuid == uuid
