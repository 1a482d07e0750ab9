"""Anthropic's Messages API: calls, results and reasoning are typed blocks in `content`."""

from typing import Any

from tlstore.model.dialects._scan import ID, MORE_CALLS, NULL_ONLY, PROMPT, RESULTS, SPEECH, TEXT
from tlstore.model.dialects.base import (
    Block,
    Dialect,
    Media,
    Node,
    field,
    omit,
    pick,
    replaced,
    sequence,
    string,
    text_under,
)

_SEALED = ("signature", "encrypted_content", "encrypted_index", "encrypted_stdout")
_TEXT = {"type": "text", "text": TEXT}
_SAID = (_TEXT, {"type": "thinking"}, {"type": "redacted_thinking"})
_USE = {"type": "tool_use", "id": ID}
_ANSWER = {"type": "tool_result", "tool_use_id": ID, "status": None}
_RESULT = (
    {**_ANSWER, "content": (TEXT, [(_TEXT, {"type": "image"})])},
    {**_ANSWER, "content": (None, ""), "is_error": None},
)
_NO_OUTPUT = "The tool failed with no output."
_CHAT_FIELDS = (
    "tool_calls", "function_call", "refusal", "audio", "images", "provider_specific_fields",
    "reasoning_content", "reasoning", "thinking", "thinking_blocks", "reasoning_details",
)  # fmt: skip
_NO_CHAT_CALLS = {"tool_calls": NULL_ONLY, "function_call": None}


class Anthropic(Dialect):
    results_field = "content"
    spans_messages = results_lead = refuses_lone_reasoning = unique_call_ids = True
    opaque_fields = (*_SEALED, "data")
    shapes = (
        (RESULTS, {"role": "user", "content": [_RESULT]}),
        (PROMPT, {"role": "user", "content": [(_TEXT, {"type": "image"}, {"type": "document"})]}),
        (MORE_CALLS, {"role": "assistant", "content": [(_USE, *_SAID), _USE], **_NO_CHAT_CALLS}),
        (SPEECH, {"role": "assistant", "content": [_SAID, _TEXT], **_NO_CHAT_CALLS}),
    )

    def claims(self, message: Node) -> bool:
        content = message.get("content")
        if not isinstance(content, list) or message.get("role") not in ("user", "assistant"):
            return False
        # Text blocks alone are valid in chat too, and the stricter provider's rules apply.
        others = [node for node in content if string(node, "type") != "text"]
        return any(map(self.block, others or content)) and not any(map(message.get, _CHAT_FIELDS))

    def blocks(self, message: Node) -> list[Block]:
        return self.content_blocks(message["content"])

    def block(self, node: Any) -> Block | None:
        match string(node, "type"):
            case "text":
                return Block("text", node, string(node, "text") or "")
            case "tool_use":
                return Block("call", node, node.get("input"), string(node, "id"), string(node, "name") or "")
            case "tool_result":
                id, running = string(node, "tool_use_id"), node.get("status") == "running"
                return Block("result", node, node.get("content"), id, open_ended=running)
            case "thinking" | "redacted_thinking":
                return Block("reasoning", node, string(node, "thinking"))
            case "image" if "source" not in node:  # as MCP and LangChain write one
                media_type = string(node, "mimeType") or string(node, "mime_type")
                data = string(node, "data") or string(node, "base64")
                return Block("media", node, Media("image", media_type, None, data, string(node, "url")))
            case "image" | "document" as kind:
                source = node.get("source")
                held = {string(source, "type"): string(source, "data")}
                media_type, title, url = string(source, "media_type"), string(node, "title"), string(source, "url")
                return Block("media", node, Media(kind, media_type, title, held.get("base64"), url, held.get("text")))
            case "container_upload":
                return Block("media", node, Media("file", name=string(node, "file_id")))
            case "server_tool_use" | "mcp_tool_use":
                return Block("hosted_call", node, node.get("input"), string(node, "id"), string(node, "name") or "")
            case str(label) if label.endswith("_tool_result"):
                return Block("hosted_result", node, node.get("content"), string(node, "tool_use_id"))
            case "compaction" if node.get("content") or node.get("encrypted_content"):
                return Block("compaction", node, string(node, "content"))
            case "search_result":
                return Block("other", node, pick(node, "title", "source", "content"))
            case "compaction" | "fallback" | "mcp_tool_listing" | "tool_addition" | "tool_removal" | "tool_reference":
                return Block("other", node)
        return None

    def result_for(self, call: Block) -> Node:
        return {"type": "tool_result", "tool_use_id": call.id}

    def is_blank(self, text: str) -> bool:
        return not text.strip()

    def without_blank_output(self, node: Node) -> Node:
        blocks = self.content_blocks(sequence(node, "content"))
        blank = {id(block.node): None for block in blocks if block.kind == "text" and self.is_blank(block.value)}
        if blank.keys() - {id(None)}:
            node = replaced(node, blank)
        is_empty_error = node.get("is_error") is True and node.get("content") in (None, "", [])
        return {**node, "content": _NO_OUTPUT} if is_empty_error else node

    def document_text(self, node: Any) -> str:
        source = field(node, "source")
        if field(source, "type") == "text":
            return string(source, "data") or ""
        return text_under(source, "content", "text") if isinstance(source, dict) else ""

    def with_empty_arguments(self, node: Node) -> Node:
        return {**node, "input": {}}

    def with_call_id(self, node: Node, call_id: str) -> Node:
        return {**node, "id" if node["type"] == "tool_use" else "tool_use_id": call_id}

    def with_output(self, node: Node, text: str, failed: bool) -> Node:
        if failed and node.get("status"):  # the two flags cannot be sent together
            return {**omit(node, "is_error"), "content": text, "status": "failed"}
        return {**node, "content": text, "is_error": True} if failed else {**node, "content": text}

    def hosted_result_for(self, call: Block, text: str) -> Node | None:
        if call.node["type"] == "mcp_tool_use":
            return self.with_output({"type": "mcp_tool_result", "tool_use_id": call.id}, text, True)
        tool = "tool_search" if call.name.startswith("tool_search") else call.name
        return self.without_hosted_output({"type": f"{tool}_tool_result", "tool_use_id": call.id}, text)

    def without_hosted_output(self, node: Node, placeholder: str) -> Node:
        if node["type"] == "mcp_tool_result":
            return {**node, "content": placeholder}
        # These have no free-text form, but each has this error form.
        return {**node, "content": {"type": node["type"] + "_error", "error_code": "unavailable"}}

    def opaque_keys(self, node: Node) -> tuple[str, ...]:
        if node.get("type") in ("base64", "redacted_thinking"):
            return (*_SEALED, "data")
        if node.get("type") in ("thinking", "compaction") and (node.get("signature") or node.get("encrypted_content")):
            return (*_SEALED, "thinking", "content")
        return _SEALED
