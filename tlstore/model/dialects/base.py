"""The protocol that a dialect implements, and the blocks into which it parses a message."""

import json
from collections.abc import Iterable
from typing import Any, ClassVar, Literal, NamedTuple

Node = dict[str, Any]
Shapes = tuple[tuple[int, Node], ...]
Kind = Literal[
    "text",
    "instruction",  # the system's text, in a message that also has a person's
    "reasoning",
    "call",
    "result",
    "hosted_call",  # to a tool that the provider runs itself
    "hosted_result",
    "media",
    "compaction",  # the provider's own summary of what came before; it has no value if it is encrypted
    "reference",  # to an item that the provider keeps, which may be a call
    "other",  # known to hold no reasoning and no tool output
    "unknown",
]

# Chat and most Responses results have no error flag, so their text says it.
ERROR_PREFIX = "Error: "
FAILED_STATES = ("error", "failed", "incomplete")
# A pattern for a data URL, up to its base64.
DATA_URL_START = r"data:[\w/+.;=-]{0,100};base64,"


class ToolResult(NamedTuple):
    call_id: str
    text: str
    is_error: bool


class Media(NamedTuple):
    kind: str  # image, document, file, audio or video
    media_type: str | None = None
    name: str | None = None
    data: str | None = None  # base64
    url: str | None = None
    text: str | None = None  # a document that is held as plain text

    @classmethod
    def at(cls, kind: str, url: str | None, name: str | None = None) -> "Media":
        """The media behind a URL, which may be a data URL, or for a file bare base64."""
        if url and kind == "file" and ":" not in url:
            return cls(kind, None, name, url)
        head, found, data = (url or "").partition(";base64,")
        if found and head.startswith("data:"):
            return cls(kind, head.removeprefix("data:"), name, data)
        return cls(kind, None, name, None, url)


def media_kind(media_type: str | None) -> str:
    """image, audio or video, from a media type or its first half. Anything else is a document."""
    family = (media_type or "").partition("/")[0]
    return family if family in ("image", "audio", "video") else "document"


class Block(NamedTuple):
    """One piece of a message. `node` is its JSON: the message itself, a field of it, or an item of such a field."""

    kind: Kind
    node: Any
    value: Any = None  # text, reasoning, arguments or output as stored; a `Media`; else whatever is readable
    id: str | None = None  # pairs a call with its result; None if nothing does
    name: str = ""
    by_name: bool = False  # the id is only the tool's name
    open_ended: bool = False  # a call whose results may come at any time, or a result that more may follow


# Parsing is on the path of every view, and this is several times quicker than calling a named tuple's class.
new_tuple = tuple.__new__


def field(node: object, key: str) -> Any:
    return node.get(key) if isinstance(node, dict) else None


def string(node: object, key: str) -> str | None:
    return value if isinstance(node, dict) and isinstance(value := node.get(key), str) else None


def sequence(node: object, key: str) -> list[Any]:
    return value if isinstance(node, dict) and isinstance(value := node.get(key), list) else []


def pick(node: object, *keys: str) -> list[Any]:
    return [value for key in keys if (value := field(node, key)) is not None]


def omit(node: Node, *keys: str) -> Node:
    return {key: value for key, value in node.items() if key not in keys}


def joined(pieces: Iterable[str | None]) -> str:
    return "\n".join(filter(None, pieces))


def as_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except ValueError:  # an integer with more digits than Python prints
        return ""


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def text_under(value: object, *keys: str) -> str:
    """The strings in a tree that are reached through these keys alone."""
    if isinstance(value, str):
        return value
    items = value if isinstance(value, list) else pick(value, *keys)
    return joined(text_under(item, *keys) for item in items)


def replaced(message: Node, edits: dict[int, Any]) -> Node:
    """A message with the nodes of its blocks replaced, or left out for None. `edits` is keyed by their `id()`."""
    edited = dict(edits.get(id(message)) or message)
    for key, value in message.items():
        if value is edited.get(key) and isinstance(value, list):
            edited[key] = [new for item in value if (new := edits.get(id(item), item)) is not None or item is None]
        elif isinstance(value, dict) and id(value) in edits:
            edited[key] = edits[id(value)]
    return edited


class Dialect:
    """One message format. No method changes its input or raises on malformed JSON.

    Used as it is, this class stands for an unknown format: its text is shown, and nothing in it is edited.
    """

    # The list that holds a message's results, or None where each result is a message of its own.
    results_field: ClassVar[str | None] = None
    # Whether consecutive assistant messages are one response, so that results may follow the last of them.
    spans_messages: ClassVar[bool] = False
    # Whether results must come ahead of anything else in their message.
    results_lead: ClassVar[bool] = False
    # Whether the results of one message's calls must share one message.
    results_together: ClassVar[bool] = False
    # Whether no two calls in a request may share an id.
    unique_call_ids: ClassVar[bool] = False
    # Whether two messages in a row may not have the same role.
    alternates_roles: ClassVar[bool] = False
    # Whether a request may not start with the model's message.
    starts_with_user: ClassVar[bool] = False
    # Whether a response may not end in reasoning.
    refuses_lone_reasoning: ClassVar[bool] = False
    # Whether the provider's compaction keeps the user's messages, and puts its summary after them.
    compacts_after_prompts: ClassVar[bool] = False
    # `opaque_keys` is asked only about objects that have one of these keys.
    opaque_fields: ClassVar[tuple[str, ...]] = ()
    # The commonest valid messages, which repair skips without parsing them. `_scan.pyx` gives the notation.
    shapes: ClassVar[Shapes] = ()

    def claims(self, message: Node) -> bool:
        """Whether a message is in this format."""
        return False

    def role(self, message: Node) -> str | None:
        return string(message, "role")

    def blocks(self, message: Node) -> list[Block]:
        return [*self.content_blocks(message.get("content")), Block("unknown", message)]

    def content_blocks(self, content: object) -> list[Block]:
        if isinstance(content, str):
            return [new_tuple(Block, ("text", None, content, None, "", False, False))]
        if content is None:
            return []
        return [
            Block("text", None, node) if isinstance(node, str) else self.block(node) or _unknown(node)
            for node in (content if isinstance(content, list) else (content,))
        ]

    def block(self, node: Any) -> Block | None:
        """Parse one item of a message's content, if it is of a known type."""
        return None

    def result(self, block: Block) -> ToolResult:
        """The text and the error flag of a result."""
        output = block.value
        text = (
            as_json(output)
            if isinstance(output, dict)
            else output
            if isinstance(output, str)
            else text_of(self.output_blocks(block))
        )
        failed = block.node.get("is_error") is True or block.node.get("status") in FAILED_STATES
        if self.results_field is None and "status" not in block.node:
            failed = failed or text.startswith(ERROR_PREFIX)
        return new_tuple(ToolResult, (block.id or "", text, failed))

    def output_blocks(self, result: Block) -> list[Block]:
        """The text and media that a result holds."""
        return self.content_blocks(result.value) if isinstance(result.value, list) else []

    def document_text(self, node: Any) -> str:
        """The text of a media node that holds a document as plain text."""
        return ""

    def is_blank(self, text: str) -> bool:
        """Whether the provider refuses a block with this text."""
        return False

    def without_blank_output(self, node: Node) -> Node:
        """A result node without the blank text or empty error that the provider refuses; the same object if none."""
        return node

    def with_empty_arguments(self, node: Node) -> Node:
        """A call node with valid, empty arguments in place of a string, unless its tool takes free text."""
        return node

    def with_call_id(self, node: Node, call_id: str) -> Node:
        """A copy of a call or result node under another id. Needed with `unique_call_ids`."""
        raise NotImplementedError

    def hosted_result_for(self, call: Block, text: str) -> Node | None:
        """A failure that ends a hosted call, if the provider takes one from a client."""
        return None

    def caller(self, node: Node) -> str | None:
        """The id of the hosted call that made this call."""
        return None

    def result_for(self, call: Block) -> Node:
        """A result node that answers a call, for `with_output` to fill."""
        raise NotImplementedError

    def results_message(self, nodes: list[Node]) -> Node:
        """A new message of result nodes. Needed with `results_field`."""
        return {"role": "user", self.results_field or "": nodes}

    def with_output(self, node: Node, text: str, failed: bool) -> Node:
        """A copy of a result node that says `text` and nothing else."""
        return {**node, "content": ERROR_PREFIX + text if failed else text}

    def without_hosted_output(self, node: Node, placeholder: str) -> Node:
        """A copy of a hosted result without what the tool returned."""
        raise NotImplementedError

    def without_reasoning(self, message: Node, blocks: list[Block]) -> Node | None:
        """A copy of a message without these reasoning blocks of it; None if it is one of them."""
        if blocks[0].node is message:
            return None
        return replaced(message, {id(block.node): None for block in blocks if block.node is not None})

    def without_reasoning_ids(self, message: Node) -> Node:
        """A message without the ids that tie it to its reasoning; the same object if it has none."""
        return message

    def filler(self, text: str) -> Node | None:
        """A text block for a response that has lost all its content; None if the response may stay empty."""
        return {"type": "text", "text": text}

    def user_message(self, text: str) -> Node | None:
        """A person's message, unless this format takes the one that chat does."""
        return None

    def needs_empty(self, previous: Node, message: Node) -> bool:
        """Whether the provider wants this empty assistant message kept after the previous one."""
        return False

    def opaque_keys(self, node: Node) -> tuple[str, ...]:
        """The keys of an object, at any depth, that hold signatures, signed or encrypted text, or base64 media."""
        return ()


def _unknown(node: object) -> Block:
    return Block("unknown", node, joined(string(node, key) for key in ("text", "stdout", "stderr")))


def text_of(blocks: list[Block]) -> str:
    if len(blocks) == 1 and blocks[0].kind == "text":
        text: str = blocks[0].value or ""
        return text
    return "\n".join(
        [block.value for block in blocks if block.value and block.kind in ("text", "compaction", "unknown")]
    )
