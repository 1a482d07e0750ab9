"""Making deleted bytes leave the files. `secure_delete` has zeroed them in the newest copy of each page."""

from tlstore.storage.engine.connection import Tx

_VACUUM_PAGES = 512
# A checkpoint keeps writers out while it waits for readers.
_READER_WAIT = 0.03


def free_pages(tx: Tx) -> int:
    """How many pages `return_space` could give back."""
    return int(tx.value("SELECT iif(auto_vacuum, freelist_count, 0) FROM pragma_auto_vacuum, pragma_freelist_count"))


def return_space(tx: Tx) -> bool:
    """Cut a batch of free pages off the file, and return whether there were more."""
    more = free_pages(tx) > _VACUUM_PAGES
    tx.rows(f"PRAGMA incremental_vacuum({_VACUUM_PAGES})")
    return more


def empty_wal(tx: Tx) -> bool:
    """Fold the WAL into the file and cut it to nothing, unless a reader needs it. Call it outside a transaction."""
    tx.busy_timeout = _READER_WAIT
    return not tx.value("PRAGMA wal_checkpoint(TRUNCATE)")
