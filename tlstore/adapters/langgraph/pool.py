"""A thread's messages and large values, each stored once under a number that is never used again.

A message of the current conversation is a row of the session's transcript. Anything else is a record. A long list of
numbers is folded into groups, which are numbered too, so that lists with a common stretch share it.
"""

import os
from collections.abc import Hashable, Iterable
from hashlib import sha256
from typing import Any, NamedTuple

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from tlstore._fastmerge import footprint, same
from tlstore.adapters.langgraph import bodies
from tlstore.adapters.langgraph.filtering import filtered
from tlstore.adapters.langgraph.frames import POOL, THREAD, Blob, Frame, Frames
from tlstore.model.header import Header
from tlstore.model.message import Body
from tlstore.storage.tables import messages
from tlstore.transaction.access import Access

_STOCK = JsonPlusSerializer()
_GROUP = 16
_ENTRY_BYTES = 400


class Entry(NamedTuple):
    """A value as stored. With a `body` it can be compared and copied; with a `blob` it came from the serializer."""

    cls: type | None
    body: Body | None
    blob: Blob | None


_MISSING = Entry(None, None, None)


def _hint(body: Body) -> Hashable:
    """Something that equal bodies share and few others do."""
    id, content = body.get("id"), body.get("content")
    if type(id) is str:
        return id
    return content if type(content) is str and content and "tool_call_id" not in body else hash(repr(body))


def _fingerprint(blob: Blob) -> Hashable:
    return blob[0], sha256(blob[1]).digest()


class _Memory:
    """The entries of one thread that this process has seen. They hold until something edits or prunes the thread."""

    def __init__(self, serde: SerializerProtocol, header: Header, era: tuple[Any, ...]) -> None:
        self.serde = serde  # Its id is in the cache key, so it must stay alive.
        self.era, self.head = era, header.head
        self.revision = self.size = 0
        self.void = False
        self.entries: dict[int, Entry] = {}
        self.alike: dict[Hashable, list[int]] = {}
        self.groups: dict[int, tuple[int, ...]] = {}
        self.group_numbers: dict[tuple[int, ...], int] = {}

    def add(self, number: int, entry: Entry, hint: Hashable) -> None:
        self.entries[number] = entry
        self.alike.setdefault(hint, []).append(number)
        self.size += _ENTRY_BYTES + footprint(entry.body) + (len(entry.blob[1]) if entry.blob else 0)

    def add_group(self, number: int, members: tuple[int, ...]) -> None:
        self.groups[number], self.group_numbers[members] = members, number
        self.size += _ENTRY_BYTES + 40 * len(members)


class Pool:
    """The pool inside one transaction. A writer ends with `flush`, and a reader with `remember`."""

    def __init__(self, access: Access, frames: Frames, serde: SerializerProtocol) -> None:
        self.frames, self.serde, self.policy = frames, serde, access.policy
        # Only LangGraph's own serializer is known to hide nothing, so only then are messages stored readably.
        self.readable = type(serde) is JsonPlusSerializer and not serde._custom_unpack_ext_hook
        # Ciphertext differs every time, so values are compared before encryption.
        self.comparer = serde.serde if type(serde) is EncryptedSerializer else serde
        stored = frames.get(THREAD, "")
        self.state: dict[str, Any] = (
            {"nonce": os.urandom(4).hex(), "generation": 0, "next": 1, "latest": "", "shown": []}
            if stored is None
            else stored.outline
        )
        self._stored_state = stored and dict(self.state)
        self.unwritten: dict[int, Frame] = {}
        self._cache, self._key = access.database.cache, (frames.header.born, f"langgraph {id(serde)}")
        self._memory = self._recall()

    def _recall(self) -> _Memory:
        tx, header = self.frames.tx, self.frames.header
        # Each batch of a scrub advances `control`.
        era = header.control, header.context_epoch, self.state["nonce"], self.state["generation"]
        memory: _Memory | None = self._cache.get(self._key)
        head = 0 if memory is None else memory.head
        if (
            memory is None
            or memory.void
            or memory.era != era
            or head > header.head
            or (head < header.head and messages.edited_positions(tx, header, head))
        ):
            memory = _Memory(self.serde, header, era)
        elif head < header.head:
            memory.head = header.head
        if tx.writing:
            tx.on_rollback.append(lambda: setattr(memory, "void", True))
        return memory

    @property
    def is_behind(self) -> bool:
        """Whether the thread may have entries in use that this process has not seen."""
        return self._memory.revision != self.frames.header.revision

    def remember(self) -> None:
        self._cache.put(self._key, self._memory, self._memory.size)

    def flush(self) -> None:
        """Write what is new. The session's header must have had its last change."""
        for number, frame in self.unwritten.items():
            self.frames.put(POOL, str(number), frame)
        if self.state != self._stored_state:
            self.frames.put(THREAD, "", Frame(self.state, []))
        self._memory.head, self._memory.revision = self.frames.header.head, self.frames.header.revision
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
        known = self._memory.entries
        if missing := [number for number in numbers if number not in known]:
            self._load(missing)
        return [known.get(number, _MISSING) for number in numbers]

    def values(self, numbers: list[int]) -> list[Any]:
        """Private copies of those entries that exist."""
        revive, loads = bodies.revive, self.serde.loads_typed
        return [
            revive(cls, body) if body is not None else loads(blob)  # type: ignore[arg-type]
            for cls, body, blob in self.entries(numbers)
            if body is not None or blob is not None
        ]

    def _load(self, numbers: list[int]) -> None:
        tx, header = self.frames.tx, self.frames.header
        in_bulk = len(numbers) * 4 > header.message_count
        rows = {row.id: row for row in messages.between(tx, header)} if in_bulk else {}
        for number in numbers:
            row = rows.get(self.row_id(number))
            if row is None and (frame := self.frames.get(POOL, str(number))) is not None:
                (blob,) = frame.blobs
                if frame.outline == "body":
                    self._add_body(number, _STOCK.loads_typed(blob))
                else:
                    self._memory.add(number, *self._opened(blob))
            elif (row := row or messages.find(tx, header, self.row_id(number))) is not None:
                self._add_body(number, row._body)

    def _add_body(self, number: int, body: Body) -> None:
        self._memory.add(number, Entry(bodies.class_of(body), body, None), _hint(body))

    def _opened(self, blob: Blob) -> tuple[Entry, Hashable]:
        """The entry for the serializer's bytes, and its hint."""
        if self.readable:
            return Entry(None, None, blob), _fingerprint(blob)
        value = self.serde.loads_typed(blob)
        if (body := bodies.body_of(value)) is not None:
            return Entry(type(value), body, blob), _hint(body)
        return Entry(None, None, blob), _fingerprint(self.comparer.dumps_typed(value))

    def shelve(self, number: int, body: Body) -> None:
        """Keep a body as a record."""
        self.unwritten[number] = Frame("body", [_STOCK.dumps_typed(body)])

    def number_all(self, values: Iterable[Any], taken: Iterable[int] = ()) -> list[int]:
        """A distinct number for each value, none of them `taken`, storing the values that are new."""
        known, fields_of = self._memory.entries, bodies.fields_of
        numbers, used, number = [], set(taken), 0
        for value in values:
            # Messages are mutable, so each is compared in full. Most follow the one before them.
            number += 1
            cls, body, _ = known.get(number, _MISSING)
            if cls is not type(value) or number in used or not same(body, fields_of(value)):
                number = self._find(value, used) or self._store(filtered(value, self.policy), used)
            numbers.append(number)
            used.add(number)
        return numbers

    def _find(self, value: Any, used: set[int]) -> int:
        if bodies.is_message(value):
            fields, memory = bodies.fields_of(value), self._memory
            for number in memory.alike.get(_hint(fields), ()):
                cls, body, _ = memory.entries[number]
                if number not in used and cls is type(value) and same(body, fields):
                    return number
        return 0

    def _store(self, value: Any, used: set[int]) -> int:
        if self.policy is not None and (number := self._find(value, used)):
            return number
        if not self.readable or (body := bodies.body_of(value)) is None:
            return self.number_blob(value, self.comparer.dumps_typed(value), used)
        number = self._allocate()
        self._add_body(number, body)
        self.shelve(number, body)
        return number

    def number_blob(self, value: Any, compared: Blob, used: set[int]) -> int:
        """The number of a filtered value that goes through the serializer, given its bytes from `comparer`."""
        memory, fingerprint = self._memory, _fingerprint(compared)
        for number in memory.alike.get(fingerprint, ()):
            if number not in used:
                return number
        number, blob = self._allocate(), self.sealed(value, compared)
        entry, hint = self._opened(blob)
        memory.add(number, entry, hint)
        if hint != fingerprint:
            memory.alike.setdefault(fingerprint, []).append(number)
        self.unwritten[number] = Frame("blob", [blob])
        return number

    def sealed(self, value: Any, compared: Blob) -> Blob:
        """The bytes to store for a value."""
        kind, data = compared if self.comparer is self.serde else self.serde.dumps_typed(value)
        return kind, bytes(data)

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
        number = self._memory.group_numbers.get(members)
        if number is None:
            number = -self._allocate()
            self._memory.add_group(number, members)
            self.unwritten[number] = Frame(members, [])
        return number

    def members(self, group: int) -> tuple[int, ...]:
        if group not in self._memory.groups:
            frame = self.frames.get(POOL, str(group))
            if frame is None:
                raise self.frames.damaged("part of a message list is missing")
            self._memory.add_group(group, tuple(frame.outline))
        return self._memory.groups[group]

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
