"""Codex rollouts."""

from collections import Counter
from typing import Any

from tlstore.errors import InvalidInput
from tlstore.model.codec import digest
from tlstore.transfer.foreign.conversation import Conversation, moment, text_in
from tlstore.transfer.job import Job


def recognises(entry: dict[str, Any]) -> bool:
    kinds = ("session_meta", "response_item", "event_msg", "turn_context")
    return entry.get("type") in kinds and isinstance(entry.get("payload"), dict)


class Reader:
    """Each `response_item` is a message. The events that repeat them for the screen are left out."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._conversation: Conversation | None = None
        self._timestamp: str | None = None
        self._seen: Counter[str] = Counter()

    def feed(self, line: int, entry: dict[str, Any]) -> None:
        kind, payload, conversation = text_in(entry, "type"), entry.get("payload"), self._conversation
        if kind is None or not isinstance(payload, dict):
            raise InvalidInput("not a Codex entry: it needs a type and a payload")
        if conversation is None:
            if kind != "session_meta":
                raise InvalidInput("no session_meta line before this one says which session it belongs to")
            self._start(line, entry, payload)
        elif kind == "response_item":
            conversation.add(self._id(entry, payload), payload, moment(entry.get("timestamp")))
        elif kind == "turn_context":
            conversation.model = text_in(payload, "model") or conversation.model
        elif isinstance(info := payload.get("info"), dict) and isinstance(info.get("last_token_usage"), dict):
            # The event is repeated while nothing is spent, and then its running total stays the same.
            conversation.count(
                digest(info).hex(), conversation.model, info["last_token_usage"], moment(entry.get("timestamp"))
            )
        else:
            self._job.leave_out(line, f"{kind:.40} entry", harmless=True)

    def _start(self, line: int, entry: dict[str, Any], meta: dict[str, Any]) -> None:
        conversation = self._conversation = Conversation(self._job, "codex", text_in(meta, "id") or "", line)
        conversation.started_at = moment(meta.get("timestamp")) or moment(entry.get("timestamp"))
        conversation.note("cwd", text_in(meta, "cwd"))
        instructions = text_in(meta.get("base_instructions"), "text") or text_in(meta, "instructions")
        conversation.note("instructions", instructions)

    def _id(self, entry: dict[str, Any], item: dict[str, Any]) -> str:
        """Items have no ids. Their time and content make one that a lost line does not shift."""
        timestamp = text_in(entry, "timestamp")
        if timestamp != self._timestamp:
            self._timestamp, self._seen = timestamp, Counter()
        name = digest([timestamp, item]).hex()[:24]
        self._seen[name] += 1
        return f"{name}.{self._seen[name]}"

    def finish(self) -> None:
        if self._conversation is not None:
            self._conversation.finish()
