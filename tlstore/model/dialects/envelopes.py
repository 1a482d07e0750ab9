"""The records in which frameworks wrap a message: Claude's entries, ADK's events and LangChain's `messages_to_dict`."""

from collections.abc import Callable
from typing import Any

from tlstore.model.dialects.base import Node, field, omit, sequence, string

Path = tuple[str, ...]

_CLAUDE, _ADK, _LANGCHAIN = ("message",), ("content",), ("data",)
_ADK_SUMMARY = ("actions", "compaction", "compacted_content")
# Claude adds kinds of entry often. Nearly all have one of these keys.
_CLAUDE_KEYS = ("uuid", "sessionId", "leafUuid", "messageId", "agentId")
_CLAUDE_TYPES = (
    "agent_metadata", "ai-title", "attachment", "custom-title", "file-history-snapshot", "last-prompt", "progress",
    "queue-operation", "summary", "tag",
)  # fmt: skip


def path_to_message(body: object) -> Path:
    """The keys that lead to an envelope's message; none for any other body."""
    if not isinstance(body, dict) or body.get("role") is not None:
        return ()
    if body.get("type") in ("user", "assistant") and isinstance(body.get("message"), dict):
        return _CLAUDE
    if "author" in body:
        if isinstance(body.get("content"), dict):
            return _ADK
        if isinstance(field(field(body.get("actions"), "compaction"), "compacted_content"), dict):
            return _ADK_SUMMARY
    return _LANGCHAIN if "type" in body and string(body.get("data"), "type") == (body["type"] or 0) else ()


def with_message(body: Node, path: Path, message: Node) -> Node:
    return {**body, path[0]: with_message(body[path[0]], path[1:], message)} if path else message


def wrapped_like(body: Node, message: Node) -> Node:
    """A message from the client, in the kind of envelope that `body` has."""
    path = path_to_message(body)
    if path == _CLAUDE:
        return {"type": "user", "message": message}
    if path == _LANGCHAIN:
        return {"type": message.get("type"), "data": message}
    if path:
        return {**{key: body[key] for key in ("author", "invocation_id", "branch") if key in body}, "content": message}
    return message


def is_bookkeeping(body: Node) -> bool:
    """Whether this is a framework's own record, which holds no message for the model."""
    if body.get("role") is not None:
        return False
    if "author" in body:
        return body.get("content") is None and ("invocation_id" in body or "actions" in body)
    label = string(body, "type")
    return label in _CLAUDE_TYPES or (label is not None and any(key in body for key in _CLAUDE_KEYS))


def transcription(body: Node) -> str | None:
    """What was said aloud in an ADK event of a live session."""
    if "author" not in body:
        return None
    return string(body.get("input_transcription"), "text") or string(body.get("output_transcription"), "text")


def open_ended_calls(body: Node) -> list[Any]:
    """The ids of an ADK event's long-running calls, which may get any number of results at any time."""
    return sequence(body, "long_running_tool_ids")


def without_output_copy(body: Node) -> Node:
    """A Claude entry keeps a second, structured copy of a tool's output beside the message."""
    return omit(body, "toolUseResult", "tool_use_result") if path_to_message(body) == _CLAUDE else body


def with_repeated_entries(body: Node, edit: Callable[[Node], Any]) -> Node:
    """Apply `edit` to the child agent's entries that a Claude progress entry repeats."""
    if body.get("type") != "progress" or not isinstance(body.get("data"), dict):
        return body
    data = dict(body["data"])
    if path_to_message(data.get("message")):
        data["message"] = edit(data["message"])
    if entries := sequence(data, "normalizedMessages"):
        data["normalizedMessages"] = [edit(entry) if path_to_message(entry) else entry for entry in entries]
    return body if data == body["data"] else {**body, "data": data}


def state_change(body: Node) -> Any:
    """What an ADK event changes in its session's state, which may be nothing; None for any other body."""
    is_event = "invocation_id" in body and isinstance(body.get("actions"), dict)
    return field(body["actions"], "state_delta") or {} if is_event else None
