"""A transcript as a person sees it."""

import enum
from typing import Any, NamedTuple

from tlstore._fastmerge import copy_tree
from tlstore.model import ansi
from tlstore.model.dialects import ToolCall
from tlstore.model.dialects.base import text_of
from tlstore.model.dialects.parsing import parse
from tlstore.model.dialects.views import is_prompt
from tlstore.model.message import Message
from tlstore.model.redaction import redact, redact_text

_PREVIEW, _PREVIEW_SOURCE = 160, 4096


class TurnOutcome(enum.StrEnum):
    """How a turn ended."""

    SUCCESS = "success"
    ERROR = "error"
    CANCELLED = "cancelled"


class TranscriptEntry(NamedTuple):
    """One message, or one of its results, as a person sees it: credentials masked, and no provider payload."""

    entry_id: str
    turn_id: str | None
    timestamp: float
    role: str | None
    content: str
    tool_calls: list[ToolCall]
    tool_call_id: str | None
    is_error: bool
    archived: bool
    outcome: TurnOutcome | None = None
    notes: dict[str, Any] = {}  # noqa: RUF012
    alternatives: list[str] = []  # noqa: RUF012


def _masked(text: str) -> str:
    return ansi.without_colours(redact_text(text))


def entries_for(message: Message, *, reveal: bool = False) -> list[TranscriptEntry]:
    """An entry for each of a message's results, then one for the rest of it. They share its id."""
    parsed, mask = parse(message._body), str if reveal else _masked
    source, archived = (message.id, message.turn_id, message.created_at), message._archived != 0
    entries, calls = [], []
    for block in parsed.blocks:
        if block.kind == "result":
            call_id, text, failed = parsed.dialect.result(block)
            entries.append(TranscriptEntry(*source, "tool", mask(text), [], call_id, failed, archived))
        elif block.kind == "call":
            arguments = copy_tree(block.value if reveal else redact(block.value))
            calls.append(ToolCall(block.id or "", block.name, arguments))
    if len(entries) < len(parsed.blocks) or not entries:
        entries.append(
            TranscriptEntry(*source, parsed.role, mask(text_of(parsed.blocks)), calls, None, False, archived)
        )
    return entries


def preview_of(message: Message) -> str | None:
    """The start of what a person or the assistant wrote, masked and on one line; None for any other message."""
    parsed = parse(message._body)
    if message._summary or not (parsed.role in ("user", "assistant") or is_prompt(parsed)):
        return None
    # Masked before it is cut, since half a credential is no longer recognised.
    text = text_of(parsed.blocks)
    words = " ".join(_masked(text[:_PREVIEW_SOURCE]).split())
    if len(text) > _PREVIEW_SOURCE and len(words) < _PREVIEW_SOURCE // 4:
        # Blanks or masks have brought the end of the source, where a credential may be cut, close to the start.
        words = " ".join(_masked(text).split())
    return words[: _PREVIEW - 1] + "…" if len(words) > _PREVIEW else words or None
