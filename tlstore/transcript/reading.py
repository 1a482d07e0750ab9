"""Reading a transcript: the model's context, and pages of messages."""

from __future__ import annotations

import time
from functools import partial

from tlstore._fastmerge import copy_tree
from tlstore.errors import NotFound
from tlstore.model import context, copies
from tlstore.model.control import held_calls
from tlstore.model.header import Header
from tlstore.model.limits import check_count, check_flag, check_id
from tlstore.model.message import Body, Message
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import messages, sessions
from tlstore.storage.tables.keys import MAX_POSITION
from tlstore.transaction import cached
from tlstore.transaction.access import Access
from tlstore.transaction.session import SessionTx

# The most messages that an event loop's own thread reads, which takes it about a millisecond.
_MOST_NOWAIT = 2048
# Native code keeps other threads, an event loop's among them, from running until it returns.
_COPIED_AT_ONCE = 12_000


def copied(bodies: list[Body]) -> list[Body]:
    """Fresh copies for a caller."""
    fresh = copy_tree(bodies if len(bodies) <= _COPIED_AT_ONCE else bodies[:_COPIED_AT_ONCE])
    for start in range(_COPIED_AT_ONCE, len(bodies), _COPIED_AT_ONCE):
        fresh += copy_tree(bodies[start : start + _COPIED_AT_ONCE])
    return fresh


def read_messages(access: Access, known: Header, request: context.Request) -> list[Body]:
    return copies.remember(known.uuid, copied(access.read_session(known, partial(_context, request))))


def try_read_messages_nowait(
    access: Access, target: str | Header, limit: int | None, repair: bool
) -> list[Body] | None:
    """`read_messages` if it is short, and needs only the session's header and no waiting, and otherwise None."""

    def body(tx: Tx) -> list[Body] | None:
        header = sessions.find(tx, target) if isinstance(target, str) else sessions.get_lifetime(tx, target)
        if header is None or (repair and header.holds) or not cached.has_active_bodies(access.database.cache, header):
            return None
        if header.message_count - header.archived_count > _MOST_NOWAIT and (
            limit is None or check_count(limit, "limit") > _MOST_NOWAIT
        ):
            return None
        return _context(context.Request(limit, repair), SessionTx(access, tx, header))

    return copy_tree(access.try_read_nowait(body))


def _context(request: context.Request, session: SessionTx) -> list[Body]:
    request.check()
    cache, tx, header = session.access.database.cache, session.tx, session.header
    held = held_calls(session.holds(), time.time()) if request.repair else None
    if request.max_tokens is not None:
        newest_first, oldest_first = cached.from_both_ends(cache, tx, header, page=16)
        return context.within_budget(newest_first, oldest_first, request, held or (), header.id)
    history = cached.active_bodies(cache, tx, header, request.limit, held)
    return context.converted(history, request, held or (), header.id)


def position_of(session: SessionTx, id: object) -> int:
    """Where a message is. Raises `NotFound`."""
    position = messages.position_of(session.tx, session.header, check_id(id, "message id"))[0]
    if position is None:
        raise NotFound(f"session {session.header.id!r} has no message {id!r}")
    return position


def page(
    access: Access, known: Header, cursor: str | None, limit: int, reverse: bool, active: bool = False
) -> list[Message]:
    def body(session: SessionTx) -> list[Message]:
        after, before = 0, MAX_POSITION
        if cursor is not None:
            position = position_of(session, cursor)
            after, before = (after, position) if reverse else (position, before)
        return messages.between(session.tx, session.header, after, before, limit, reverse=reverse, active=active)

    check_count(limit, "limit")
    check_flag(reverse, "reverse")
    return access.read_session(known, body)
