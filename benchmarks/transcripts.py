"""The text of some chat messages as a Claude Code transcript and as a Codex rollout."""

import json
import uuid
from datetime import UTC, datetime


def _turns(messages):
    for number, message in enumerate(messages):
        at = datetime.fromtimestamp(1_750_000_000 + number, UTC).isoformat()
        yield number, at, "assistant" if message["role"] == "assistant" else "user", str(message.get("content"))


def _claude_code(messages):
    parent = None
    for number, at, role, text in _turns(messages):
        id, body = str(uuid.uuid5(uuid.NAMESPACE_OID, at)), {"role": role, "content": [{"type": "text", "text": text}]}
        if role == "assistant":
            body |= {"id": f"msg_{number}", "model": "model", "usage": {"input_tokens": number, "output_tokens": 9}}
        place = {"sessionId": "claude", "uuid": id, "parentUuid": parent, "cwd": "/app", "gitBranch": "main"}
        yield place | {"type": role, "timestamp": at, "message": body}
        parent = id


def _codex(messages):
    yield {"type": "session_meta", "payload": {"id": "codex"}}
    for number, at, role, text in _turns(messages):
        part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
        yield {
            "timestamp": at,
            "type": "response_item",
            "payload": {"type": "message", "role": role, "content": [part]},
        }
        if role == "assistant":
            info = {"total_token_usage": {"input_tokens": 9 * number}, "last_token_usage": {"input_tokens": 9}}
            yield {"timestamp": at, "type": "event_msg", "payload": {"type": "token_count", "info": info}}


def write(folder, messages):
    """Write `claude.jsonl` and `codex.jsonl`."""
    for name, entries in (("claude.jsonl", _claude_code), ("codex.jsonl", _codex)):
        with open(folder / name, "w", encoding="utf-8") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in entries(messages))
