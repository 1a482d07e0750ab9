"""Messages as JSON bodies: LangChain's own classes in the form of `model_dump()`, and chat dicts as they are."""

from typing import Any

from langchain_core import messages as lc

from tlstore.adapters.interface import MESSAGE_BYTES, Body, copy_tree, exact_copy

_CLASSES: dict[str, type[lc.BaseMessage]] = {
    cls.model_fields["type"].default: cls
    for cls in (
        *(lc.HumanMessage, lc.AIMessage, lc.ToolMessage, lc.SystemMessage, lc.ChatMessage, lc.FunctionMessage),
        *(lc.HumanMessageChunk, lc.AIMessageChunk, lc.ToolMessageChunk, lc.SystemMessageChunk, lc.RemoveMessage),
    )
}
_FIELDS: dict[type, set[str]] = {cls: set(cls.model_fields) for cls in _CLASSES.values()}
_SHOWN_FIELDS = "type", "role", "content", "name", "id", "tool_calls", "tool_call_id", "status"
_ROLES = {"human": "user", "user": "user", "ai": "assistant", "assistant": "assistant", "system": "system"}
_set = object.__setattr__


def is_message(value: object) -> bool:
    if type(value) is dict:
        return type(value.get("role")) is str
    return type(value) in _FIELDS or lc.BaseMessage in type(value).__mro__


def class_of(body: Body) -> type:
    """The class that a body is read back as."""
    label = body.get("type")
    return _CLASSES.get(label, dict) if type(label) is str and "additional_kwargs" in body else dict


def fields_of(message: Any) -> Body:
    """A message's live fields, not a copy."""
    if type(message) is dict:
        return message
    fields: Body = message.__dict__
    extra = message.__pydantic_extra__
    return {**fields, **extra} if extra else fields


def body_of(value: object) -> Body | None:
    """A private body from which `revive` rebuilds the value exactly, if there is one."""
    if not is_message(value):
        return None
    body: Body | None = exact_copy(fields_of(value), MESSAGE_BYTES)
    return body if body is not None and class_of(body) is type(value) else None


def view_of(message: object) -> Body | None:
    """What a person reads of a message that has no exact body, or of LangChain's short forms of one."""
    match message:
        case str():
            return {"role": "user", "content": message}
        case [str(role), str(content)] if role in _ROLES:
            return {"role": _ROLES[role], "content": content}
    if not is_message(message):
        return None
    fields = fields_of(message)
    view = {name: copy for name in _SHOWN_FIELDS if (copy := exact_copy(fields.get(name), MESSAGE_BYTES)) is not None}
    view.setdefault("content", str(fields.get("content", "")))
    return view


def revive(cls: Any, body: Body) -> Any:
    """A new message that shares nothing mutable with the body."""
    fields = copy_tree(body)
    if cls is dict:
        return fields
    names = set(fields)
    if names != _FIELDS[cls]:
        return cls.model_construct(**fields)
    # The fields came from a valid message, and validating them again is most of the cost of a load.
    message = object.__new__(cls)
    _set(message, "__dict__", fields)
    _set(message, "__pydantic_fields_set__", names)
    _set(message, "__pydantic_extra__", {})
    _set(message, "__pydantic_private__", None)
    return message
