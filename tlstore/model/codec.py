"""JSON in and out, exactly."""

import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import msgspec

from tlstore._fastmerge import checked, copy_tree, too_large
from tlstore.errors import InvalidInput
from tlstore.model.limits import METADATA_BYTES

encode_plain = msgspec.json.Encoder().encode
decode_plain = msgspec.json.Decoder().decode
decode_lines = msgspec.json.Decoder().decode_lines
_skip_object = msgspec.json.Decoder(msgspec.Struct).decode


def _encode_stdlib(value: object) -> bytes:
    """Write NaN, infinities and lone surrogates, which msgspec drops or refuses."""
    import json

    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    # A low surrogate after a high one stays raw: two escapes would read back as a single character.
    lone = r"[\ud800-\udbff]|(?<![\ud800-\udbff])[\udc00-\udfff]"
    return re.sub(lone, lambda match: f"\\u{ord(match[0]):04x}", text).encode(errors="surrogatepass")


def decode_stdlib(raw: bytes | str) -> Any:
    """Read what `_encode_stdlib` wrote."""
    import json

    return json.loads(raw if isinstance(raw, str) else raw.decode("utf-8-sig", "surrogatepass"))


def encode_checked(tree: object, needs_stdlib_json: bool, path: str, limit: int) -> bytes:
    """Encode the result of `checked`."""
    raw = _encode_stdlib(tree) if needs_stdlib_json else encode_plain(tree)
    if len(raw) > limit:
        raise too_large(path, limit)
    return raw


def encode(value: object, path: str = "value", limit: int = METADATA_BYTES) -> bytes:
    """Check and encode a value. Raises `InvalidInput` naming the place below `path`."""
    tree, needs_stdlib_json = checked(value, path, limit)
    return encode_checked(tree, needs_stdlib_json, path, limit)


def decode(raw: bytes | str) -> Any:
    """Decode one JSON document. Raises `ValueError` or `RecursionError` if it is not one."""
    try:
        return decode_plain(raw)
    except ValueError:
        return decode_stdlib(raw)


def are_objects(documents: Iterable[bytes]) -> bool:
    """Whether each is surely a JSON object. Nothing is built, which is several times quicker than decoding."""
    try:
        for raw in documents:
            _skip_object(raw if raw.isascii() else raw.decode())  # Skipping does not check UTF-8.
    except (ValueError, AttributeError, RecursionError):
        return False
    return True


def freeze(value: object, path: str, limit: int = METADATA_BYTES) -> Any:
    """Check a value and return a private copy made of built-in types."""
    return copy_tree(checked(value, path, limit)[0])


@cache
def _digester() -> Callable[[object], bytes]:
    from hashlib import sha256

    from tlstore.model._canonical import canonical

    return lambda tree: sha256(canonical(tree)).digest()[:16]


def digest(tree: object) -> bytes:
    """A fingerprint of a checked value that ignores key order."""
    return _digester()(tree)


# What a scrub leaves of a digest, against which a short text could otherwise be guessed. It matches any retry.
ERASED_DIGEST = bytes(16)


def exact_copy(value: object, limit: int) -> Any:
    """A copy of a value that JSON holds exactly, types included, or else None."""
    try:
        tree, needs_stdlib_json = checked(value, "value", limit)
    except InvalidInput:
        return None
    return copy_tree(tree) if tree is value and not needs_stdlib_json else None
