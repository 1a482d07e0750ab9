"""Adding another program's conversation to a store, so that doing it again adds only what is new."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from tlstore._fastmerge import same
from tlstore.errors import Conflict
from tlstore.model.control import METADATA
from tlstore.model.header import Header
from tlstore.model.message import Encoded, shared_body
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, messages, sessions, usage
from tlstore.transaction.access import Access
from tlstore.transaction.session import SessionTx

# The metadata key that names the kind of file that a session came from.
ORIGIN = "imported_from"


class Part(NamedTuple):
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
    usage: list[tuple[str, str | None, bytes, float]]


class Ingested(NamedTuple):
    created: list[str]
    messages: int


def ingest(access: Access, part: Part) -> Ingested:
    """Store what is new in a part. Raises `Conflict` if its id belongs to a different conversation."""

    def body(tx: Tx) -> Ingested:
        created: list[str] = []

        session = open_session(access, tx, part, created)
        header = session.header
        fresh = _unstored(tx, header, part, part.id in created)
        # A session that has no messages may be the stand-in for a parent, with the times of its child.
        updated_at = header.updated_at if header.message_count else 0.0
        if fresh or part.id in created:
            describe(session, part)
        if fresh:
            session.append(fresh)
        counted = [usage.add(tx, header, key, model, raw, at) for key, model, raw, at in part.usage]
        if any(counted) and not fresh:
            session.touch()
        if fresh or any(counted) or part.id in created:
            times = [message.created_at for message, _, _ in fresh if message is not None]
            sessions.update(tx, header, updated_at=max(updated_at, header.created_at, *times))
        backdate(session, part.started_at)
        return Ingested(created, len(fresh))

    return access.write(body)


def open_session(access: Access, tx: Tx, part: Part, created: list[str], **columns: Any) -> SessionTx:
    """A part's session. It and its parent are created if they are absent, and then listed in `created`.

    `columns` are for the session if it is created.
    """

    def open(id: str, parent: Header | None, **columns: Any) -> SessionTx:
        if (session := SessionTx.find(access, tx, id)) is None:
            at = tx.now if part.started_at is None else part.started_at
            session = SessionTx.create(access, tx, id, parent, created_at=at, updated_at=at, **columns)
            fields.put(tx, session.header, METADATA, ORIGIN, part.origin)
            created.append(id)
        elif session.field(METADATA, ORIGIN) != part.origin:
            raise Conflict(f"the store has another session with the id {id!r}; delete it, or import into another store")
        return session

    return open(part.id, None if part.parent_id is None else open(part.parent_id, None).header, **columns)


def backdate(session: SessionTx, started_at: float | None) -> None:
    """Give the session its own start, if it was created as the stand-in for a parent."""
    tx, header = session.tx, session.header
    if started_at is not None and started_at < header.created_at:
        with sessions.keeping_age(tx, header):
            session.update(created_at=started_at)
        sessions.update(tx, header, last_message_at=sessions.last_message_at(tx, header))


def _unstored(tx: Tx, header: Header, part: Part, is_new: bool) -> list[Encoded]:
    """Leaves out stored messages, and those that were removed since an earlier import."""
    fresh: dict[str, Encoded] = {}
    for entry in part.entries:
        message, body, _ = entry
        assert message is not None
        position, removed = (None, False) if is_new else messages.position_of(tx, header, message.id)
        if position is None and not removed:
            fresh.setdefault(message.id, entry)
        elif part.numbered and position is not None:
            stored = messages.at(tx, header, position)
            if stored is not None and not same(shared_body(stored), body):
                raise Conflict(f"the store's session {header.id!r} has other messages; delete it to import these")
    return list(fresh.values())


def describe(session: SessionTx, part: Part) -> None:
    """Fill in the title, model and metadata that the session does not have yet."""
    given = {"title": part.title, "model": part.model}
    if columns := {name: value for name, value in given.items() if value and getattr(session.header, name) is None}:
        session.update(**columns)
    session.set_metadata({key: raw for key, raw in part.metadata.items() if session.field(METADATA, key, ...) is ...})


def retitle(access: Access, id: str, title: str) -> None:
    """Set a title that the source gives, unless a person has chosen one here. The session's time stays."""

    def body(session: SessionTx) -> None:
        with sessions.keeping_age(session.tx, session.header):
            session.rename(title, generated=True)

    access.write_session(id, body)


def locate(access: Access, message_ids: list[str], among: Iterable[str]) -> dict[str, dict[str, int]]:
    """For each of some imported messages, its position in each of some sessions that has it, in their order."""
    found: dict[str, dict[str, int]] = {}

    def body(id: str, tx: Tx) -> dict[str, int | None]:
        header = sessions.find(tx, id)
        return {} if header is None else messages.listed_positions(tx, header, message_ids)

    for id in among:
        for message_id, position in access.read(partial(body, id)).items():
            if position is not None:
                found.setdefault(message_id, {})[id] = position
    return found
