"""The two views of a transcript: the model's, and a person's."""

import enum
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from tlstore._fastmerge import bodies, copy_tree
from tlstore.model import ansi, dialects
from tlstore.model.dialects import ToolCall, views
from tlstore.model.dialects.base import joined, text_of
from tlstore.model.dialects.parsing import parse
from tlstore.model.message import Body, Message
from tlstore.model.redaction import redact, redact_text
from tlstore.model.repair import repair

_PREVIEW, _PREVIEW_SOURCE = 160, 4096


class TurnOutcome(enum.StrEnum):
    """How a turn ended."""

    SUCCESS = "success"
    ERROR = "error"
    CANCELLED = "cancelled"


class TranscriptEntry(NamedTuple):
    """One message as a person sees it, with credentials masked and no provider payload."""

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


def entry_for(message: Message) -> TranscriptEntry:
    parsed = parse(message._body)
    results = views.results_in(parsed)
    text = joined(result.text for result in results) if parsed.role == "tool" else text_of(parsed.blocks)
    return TranscriptEntry(
        message.id,
        message.turn_id,
        message.created_at,
        parsed.role,
        ansi.without_colours(redact_text(text)),
        [ToolCall(call.id, call.name, copy_tree(redact(call.arguments))) for call in views.calls_in(parsed)],
        results[0].call_id if results else None,
        any(result.is_error for result in results),
        message.archived,
    )


def entries_for(message: Message, *, reveal: bool = False) -> list[TranscriptEntry]:
    return [entry_for(message)]


def preview_of(message: Message) -> str | None:
    """The start of what a person or the assistant wrote, masked and on one line; None for any other message."""
    parsed = parse(message._body)
    if parsed.role not in ("user", "assistant"):
        return None
    # Masked before it is cut, since half a credential is no longer recognised.
    words = " ".join(redact_text(text_of(parsed.blocks)[:_PREVIEW_SOURCE]).split())
    return words[: _PREVIEW - 1] + "…" if len(words) > _PREVIEW else words or None


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    if isinstance(value, dict):
        return {_without_surrogates(key): _without_surrogates(item) for key, item in value.items()}
    return [_without_surrogates(item) for item in value] if isinstance(value, list) else value


def repaired(messages: list[Message], held: Collection[str]) -> list[Body]:
    """The active messages as a provider accepts them. The bodies are private: copy them for a caller."""
    return repair(bodies(messages, _without_surrogates), held)


def window(newest_first: Iterable[Message], oldest_first: Iterable[Message], limit: int) -> list[Message]:
    """The last `limit` messages, widened back to a real user message, after the leading instructions."""
    tail: list[Message] = []
    for message in newest_first if limit else ():
        tail.append(message)
        if len(tail) >= limit and dialects.is_user_turn(message._body):
            break
    leading = []
    for message in oldest_first:
        if tail and message.position >= tail[-1].position:
            break
        if not (message._summary or dialects.is_instruction(message._body)):
            break
        leading.append(message)
    return leading + tail[::-1]
