"""A session for the OpenAI Agents SDK."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar, cast

from tlstore.adapters.interface import (
    MEMORY,
    Backend,
    Done,
    Message,
    Store,
    StoredSession,
    StoreTx,
    Uncancellable,
    check_id,
    missing_extra,
    one_store,
)
from tlstore.errors import InvalidInput, Unsupported

try:
    from agents.items import TResponseInputItem
    from agents.memory.session import SessionABC, _CompactionSnapshot
    from agents.memory.session_settings import SessionSettings, coerce_session_settings, resolve_session_limit
except ImportError as error:
    raise missing_extra("openai-agents", error, "agents") from error

T = TypeVar("T")
Items = list[TResponseInputItem]

_TABLES = "agent_sessions", "agent_messages"


class SessionClosed(InvalidInput, RuntimeError):
    """The session was used after `close`, for which `SQLiteSession` raises `RuntimeError`."""


class InvalidItem(InvalidInput, TypeError):
    """An item cannot be stored. For one that is not JSON, `SQLiteSession` raises `TypeError`."""


class TLStoreSession(SessionABC):
    """Stands in for `SQLiteSession`. The conversation is the store's session `session_id`, made on the first write.

    Items come back exactly as stored. A write that has been called settles before a cancellation is raised.
    Compaction is atomic, and archives the items that it replaces. Failures are `tlstore.Error`.
    """

    _preserves_history_on_append = True

    def __init__(
        self,
        session_id: str | int,
        db_path: Store | None = None,
        sessions_table: str | SessionSettings | dict[str, Any] | None = _TABLES[0],
        messages_table: str = _TABLES[1],
        session_settings: SessionSettings | dict[str, Any] | None = None,
        *,
        store: Store | None = None,
    ) -> None:
        """`store` is another name for `db_path`, which defaults to memory. The settings may also come third."""
        if not isinstance(sessions_table, str):
            session_settings = session_settings or sessions_table
            sessions_table = _TABLES[0]
        if (sessions_table, messages_table) != _TABLES:
            raise Unsupported(
                "tlstore has its own tables; to keep sets of sessions apart, give each a file or a prefix for its ids"
            )
        self.sessions_table, self.messages_table = _TABLES
        self.db_path = one_store(MEMORY, db_path=db_path, store=store)
        # `SQLiteSession` stores a number, such as a chat's or a user's, as its digits.
        self.session_id = check_id(str(session_id) if type(session_id) is int else session_id)
        self.session_settings = (
            SessionSettings() if session_settings is None else coerce_session_settings(session_settings)
        )
        self._backend = Backend(self.db_path)

    @cached_property
    def _backend(self) -> Backend:
        """This is reached only once `close` has removed the attribute."""
        raise SessionClosed(f"session {self.session_id!r} is closed; make a new TLStoreSession")

    async def get_items(self, limit: int | None = None) -> Items:
        """The last `limit` items, oldest first. None means the settings' limit, and a negative one means all."""
        window = self._take_history_window()
        limit = resolve_session_limit(limit, self.session_settings)
        if window is not None:
            window.limit = limit
        count = None if limit is None or limit < 0 else limit
        return cast(Items, await self._backend.abodies(self.session_id, count))

    _windowed_get_items = get_items

    async def add_items(self, items: Items) -> None:
        """Append all of the items or none. Equal items and batches are all kept."""
        id, backend = self.session_id, self._backend
        try:
            entries = backend.encode_all(items)
        except InvalidInput as error:
            raise InvalidItem(*error.args) from None
        if entries:
            await backend.awrite(lambda store: store.open(id).append(entries))

    async def pop_item(self) -> TResponseInputItem | None:
        """Remove and return the last item, or None if there is none."""
        return await self._pop_item_with_validation()

    _validatable_pop = pop_item

    async def _pop_item_with_validation(
        self, validate: Callable[[TResponseInputItem], None] | None = None
    ) -> TResponseInputItem | None:
        """`EncryptedSession` pops through this, so that a wrong key destroys nothing."""

        def pop(stored: StoredSession) -> TResponseInputItem | None:
            if (last := stored.pop()) is None:
                return None
            item = _item(last)
            if validate is not None:
                validate(item)  # Raising rolls the removal back.
            return item

        return await self._change(pop, None)

    async def clear_session(self) -> None:
        """Remove every item, archived ones too. The session keeps its title and metadata."""
        await self._change(StoredSession.clear, None)

    def close(self) -> Done:
        """Refuse later calls, and close a file that was given by name, unless another adapter still uses it.

        This may be awaited, as on `AsyncSQLiteSession`, or not.
        """
        if (backend := vars(self).pop("_backend", None)) is not None:
            backend.close()
        return Done()

    async def _get_compaction_snapshot(
        self, limit: int, *, prune_prefix: Callable[[TResponseInputItem], bool] | None = None
    ) -> _CompactionSnapshot | None:
        """The last items, and a way to replace some of them that refuses if they have changed since."""
        if self._transforms_items():
            return None
        seen, length = await self._backend.aread(
            self._if_present(lambda stored: (stored.tail(limit), stored.length), (list[Message](), 0))
        )

        async def replace_suffix(start: int, output: Items) -> bool:
            suffix, entries = seen[start:], self._backend.encode_all(output)

            def replace(stored: StoredSession) -> bool:
                if stored.tail(len(suffix)) != suffix:
                    return False
                if prune_prefix is not None:
                    stored.remove_leading(cast(Callable[[Any], bool], prune_prefix), suffix[0])
                stored.supersede(suffix, entries)
                return True

            return bool(suffix) and await self._change(replace, False)

        return _CompactionSnapshot([_item(message) for message in seen], len(seen) == length, replace_suffix)

    async def _atomic_replace_items(self, items: Items) -> bool:
        """Replace the whole history in one transaction, where the SDK would clear and then add."""
        if self._transforms_items():
            return False
        entries = self._backend.encode_all(items)

        def replace(store: StoreTx) -> None:
            stored = store.open(self.session_id)
            stored.supersede(stored.tail(stored.length), entries)

        await self._backend.awrite(replace)
        return True

    def _transforms_items(self) -> bool:
        """Whether a subclass stands between items and the store, which the compaction hooks must not bypass."""
        kind = type(self)
        names = "get_items", "add_items", "pop_item", "clear_session"
        return any(getattr(kind, name) is not getattr(TLStoreSession, name) for name in names)

    def _if_present(self, body: Callable[[StoredSession], T], absent: T) -> Callable[[StoreTx], T]:
        id = self.session_id
        return lambda store: absent if (stored := store.find(id)) is None else body(stored)

    def _change(self, body: Callable[[StoredSession], T], absent: T) -> Uncancellable[T]:
        return self._backend.awrite(self._if_present(body, absent))


def _item(message: Message) -> TResponseInputItem:
    return cast(TResponseInputItem, message.to_dict())
