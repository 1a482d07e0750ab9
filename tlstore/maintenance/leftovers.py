"""Removed text that is still in a table: the rest of a long rewind or delete, and the search index's copy."""

import time
from contextlib import suppress

from tlstore.errors import Error
from tlstore.storage import schema
from tlstore.storage.engine.connection import MEMORY, Tx
from tlstore.storage.engine.database import Database
from tlstore.storage.tables import detached, search_index, sessions
from tlstore.transaction import rewinding, staging


def remove(database: Database, *, thorough: bool) -> None:
    """Delete it all, in short transactions."""
    for header in database.read(sessions.being_rewound):
        rewinding.finish(database, header)
    staging.sweep(database)
    if database.read(search_index.exists):
        from tlstore.search import stale

        stale.remove_deleted_text(database, thorough=thorough)


def remove_before_close(database: Database) -> None:
    """What a failure leaves here, the next close or deletion removes."""
    if database.closed or database.options.readonly or database.path == MEMORY or database.in_transaction():
        return
    with suppress(Error):
        if database.try_read_nowait(_may_exist) is not False:
            remove(database, thorough=False)


def _may_exist(tx: Tx) -> bool:
    return search_index.exists(tx) or detached.needs_sweeping(tx) or sessions.is_any_rewinding(tx)


def remove_from_copy(tx: Tx) -> None:
    """Delete it all from a private copy, with the whole index and the rows of unfinished forks and imports."""
    from tlstore.search import table

    table.drop(tx)
    if schema.version_of(tx, tx.path) == 1:  # Each removal was one transaction then.
        return
    tx.revision, tx.now = sessions.latest_revision(tx), time.time()
    for header in sessions.being_rewound(tx):
        rewinding.finish_in(tx, header)
    detached.abandon_all(tx)
    while detached.sweep(tx):
        pass
