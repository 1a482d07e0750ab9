"""Taking sessions out of a store, row by row."""

from collections.abc import Callable, Iterable, Iterator

from tlstore.model.header import Header
from tlstore.model.limits import check_id
from tlstore.storage import inventory
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import registry, sessions, state
from tlstore.storage.tables.registry import Values
from tlstore.transaction.access import Access
from tlstore.transaction.session import finished

# The kind of a row, and its exported columns.
Row = tuple[str, Values]


def rows(tx: Tx, header: Header) -> Iterator[Row]:
    """Every exported row of a session: its own, then its messages, then the rest."""
    for table in registry.with_rows():
        yield from table.export(tx, header.sid)


def selection(access: Access, ids: Iterable[str] | None) -> list[str]:
    """Some sessions with their descendants, or all. Parents come first, and otherwise the oldest change."""

    def body(tx: Tx) -> list[str]:
        if ids is None:
            parents = inventory.parents(tx)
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

    def body(tx: Tx) -> bool:
        header = sessions.find(tx, id)
        if header is not None:
            take(rows(tx, finished(header)))
        return header is not None

    return access.read(body)


def dump_state(access: Access, take: Callable[[Iterator[Row]], object]) -> None:
    access.read(lambda tx: take(state.TABLE.export(tx, 0)))
