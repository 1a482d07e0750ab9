"""The prompts that a person types while Claude Code is working."""

from dataclasses import dataclass
from typing import Any

from tlstore.model import dialects
from tlstore.model.codec import digest
from tlstore.transfer.foreign._fields import moment, text_in


def as_message(content: object) -> dict[str, Any] | None:
    return {"role": "user", "content": content} if content and isinstance(content, str | list) else None


def attached_prompt(entry: dict[str, Any]) -> dict[str, Any] | None:
    """The message that an attachment entry holds, if a person typed it."""
    attachment = entry.get("attachment")
    if not isinstance(attachment, dict) or attachment.get("type") != "queued_command":
        return None
    return as_message(attachment.get("prompt")) if attachment.get("commandMode", "prompt") == "prompt" else None


@dataclass(eq=False)
class Prompt:
    id: str
    message: dict[str, Any]
    text: str
    at: float | None
    is_written: bool = False


class Queue:
    """Some versions record such a prompt only as `enqueue` and `remove`. Others also write it as a line of its own."""

    def __init__(self) -> None:
        self._waiting: list[Prompt] = []
        self._removed: list[Prompt] = []

    def apply(self, entry: dict[str, Any]) -> None:
        operation, message = entry.get("operation"), as_message(entry.get("content"))
        text = "" if message is None else dialects.text(message)
        if operation == "enqueue":
            id = digest([entry.get("timestamp"), message]).hex()
            is_typed = message is not None and not text.startswith("<task-notification>")
            self._waiting.append(Prompt(id, message or {}, text, moment(entry.get("timestamp")), not is_typed))
        elif operation == "popAll":
            self._waiting.clear()
        elif prompt := next((each for each in self._waiting if message is None or each.text == text), None):
            self._waiting.remove(prompt)
            if operation == "remove" and (text_in(entry, "reason") or "absorbed").startswith("absorbed"):
                self._removed.append(prompt)

    def written(self, message: dict[str, Any]) -> None:
        """Note a user message that has a line of its own."""
        if unwritten := [each for each in self._removed + self._waiting if not each.is_written]:
            text = dialects.text(message)
            if prompt := next((each for each in unwritten if each.text == text), None):
                prompt.is_written = True

    def absorbed(self) -> list[Prompt]:
        """The prompts with no line of their own that the next response has seen."""
        prompts, self._removed = self._removed, []
        return [prompt for prompt in prompts if not prompt.is_written]
