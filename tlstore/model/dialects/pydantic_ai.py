"""Pydantic AI's `ModelRequest` and `ModelResponse`, as `ModelMessagesTypeAdapter` writes them."""

from typing import Any

from tlstore.model.dialects._scan import ALL_RESULTS, CALLS, ID, PROMPT, SPEECH, TEXT
from tlstore.model.dialects.base import (
    Block,
    Dialect,
    Media,
    Node,
    ToolResult,
    as_json,
    field,
    media_kind,
    omit,
    replaced,
    sequence,
    string,
    text_of,
)

FILE_KINDS = ("binary", "image-url", "audio-url", "video-url", "document-url", "uploaded-file")
# Parts that record a change to the agent's tools, settings or instructions.
_CHANGES = (
    "tool-availability-delta", "capability-load-delta", "model-settings-delta", "instruction-delta",
    "instruction-baseline",
)  # fmt: skip
_SEALED = ("signature", "encrypted_content")
_TEXT = {"part_kind": "text", "content": TEXT}
_SAID = (_TEXT, {"part_kind": "thinking"})
_CALL = {"part_kind": "tool-call", "tool_call_id": ID}


def is_file(node: object) -> bool:
    """Whether an object is one of the items that stand for a file, in a prompt or in a tool's output."""
    return isinstance(node, dict) and node.get("kind") in FILE_KINDS and "media_type" in node


def _media(item: Node) -> Media:
    media_type = string(item, "media_type")
    kind = media_kind(media_type or item["kind"].removesuffix("-url"))
    return Media(kind, media_type, string(item, "file_id"), string(item, "data"), string(item, "url"))


class PydanticAI(Dialect):
    results_field = "parts"
    spans_messages = results_lead = True
    opaque_fields = (*_SEALED, "data")
    shapes = (
        (ALL_RESULTS, {"kind": "request", "parts": [{"part_kind": "tool-return", "tool_call_id": ID}], "role": None}),
        (PROMPT, {"kind": "request", "parts": [{"part_kind": "user-prompt", "content": TEXT}], "role": None}),
        (CALLS, {"kind": "response", "parts": [(_CALL, *_SAID), _CALL], "role": None}),
        (SPEECH, {"kind": "response", "parts": [_SAID, _TEXT], "role": None}),
    )

    def claims(self, message: Node) -> bool:
        is_labelled = message.get("kind") in ("request", "response") and not message.get("role")
        return is_labelled and isinstance(message.get("parts"), list)

    def role(self, message: Node) -> str | None:
        return "assistant" if message["kind"] == "response" else "system" if _only_instructs(message) else "user"

    def blocks(self, message: Node) -> list[Block]:
        if _only_instructs(message):
            return [Block("text", part, string(part, "content") or "") for part in message["parts"]]
        return [block for part in message["parts"] for block in self._blocks_of(part)]

    def _blocks_of(self, part: Any) -> list[Block]:
        """Each has the whole part as its node, even where a part holds several items."""
        content, id, name = field(part, "content"), string(part, "tool_call_id"), string(part, "tool_name") or ""
        match string(part, "part_kind"):
            case "text":
                return [Block("text", part, string(part, "content") or "")]
            case "user-prompt" | "file":
                return [block._replace(node=part) for block in self.content_blocks(content)] or [Block("other", part)]
            case "speech":
                sound = [Block("media", part, _media(part["audio"]))] if is_file(part.get("audio")) else []
                return [Block("text", part, string(part, "transcript") or ""), *sound]
            case "system-prompt":
                return [Block("instruction", part, string(part, "content") or "")]
            case "thinking":
                return [Block("reasoning", part, string(part, "content"))]
            case "tool-call":
                return [Block("call", part, part.get("args"), id, name)]
            case "tool-return":
                return [Block("result", part, content, id, name)]
            case "retry-prompt" if name:
                return [Block("result", part, content, id, name)]
            # The framework pairs a provider's own calls, and knows which of them go back to which provider.
            case "builtin-tool-call":
                return [Block("hosted_call", part, part.get("args"), None, name)]
            case "builtin-tool-return":
                return [Block("hosted_result", part, content, None, name)]
            case "compaction":
                return [Block("compaction", part, string(part, "content"))]
            case "retry-prompt" | "retry-feedback" | "capability":
                return [Block("other", part, content)]
            case label if label in _CHANGES:
                return [Block("other", part)]
        return [Block("unknown", part, string(part, "content") or "")]

    def block(self, node: Any) -> Block | None:
        if is_file(node):
            return Block("media", node, _media(node))
        if (kind := string(node, "kind")) in ("text-content", "structured-content"):
            return Block("text", node, string(node, "content") or "")
        return Block("other", node) if kind == "cache-point" else None

    def output_blocks(self, result: Block) -> list[Block]:
        items = result.value if isinstance(result.value, list) else [result.value]
        if all(isinstance(item, str) or is_file(item) for item in items):
            return self.content_blocks(items)
        data = [item for item in items if not is_file(item)] if items is result.value else result.value
        text = "" if data is None else as_json(data)
        return [Block("text", None, text), *self.content_blocks([item for item in items if is_file(item)])]

    def result(self, block: Block) -> ToolResult:
        return ToolResult(block.id or "", text_of(self.output_blocks(block)), _has_failed(block.node))

    def with_empty_arguments(self, node: Node) -> Node:
        return {**node, "args": None}

    def result_for(self, call: Block) -> Node:
        return {"part_kind": "tool-return", "tool_name": call.name, "tool_call_id": call.id}

    def results_message(self, nodes: list[Node]) -> Node:
        return {"kind": "request", "parts": nodes}

    def with_output(self, node: Node, text: str, failed: bool) -> Node:
        # A `tool_kind` demands content of its own shape, and `metadata` is the rest of what the tool returned.
        kept = omit(node, "tool_kind", "metadata", "content_file_digests")
        return {**kept, "content": text, **({"outcome": "failed"} if failed and not _has_failed(node) else {})}

    def without_hosted_output(self, node: Node, placeholder: str) -> Node:
        return self.with_output(omit(node, "provider_details"), placeholder, False)

    def without_reasoning_ids(self, message: Node) -> Node:
        parts = sequence(message, "parts")
        tied = [part for part in parts if field(part, "part_kind") in ("text", "tool-call") and part.get("id")]
        return replaced(message, {id(part): {**part, "id": None} for part in tied}) if tied else message

    def filler(self, text: str) -> Node | None:
        return None  # The framework leaves an empty response out of its requests.

    def user_message(self, text: str) -> Node | None:
        return {"kind": "request", "parts": [{"part_kind": "user-prompt", "content": text}]}

    def opaque_keys(self, node: Node) -> tuple[str, ...]:
        if node.get("part_kind") in ("thinking", "compaction") and any(map(node.get, _SEALED)):
            return (*_SEALED, "content")
        return ("data",) if node.get("kind") == "binary" and is_file(node) else ()


def _only_instructs(message: Node) -> bool:
    return bool(message["parts"]) and all(field(part, "part_kind") == "system-prompt" for part in message["parts"])


def _has_failed(result: Node) -> bool:
    return result.get("part_kind") == "retry-prompt" or result.get("outcome") not in (None, "success")
