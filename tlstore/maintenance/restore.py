"""Putting a backup in a store's place."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from tlstore.errors import InvalidInput, StorageError, Unsupported
from tlstore.maintenance.backup import copy_into
from tlstore.maintenance.check import check
from tlstore.storage.engine import files, replacing
from tlstore.storage.engine.connection import Options
from tlstore.storage.engine.database import Database
from tlstore.storage.engine.opening import file_name, resolve
from tlstore.transaction.access import Access

_TIMEOUT = 30.0


@contextmanager
def _opened(path: str, *, readonly: bool = False) -> Iterator[Access]:
    database = Database(Options(path, "full", _TIMEOUT, readonly), cache_bytes=0)
    try:
        yield Access(database, None)
    finally:
        database.close()


def restore(backup: str | os.PathLike[str], path: str | os.PathLike[str], allow_network: bool) -> str | None:
    source = resolve(file_name(backup, "the backup's path"), readonly=True, allow_network=True)
    target = resolve(file_name(path, "the path"), readonly=False, allow_network=allow_network)
    if files.inode(source) == files.inode(target):
        raise InvalidInput(f"{source} is the store itself; name a backup of it")
    if (store := files.store_using(target)) is not None:
        raise InvalidInput(f"{target} is a name that the store {store} uses; name the store itself")
    if not files.size_of(source):
        raise Unsupported(f"{source} is empty, so nothing was restored; use another backup")
    try:
        with files.partial(target) as staged:
            with _opened(source, readonly=True) as access:
                copy_into(access, staged)
            with _opened(staged) as access:
                problems = check(access, False, None)
            if problems:
                raise StorageError(
                    f"{source} is damaged ({problems[0].detail}), so nothing was restored; use another backup"
                )
            kept = replacing.replace(staged, target)
    except OSError as error:
        raise StorageError(f"restoring {target} failed: {error}") from error
    with _opened(target):  # Removes the old WAL.
        return kept
