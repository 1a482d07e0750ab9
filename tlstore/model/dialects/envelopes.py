"""The records in which frameworks wrap a provider's message: Claude's transcript entries and ADK's events."""

from collections.abc import Callable
from typing import Any

from tlstore.model.dialects.base import Node, field, omit, sequence


def message_field(body: object) -> str | None:
    """The field that holds an envelope's message."""
    if not isinstance(body, dict) or body.get("role") is not None:
        return None
    if body.get("type") in ("user", "assistant") and isinstance(body.get("message"), dict):
        return "message"
    return "content" if "author" in body and isinstance(body.get("content"), dict) else None


def without_output_copy(body: Node) -> Node:
    """A Claude entry keeps a second, structured copy of a tool's output beside the message."""
    return omit(body, "toolUseResult", "tool_use_result") if message_field(body) == "message" else body


def with_repeated_entries(body: Node, edit: Callable[[Node], Any]) -> Node:
    """Apply `edit` to the child agent's entries that a Claude progress entry repeats."""
    if body.get("type") != "progress" or not isinstance(body.get("data"), dict):
        return body
    data = dict(body["data"])
    if message_field(data.get("message")):
        data["message"] = edit(data["message"])
    if entries := sequence(data, "normalizedMessages"):
        data["normalizedMessages"] = [edit(entry) if message_field(entry) else entry for entry in entries]
    return body if data == body["data"] else {**body, "data": data}


def state_change(body: Node) -> Any:
    """What an ADK event changes in its session's state, which may be nothing; None for any other body."""
    is_event = "invocation_id" in body and isinstance(body.get("actions"), dict)
    return field(body["actions"], "state_delta") or {} if is_event else None
