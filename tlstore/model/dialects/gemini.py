"""Gemini's `Content`, in the API's camelCase and in the Python SDK's snake_case."""

from typing import Any

from tlstore.model.dialects._scan import ALL_RESULTS, CALLS, ID, PROMPT, SPEECH, TEXT
from tlstore.model.dialects.base import (
    Block,
    Dialect,
    Kind,
    Media,
    Node,
    ToolResult,
    field,
    media_kind,
    omit,
    sequence,
    string,
)

# The key that holds a part's payload. An SDK dump has a null under each of the others.
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("functionCall", "function_call"), "call"),
    **dict.fromkeys(("functionResponse", "function_response"), "result"),
    **dict.fromkeys(("executableCode", "executable_code", "toolCall", "tool_call"), "hosted_call"),
    **dict.fromkeys(("codeExecutionResult", "code_execution_result", "toolResponse", "tool_response"), "hosted_result"),
    **dict.fromkeys(("inlineData", "inline_data", "fileData", "file_data"), "media"),
}
_SIGNATURES = ("thoughtSignature", "thought_signature")
_DESCRIBED = ("video", "part", "speech", "document", "spreadsheet", "audio", "image")
# What may stand beside a payload, or alone.
_DETAILS = (
    *_SIGNATURES, "thought", "mediaResolution", "media_resolution", "mediaProcessing", "media_processing",
    "audioTranscription", "audio_transcription",
    *(f"{subject}{ending}" for subject in _DESCRIBED for ending in ("Metadata", "_metadata")),
)  # fmt: skip
_TEXT = {"text": TEXT, "thought": None}
_THOUGHT = {"text": TEXT}
_KEYED = ({"id": ID}, {"id": None, "name": ID})
_CALL = ({"functionCall": _KEYED}, {"function_call": _KEYED})
_FINAL = tuple({**keyed, "willContinue": None, "will_continue": None} for keyed in _KEYED)
_RESULT = ({"functionResponse": _FINAL}, {"function_response": _FINAL})


def _payload_key(part: Node) -> str:
    return next((key for key, value in part.items() if key in _KINDS and isinstance(value, dict)), "")


class Gemini(Dialect):
    results_field = "parts"
    spans_messages = results_together = starts_with_user = True
    opaque_fields = (*_SIGNATURES, "data")
    shapes = (
        (ALL_RESULTS, {"role": "user", "parts": [_RESULT], "content": None}),
        (PROMPT, {"role": "user", "parts": [_TEXT], "content": None}),
        (CALLS, {"role": "model", "parts": [(*_CALL, _THOUGHT), _CALL]}),
        (SPEECH, {"role": "model", "parts": [_THOUGHT, _TEXT]}),
    )

    def claims(self, message: Node) -> bool:
        if message.get("role") == "model" and not any(omit(message, "role").values()):
            return True
        return (
            isinstance(parts := message.get("parts"), list)
            and message.get("content") is None
            and message.get("role") in (None, "user", "model", "system", "tool", "function")
            # Other formats with `parts` label each one.
            and not any(field(part, "type") or field(part, "part_kind") or field(part, "kind") for part in parts)
        )

    def role(self, message: Node) -> str | None:
        role = message.get("role")
        if role is None and any(block.kind == "call" for block in self.blocks(message)):
            return "assistant"
        return "assistant" if role == "model" else "tool" if role == "function" else role

    def blocks(self, message: Node) -> list[Block]:
        return self.content_blocks(sequence(message, "parts"))

    def block(self, node: Any) -> Block | None:
        if not isinstance(node, dict):
            return None
        key = _payload_key(node)
        kind, inner = _KINDS.get(key), node.get(key, {})
        if kind in ("call", "result"):
            id, name = string(inner, "id"), string(inner, "name")
            value = inner.get("args" if kind == "call" else "response")
            continues = kind == "result" and bool(inner.get("willContinue") or inner.get("will_continue"))
            return Block(kind, node, value, id or name, name or "", not id, continues)
        if node.get("thought") is True and kind != "hosted_result":
            return Block("reasoning", node, string(node, "text"))
        if kind == "media":
            media_type = string(inner, "mimeType") or string(inner, "mime_type")
            name = string(inner, "displayName") or string(inner, "display_name")
            url = string(inner, "fileUri") or string(inner, "file_uri")
            return Block(kind, node, Media(media_kind(media_type), media_type, name, string(inner, "data"), url))
        if kind is not None:
            return Block(kind, node, inner, None, "code_execution" if "code" in key.lower() else "")
        if text := string(node, "text"):
            return Block("text", node, text)
        if any(omit(node, *_DETAILS).values()):
            return None
        return Block("other", node) if any(node.values()) else Block("text", node, "")

    def result(self, block: Block) -> ToolResult:
        output = block.value
        if isinstance(output, dict) and len(output) == 1:
            output = string(output, "output") or string(output, "result") or string(output, "error") or output
        return super().result(block._replace(value=output))._replace(is_error=bool(field(block.value, "error")))

    def output_blocks(self, result: Block) -> list[Block]:
        return super().output_blocks(result) + self.content_blocks(
            sequence(result.node[_payload_key(result.node)], "parts")
        )

    def is_blank(self, text: str) -> bool:
        return not text

    def result_for(self, call: Block) -> Node:
        key = _payload_key(call.node)
        names = {name: value for name in ("id", "name") if (value := string(call.node[key], name)) is not None}
        return {"functionResponse" if key == "functionCall" else "function_response": names}

    def with_output(self, node: Node, text: str, failed: bool) -> Node:
        key = _payload_key(node)
        return {**node, key: {**omit(node[key], "parts"), "response": {"error" if failed else "output": text}}}

    def without_hosted_output(self, node: Node, placeholder: str) -> Node:
        key = _payload_key(node)
        if key.startswith("tool"):
            return {**node, key: {**node[key], "response": {"output": placeholder}}}
        return {**node, key: {**node[key], "output": placeholder}}

    def filler(self, text: str) -> Node | None:
        return {"text": text}

    def user_message(self, text: str) -> Node | None:
        return {"role": "user", "parts": [{"text": text}]}

    def opaque_keys(self, node: Node) -> tuple[str, ...]:
        if node.get("thought") is True and any(map(node.get, _SIGNATURES)):
            return (*_SIGNATURES, "text")
        is_blob = " " not in (string(node, "data") or " ") and ("mimeType" in node or "mime_type" in node)
        return (*_SIGNATURES, "data") if is_blob else _SIGNATURES
