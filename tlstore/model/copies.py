"""Recognising the dicts that `read_messages` returned, when they are put back in place of their messages.

Such dicts have no ids, so a save would store the history a second time. They are known by identity, never by content.
"""

import weakref
from collections import deque
from typing import Any

from tlstore.errors import InvalidInput
from tlstore.model.message import Body, Message
from tlstore.model.transcript import Transcript

# The first and last dict of a session's latest reads. Its snapshots share this, and it goes when they do.
Recent = deque[Body]
_recent: "weakref.WeakValueDictionary[str, Recent]" = weakref.WeakValueDictionary()


def recent_for(uuid: str) -> Recent:
    return _recent.setdefault(uuid, deque(maxlen=16))


def remember(uuid: str, bodies: list[Body]) -> list[Body]:
    """Note the result of a read, and return it."""
    if bodies and (recent := _recent.get(uuid)) is not None:
        recent += bodies[0], bodies[-1]
    return bodies


def refuse_as_replacement(session_id: str, recent: Recent, base: Transcript, items: list[Any]) -> None:
    """Raise `InvalidInput` if `items` has such a dict, and has dropped the newest stored message."""
    if not recent or not base.length:
        return
    copies = recent.copy()
    if set(map(id, copies)).isdisjoint(map(id, items)):
        return
    newest = base.log[base.length - 1].id
    if not any(isinstance(item, Message) and item.id == newest for item in reversed(items)):
        raise InvalidInput(
            f"session {session_id!r}: read_messages() returns copies without ids, so putting them in place of "
            "session.messages would store the history again; append to session.messages, or assign a slice of it"
        )
