"""A session store for the Claude Agent SDK."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar, cast

from tlstore.adapters.interface import (
    MEMORY,
    TITLE_CHARACTERS,
    Backend,
    Body,
    Store,
    StoredSession,
    StoreTx,
    in_asyncio,
    join_key,
    missing_extra,
    split_key,
)

try:
    import anyio
    import anyio.to_thread
    from claude_agent_sdk import (
        SessionKey,
        SessionListSubkeysKey,
        SessionStore,
        SessionStoreEntry,
        SessionStoreListEntry,
        SessionSummaryEntry,
        fold_session_summary,
    )
except ImportError as error:
    raise missing_extra("claude-agent", error, "claude_agent_sdk") from error

T = TypeVar("T")

_ROOT = "claude"
_SUMMARY = "claude_summary"
# The summary's fields that can name a session, best first.
_TITLES = ("custom_title", "ai_title", "summary_hint", "first_prompt")


class TLStoreSessionStore(SessionStore):
    """A `SessionStore` with every optional method, for asyncio and trio.

    A transcript is the store's session `claude/<project_key>/<session_id>`, and each subpath is a child of it.
    Failures are `tlstore.Error`.
    """

    def __init__(self, store: Store = MEMORY) -> None:
        self._backend = Backend(store, framework=_ROOT)
        self._ordered = _OrderedCalls()

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        """Store a batch and its effect on the summary together, in call order, even if the caller is cancelled.

        An entry whose `uuid` the transcript has already had is skipped. One without a `uuid` is always added.
        """
        id, main_id = _id(key), _main_id(key)
        encoded = [
            self._backend.encode(entry, entry.get("uuid") if isinstance(entry, dict) else None, f"entries[{index}]")
            for index, entry in enumerate(entries)
        ]

        def body(store: StoreTx) -> None:
            main = store.open(main_id)
            log = main if id == main_id else main.child(id)
            if fresh := log.unseen(encoded):
                if log is main:
                    self._summarize(log, [entry for _, entry, _ in fresh if entry is not None])
                log.append(fresh)

        if encoded:
            await (
                self._backend.awrite(body) if in_asyncio() else self._ordered.run(partial(self._backend.write, body))
            )

    def _summarize(self, log: StoredSession, added: list[Body]) -> None:
        stored = log.metadata().get(_SUMMARY)
        before = _summary(log, stored)
        after = _fold(before, added)
        if (value := {"epoch": log.context_epoch, "data": after}) != stored:
            log.set_metadata(self._backend.encode_values({_SUMMARY: value}))
        source = next((name for name in _TITLES if after.get(name)), None)
        if source is not None and after[source] != before.get(source):
            log.rename(after[source][:TITLE_CHARACTERS], generated=source != "custom_title")

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        """Fresh copies of the entries, or None if there are none."""
        id, backend = _id(key), self._backend
        entries = await (backend.abodies(id) if in_asyncio() else anyio.to_thread.run_sync(backend.bodies, id))
        return cast(list[SessionStoreEntry], entries) or None

    async def list_sessions(self, project_key: str) -> list[SessionStoreListEntry]:
        """The project's main transcripts. It reads no entries."""
        return await self._read(
            lambda store: [{"session_id": id, "mtime": _mtime(log)} for id, log in self._project(store, project_key)]
        )

    async def list_session_summaries(self, project_key: str) -> list[SessionSummaryEntry]:
        """The summary of each main transcript, as kept up by `append`."""
        return await self._read(
            lambda store: [
                {"session_id": id, "mtime": _mtime(log), "data": _summary(log, log.metadata().get(_SUMMARY))}
                for id, log in self._project(store, project_key)
            ]
        )

    async def list_subkeys(self, key: SessionListSubkeysKey) -> list[str]:
        """The subpaths that have entries, oldest first."""
        id = _main_id(key)

        def body(store: StoreTx) -> list[str]:
            main = store.find(id)
            children = [child.id for child in main.children() if child.length] if main else []
            return [split_key(child)[3] for child in children if child.startswith(f"{id}/")]

        return await self._read(body)

    async def delete(self, key: SessionKey) -> None:
        """Delete one subpath, or a main transcript with all of its subpaths, as `SessionRepository.delete` does."""
        call = partial(self._backend.delete, _id(key))
        await (self._backend.run_writes(call) if in_asyncio() else self._ordered.run(call))

    def get_entries(self, key: SessionKey) -> list[SessionStoreEntry]:
        """`load` without an event loop, and `[]` for None."""
        return cast(list[SessionStoreEntry], self._backend.bodies(_id(key)))

    @property
    def size(self) -> int:
        """How many main transcripts there are, in all projects."""
        return len(self._main_ids())

    def clear(self) -> None:
        """Delete every transcript of the SDK's. The store's other sessions stay."""
        for id in self._main_ids():
            self._backend.delete(id)

    def close(self) -> None:
        """Close a file that was given by name, unless another adapter still uses it."""
        self._backend.close()

    def _main_ids(self) -> list[str]:
        return self._backend.read(lambda store: [log.id for log in store.roots(f"{_ROOT}/") if log.framework == _ROOT])

    def _project(self, store: StoreTx, project_key: str) -> list[tuple[str, StoredSession]]:
        logs = store.roots(join_key(_ROOT, project_key, ""))
        return [(key[2], log) for log in logs if log.length and len(key := split_key(log.id)) == 3]

    async def _read(self, body: Callable[[StoreTx], T]) -> T:
        call: Callable[[], T] = partial(self._backend.read, body)
        return await (self._backend.run_reads(call) if in_asyncio() else anyio.to_thread.run_sync(call))


class _OrderedCalls:
    """Runs calls on trio's threads, which may start in any order, in the order in which they were made."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._waiting: deque[tuple[Callable[[], Any], Future[Any]]] = deque()

    async def run(self, call: Callable[[], T]) -> T:
        if self._pid != os.getpid():
            # The calls that a forked child inherits are its parent's to make.
            self._pid, self._lock, self._waiting = os.getpid(), threading.Lock(), deque()
        outcome = Future[T]()
        self._waiting.append((call, outcome))
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self._run_until, outcome)
        return outcome.result()

    def _run_until(self, wanted: Future[Any]) -> None:
        with self._lock:
            while not wanted.done():
                call, outcome = self._waiting.popleft()
                try:
                    outcome.set_result(call())
                except Exception as error:
                    outcome.set_exception(error)


def _main_id(key: SessionKey | SessionListSubkeysKey) -> str:
    return join_key(_ROOT, key["project_key"], key["session_id"])


def _id(key: SessionKey) -> str:
    subpath = key.get("subpath")
    return join_key(_ROOT, key["project_key"], key["session_id"], subpath) if subpath else _main_id(key)


def _mtime(log: StoredSession) -> int:
    return int(log.updated_at * 1000)


def _fold(data: dict[str, Any], entries: list[Body]) -> dict[str, Any]:
    # The fold only copies the key and the time into its result, and neither is stored.
    previous: SessionSummaryEntry = {"session_id": "", "mtime": 0, "data": data}
    key: SessionKey = {"project_key": "", "session_id": ""}
    return fold_session_summary(previous, key, cast(list[SessionStoreEntry], entries))["data"]


def _summary(log: StoredSession, stored: object) -> dict[str, Any]:
    """The stored summary, or one folded anew if a rewind, an archive or a scrub has outdated it."""
    if isinstance(stored, dict) and stored.get("epoch") == log.context_epoch and log.length:
        return dict(stored["data"])
    return _fold({}, log.bodies() if log.length else [])
