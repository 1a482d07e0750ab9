"""Copying a store."""

import os

from tlstore.errors import Conflict, InvalidInput, NotFound, StorageError
from tlstore.maintenance import leftovers
from tlstore.storage import inventory
from tlstore.storage.engine import files
from tlstore.storage.engine.opening import file_name
from tlstore.transaction.access import Access

# SQLite would apply a leftover log to the copy.
_LOGS = ("-wal", "-journal")


def _target(access: Access, path: object) -> str:
    folder, file = os.path.split(os.path.abspath(file_name(path, "the backup's path")))
    name = os.path.join(os.path.realpath(folder), file)
    if not os.path.isdir(folder):
        raise NotFound(f"{name}: its directory does not exist; create it first")
    if name.removeprefix(access.database.path) in (*_LOGS, "-shm", "-lock"):
        raise InvalidInput(f"{name} is a name that the store itself uses; choose another")
    for taken in (name, *(name + log for log in _LOGS)):
        if os.path.lexists(taken):
            raise _exists(taken)
    return name


def _exists(name: str) -> Conflict:
    return Conflict(f"{name} already exists, and a backup never overwrites; remove it or choose another name")


def backup(access: Access, path: str | os.PathLike[str]) -> None:
    if access.database.in_transaction():
        raise InvalidInput("a backup cannot run inside a transaction; move it after the block")
    name = _target(access, path)
    try:
        with files.partial(name) as partial:
            copy_into(access, partial)
            _publish(partial, name)
        files.sync_folder(name)
    except FileExistsError:
        raise _exists(name) from None
    except (OSError, StorageError) as error:
        raise StorageError(f"the backup to {name} failed: {error}") from error


def copy_into(access: Access, path: str) -> None:
    """Fill an empty file with a backup. Text that has been removed is left out, and so is the search index."""
    access.read(lambda tx: inventory.copy_to(tx, path))
    inventory.finish_backup(path, leftovers.remove_from_copy)


def _publish(partial: str, name: str) -> None:
    """Give a finished copy its name, unless that has been taken meanwhile."""
    try:
        os.link(partial, name)
    except FileExistsError:
        raise
    except OSError:  # The file system has no hard links.
        os.close(os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        os.replace(partial, name)
