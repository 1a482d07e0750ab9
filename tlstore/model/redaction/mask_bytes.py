"""Masking credentials in bytes of any format, without changing a length that the format may record."""

import re
from collections.abc import Iterator
from contextlib import suppress

from tlstore.model.redaction.text import MASK, credential_spans
from tlstore.model.redaction.trees import marks_credential

# Two strings in a row: the head of one, its text, and the head of the next.
_MSGPACK_PAIR = rb"(?=([\xa6-\xbf]|\xd9.)([ -~]{6,255})([\xa1-\xbf]|\xd9.|\xda..|\xdb....))"
_PICKLE_PAIR = rb"\x8c.([\w.-]{6,255})\x94[\x8cX]"

# By msgpack's first byte: the size of a value that has no length, and the size of the length of one that has.
_FIXED = {0xCA: 4, 0xCB: 8} | {0xCC + n: 1 << n % 4 for n in range(8)}
_LENGTHS = {first + n: 1 << n for first in (0xC4, 0xC7, 0xD9) for n in range(3)} | {0xDC: 2, 0xDD: 4, 0xDE: 2, 0xDF: 4}


def masked(raw: bytes) -> bytes:
    """The bytes with stars for each credential that its format marks, or in JSON or msgpack its key."""
    result = bytearray(re.sub(rb"[\t\n\r -~]{12,}", _mask_run, raw))
    if named := list(_after_secret_names(raw)):
        # In {"name": "reset_password", "args": ...} a string follows such a name, but is not its value.
        unnamed = _unnamed_values(raw)
        for head, start, end in named:
            if head not in unnamed:
                result[start:end] = b"*" * (end - start)
    return bytes(result)


def may_hide_credential(raw: bytes) -> bool:
    """Whether a pickle has a string after a name such as `password`. Only running it would tell a key from a value."""
    return any(marks_credential(match[1].decode()) for match in re.finditer(_PICKLE_PAIR, raw, re.DOTALL))


def _mask_run(run: re.Match[bytes]) -> bytes:
    result, text = bytearray(run[0]), run[0].decode()
    # A string's length, in the byte or two before it, can read as a letter and hide the start of a word.
    for skip in (0, 1, 2) if run.start() else (0,):
        for start, end in credential_spans(text[skip:]):
            if text[skip + start : skip + end] != MASK:
                result[skip + start : skip + end] = b"*" * (end - start)
    return bytes(result)


def _after_secret_names(raw: bytes) -> Iterator[tuple[int, int, int]]:
    """Where the head, the text and the end are of each msgpack string that follows a name such as `password`."""
    for match in re.finditer(_MSGPACK_PAIR, raw, re.DOTALL):
        _, start, size = _head(raw, match.start(3))
        value = raw[start : start + size]
        framed = _head(raw, match.start())[2] == len(match[2]) and len(value) == size
        if framed and value != MASK.encode() and marks_credential(match[2].decode()):
            yield match.start(3), start, start + size


def _unnamed_values(raw: bytes) -> set[int]:
    """Where msgpack values start that no key names. Whole documents are sought at the start, and after each NUL."""
    found, at = set[int](), 0
    while at < len(raw):
        starts: list[int] = []
        try:
            end = _walk(raw, at, starts, in_list=False)
        except (IndexError, RecursionError):
            end = at
        if end > at and raw[end : end + 1] in (b"", b"\0"):
            found.update(starts)
            at = end
        at = raw.find(b"\0", at) + 1 or len(raw)
    return found


def _walk(raw: bytes, at: int, unnamed: list[int], in_list: bool) -> int:
    """The end of the value at an offset. Raises `IndexError` if it is cut short."""
    kind, at, size = _head(raw, at)
    if at + size > len(raw):
        raise IndexError(at)
    if kind == "extension":
        # LangGraph keeps the fields of an object as a document inside one.
        inner: list[int] = []
        with suppress(IndexError):
            if _walk(raw, at, inner, in_list=False) == at + size:
                unnamed += inner
    if kind not in ("map", "list"):
        return at + size
    is_pairs = kind == "map" or (in_list and size == 2)
    for index in range(size):
        if not (is_pairs and index % 2):
            unnamed.append(at)
        at = _walk(raw, at, unnamed, in_list=kind == "list")
    return at


def _head(raw: bytes, at: int) -> tuple[str, int, int]:
    """The kind of a msgpack value, where its content starts, and how many bytes or values that has."""
    first, at = raw[at], at + 1
    if width := _LENGTHS.get(first, 0):
        size, at = int.from_bytes(raw[at : at + width]), at + width
    elif 0x80 <= first <= 0xBF:
        size = first & (31 if first >= 0xA0 else 15)
    else:
        size = 1 << first - 0xD4 if 0xD4 <= first <= 0xD8 else _FIXED.get(first, 0)
    if 0x80 <= first <= 0x8F or first in (0xDE, 0xDF):
        return "map", at, 2 * size
    if 0x90 <= first <= 0x9F or first in (0xDC, 0xDD):
        return "list", at, size
    if 0xC7 <= first <= 0xC9 or 0xD4 <= first <= 0xD8:
        return "extension", at + 1, size
    return "scalar", at, size
