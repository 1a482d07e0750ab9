"""Recognising the dicts that `read_messages` returned, when they are put back in place of their messages.

Such dicts have no ids, so a save would store the history a second time. They are known by identity, never by content.
"""

import weakref
from collections import deque
from collections.abc import Reversible
from functools import partial
from typing import Any

from tlstore._fastmerge import Log
from tlstore.errors import InvalidInput
from tlstore.model.message import Body, Message

# The first and last dict of a session's latest reads. Its snapshots share this, and it goes when they do.
Recent = deque[Body]
# Every load comes here, and a `WeakValueDictionary` would make it a sixth slower.
_recent: dict[str, weakref.ref[Recent]] = {}


def _find(uuid: str) -> Recent | None:
    return None if (reference := _recent.get(uuid)) is None else reference()


def recent_for(uuid: str) -> Recent:
    if (recent := _find(uuid)) is None:
        recent = deque(maxlen=16)
        _recent[uuid] = weakref.ref(recent, partial(_recent.pop, uuid))
    return recent


def remember(uuid: str, bodies: list[Body]) -> list[Body]:
    """Note the result of a read, and return it."""
    if bodies and (recent := _find(uuid)) is not None:
        recent += bodies[0], bodies[-1]
    return bodies


def refuse_as_replacement(session_id: str, recent: Recent, base: Log, items: Reversible[Any]) -> None:
    """Raise `InvalidInput` if `items` has such a dict, and has dropped the newest stored message."""
    if not recent or not base:
        return
    newest, copies = base[-1].id, recent.copy()
    if any(isinstance(item, Message) and item.id == newest for item in reversed(items)):
        return
    if not set(map(id, copies)).isdisjoint(map(id, items)):
        raise InvalidInput(
            f"session {session_id!r}: read_messages() returns copies without ids, so putting them in place of "
            "session.messages would store the history again; append to session.messages, or assign a slice of it"
        )
