"""What follows a deletion or a scrub: taking the old text out of the index, the file and the WAL."""

import time
from functools import partial

from tlstore.errors import Error, StorageError
from tlstore.operations import indexing
from tlstore.storage import pages, search
from tlstore.storage.database import Database

_SLICE_PAGES = 2048
# Writers get their turn in each of these pauses, while a reader keeps the WAL.
_PAUSES = (0.002, 0.01, 0.03, 0.06, 0.1)
_RETRY = "any later delete, prune or scrub removes it"


def purge(database: Database, *, edits: bool = False, whole: bool = False) -> str | None:
    """Return what is left, if anything. `edits` covers changed messages too, and `whole` rereads every page."""
    try:
        _clean_index(database, edits)
        while database.read(pages.free_pages) and database.write(pages.return_space):
            pass
        if whole:
            database.write(pages.forget_sweeps)
        if not _sweep(database):
            return f"the old text is still in {database.path} and its WAL, because a reader is using them; {_RETRY}"
    except Error as error:
        return f"the old text may still be in {database.path} and its WAL ({error}); {_RETRY}"
    return None


def _clean_index(database: Database, edits: bool) -> None:
    if not database.read(search.exists):
        return
    try:
        indexing.erase_orphans(database, database.read(search.orphans))
        if edits:
            indexing.catch_up(database)
        if database.read(search.is_sparse):
            while database.write(search.compact):
                pass
    except StorageError as error:
        if not search.is_damage(error):
            raise
        database.write(search.drop)  # The next search builds another.


def _sweep(database: Database) -> bool:
    pauses, budget = iter(_PAUSES), _SLICE_PAGES
    while not (finished := database.exclusively(partial(pages.sweep, budget=budget))):
        if finished is not None:
            # Slices grow, so that the sweep ends however fast others write.
            pauses, budget = iter(_PAUSES), budget + _SLICE_PAGES // 8
        elif (pause := next(pauses, None)) is None:
            return False
        else:
            time.sleep(pause)
    return True
