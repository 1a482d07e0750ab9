"""Naming the conversations that are not imported, so that none is half read or passed over in silence."""

from typing import Any

from tlstore.errors import Unsupported
from tlstore.model.dialects.base import sequence

_SPEAKER_KEYS = frozenset(("role", "author", "sender", "speaker", "from"))
_SPEECH_KEYS = frozenset(("content", "text", "parts", "value", "message"))
# How much of an entry is searched for something like a message.
_DEPTH, _WIDTH = 6, 30


class OtherKind(Unsupported):
    """A file holds a conversation, or a log of one, in a form that is not imported."""

    def __init__(self, name: str) -> None:
        super().__init__(f"it seems to be {name}, which tlstore does not import")


def _has(entry: object, *keys: str) -> bool:
    return isinstance(entry, dict) and all(key in entry for key in keys)


def _name(entry: dict[str, Any]) -> str | None:
    kind, message = entry.get("type"), entry.get("message")
    first = next(iter(sequence(entry, "messages")), None)
    signs = {
        "a pi session": (kind == "session" and _has(entry, "id", "cwd"))
        or (kind == "message" and _has(message, "role") and "role" not in entry),
        "a Qwen Code chat": _has(entry, "sessionId", "uuid") and _has(message, "parts"),
        "a Gemini CLI session": _has(entry, "sessionId", "projectHash") or kind == "gemini",
        "a Gemini CLI prompt log": _has(entry, "sessionId", "messageId", "message") and isinstance(message, str),
        "an opencode session": _has(first, "info", "parts") or _has(entry, "info", "parts") or "sessionID" in entry,
        "a Claude Code side log of model calls": entry.get("agentId") == "model-calls",
        "Claude Code's prompt history": _has(entry, "display", "project", "timestamp"),
        "Claude Code's streamed output": _has(entry, "session_id") and kind in ("system", "user", "assistant"),
        "Codex's prompt history": entry.keys() == {"session_id", "ts", "text"},
        "the output of `codex exec --json`": kind == "thread.started",
        "an early Codex rollout, with no session_meta": "record_type" in entry
        or entry.keys() - {"git"} == {"id", "timestamp", "instructions"},
        "a Copilot CLI session": kind == "session.start",
        "a claude.ai export": "chat_messages" in entry,
        "an ADK session as JSON": "events" in entry and ("app_name" in entry or "appName" in entry),
        "a list of LangChain's `messages_to_dict`": kind in ("human", "ai", "system")
        and _has(entry.get("data"), "content"),
        "a ShareGPT data set": _has(next(iter(sequence(entry, "conversations")), None), "from", "value"),
    }
    return next((name for name, fits in signs.items() if fits), None)


def _holds_speech(value: object, depth: int = _DEPTH) -> bool:
    if isinstance(value, dict):
        is_labelled = value.get("type") in ("user", "assistant", "human", "ai") or value.keys() & _SPEAKER_KEYS
        if is_labelled and value.keys() & _SPEECH_KEYS:
            return True
        value = list(value.values())
    return isinstance(value, list) and depth > 0 and any(_holds_speech(each, depth - 1) for each in value[:_WIDTH])


def refuse_known(entry: dict[str, Any]) -> None:
    """Raise `OtherKind` if an entry has the marks of a program whose files are not imported."""
    if (name := _name(entry)) is not None:
        raise OtherKind(name)


def refuse_any(entry: object) -> None:
    """Raise `OtherKind` if an entry that no reader takes has anything like a message in it."""
    if isinstance(entry, dict):
        refuse_known(entry)
    if _has(entry, "type", "sessionId", "uuid") or _has(entry, "type", "payload", "timestamp"):
        raise OtherKind("a Claude Code or Codex transcript that is not one entry a line")
    if _holds_speech(entry):
        raise OtherKind("a conversation in another program's format")
