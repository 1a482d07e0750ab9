"""Naming the conversations that are not imported, so that none is half read or passed over in silence."""

import os
import re
from typing import Any

from tlstore.errors import Unsupported
from tlstore.model.dialects.base import sequence

_SPEAKER_KEYS = frozenset(("role", "author", "sender", "speaker", "from"))
_SPEECH_KEYS = frozenset(("content", "text", "parts", "value", "message"))
# How much of an entry is searched for something like a message.
_DEPTH, _WIDTH = 6, 30
# Where a program's home has its transcripts. The rest is settings, caches, plugins and copies of the user's files.
_HOMES = {".claude": ("Claude Code", {"projects"}), ".codex": ("Codex", {"sessions", "archived_sessions"})}
UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"


class OtherKind(Unsupported):
    """A file holds a conversation, or a log of one, in a form that is not imported."""

    def __init__(self, name: str) -> None:
        super().__init__(f"it seems to be {name}, which tlstore does not import")


class SideFile(OtherKind):
    """A file that a program keeps beside the conversations that are imported. It adds nothing to them."""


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
        "Claude Code's streamed output": _has(entry, "session_id") and kind in ("system", "user", "assistant"),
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


def is_model_call(entry: dict[str, Any]) -> bool:
    """Whether an entry logs a call that Claude Code made for itself, such as for a summary."""
    return entry.get("agentId") == "model-calls"


def _side_name(entry: dict[str, Any]) -> str | None:
    signs = {
        "a Claude Code side log of model calls": is_model_call(entry),
        "the journal of a Claude Code workflow": _has(entry, "type", "key", "agentId") and "sessionId" not in entry,
        "Claude Code's prompt history": _has(entry, "display", "project", "timestamp"),
        "Codex's prompt history": entry.keys() == {"session_id", "ts", "text"},
        "Codex's index of thread names": _has(entry, "id", "thread_name", "updated_at"),
        "ChatGPT's log of compared answers": _has(entry, "conversation_id", "user_id", "input", "output"),
    }
    return next((name for name, fits in signs.items() if fits), None)


def side_files(folder: str, names: list[str]) -> dict[str, str]:
    """Of the names in a folder, those that are no conversations whatever they hold, and what they are."""
    name = os.path.basename(os.path.abspath(folder))
    if name in _HOMES and not _HOMES[name][1].isdisjoint(names):
        program, kept = _HOMES[name]
        return {each: f"{program}'s own data, not its transcripts" for each in names if each not in kept}
    if "tool-results" in names and re.fullmatch(UUID, name):
        return {"tool-results": "tool output that Claude Code saved beside a transcript"}
    return {}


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
    if (name := _side_name(entry)) is not None:
        raise SideFile(name)


def refuse_any(entry: object) -> None:
    """Raise `OtherKind` if an entry that no reader takes has anything like a message in it."""
    if isinstance(entry, dict):
        refuse_known(entry)
    if _has(entry, "type", "sessionId", "uuid") or _has(entry, "type", "payload", "timestamp"):
        raise OtherKind("a Claude Code or Codex transcript that is not one entry a line")
    if _holds_speech(entry):
        raise OtherKind("a conversation in another program's format")
