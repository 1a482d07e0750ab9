"""Another program's conversation on its way into the store."""

import re
import time
from typing import Any

from tlstore.errors import Conflict, InvalidInput
from tlstore.model import codec, dialects
from tlstore.model.limits import ID_BYTES, TITLE_CHARACTERS, check_id, check_key
from tlstore.model.message import Encoded, encode_dated
from tlstore.model.redaction import redact_text
from tlstore.transfer.foreign import ingest
from tlstore.transfer.job import Job
from tlstore.transfer.spool import BATCH_BYTES, ITEM_OVERHEAD

_OPENING_CHARACTERS = 80
# A slash command with words for the model. Those that Claude Code handles itself start with their name.
_COMMAND = re.compile(
    r"<command-message>[^<]*</command-message>\s*<command-name>([^<]*)</command-name>\s*<command-args>([^<].*)",
    re.DOTALL,
)


def opening(body: dict[str, Any]) -> str | None:
    """A title from the first words of a person's message. Tools wrap what they add in tags."""
    if not dialects.is_user_turn(body):
        return None
    text = dialects.text(body).rpartition("</image>")[2].lstrip()
    if command := _COMMAND.match(text):
        text = " ".join(command.groups()).partition("</command-args>")[0]
    elif text.startswith(("<", "# AGENTS.md", "[Request interrupted")):
        return None
    # Masked before it is cut, since half a credential is no longer recognised.
    words = " ".join(redact_text(text[:TITLE_CHARACTERS]).split())
    return words[: _OPENING_CHARACTERS - 1] + "…" if len(words) > _OPENING_CHARACTERS else words or None


class Conversation:
    """Gathers messages, and stores them a batch at a time. End with `finish`.

    If its id belongs to a different conversation it takes `spare_id`, or else is reported and stores no more.
    """

    def __init__(
        self,
        job: Job,
        origin: str,
        id: str,
        line: int | None,
        *,
        parent_id: str | None = None,
        numbered: bool = False,
        spare_id: str | None = None,
    ) -> None:
        self.id = check_id(id)
        self.title: str | None = None
        self.model: str | None = None
        self.started_at: float | None = None
        self.pending_bytes = 0
        self.refused = False
        self._job, self._origin, self._line = job, origin, line
        self._parent_id, self._numbered, self._spare_id = parent_id, numbered, spare_id
        self._opening: str | None = None
        self._metadata: dict[str, bytes] = {}
        self._entries: list[Encoded] = []
        self._usage: dict[str, tuple[str, str | None, bytes, float]] = {}
        self._now = time.time()

    def add(self, id: str, body: object, at: float | None, *, may_title: bool = True) -> None:
        """Raises `InvalidInput` if the message cannot be stored."""
        if self.refused:
            return
        entry = encode_dated(body, id, self._dated(at), self._job.access.policy)
        if entry.body is None:
            return
        self._entries.append(entry)
        self.started_at = self.started_at or at
        if self._opening is None and may_title:
            self._opening = opening(entry.body)
        self.pending_bytes += len(entry.raw) + ITEM_OVERHEAD
        if self.pending_bytes > BATCH_BYTES:
            self.flush()

    def note(self, key: str, value: object) -> None:
        """Keep a value in the session's metadata, unless it has that key already."""
        if value is not None and key not in self._metadata:
            self._metadata |= self._job.access.encode_values({check_key(key): value}, "metadata")

    def count(self, key: str, model: str | None, record: dict[str, Any], at: float | None) -> None:
        """Record usage. A later record under the same key replaces one that is not stored yet."""
        raw = codec.encode(self._job.access.storable(record, "usage"), "usage")
        self._usage[check_id(key, "usage key")] = key, self._text(model, ID_BYTES), raw, self._dated(at)
        self.pending_bytes += len(raw)

    def _dated(self, at: float | None) -> float:
        return at or self.started_at or self._now

    def _text(self, text: str | None, limit: int) -> str | None:
        return None if text is None else self._job.access.filtered_text(text)[:limit]

    def flush(self, *, last: bool = False) -> None:
        usage = list(self._usage.values())
        # The newest record may still be replaced, so it waits.
        self._usage = {} if last or not usage else dict([self._usage.popitem()])
        del usage[len(usage) - len(self._usage) :]
        batch = ingest.Part(
            id=self.id,
            origin=self._origin,
            parent_id=self._parent_id,
            numbered=self._numbered,
            title=self._text(self.title, TITLE_CHARACTERS) or self._opening,
            model=self._text(self.model, ID_BYTES),
            metadata=self._metadata,
            started_at=self.started_at,
            entries=self._entries,
            usage=usage,
        )
        self._entries, self.pending_bytes = [], 0
        if not self.refused:
            self._store(batch)

    def _store(self, batch: ingest.Part) -> None:
        spare_id, self._spare_id = self._spare_id, None
        self._job.flush()
        try:
            created, count = ingest.ingest(self._job.access, batch)
        except (Conflict, InvalidInput) as error:
            if spare_id is not None and type(error) is Conflict:
                self.id = spare_id
                self._store(batch._replace(id=spare_id))
            else:
                self.refuse(error)
            return
        for id in created:
            self._job.stored(id, True, 0)
        if self._parent_id is not None:
            self._job.stored(self._parent_id, False, 0)
        self._job.stored(self.id, False, count)

    def refuse(self, reason: object) -> None:
        """Report the conversation, and store no more of it."""
        self.refused = True
        self._job.leave_out(self._line, f"session {self.id!r} was left out: {reason}")

    def finish(self) -> None:
        self.flush(last=True)
        if not self.refused and (title := self._text(self.title, TITLE_CHARACTERS)):
            ingest.retitle(self._job.access, self.id, title)
