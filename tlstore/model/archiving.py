"""Staging a rewrite in a snapshot's list of messages."""

from collections.abc import Collection
from typing import NamedTuple

from tlstore._fastmerge import bodies
from tlstore.errors import InvalidInput, NotFound
from tlstore.model import dialects
from tlstore.model.dialects.parsing import parse
from tlstore.model.message import STAGED, Message, MessageLike
from tlstore.model.repair import safe_cut

_OPENING = "[Earlier messages are not shown.]"


def is_archivable(message: Message) -> bool:
    """Instructions stay in the context, but an earlier summary goes whatever its role."""
    return not message._archived and bool(message._summary or not dialects.is_instruction(message._body))


def _needs_opening(last_covered: Message, first_kept: Message | None) -> bool:
    """Whether the model's message would come first, now or once it replies, for a provider that refuses that."""
    parsed = parse((first_kept or last_covered)._body)
    return parsed.dialect.starts_with_user and (parsed.role == "assistant") == (first_kept is not None)


def archive(
    messages: list[Message], through: str, summary: str | MessageLike | None, held: Collection[str]
) -> list[Message]:
    last = next((index for index, message in enumerate(messages) if message.id == through), None)
    if last is None:
        raise NotFound(f"the snapshot has no message {through!r}")
    active = [index for index, message in enumerate(messages) if not message._archived]
    history = bodies(messages)
    cut = safe_cut(history, sum(index <= last for index in active), held)
    covered = [index for index in active[:cut] if is_archivable(messages[index])]
    if not covered:
        raise InvalidInput(
            f"nothing up to message {through!r} can be archived: "
            "it is all instructions, archived messages or an unfinished call group"
        )
    staged = messages[:]
    for index in covered:
        staged[index] = messages[index]._with(archived=STAGED)
    kept = (messages[index] for index in active[cut:] if is_archivable(messages[index]))
    if summary is None and _needs_opening(messages[covered[-1]], next(kept, None)):
        summary = _OPENING
    if summary is not None:
        if isinstance(summary, str):
            summary = dialects.summary_message(summary, reversed(history))
        message = summary if isinstance(summary, Message) else Message(summary)
        staged.insert(covered[-1] + 1, message._with(summary=STAGED, archived=0))
    return staged


class ArchiveRequest(NamedTuple):
    """An answered `archive_context` call. Its key includes the result's id, since call ids get reused."""

    call_id: str
    place: int
    key: str
    failed: bool


def archive_requests(messages: list[Message]) -> list[ArchiveRequest]:
    names: dict[str, str] = {}
    requests = []
    for index, message in enumerate(messages):
        if not message._archived:
            names.update((call.id, call.name) for call in dialects.tool_calls(message._body))
            for result in dialects.tool_results(message._body):
                if names.pop(result.call_id, None) == "archive_context":
                    key = f"{message.id} {result.call_id}"
                    requests.append(ArchiveRequest(result.call_id, index, key, result.is_error))
    return requests


def archive_request(messages: list[Message], call_id: str) -> ArchiveRequest:
    for request in reversed(archive_requests(messages)):
        if request.call_id == call_id:
            return request
    raise NotFound(f"the snapshot has no answered archive_context call {call_id!r}")


def reject(messages: list[Message], call_id: str, reason: str) -> list[Message]:
    index = archive_request(messages, call_id).place
    rejected = Message(dialects.with_error_result(messages[index]._body, call_id, reason))
    return [*messages[:index], messages[index]._with(content=rejected), *messages[index + 1 :]]
