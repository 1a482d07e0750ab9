"""A `PersistencePolicy` applied to any value of a graph's state."""

from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from tlstore.adapters.interface import PersistencePolicy, filter_message, redact, redact_text
from tlstore.adapters.langgraph.bodies import class_of, is_message
from tlstore.adapters.langgraph.frames import RAW_KINDS, Blob, Frame, pack, unpack
from tlstore.errors import InvalidInput, Unsupported

# It loads only what it has just dumped, so every type is allowed.
TRUSTING = JsonPlusSerializer(allowed_msgpack_modules=True)
_OPTIONS = ormsgpack.OPT_NON_STR_KEYS


class _Filtered:
    """Hides a finished part that is not JSON from the filters of the parts around it."""

    def __init__(self, value: object) -> None:
        self.value = value


def filtered(value: Any, policy: PersistencePolicy | None, loader: SerializerProtocol = TRUSTING) -> Any:
    """What the policy lets through: the value itself if that is all of it.

    The filters run over the value's msgpack form, which lays open the fields of models, dataclasses and the like.
    """
    if policy is None or value is None:
        return value
    if isinstance(value, bytes | bytearray):
        return type(value)(_walk(bytes(value), policy))
    try:
        kind, packed = TRUSTING.dumps_typed(value)
    except TypeError as error:
        raise Unsupported(
            f"the store's policy cannot look inside this {type(value).__name__} ({error}); "
            "use dataclasses or pydantic models in the state, or open the store without a policy"
        ) from error
    kept = _repacked(packed, policy)
    return value if kept == packed else loader.loads_typed((kind, kept))


def filtered_record(raw: bytes, policy: PersistencePolicy, serde: SerializerProtocol | None = None) -> bytes:
    """A record as the saver would have written it under the policy. Raises `InvalidInput`.

    Without `serde` it builds none of the stored objects, which could run code that an imported file names.
    """
    try:
        outline, blobs = unpack(raw)
        kept = [_filtered_blob(blob, policy, serde) for blob in blobs]
    except InvalidInput:
        raise
    except (ValueError, TypeError, RecursionError):
        raise InvalidInput(
            "this store's policy cannot look inside a record that is damaged or from another serializer"
        ) from None
    return pack(Frame(outline, kept))


def _filtered_blob(blob: Blob, policy: PersistencePolicy, serde: SerializerProtocol | None) -> Blob:
    kind, data = blob
    if kind in RAW_KINDS:
        return kind, _walk(data, policy)
    if kind != "msgpack" and serde is not None:
        kept = _filtered_blob(TRUSTING.dumps_typed(serde.loads_typed(blob)), policy, None)
        return serde.dumps_typed(TRUSTING.loads_typed(kept))
    if kind != "msgpack":
        raise InvalidInput(f"this store's policy cannot look inside a value stored as {kind!r:.40}; import without one")
    tree = _unpacked(data, policy)
    if policy.redact_secrets and type(tree) is list and all(map(_is_pair, tree)):
        # A dict that holds messages is stored as its pairs, and its keys can mark credentials.
        tree = [list(redact({key: value}).popitem()) for key, value in tree]
    return kind, _packed(tree, policy)


def _is_pair(item: Any) -> bool:
    return type(item) is list and len(item) == 2 and type(item[0]) is str


def _repacked(packed: bytes, policy: PersistencePolicy) -> bytes:
    return _packed(_unpacked(packed, policy), policy)


def _unpacked(packed: bytes, policy: PersistencePolicy) -> Any:
    def open_object(code: int, data: bytes) -> ormsgpack.Ext:
        return ormsgpack.Ext(code, _repacked(data, policy))

    return _walk(ormsgpack.unpackb(packed, ext_hook=open_object, option=_OPTIONS), policy)


def _packed(tree: Any, policy: PersistencePolicy) -> bytes:
    return ormsgpack.packb(redact(tree) if policy.redact_secrets else tree, lambda part: part.value, _OPTIONS)


def _walk(value: Any, policy: PersistencePolicy) -> Any:
    """Filter the messages in a tree, and mask credentials where `redact` would not look."""
    if type(value) is list:
        return [_walk(item, policy) for item in value]
    if type(value) is bytes and policy.redact_secrets:
        return redact_text(value.decode("latin-1")).encode("latin-1")
    if type(value) is not dict:
        return value
    value = {key: _walk(item, policy) for key, item in value.items()}
    if not all(type(key) is str for key in value):
        if policy.redact_secrets:
            pairs = (redact({k: v}).popitem() if type(k) is str else (k, redact(v)) for k, v in value.items())
            value = dict(pairs)
        return _Filtered(value)
    if not is_message(value) and class_of(value) is dict:
        return value
    kept = filter_message(value, policy._replace(redact_secrets=False), may_be_data=True)
    # A graph counts on its messages, so one that was nothing but reasoning stays, empty.
    return kept or {**{k: v for k, v in value.items() if k in ("type", "role", "id")}, "content": ""}
