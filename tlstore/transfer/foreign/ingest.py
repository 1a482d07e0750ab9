"""Adding another program's conversation to a store, so that doing it again adds only what is new."""

import time
from typing import Any, NamedTuple

from tlstore._fastmerge import same
from tlstore.errors import Conflict
from tlstore.model.control import METADATA
from tlstore.model.header import Header
from tlstore.model.message import Encoded
from tlstore.model.session import new_header
from tlstore.scheduling import leases
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, messages, sessions, usage
from tlstore.transaction.access import Access
from tlstore.transcript import snapshots

# The metadata key that names the kind of file that a session came from.
ORIGIN = "imported_from"


class Batch(NamedTuple):
    """The next part of a conversation, checked and filtered.

    With `numbered`, a message's id is only its place in the file, so a stored one is compared with it.
    """

    id: str
    origin: str
    parent_id: str | None
    numbered: bool
    title: str | None
    model: str | None
    metadata: dict[str, bytes]
    started_at: float | None
    entries: list[Encoded]
    usage: list[tuple[str, str | None, bytes]]


class Absorbed(NamedTuple):
    created: list[str]
    messages: int


def absorb(access: Access, batch: Batch) -> Absorbed:
    """Store what is new in a batch. Raises `Conflict` if its id belongs to a different conversation."""

    def body(tx: Tx) -> Absorbed:
        created: list[str] = []
        parent = None if batch.parent_id is None else _session(tx, batch, batch.parent_id, None, created)
        header = _session(tx, batch, batch.id, parent, created)
        fresh = _unstored(tx, header, batch)
        # A session that has no messages may be the stand-in for a parent, with the times of its child.
        updated_at = header.updated_at if header.message_count else 0.0
        if fresh or batch.id in created:
            _describe(tx, header, batch)
        if fresh:
            editor = leases.edit(access, tx, header)
            editor.append(fresh)
            leases.finish_edit(editor)
        counted = [usage.add(tx, header, key, model, raw) for key, model, raw in batch.usage]
        if any(counted) and not fresh:
            sessions.touch(tx, header)
        if fresh or any(counted) or batch.id in created:
            times = [message.created_at for message, _, _ in fresh if message is not None]
            sessions.update(tx, header, updated_at=max(updated_at, header.created_at, *times))
        if batch.started_at is not None and batch.started_at < header.created_at:
            updated_at = header.updated_at
            sessions.touch_control(tx, header, created_at=batch.started_at)
            sessions.update(tx, header, updated_at=updated_at)
        return Absorbed(created, len(fresh))

    return access.write(body)


def _session(tx: Tx, batch: Batch, id: str, parent: Header | None, created: list[str]) -> Header:
    header = sessions.find(tx, id)
    if header is None:
        header = new_header(id, parent)
        header.created_at = header.updated_at = time.time() if batch.started_at is None else batch.started_at
        header = sessions.insert(tx, header)
        fields.put(tx, header, METADATA, ORIGIN, batch.origin)
        created.append(id)
    elif fields.get(tx, header, METADATA, ORIGIN) != batch.origin:
        raise Conflict(f"the store has another session with the id {id!r}; delete it, or import into another store")
    return header


def _unstored(tx: Tx, header: Header, batch: Batch) -> list[Encoded]:
    """Leaves out stored messages, and those that were removed since an earlier import."""
    fresh: dict[str, Encoded] = {}
    for entry in batch.entries:
        message, body, _ = entry
        assert message is not None
        position, removed = messages.position_of(tx, header, message.id)
        if position is None and not removed:
            fresh.setdefault(message.id, entry)
        elif batch.numbered and position is not None:
            stored = messages.at(tx, header, position)
            if stored is not None and not same(stored._body, body):
                raise Conflict(f"the store's session {header.id!r} has other messages; delete it to import these")
    return list(fresh.values())


def _describe(tx: Tx, header: Header, batch: Batch) -> None:
    """Fill in the title, model and metadata that the session does not have yet."""
    columns: dict[str, Any] = {}
    if header.title is None and batch.title is not None:
        columns.update(title=batch.title, title_version=header.title_version + 1)
    if header.model is None and batch.model is not None:
        columns.update(model=batch.model)
    if columns:
        sessions.touch_control(tx, header, metadata_version=header.metadata_version + 1, **columns)
    if absent := [key for key in batch.metadata if fields.get(tx, header, METADATA, key, ...) is ...]:
        sessions.touch_control(tx, header)
        for key in absent:
            fields.put_encoded(tx, header, METADATA, key, batch.metadata[key])
        snapshots.check_metadata_size(tx, header)


def retitle(access: Access, id: str, title: str) -> None:
    """Set a title that the source gives, unless a person has chosen one here. The session's time stays."""

    def body(tx: Tx) -> None:
        header = sessions.get(tx, id)
        updated_at = header.updated_at
        snapshots.rename(access, id, title, True)
        sessions.update(tx, header, updated_at=updated_at)

    access.write(body)


def locate(access: Access, message_id: str, among: list[str]) -> tuple[str, int] | None:
    """The first of some sessions that has a message, and its position there."""

    def body(tx: Tx) -> tuple[str, int] | None:
        for id in among:
            header = sessions.find(tx, id)
            if header is not None and (position := messages.position_of(tx, header, message_id)[0]) is not None:
                return id, position
        return None

    return access.read(body)


def active_ids(access: Access, id: str) -> list[str]:
    """The ids of the messages that a session would resume with; none if it is absent."""

    def body(tx: Tx) -> list[str]:
        header = sessions.find(tx, id)
        return [] if header is None else [message.id for message in messages.scan(tx, header, page=8, active=True)]

    return access.read(body)
