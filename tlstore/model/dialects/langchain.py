"""LangChain's messages, as `model_dump()` gives them. Their content may hold any provider's blocks."""

from typing import Any

from tlstore.model.dialects._scan import CALLS, ID, PROMPT, RESULTS, SPEECH, TEXT
from tlstore.model.dialects.base import Block, Media, Node, field, omit, pick, sequence, string
from tlstore.model.dialects.chat import Chat
from tlstore.model.dialects.responses import Responses

_ROLES = {
    **dict.fromkeys(("human", "HumanMessageChunk"), "user"),
    **dict.fromkeys(("ai", "AIMessageChunk"), "assistant"),
    **dict.fromkeys(("tool", "ToolMessageChunk", "function", "FunctionMessageChunk"), "tool"),
    **dict.fromkeys(("system", "SystemMessageChunk"), "system"),
    "remove": None,
}
_MEDIA = {
    "image": "image",
    "video": "video",
    "audio": "audio",
    "file": "file",
    "text-plain": "document",
    "media": "file",
}
# Content repeats the calls that `tool_calls` lists.
_REPEATED_CALLS = ("tool_call", "tool_call_chunk", "invalid_tool_call", "function_call", "custom_tool_call")
_HOSTED_OUTPUTS = {"server_tool_result": "output", "code_execution_result": "code_execution_result"}
_NO_OTHER_CALLS = {"invalid_tool_calls": None, "additional_kwargs": (None, {"function_call": None})}
# How the ids start by which OpenAI ties a message or a call to its reasoning.
_TIED_IDS = ("msg_", "fc_", "ctc_")
_RESPONSES = Responses()


class LangChain(Chat):
    opaque_fields = ("data", "base64")
    shapes = (
        (PROMPT, {"type": "human", "content": TEXT}),
        (CALLS, {"type": "ai", "content": ("", TEXT), "tool_calls": [{"id": ID}], **_NO_OTHER_CALLS}),
        (SPEECH, {"type": "ai", "content": TEXT, "tool_calls": None, **_NO_OTHER_CALLS}),
        (RESULTS, {"type": "tool", "content": ("", TEXT), "tool_call_id": ID}),
    )

    def claims(self, message: Node) -> bool:
        if message.get("role") is not None:
            return message["role"] in ("human", "ai") or message.get("type") in ("chat", "ChatMessageChunk")
        return message.get("content") is not None and string(message, "type") in _ROLES

    def role(self, message: Node) -> str | None:
        label = string(message, "role") or string(message, "type") or ""
        return _ROLES.get(label, label)

    def blocks(self, message: Node) -> list[Block]:
        blocks, extra = super().blocks(message), message.get("additional_kwargs")
        if self.role(message) == "assistant":
            # LangChain sends a call whose arguments it could not parse like any other, so that needs a result too.
            blocks += [self.call(node) for node in sequence(message, "invalid_tool_calls") if string(node, "id")]
            if (name := string(call := field(extra, "function_call"), "name")) and not message.get("tool_calls"):
                blocks.append(Block("call", call, call.get("arguments"), name, name, True))
        return [*blocks, Block("unknown", extra)] if field(extra, "tool_outputs") else blocks

    def block(self, node: Any) -> Block | None:
        label = string(node, "type") or ""
        if label in _REPEATED_CALLS:
            return Block("other", node)
        if label in _HOSTED_OUTPUTS:
            return Block("hosted_result", node, node.get(_HOSTED_OUTPUTS[label]))
        if label in ("server_tool_call", "server_tool_call_chunk", "executable_code"):
            return Block("hosted_call", node, pick(node, "args", "executable_code"), None, string(node, "name") or "")
        if label == "reasoning_content":
            return Block("reasoning", node, node.get(label))
        if label in _MEDIA and not node.keys() & {"source", "file"}:
            data = string(node, "base64") or string(node, "data")
            media = Media(_MEDIA[label], string(node, "mime_type"), string(node, "title"), data, string(node, "url"))
            return Block("media", node, media)
        block = super().block(node) or _RESPONSES.block(node)
        if block is None and isinstance(node, dict) and node.get("role") is None and _RESPONSES.claims(node):
            block = _RESPONSES.blocks(node)[-1]
            return block._replace(id=None) if block.kind not in ("call", "result") else None
        return block

    def result_for(self, call: Block) -> Node:
        if call.by_name:
            return {"type": "function", "name": call.id}
        return {"type": "tool", "tool_call_id": call.id, "name": call.name}

    def with_output(self, node: Node, text: str, failed: bool) -> Node:
        edited = {**node, "content": text, "status": "error"} if failed else {**node, "content": text}
        return edited if node.get("artifact") is None else {**edited, "artifact": None}

    def without_hosted_output(self, node: Node, placeholder: str) -> Node:
        if node["type"] in _HOSTED_OUTPUTS:
            return {**node, _HOSTED_OUTPUTS[node["type"]]: placeholder}
        if _RESPONSES.claims(node):
            return _RESPONSES.without_hosted_output(node, placeholder)
        return super().without_hosted_output(node, placeholder)

    def without_reasoning_ids(self, message: Node) -> Node:
        content = sequence(message, "content")
        untied = [omit(node, "id") if (string(node, "id") or "").startswith(_TIED_IDS) else node for node in content]
        return message if untied == content else {**message, "content": untied}

    def user_message(self, text: str) -> Node | None:
        return {"type": "human", "content": text, "additional_kwargs": {}}

    def opaque_keys(self, node: Node) -> tuple[str, ...]:
        return ("data", "base64") if string(node, "type") in _MEDIA and " " not in (string(node, "data") or "") else ()
