"""Putting another database in a store's place, whatever files a crash has left there.

One rename decides it. The new file is marked as `RESTORED`, so if the old WAL outlives that rename, `open` removes it.
"""

import contextlib
import glob
import itertools
import os
import time

import apsw

from tlstore.errors import Conflict, StorageError
from tlstore.storage.engine import files, restores, system
from tlstore.storage.engine.connection import FAILURES, LATEST_REVISION, private

_LOCK_WAIT = 0.25
_KEPT = ".replaced-"


def _mark_restored(path: str) -> None:
    """Give every session of a closed, private store a new head, so that no earlier snapshot or head applies."""
    with private(path) as tx:
        tx.rows("PRAGMA journal_mode = DELETE; BEGIN IMMEDIATE")
        tx.run(
            "UPDATE sessions SET revision = new, head = new, control = new FROM "
            "(SELECT sid AS ranked, ? + row_number() OVER (ORDER BY revision) AS new FROM sessions) WHERE sid = ranked",
            restores.record(tx, 0, tx.value(f"SELECT {LATEST_REVISION}")),
        )
        tx.rows(f"PRAGMA schema_version = {restores.RESTORED}; COMMIT")


def replace(staged: str, path: str) -> str | None:
    """Rename `staged` to `path`, and return the name under which a copy of what was there is kept."""
    try:
        _mark_restored(staged)
        if os.path.exists(path + "-journal") and os.path.exists(path):
            with contextlib.suppress(apsw.Error), private(path) as tx:
                tx.value("PRAGMA user_version")  # Rolls back what the journal belongs to.
        with contextlib.ExitStack() as locks:
            store = None
            if os.path.exists(path):
                store = locks.enter_context(files.locked(path, _LOCK_WAIT, exclusive=True))
            kept = _keep_copy(path, store)
            _copy_access(staged, path)
            files.remove(path + "-journal")
            if os.name != "posix":
                locks.close()  # Windows renames no file that is open, which does the lock's job.
            files.sync_folder(path)
            files.put_in_place(staged, path)
    except apsw.BusyError:
        raise Conflict(f"{path} is open; stop every process that uses it, then restore") from None
    except FAILURES as error:
        raise StorageError(f"restoring {path} failed: {error}") from error
    return kept


def kept_copies(path: str) -> list[str]:
    """The files in which restores have kept what they replaced."""
    found = glob.glob(f"{glob.escape(path)}{_KEPT}[0-9]*")
    return sorted(name for name in found if not name.endswith(("-shm", "-lock")))


def _keep_copy(path: str, store: files.RawFile | None) -> str | None:
    """Copy, since a rename would leave no store for a moment, and a hard link would leave one that `open` refuses."""
    suffixes = [suffix for suffix in ("-wal", "-journal", "") if files.size_of(path + suffix)]
    if not suffixes:
        return None
    stem = f"{path}{_KEPT}{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    kept = next(name for name in names if not any(os.path.lexists(name + end) for end in ("", "-wal", "-journal")))
    try:
        for suffix in suffixes:  # The database goes last, so that it never appears without its log.
            with files.partial(kept) as partial:
                # On Windows only the lock's own handle can read the locked bytes, which a store has from 1 GiB.
                opened = contextlib.nullcontext(store) if store and not suffix else files.RawFile(path + suffix)
                with opened as source, open(partial, "wb") as target:
                    target.writelines(data for _, data in source.chunks())
                _copy_access(partial, path)
                files.put_in_place(partial, kept + suffix)
    except BaseException:
        files.remove(*(kept + suffix for suffix in reversed(suffixes)))
        raise
    return kept


def _copy_access(path: str, store: str) -> None:
    if os.path.exists(store):
        system.copy_access(store, path)
