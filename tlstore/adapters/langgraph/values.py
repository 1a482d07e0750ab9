"""Values of a graph's state as nodes of an outline, with their messages in the pool.

A node is one of:

    ["blob", index]                 a blob of the same record
    ["entry", [number]]             one entry of the pool
    ["messages", folded numbers]    a list of entries
    ["list", nodes]
    ["dict", node of the pairs, {index of a pair: node of its value}]
    ["named", node of {name: text}] a credential, stored beside the name by which a scrub or a policy knows it
    ["send", node, node]
    ["snapshot", node]
    ["transcript", id, head]
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from langgraph.checkpoint.serde.types import _DeltaSnapshot, _TranscriptRef
from langgraph.types import Send

from tlstore.adapters.interface import marks_credential
from tlstore.adapters.langgraph.bodies import is_message
from tlstore.adapters.langgraph.encoding import Encoder, EntryCache
from tlstore.adapters.langgraph.frames import Blob
from tlstore.adapters.langgraph.pool import InternPool

Node = list[Any]
# A serialized value. Called under the lock, it adds to the pool and to a record's blobs, and returns its node.
Draft = Callable[[InternPool, list[Blob]], Node]

# A larger value is pooled, so that it is not stored again while it stays the same.
_INLINE_BYTES = 256
_SEARCH_DEPTH = 5


def _holds_messages(value: Any, depth: int = _SEARCH_DEPTH) -> bool:
    """A quick look. Messages that it misses are stored inside their value."""
    kind = type(value)
    if kind is str or not depth:
        return False
    if is_message(value):
        return True
    if kind is list:
        return bool(value) and _holds_messages(value[0], depth - 1)
    if kind is dict:
        return len(value) <= 64 and any(type(k) is str and _holds_messages(v, depth - 1) for k, v in [*value.items()])
    if kind is Send:
        return getattr(value, "timeout", None) is None and _holds_messages(value.arg, depth - 1)
    return kind is _DeltaSnapshot and _holds_messages(value.value, depth - 1)


_names_a_credential = lru_cache(1024)(marks_credential)


def encode(encoder: Encoder, cache: EntryCache, value: Any, name: str = "", depth: int = _SEARCH_DEPTH) -> Draft:
    """Serialize a value, outside any transaction. A `name` can mark a string as a credential."""

    def part(item: Any) -> Draft:
        return encode(encoder, cache, item, "", depth - 1)

    if type(value) is _TranscriptRef:
        return lambda pool, blobs: ["transcript", *value]
    if not _holds_messages(value, depth):
        if type(value) is str and _names_a_credential(name):
            return _node("named", _leaf(encoder, cache, encoder.filtered({name: value})))
        return _leaf(encoder, cache, encoder.filtered(value))
    if is_message(value):
        single = encoder.match(cache, [value])
        return lambda pool, blobs: ["entry", pool.number_all(single)]
    if type(value) is list and is_message(value[0]):
        return _messages(encoder, cache, value)
    if type(value) is list:
        items = [part(item) for item in value]
        return lambda pool, blobs: ["list", [item(pool, blobs) for item in items]]
    if type(value) is Send:
        return _node("send", _leaf(encoder, cache, value.node), part(value.arg))
    if type(value) is _DeltaSnapshot:
        return _node("snapshot", part(value.value))
    rest, parts = dict(value), {}
    if not all(type(key) is str for key in rest):
        return _leaf(encoder, cache, encoder.filtered(rest))
    for index, (key, item) in enumerate(rest.items()):
        if _holds_messages(item, depth - 1):
            parts[str(index)], rest[key] = part(item), None
    pairs = _leaf(encoder, cache, [list(pair) for pair in encoder.filtered(rest).items()])
    return lambda pool, blobs: ["dict", pairs(pool, blobs), {key: each(pool, blobs) for key, each in parts.items()}]


def encode_channel(encoder: Encoder, cache: EntryCache, value: Any, name: str) -> Draft:
    """`encode` for a checkpoint's value. Without `add_messages`, a conversation can begin with a pair or a string."""
    if name == "messages" and type(value) is list and value:
        return _messages(encoder, cache, value)
    return encode(encoder, cache, value, name)


def _messages(encoder: Encoder, cache: EntryCache, values: list[Any]) -> Draft:
    matched = encoder.match(cache, values[:])
    return lambda pool, blobs: ["messages", pool.fold(pool.number_all(matched))]


def _node(kind: str, *parts: Draft) -> Draft:
    return lambda pool, blobs: [kind, *(part(pool, blobs) for part in parts)]


def _leaf(encoder: Encoder, cache: EntryCache, value: Any) -> Draft:
    compared = encoder.comparer.dumps_typed(value)
    if len(compared[1]) > _INLINE_BYTES:
        serialized = encoder.as_blob(cache, value, compared)
        return lambda pool, blobs: ["entry", [pool.number(serialized, set())]]
    return inline(encoder.stored_blob(value, compared))


def inline(blob: Blob) -> Draft:
    """A value that is stored in the record that holds it, and not in the pool."""

    def draft(pool: InternPool, blobs: list[Blob]) -> Node:
        blobs.append(blob)
        return ["blob", len(blobs) - 1]

    return draft


def decode(pool: InternPool, blobs: list[Blob], node: Node) -> Any:
    """A private copy of the value that a node stands for."""
    kind, first = node[:2]
    if kind == "blob":
        return pool.encoder.serde.loads_typed(blobs[first])
    if kind == "messages":
        return pool.values(pool.unfold(first))
    if kind == "entry":
        # A lone message whose row was removed reads as no messages, which a reducer accepts.
        return next(iter(pool.values(first)), [])
    if kind == "list":
        return [decode(pool, blobs, item) for item in first]
    if kind == "named":
        return next(iter(decode(pool, blobs, first).values()))
    if kind == "send":
        return Send(decode(pool, blobs, first), decode(pool, blobs, node[2]))
    if kind == "snapshot":
        return _DeltaSnapshot(decode(pool, blobs, first))
    if kind == "transcript":
        return _TranscriptRef(*node[1:])
    pairs = decode(pool, blobs, first)
    for index, part in node[2].items():
        pairs[int(index)][1] = decode(pool, blobs, part)
    return dict(pairs)


def references(node: Node) -> Iterator[int]:
    """The entries and groups that a node names."""
    kind, first = node[:2]
    if kind in ("entry", "messages"):
        yield from first
    elif kind not in ("blob", "transcript"):
        for part in first if kind == "list" else [first, *node[2].values()] if kind == "dict" else node[1:]:
            yield from references(part)
