"""`TLStoreConversationStore`."""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from anyio.to_thread import run_sync
from pydantic_ai.conversation_store import (
    ConversationConflict,
    ConversationDetails,
    ConversationEntry,
    ConversationRecord,
    ConversationStore,
)

from tlstore.adapters.interface import Backend, Store, StoredSession, StoreTx, in_asyncio, join_key, one_store
from tlstore.adapters.pydantic_ai import entries, histories, records
from tlstore.errors import Unsupported

T = TypeVar("T")

_FRAMEWORK = "pydantic-ai"
# The session whose record this task read last. The base class goes on to ask for a history by its head alone, and
# forks have the same entry ids, so this says whose copy is meant.
_last_read: ContextVar[str | None] = ContextVar("tlstore_conversation", default=None)


class TLStoreConversationStore(ConversationStore):
    """Stands in for `SqliteConversationStore`. A conversation is the store's session `pydantic-ai/<id>`.

    A save stores its entries and its record together, and settles before a cancellation is raised. A delete removes
    every entry that no other conversation has. It raises Pydantic AI's own errors where that has them, and otherwise
    `tlstore.Error`.
    """

    def __init__(
        self,
        store: Store | None = None,
        *,
        database: Store | None = None,
        connection: Any = None,
        media_store: object = "auto",
        media_threshold_bytes: int = 64 << 10,
    ) -> None:
        """`database` is `store`, except that a missing folder is created, as the harness does.

        A connection or a media store raises `Unsupported`. Media stays in its message, so `media_threshold_bytes`
        changes nothing.
        """
        if media_store not in ("auto", None):
            raise Unsupported("tlstore keeps media in its messages, and deletes it with them; leave out media_store")
        given = one_store(store=store, database=database, connection=connection)
        if isinstance(database, str | PathLike) and "://" not in str(database):
            Path(database).expanduser().parent.mkdir(parents=True, exist_ok=True)
        self._backend = Backend(given, framework=_FRAMEWORK)

    def close(self) -> None:
        """Close a file that was given by name, unless another adapter still uses it."""
        self._backend.close()

    async def read_record(self, conversation_id: str) -> ConversationRecord | None:
        """The record, or None."""
        _last_read.set(id := _session_id(conversation_id))
        body = partial(records.read_cached, self._backend, id)
        return await self._reading(partial(self._backend.read, body), partial(body, only_if_quick=True))

    async def read_records(self, *, scope: str | None = None, limit: int | None = None) -> Sequence[ConversationRecord]:
        """The records, or those of a scope, newest `updated_at` first."""
        body = partial(records.newest, self._backend, scope=scope, limit=limit)
        return await self._reading(partial(self._backend.read, body))

    async def read_history(self, head_id: str | None, *, limit: int | None = None) -> list[ConversationEntry]:
        """The entries up to one, or the last `limit` of them. Raises `KeyError` if no conversation has it."""
        if head_id is None or (limit is not None and limit <= 0):
            return []
        arguments = self._backend, head_id, limit, _last_read.get()
        return await self._reading(partial(histories.read, *arguments), partial(histories.from_cache, *arguments))

    async def read_entry(self, entry_id: str) -> ConversationEntry:
        """Raises `KeyError` if no conversation has the entry."""
        return (await TLStoreConversationStore.read_history(self, entry_id, limit=1))[0]

    async def write_record(
        self,
        record: ConversationRecord,
        *,
        new_entries: Sequence[ConversationEntry] = (),
        expected_revision: str | None,
    ) -> None:
        """Store a record with its new entries, or raise `ConversationConflict` and store nothing."""
        backend, name, head_id = self._backend, record.conversation_id, record.head_id
        id, likely, tips = _session_id(name), _last_read.get(), list(record.branches)
        runs, prepared = entries.encode(backend, new_entries), records.prepare(backend, record)
        title = record.title
        if expected_revision is None:
            metadata = records.encode_metadata(backend, records.as_json({"metadata": record.metadata})["metadata"])

        def body(store: StoreTx) -> histories.History | None:
            old = _expected(store.find(id), name, expected_revision)
            session = store.open(id)
            history = histories.continued(backend, session, runs, head_id)

            def move_to(entry_id: str | None) -> None:
                if not entries.move_to(backend, store, session, entry_id, likely):
                    raise ConversationConflict(name)

            for run in runs:
                if history is None:
                    move_to(run.parent_id)
                session.append(run.encoded)
            known = set(old["branches"] if old else ())
            missing = [tip for tip in tips if tip not in known and not session.has(tip)]
            for tip in missing:
                if not session.has(tip):  # An earlier tip may have brought it.
                    move_to(tip)
            if history is None or missing:
                move_to(head_id)
            records.write(session, prepared, old)
            if old is None:
                if title is not None:
                    session.rename(title, generated=False)
                session.set_metadata(metadata)
            return history and history._replace(stamp=session.stamp, head=session.head)

        if (history := await self._writing(body)) is not None:
            histories.remember(backend, id, history)

    async def write_details(
        self,
        conversation_id: str,
        details: ConversationDetails,
        *,
        expected_revision: str,
        expected: ConversationDetails | None = None,
    ) -> ConversationRecord:
        """Set the session's title, or replace its metadata. Raises `ConversationConflict`."""
        id, given, wanted = _session_id(conversation_id), records.as_json(details), records.as_json(expected or {})
        metadata = records.encode_metadata(self._backend, given.get("metadata"))

        def body(store: StoreTx) -> ConversationRecord:
            before = records.read(session := store.find(id))
            if session is None or before is None or before.revision != expected_revision:
                raise ConversationConflict(conversation_id)
            if any(getattr(before, key) != value for key, value in wanted.items()):
                raise ConversationConflict(conversation_id)
            if "title" in given:
                session.rename(given["title"], generated=False)
            if "metadata" in given:
                records.replace_metadata(session, metadata)
            return records.read(session) or before

        return await self._writing(body)

    async def delete_record(self, conversation_id: str, *, expected_revision: str) -> None:
        """Delete the session, as `SessionRepository.delete` does. Raises `ConversationConflict`."""
        id = _session_id(conversation_id)

        def check(store: StoreTx) -> None:
            if _expected(store.find(id), conversation_id, expected_revision) is None:
                raise ConversationConflict(conversation_id)

        def call() -> None:
            self._backend.delete(id, check)
            histories.remember(self._backend, id, None)

        await (self._backend.run_writes(call) if in_asyncio() else run_sync(call))

    def _reading(self, call: Callable[[], T], quick: Callable[[StoreTx], T | None] | None = None) -> Awaitable[T]:
        return self._backend.run_reads(call, quick) if in_asyncio() else run_sync(call)

    def _writing(self, body: Callable[[StoreTx], T]) -> Awaitable[T]:
        return self._backend.awrite(body) if in_asyncio() else run_sync(self._backend.write, body)


def _session_id(conversation_id: str) -> str:
    return join_key(_FRAMEWORK, conversation_id)


def _expected(session: StoredSession | None, conversation_id: str, revision: str | None) -> records.Document | None:
    """The record, if there is one. Raises `ConversationConflict` unless it has this revision."""
    stored = records.stored(session)
    document = None if session is None or stored is None else records.current(session, stored)
    if (document and document["revision"]) != revision:
        raise ConversationConflict(conversation_id)
    return document
