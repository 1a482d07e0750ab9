"""Plain provider messages: a list of them, one a line, or objects that each hold a list or a ChatGPT tree."""

import contextlib
import os
from collections.abc import Iterable
from itertools import islice
from typing import Any

from tlstore.errors import InvalidInput, Unsupported
from tlstore.model.codec import digest
from tlstore.model.dialects import is_message, parsing
from tlstore.model.limits import MESSAGE_BYTES
from tlstore.transfer.foreign import chatgpt, other_kinds
from tlstore.transfer.foreign._fields import moment, text_in
from tlstore.transfer.foreign.conversation import Conversation
from tlstore.transfer.job import Job
from tlstore.transfer.scanning import Scanner, parse
from tlstore.transfer.spool import ITEM_OVERHEAD, Spool

_LIST_KEYS = ("messages", "items", "contents", "input")
_SAMPLE = 8


def _is_message(item: object) -> bool:
    return isinstance(item, dict) and is_message(item)


def _is_readable(item: object) -> bool:
    """Whether views and search would find what a message says. Other programs' records can have a role too."""
    if not isinstance(item, dict):
        return False
    parsed = parsing.parse(item)
    if parsed.role is not None and not parsed.message.keys().isdisjoint(("content", "parts")):
        return True
    return parsed.dialect is not parsing.UNKNOWN and (item.get("type") != "message" or "role" in item)


def _sample(items: object) -> list[Any]:
    """The first items of a list, leaving out those that are not JSON."""
    if not isinstance(items, Spool):
        return items[:_SAMPLE] if isinstance(items, list) else []
    found = []
    for _, raw in islice(items, _SAMPLE):
        with contextlib.suppress(InvalidInput):
            found.append(parse(raw))
    return found


def _list_key(entry: dict[str, Any]) -> str | None:
    """The key under which an object holds a conversation."""
    if _is_message(entry):
        return None
    for key in _LIST_KEYS:
        if isinstance(entry.get(key), list | Spool):
            items = _sample(entry[key])
            if any(map(_is_readable, items)) or (key == "messages" and not items):
                return key
    return None


def recognises(entry: dict[str, Any]) -> bool:
    """Raises `OtherKind` for another program's conversation, even if some of it could pass for messages."""
    if chatgpt.recognises(entry) or (_is_message(entry) and _is_readable(entry)):
        return True
    if (key := _list_key(entry)) is None:
        other_kinds.refuse_any(_sampled(entry))
    elif not (items := _sample(entry[key])) or not all(map(_is_readable, items)):
        other_kinds.refuse_known(_sampled(entry))
    return key is not None


def _sampled(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: _sample(value) if isinstance(value, Spool) else value for key, value in entry.items()}


def scan_object(scanner: Scanner, entry: dict[str, Any]) -> None:
    """Read an object into `entry`, with any list that may be a conversation as a `Spool` of lines and JSON."""
    size = 0
    for _ in scanner.elements():
        key = scanner.key()
        if key in _LIST_KEYS and scanner.peek() == b"[" and not _is_message(entry):
            spool = entry[key] = Spool[tuple[int, bytes]]()
            for _ in scanner.elements():
                line, raw = scanner.line, scanner.value()
                spool.add((line, raw), len(raw))
        else:
            raw = scanner.value()
            size += len(key) + len(raw) + ITEM_OVERHEAD
            if size > MESSAGE_BYTES:
                raise InvalidInput(f"the object is larger than the limit of {MESSAGE_BYTES >> 20} MiB")
            entry[key] = parse(raw)


def discard(entry: dict[str, Any]) -> None:
    for value in entry.values():
        if type(value) is Spool:
            value.close()


def _time_of(entry: object) -> float | None:
    if not isinstance(entry, dict) or not ("created_at" in entry or "timestamp" in entry):
        return None
    return moment(entry.get("created_at")) or moment(entry.get("timestamp"))


class Reader:
    """A message's id is its place in its list. A conversation with no id is named after the file."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._ordinal = 0
        self._loose: Conversation | None = None
        self._loose_count = 0

    def _start(self, line: int, id: object) -> Conversation:
        self._ordinal += 1
        if isinstance(id, str) or type(id) is int:
            return Conversation(self._job, "messages", str(id), line, numbered=True)
        path = self._job.path
        stem = "stdin" if path == "-" else os.path.splitext(os.path.basename(path))[0]
        name = stem if self._ordinal == 1 else f"{stem}#{self._ordinal}"
        spare = f"{name}~{digest(os.path.realpath(path)).hex()[:8]}"
        return Conversation(self._job, "messages", name, line, numbered=True, spare_id=spare)

    def lost(self) -> None:
        """Count an unreadable entry, so that later ones keep their names once it is mended."""
        if self._loose is None:
            self._ordinal += 1
        else:
            self._loose_count += 1

    def feed(self, line: int, entry: dict[str, Any]) -> None:
        if chatgpt.recognises(entry):
            self._ordinal += 1
            chatgpt.read(self._job, line, entry)
        elif (key := _list_key(entry)) is not None:
            self._conversation(line, entry, key)
        elif not _is_message(entry) and (self._loose is None or not ("type" in entry or _is_readable(entry))):
            self.lost()
            raise InvalidInput('neither a message nor an object with a "messages" list')
        else:
            if self._loose is None:
                self._loose_count, self._ordinal = self._ordinal, 0
                self._loose = self._start(line, None)
            self._loose_count += 1
            self._loose.add(f"m{self._loose_count}", entry, _time_of(entry))

    def _conversation(self, line: int, entry: dict[str, Any], key: str) -> None:
        conversation, items = self._start(line, entry.get("id")), entry[key]
        conversation.title, conversation.model = text_in(entry, "title"), text_in(entry, "model")
        conversation.started_at = _time_of(entry)
        for name, value in entry.items():
            if name not in (key, "id", "title", "model"):
                with self._job.at(line):
                    conversation.note(name, [parse(raw) for _, raw in value] if isinstance(value, Spool) else value)
        placed: Iterable[tuple[int, Any]] = items if isinstance(items, Spool) else ((line, item) for item in items)
        for number, (place, item) in enumerate(placed, 1):
            try:
                body = parse(item) if isinstance(item, bytes) else item
                conversation.add(f"m{number}", body, _time_of(body))
            except InvalidInput as error:
                self._job.leave_out(place, f"message {number} of {conversation.id!r}: {error}")
        conversation.finish()

    def finish(self) -> None:
        if self._loose is not None:
            self._loose.finish()
        self._loose, self._loose_count = None, 0

    def read_document(self, scanner: Scanner) -> None:
        """Read JSON that is not laid out by lines. Raises `Unsupported` if it holds no conversation."""
        try:
            while (start := scanner.peek()) in (b"[", b"{"):
                if start == b"[":
                    self._read_list(scanner)
                else:
                    self._read_object(scanner)
            if start:
                raise InvalidInput("invalid JSON (expected a list or an object)")
        except InvalidInput as error:
            if not self._ordinal:
                raise InvalidInput(f"line {scanner.line}: {error}") from None
            self._job.leave_out(scanner.line, f"{error}; nothing after it was read")
        self.finish()

    def _require_known(self, line: int, entry: object) -> None:
        if not self._ordinal and not (isinstance(entry, dict) and recognises(entry)):
            other_kinds.refuse_any(entry)
            raise Unsupported("JSON that holds no provider messages; a transcript or an export needs one entry a line")

    def _read_list(self, scanner: Scanner) -> None:
        for _ in scanner.elements():
            line, raw = scanner.line, scanner.value()
            try:
                item = parse(raw)
                self._require_known(line, item)
                if not isinstance(item, dict):
                    raise InvalidInput(f"a message is a JSON object, not {type(item).__name__}")
            except InvalidInput as error:
                if not self._ordinal and not raw.startswith(b"{"):
                    raise
                self.lost()
                self._job.leave_out(line, error)
                continue
            with self._job.at(line):
                self.feed(line, item)
        self.finish()

    def _read_object(self, scanner: Scanner) -> None:
        line, entry = scanner.line, dict[str, Any]()
        try:
            scan_object(scanner, entry)
            self._require_known(line, entry)
            with self._job.at(line):
                self.feed(line, entry)
        finally:
            discard(entry)
