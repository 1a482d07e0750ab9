"""Listing and counting sessions."""

from collections.abc import Iterable
from operator import attrgetter
from types import EllipsisType
from typing import Any

from tlstore.errors import InvalidInput
from tlstore.model.control import METADATA
from tlstore.model.header import STATUSES, Header, Status
from tlstore.model.limits import (
    KEY_CHARACTERS,
    check_choice,
    check_count,
    check_id,
    check_list,
    check_moment,
    check_text,
    shown,
)
from tlstore.model.where import Where
from tlstore.results import SessionSummary
from tlstore.scheduling import expiry
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, selection
from tlstore.storage.tables.selection import ORDERS, Selection
from tlstore.transaction import cached
from tlstore.transaction.access import Access
from tlstore.transaction.session import finished

# All of a summary but its preview and metadata is in the header.
_COLUMNS, _PINNED = attrgetter(*SessionSummary._fields[:-2]), SessionSummary._fields.index("pinned")
_RUN_ID = SessionSummary._fields.index("run_id")


def selection_of(
    access: Access,
    *,
    prefix: str | None = None,
    parent_id: str | EllipsisType | None = ...,
    pinned: bool | None = None,
    status: Status | None = None,
    title: str | None = None,
    where: Where | None = None,
) -> Selection:
    """A caller's filters, checked."""
    if pinned not in (None, True, False):
        raise InvalidInput(f"pinned must be True, False or None, not {shown(pinned)}")
    if status is not None:
        check_choice(status, STATUSES, "status")
    return Selection(
        prefix=None if prefix is None else check_text(prefix, "prefix", KEY_CHARACTERS),
        parent_id=parent_id if parent_id is None or parent_id is ... else check_id(parent_id, "parent id"),
        pinned=pinned,
        status=status,
        # An empty search box filters nothing, so it keeps the sessions that have no title.
        title=None if title is None else check_text(title, "title") or None,
        where=access.conditions(where),
    )


def _sort_key(order: str, cursor: int | SessionSummary | None) -> tuple[object, ...]:
    check_choice(order, tuple(ORDERS), "order")
    if cursor is None:
        return ()
    if order == "change":
        revision = cursor.cursor if isinstance(cursor, SessionSummary) else cursor
        return (check_count(revision, "cursor, from a summary's .cursor,"),)
    column = ORDERS[order][0]
    if not isinstance(cursor, SessionSummary) or getattr(cursor, column) is None:
        raise InvalidInput(f"with order={order!r}, cursor must be the last summary itself, not {shown(cursor)}")
    return check_moment(getattr(cursor, column), f"the cursor's {column}"), check_id(cursor.id)


def summaries(
    access: Access,
    chosen: Selection,
    order: str,
    cursor: int | SessionSummary | None,
    limit: int,
    metadata_keys: Iterable[str] | None,
) -> list[SessionSummary]:
    before = _sort_key(order, cursor)
    check_count(limit, "limit")
    asked = [] if metadata_keys is None else check_list(metadata_keys, "metadata_keys")
    keys = {check_text(key, "each of metadata_keys", KEY_CHARACTERS): access.filtered_key(key) for key in asked}

    def metadata(tx: Tx, header: Header) -> dict[str, Any]:
        found = ((key, fields.get(tx, header, METADATA, stored, ...)) for key, stored in keys.items())
        return {key: value for key, value in found if value is not ...}

    def body(tx: Tx) -> list[SessionSummary]:
        headers = map(finished, selection.page(tx, chosen, order, before, limit))
        return [_summary(access, tx, header, metadata(tx, header) if keys else {}) for header in headers]

    return access.read(body)


def summary(access: Access, known: Header) -> SessionSummary:
    return access.read_session(known, lambda session: _summary(access, session.tx, session.header, {}))


def _summary(access: Access, tx: Tx, header: Header, metadata: dict[str, Any]) -> SessionSummary:
    values = [*_COLUMNS(header), cached.preview(access.database.cache, tx, header), metadata]
    values[_PINNED] = bool(header.pinned)
    if header.run_id is not None and not expiry.is_leased(tx, header):
        values[_RUN_ID] = None
    return SessionSummary._make(values)


def count(access: Access, chosen: Selection) -> int:
    return access.read(lambda tx: selection.count(tx, chosen))
