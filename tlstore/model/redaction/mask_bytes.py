"""Telling what bytes hold when nothing declares their format."""

import re
from typing import Any

from msgspec import MsgspecError, msgpack
from msgspec.msgpack import Ext as Extension

from tlstore.model.redaction.exact import is_base64

__all__ = ["Extension", "as_text", "from_msgpack", "may_hide_text", "starred", "to_msgpack"]

_MEDIA_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"%PDF", b"ID3", b"OggS", b"fLaC", b"\x1aE\xdf\xa3")


def to_msgpack(document: object) -> bytes:
    return msgpack.encode(document)


def from_msgpack(raw: bytes) -> Any:
    """The document in these bytes, if encoding it gives them back exactly. Otherwise None."""
    try:
        document = msgpack.decode(raw)
    except (MsgspecError, ValueError, TypeError, RecursionError):
        return None
    # Any one character of text is also a number in msgpack.
    return document if len(raw) > 1 and to_msgpack(document) == raw else None


def as_text(raw: bytes) -> str | None:
    """None for binary data, and for bytes in base64."""
    try:
        text = raw.decode()
    except UnicodeError:
        return None
    is_encoded = raw.startswith((*_MEDIA_STARTS, b"gAAAAA")) or is_base64(text)
    return None if is_encoded or re.search(r"[\x00-\x07\x0e-\x1a]", text) else text


def may_hide_text(raw: bytes) -> bool:
    """Whether binary data could be text in another form, as it could unless it is media or a single number."""
    is_media = raw.startswith(_MEDIA_STARTS) or raw[4:8] == b"ftyp"
    return not is_media and len(raw.strip(b"\0")) > 8


def starred(text: str, spans: list[tuple[int, int]]) -> str:
    """The text with a star for each byte of each span."""
    characters = list(text) if spans else [text]
    for start, end in spans:
        characters[start:end] = ["*" * len(character.encode()) for character in text[start:end]]
    return "".join(characters)
