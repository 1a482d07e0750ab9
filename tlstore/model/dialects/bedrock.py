"""Amazon Bedrock's Converse API: each block in `content` has one key, which names its kind."""

from typing import Any

from tlstore.model.dialects._scan import ALL_RESULTS, CALLS, ID, NULL_ONLY, PROMPT, SPEECH, TEXT
from tlstore.model.dialects.base import Block, Dialect, Media, Node, ToolResult, as_json, field, string, text_under

_MEDIA = ("image", "document", "video", "audio")
_OTHER = ("cachePoint", "searchResult", "toolAddition", "toolRemoval")
_KEYS = frozenset(
    ("text", "json", "toolUse", "toolResult", "reasoningContent", "citationsContent", "guardContent", *_MEDIA, *_OTHER)
)
_TEXT = {"text": TEXT, "type": None}
_SAID: tuple[Node, ...] = (_TEXT, {"reasoningContent": {}})
_USE = {"toolUse": {"toolUseId": ID, "type": None}}


def _key(node: object) -> str | None:
    return next((key for key in node if key in _KEYS), None) if isinstance(node, dict) and "type" not in node else None


class Bedrock(Dialect):
    results_field = "content"
    results_lead = results_together = refuses_lone_reasoning = unique_call_ids = alternates_roles = True
    starts_with_user = True
    opaque_fields = ("signature", "bytes", "redactedContent")
    shapes = (
        (ALL_RESULTS, {"role": "user", "content": [{"toolResult": {"toolUseId": ID, "type": None}}]}),
        (PROMPT, {"role": "user", "content": [_TEXT]}),
        (CALLS, {"role": "assistant", "content": [(_USE, *_SAID), _USE], "tool_calls": NULL_ONLY}),
        (SPEECH, {"role": "assistant", "content": [_SAID, _TEXT], "tool_calls": NULL_ONLY}),
    )

    def claims(self, message: Node) -> bool:
        return (
            isinstance(content := message.get("content"), list)
            and message.get("role") in ("user", "assistant", "system")
            and not message.get("tool_calls")
            and any(map(_key, content))
        )

    def blocks(self, message: Node) -> list[Block]:
        return self.content_blocks(message["content"])

    def block(self, node: Any) -> Block | None:
        if (key := _key(node)) is None:
            return None
        inner = node[key]
        if key in ("toolUse", "toolResult"):
            if not isinstance(inner, dict):
                return None
            # Only the provider's own tools have a type, and the provider pairs those.
            id = None if inner.get("type") else string(inner, "toolUseId")
            if key == "toolResult":
                return Block("hosted_result" if inner.get("type") else "result", node, inner.get("content"), id)
            name = string(inner, "name") or ""
            return Block("hosted_call" if inner.get("type") else "call", node, inner.get("input"), id, name)
        if key == "reasoningContent":
            return Block("reasoning", node, string(field(inner, "reasoningText"), "text"))
        if key in _MEDIA:
            source, format = field(inner, "source"), string(inner, "format")
            media_type = format and f"{'application' if key == 'document' else key}/{format}"
            url = string(field(source, "s3Location"), "uri")
            media = Media(key, media_type, string(inner, "name"), string(source, "bytes"), url, string(source, "text"))
            return Block("media", node, media)
        if key in _OTHER:
            return Block("other", node, inner if key == "searchResult" else None)
        text = as_json(inner) if key == "json" else text_under(inner, "content", "text")
        return Block("text" if text or key == "text" else "other", node, text)

    def result(self, block: Block) -> ToolResult:
        return super().result(block._replace(node=block.node["toolResult"]))

    def document_text(self, node: Any) -> str:
        return text_under(field(field(node, "document"), "source"), "content", "text")

    def is_blank(self, text: str) -> bool:
        return not text.strip()

    def result_for(self, call: Block) -> Node:
        return {"toolResult": {"toolUseId": call.id}}

    def with_output(self, node: Node, text: str, failed: bool) -> Node:
        inner = {**node["toolResult"], "content": [{"text": text}]}
        return {**node, "toolResult": {**inner, "status": "error"} if failed else inner}

    def without_hosted_output(self, node: Node, placeholder: str) -> Node:
        return self.with_output(node, placeholder, False)

    def with_empty_arguments(self, node: Node) -> Node:
        return {**node, "toolUse": {**node["toolUse"], "input": {}}}

    def with_call_id(self, node: Node, call_id: str) -> Node:
        key = "toolUse" if _key(node) == "toolUse" else "toolResult"
        return {**node, key: {**node[key], "toolUseId": call_id}}

    def filler(self, text: str) -> Node | None:
        return {"text": text}

    def user_message(self, text: str) -> Node | None:
        return {"role": "user", "content": [{"text": text}]}

    def opaque_keys(self, node: Node) -> tuple[str, ...]:
        if node.keys() == {"text", "signature"}:
            return ("text", "signature")
        return tuple(node.keys() & {"bytes", "redactedContent"}) if len(node) == 1 else ()
