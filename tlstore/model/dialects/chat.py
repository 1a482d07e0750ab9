"""OpenAI's Chat Completions, its legacy `function_call`, and the fields that gateways add."""

from typing import Any, ClassVar

from tlstore.model.dialects._scan import CALLS, ID, PROMPT, RESULTS, SPEECH, TEXT
from tlstore.model.dialects.anthropic import Anthropic
from tlstore.model.dialects.base import Block, Dialect, Node, Shapes, omit, pick, sequence, string

_ROLES = ("user", "assistant", "tool", "system", "developer", "function")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "reasoning_details", "thinking_blocks")
_EXTENSIONS = ("additional_kwargs", "provider_specific_fields")
_EXTRAS = frozenset((*_REASONING_FIELDS, *_EXTENSIONS, "function_call", "refusal", "audio", "images"))
_MEDIA = {"image_url": "image", "input_audio": "audio", "file": "file"}
# Gateways pass Anthropic's blocks through.
_ANTHROPIC = Anthropic()


class Chat(Dialect):
    opaque_fields = ("data", "signature")
    shapes: ClassVar[Shapes] = (
        (PROMPT, {"role": "user", "content": TEXT}),
        (PROMPT, {"role": "system", "content": TEXT}),
        (CALLS, {"role": "assistant", "tool_calls": [{"id": ID}]}),
        (SPEECH, {"role": "assistant", "content": TEXT, "tool_calls": None, "function_call": None}),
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
            name = string(message, "name") or ""
            if message.get("role") == "function":
                return [Block("result", message, content, name or None, name, True)]
            return [Block("result", message, content, string(message, "tool_call_id"), name)]
        blocks = self.content_blocks(content)
        if role == "assistant":
            if "tool_calls" in message:
                blocks += [self._call(call) for call in sequence(message, "tool_calls") if isinstance(call, dict)]
            if not _EXTRAS.isdisjoint(message):
                blocks += self._extras(message)
        return blocks

    def _call(self, node: Node) -> Block:
        inner = node.get("function") or node.get("custom") or node
        arguments = next(iter(pick(inner, "arguments", "input", "args")), None)
        return Block("call", node, arguments, string(node, "id"), string(inner, "name") or "")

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
            blocks.append(Block("media", audio, "audio"))
        spoken = string(message, "refusal"), string(audio, "transcript")
        return (
            blocks
            + [Block("text", None, text) for text in spoken if text]
            + self.content_blocks(sequence(message, "images"))
        )

    def block(self, node: Any) -> Block | None:
        label = string(node, "type")
        if label in _MEDIA:
            return Block("media", node, _MEDIA[label])
        if label == "refusal":
            return Block("text", node, string(node, "refusal") or "")
        if label in ("reasoning", "thinking"):
            return Block("reasoning", node, node)
        block = _ANTHROPIC.block(node)
        return Block("other", node, block.value) if block and block.kind in ("call", "result") else block

    def result_for(self, call: Block) -> Node:
        return {"role": "function", "name": call.id} if call.by_name else {"role": "tool", "tool_call_id": call.id}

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
