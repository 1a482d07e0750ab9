"""The lines of an export: how a row is written, and how one is checked and filtered on its way back."""

import base64
import math
import types
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from tlstore.control import children
from tlstore.errors import InvalidInput
from tlstore.model import codec, control, limits
from tlstore.model.header import STATUSES
from tlstore.model.limits import MESSAGE_BYTES, check_id, check_key, check_text
from tlstore.model.message import encode_message
from tlstore.results import TurnOutcome
from tlstore.scheduling.leases import RUN_ENDED
from tlstore.storage.dump import Row
from tlstore.storage.engine.connection import decoded
from tlstore.storage.tables import inbox, turns
from tlstore.storage.tables.keys import MAX_POSITION
from tlstore.transaction.access import Access

HEADER, SESSION_END, END = "tlstore-export", "end-session", "end"
FORMAT = 1

# The one value of a row that is stored as JSON, and is written as it is.
_JSON = {"message": "body", "turn": "entries", "field": "value", "inbox": "body", "usage": "record", "state": "value"}
# Counters go on rising after an import, and must never overflow.
_LARGEST_COUNTER = 1 << 53
_LATEST_TIME = 1e15


def line_of(kind: str, values: dict[str, Any]) -> bytes:
    """Raises `StorageError` if the row is damaged."""
    embedded = _JSON.get(kind)
    plain = {
        name: base64.b64encode(value).decode() if isinstance(value, bytes) else value
        for name, value in values.items()
        if name != embedded
    }
    line = codec.encode({"type": kind, **plain}, kind, limits.LARGEST_INTEGER)
    if embedded is None:
        return line + b"\n"
    raw = values[embedded]
    if raw is not None or kind != "inbox":
        decoded(raw, f"{kind} {values.get('id', values.get('key'))!r}")
    return b'%b,"%b":%b}\n' % (line[:-1], embedded.encode(), b"null" if raw is None else raw)


_Check = Callable[[Any, str], Any]


def _integer(least: int, most: int) -> _Check:
    def check(value: Any, name: str) -> int:
        if type(value) is not int or not least <= value <= most:
            raise InvalidInput(f"{name} must be an integer from {least} to {most}")
        return value

    return check


def _one_of(*choices: str) -> _Check:
    def check(value: Any, name: str) -> Any:
        if value not in choices:
            raise InvalidInput(f"{name} must be one of {', '.join(choices)}")
        return value

    return check


def _optional(check: _Check) -> _Check:
    return lambda value, name: None if value is None else check(value, name)


def _time(value: Any, name: str) -> float:
    if type(value) not in (int, float) or not -_LATEST_TIME < value < _LATEST_TIME:
        raise InvalidInput(f"{name} must be seconds since the epoch")
    return float(value)


def _bytes(value: Any, name: str) -> bytes:
    try:
        return base64.b64decode(value, validate=True)
    except (ValueError, TypeError):
        raise InvalidInput(f"{name} must be base64") from None


def _key(value: Any, _: str) -> str:
    return check_key(value)


def _long_text(value: Any, name: str) -> str:
    return check_text(value, name, MESSAGE_BYTES)


def _anything(value: Any, _: str) -> Any:
    return value


_FLAG, _COUNTER, _PLACE = _integer(0, 1), _integer(0, _LARGEST_COUNTER), _integer(1, MAX_POSITION - 1)
_CHECKS: dict[str, dict[str, _Check]] = {
    "session": {
        **dict.fromkeys(("id", "uuid"), check_id),
        **dict.fromkeys(("parent_id", "parent_uuid"), _optional(check_id)),
        **dict.fromkeys(("created_at", "updated_at"), _time),
        **dict.fromkeys(("woken_at", "ready_at"), _optional(_time)),
        **dict.fromkeys(("title", "model"), _optional(_long_text)),
        **dict.fromkeys(("title_by_person", "pinned"), _FLAG),
        **dict.fromkeys(("title_version", "metadata_version", "context_epoch"), _COUNTER),
        **dict.fromkeys(("epoch", "attempt", "revision"), _COUNTER),
        **dict.fromkeys(("last_position", "delivered"), _integer(0, MAX_POSITION - 1)),
        "status": _one_of(*STATUSES),
    },
    "message": {
        "id": check_id,
        "created_at": _time,
        "turn_id": _optional(check_id),
        "archived": _integer(0, MAX_POSITION >> 1),
        "summary": _integer(0, MAX_POSITION >> 1),
        "position": _PLACE,
        "body": _anything,
    },
    "removed": {"id": check_id},
    "turn": {
        "id": check_id,
        "outcome": _one_of(*TurnOutcome, turns.ABORTED, turns.REWOUND),
        "digest": _optional(_bytes),
        "entries": lambda value, name: _shaped(value, list[str], name),
    },
    "field": {"space": check_id, "key": _long_text, "value": _anything},
    "inbox": {
        "kind": _one_of(inbox.INPUT, inbox.LOOP),
        "id": check_id,
        "state": _anything,
        "wake": _integer(0, inbox.ENDS_WAIT),
        "delivered_at": _time,
        "digest": _bytes,
        "sequence": _PLACE,
        "body": _anything,
    },
    "usage": {
        "key": _optional(check_id),
        "model": _optional(_long_text),
        "created_at": _time,
        "sequence": _PLACE,
        "record": lambda value, name: _shaped(value, dict, name),
    },
    "record": {"space": check_id, "key": _key, "value": _bytes},
    "draft": {"turn_id": check_id, "text": _long_text},
    "state": {"namespace": check_id, "key": _key, "value": _anything},
}

_INBOX_STATES = {
    inbox.INPUT: _one_of("pending", "admitted", "cancelled"),
    inbox.LOOP: _one_of("pending", "applied", "rejected"),
}

# The shapes that the store relies on in a session's fields, by space or by space and key.
_SHAPES: dict[object, Any] = {
    control.QUESTIONS: control.Question,
    control.ARCHIVES: control.ArchiveEvent,
    control.CONSUMED: str,
    children._CURSOR: int,
    control.CLOSED_QUESTIONS: tuple[str, int],
    (control.GUARDED, "child_wait"): control.ChildWait,
    (control.GUARDED, "permission"): control.Posture,
    (control.GUARDED, "loop"): control.Loop,
    (control.GUARDED, "outcome"): control.ChildStatus,
    (control.GUARDED, "tasks"): list,
    (control.GUARDED, "task_version"): int,
}

_hints = cache(get_type_hints)


def _fits(value: Any, shape: Any) -> bool:
    """Whether JSON matches a type annotation. A NamedTuple stands for an object with its fields."""
    origin, parts = get_origin(shape), get_args(shape)
    if origin in (Union, types.UnionType):
        return any(_fits(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin is list:
        return type(value) is list and all(_fits(item, parts[0]) for item in value)
    if origin is tuple:
        return type(value) is list and len(value) >= len(parts) and all(map(_fits, value, parts))
    if origin is dict:
        return type(value) is dict and all(_fits(item, parts[1]) for item in value.values())
    if hasattr(shape, "_fields"):
        hints = _hints(shape)
        return (
            type(value) is dict
            and hints.keys() - shape._field_defaults.keys() <= value.keys() <= hints.keys()
            and all(_fits(item, hints[name]) for name, item in value.items())
        )
    if shape is float:
        return (type(value) is float and not math.isnan(value)) or (type(value) is int and abs(value) < 1 << 63)
    return shape is Any or type(value) is shape


def _shaped(value: Any, shape: Any, name: str) -> Any:
    if not _fits(value, shape):
        raise InvalidInput(f"{name} does not have the form that tlstore writes")
    return value


def checked_row(entry: dict[str, Any]) -> Row:
    """The row on a line, with its JSON still decoded. Raises `InvalidInput`."""
    kind = entry.get("type")
    if not isinstance(kind, str) or kind not in _CHECKS:
        raise InvalidInput(f"unknown type {kind!r:.60}")
    checks = _CHECKS[kind]
    if missing := checks.keys() - entry.keys():
        raise InvalidInput(f"the {kind} has no {min(missing)}")
    values = {name: check(entry[name], name) for name, check in checks.items()}
    if kind == "inbox":
        _INBOX_STATES[values["kind"]](values["state"], "state")
    elif kind == "field":
        space, key = values["space"], values["key"]
        _shaped(values["value"], _SHAPES.get(space) or _SHAPES.get((space, key), Any), f"{space}[{key!r:.60}]")
    return kind, values


def storable_row(access: Access, kind: str, values: dict[str, Any]) -> Row:
    """A checked row as the store's policy lets it reach the disk, with its JSON encoded."""
    for name in ("title", "model", "text"):
        if values.get(name) is not None:
            values[name] = access.filtered_text(values[name])
    if kind == "message":
        _, body, values["body"] = encode_message(values["body"], "body", access.policy)
        return (kind, values) if body is not None else ("removed", {"id": values["id"]})
    if kind == "inbox":
        values["body"] = _inbox_body(access, values)
    elif kind == "state" or (kind == "field" and values["space"] == control.METADATA):
        values["value"] = access.encode_under(values["key"], values["value"], "value")
        values["key"] = access.filtered_key(values["key"])
    elif kind in _JSON:
        name = _JSON[kind]
        values[name] = codec.encode(
            access.filtered(codec.freeze(values[name], name, MESSAGE_BYTES)), name, MESSAGE_BYTES
        )
    return kind, values


def _inbox_body(access: Access, values: dict[str, Any]) -> bytes | None:
    body, pending = values["body"], values["state"] == "pending"
    if values["kind"] == inbox.LOOP:
        if pending:  # A command is bound to one run, which has not come along.
            values["state"], body = "rejected", RUN_ENDED
        if type(body) is not dict or not _fits(body.get("loop"), control.Loop | None):
            raise InvalidInput("body is not the outcome of a loop command")
        return codec.encode(access.storable(body, "body"), "body")
    if not pending:
        return None
    _, kept, raw = encode_message(body, "body", access.policy)
    if kept is None:
        values["state"] = "cancelled"
        return None
    if access.policy is not None:
        values["digest"] = codec.digest(kept)
    return raw
