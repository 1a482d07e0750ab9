"""The public names of a person's view. They are apart from `history`, so that naming them loads no dialect."""

import enum
from typing import Any, NamedTuple, TypeVar, cast

_T = TypeVar("_T")


class ToolCall(NamedTuple):
    """A model's call of a tool, in one shape for every dialect."""

    id: str
    name: str
    arguments: Any


class Attachment(NamedTuple):
    """An image, document, audio or video. `size` is in bytes, or None if the message holds only a link or a file id."""

    kind: str
    media_type: str | None
    name: str | None
    size: int | None
    url: str | None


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
    attachments: list[Attachment] = []  # noqa: RUF012
    reasoning: str = ""  # as much of it as a person can read
    is_summary: bool = False
    placeholder: str = ""  # what stands for a message that has nothing else to show, such as "[web_search_call]"


def mask(value: _T, *, partial: bool = False) -> _T:
    """Text or a JSON value with credentials masked, as `transcript` masks them: for a title, a draft or a question.

    With `partial` the text is still being written, so an end that may become a credential is replaced by "…".
    """
    from tlstore.model.history import masked_for_display
    from tlstore.model.redaction import redact

    return cast(_T, masked_for_display(value, partial)) if isinstance(value, str) else redact(value)
