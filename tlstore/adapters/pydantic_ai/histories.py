"""Reading a history. A session's transcript is cached as decoded entries, because copying is far quicker than decoding.

A cached entry never reaches a caller, and a cached list never changes.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from pydantic_ai.conversation_store import ConversationEntry

from tlstore.adapters.interface import Backend, Message, StoredSession, StoreTx, footprint, shared_body
from tlstore.adapters.pydantic_ai import entries, records
from tlstore.adapters.pydantic_ai._copy import copy_objects
from tlstore.errors import StorageError

# What an entry takes beyond its message's JSON values.
_ENTRY_BYTES = 600


class History(NamedTuple):
    """A session's whole transcript, when it had a `stamp` and a `head`."""

    stamp: object
    head: int
    entries: list[ConversationEntry]
    size: int

    @property
    def last_id(self) -> str | None:
        return self.entries[-1].id if self.entries else None

    def grown(self, head: int, added: list[ConversationEntry], bodies: list[object]) -> "History":
        size = self.size + footprint(bodies) + _ENTRY_BYTES * len(added)
        return History(self.stamp, head, self.entries + added, size)


def remember(backend: Backend, id: str, history: History | None) -> None:
    """Only for what has been committed."""
    backend.remember(f"pai.history {id}", history, history.size if history else 0)


def _recall(backend: Backend, session: StoredSession) -> History | None:
    known: History | None = backend.recall(f"pai.history {session.id}")
    return known if known is not None and known.stamp == session.stamp else None


def _current(backend: Backend, session: StoredSession) -> History | None:
    """The transcript, if it can be had without reading any message."""
    if not session.length:
        return History(session.stamp, session.head, [], 0)
    known = _recall(backend, session)
    return known if known is not None and known.head == session.head else None


def continued(backend: Backend, session: StoredSession, runs: list[entries.Run], head_id: str | None) -> History | None:
    """The transcript with a write's new entries, if it is cached and they lead from its end to `head_id`."""
    if len(runs) != 1 or (known := _current(backend, session)) is None:
        return None
    (run,) = runs
    if run.parent_id != known.last_id or run.decoded[-1].id != head_id:
        return None
    return known.grown(known.head, run.decoded, [each.body for each in run.encoded])


def from_cache(
    backend: Backend, head_id: str, limit: int | None, likely: str | None, store: StoreTx
) -> list[ConversationEntry] | None:
    """The history, if it is the cached transcript of the session `likely`."""
    known = _current(backend, session) if likely is not None and (session := store.find(likely)) else None
    if known is None or known.last_id != head_id:
        return None
    return copy_objects(known.entries if limit is None else known.entries[-limit:])


def _missing(store: StoreTx, entry_id: str, likely: str | None) -> Exception:
    record = None if likely is None else records.read(store.find(likely))
    if record is not None and entry_id in (record.head_id, *record.branches):
        return StorageError(f"entry {entry_id!r} of session {likely!r} is damaged; run `tlstore check`")
    return KeyError(entry_id)


def read(backend: Backend, head_id: str, limit: int | None, likely: str | None) -> list[ConversationEntry]:
    """Raises `KeyError` if no session has the entry. Messages are decoded once the transaction has ended."""

    def body(store: StoreTx) -> Callable[[], list[ConversationEntry]]:
        if (session := entries.holder(store, head_id, likely)) is None:
            raise _missing(store, head_id, likely)
        if limit is not None:
            line = session.line(head_id, limit + 1)
            return partial(entries.decode, line[-limit:], line[0].id if len(line) > limit else None)
        if entries.last_id(session) != head_id:
            return partial(entries.decode, session.line(head_id), None)
        known = _recall(backend, session)
        if known is not None and session.only_appended(known.head):
            return partial(grow, session.id, session.head, known, session.tail(session.length - len(known.entries)))
        return partial(grow, session.id, session.head, History(session.stamp, 0, [], 0), session.line(head_id))

    def grow(id: str, head: int, known: History, added: list[Message]) -> list[ConversationEntry]:
        history = known.grown(head, entries.decode(added, known.last_id), list(map(shared_body, added)))
        remember(backend, id, history)
        return copy_objects(history.entries)

    return backend.read(body)()
