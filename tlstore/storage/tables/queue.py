"""The ready queue's indexes on `sessions`. A query here reads the rows that it returns, however many others wait."""

from typing import Any, Literal

from tlstore.model.header import Header
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import sessions

_READY = "sessions INDEXED BY sessions_ready_by_queue WHERE ready_at NOT NULL AND run_id IS NULL"
_WAITING = "sessions INDEXED BY sessions_due WHERE due_at NOT NULL"
_PARKED = "sessions INDEXED BY sessions_parked WHERE parked = 1 AND run_id IS NULL"
_INDEXES = {"ready": _READY, "waiting": _WAITING, "parked": _PARKED}


def last_arrival(tx: Tx) -> float | None:
    latest: float | None = tx.value("SELECT max(ready_at) FROM sessions WHERE ready_at NOT NULL")
    return latest


def first_ready(tx: Tx, queue: str) -> list[tuple[int, float, str]]:
    """The negated priority, the arrival and the id of the session at the head of a queue, if it has one."""
    order = "priority DESC, ready_at, id"
    return tx.rows(f"SELECT -priority, ready_at, id FROM {_READY} AND queue = ? ORDER BY {order} LIMIT 1", queue)


def first_held(tx: Tx, queue: str, holder: int) -> list[tuple[int, str]]:
    """The negated priority and the id of a holder's first session in a queue, unless all are parked."""
    return tx.rows(
        "SELECT -priority, id FROM sessions INDEXED BY sessions_by_holder "
        "WHERE holder = ? AND queue = ? AND NOT parked ORDER BY priority DESC, ready_at LIMIT 1",
        holder,
        queue,
    )


def first_due(tx: Tx, queue: str) -> float | None:
    due_at: float | None = tx.value(f"SELECT min(due_at) FROM {_WAITING} AND queue = ?", queue)
    return due_at


def due(tx: Tx, queue: str, now: float, limit: int) -> list[str]:
    """The ids of waiting sessions whose time has come."""
    rows = tx.rows(f"SELECT id FROM {_WAITING} AND queue = ? AND due_at <= ? LIMIT ?", queue, now, limit)
    return [id for (id,) in rows]


def count_ready(tx: Tx, now: float) -> int:
    """The sessions with no run that are ready, or whose time has come."""
    sql = f"SELECT (SELECT count(*) FROM {_READY}) + (SELECT count(*) FROM {_WAITING} AND due_at <= ?)"
    return int(tx.value(sql, now))


def held(tx: Tx) -> list[Header]:
    """The sessions that have a run, whether or not its lease has expired."""
    return sessions.select(tx, "sessions INDEXED BY sessions_by_holder WHERE holder NOT NULL")


def names(tx: Tx, index: Literal["ready", "waiting", "parked"]) -> list[str]:
    """The queues that have a session in an index."""
    found = [""]
    sql = f"SELECT queue FROM {_INDEXES[index]} AND queue > ? ORDER BY queue LIMIT 1"
    while (name := tx.value(sql, found[-1])) is not None:
        found.append(name)
    return found[1:]


# Each page follows a key of (negated priority, time, id). Only ready sessions are ordered by priority.


def ready_page(tx: Tx, queue: str, after: tuple[Any, ...], limit: int) -> list[Header]:
    rank, since, id = after
    source, order = f"{_READY} AND queue = ? AND priority", "ORDER BY priority DESC, ready_at, id LIMIT ?"
    equal = sessions.select(tx, f"{source} = ? AND (ready_at, id) > (?, ?) {order}", queue, -rank, since, id, limit)
    return equal + sessions.select(tx, f"{source} < ? {order}", queue, -rank, limit - len(equal))


def due_page(tx: Tx, queue: str, now: float, after: tuple[Any, ...], limit: int) -> list[Header]:
    """This one sorts all that are due. `acquire_next` moves them to the ready index, so they are few."""
    clause = "AND queue = ? AND due_at <= ? AND (-priority, due_at, id) > (?, ?, ?) ORDER BY priority DESC, due_at, id"
    return sessions.select(tx, f"{_WAITING} {clause} LIMIT ?", queue, now, *after, limit)


def waiting_page(tx: Tx, queue: str, after: tuple[Any, ...], limit: int) -> list[Header]:
    clause = "AND queue = ? AND (due_at, id) > (?, ?) ORDER BY due_at, id LIMIT ?"
    return sessions.select(tx, f"{_WAITING} {clause}", queue, *after[1:], limit)


def parked_page(tx: Tx, queue: str, after: tuple[Any, ...], limit: int) -> list[Header]:
    clause = "AND queue = ? AND (queued_at, id) > (?, ?) ORDER BY queued_at, id LIMIT ?"
    return sessions.select(tx, f"{_PARKED} {clause}", queue, *after[1:], limit)
