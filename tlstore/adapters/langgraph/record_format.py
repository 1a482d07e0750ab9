"""How a scrub or an import opens a thread's records. Values are only decoded from msgpack, never built."""

import re
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import ormsgpack
from langgraph.checkpoint.serde import jsonplus

from tlstore.adapters.interface import Embedded, Left, Masker, PersistencePolicy
from tlstore.adapters.langgraph.filtering import filtered_record
from tlstore.adapters.langgraph.frames import (
    ANCESTORS,
    CHECKPOINTS,
    POOL,
    RAW_KINDS,
    THREAD,
    TRANSCRIPTS,
    WRITES,
    Blob,
    Frame,
    pack,
    unpack,
)
from tlstore.adapters.langgraph.values import Node
from tlstore.errors import InvalidInput

Scan = Callable[[str], Iterable[bytes]]

_OPTIONS = ormsgpack.OPT_NON_STR_KEYS
_CONTROL_CHANNELS = ("branch:", "join:", "__error_source_node__", "__no_writes__", "__snapshot_bumps__")
_METADATA_KEYS = r"source|step|parents|(?:run|thread|graph|assistant)_id|(?:checkpoint|counters|langgraph|ls|lc)_\w+"
_COLLECTIONS = ("set", "frozenset", "deque")
_MODELS = jsonplus.EXT_PYDANTIC_V1, jsonplus.EXT_PYDANTIC_V2


class Kind(Enum):
    """What a serialized value is to the graph."""

    VALUE = auto()  # the user's
    MESSAGE = auto()
    STATE = auto()  # a dict of the user's values by channel
    METADATA = auto()
    RESUME = auto()  # the user's, perhaps by the id of an interrupt
    NAMES = auto()  # names of nodes, and versions


class Use(NamedTuple):
    kind: Kind
    as_pairs: bool = False


class ThreadRecords:
    """The `RecordFormat` of a thread."""

    def __init__(self) -> None:
        self._pooled: dict[int, Use] = {}
        self._scanned_to = 0  # Entries are numbered in order, so those below this one have been looked for.

    def filtered(self, space: str, raw: bytes, policy: PersistencePolicy, dropped_messages: bool) -> bytes:
        if dropped_messages and space == TRANSCRIPTS:
            raise InvalidInput("this store's policy drops a message that a TranscriptChannel needs")
        return filtered_record(raw, policy)

    def masked(self, space: str, key: str, raw: bytes, masker: Masker, scan: Scan) -> bytes:
        try:
            outline, blobs = frame = unpack(raw)
            masker.keep(list(_strings(outline)))
            if space == POOL:
                uses = {0: Use(Kind.MESSAGE) if outline == "body" else self._use_of(int(key), scan)} if blobs else {}
            else:
                uses = {number: use for where, number, use in _uses(space, frame) if where == "blob"}
            kept = [_masked_blob(blob, uses[index], masker) for index, blob in enumerate(blobs)]
        except (TypeError, LookupError) as error:
            raise ValueError(error) from None
        return raw if kept == blobs else pack(Frame(outline, kept))

    def _use_of(self, number: int, scan: Scan) -> Use:
        """Only the checkpoints and writes that refer to a pooled value say what it is."""
        if number >= self._scanned_to:
            self._scanned_to = max([number + 1, *(unpack(raw).outline["next"] for raw in scan(THREAD))])
            for space in (ANCESTORS, CHECKPOINTS, WRITES):
                for raw in scan(space):
                    self._note_uses(space, raw)
        return self._pooled.get(number, Use(Kind.VALUE))

    def _note_uses(self, space: str, raw: bytes) -> None:
        try:
            uses = list(_uses(space, unpack(raw)))
        except (ValueError, TypeError, LookupError):
            return  # It is reported when its own turn comes.
        for where, number, use in uses:
            # Equal values share an entry, and the use that keeps more is safe for both.
            if where == "entry" and (use.kind is not Kind.VALUE or number not in self._pooled):
                self._pooled[number] = use


def _strings(tree: Any) -> Iterator[str]:
    if isinstance(tree, str):
        yield tree
    elif isinstance(tree, dict | list):
        for item in [*tree, *tree.values()] if isinstance(tree, dict) else tree:
            yield from _strings(item)


def _uses(space: str, frame: Frame) -> Iterator[tuple[str, int, Use]]:
    """Each "blob" of a record by index, and each "entry" of the pool that it names, with its use."""
    outline = frame.outline
    if space == WRITES:
        first = 0
        for _, _, channel, node, count in outline:
            for where, number, use in _leaves(node, _kind_of(channel)):
                yield where, number + (first if where == "blob" else 0), use
            first += count
    elif space in (CHECKPOINTS, ANCESTORS):
        for channel, node in outline["values"].items():
            yield from _leaves(node, _kind_of(channel))
        yield from _leaves(outline["metadata"], Kind.METADATA)
        if type(outline["fields"]) is list:
            yield from _leaves(outline["fields"], Kind.NAMES)


def _kind_of(channel: str) -> Kind:
    if channel.startswith(_CONTROL_CHANNELS):
        return Kind.NAMES
    return {"__start__": Kind.STATE, "__resume__": Kind.RESUME}.get(channel, Kind.VALUE)


def _leaves(node: Node, kind: Kind, as_pairs: bool = False) -> Iterator[tuple[str, int, Use]]:
    label, first = node[:2]
    if label in ("blob", "entry"):
        yield label, first if label == "blob" else first[0], Use(kind, as_pairs)
    elif label == "list":
        for item in first:
            yield from _leaves(item, kind)
    elif label == "dict":
        yield from _leaves(first, kind, as_pairs=True)
        for part in node[2].values():
            # What holds messages inside a node's input is most often the graph's state, as a tool node gets it.
            yield from _leaves(part, Kind.STATE if kind is Kind.STATE else Kind.VALUE)
    elif label == "send":
        yield from _leaves(first, Kind.NAMES)
        yield from _leaves(node[2], Kind.STATE)
    elif label in ("named", "snapshot"):
        yield from _leaves(first, Kind.STATE if label == "named" else kind)


def _masked_blob(blob: Blob, use: Use, masker: Masker) -> Blob:
    label, data = blob
    if label in RAW_KINDS:
        return label, masker.binary(data)
    if label != "msgpack":
        masker.left.append(Left.UNREADABLE)
        return blob
    tree = _decoded(data)
    value = dict(tree) if use.as_pairs else tree
    masked = _masked_value(value, use.kind, masker)
    if masked is value:
        return blob
    return label, _encoded([list(pair) for pair in masked.items()] if use.as_pairs else masked)


def _masked_value(value: Any, kind: Kind, masker: Masker) -> Any:
    def of_state(key: Any, item: Any) -> Any:
        # A tool node's input is {"__type", "tool_call", "state"}.
        if key == "__type":
            return masker.keep(item)
        return _masked_value(item, kind if key == "state" and "__type" in value else Kind.VALUE, masker)

    def is_own(key: Any) -> bool:
        pattern = _METADATA_KEYS if kind is Kind.METADATA else "[0-9a-f]{32}"
        return isinstance(key, str) and re.fullmatch(pattern, key) is not None

    if kind is Kind.NAMES:
        return masker.keep(value)
    if kind is Kind.VALUE or not isinstance(value, dict) or (kind is Kind.STATE and _is_message_or_call(value)):
        return masker.value(value)
    if kind is Kind.MESSAGE:
        return masker.message(value) or masker.value(value)
    if kind is Kind.STATE:
        return masker.entries(value, masker.keep, of_state)
    return masker.entries(
        value,
        lambda key: masker.keep(key) if is_own(key) else masker.key(key),
        lambda key, item: masker.keep(item) if kind is Kind.METADATA and is_own(key) else masker.value(item),
    )


def _is_message_or_call(value: dict[Any, Any]) -> bool:
    return ("role" in value and "content" in value) or value.get("type") == "tool_call"


def _decoded(data: bytes) -> Any:
    return ormsgpack.unpackb(data, ext_hook=_Object, option=_OPTIONS)


def _encoded(tree: Any) -> bytes:
    return ormsgpack.packb(tree, lambda part: ormsgpack.Ext(part.code, part.data), _OPTIONS)


class _Object(Embedded):
    """An instance of a class, which LangGraph stores as [module, class, arguments]."""

    def __init__(self, code: int, data: bytes) -> None:
        self.code, self.data = code, data

    def masked(self, masker: Masker) -> "_Object":
        parts = _decoded(self.data)
        if self.code == jsonplus.EXT_DELTA_SNAPSHOT:
            masked = masker.value(parts)
            return self if masked is parts else _Object(self.code, _encoded(masked))
        if self.code > jsonplus.EXT_PYDANTIC_V2:
            masker.keep(parts)
            return self
        module, name, arguments, *method = parts
        masker.keep([module, name, method])
        masked = self._masked_arguments(module, name, arguments, masker)
        return self if masked is arguments else _Object(self.code, _encoded([module, name, masked, *method]))

    def _masked_arguments(self, module: str, name: str, arguments: Any, masker: Masker) -> Any:
        if self.code in _MODELS:
            return _masked_model(arguments, masker)
        if self.code == jsonplus.EXT_CONSTRUCTOR_KW_ARGS:
            kinds = _LANGGRAPH_FIELDS if module.startswith("langgraph.") else {}
            return masker.entries(
                arguments, masker.keep, lambda key, item: _masked_field(item, kinds.get(key, Kind.VALUE), masker)
            )
        if (module, name) == ("langgraph.types", "Send"):
            masker.keep([arguments[0], arguments[2:]])
            state = _masked_value(arguments[1], Kind.STATE, masker)
            return arguments if state is arguments[1] else [arguments[0], state, *arguments[2:]]
        if name in _COLLECTIONS or name.startswith("Secret") or module.startswith("pathlib"):
            return masker.value(arguments)
        # An enum's member, a date, an address and the like would not load with a mask in them.
        return masker.keep(arguments)


# Those of `Command` and `Interrupt` that are not the user's own.
_LANGGRAPH_FIELDS = {
    **dict.fromkeys(("id", "ns", "graph", "goto", "when"), Kind.NAMES),
    "update": Kind.STATE,
    "resume": Kind.RESUME,
}


def _masked_field(value: Any, kind: Kind, masker: Masker) -> Any:
    """`goto` may hold a `Send` as well as names."""
    if kind is not Kind.NAMES or not isinstance(value, list | _Object):
        return _masked_value(value, kind, masker)
    if isinstance(value, _Object):
        return value.masked(masker)
    masked = [_masked_field(item, kind, masker) for item in value]
    return value if masked == value else masked


def _masked_model(value: Any, masker: Masker) -> Any:
    """A dump of a pydantic model, in which a nested model looks like any dict."""
    if isinstance(value, dict) and not ("content" in value and ("additional_kwargs" in value or "role" in value)):
        if "mime_type" not in value and value.get("type") != "tool_call":
            return masker.entries(value, masker.field, lambda _, item: _masked_model(item, masker))
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        masked = [_masked_model(item, masker) for item in value]
        return value if all(new is old for new, old in zip(masked, value, strict=True)) else masked
    return masker.value(value)
