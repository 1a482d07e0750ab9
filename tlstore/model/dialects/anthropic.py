"""Anthropic's Messages API: calls, results and reasoning are typed blocks in `content`."""

from typing import Any

from tlstore.model.dialects._scan import ID, MORE_CALLS, PROMPT, RESULTS, SPEECH, TEXT
from tlstore.model.dialects.base import Block, Dialect, Node, pick, sequence, string

_SEALED = ("signature", "encrypted_content", "encrypted_index", "encrypted_stdout")
_TEXT = {"type": "text", "text": TEXT}
_SAID = (_TEXT, {"type": "thinking"}, {"type": "redacted_thinking"})
_USE = {"type": "tool_use", "id": ID}
_NO_CHAT_CALLS = {"tool_calls": None, "function_call": None}


class Anthropic(Dialect):
    results_field = "content"
    spans_messages = results_lead = True
    opaque_fields = (*_SEALED, "data")
    shapes = (
        (RESULTS, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": ID}]}),
        (PROMPT, {"role": "user", "content": [(_TEXT, {"type": "image"}, {"type": "document"})]}),
        (MORE_CALLS, {"role": "assistant", "content": [(_USE, *_SAID), _USE], **_NO_CHAT_CALLS}),
        (SPEECH, {"role": "assistant", "content": [_SAID, _TEXT], **_NO_CHAT_CALLS}),
    )

    def claims(self, message: Node) -> bool:
        return (
            isinstance(message.get("content"), list)
            and message.get("role") in ("user", "assistant")
            and not pick(message, "reasoning_content", "reasoning", "thinking_blocks", "reasoning_details")
            and not (message.get("tool_calls") or message.get("function_call"))
            and any(string(node, "type") != "text" and self.block(node) for node in sequence(message, "content"))
        )

    def blocks(self, message: Node) -> list[Block]:
        return self.content_blocks(message["content"])

    def block(self, node: Any) -> Block | None:
        match string(node, "type"):
            case "text":
                return Block("text", node, string(node, "text") or "")
            case "tool_use":
                return Block("call", node, node.get("input"), string(node, "id"), string(node, "name") or "")
            case "tool_result":
                return Block("result", node, node.get("content"), string(node, "tool_use_id"))
            case "thinking" | "redacted_thinking":
                return Block("reasoning", node, string(node, "thinking"))
            case "image" | "document" as kind:
                return Block("media", node, kind)
            case "server_tool_use" | "mcp_tool_use":
                return Block("hosted_call", node, node.get("input"), string(node, "id"), string(node, "name") or "")
            case str(label) if label.endswith("_tool_result"):
                return Block("hosted_result", node, node.get("content"), string(node, "tool_use_id"))
            case "search_result" | "compaction":
                return Block("other", node, pick(node, "title", "source", "content"))
        return None

    def result_for(self, call: Block) -> Node:
        return {"type": "tool_result", "tool_use_id": call.id}

    def with_output(self, node: Node, text: str, failed: bool) -> Node:
        return {**node, "content": text, "is_error": True} if failed else {**node, "content": text}

    def without_hosted_output(self, node: Node, placeholder: str) -> Node:
        if node["type"] == "mcp_tool_result":
            return {**node, "content": placeholder}
        # These have no free-text form, but each has this error form.
        return {**node, "content": {"type": node["type"] + "_error", "error_code": "unavailable"}}

    def opaque_keys(self, node: Node) -> tuple[str, ...]:
        if node.get("type") in ("base64", "redacted_thinking"):
            return (*_SEALED, "data")
        return (*_SEALED, "thinking") if node.get("type") == "thinking" and node.get("signature") else _SEALED
