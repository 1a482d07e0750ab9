"""What a body says, in any dialect."""

import re
from functools import cache

from tlstore.model.dialects._words import Gatherer, has_base64_run
from tlstore.model.dialects.base import (
    DATA_URL_START,
    Media,
    Node,
    ToolResult,
    joined,
    pick,
    string,
    text_of,
    text_under,
)
from tlstore.model.dialects.parsing import DIALECTS, UNKNOWN, Parsed, parse
from tlstore.model.entries import ToolCall

_OPAQUE_FIELDS = frozenset(key for dialect in DIALECTS for key in dialect.opaque_fields)
_BLOCK_TYPES = ("text", "image", "_result", "_screenshot")
_LABEL_FIELDS = ("type", "mimeType", "mime_type", "media_type", "tool_use_id")


def is_message(body: Node) -> bool:
    """Whether this is a provider's message, or at least has a role. An envelope is not one."""
    parsed = parse(body)
    return parsed.message is body and (parsed.dialect is not UNKNOWN or parsed.role is not None)


def role(body: Node) -> str | None:
    """system, developer, user, assistant or tool; any other role as it is; None if there is none."""
    return parse(body).role


def text(body: Node) -> str:
    """The visible text. For a tool message, the text of its results."""
    parsed = parse(body)
    return joined(result.text for result in results_in(parsed)) if parsed.role == "tool" else text_of(parsed.blocks)


def reasoning_in(parsed: Parsed) -> str:
    """The reasoning that a person can read."""
    keys = ("thinking", "reasoning", "summary", "text", "content")
    # Gateways repeat the same reasoning in several fields.
    return joined({text_under(block.value, *keys): None for block in parsed.blocks if block.kind == "reasoning"})


def tool_calls(body: Node) -> list[ToolCall]:
    """The calls that the client must answer, arguments as stored. One paired by name has that as its id."""
    return calls_in(parse(body))


def calls_in(parsed: Parsed) -> list[ToolCall]:
    return [ToolCall(block.id or "", block.name, block.value) for block in parsed.blocks if block.kind == "call"]


def tool_results(body: Node) -> list[ToolResult]:
    """The client's answers to calls. Tools that the provider runs itself are in neither list."""
    return results_in(parse(body))


def results_in(parsed: Parsed) -> list[ToolResult]:
    return [parsed.dialect.result(block) for block in parsed.blocks if block.kind == "result"]


def is_user_turn(body: Node) -> bool:
    """Whether this is a real user message, with no tool result in it."""
    return is_prompt(parse(body))


def is_prompt(parsed: Parsed) -> bool:
    if parsed.role is None and parsed.dialect is not UNKNOWN:  # a role that may be left out is the user's
        return bool(parsed.of("text") or parsed.of("media")) and not parsed.of("result")
    return parsed.role == "user" and not parsed.of("result")


def media_in(parsed: Parsed) -> list[Media]:
    """Each image, document and sound, those in results included."""
    found: list[Media] = []
    for block in parsed.blocks:
        for inner in parsed.dialect.output_blocks(block) if block.kind == "result" else (block,):
            if inner.kind == "media":
                found.append(inner.value)
    return found


def is_instruction(body: Node) -> bool:
    """Whether this is a system or developer message."""
    return parse(body).role in ("system", "developer")


def opaque_keys(node: Node) -> tuple[str, ...]:
    """This object's keys that hold signatures, signed or encrypted reasoning, or base64 media."""
    if _OPAQUE_FIELDS.isdisjoint(node):
        return ()
    return tuple(key for dialect in DIALECTS for key in dialect.opaque_keys(node))


def _unreadable_keys(node: Node) -> tuple[str, ...]:
    # A provider's label is skipped, and a tool's own data under the same key is not.
    is_block = "data" in node or (string(node, "type") or "").endswith(_BLOCK_TYPES)
    return opaque_keys(node) + _LABEL_FIELDS if is_block else opaque_keys(node)


_gather = Gatherer(_OPAQUE_FIELDS | {"data", "type"}, _unreadable_keys).gather


@cache
def _blobs() -> re.Pattern[str]:
    return re.compile(DATA_URL_START + r"[\w+/=-]*|(?<![\w+/-])[\w+/-]{200,}+=*", re.ASCII)


def searchable(body: Node) -> str:
    """Text, readable reasoning, tool names, argument values and results: no keys, base64 or signatures."""
    return searchable_in(parse(body))


def searchable_in(parsed: Parsed) -> str:
    if len(parsed.blocks) == 1 and parsed.blocks[0].kind == "text":
        return _without_blobs(parsed.blocks[0].value or "")
    kinds = [block.kind for block in parsed.blocks]
    pieces = [
        reasoning_in(parsed) if "reasoning" in kinds else "",
        text_of(parsed.blocks) if kinds != ["result"] else "",
    ]
    for block in parsed.blocks:
        if block.kind == "call" or (block.kind == "hosted_call" and string(block.node, "name")):
            pieces.append(block.name)
        if block.kind == "media":
            _gather(pick(block.node, "title", "source"), pieces)
        elif block.kind not in ("text", "compaction", "unknown", "reasoning"):
            _gather(block.value, pieces)
    return _without_blobs(joined(pieces))


def readable(value: object) -> str:
    """The values in a tree that a person could read."""
    pieces: list[str] = []
    _gather(value, pieces)
    return _without_blobs(joined(pieces))


def _without_blobs(words: str) -> str:
    return (_blobs().sub(" ", words) if has_base64_run(words, 200) or ";base64," in words else words).strip()
