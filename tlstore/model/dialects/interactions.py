"""Gemini's Interactions API, whose history is a list of typed steps."""

from typing import Any

from tlstore.model.dialects.base import Block, Dialect, Media, Node, omit, string

_HOSTED_TOOLS = (
    "code_execution", "file_search", "google_maps", "google_search", "mcp_server_tool", "processing", "retrieval",
    "tool_search", "url_context",
)  # fmt: skip
_MESSAGES = {"user_input": "user", "system_input": "system", "model_output": "assistant"}
# The Responses API has calls of the other names too, and takes them for hosted calls just as well.
_STEPS = frozenset(
    {
        *_MESSAGES,
        "thought",
        "function_result",
        *(f"{tool}_{end}" for tool in _HOSTED_TOOLS for end in ("call", "result")),
    }
    - {"file_search_call", "tool_search_call"}
)


class Interactions(Dialect):
    spans_messages = True

    def claims(self, message: Node) -> bool:
        label = string(message, "type")
        is_call = label == "function_call" and "call_id" not in message and isinstance(message.get("arguments"), dict)
        return message.get("role") is None and (is_call or label in _STEPS)

    def role(self, message: Node) -> str | None:
        return _MESSAGES.get(message["type"], "assistant")

    def blocks(self, message: Node) -> list[Block]:
        label, name = message["type"], string(message, "name") or ""
        if label in _MESSAGES:
            return self.content_blocks(message.get("content"))
        if label == "thought":
            return [Block("reasoning", message, message.get("summary"))]
        if label == "function_call":
            return [Block("call", message, message["arguments"], string(message, "id"), name)]
        if label == "function_result":
            return [Block("result", message, message.get("result"), string(message, "call_id"), name)]
        if label.endswith("_call"):
            return [Block("hosted_call", message, message.get("arguments"), None, name or label[: -len("_call")])]
        return [Block("hosted_result" if message.get("result") else "other", message, message.get("result"))]

    def block(self, node: Any) -> Block | None:
        label = string(node, "type")
        if label in ("image", "document", "audio", "video"):
            media = Media(label, string(node, "mime_type"), None, string(node, "data"), string(node, "uri"))
            return Block("media", node, media)
        return Block("text", node, string(node, "text") or "") if label == "text" else None

    def result_for(self, call: Block) -> Node:
        return {"type": "function_result", "call_id": call.id, "name": call.name}

    def with_output(self, node: Node, text: str, failed: bool) -> Node:
        return {**node, "result": text, "is_error": True} if failed else {**node, "result": text}

    def without_hosted_output(self, node: Node, placeholder: str) -> Node:
        takes_text = node["type"] in ("code_execution_result", "mcp_server_tool_result")
        return {**omit(node, "signature"), "result": placeholder if takes_text else []}

    def user_message(self, text: str) -> Node | None:
        return {"type": "user_input", "content": [{"type": "text", "text": text}]}
