"""Listings and the change feed."""

import time
from collections.abc import Iterator
from types import EllipsisType

from tlstore.errors import InvalidInput
from tlstore.model.header import Header
from tlstore.model.limits import check_count, check_id, check_key, check_seconds, shown
from tlstore.results import Change, SessionSummary
from tlstore.scheduling.leases import POLL_SECONDS
from tlstore.storage.tables import sessions
from tlstore.transaction.access import Access
from tlstore.transaction.session import finished

_CHANGES_PAGE = 200


def summary_of(header: Header) -> SessionSummary:
    values = header.__dict__ | {"pinned": bool(header.pinned)}
    return SessionSummary._make(map(values.__getitem__, SessionSummary._fields))


def _sort_key(order: str, cursor: int | SessionSummary | None) -> tuple[object, ...]:
    if not isinstance(order, str) or order not in sessions.ORDERS:
        raise InvalidInput(f"order must be one of {', '.join(map(repr, sessions.ORDERS))}, not {shown(order)}")
    if cursor is None:
        return ()
    if isinstance(cursor, SessionSummary):
        return tuple(getattr(cursor, column) for column in sessions.ORDERS[order])
    if order != "change":
        raise InvalidInput(f"with order={order!r}, cursor must be the last summary itself, not {shown(cursor)}")
    return (check_count(cursor, "cursor, from a summary's .cursor,"),)


def summaries(
    access: Access,
    prefix: str | None,
    parent_id: str | EllipsisType | None,
    pinned: bool | None,
    order: str,
    cursor: int | SessionSummary | None,
    limit: int,
) -> list[SessionSummary]:
    if prefix is not None:
        check_key(prefix)
    if parent_id is not None and parent_id is not ...:
        check_id(parent_id, "parent id")
    if pinned not in (None, True, False):
        raise InvalidInput(f"pinned must be True, False or None, not {shown(pinned)}")
    before = _sort_key(order, cursor)
    check_count(limit, "limit")
    headers = access.read(
        lambda tx: [*map(finished, sessions.listing(tx, prefix, parent_id, pinned, order, before, limit))]
    )
    return [summary_of(header) for header in headers]


class Feed:
    """A position in the change feed. It holds nothing open between polls."""

    def __init__(self, access: Access, after: int | None, id: str | None, timeout: float | None) -> None:
        self._access, self._id = access, None if id is None else check_id(id)
        self._timeout = None if timeout is None else check_seconds(timeout, "timeout")
        self._after = access.read(sessions.latest_revision) if after is None else check_count(after, "after")
        self._idle_since: float | None = None
        header = None if id is None else access.read(lambda tx: sessions.find(tx, id))
        self._uuid = None if header is None else header.uuid

    def poll(self) -> list[Change] | None:
        """The next changes, if any. None once there have been none for the timeout."""
        rows = self._access.read(lambda tx: sessions.changes(tx, self._after, self._id, self._uuid, _CHANGES_PAGE))
        if rows:
            self._after, self._uuid, self._idle_since = rows[-1][0], rows[-1][2], None
        elif self._timeout is not None:
            now = time.monotonic()
            self._idle_since = self._idle_since or now
            if now - self._idle_since >= self._timeout:
                return None
        return [Change(revision, id, uuid, head, bool(deleted)) for revision, id, uuid, head, deleted in rows]

    def __iter__(self) -> Iterator[Change]:
        while (changes := self.poll()) is not None:
            yield from changes
            if not changes:
                time.sleep(POLL_SECONDS)
