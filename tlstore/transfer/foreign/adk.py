"""The database of ADK's `SqliteSessionService`, or of its `DatabaseSessionService` on SQLite."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from tlstore.adapters.adk import check_event
from tlstore.adapters.interface import (
    Backend,
    Encoded,
    StoredSession,
    StoreTx,
    decode_json,
    encode_dated,
    join_key,
    message_id,
)
from tlstore.errors import Conflict, InvalidInput
from tlstore.model.codec import digest
from tlstore.model.dialects.envelopes import state_change
from tlstore.repository import SessionRepository
from tlstore.storage.foreign import adk_file
from tlstore.storage.foreign.adk_file import Key
from tlstore.storage.foreign.source import Source
from tlstore.storage.tables.state import IMPORTED
from tlstore.transfer.foreign._fields import moment
from tlstore.transfer.foreign.databases import DIVERGED, OTHER_SESSION, json_object
from tlstore.transfer.job import Job
from tlstore.transfer.spool import BATCH_BYTES, ITEM_OVERHEAD


class _New(NamedTuple):
    """An event that the store lacks, and the stored message that it goes before, if any."""

    entry: Encoded
    before: str | None


def read(job: Job, source: Source, advance: Callable[[int], object]) -> None:
    """Store sessions and state where `TLStoreSessionService` looks for them."""
    if adk_file.pickles_events(source):
        raise InvalidInput(
            "this database has ADK's old schema, whose events are pickled; "
            "convert it with `adk migrate session`, and import the result"
        )
    backend = Backend(SessionRepository(job.access), framework="adk")
    for key in adk_file.keys(source, "sessions"):
        with _row(job, "sessions", key.rowid, key):
            _SessionImport(job, source, backend, key, advance).run()
    for table in ("app_states", "user_states"):
        for key in adk_file.keys(source, table):
            with _row(job, table, key.rowid, key):
                values = json_object(adk_file.state(source, table, key.rowid), "its state")
                _merge_state(backend, join_key("adk", *key.names), values)


@contextlib.contextmanager
def _row(job: Job, table: str, rowid: int, owner: Key) -> Iterator[None]:
    try:
        yield
    except (Conflict, InvalidInput) as error:
        job.leave_out(rowid, f"this row of {table}, for {'/'.join(map(str, owner.names))!r:.200}: {error}")


def _fingerprints(values: Mapping[str, Any]) -> dict[str, int]:
    return {key: int.from_bytes(digest([key, value])[:6]) for key, value in values.items()}


def _merge_state(backend: Backend, namespace: str, given: dict[str, Any]) -> None:
    """Take the values that the source has changed since the last import, unless the store has changed them too."""
    values = {key: decode_json(raw) for key, raw in backend.encode_values(given).items()}
    theirs, marks = _fingerprints(values), f"{namespace}/{IMPORTED}"

    def body(store: StoreTx) -> list[str]:
        ours, stored = _fingerprints(store.state(namespace)), store.state(marks).get("values", ())
        if stored is None:  # A scrub has erased them, so whatever differs may be what it masked.
            return [key for key in theirs if theirs[key] != ours.get(key)]
        imported = set(stored)
        changed = [key for key in theirs if theirs[key] not in imported and theirs[key] != ours.get(key)]
        clashes = [key for key in changed if key in ours and ours[key] not in imported]
        store.set_state(namespace, backend.encode_values({key: values[key] for key in changed if key not in clashes}))
        if imported != (now := {mark for key, mark in theirs.items() if key not in clashes}):
            store.set_state(marks, backend.encode_values({"values": sorted(now)}))
        return clashes

    if values and (clashes := backend.write(body)):
        raise Conflict(f"the store has other values for {', '.join(map(repr, clashes)):.200}, which were kept")


class _SessionImport:
    def __init__(self, job: Job, source: Source, backend: Backend, key: Key, advance: Callable[[int], object]) -> None:
        self._job, self._source, self._backend, self._key, self._advance = job, source, backend, key, advance
        self._id, row = join_key("adk", *key.names), adk_file.session(source, key.rowid)
        self._state = json_object(row.state, "its state")
        if (created_at := moment(row.create_time)) is None:
            raise InvalidInput("its create_time is not a time")
        self._created_at, self._updated_at = created_at, moment(row.update_time) or created_at
        self._events = [(rowid, str(id)) for rowid, id in adk_file.event_ids(source, key)]
        # The session's lifetime and head as this import last saw them, or None while it is absent.
        self._seen: tuple[str, int] | None = None
        self._diverged = False

    def run(self) -> None:
        batch, size = list[_New](), 0
        for rowid, id, before in self._backend.read(self._unstored):
            with _row(self._job, "events", rowid, self._key):
                if (entry := self._entry(rowid, id)).body is not None:
                    batch.append(_New(entry, before))
                    size += len(entry.raw) + ITEM_OVERHEAD
            if size > BATCH_BYTES:
                self._store(batch)
                batch, size = [], 0
        if batch or self._seen is None:
            self._store(batch)
        self._job.stored(self._id, False, 0)

    def _unstored(self, store: StoreTx) -> list[tuple[int, str, str | None]]:
        """The rowid and id of each event that the store has never held, and the stored message that follows it."""
        if (session := store.find(self._id)) is None:
            return [(rowid, id, None) for rowid, id in self._events]
        if (session.framework, session.created_at) != ("adk", self._created_at):
            raise Conflict(OTHER_SESSION)
        self._seen, found, following = (session.uuid, session.head), [], None
        for rowid, id in reversed(self._events):
            if session.has_held(message_id(id)):
                following = message_id(id)
            else:
                found.append((rowid, id, following))
        held = [message_id(id) for _, id in self._events if session.has_held(message_id(id))] if found else []
        self._diverged = len(held) != session.length or not all(map(session.message, held))
        return found[::-1]

    def _entry(self, rowid: int, id: str) -> Encoded:
        row = adk_file.event(self._source, rowid)
        self._advance(len(row.data))
        event = json_object(row.data, "its event")
        if event.get("timestamp") is None:
            event["timestamp"] = moment(row.timestamp)
        if adk_file.is_sqlalchemy(self._source):
            event |= {"id": id, "invocation_id": row.invocation_id}
        entry = encode_dated(
            event, message_id(id), moment(event["timestamp"]) or self._created_at, self._backend.policy
        )
        if entry.body is not None:
            check_event(entry.raw)
        return entry

    def _store(self, batch: list[_New]) -> None:
        if self._diverged:
            raise Conflict(DIVERGED)
        # Only an event changes a session's state. A value that the store has changed, as by a scrub, stays otherwise.
        changed = {key for new in batch for key in state_change(new.entry.body or {}) or ()}
        created = self._seen is None
        state = {key: value for key, value in self._state.items() if created or key in changed}
        values = self._backend.encode_values(state)

        def body(store: StoreTx) -> tuple[str, int]:
            found = store.find(self._id)
            if (found and (found.uuid, found.head)) != self._seen:
                raise Conflict("it was changed during the import")
            session = found or store.open(self._id, created_at=self._created_at)
            updated_at = max(self._updated_at, session.updated_at) if found else self._updated_at
            session.set_metadata(values)
            _place(session, batch)
            session.backdate(updated_at)
            return session.uuid, session.head

        self._seen = self._backend.write(body)
        self._job.stored(self._id, created, len(batch))


def _place(session: StoredSession, batch: list[_New]) -> None:
    for before, run in groupby(batch, lambda new: new.before):
        entries = [new.entry for new in run]
        with session.edit() as edit:
            if before is None or (following := session.message(before)) is None:
                edit.append(entries)
            else:
                edit.insert(following.position, entries)
