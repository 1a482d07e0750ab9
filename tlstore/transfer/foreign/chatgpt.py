"""The conversations of a ChatGPT export, as chat messages."""

import contextlib
import json
import re
from collections.abc import Iterable
from typing import Any

from tlstore.errors import InvalidInput
from tlstore.model.codec import digest
from tlstore.model.dialects.base import field, omit, sequence
from tlstore.transfer.foreign._fields import moment, text_in
from tlstore.transfer.foreign.storing import store
from tlstore.transfer.foreign.tree import Bodies, Node, Tree
from tlstore.transfer.job import Job

_ROLES = ("user", "assistant", "system", "tool")
# Where each content type that has no `parts` keeps its text.
_TEXT_KEYS = (
    "user_profile", "user_instructions", "model_set_context", "title", "url", "summary", "result", "text", "content"
)  # fmt: skip
_UNSPOKEN_KEYS = ("content_type", "language", "parts", "response_format_name", "source_analysis_msg_id", "tether_id")
# Private-use characters enclose a citation, a name or a link, and separate its kind and its arguments.
_MARKER = re.compile("\ue200([^\ue200\ue201]*)\ue201|[\ue203-\ue206]")
_KEPT_KEYS = ("is_archived", "is_starred", "gizmo_id")


def recognises(entry: dict[str, Any]) -> bool:
    if not isinstance(mapping := entry.get("mapping"), dict):
        return False
    return "current_node" in entry or any(field(field(node, "message"), "author") for node in mapping.values())


def _part_text(part: object) -> str:
    """The export has only a pointer to an image or a recording, which no provider could open."""
    if isinstance(part, str):
        return part
    pointer = text_in(part, "asset_pointer") or text_in(field(part, "audio_asset_pointer"), "asset_pointer")
    kind = (text_in(part, "content_type") or "file").removesuffix("_asset_pointer")
    return text_in(part, "text") or (f"[{kind}: {pointer}]" if pointer else f"[{kind}]" if part else "")


def _text(message: dict[str, Any]) -> str:
    content = message.get("content")
    if not isinstance(content, dict):
        raise InvalidInput("it has no content object")
    texts = [_part_text(part) for part in sequence(content, "parts")]
    for source in sequence(content, "thoughts") or [content]:
        texts += [text for key in _TEXT_KEYS if (text := text_in(source, key))]
    if not any(texts) and any(omit(content, *_UNSPOKEN_KEYS).values()):
        texts.append(json.dumps(content, ensure_ascii=False))  # An unknown type is kept whole.
    names = (text_in(each, "name") for each in sequence(message.get("metadata"), "attachments"))
    return "\n".join(filter(None, [*texts, *(f"[file: {name}]" for name in names if name)]))


def _as_shown(text: str, references: Iterable[object]) -> str:
    """An answer with each marker as the Markdown that the export gives for it, or else as the words in it."""
    given = {text_in(each, "matched_text"): text_in(each, "alt") for each in references}
    return _MARKER.sub(lambda match: given.get(match[0]) or _marker_words(match[1] or ""), text)


def _marker_words(marker: str) -> str:
    kind, *arguments = marker.split("\ue202")
    if kind.endswith("entity") and arguments:
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            return str(json.loads(arguments[0])[1])  # After the entity's type.
    if kind in ("", "cite", "filecite", "i", "image_group"):
        return ""
    return " ".join(each for each in arguments if not re.fullmatch(r"turn\d+[a-z]+\d+", each))


def _tool_name(name: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_-]", "_", name)[:64]


def _call_id(node_id: str) -> str:
    return f"call_{digest(node_id).hex()[:24]}"


def _as_chat(id: str, message: object, open_call: str | None) -> dict[str, Any] | None:
    """None for a message that says nothing. `open_call` is the node of the call that a tool's output answers."""
    author = field(message, "author")
    if not isinstance(message, dict) or (role := text_in(author, "role")) not in _ROLES:
        raise InvalidInput("it has no author with a known role")
    text, kind = _text(message), text_in(message["content"], "content_type")
    recipient = text_in(message, "recipient") or "all"
    if role == "tool" and open_call is not None:
        return {"role": "tool", "tool_call_id": _call_id(open_call), "content": text}
    if not text or kind == "reasoning_recap":
        return None
    if role == "tool":  # A call takes one result, and some tools speak without one.
        return {"role": "assistant", "name": _tool_name(text_in(author, "name") or "tool"), "content": text}
    if kind == "thoughts":
        return {"role": "assistant", "content": "", "reasoning_content": text}
    if role == "assistant" and recipient != "all":
        function = {"name": _tool_name(recipient), "arguments": json.dumps({"input": text}, ensure_ascii=False)}
        call = {"id": _call_id(id), "type": "function", "function": function}
        return {"role": "assistant", "content": None, "tool_calls": [call]}
    if role == "assistant" and "\ue200" in text:
        text = _as_shown(text, sequence(message.get("metadata"), "content_references"))
    return {"role": "system" if kind in ("user_editable_context", "model_editable_context") else role, "content": text}


def read(job: Job, line: int, conversation: dict[str, Any]) -> None:
    """Store one conversation. The line of its `current_node` is the transcript."""
    mapping = conversation["mapping"]
    id = text_in(conversation, "conversation_id") or text_in(conversation, "id")
    id = id or f"chatgpt-{digest([conversation.get('create_time'), next(iter(mapping), None)]).hex()[:16]}"
    with Bodies(job.access) as bodies:
        tree = Tree(job.access, bodies, "chatgpt", id)
        tree.title = text_in(conversation, "title")
        tree.used(text_in(conversation, "default_model_slug"))
        for key in _KEPT_KEYS:
            tree.note(key, conversation.get(key) or None)
        _add_nodes(job, line, tree, mapping)
        tree.started_at = moment(conversation.get("create_time")) or tree.started_at
        tree.changed_at = max(tree.changed_at, moment(conversation.get("update_time")) or 0.0)
        current = text_in(conversation, "current_node")
        if (leaf := tree.nodes.get(current or "")) is None and tree.nodes:
            leaf = max(reversed(tree.nodes.values()), key=lambda node: (node.saved and node.saved.at) or 0.0)
            if current is not None:
                job.leave_out(line, f"the current_node of {id!r} is missing, so its newest line is the transcript")
        tree.leaf = leaf
        store(job, tree, line)


def _add_nodes(job: Job, line: int, tree: Tree, mapping: dict[str, Any]) -> None:
    children: dict[str | None, list[str]] = {}
    for id, node in mapping.items():
        if (above := text_in(node, "parent")) is not None and above not in mapping:
            job.leave_out(line, f"message {id!r} of {tree.id!r} follows one that is missing")
        children.setdefault(above if above in mapping else None, []).append(id)
    # With each node go its parent, the call that it could answer, and the time of the message before it.
    waiting: list[tuple[str, Node | None, str | None, float | None]] = [
        (id, None, None, None) for id in children.get(None, [])
    ]
    for id, parent, open_call, at in waiting:
        node, message = Node(id, parent, None), field(mapping[id], "message")
        try:
            if message is not None and (body := _as_chat(id, message, open_call)) is not None:
                at, open_call = moment(message.get("create_time")) or at, id if "tool_calls" in body else None
                node.saved, node.may_title = tree.bodies.save(id, body, at), body["role"] == "user"
                tree.used(text_in(message.get("metadata"), "model_slug"))
        except InvalidInput as error:
            job.leave_out(line, f"message {id!r} of {tree.id!r}: {error}")
        tree.add(node)
        waiting += [(child, node, open_call, at) for child in children.get(id, [])]
    if lost := len(mapping) - len(waiting):
        job.leave_out(line, f"{lost} messages of {tree.id!r} follow each other in a circle")
