"""Copying the store to a file, and marking that as a backup."""

from collections.abc import Callable

import apsw

from tlstore.errors import StorageError
from tlstore.storage.engine import restores
from tlstore.storage.engine.connection import Tx, private


def copy_to(tx: Tx, path: str) -> None:
    """End the read, and fill an empty file with the store's rows at one moment. Unused bytes are not copied."""
    source = tx.original()
    source.roll_back()
    # The copy inherits this. Without it, a page that splits keeps a copy of the rows that left it.
    source.connection.pragma("secure_delete", True)
    source.connection.execute("VACUUM INTO ?", (path,))
    source.check_read()


def finish(path: str, trim: Callable[[Tx], object]) -> None:
    """Let `trim` drop what the copy should not hold, and mark it as a backup, which has no WAL."""
    try:
        with private(path) as tx:
            tx.rows("PRAGMA journal_mode = OFF; BEGIN")
            trim(tx)
            tx.rows(f"PRAGMA incremental_vacuum; PRAGMA schema_version = {restores.BACKUP}; COMMIT")
    except apsw.Error as error:
        raise StorageError(str(error)) from error
