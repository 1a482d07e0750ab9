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
from tlstore.transaction.session import SessionTx, finished

# The most messages that an event loop's own thread reads, which takes it about a millisecond.
_MOST_NOWAIT = 2048
# The most messages and bytes that it reads from the file, where it may wait for the disk.
_FEW_PAGES = 32, 64 << 10
# The most that another thread reads while this process's writes wait, which takes a few milliseconds.
_MOST_BORROWED = 2048, 1 << 20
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


def try_read_messages_nowait(access: Access, known: Header, limit: int | None, repair: bool) -> list[Body] | None:
    """`read_messages` if it is short, and needs only the session's header and no waiting, and otherwise None."""

    def body(tx: Tx) -> list[Body] | None:
        header = sessions.get_lifetime(tx, known)
        if (repair and header.holds) or not _is_cached(access, header, limit):
            return None
        return _context(context.Request(limit, repair), SessionTx(access, tx, header))

    return copy_tree(access.try_read_nowait(body))


def try_read_bodies_nowait(access: Access, id: str, limit: int | None) -> list[Body] | None:
    """A session's last bodies as they are stored, if they are cached or take a few pages, and otherwise None."""

    def body(tx: Tx) -> list[Body] | None:
        if (header := sessions.find(tx, id)) is None:
            return []
        if _is_cached(access, header, limit) or _is_short(access, tx, header, limit, *_FEW_PAGES):
            return cached.active_bodies(access.database.cache, tx, finished(header), limit)
        return None

    return copy_tree(access.try_read_nowait(body))


def try_first_read(access: Access, id: str, limit: int | None) -> list[Body] | None:
    """The same off the event loop, if no reader is connected and they are few enough to borrow the idle writer for.

    Connecting costs more than such a read, and a store that is opened for one request may never need to.
    """

    def body(tx: Tx) -> list[Body] | None:
        if (header := sessions.find(tx, id)) is None or not _is_short(access, tx, header, limit, *_MOST_BORROWED):
            return None
        return cached.active_bodies(access.database.cache, tx, finished(header), limit)

    return None if access.database.has_reader else copy_tree(access.try_read_nowait(body))


def _wanted(header: Header, limit: int | None) -> int:
    active = header.message_count - header.archived_count
    return active if limit is None else min(active, check_count(limit, "limit"))


def _is_cached(access: Access, header: Header, limit: int | None) -> bool:
    return cached.has_active_bodies(access.database.cache, header) and _wanted(header, limit) <= _MOST_NOWAIT


def _is_short(access: Access, tx: Tx, header: Header, limit: int | None, most: int, most_bytes: int) -> bool:
    """Whether reading from the file stays within both bounds. Bringing a cached history up to date has none."""
    if (count := _wanted(header, limit)) > most or cached.has_some_bodies(access.database.cache, header):
        return False
    return messages.size_of_last(tx, header, count) <= most_bytes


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
