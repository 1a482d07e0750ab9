"""The versioned document behind `Session.to_dict` and `Session.from_dict`."""

import time
from collections.abc import Mapping
from typing import Any

from tlstore._fastmerge import copy_tree
from tlstore.errors import Error, InvalidInput, Unsupported
from tlstore.model.codec import digest, freeze
from tlstore.model.control import METADATA, Question
from tlstore.model.header import Header
from tlstore.model.limits import LARGEST_INTEGER, check_id, check_key, check_moment
from tlstore.model.merge import DIGEST_ONLY, SCALARS, Content, State, digest_of
from tlstore.model.message import STAGED, Message
from tlstore.model.readonly import Snapshot
from tlstore.model.transcript import Transcript

# Version 1 has no "version" key, and more header fields than are read.
VERSION = 2

_IDENTITY = ("id", "uuid", "parent_id", "root_id", "created_at", "updated_at")
_COUNTERS = ("revision", "head", "title_version", "metadata_version", "context_epoch")
_CONTROL = ("tasks", "task_version", "permission", "child_wait", "questions", "loop")
# What a snapshot shows of its header, and what a save or a merge compares with the store's.
_HEADER = _IDENTITY + _COUNTERS + SCALARS + ("born", "control", "rewound", "void", "title_by_person")


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, Question):
        return value._stored()
    return value._asdict() if hasattr(value, "_asdict") else value


def dump(session: Snapshot, content: Content, consumed: Mapping[str, str]) -> dict[str, Any]:
    header, fields, transcript = session._base
    data = {name: _plain(getattr(session, name)) for name in _IDENTITY + _COUNTERS + _CONTROL + SCALARS}
    data["version"] = VERSION
    data["metadata"] = copy_tree(content.metadata)
    data["messages"] = [
        {
            "id": message.id,
            "created_at": message.created_at,
            "turn_id": message.turn_id,
            "archived": message.archived,
            "body": message.to_dict(),
        }
        for message in content.messages()
    ]
    data["base"] = {
        "header": {name: getattr(header, name) for name in _HEADER},
        "fields": copy_tree(fields),
        "transcript": [transcript.head, transcript.last_position, transcript.partial, transcript.loaded],
        # A digest is enough to tell an edited message from the stored one.
        "messages": [
            [old.id, old.position, old._archived, old._summary, digest_of(old)]
            for old in (transcript.messages() if header.revision else ())
        ],
        "staged": {
            "archived": [message.id for message in content.messages() if message._archived == STAGED],
            "summaries": [message.id for message in content.messages() if message._summary == STAGED],
            "consumed": dict(consumed),
        },
    }
    return data


def parse(data: Mapping[str, Any]) -> tuple[State | None, dict[str, Any]]:
    """A document's base, if it has one, and the attributes to set on a snapshot of that base."""
    try:
        id, version = check_id(data["id"]), data.get("version", 1)
        if version > VERSION:
            raise Unsupported(f"the dict of session {id!r} has version {version}, above {VERSION}; upgrade tlstore")
        messages, base = _parse_messages(data.get("messages", ())), None
        attributes = {name: data[name] for name in SCALARS if name in data}
        if "base" in data:
            base, staged = _parse_base(data["base"], messages), data["base"]["staged"]
            if base.header.id != id:
                raise InvalidInput(f"the dict is a snapshot of {base.header.id!r}; use fork to copy it to {id!r}")
            messages |= {key: messages[key]._with(archived=STAGED) for key in messages.keys() & staged["archived"]}
            messages |= {key: messages[key]._with(summary=STAGED) for key in messages.keys() & staged["summaries"]}
            attributes["_consumed"] = {check_key(key): check_key(call) for key, call in staged["consumed"].items()}
        return base, attributes | {"messages": messages.values(), METADATA: freeze(data.get(METADATA, {}), METADATA)}
    except Error:
        raise
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise InvalidInput(f"not the result of Session.to_dict(): {error!r}") from None


def _parse_messages(entries: list[Any]) -> dict[str, Message]:
    messages = {}
    for index, entry in enumerate(entries):
        id, created_at = check_id(entry["id"], "message id"), float(entry.get("created_at", time.time()))
        check_moment(created_at, f"messages[{index}]: created_at")
        if id in messages:
            raise InvalidInput(f"messages[{index}]: the id {id!r} is repeated")
        message = Message._wrap(entry["body"], f"messages[{index}]", id, created_at)
        messages[id] = message._with(turn_id=entry.get("turn_id"), archived=int(entry.get("archived", 0)))
    return messages


def _parse_base(base: Mapping[str, Any], messages: dict[str, Message]) -> State:
    """The stored state. Each of `messages` that it holds is given its stored position."""
    header = Header()
    for name in _HEADER:
        setattr(header, name, base["header"][name])
    log = []
    for id, position, archived, summary, fingerprint in base["messages"]:
        mine = messages.get(id) or Message({}, id=id)
        old = mine = mine._with(position=position, archived=archived, summary=summary)
        if id in messages:
            messages[id] = mine
        if digest(mine._body).hex() != fingerprint:
            old = mine._with(content=Message({DIGEST_ONLY: fingerprint}))
        log.append(old)
    head, last_position, partial, loaded = base["transcript"]
    transcript = Transcript.of(log, head, last_position)._replace(partial=partial, loaded=loaded)
    fields = {
        space: {key: freeze(value, "base", LARGEST_INTEGER) for key, value in values.items()}
        for space, values in base["fields"].items()
    }
    return State(header, fields, transcript)
