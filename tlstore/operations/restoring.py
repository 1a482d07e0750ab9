"""Putting a dumped session into a store, whole or not at all."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from tlstore._fastmerge import same
from tlstore.errors import Conflict
from tlstore.model.control import METADATA, QUESTIONS, wait_in
from tlstore.model.header import Header
from tlstore.operations import readiness, reading, snapshots
from tlstore.operations.access import Access
from tlstore.operations.dumping import CARRIED, SCHEDULE
from tlstore.storage import dump, fields, sessions, state
from tlstore.storage.connection import Tx, decoded
from tlstore.storage.dump import Row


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
        header = Header()
        header.__dict__.update({name: session[name] for name in (*CARRIED, *SCHEDULE)})
        stored = sessions.find(tx, header.id)
        if stored is not None and stored.parent_id is None:
            parent = None  # Its descendants are already rooted at it.
        orphaned = parent is None and header.parent_id is not None
        header.parent_id, header.root_id = (None, header.id) if parent is None else (parent.id, parent.root_id)
        if stored is not None:
            if _is_same(tx, stored, header, rows):
                return Restored("unchanged", 0, False)
            _require_earlier_copy(tx, stored, header, rows)
            sessions.remove(tx, stored)
            reading.evict(access.database.cache, stored)
        # Revisions of the old store live on in receipts and in callers' hands, so none may be used again.
        tx.revision = max(tx.revision, session["revision"])
        header = _insert(tx, header, rows)
        if stored is None:
            return Restored("created", header.message_count, orphaned)
        return Restored("extended", header.message_count - stored.message_count, False)

    return access.write(body)


def _is_same(tx: Tx, stored: Header, header: Header, rows: Iterable[Row]) -> bool:
    return all(getattr(stored, name) == getattr(header, name) for name in CARRIED) and all(
        ours == theirs for ours, theirs in zip_longest(dump.rows(tx, stored), rows)
    )


def _require_earlier_copy(tx: Tx, stored: Header, header: Header, rows: Iterable[Row]) -> None:
    if (stored.uuid, stored.parent_id) != (header.uuid, header.parent_id):
        raise Conflict("the store has another session with this id; delete that one, or import into another store")
    untouched = stored.revision == stored.born and stored.run_id is None and stored.updated_at < header.updated_at
    pairs = zip_longest(dump.rows(tx, stored), rows, fillvalue=("", dict[str, Any]()))
    if not untouched or any(
        (ours["id"], ours["body"]) != (theirs.get("id"), theirs.get("body"))
        for (kind, ours), (_, theirs) in pairs
        if kind == "message"
    ):
        raise Conflict("the store's copy of it differs, and was kept; delete that copy to import this one")


def _insert(tx: Tx, header: Header, rows: Iterable[Row]) -> Header:
    header = sessions.insert(tx, header)
    loader, drafting, has_metadata = dump.Loader(tx, header), False, False
    for kind, values in rows:
        loader.add(kind, values)
        drafting |= kind == "draft"
        has_metadata |= kind == "field" and values["space"] == METADATA
    if has_metadata:
        snapshots.check_metadata_size(tx, header)
    header.holds = 1
    waits = wait_in(readiness.holds_of(tx, header)) is not None
    sessions.update(
        tx,
        header,
        message_count=header.message_count,
        archived_count=header.archived_count,
        drafting=int(drafting),
        holds=len(fields.items(tx, header, QUESTIONS)) + waits,
    )
    # Input that a run saw, and could not admit past a held call, had not made the session ready.
    readiness.reschedule(tx, header, header.delivered if header.ready_at is None else 0)
    return header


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
