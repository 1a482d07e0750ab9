"""The session operations, awaited."""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tlstore import durable
from tlstore.aio import control
from tlstore.aio.dispatch import Dispatcher
from tlstore.aio.waiting import wait_for
from tlstore.aio.wrapper import AsyncWrapper, awaited
from tlstore.errors import InvalidInput, NotFound
from tlstore.model import copies
from tlstore.model.message import Body, Target, TokenCounter
from tlstore.model.session import Session
from tlstore.operations import Operations as _Sync
from tlstore.results import Change
from tlstore.storage.tables import sessions
from tlstore.transaction.access import run_callback
from tlstore.transcript import streams
from tlstore.transcript.feed import Feed
from tlstore.transcript.reading import try_read_messages_nowait

if TYPE_CHECKING:
    from pathlib import Path

T = TypeVar("T")
S = TypeVar("S", bound=_Sync, covariant=True)
_Durable = durable.DurableSession


class Stream:
    """`tlstore.Stream`, for `async with`. `write` is a plain call."""

    def __init__(self, sync: streams.Stream, dispatcher: Dispatcher) -> None:
        self._sync, self._dispatcher, self.write = sync, dispatcher, sync.write

    async def __aenter__(self) -> Self:
        entering = self._dispatcher.long(self._sync.__enter__)
        try:
            await asyncio.shield(entering)
        except asyncio.CancelledError as error:
            entering.add_done_callback(lambda _, error=error: self._leave(error))  # type: ignore[misc]
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        await asyncio.shield(self._leave(error))

    def _leave(self, error: BaseException | None) -> "asyncio.Future[None]":
        return self._dispatcher.long(partial(self._sync.__exit__, None, error, None))


class DurableSession(AsyncWrapper[_Durable]):
    """`tlstore.DurableSession`, awaited."""

    @property
    def id(self) -> str:
        """The host's key."""
        return self._sync.id

    @property
    def uuid(self) -> str:
        """This lifetime of that key."""
        return self._sync.uuid

    @property
    def file_path(self) -> "Path":
        """The database file."""
        return self._sync.file_path

    async def read_messages(
        self,
        limit: int | None = None,
        *,
        repair: bool = True,
        max_tokens: int | None = None,
        count_tokens: TokenCounter | None = None,
        dialect: Target | None = None,
    ) -> list[Body]:
        """The active messages as fresh dicts, as `tlstore.DurableSession.read_messages` gives them."""
        chat = self._sync

        def try_nowait() -> list[Body] | None:
            if (max_tokens, count_tokens, dialect) != (None, None, None):
                return None  # counting and converting would hold up the event loop
            bodies = try_read_messages_nowait(chat._access, chat._header, limit, repair)
            return bodies and copies.remember(chat.uuid, bodies)

        read = partial(
            chat.read_messages, limit, repair=repair, max_tokens=max_tokens, count_tokens=count_tokens, dialect=dialect
        )
        return await self._dispatcher.read_soon(try_nowait, read)

    def stream(self, turn_id: str) -> Stream:
        """An `async with` block whose `write` adds to a turn's draft without waiting for the disk."""
        return Stream(self._sync.stream(turn_id), self._dispatcher)

    attachment = awaited(_Durable.attachment, "read")
    branches = awaited(_Durable.branches, "read")
    annotate = awaited(_Durable.annotate, "encode_then_write")
    capabilities = awaited(_Durable.capabilities, "read")
    session = awaited(_Durable.session, "read")
    summary = awaited(_Durable.summary, "read")
    empty_failures = awaited(_Durable.empty_failures, "read")
    commit_turn = awaited(_Durable.commit_turn, "encode_then_write")
    finalize_turn = awaited(_Durable.finalize_turn, "encode_then_write")
    abort_turn = awaited(_Durable.abort_turn)
    get_turn = awaited(_Durable.get_turn, "read")
    committed_turn_entry_ids = awaited(_Durable.committed_turn_entry_ids, "read")
    append = awaited(_Durable.append, "encode_then_write")
    pop = awaited(_Durable.pop)
    append_draft = awaited(_Durable.append_draft)
    drafts = awaited(_Durable.drafts, "read")
    transcript = awaited(_Durable.transcript, "read")
    messages = awaited(_Durable.messages, "read")
    delete = awaited(_Durable.delete, "long")


class Operations(AsyncWrapper[S]):
    """The operations that a repository and a run share. A cancelled write lands whole or not at all."""

    def __init__(self, sync: S) -> None:
        super().__init__(sync)
        self.tasks = control.Tasks(sync.tasks)
        self.permissions = control.Permissions(sync.permissions)
        self.questions = control.Questions(sync.questions)
        self.children = control.Children(sync.children)
        self.inbox = control.Inbox(sync.inbox)
        self.queue = control.Queue(sync.queue)
        self.loops = control.Loops(sync.loops)
        self.usage = control.Usage(sync.usage)
        self.state = control.SharedState(sync.state)
        self.records = control.Records(sync.records)
        self.persistence = control.Persistence(sync.persistence)

    async def atomically(self, function: Callable[[S], T]) -> T:
        """Call a plain function with the sync interface, in a thread, inside one transaction."""

        def call() -> T:
            with self._sync.transaction():
                return run_callback(partial(function, self._sync), "the function")

        if not callable(function):
            raise InvalidInput(f"atomically takes a function of the repository, not {type(function).__name__}")
        return await self._dispatcher.write_once(call)

    async def durable(self, id: str, *, create: bool = True) -> DurableSession:
        """A handle for writing a session turn by turn. Without `create`, a missing one raises `NotFound`."""
        try:
            return DurableSession(await self._dispatcher.read(partial(self._sync.durable, id, create=False)))
        except NotFound:
            if not create:
                raise
        return DurableSession(await self._dispatcher.write(partial(self._sync.durable, id)))

    async def load_or_create(
        self,
        id: str,
        *,
        model: str | None = None,
        parent_id: str | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> Session:
        """Load a session, or atomically create it with these values."""
        call = partial(self._deferred.load_or_create, id, model=model, parent_id=parent_id, metadata=metadata)
        found: Session | Callable[[], Session] = await self._dispatcher.read(call)
        return found if isinstance(found, Session) else await self._dispatcher.write(found)

    async def fork(self, id: str, new_id: str, *, before: str | None = None) -> Session:
        """`tlstore.SessionRepository.fork`. The snapshot is read whole, so that using it never blocks the loop."""
        return await self._dispatcher.long(lambda: self._sync.fork(id, new_id, before=before).copy())

    def watch(
        self, after: int | None = None, *, id: str | None = None, timeout: float | None = None
    ) -> AsyncIterator[Change]:
        """Yield changes and deletions from any process, after a revision or from now."""
        access = self._sync._access
        if after is None:
            # Looked up here, not in the generator, so that "now" is this call.
            latest = access.database.read_unless_locked(sessions.latest_revision)
            after = access.database.last_revision if latest is None else latest
        return self._follow(Feed(access, after, id, timeout))

    async def _follow(self, feed: Feed) -> AsyncIterator[Change]:
        database, attempt = self._sync._access.database, partial(self._dispatcher.read, feed.next_page)
        while changes := await wait_for(database, feed.topic(), attempt, feed.timeout):
            for change in changes:
                yield change

    load = awaited(_Sync.load, "read")
    load_control_plane = awaited(_Sync.load_control_plane, "read")
    create = awaited(_Sync.create, "encode_then_write")
    save = awaited(_Sync.save, "encode_then_write")
    checkpoint = awaited(_Sync.checkpoint, "encode_then_write")
    finalize = awaited(_Sync.finalize, "encode_then_write")
    save_control_plane = awaited(_Sync.save_control_plane, "encode_then_write")
    update = awaited(_Sync.update, "write_once")
    rename = awaited(_Sync.rename)
    checkpoint_retrieval_window = awaited(_Sync.checkpoint_retrieval_window, "encode_then_write")
    checkpoint_prompt_rewrite = awaited(_Sync.checkpoint_prompt_rewrite, "encode_then_write")
    checkpoint_manual_archive_rejection = awaited(_Sync.checkpoint_manual_archive_rejection, "encode_then_write")
    checkpoint_manual_archive_consumption = awaited(_Sync.checkpoint_manual_archive_consumption, "encode_then_write")
    interrupt = awaited(_Sync.interrupt)
    list = awaited(_Sync.list, "read")
    count = awaited(_Sync.count, "read")
    rewind = awaited(_Sync.rewind, "long")
    branch = awaited(_Sync.branch)
    switch = awaited(_Sync.switch)
    search = awaited(_Sync.search, "long")
    delete = awaited(_Sync.delete, "long")
