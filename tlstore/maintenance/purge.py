"""What follows a deletion or a scrub: taking the old text out of the index, the file and the WAL."""

import time
from functools import partial

from tlstore.errors import Error
from tlstore.maintenance import leftovers
from tlstore.storage.engine import replacing, residue
from tlstore.storage.engine.connection import MEMORY
from tlstore.storage.engine.database import Database

# Between attempts to empty a WAL that a reader is using, other writers get the lock.
_PAUSES = (0, 0.002, 0.01, 0.03, 0.06, 0.1)
_RETRY = "any later delete, prune, erase or scrub removes it"
_NAMED = 10
_STEPS_PER_CHECKPOINT = 4


def listed(places: list[str]) -> str:
    """Places as a residue names them."""
    return ", ".join(places[:_NAMED]) + (f" and {len(places) - _NAMED} more" if len(places) > _NAMED else "")


def left_by_restores(database: Database) -> str | None:
    """The residue in the copies that restores have kept. Nobody asked for those, so they are easy to forget."""
    copies = [] if database.path == MEMORY else replacing.kept_copies(database.path)
    return f"the old text may be in what a restore kept, until you delete it: {listed(copies)}" if copies else None


def purge(database: Database) -> str | None:
    """Take all text removed so far out of the files, now or after the caller's transaction. Returns what is left."""
    if not database.in_transaction():
        return _purge(database)

    def schedule() -> None:
        if not any(isinstance(work, partial) and work.func is _purge for work in database.afterwards):
            database.afterwards.append(partial(_purge, database))

    database.write(lambda tx: tx.on_commit.append(schedule))
    return "the old text stays in the files until this transaction has committed"


def _purge(database: Database) -> str | None:
    try:
        leftovers.remove(database, thorough=True)
        _return_space(database)
        if not _empty_wal(database):
            return f"the old text is still in {database.path} and its WAL, because a reader is using them; {_RETRY}"
    except Error as error:
        return f"the old text may still be in {database.path} and its WAL ({error}); {_RETRY}"
    return None


def _return_space(database: Database) -> None:
    steps = 0
    while database.read(residue.free_pages) and database.write(residue.return_space):
        # Only a whole checkpoint shortens the file, and writers wait while the system frees what it cuts off.
        if not (steps := steps + 1) % _STEPS_PER_CHECKPOINT:
            database.exclusively(residue.empty_wal)


def _empty_wal(database: Database) -> bool:
    for pause in _PAUSES:
        if pause:
            time.sleep(pause)
        if database.exclusively(residue.empty_wal):
            return True
    return False
