"""Making a sound store of all that can be read from a damaged one."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from tlstore import repository
from tlstore.errors import InvalidInput
from tlstore.maintenance.backup import new_file
from tlstore.results import Problem, Progress
from tlstore.scheduling import leases
from tlstore.storage.engine.connection import Tx
from tlstore.storage.engine.opening import file_name, resolve
from tlstore.storage.tables import registry, sessions
from tlstore.storage.tables.registry import size_of
from tlstore.transaction.access import Access
from tlstore.transfer.native import dump, load
from tlstore.transfer.native.dump import Row
from tlstore.transfer.native.rows import storable_row
from tlstore.transfer.native.source import salvaged
from tlstore.transfer.spool import Spool


class Recovered(NamedTuple):
    """What the new store has, and what the damaged one had that it lacks."""

    sessions: int
    messages: int
    lost: list[Problem]


def recover(
    path: str | os.PathLike[str], new: str | os.PathLike[str], *, progress: Progress | None = None
) -> Recovered:
    """Copy all that can be read from the store at `path`, even if it cannot be opened, into a new store.

    `path` is left untouched. `new` gets mode 0600, and appears whole or not at all. Raises `Conflict` if it exists or
    if `path` is written meanwhile, and `Unsupported` if `path` is another program's or has a newer format.
    """
    source = resolve(file_name(path, "the path"), readonly=True, allow_network=True)
    with new_file(new, source, "recovery") as partial, salvaged(source) as salvage:
        target = repository.open(partial, durability="process", cache_bytes=0, allow_network_mount=True)
        with target:
            return _copy(salvage.tx, target._access, salvage.lost, progress)


def _copy(source: Tx, target: Access, lost: list[Problem], progress: Progress | None) -> Recovered:
    target.write(lambda tx: sessions.copy_deletions(source, tx))
    ids, saved, messages = dump.selection(None, source), 0, 0
    for done, id in enumerate(ids, 1):
        try:
            messages += _copy_session(source, target, id, lost)
            saved += 1
        except InvalidInput as error:
            lost.append(Problem("integrity", id, f"the whole session: {error}"))
        if progress is not None:
            progress(done, len(ids))
    for _, values in dump.state_rows(source, lost):
        load.restore_state(target, [values])
    leases.set_required(target.database, sessions.requires_lease(source))
    return Recovered(saved, messages, lost)


def _copy_session(source: Tx, target: Access, id: str, lost: list[Problem]) -> int:
    """Returns how many messages were saved."""
    session = dump.SessionDump(source, sessions.get(source, id))
    with Spool[Row]() as rows:
        for row in _as_imported(target, session.rows()):
            rows.add(row, size_of(row[1]))
        lost += session.lost
        restored = load.restore(target, session.own, rows)
    if restored.orphaned:
        lost.append(Problem("parent", id, f"its link to its parent {session.own['parent_id']!r}"))
    return restored.messages


def _as_imported(target: Access, rows: Iterator[Row]) -> Iterator[Row]:
    tables = {table.kind: table for table in registry.with_rows()}
    for kind, values in rows:
        if (row := storable_row(target, tables[kind], tables[kind].decode(values))) is not None:
            yield row
