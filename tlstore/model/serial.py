"""A snapshot as JSON values, and back."""

import time
from collections.abc import Mapping
from typing import Any

from tlstore._fastmerge import copy_tree
from tlstore.errors import InvalidInput
from tlstore.model.codec import digest, freeze
from tlstore.model.control import METADATA
from tlstore.model.header import COLUMNS, Header
from tlstore.model.limits import LARGEST_INTEGER, check_id, check_key
from tlstore.model.merge import DIGEST_ONLY, SCALARS, State, digest_of
from tlstore.model.message import Message
from tlstore.model.session import Session, new_header
from tlstore.model.staging import STAGED
from tlstore.model.transcript import Transcript

_STORED = (
    *("id", "uuid", "parent_id", "root_id", "created_at", "updated_at"),
    *("revision", "head", "title_version", "metadata_version", "context_epoch"),
    *("tasks", "task_version", "permission", "child_wait", "questions", "loop"),
)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value._asdict() if hasattr(value, "_asdict") else value


def dump(session: Session) -> dict[str, Any]:
    content, (header, fields, transcript) = session._capture(), session._base
    data = {name: _plain(getattr(session, name)) for name in _STORED + SCALARS}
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
        "header": {name: getattr(header, name) for name in (*COLUMNS, "void")},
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
            "consumed": dict(session._consumed),
        },
    }
    return data


def restore(data: Mapping[str, Any]) -> Session:
    try:
        return _restore(data)
    except InvalidInput:
        raise
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise InvalidInput(f"not the result of Session.to_dict(): {error!r}") from None


def _restore(data: Mapping[str, Any]) -> Session:
    messages = {}
    for index, entry in enumerate(data.get("messages", ())):
        id, created_at = check_id(entry["id"], "message id"), float(entry.get("created_at", time.time()))
        if id in messages:
            raise InvalidInput(f"messages[{index}]: the id {id!r} is repeated")
        message = Message._wrap(entry["body"], f"messages[{index}]", id, created_at)
        messages[id] = message._with(turn_id=entry.get("turn_id"), archived=int(entry.get("archived", 0)))
    header = new_header(check_id(data["id"]))
    state = _restore_base(data["base"], messages) if "base" in data else State(header, {}, Transcript([], 0, 0, 0))
    if state.header.id != header.id:
        raise InvalidInput(f"the dict is a snapshot of {state.header.id!r}; use fork to copy it to {header.id!r}")
    session = Session._of(state)
    if "base" in data:
        _restore_staged(session, data["base"]["staged"], messages)
    for name in SCALARS:
        setattr(session, name, data.get(name, getattr(session, name)))
    session.messages = messages.values()
    session.metadata = freeze(data.get(METADATA, {}), "metadata")
    session.mark_saved()
    return session


def _restore_staged(session: Session, staged: Mapping[str, Any], messages: dict[str, Message]) -> None:
    for id in messages.keys() & staged["archived"]:
        messages[id] = messages[id]._with(archived=STAGED)
    for id in messages.keys() & staged["summaries"]:
        messages[id] = messages[id]._with(summary=STAGED)
    session._consumed = {check_key(key): check_key(call_id) for key, call_id in staged["consumed"].items()}


def _restore_base(base: Mapping[str, Any], messages: dict[str, Message]) -> State:
    header = Header([base["header"][name] for name in COLUMNS])
    header.void = bool(base["header"]["void"])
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
