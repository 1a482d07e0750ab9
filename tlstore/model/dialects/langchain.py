"""LangChain's messages, as `model_dump()` gives them. Their content may hold any provider's blocks."""

from typing import Any

from tlstore.model.dialects.base import Block, Node, string
from tlstore.model.dialects.chat import Chat
from tlstore.model.dialects.responses import Responses

_ROLES = {
    **dict.fromkeys(("human", "HumanMessageChunk"), "user"),
    **dict.fromkeys(("ai", "AIMessageChunk"), "assistant"),
    **dict.fromkeys(("tool", "ToolMessageChunk"), "tool"),
    **dict.fromkeys(("system", "SystemMessageChunk"), "system"),
}
_RESPONSES = Responses()


class LangChain(Chat):
    opaque_fields = ("data", "base64")
    shapes = ()

    def claims(self, message: Node) -> bool:
        return message.get("role") is None and message.get("content") is not None and string(message, "type") in _ROLES

    def role(self, message: Node) -> str | None:
        return _ROLES[message["type"]]

    def block(self, node: Any) -> Block | None:
        if string(node, "type") == "server_tool_result":
            return Block("hosted_result", node, node.get("output"))
        return super().block(node) or _RESPONSES.block(node)

    def with_output(self, node: Node, text: str, failed: bool) -> Node:
        edited = {**node, "content": text, "status": "error"} if failed else {**node, "content": text}
        return edited if node.get("artifact") is None else {**edited, "artifact": None}

    def without_hosted_output(self, node: Node, placeholder: str) -> Node:
        if node["type"] == "server_tool_result":
            return {**node, "output": placeholder}
        return super().without_hosted_output(node, placeholder)

    def opaque_keys(self, node: Node) -> tuple[str, ...]:
        return ("data", "base64") if node.get("type") in ("image", "audio") else ()
