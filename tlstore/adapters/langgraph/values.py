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

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from langgraph.checkpoint.serde.types import _DeltaSnapshot, _TranscriptRef
from langgraph.types import Send

from tlstore.adapters.langgraph.bodies import is_message
from tlstore.adapters.langgraph.filtering import filtered
from tlstore.adapters.langgraph.frames import Blob
from tlstore.adapters.langgraph.pool import Pool
from tlstore.model.redaction import marks_credential

Node = list[Any]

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


def encode(pool: Pool, blobs: list[Blob], value: Any, name: str = "", depth: int = _SEARCH_DEPTH) -> Node:
    """The node for a value, adding to the record's blobs. A `name` can mark a string as a credential."""
    if type(value) is _TranscriptRef:
        return ["transcript", *value]
    if not _holds_messages(value, depth):
        if type(value) is str and _names_a_credential(name):
            return ["named", _leaf(pool, blobs, filtered({name: value}, pool.policy))]
        return _leaf(pool, blobs, filtered(value, pool.policy))
    if is_message(value):
        return ["entry", pool.number_all([value])]
    depth -= 1
    if type(value) is list:
        if is_message(value[0]):
            return ["messages", pool.fold(pool.number_all(value[:]))]
        return ["list", [encode(pool, blobs, item, "", depth) for item in value]]
    if type(value) is Send:
        return ["send", _leaf(pool, blobs, value.node), encode(pool, blobs, value.arg, "", depth)]
    if type(value) is _DeltaSnapshot:
        return ["snapshot", encode(pool, blobs, value.value, "", depth)]
    rest, parts = dict(value), {}
    if not all(type(key) is str for key in rest):
        return _leaf(pool, blobs, filtered(rest, pool.policy))
    for index, (key, item) in enumerate(rest.items()):
        if _holds_messages(item, depth):
            parts[str(index)], rest[key] = encode(pool, blobs, item, "", depth), None
    return ["dict", _leaf(pool, blobs, [list(pair) for pair in filtered(rest, pool.policy).items()]), parts]


def _leaf(pool: Pool, blobs: list[Blob], value: Any) -> Node:
    compared = pool.comparer.dumps_typed(value)
    if len(compared[1]) > _INLINE_BYTES:
        return ["entry", [pool.number_blob(value, compared, set())]]
    blobs.append(pool.sealed(value, compared))
    return ["blob", len(blobs) - 1]


def decode(pool: Pool, blobs: list[Blob], node: Node) -> Any:
    """A private copy of the value that a node stands for."""
    kind, first = node[:2]
    if kind == "blob":
        return pool.serde.loads_typed(blobs[first])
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
