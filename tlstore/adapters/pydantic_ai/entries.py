"""A conversation's entries, which are its session's messages under the entries' ids.

The line that ends in the head is the transcript, and the other lines are set aside. A fork has its own copy of each
entry that it shares, so removing one session never changes another.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic import ValidationError
from pydantic_ai.conversation_store import ConversationEntry
from pydantic_ai.messages import ModelMessagesTypeAdapter

from tlstore.adapters.interface import (
    Backend,
    Encoded,
    Message,
    StoredSession,
    StoreTx,
    check_id,
    copy_tree,
    encode_message,
    shared_body,
)
from tlstore.errors import InvalidInput, StorageError


class Run(NamedTuple):
    """Entries in a row, as they are stored and as they would be read back, and the id of the one that they follow."""

    parent_id: str | None
    encoded: list[Encoded]
    decoded: list[ConversationEntry]


def encode(backend: Backend, entries: Sequence[ConversationEntry]) -> list[Run]:
    """Raises `InvalidInput` for a message that could not be loaded again."""
    bodies = ModelMessagesTypeAdapter.dump_python([entry.message for entry in entries], mode="json")
    encoded = [
        encode_message(Message(body, id=check_id(entry.id, "entry id")), f"new_entries[{index}]", backend.policy)
        for index, (entry, body) in enumerate(zip(entries, bodies, strict=True))
    ]
    try:
        messages = ModelMessagesTypeAdapter.validate_python(copy_tree([each.body for each in encoded]))
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidInput(f"Pydantic AI could not load the new message at {first['loc']}: {first['msg']}") from None
    runs: list[Run] = []
    for entry, stored, message in zip(entries, encoded, messages, strict=True):
        if not runs or entry.parent_id != runs[-1].decoded[-1].id:
            runs.append(Run(entry.parent_id, [], []))
        runs[-1].encoded.append(stored)
        runs[-1].decoded.append(ConversationEntry(id=entry.id, parent_id=entry.parent_id, message=message))
    return runs


def decode(line: list[Message], parent_id: str | None) -> list[ConversationEntry]:
    """Messages in a row, which follow the entry `parent_id`. Raises `StorageError` for one that does not load."""
    try:
        messages = ModelMessagesTypeAdapter.validate_python(copy_tree([shared_body(each) for each in line]))
    except ValidationError as error:
        first = error.errors()[0]
        raise StorageError(
            f"Pydantic AI cannot load message {line[int(first['loc'][0])].id!r} ({first['msg']}); "
            "it is damaged, which `tlstore check` shows, or a newer Pydantic AI wrote it"
        ) from error
    parents = [parent_id, *(stored.id for stored in line)]
    return [
        ConversationEntry(id=stored.id, parent_id=parent, message=message)
        for stored, parent, message in zip(line, parents, messages, strict=False)
    ]


def last_id(session: StoredSession) -> str | None:
    return next((message.id for message in session.tail(1)), None)


def holder(store: StoreTx, entry_id: str, likely: str | None) -> StoredSession | None:
    """A session that has an entry: the one with the id `likely` if it does, and otherwise any."""
    if likely is not None and (session := store.find(likely)) is not None and session.has(entry_id):
        return session
    return store.holding(entry_id)


def move_to(backend: Backend, store: StoreTx, session: StoredSession, entry_id: str | None, likely: str | None) -> bool:
    """End the transcript in an entry, copying what it lacks of that entry's history. False if no session has it."""
    if entry_id is None or session.has(entry_id):
        session.end_at(entry_id)
        return True
    if (source := holder(store, entry_id, likely)) is None:
        return False
    line = source.line(entry_id)
    shared = next(count for count, message in enumerate(line) if not session.has(message.id))
    session.end_at(line[shared - 1].id if shared else None)
    session.append(backend.encode_all(line[shared:]))
    return True
