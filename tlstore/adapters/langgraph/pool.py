"""A thread's messages and large values, each stored once under a number that is never used again.

A message of the current conversation is a row of the session's transcript. Anything else is a record. A long list of
numbers is folded into groups, which are numbered too, so that lists with a common stretch share it.
"""

import os
from collections.abc import Iterable
from typing import Any

from tlstore.adapters.interface import Backend, Body, shared_body
from tlstore.adapters.langgraph import bodies
from tlstore.adapters.langgraph.encoding import MISSING, STOCK, Encoder, Entry, EntryCache, Matched, Serialized, hint_of
from tlstore.adapters.langgraph.frames import POOL, THREAD, Frame, Frames

_GROUP = 16


def _cache_key(encoder: Encoder, thread_id: str) -> str:
    return f"langgraph {id(encoder.serde)} {thread_id}"


def cache_of(backend: Backend, encoder: Encoder, thread_id: str) -> EntryCache:
    """A thread's cached entries, for encoding before the lock. The pool checks them again inside the transaction."""
    return backend.recall(_cache_key(encoder, thread_id)) or EntryCache(encoder.serde)


class InternPool:
    """The pool inside one transaction. A writer ends with `flush`, and a reader with `remember`."""

    def __init__(self, backend: Backend, frames: Frames, encoder: Encoder) -> None:
        self.frames, self.encoder, self._session = frames, encoder, frames.session
        stored = frames.get(THREAD, "")
        self.state: dict[str, Any] = (
            {"nonce": os.urandom(4).hex(), "generation": 0, "next": 1, "latest": "", "shown": []}
            if stored is None
            else stored.outline
        )
        self._stored_state = stored and dict(self.state)
        self.unwritten: dict[int, Frame] = {}
        self.now: float | None = None  # the time of new rows, if that is not the present
        self._backend, self._key = backend, _cache_key(encoder, frames.session.id)
        self._cache = self._recall()

    def _recall(self) -> EntryCache:
        session = self._session
        version = session.stamp, self.state["nonce"], self.state["generation"]
        cache: EntryCache | None = self._backend.recall(self._key)
        if cache is None or cache.rolled_back or cache.version != version or not session.only_appended(cache.head):
            cache = EntryCache(self.encoder.serde, version)
        cache.head = session.head
        session.on_rollback(lambda: setattr(cache, "rolled_back", True))
        return cache

    @property
    def is_behind(self) -> bool:
        """Whether the thread may have entries in use that this process has not seen."""
        return self._cache.revision != self._session.revision

    def remember(self) -> None:
        self._backend.remember(self._key, self._cache, self._cache.size)

    def flush(self) -> None:
        """Write what is new. The session's header must have had its last change."""
        for number, frame in self.unwritten.items():
            self.frames.put(POOL, str(number), frame)
        if self.state != self._stored_state:
            self.frames.put(THREAD, "", Frame(self.state, []))
        self._cache.head, self._cache.revision = self._session.head, self._session.revision
        self.remember()

    def row_id(self, number: int, view: bool = False) -> str:
        """The id of an entry's row. A view is a row for people to read, beside the entry's record."""
        return f"{self.state['nonce']}.{number}{'v' if view else ''}"

    def _allocate(self) -> int:
        number: int = self.state["next"]
        self.state["next"] = number + 1
        return number

    def entries(self, numbers: list[int]) -> list[Entry]:
        """The entries with these numbers. One whose row was removed has neither body nor blob."""
        known = self._cache.entries
        if missing := [number for number in numbers if number not in known]:
            self._load(missing)
        return [known.get(number, MISSING) for number in numbers]

    def values(self, numbers: list[int]) -> list[Any]:
        """Private copies of those entries that exist."""
        revive, loads = bodies.revive, self.encoder.serde.loads_typed
        return [
            revive(cls, body) if body is not None else loads(blob)  # type: ignore[arg-type]
            for cls, body, blob in self.entries(numbers)
            if body is not None or blob is not None
        ]

    def _load(self, numbers: list[int]) -> None:
        in_bulk = len(numbers) * 4 > self._session.length
        rows = {row.id: row for row in self._session.messages()} if in_bulk else {}
        for number in numbers:
            row = rows.get(self.row_id(number))
            if row is None and (frame := self.frames.get(POOL, str(number))) is not None:
                (blob,) = frame.blobs
                if frame.outline == "body":
                    self._add_body(number, STOCK.loads_typed(blob))
                else:
                    entry, hint = self.encoder.entry_of(blob)
                    self._cache.add(number, entry, hint)
            elif (row := row or self._session.message(self.row_id(number))) is not None:
                self._add_body(number, shared_body(row))

    def _add_body(self, number: int, body: Body) -> None:
        self._cache.add(number, Entry(bodies.class_of(body), body, None), hint_of(body))

    def keep_as_record(self, number: int, body: Body) -> None:
        self.unwritten[number] = Frame("body", [STOCK.dumps_typed(body)])

    def number_all(self, matched: Matched, taken: Iterable[int] = ()) -> list[int]:
        """A distinct number for each value, storing those that are new. A new one gets none that is `taken`."""
        cache, numbers = self._cache, matched.numbers
        if matched.cache is not cache and any(numbers):  # The thread was edited after they were matched.
            return self.number_all(self.encoder.match(cache, matched.values), taken)
        used = {*numbers, *taken} if matched.new else set()
        for index, new in matched.new.items():
            numbers[index] = cache.find(new.value, used) or self.number(new, used)
            used.add(numbers[index])
        return numbers

    def number(self, new: Serialized, used: set[int]) -> int:
        """Store a value, unless an entry that is not `used` has the same bytes from the serializer."""
        cache, encoder = self._cache, self.encoder
        for number in cache.by_hint.get(new.fingerprint, ()):
            if number not in used:
                return number
        number, (entry, hint) = (
            self._allocate(),
            new.entry or encoder.entry_of(encoder.stored_blob(new.value, new.compared)),
        )
        cache.add(number, entry, hint)
        if new.fingerprint not in (None, hint):
            cache.by_hint.setdefault(new.fingerprint, []).append(number)
        self.unwritten[number] = Frame("body", [new.compared]) if entry.blob is None else Frame("blob", [entry.blob])
        return number

    def fold(self, numbers: list[int]) -> list[int]:
        """A short list that `unfold` turns back into the numbers. Groups are negative."""
        tail: list[int] = []
        while len(numbers) > _GROUP:
            # A group ends at a number that hashes to zero, so a change elsewhere in the list does not move it.
            groups, start = [], 0
            for end in [i for i, n in enumerate(numbers, 1) if not (n * n * 2654435761 >> 24) % _GROUP]:
                if end - start > 1:
                    groups.append(self._group(tuple(numbers[start:end])))
                    start = end
            numbers, tail = groups, numbers[start:] + tail
        return numbers + tail

    def _group(self, members: tuple[int, ...]) -> int:
        number = self._cache.group_numbers.get(members)
        if number is None:
            number = -self._allocate()
            self._cache.add_group(number, members)
            self.unwritten[number] = Frame(members, [])
        return number

    def members(self, group: int) -> tuple[int, ...]:
        if group not in self._cache.groups:
            frame = self.frames.get(POOL, str(group))
            if frame is None:
                raise self.frames.damaged("part of a message list is missing")
            self._cache.add_group(group, tuple(frame.outline))
        return self._cache.groups[group]

    def unfold(self, folded: Iterable[int]) -> list[int]:
        numbers: list[int] = []
        for number in folded:
            if number > 0:
                numbers.append(number)
            elif min(members := self.members(number)) > 0:
                numbers += members
            else:
                numbers += self.unfold(members)
        return numbers
