"""What a scrub does to one value: mask the text in it, keep its structure, and note what has to stay."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum
from typing import Any

from tlstore.model import ansi, dialects
from tlstore.model.codec import encode
from tlstore.model.dialects.edits import without_reasoning, without_reasoning_ids
from tlstore.model.dialects.parsing import parse
from tlstore.model.limits import LARGEST_INTEGER
from tlstore.model.redaction import mask_bytes, structure
from tlstore.model.redaction._prefixes import PrefixFinder
from tlstore.model.redaction.exact import ExactText, is_json_document
from tlstore.model.redaction.rule import MASK
from tlstore.model.redaction.structure import Node, Part
from tlstore.model.redaction.text import credential_spans, redact_text
from tlstore.model.redaction.trees import mask_key, redact


class Left(Enum):
    """Why text stays. Each value goes between "the text" and a list of places."""

    LEASED = "is still in leased sessions, so scrub again when their runs end"
    NAME = "is part of an id, a key or a label, which cannot change, in"
    NUMBER = "is part of a number in"
    MEDIA = "is part of the encoding or the address of media in"
    SYNTAX = "is part of JSON's syntax, of base64 or of a mask in"
    SIGNED = "is in a signed block, such as a compaction, that the provider needs unchanged, in"
    TOO_LARGE = "is in a value that masking would take past its size limit, in"
    ENCRYPTED = "may be in an encrypted compaction or encrypted messages of"
    REASONING = "may be in the encrypted reasoning of"
    UNREADABLE = "may be in encrypted, compressed, pickled or otherwise unreadable records of"
    NO_FRAMEWORK = "may be in a framework's records; install the adapter's extra and scrub again, for"
    DAMAGED = "may be in damaged rows (run `tlstore check`) of"


class Embedded(ABC):
    """A part of a decoded record that is not JSON, and that knows where its own text is."""

    @abstractmethod
    def masked(self, masker: "Masker") -> "Embedded":
        """Itself, if nothing changes."""


class Masker:
    """Masks a given text, or without one every credential.

    Each method returns the very object that it was given if nothing changes, and adds to `left` the reasons for
    which it left some of the text. Raises `InvalidInput` for an empty text.
    """

    def __init__(self, text: str | None) -> None:
        self._exact = None if text is None else ExactText(text)
        self._may_be_number = text is not None and not text.strip("0123456789.-+e")
        core = "" if self._exact is None else self._exact.core[:16]
        self._clues = PrefixFinder((core, *structure.SEALED_CLUES, *ansi.SPELLED_CLUES)) if len(core) >= 3 else None
        self.has_text = text is not None
        self.left: list[Left] = []

    def may_matter(self, raw: bytes) -> bool:
        """A quick test of encoded JSON or UTF-8 for the given text, or for ciphertext that could hide it."""
        if self._exact is None or structure.may_be_sealed(raw):
            return True
        return self._exact.may_be_in(raw)

    def which_may_matter(self, raws: list[bytes]) -> list[int]:
        """The indexes of those that `may_matter`. One pass over each rules out most."""
        if self._clues is None:
            return [index for index, raw in enumerate(raws) if self.may_matter(raw)]
        find = self._clues.find
        suspects = [index for index, raw in enumerate(raws) if find(raw.decode("latin-1"), 0) or 0x1B in raw]
        return [index for index in suspects if self.may_matter(raws[index])]

    def has_no_credential(self, body: Any) -> bool:
        """A quick test. `redact` passes over signed text and media, so a body with any needs a closer look."""
        return not _has_opaque(body) and redact(body) is body

    def is_literally_in(self, raw: bytes) -> bool:
        return self._exact is not None and self._exact.encoded in raw

    def holds(self, string: str) -> bool:
        return redact_text(string) is not string if self._exact is None else self._exact.is_in(string)

    def text(self, string: str) -> str:
        masked = redact(string) if self._exact is None else self._exact.masked(string)
        if self.holds(masked):
            self.left.append(Left.SYNTAX)
        return masked

    def shown(self, name: str) -> str:
        """A name as a report may repeat it."""
        return redact_text(name) if self._exact is None else name.replace(self._exact.text, MASK)

    def keep(self, value: Any, reason: Left = Left.NAME) -> Any:
        """Leave a value as it is, and note it if it has the text."""
        if self._is_in(value):
            self.left.append(reason)
        return value

    def _is_in(self, value: Any) -> bool:
        if isinstance(value, str):
            return self.holds(value)
        if isinstance(value, bytes):
            return self.holds(value.decode(errors="replace"))
        if isinstance(value, dict):
            return any(map(self._is_in, [*value, *value.values()])) or bool(self._marked_by_key(value))
        if isinstance(value, list | tuple):
            return any(map(self._is_in, value))
        if isinstance(value, Embedded | mask_bytes.Extension):
            before = len(self.left)
            return self._scalar(value) is not value or len(self.left) > before
        is_number = self._may_be_number and type(value) in (int, float)
        return is_number and self.holds(encode(value, "number", LARGEST_INTEGER).decode())

    def key(self, key: Any) -> Any:
        """One of the user's own keys."""
        if not isinstance(key, str):
            return self.keep(key)
        prefix = structure.framework_prefix(key)
        rest = key[len(prefix) :]
        masked = mask_key(rest) if self._exact is None else self._exact.masked_key(rest)
        return self.keep(key if masked is rest else prefix + masked)

    def value(self, value: Any) -> Any:
        """A user's JSON. Messages and media inside it keep their structure."""
        if isinstance(value, dict):
            if structure.is_message(value):
                return self._whole_message(value)
            if structure.is_block(value) or structure.is_encrypted(value):
                return self._format(value, "")
            return self.entries(value, self.key, self._under_user_key)
        if not isinstance(value, list):
            return self._scalar(value)
        if len(value) == 2 and isinstance(value[0], str) and value[0] in structure.ROLES:
            # LangChain's short form of a message.
            content = self._format(value[1], "content")
            return value if self.keep(value[0]) and content is value[1] else [value[0], content]
        return self._items(value, self.value)

    def _under_user_key(self, key: Any, value: Any) -> Any:
        is_frameworks = isinstance(key, str) and key and structure.framework_prefix(key) == key
        return self._format(value, key) if is_frameworks else self.value(value)

    def entries(self, node: Node, key: Callable[[Any], Any], value: Callable[[Any, Any], Any]) -> Node:
        """A dict with `key(k)` for each key and `value(k, v)` for each value that its key does not mark as secret."""
        secret = self._marked_by_key(node)
        masked, changed = {}, False
        for name, item in node.items():
            new_name, new = key(name), MASK if name in secret else value(name, item)
            masked[new_name] = new
            changed = changed or new is not item or new_name is not name
        return masked if changed else node

    def _marked_by_key(self, node: Node) -> list[str]:
        if self._exact is not None:
            return []
        strings = {key: item for key, item in node.items() if isinstance(key, str) and isinstance(item, str)}
        if (masked := redact(strings)) is strings:
            return []
        pairs = zip(strings.items(), masked.values(), strict=False)
        return [key for (key, item), new in pairs if new == MASK and redact_text(item) != MASK]

    def _items(self, items: list[Any], mask: Callable[[Any], Any]) -> list[Any]:
        given = items
        if self._exact is None:
            # An item can be marked by the one before it, as after `--password`, or by the other half of a pair.
            strings = redact([item if isinstance(item, str) else None for item in items])
            given = [self._pair(item) if new is None else new for item, new in zip(items, strings, strict=True)]
        masked = [mask(item) for item in given]
        return items if all(new is old for new, old in zip(masked, items, strict=True)) else masked

    def _pair(self, item: Any) -> Any:
        is_pair = isinstance(item, list) and len(item) == 2 and isinstance(item[0], str)
        return [item[0], MASK] if is_pair and self._marked_by_key({item[0]: item[1]}) else item

    def _scalar(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, bytes):
            return self.binary(value)
        if isinstance(value, mask_bytes.Extension):
            data = self.binary(bytes(value.data))
            return value if data == value.data else mask_bytes.Extension(value.code, data)
        return value.masked(self) if isinstance(value, Embedded) else self.keep(value, Left.NUMBER)

    def binary(self, raw: bytes) -> bytes:
        """Bytes in no declared format. Text, JSON and msgpack are masked, and anything else stays whole."""
        if (document := mask_bytes.from_msgpack(raw)) is not None:
            masked = self.value(document)
            return raw if masked is document else mask_bytes.to_msgpack(masked)
        if (text := mask_bytes.as_text(raw)) is None:
            if mask_bytes.may_hide_text(raw):
                self.left.append(Left.UNREADABLE)
                return raw
            self.keep(raw, Left.MEDIA)
            return raw
        # Plain text may be in a format that records lengths.
        masked = self.text(text) if is_json_document(text) else self._starred(text)
        return raw if masked == text else masked.encode(errors="surrogatepass")

    def _starred(self, text: str) -> str:
        if self._exact is not None:
            masked: str = self.keep(mask_bytes.starred(text, self._exact.spans(text)), Left.SYNTAX)
            return masked
        return mask_bytes.starred(text, [(a, b) for a, b in credential_spans(text) if text[a:b] != MASK])

    def message(self, body: Node) -> Node | None:
        """A stored message. Signed reasoning that has the text is dropped: None if the message is such an item."""
        if not structure.has_format(body):
            return self.entries(body, self.key, self._under_user_key)
        before = len(self.left)
        masked: Node = self._format(body, "")
        if Left.SIGNED not in self.left[before:] or (kept := _without_reasoning(body)) is body:
            return masked
        first, self.left[before:] = self.left[before:], []
        dropped: Node | None = None if kept is None else self._format(kept, "")
        if self.left[before:].count(Left.SIGNED) < first.count(Left.SIGNED):
            return dropped
        self.left[before:] = first  # It was a compaction, and the reasoning beside it can stay.
        return masked

    def _whole_message(self, body: Node) -> Node:
        """A message inside another value, from which it cannot be removed."""
        masked: Node = self.message(body) or self._format(body, "")
        return masked

    def _format(self, value: Any, holder: str) -> Any:
        """A part of a message, under the key `holder`."""
        if isinstance(value, list):
            return self._items(value, lambda item: self._format(item, holder))
        if not isinstance(value, dict):
            return self._scalar(value)
        if structure.is_encrypted(value):
            self.left.append(Left.ENCRYPTED)
            return value
        if structure.is_encrypted_reasoning(value):
            self.left.append(Left.REASONING)
        masked = self.entries(value, self.field, lambda key, item: self._part(value, key, holder))
        if masked is not value and structure.is_signed(value):
            self.left.append(Left.SIGNED)
            return value
        return masked

    def field(self, key: Any) -> Any:
        """A key where a format or a class has its fields. One that no field could be called is the user's."""
        return self.keep(key) if isinstance(key, str) and structure.is_field_name(key) else self.key(key)

    def _part(self, node: Node, key: Any, holder: str) -> Any:
        value = node[key]
        if not isinstance(key, str) or not structure.is_field_name(key):
            return self.value(value)
        match structure.part_of(node, key, holder):
            case Part.NAME:
                return self.keep(value)
            case Part.MEDIA:
                return self.keep(value, Left.MEDIA)
            case Part.SPEAKER if isinstance(value, str):
                masked = self.text(value)
                return value if masked is value else masked.replace(MASK, MASK.strip("[]"))
            case Part.BY_ID if isinstance(value, dict):
                return self.entries(value, self.keep, lambda _, item: self._format(item, key))
            case Part.RESPONSE if isinstance(value, dict):
                return self.entries(value, self._response_key, self._under_user_key)
            case Part.USER | Part.RESPONSE:
                return self.value(value)
        return self._format(value, key)

    def _response_key(self, key: Any) -> Any:
        return self.keep(key) if key in structure.RESPONSE_KEYS else self.key(key)


def _has_opaque(value: Any) -> bool:
    if type(value) is dict:
        if dialects.opaque_keys(value) or "__enc__" in value:
            return True
        value = value.values()
    elif type(value) is not list:
        return False
    return any(map(_has_opaque, [item for item in value if type(item) is not str]))


def _without_reasoning(body: Node) -> Node | None:
    """Providers take a message with all of its reasoning or none, and no message that is empty."""
    parsed = parse(body)
    kept, key = without_reasoning(parsed), parsed.dialect.results_field or "content"
    if kept is body or (kept is None and "role" not in body):
        return kept
    rest = parse(without_reasoning_ids(parse(kept or {"role": body["role"], key: []})))
    if rest.message.get(key) == [] and not rest.message.get("tool_calls") and (filler := parsed.dialect.filler(MASK)):
        return rest.with_message({**rest.message, key: [filler]})
    return rest.body


def without_item_id(item: Node) -> Node:
    """OpenAI refuses an item whose id it knows to have followed reasoning that is now missing.

    A scrub cannot be undone, so it takes the id of fewer kinds of item than a policy does: never a hosted call's.
    """
    if "id" in item and structure.label_of(item) in ("message", "text", "function_call", "custom_tool_call"):
        return {key: value for key, value in item.items() if key != "id"}
    return item
