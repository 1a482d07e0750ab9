"""Copying a store."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from tlstore.errors import Conflict, InvalidInput, NotFound, StorageError
from tlstore.maintenance import leftovers
from tlstore.maintenance.check import check
from tlstore.results import Progress
from tlstore.storage import backups
from tlstore.storage.engine import files, system
from tlstore.storage.engine.connection import MEMORY, damaged
from tlstore.storage.engine.opening import file_name
from tlstore.transaction.access import Access

# SQLite would apply a leftover log to the copy.
_LOGS = ("-wal", "-journal")


@contextmanager
def new_file(path: object, store: str, what: str) -> Iterator[str]:
    """An empty file for a `what` of a store. It takes the name `path` if the block ends well, and never overwrites."""
    folder, file = os.path.split(os.path.abspath(file_name(path, f"the {what}'s path")))
    name = os.path.join(os.path.realpath(folder), file)
    if not os.path.isdir(folder):
        raise NotFound(f"{name}: its directory does not exist; create it first")
    if files.store_using(name) is not None and files.belongs_to(name, store):
        raise InvalidInput(f"{name} is a name that the store itself uses; choose another")
    for taken in (name, *(name + log for log in _LOGS)):
        if os.path.lexists(taken):
            raise _exists(taken, what)
    try:
        with files.partial(name) as partial:
            yield partial
            _publish(partial, name)
        files.sync_folder(name)
    except FileExistsError:
        raise _exists(name, what) from None
    except (OSError, StorageError) as error:
        raise StorageError(f"the {what} to {name} failed: {error}") from error


def _exists(name: str, what: str) -> Conflict:
    return Conflict(f"{name} already exists, and a {what} never overwrites; remove it or choose another name")


def backup(access: Access, path: str | os.PathLike[str]) -> None:
    if access.database.in_transaction():
        raise InvalidInput("a backup cannot run inside a transaction; move it after the block")
    with new_file(path, access.database.path, "backup") as partial:
        copy_into(access, partial, verify=True)


def copy_into(access: Access, path: str, *, verify: bool = False) -> None:
    """Fill an empty file with a backup. Text that has been removed is left out, and so is the search index."""
    with _verified(access) if verify else nullcontext():
        access.read(lambda tx: backups.copy_to(tx, path))
    backups.finish(path, leftovers.remove_from_copy)


def _verify(access: Access, progress: Progress | None) -> None:
    """A copy gets new pages, which would hide what the old ones have lost. It gets no search index."""
    for kind, id, detail in check(access, False, progress, quick=True):
        if kind != "search":
            raise damaged(access.database.path, detail if id is None else f"session {id!r}: {detail}")


class _Verifier(threading.Thread):
    """Verifies a store while SQLite, which needs no interpreter for that, copies it."""

    def __init__(self, access: Access) -> None:
        super().__init__(name="tlstore-backup", daemon=True)
        self._access, self.is_wanted = access, True
        self._failure: BaseException | None = None

    def run(self) -> None:
        try:
            _verify(self._access, self._stop_if_unwanted)
        except BaseException as error:
            self._failure = error

    def finish(self) -> None:
        if self.ident is not None:
            self.join()
        if self._failure is not None:
            raise self._failure

    def _stop_if_unwanted(self, done: int, total: int) -> None:
        if not self.is_wanted:
            raise StorageError("the backup was interrupted")


@contextmanager
def _verified(access: Access) -> Iterator[None]:
    """Raise at the end of a block if the store is damaged. That goes before any failure of the block's own."""
    verifier = _Verifier(access)
    try:
        # A store in memory has a single connection, and an interpreter that is exiting may refuse a thread.
        with suppress(RuntimeError):
            if access.database.path != MEMORY:
                verifier.start()
        if verifier.ident is None:
            _verify(access, None)
        try:
            yield
        except Exception:
            verifier.finish()
            raise
        verifier.finish()
    finally:
        verifier.is_wanted = False


def _publish(partial: str, name: str) -> None:
    """Give a finished copy its name, unless that has been taken meanwhile."""
    system.sync(partial)
    try:
        os.link(partial, name)
    except FileExistsError:
        raise
    except OSError:  # The file system has no hard links.
        system.create_private(name)
        os.replace(partial, name)
