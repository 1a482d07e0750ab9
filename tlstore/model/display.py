"""Messages as people see them: credentials masked, and nothing that a terminal would obey."""

import json
import re
from datetime import datetime
from typing import Any, Literal

from tlstore.model import ansi
from tlstore.model.codec import decode
from tlstore.model.dialects import envelopes, views
from tlstore.model.dialects._words import is_plain_ascii
from tlstore.model.dialects.base import field, text_of
from tlstore.model.dialects.parsing import Parsed, parse
from tlstore.model.redaction import redact, redact_text
from tlstore.model.untracked import Untracked

# Control characters, line separators, overrides of the writing direction, and lone surrogates.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_as_json = json.JSONEncoder(ensure_ascii=False).encode


def printable(text: str) -> str:
    """Text without colour codes, and with each other control character but a newline or a tab spelled out."""
    if is_plain_ascii(text):
        return text
    text = ansi.without_colours(text).replace("\r\n", "\n")
    return text if is_plain_ascii(text) else _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def when(seconds: float, pattern: str = "%Y-%m-%d %H:%M") -> str:
    """A time in the local zone."""
    try:
        return datetime.fromtimestamp(seconds).strftime(pattern)
    except (ValueError, OverflowError, OSError):
        return f"{seconds:g}"


class Part(Untracked):
    """One piece of a message. `name` is the tool of a call."""

    kind: Literal["reasoning", "text", "note", "call", "result", "error"]
    text: str
    call_id: str = ""
    name: str = ""


def _arguments(arguments: Any, mask: bool) -> str:
    if isinstance(arguments, str):
        try:
            arguments = decode(arguments)
        except (ValueError, RecursionError):
            return str(arguments)
    if mask:
        arguments = redact(arguments)
    if not isinstance(arguments, dict):
        return "" if arguments is None else _as_json(arguments)
    return "\n".join(
        [f"{key}: {value if isinstance(value, str) else _as_json(value)}" for key, value in arguments.items()]
    )


def _parts(parsed: Parsed, mask: bool) -> list[Part]:
    kinds, parts = [block.kind for block in parsed.blocks], []
    if "reasoning" in kinds and (reasoning := views.reasoning_in(parsed)):
        parts.append(Part("reasoning", reasoning))
    for result in views.results_in(parsed) if "result" in kinds else ():
        parts.append(Part("error" if result.is_error else "result", result.text, result.call_id))
    if kinds != ["result"] and (text := text_of(parsed.blocks)).strip():
        parts.append(Part("text", text.strip("\n")))
    for media in views.media_in(parsed) if "media" in kinds or "result" in kinds else ():
        parts.append(Part("note", f"[{media.kind}]"))
    for call in views.calls_in(parsed) if "call" in kinds else ():
        parts.append(Part("call", _arguments(call.arguments, mask), call.id, call.name))
    return parts


def placeholder(parsed: Parsed, mask: bool) -> str:
    """What stands for a message that says nothing."""
    body = parsed.body
    if (delta := envelopes.state_change(body)) is not None:
        return f"state: {_as_json(redact(delta) if mask else delta)}" if delta else "[event]"
    if parsed.role is None and "type" not in body:
        return _as_json(redact(body) if mask else body)
    first = next((block.node for block in parsed.blocks if block.node), body)
    return f"[{field(first, 'type') or field(first, 'part_kind') or 'empty'!s:.40}]"


def parts_of(body: dict[str, Any], mask: bool = True) -> list[Part]:
    """What there is to show of a message in any dialect. The texts are printable."""
    return parts_in(parse(body), mask)


def parts_in(parsed: Parsed, mask: bool) -> list[Part]:
    blocks, hide = parsed.blocks, redact_text if mask else str
    if len(blocks) == 1 and blocks[0].kind == "text" and (text := blocks[0].value) and not text.isspace():
        return [Part("text", printable(hide(text.strip("\n"))))]
    parts = _parts(parsed, mask) or [Part("note", placeholder(parsed, mask))]
    for part in parts:
        part.text, part.name = printable(hide(part.text)), part.name and one_line(hide(part.name))
    return parts
