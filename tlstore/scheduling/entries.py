"""Reading the queue: `queue.list`, and the counts in `stats`."""

import math
from typing import Any, get_args

from tlstore.model.header import Header
from tlstore.results import QueueEntry, QueueState
from tlstore.scheduling import expiry
from tlstore.scheduling.queue import LEASE_EXPIRED
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import queue as indexes

STATES: tuple[QueueState, ...] = get_args(QueueState)
_START = -math.inf, -math.inf, ""


def _entry(header: Header, now: float, expired_at: float | None = None) -> QueueEntry:
    state: QueueState
    since, due_at, run_id, error = header.queued_at, None, None, header.error
    if header.run_id is not None and expired_at is None:
        state, run_id = "running", header.run_id
    elif header.parked:
        state = "parked"
    elif expired_at is not None:
        state, since, error = "ready", expired_at, LEASE_EXPIRED
    elif header.due_at is not None and header.due_at > now:
        state, due_at = "waiting", header.due_at
    else:
        state, since = "ready", header.ready_at or header.due_at
    since = header.updated_at if since is None else since
    return QueueEntry(header.id, header.queue, header.priority, state, since, due_at, header.attempt, run_id, error)


def _key(entry: QueueEntry) -> tuple[Any, ...]:
    """An entry's order among those of its state."""
    return -entry.priority if entry.state == "ready" else 0, entry.due_at or entry.since, entry.id


def _with_runs(tx: Tx, now: float) -> list[QueueEntry]:
    expired = {holder.id: holder.expires_at for holder in expiry.expired_holders(tx)}
    return [_entry(header, now, expired.get(header.holder or 0)) for header in indexes.held(tx)]


def _without_runs(
    tx: Tx, now: float, queue: str | None, state: QueueState, after: tuple[Any, ...], limit: int
) -> list[Header]:
    """The next sessions of each queue."""
    found: list[Header] = []
    if state != "running":
        for name in [queue] if queue else indexes.names(tx, state):
            if state == "ready":
                found += indexes.ready_page(tx, name, after, limit)
            elif state == "waiting":
                found += indexes.waiting_page(tx, name, max(after, (0, math.nextafter(now, math.inf), "")), limit)
            else:
                found += indexes.parked_page(tx, name, after, limit)
    if state == "ready":
        for name in [queue] if queue else indexes.names(tx, "waiting"):
            found += indexes.due_page(tx, name, now, after, limit)
    return found


def page(
    tx: Tx, now: float, queue: str | None, only: QueueState | None, cursor: QueueEntry | None, limit: int
) -> list[QueueEntry]:
    held = [entry for entry in _with_runs(tx, now) if queue in (None, entry.queue)]
    entries: list[QueueEntry] = []
    for state in STATES[0 if cursor is None else STATES.index(cursor.state) :]:
        if only in (None, state) and (room := limit - len(entries)):
            after = _key(cursor) if cursor is not None and cursor.state == state else _START
            found = [entry for entry in held if entry.state == state and _key(entry) > after]
            found += [_entry(header, now) for header in _without_runs(tx, now, queue, state, after, room)]
            entries += sorted(found, key=_key)[:room]
    return entries


def count_leased_and_ready(tx: Tx, now: float) -> tuple[int, int]:
    states = [entry.state for entry in _with_runs(tx, now)]
    return states.count("running"), states.count("ready") + indexes.count_ready(tx, now)
