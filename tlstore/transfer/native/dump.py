"""Taking sessions out of a store, row by row."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tlstore.model.header import Header
from tlstore.model.limits import check_id
from tlstore.storage import dump
from tlstore.storage.dump import Row
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import sessions
from tlstore.transaction.access import Access

# What a session keeps wherever it goes.
CARRIED = (
    *("id", "uuid", "parent_id", "created_at", "updated_at", "title", "title_by_person", "title_version"),
    *("metadata_version", "pinned", "model", "status", "context_epoch", "last_position", "delivered"),
)
# Its place in the ready queue and its count of runs, which a lease changes without a revision.
SCHEDULE = ("woken_at", "ready_at", "epoch", "attempt")


def _session_row(tx: Tx, header: Header) -> Row:
    values: dict[str, Any] = {name: getattr(header, name) for name in (*CARRIED, *SCHEDULE, "revision")}
    values["parent_uuid"] = None if header.parent_id is None else sessions.get(tx, header.parent_id).uuid
    if header.run_id is not None:
        # The run does not come along, so its work waits for another, as if its lease had expired.
        values["woken_at"] = values["ready_at"] = header.woken_at or header.updated_at
        values["epoch"] += 1
    return "session", values


def selection(access: Access, ids: Iterable[str] | None) -> list[str]:
    """Some sessions with their descendants, or all. Parents come first, and otherwise the oldest change."""

    def body(tx: Tx) -> list[str]:
        if ids is None:
            parents = dict(dump.parents(tx))
        else:
            family = [member for id in ids for member in sessions.family(tx, sessions.get(tx, check_id(id)))]
            parents = {member.id: member.parent_id for member in sorted(family, key=lambda one: one.revision)}
        ordered: list[str] = []
        for first in list(parents):
            line, id = [], first
            while id in parents:
                line.append(id)
                id = parents.pop(id) or ""
            ordered += reversed(line)
        return ordered

    return access.read(body)


def dump_session(access: Access, id: str, take: Callable[[Iterator[Row]], object]) -> bool:
    """Give `take` one consistent view of a session, its own row first. Returns False if it is gone.

    The view pins the WAL, so `take` must not wait for anything.
    """

    def rows(tx: Tx, header: Header) -> Iterator[Row]:
        yield _session_row(tx, header)
        yield from dump.rows(tx, header)

    def body(tx: Tx) -> bool:
        header = sessions.find(tx, id)
        if header is not None:
            take(rows(tx, header))
        return header is not None

    return access.read(body)


def dump_state(access: Access, take: Callable[[Iterator[Row]], object]) -> None:
    access.read(lambda tx: take(dump.state_rows(tx)))
