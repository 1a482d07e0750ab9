"""Copying a store."""

import os
import tempfile
from contextlib import suppress

from tlstore.errors import Conflict, InvalidInput, NotFound, StorageError
from tlstore.storage import inventory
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
        descriptor, partial = tempfile.mkstemp(".partial", ".tlstore-", os.path.dirname(name))
        try:
            os.close(descriptor)
            access.read(lambda tx: inventory.copy_to(tx, partial))
            _publish(partial, name)
        finally:
            for leftover in (partial, partial + "-wal", partial + "-shm"):
                with suppress(FileNotFoundError):
                    os.unlink(leftover)
    except FileExistsError:
        raise _exists(name) from None
    except (OSError, StorageError) as error:
        raise StorageError(f"the backup to {name} failed: {error}") from error


def _publish(partial: str, name: str) -> None:
    """Give a finished copy its name, unless that has been taken meanwhile."""
    try:
        os.link(partial, name)
    except FileExistsError:
        raise
    except OSError:  # The file system has no hard links.
        os.close(os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        os.replace(partial, name)
    if os.name == "posix":
        folder = os.open(os.path.dirname(name), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
