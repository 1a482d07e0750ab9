"""`Backend`: an adapter's way into a store, blocking and awaited."""

import asyncio
from collections.abc import Awaitable, Callable, Generator, Iterable, Mapping
from functools import partial
from types import CoroutineType, GeneratorType
from typing import Any, TypeVar

from tlstore.adapters.interface.checks import EncodedValues, Scope, check_values
from tlstore.adapters.interface.naming import message_id
from tlstore.adapters.interface.session import StoredSession
from tlstore.adapters.interface.sharing import Store, release, resolve
from tlstore.aio.dispatch import Dispatcher, Uncancellable, dispatcher_for
from tlstore.errors import InvalidInput
from tlstore.model.limits import LARGEST_INTEGER, check_count, check_id, check_key, check_list, check_moment
from tlstore.model.message import Body, Encoded, Message, encode_message, encode_messages
from tlstore.results import Deletion
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import records, selection, sessions, state
from tlstore.transaction.session import SessionTx
from tlstore.transcript.reading import copied, try_first_read, try_read_bodies_nowait

T = TypeVar("T")


class StoreTx:
    """The store inside one transaction. Find a session in each anew, so that one deleted meanwhile is just absent."""

    __slots__ = ("_scope",)

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def find(self, id: str) -> StoredSession | None:
        header = sessions.find(self._scope.reading(), check_id(id))
        return None if header is None else StoredSession(self._scope, header)

    def open(self, id: str, *, created_at: float | None = None) -> StoredSession:
        """The session, created if it is absent."""
        columns: dict[str, Any] = {} if created_at is None else {"created_at": check_moment(created_at, "created_at")}
        scope, id = self._scope, check_id(id)
        tx, columns["framework"] = scope.writing(id), scope.framework
        return StoredSession(scope, sessions.find(tx, id) or SessionTx.create(scope.access, tx, id, **columns).header)

    def roots(self, prefix: str) -> list[StoredSession]:
        """The sessions whose ids have a prefix and that have no parent, the least recently updated first."""
        chosen = selection.Selection(prefix, parent_id=None)
        headers = selection.page(self._scope.reading(), chosen, "updated", (), LARGEST_INTEGER)
        return [StoredSession(self._scope, header) for header in reversed(headers)]

    def ids_with_records(self, space: str) -> list[str]:
        return records.session_ids(self._scope.reading(), space)

    def indexed(self, space: str, prefix: str = "", limit: int | None = None) -> list[tuple[str, int]]:
        """The id and `revision` of the session of each record with a prefix, by falling key, in a space `*.index`."""
        if not check_id(space, "space").endswith(".index"):
            raise InvalidInput(f"the space {space!r} is not indexed across sessions; end its name in '.index'")
        count = -1 if limit is None else check_count(limit, "limit")
        return records.indexed(self._scope.reading(), space, check_key(prefix), count)

    def summaries(self, ids: Iterable[str], space: str, key: str) -> list[records.Summary]:
        """A record of each of many sessions, with what a listing shows, in any order. It is much quicker than `find`.

        It leaves out a session that is absent, lacks the record, or is in the middle of a rewind, which `find` ends.
        """
        checked = [check_id(id) for id in check_list(ids, "ids")]
        return records.summaries(self._scope.reading(), checked, check_id(space, "space"), check_key(key))

    def holding(self, message_id: str) -> StoredSession | None:
        """One of this framework's sessions that has a message under an id that `encode` was given, on any line.

        A UUID of version 7 is found by an index. Any other id takes a look at each session.
        """
        ids = sessions.with_message_id(self._scope.reading(), check_id(message_id, "message id"), self._scope.framework)
        return next((session for session in map(self.find, ids) if session and session.has(message_id)), None)

    def state(self, namespace: str) -> dict[str, Any]:
        """A fresh copy of a namespace of `repo.state`."""
        return state.items(self._scope.reading(), check_id(namespace, "namespace"))

    def set_state(self, namespace: str, values: Mapping[str, bytes]) -> None:
        """Store the result of `encode_values` in a namespace of `repo.state`."""
        tx, namespace = self._scope.writing(), check_id(namespace, "namespace")
        check_values(values)
        for key, raw in values.items():
            state.put(tx, namespace, key, raw)


class Done:
    """The result of a finished call that is plain on one of a framework's stores, and awaited on another."""

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


def in_asyncio() -> bool:
    """Whether the caller is an asyncio task, as the awaited calls of `Backend` require. Under trio it is not."""
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False


class Backend:
    """A store, given as a path, a SQLite URL, a repository of either kind or a run.

    All paths to one file share one repository. With `framework`, each session that is written is marked as that
    framework's, and the repository then refuses the changes that `model/frameworks.py` does not allow.

    The awaited calls run in threads, and writes that wait together share a commit. One rule covers cancellation:
    a write that has been called lands or fails first, and only then is the cancellation raised.
    """

    def __init__(self, store: Store, *, framework: str | None = None) -> None:
        self._framework = None if framework is None else check_id(framework, "framework")
        self._sessions = resolve(store, self)  # A repository that nothing else holds stays open through this.
        self._access = self._sessions._access
        self.policy = self._access.policy

    def close(self) -> None:
        """Close a file that was given by name, unless another adapter still uses it. A repository is the caller's."""
        release(self)

    async def aclose(self) -> None:
        """`close`, once the awaited writes that have been called are done."""
        await self._dispatcher.drain()
        await asyncio.to_thread(self.close)

    @property
    def _dispatcher(self) -> Dispatcher:
        return dispatcher_for(self._access.database)

    def encode(self, body: Mapping[str, Any], id: object = None, path: str = "message") -> Encoded:
        """Check, filter and encode a message, under a framework's own id if that is a non-empty string."""
        if isinstance(id, str) and id:
            return encode_message(Message(body, id=message_id(id)), path, self.policy)
        return encode_message(body, path, self.policy)

    def encode_all(self, bodies: Iterable[object]) -> list[Encoded]:
        """`encode` for a list of messages that have no ids."""
        return encode_messages(bodies, self.policy)

    def encode_values(self, values: Mapping[str, Any]) -> dict[str, bytes]:
        """Check, filter and encode values for `set_metadata` or `set_state`."""
        if not isinstance(values, Mapping):
            raise InvalidInput(f"values must be a dict, not {type(values).__name__}")
        checked = {check_key(key): value for key, value in values.items()}
        return EncodedValues(self._access.encode_values(checked, "state"))

    def read(self, body: Callable[[StoreTx], T]) -> T:
        """Call `body` on one consistent view of the store."""
        return self._access.read(partial(self._call, body, False))

    def write(self, body: Callable[[StoreTx], T]) -> T:
        """Call `body` under the write lock. Its changes commit together, or if it raises, not at all."""
        return self._access.write(partial(self._call, body, True))

    def _call(self, body: Callable[[StoreTx], T], writes: bool, tx: Tx) -> T:
        scope = Scope(self._access, tx, writes, self._framework)
        try:
            result = body(StoreTx(scope))
        finally:
            scope.tx = None
        if isinstance(result, (CoroutineType, GeneratorType)):
            result.close()
            raise InvalidInput("a body must finish inside its transaction: it cannot be async, or give a generator")
        return result

    def bodies(self, id: str, limit: int | None = None) -> list[Body]:
        """Fresh copies of a session's last active bodies, exactly as stored; none if it is absent."""
        if (first := try_first_read(self._access, check_id(id), limit)) is not None:
            return first
        return copied(self.read(lambda store: session.bodies(limit) if (session := store.find(id)) else []))

    def delete(self, id: str, check: Callable[[StoreTx], object] | None = None) -> Deletion:
        """`SessionRepository.delete`, unless `check` raises. That is a body that reads, in the same transaction."""
        from tlstore.maintenance.delete import delete

        return delete(self._access, id, check=check and partial(self._call, check, False))

    def recall(self, key: str) -> Any:
        """What `remember` was given, unless the store's cache has dropped it. The caller checks that it is current."""
        return self._access.database.cache.get((0, "", key))

    def remember(self, key: str, value: object, size: int) -> None:
        """Keep a value of about `size` bytes in the store's cache."""
        self._access.database.cache.put((0, "", key), value, size)

    def aread(self, body: Callable[[StoreTx], T]) -> Awaitable[T]:
        return self._dispatcher.read(partial(self.read, body))

    def awrite(self, body: Callable[[StoreTx], T]) -> Uncancellable[T]:
        return self._dispatcher.write_to_end(partial(self.write, body))

    def awrite_prepared(self, prepare: Callable[[], Callable[[StoreTx], T]]) -> Uncancellable[T]:
        """`awrite` the body that `prepare` returns. That runs off the event loop and before the lock is taken."""
        return Uncancellable(self._dispatcher.encode_then_write(lambda: partial(self.write, prepare())))

    def abodies(self, id: str, limit: int | None = None) -> Awaitable[list[Body]]:
        at_once = partial(try_read_bodies_nowait, self._access, check_id(id), limit)
        return self._dispatcher.read_soon(at_once, partial(self.bodies, id, limit))

    def run_reads(self, call: Callable[[], T], quick: Callable[[StoreTx], T | None] | None = None) -> Awaitable[T]:
        """Await a blocking function that only reads.

        `quick` is a short body that is tried first on the event loop, if the store is free. Unless it returns None,
        that is the result, and no thread is needed.
        """
        if quick is None:
            return self._dispatcher.read(call)
        return self._dispatcher.read_soon(
            partial(self._access.try_read_nowait, partial(self._call, quick, False)), call
        )

    def run_writes(self, call: Callable[[], T]) -> Uncancellable[T]:
        """Await a blocking function that deletes, or makes transactions of its own."""
        return Uncancellable(self._dispatcher.long(call))
