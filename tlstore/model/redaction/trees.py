"""Mask credentials in JSON trees."""

import re
from functools import lru_cache
from typing import Any, TypeVar

from tlstore.model.codec import digest
from tlstore.model.dialects import opaque_keys
from tlstore.model.dialects.base import DATA_URL_START
from tlstore.model.redaction.rule import MASK, Judge, compiled
from tlstore.model.redaction.text import NAME_END, may_have_credentials, prefixes_in, redact_text

_T = TypeVar("_T")

_VALUE_FIELDS = ("value", "Value")


def redact(value: _T) -> _T:
    """A JSON tree with credentials masked, in keys too; the same object if it has none.

    A string under a key such as `api_key` or `password` is masked whole, unless it can only be a placeholder.
    Signatures, signed or encrypted reasoning and base64 media are never touched.
    """
    redacted: _T = _redacted(value) if may_have_credentials(value) else value
    return redacted


def _redact_unless_media(text: str) -> str:
    if text.startswith("data:") and re.fullmatch(DATA_URL_START + r"[A-Za-z0-9+/=]*+", text):
        return text
    return redact_text(text)


def marks_credential(key: str) -> bool:
    """Whether a string under this key may be masked because of the key."""
    return bool(_judges(key[-NAME_END:]))


def is_credential(key: str, value: str) -> bool:
    """Whether a string is masked whole because of its key."""
    return any(judge(name, value) for name, judge in _judges(key[-NAME_END:]))


@lru_cache(1024)
def _judges(key: str) -> tuple[tuple[str, Judge], ...]:
    """Each name of a secret that a key ends in, and what decides on a value under it."""
    from tlstore.model.redaction.contexts import NAME_SUFFIX, NAMES

    return tuple(
        (key[start:end], judge)
        for rule, start, end in prefixes_in(key, 0)
        for named, judge in NAMES
        if rule is named and compiled(NAME_SUFFIX).fullmatch(key, end)
        if not rule.not_after or rule.may_start(key, start)
    )


@lru_cache(4096)
def _is_ordinary_key(key: str) -> bool:
    """Whether a key neither holds a credential nor marks one. Messages repeat a few dozen such keys."""
    return key not in _VALUE_FIELDS and not _judges(key) and redact_text(key) is key


def _is_named_secret(node: dict[str, Any], key: str, value: str) -> bool:
    if key in _VALUE_FIELDS:
        # A name and its value in two fields, as in a list of headers or of environment variables.
        names = (node.get(field) for field in ("name", "key", "Name", "Key"))
        return any(isinstance(name, str) and is_credential(name, value) for name in names)
    return is_credential(key, value)


def _follows_secret_option(items: list[Any], index: int) -> bool:
    option, value = items[index - 1], items[index]
    is_option = index and isinstance(option, str) and option.startswith("--")
    return bool(is_option) and not compiled("--?[a-z-]+").fullmatch(value) and is_credential(option, value)


def mask_key(key: str) -> str:
    """A key with its secrets masked; the same object if it has none.

    A masked key ends in a digest of the original, so keys that mask alike never share a value.
    """
    if (masked := redact_text(key)) == key:
        return key
    suffix = f"#{digest(key).hex()}"
    # After a label such as `password=`, the digest would itself be masked the next time.
    return masked + suffix if redact_text(masked + suffix).endswith(suffix) else MASK + suffix


def _redacted(value: Any) -> Any:
    """The result shares all that is unchanged."""
    if isinstance(value, str):
        return _redact_unless_media(value)
    if isinstance(value, list):
        items = [_redacted(item) for item in value]
        if value and isinstance(value[-1], str):
            items = [
                MASK if isinstance(item, str) and _follows_secret_option(items, index) else item
                for index, item in enumerate(items)
            ]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if not isinstance(value, dict):
        return value
    opaque = opaque_keys(value)
    edited: dict[str, Any] = {}
    changed = False
    for key, item in value.items():
        is_ordinary = len(key) <= NAME_END and _is_ordinary_key(key)
        if not isinstance(item, str):
            new = _redacted(item)
        elif key in opaque:
            new = item
        else:
            new = MASK if not is_ordinary and _is_named_secret(value, key, item) else _redact_unless_media(item)
        name = key if is_ordinary else mask_key(key)
        changed = changed or new is not item or name is not key
        edited[name] = new
    return edited if changed else value
