"""Filtering, serializing and recognising values. It needs no transaction, so a write does it before the lock."""

from collections.abc import Hashable
from hashlib import sha256
from typing import Any, NamedTuple

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from tlstore.adapters.interface import Body, PersistencePolicy, footprint, same
from tlstore.adapters.langgraph import bodies
from tlstore.adapters.langgraph.filtering import TRUSTING, filtered
from tlstore.adapters.langgraph.frames import Blob

STOCK = JsonPlusSerializer()
_ENTRY_BYTES = 400


class Entry(NamedTuple):
    """A value as stored. With a `body` it can be compared and copied; with a `blob` it came from the serializer."""

    cls: type | None
    body: Body | None
    blob: Blob | None


MISSING = Entry(None, None, None)


def hint_of(body: Body) -> Hashable:
    """Something that equal bodies share and few others do."""
    id, content = body.get("id"), body.get("content")
    if type(id) is str:
        return id
    return content if type(content) is str and content and "tool_call_id" not in body else hash(repr(body))


def fingerprint_of(blob: Blob) -> Hashable:
    return blob[0], sha256(blob[1]).digest()


class EntryCache:
    """The entries of one thread that this process has seen. They hold until something edits or prunes the thread."""

    def __init__(self, serde: SerializerProtocol, version: object = None, head: int = 0) -> None:
        self.serde = serde  # Its id is in the cache key, so it must stay alive.
        self.version, self.head = version, head
        self.revision = self.size = 0
        self.rolled_back = False
        self.entries: dict[int, Entry] = {}
        self.by_hint: dict[Hashable, list[int]] = {}
        self.groups: dict[int, tuple[int, ...]] = {}
        self.group_numbers: dict[tuple[int, ...], int] = {}

    def add(self, number: int, entry: Entry, hint: Hashable) -> None:
        self.entries[number] = entry
        self.by_hint.setdefault(hint, []).append(number)
        self.size += _ENTRY_BYTES + footprint(entry.body) + (len(entry.blob[1]) if entry.blob else 0)

    def add_group(self, number: int, members: tuple[int, ...]) -> None:
        self.groups[number], self.group_numbers[members] = members, number
        self.size += _ENTRY_BYTES + 40 * len(members)

    def find(self, value: Any, used: set[int]) -> int:
        """The number of an equal message that is not `used`, or 0."""
        if bodies.is_message(value):
            fields = bodies.fields_of(value)
            for number in self.by_hint.get(hint_of(fields), ()):
                cls, body, _ = self.entries[number]
                if number not in used and cls is type(value) and same(body, fields):
                    return number
        return 0


class Serialized(NamedTuple):
    """A filtered value, the bytes that it is compared by, and unless it seems to be stored already, its entry."""

    value: Any
    compared: Blob
    fingerprint: Hashable
    entry: tuple[Entry, Hashable] | None


class Matched(NamedTuple):
    """A list of values, with the number that each has in `cache` or else 0. Those with 0 are in `new`, by index."""

    cache: EntryCache
    values: list[Any]
    numbers: list[int]
    new: dict[int, Serialized]


class Encoder:
    """A saver's serializer and its store's policy."""

    # What builds a value again once the policy has changed it.
    reloader: SerializerProtocol = TRUSTING

    def __init__(self, serde: SerializerProtocol, policy: PersistencePolicy | None) -> None:
        self.serde, self.policy = serde, policy
        # Only LangGraph's own serializer is known to hide nothing, so only then are messages stored readably.
        self.readable = type(serde) is JsonPlusSerializer and not serde._custom_unpack_ext_hook
        # Ciphertext differs every time, so values are compared before encryption.
        self.comparer = serde.serde if type(serde) is EncryptedSerializer else serde

    def filtered(self, value: Any) -> Any:
        return value if self.policy is None else filtered(value, self.policy, self.reloader)

    def _serialize(self, cache: EntryCache, value: Any) -> Serialized:
        value = self.filtered(value)
        if self.readable and (body := bodies.body_of(value)) is not None:
            return Serialized(value, STOCK.dumps_typed(body), None, (Entry(type(value), body, None), hint_of(body)))
        return self.as_blob(cache, value, self.comparer.dumps_typed(value))

    def as_blob(self, cache: EntryCache, value: Any, compared: Blob) -> Serialized:
        """A filtered value that goes through the serializer, given its bytes from `comparer`."""
        fingerprint = fingerprint_of(compared)
        entry = None if fingerprint in cache.by_hint else self.entry_of(self.stored_blob(value, compared))
        return Serialized(value, compared, fingerprint, entry)

    def stored_blob(self, value: Any, compared: Blob) -> Blob:
        """The bytes to store for a value."""
        kind, data = compared if self.comparer is self.serde else self.serde.dumps_typed(value)
        return kind, bytes(data)

    def entry_of(self, blob: Blob) -> tuple[Entry, Hashable]:
        """The entry for the serializer's bytes, and its hint."""
        if self.readable:
            return Entry(None, None, blob), fingerprint_of(blob)
        value = self.serde.loads_typed(blob)
        if (body := bodies.body_of(value)) is not None:
            return Entry(type(value), body, blob), hint_of(body)
        return Entry(None, None, blob), fingerprint_of(self.comparer.dumps_typed(value))

    def match(self, cache: EntryCache, values: list[Any]) -> Matched:
        """Give each value that `cache` has a distinct number, and serialize the others."""
        known, fields_of = cache.entries, bodies.fields_of
        numbers, used, new, number = list[int](), set[int](), dict[int, Serialized](), 0
        for value in values:
            # Messages are mutable, so each is compared in full. Most follow the one before them.
            number += 1
            cls, body, _ = known.get(number, MISSING)
            if cls is not type(value) or number in used or not same(body, fields_of(value)):
                number = cache.find(value, used)
                if not number:
                    new[len(numbers)] = self._serialize(cache, value)
            numbers.append(number)
            used.add(number)
        return Matched(cache, values, numbers, new)
