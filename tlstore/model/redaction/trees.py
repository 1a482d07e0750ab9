"""Mask credentials in JSON trees."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

from tlstore.model.codec import digest
from tlstore.model.dialects import opaque_keys
from tlstore.model.redaction.formats import SECRET_NAMES
from tlstore.model.redaction.text import MASK, redact_text

_T = TypeVar("_T")


def redact(value: _T) -> _T:
    """A JSON tree with credentials masked, in keys too; the same object if it has none.

    A string under a key such as `api_key` or `password` is masked whole. Signatures, signed or encrypted
    reasoning and base64 media are never touched.
    """
    return cast(_T, _rewrite(value, _redact_unless_media, by_key=True))


def _redact_unless_media(text: str) -> str:
    if text.startswith("data:") and re.fullmatch(r"data:[\w/+.;=-]{0,100};base64,[A-Za-z0-9+/=]*+", text):
        return text
    return redact_text(text)


@cache
def _secret_endings() -> tuple[str, ...]:
    return tuple(name.replace("_", "") for name in SECRET_NAMES)


def marks_credential(key: str) -> bool:
    """Whether `redact` changes a dict that has an ordinary string under this key."""
    sample = {key: "value"}
    return redact(sample) is not sample


def _names_a_secret(key: str) -> bool:
    name = key.lower().replace("_", "").replace("-", "")
    return name.endswith(_secret_endings()) or name in ("authorization", "proxyauthorization")


def mask_key(key: str, mask: Callable[[str], str] = redact_text) -> str:
    """A key with its secrets masked; the same object if it has none.

    A masked key ends in a digest of the original, so keys that mask alike never share a value.
    """
    if (masked := mask(key)) == key:
        return key
    suffix = f"#{digest(key).hex()}"
    # After a label such as `password=`, the digest would itself be masked the next time.
    return masked + suffix if redact_text(masked + suffix).endswith(suffix) else MASK + suffix


def _rewrite(value: Any, edit: Callable[[str], str], *, by_key: bool) -> Any:
    """Apply `edit` to each string and key, sharing all that is unchanged. `by_key` heeds what a key means."""
    if isinstance(value, str):
        return edit(value)
    if isinstance(value, list):
        items = [_rewrite(item, edit, by_key=by_key) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if not isinstance(value, dict):
        return value
    opaque = opaque_keys(value) if by_key else ()
    edited: dict[str, Any] = {}
    changed = False
    for key, item in value.items():
        if isinstance(item, str) and key in opaque:
            new = item
        elif by_key and isinstance(item, str) and item not in ("", MASK) and _names_a_secret(key):
            new = MASK
        else:
            new = _rewrite(item, edit, by_key=by_key)
        name = mask_key(key, edit)
        changed = changed or new is not item or name is not key
        edited[name] = new
    return edited if changed else value
