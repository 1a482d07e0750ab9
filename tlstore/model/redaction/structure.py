"""Which parts of a message belong to its dialect or framework, and which to the user.

In a message, keys are the format's and strings are text, unless `part_of` says otherwise. So a field that a
provider adds later keeps its name, and has its text masked.
"""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from tlstore.model.dialects import opaque_keys
from tlstore.model.dialects.pydantic_ai import is_file

Node = dict[Any, Any]


class Part(Enum):
    FORMAT = auto()  # the format's keys, around text
    USER = auto()  # the user's keys and values
    NAME = auto()  # ids, labels, times and signatures
    MEDIA = auto()
    BY_ID = auto()  # a map from ids to the format's objects
    RESPONSE = auto()  # the user's, but for the keys in which Gemini wraps a tool's result
    SPEAKER = auto()  # a person's name, in which providers allow no brackets


ROLES = frozenset(("user", "assistant", "system", "developer", "tool", "function", "model", "human", "ai"))
RESPONSE_KEYS = frozenset(("output", "result", "error"))

_ID = r"(?:^|_)(?:id|uuid|ts|timestamp|signature)s?$|[a-z](?:Id|ID|Uuid|UUID|Signature|Timestamp)s?$|(?:_at|At)$"
_LABEL = (
    r"(?:^|_)(?:role|type|kind|status|mode|level|tier|format|version|model|provider|encoding|offset|ttl)_?$"
    r"|[a-z](?:Type|Kind|Status|Mode|Level|Tier|Format|Version|Offset)$"
    r"|^(?:stop|finish|turn_complete|done)_?[rR]eason$"
)
_LABELS = frozenset((
    "name", "tool_name", "toolName", "server_name", "server_label", "namespace", "object", "detail", "phase",
    "execution", "outcome", "language", "scheduling", "modality", "error_code", "null_value", "button", "subtype",
    "operation", "trigger", "hookEvent", "hookName", "entrypoint", "media_processing", "mediaProcessing",
    "chunk_position", "inference_geo", "speed", "lc_source", "context",
))  # fmt: skip
# Nothing under these keys is text.
_NAMES = frozenset((
    "author", "branch", "isolation_scope", "node_info", "transfer_to_agent", "route", "agent_state", "auth_scheme",
    "authScheme", "credential_key", "credentialKey", "cache_metadata", "cache_control", "caller", "content_layers",
    "usage", "usage_metadata", "usageMetadata", "token_usage", "sdk_blob", "sdkBlob", "fingerprint",
    "input_schema", "inputSchema", "parameters",
    "__gemini_function_call_thought_signatures__", "__openai_function_call_ids__",
))  # fmt: skip
_USERS = frozenset((
    "input", "args", "arguments", "metadata", "custom_metadata", "part_metadata", "state_delta", "stateDelta",
    "artifact_delta", "artifact", "payload", "set_model_response", "json", "structuredContent", "env",
))  # fmt: skip
_BY_ID = frozenset(("requested_auth_configs", "requested_tool_confirmations"))
_MEDIA = frozenset(("image_url", "file_url", "file_uri", "fileUri", "file_data", "base64", "bytes"))
_MEDIA_TYPES = frozenset(("image", "audio", "video", "file", "url", "base64", "document"))
_MEDIA_HOLDERS = frozenset(("image_url", "input_audio", "audio", "inline_data", "inlineData", "image"))
_BLOCK_TYPES = _MEDIA_TYPES | {"image_url", "input_audio", "input_image", "input_file", "computer_screenshot"}
_MEDIA_FIELDS = _MEDIA | {"data", "source", "input_audio", "mime_type", "mimeType", "media_type"}
_CIPHERTEXT = ("encrypted_content", "encrypted_index", "encrypted_stdout")
_REASONING_TYPES = ("thinking", "reasoning", "reasoning.text")
# In Pydantic AI's messages and parts. Other formats have text under some of these keys.
_PYDANTIC_NAMES = frozenset((
    "state", "duration", "model_name", "provider_name", "provider_url", "canonical_system", "workspace_ref",
    "history_digest", "scope", "speaker", "ui_visibility", "retry", "source", "rendering", "compaction_survival",
    "settings", "on_change", "placement", "key", "tag", "dynamic_ref", "base_hash", "content_hash", "loaded",
    "unloaded", "tools_added", "tools_removed", "_private_tools", "_prepared_tools", "content_file_digests",
    "identifier", "force_download", "granularity",
))  # fmt: skip


def label_of(node: Node, key: str = "type") -> str:
    return label if isinstance(label := node.get(key), str) else ""


def _type_of(node: Node) -> str:
    return label_of(node) or label_of(node, "part_kind")


@lru_cache(4096)
def is_field_name(key: str) -> bool:
    """Whether a key could be one that a format or a class defines."""
    return re.fullmatch(r"[a-z_$][\w$]*", key, re.ASCII) is not None


@lru_cache(4096)
def _by_key(key: str) -> Part | None:
    """None for a label, which is text after all if it has a space."""
    if key in _NAMES or key in _CIPHERTEXT or re.search(_ID, key):
        return Part.NAME
    if key in _LABELS or re.search(_LABEL, key):
        return None
    return Part.BY_ID if key in _BY_ID else Part.USER if key in _USERS else Part.FORMAT


def part_of(node: Node, key: str, holder: str) -> Part:
    """What one value is in an object of a format. `holder` is the key that the object is under."""
    value, part = node[key], _by_key(key)
    if _is_pydantic(node, holder) and (own := _pydantic_part(node, key)) is not None:
        return own
    if isinstance(value, str | bytes):
        if key == "name" and (label_of(node, "role") or label_of(node)) in ("user", "human"):
            return Part.SPEAKER
        if _is_media(node, key, holder):
            return Part.MEDIA
        if part is None:
            return Part.FORMAT if isinstance(value, bytes) or " " in value else Part.NAME
    elif key in ("args", "response") and re.match("adk_|transfer_to_agent$", label_of(node, "name")):
        return Part.NAME if node["name"] == "transfer_to_agent" else Part.FORMAT
    elif key == "response":
        return Part.RESPONSE
    elif key == "output" and "author" in node:
        return Part.USER
    return part or Part.FORMAT


def _is_pydantic(node: Node, holder: str) -> bool:
    if "part_kind" in node or holder in ("failed_attempts", "timestamps"):
        return True
    kind = label_of(node, "kind")
    return kind == "structured-content" or (kind in ("request", "response") and "parts" in node) or is_file(node)


def _pydantic_part(node: Node, key: str) -> Part | None:
    if key in _PYDANTIC_NAMES:
        return Part.NAME
    if key in ("data", "url") and is_file(node):
        return Part.MEDIA
    if key == "args" or (key == "content" and label_of(node, "part_kind").endswith("tool-return")):
        # The framework's own tools have arguments and output of a fixed shape.
        return Part.FORMAT if node.get("tool_kind") else Part.USER
    return Part.USER if key in ("value", "vendor_metadata") else None


def _is_media(node: Node, key: str, holder: str) -> bool:
    if key in ("data", "url"):
        labelled = label_of(node) in _MEDIA_TYPES and node.get("source_type") != "text"
        return labelled or holder in _MEDIA_HOLDERS or key in opaque_keys(node)
    return key in _MEDIA or (key == "result" and key in opaque_keys(node))


def is_message(node: Node) -> bool:
    """Whether an object among a user's values is a message."""
    speaker = label_of(node, "role") or label_of(node)
    if speaker in ROLES:
        return "content" in node or "parts" in node or "tool_calls" in node
    return "content" in node and "additional_kwargs" in node


def is_block(node: Node) -> bool:
    """Whether an object among a user's values is media, or a part of a message that stands alone."""
    label = label_of(node)
    if label in _BLOCK_TYPES or "mime_type" in node or "mimeType" in node:
        return not _MEDIA_FIELDS.isdisjoint(node.keys() - {"mime_type", "mimeType"})
    if is_file(node):
        return True
    if label == "tool_call":
        return "args" in node
    return (label == "text" and "text" in node) or bool(label and ("call_id" in node or is_signed(node)))


def has_format(body: Node) -> bool:
    """Whether a stored message is in some format, known or not, rather than a user's own object."""
    return any(key in body for key in ("role", "type", "author", "parts", "kind", "__enc__"))


def is_signed(node: Node) -> bool:
    """Whether the provider refuses this object once its text has changed."""
    if node.get("thought") is True:
        return bool(node.get("thought_signature") or node.get("thoughtSignature"))
    label = _type_of(node)
    if label not in (*_REASONING_TYPES, "compaction") and (label or "text" not in node):
        return False
    extras = node.get("extras")
    return bool(
        node.get("signature")
        or (label != "compaction" and node.get("encrypted_content"))
        or (isinstance(extras, dict) and extras.get("signature"))
    )


def is_encrypted(node: Node) -> bool:
    """Whether an object stands for part of the conversation in a form that tlstore cannot read."""
    is_summary = _type_of(node) == "compaction" and node.get("encrypted_content") and not node.get("content")
    return bool(is_summary) or ("__enc__" in node and "payload" in node)


def is_encrypted_reasoning(node: Node) -> bool:
    label = label_of(node)
    if label_of(node, "part_kind") == "thinking":
        return bool(node.get("signature")) and not node.get("content")
    return label in ("redacted_thinking", "reasoning.encrypted") or bool(
        label == "reasoning" and node.get("encrypted_content")
    )


SEALED_CLUES = "encrypted", "redacted_thinking", "__enc__", '"part_kind":"thinking"'


def may_be_sealed(raw: bytes) -> bool:
    """A quick test of encoded JSON for what `is_encrypted` and `is_encrypted_reasoning` find."""
    return any(clue.encode() in raw for clue in SEALED_CLUES)


def framework_prefix(key: str) -> str:
    """The start of a key of the user's that a framework reads: ADK's scopes, and the whole of its own keys."""
    match = re.match(r"(?:app|user|temp):|(?:_adk\w*|__\w+__|claude_summary)\Z", key, re.ASCII)
    return match[0] if match else ""
