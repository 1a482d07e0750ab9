"""OpenAI's Chat Completions, its legacy `function_call`, and the fields that gateways add."""

from typing import Any, ClassVar

from tlstore.model.dialects._scan import CALLS, ID, NULL_ONLY, PROMPT, RESULTS, SPEECH, TEXT
from tlstore.model.dialects.anthropic import Anthropic
from tlstore.model.dialects.base import (
    Block,
    Dialect,
    Media,
    Node,
    Shapes,
    field,
    new_tuple,
    omit,
    pick,
    sequence,
    string,
)

_ROLES = ("user", "assistant", "tool", "system", "developer", "function")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "reasoning_details", "thinking_blocks")
_EXTENSIONS = ("additional_kwargs", "provider_specific_fields")
_EXTRAS = frozenset((*_REASONING_FIELDS, *_EXTENSIONS, "function_call", "refusal", "audio", "images"))
_PARTS = ("text", "image_url", "input_audio", "file", "refusal")
_STANDARD_FIELDS = frozenset(
    ("role", "content", "name", "tool_calls", "tool_call_id", "function_call", "refusal", "audio", "annotations")
) | {"reasoning_content"}  # unsigned, and some providers demand it back
# Gateways pass Anthropic's blocks through.
_ANTHROPIC = Anthropic()


class Chat(Dialect):
    opaque_fields = ("data", "signature")
    shapes: ClassVar[Shapes] = (
        (PROMPT, {"role": "user", "content": TEXT}),
        (PROMPT, {"role": "system", "content": TEXT}),
        (CALLS, {"role": "assistant", "tool_calls": [{"id": ID}], "content": (None, "", TEXT)}),
        (SPEECH, {"role": "assistant", "content": TEXT, "tool_calls": NULL_ONLY, "function_call": None}),
        (RESULTS, {"role": "tool", "tool_call_id": ID}),
    )

    def claims(self, message: Node) -> bool:
        return message.get("role") in _ROLES and (
            "content" in message
            or any(key in message for key in ("tool_calls", "tool_call_id", *_EXTRAS))
            or not any(omit(message, "role").values())
        )

    def role(self, message: Node) -> str | None:
        role: str = message["role"]
        return "tool" if role == "function" else role

    def blocks(self, message: Node) -> list[Block]:
        role, content = self.role(message), message.get("content")
        if role == "tool":
            id, name = string(message, "tool_call_id"), string(message, "tool_name") or string(message, "name") or ""
            # Ollama and the legacy form name the tool instead, and Ollama may give nothing at all.
            return [new_tuple(Block, ("result", message, content, name if id is None else id, name, id is None, False))]
        blocks = self.content_blocks(content)
        if role == "assistant":
            if "tool_calls" in message:
                for call in sequence(message, "tool_calls"):
                    if isinstance(call, dict):
                        blocks.append(self.call(call))
            if not _EXTRAS.isdisjoint(message):
                blocks += self._extras(message)
        if "images" in message:
            for node in sequence(message, "images"):  # Ollama's are bare base64
                is_bare = isinstance(node, str)
                blocks += [Block("media", node, Media("image", data=node))] if is_bare else self.content_blocks([node])
        return blocks

    def call(self, node: Node) -> Block:
        inner = node.get("function") or node.get("custom") or node
        id, name = string(node, "id"), string(inner, "name")
        arguments = field(inner, "arguments" if "function" in node else "input" if "custom" in node else "args")
        arguments = field(inner, "arguments") if arguments is None else arguments
        return new_tuple(Block, ("call", node, arguments, name if id is None else id, name or "", id is None, False))

    def _extras(self, message: Node) -> list[Block]:
        blocks = [
            Block("reasoning", None, thought)
            for source in (message, *pick(message, *_EXTENSIONS))
            for thought in pick(source, *_REASONING_FIELDS)
        ]
        if isinstance(call := message.get("function_call"), dict) and not message.get("tool_calls"):
            name = string(call, "name")
            blocks.append(Block("call", call, call.get("arguments"), name, name or "", True))
        if audio := message.get("audio"):
            blocks.append(Block("media", audio, Media("audio", data=string(audio, "data"))))
        spoken = string(message, "refusal"), string(audio, "transcript")
        return blocks + [Block("text", None, text) for text in spoken if text]

    def block(self, node: Any) -> Block | None:
        label = string(node, "type")
        inner = field(node, label or "")
        match label:
            case "image_url" | "video_url" | "audio_url":
                url = string(inner, "url") or string(node, label)
                return Block("media", node, Media.at(label.removesuffix("_url"), url))
            case "input_audio":
                format = string(inner, "format")
                return Block("media", node, Media("audio", format and f"audio/{format}", None, string(inner, "data")))
            case "file":
                return Block("media", node, Media.at("file", string(inner, "file_data"), string(inner, "filename")))
            case "refusal":
                return Block("text", node, string(node, label) or "")
            case "reasoning" | "thinking":
                return Block("reasoning", node, node)
            case "tool_use":  # repeats one of `tool_calls`
                return Block("other", node)
        block = _ANTHROPIC.block(node)
        return None if block is None or block.kind == "result" else block._replace(id=None)

    def is_standard(self, body: Node) -> bool:
        """Whether a body is a message that any chat provider takes as it is."""
        role, content = body.get("role"), body.get("content")
        if role not in _ROLES[:-1] or not body.keys() <= _STANDARD_FIELDS or body.get("function_call"):
            return False
        if role == "tool" and not string(body, "tool_call_id"):
            return False
        for call in sequence(body, "tool_calls"):
            is_typed = string(field(call, "function"), "arguments") is not None or field(call, "custom")
            if not (is_typed and string(call, "id") and string(call, "type")):
                return False
        if isinstance(content, list):
            parts = _PARTS if role == "user" else ("text", "refusal")
            return all(field(part, "type") in parts and part.keys() == {"type", part["type"]} for part in content)
        return isinstance(content, str) or role == "assistant"

    def result_for(self, call: Block) -> Node:
        if not call.by_name:
            return {"role": "tool", "tool_call_id": call.id}
        return (
            {"role": "tool", "tool_name": call.id} if "function" in call.node else {"role": "function", "name": call.id}
        )

    def with_empty_arguments(self, node: Node) -> Node:
        if isinstance(node.get("function"), dict):
            return {**node, "function": {**node["function"], "arguments": "{}"}}
        return node | {key: "{}" for key in ("arguments", "args") if key in node}

    def with_call_id(self, node: Node, call_id: str) -> Node:
        return {**node, "tool_call_id" if "tool_call_id" in node else "id": call_id}

    def without_hosted_output(self, node: Node, placeholder: str) -> Node:
        return _ANTHROPIC.without_hosted_output(node, placeholder)

    def without_reasoning(self, message: Node, blocks: list[Block]) -> Node | None:
        edited = omit(super().without_reasoning(message, blocks) or {}, *_REASONING_FIELDS)
        extensions = (key for key in _EXTENSIONS if isinstance(edited.get(key), dict))
        return edited | {key: omit(edited[key], *_REASONING_FIELDS) for key in extensions}

    def opaque_keys(self, node: Node) -> tuple[str, ...]:
        label, data = node.get("type"), string(node, "data")
        if label in ("reasoning", "reasoning.text") and node.get("signature"):
            return ("reasoning", "text")
        is_audio = data is not None and " " not in data and ("format" in node or "transcript" in node)
        return ("data",) if is_audio or label == "reasoning.encrypted" else ()
