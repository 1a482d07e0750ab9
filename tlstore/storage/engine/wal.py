"""The write-ahead log: that it is this file's, that all of it is on the disk, and that it stays small."""

import contextlib
import math
import time

import apsw

from tlstore.errors import Conflict
from tlstore.storage.engine import files, residue, restores, system
from tlstore.storage.engine._frames import Committer
from tlstore.storage.engine._precheck import Precheck
from tlstore.storage.engine.connection import FAILURES, Options, Tx

# SQLite cuts the WAL back to this size whenever it starts over.
KEPT_BYTES = 16 << 20
CHECKPOINT_PAGES = 1000
# A checkpoint costs three syncs, which a WAL of that size would add to every few shared commits.
SHARED_CHECKPOINT_PAGES = 3000
_FIRST_SIZE_CHECK, _COMMITS_PER_SIZE_CHECK = 8, 32
# A commit that grows the WAL syncs the file's size too, and takes twice as long as one that overwrites a part of it.
# So a short WAL is padded with zeros, a step at each size check, to the size at which it starts over.
PADDED_BYTES = 4 << 20
_PADDING_STEP = 1 << 20
# Each time that an oversized WAL has grown by this factor, the writer that grew it waits for readers to let go.
_GROWTH = 1.2
_READER_WAIT = 1.0
_PAGES_WRITTEN = apsw.SQLITE_DBSTATUS_CACHE_WRITE  # Reading it with True resets it.
_HEADER, _FRAME_HEADER = 32, 24


def refuse_foreign(store: files.RawFile, path: str) -> None:
    """Raise if a backup has been copied over a store whose WAL is still there. SQLite would apply it to the backup."""
    if store.schema_version() != restores.BACKUP or files.size_of(path + "-wal") <= _HEADER:
        return
    # Backups are not in WAL mode, but for those of 0.1.0 and of SQLite's own tools.
    if not store.is_in_wal_mode() or _first_change_counter(path) > store.change_counter() + 1:
        raise Conflict(
            f"{path} is a backup, and {path}-wal belongs to the store that it replaced; use `tlstore restore`, or "
            "with no process running move the -wal and -shm files away"
        )


def _first_change_counter(path: str) -> int:
    """The counter in the WAL's first copy of the database's header, or 0. It is one more than the file's then was."""
    with contextlib.suppress(apsw.CantOpenError), files.RawFile(path + "-wal") as wal:
        header = wal.read(0, _HEADER)
        offset, frame_size = _HEADER, _FRAME_HEADER + int.from_bytes(header[8:12])
        while (frame := wal.read(offset, _FRAME_HEADER + 28)) and frame[8:16] == header[16:24]:  # The same salt.
            if int.from_bytes(frame[:4]) == 1:
                return int.from_bytes(frame[_FRAME_HEADER + 24 :])
            offset += frame_size
    return 0


class Wal:
    """What a writer's connection does about the WAL around each commit. Errors are the driver's own."""

    def __init__(self, tx: Tx, options: Options, precheck: Precheck) -> None:
        self._precheck, self._status = precheck, tx.connection.status
        self._tx, self._path, self._durable = tx, options.path + "-wal", options.durability == "full"
        self.commit, precheck.plain_commits = Committer(tx).commit, _FIRST_SIZE_CHECK
        self._wait = min(_READER_WAIT, options.timeout)
        system.match_side_files(options.path)
        # Open from the start, because a failed write-back is reported only to descriptors that were open then.
        self._file = files.RawFile(self._path, writable=True)
        # After a failed sync the kernel forgets the pages, and recovery would stop at the hole that they leave.
        self.may_have_hole = self._durable and not self._checkpoint_recovered()
        # Another connection has committed, perhaps without a sync.
        self.inherited = False
        self._version_at_open = tx.connection.data_version()

    def _checkpoint_recovered(self) -> bool:
        """Sync what a writer that died or failed has left, and return whether all of it has reached the database."""
        try:
            ((busy, frames, copied),) = self._tx.rows("PRAGMA wal_checkpoint(PASSIVE)")
        except apsw.Error:  # On a full disk the store must still open.
            return False
        return not busy and frames == copied

    def catch_up(self) -> None:
        """Call this under the write lock, when the last commit was not this connection's own."""
        if not self._durable:
            return
        if self.may_have_hole:
            for offset, data in self._file.chunks():
                self._file.write(offset, data)
            self._file.sync()
            self.may_have_hole = False
        if self._tx.connection.data_version() != self._version_at_open:
            self.inherited = True
            self._status(_PAGES_WRITTEN, True)

    def sync_inherited(self) -> None:
        """After a commit. A retry that finds another's commit acknowledges it, but writes, and so syncs, nothing."""
        if not self._status(_PAGES_WRITTEN, True)[0]:
            self._file.sync()
        self.inherited = False

    def commit_and_measure(self) -> bool:
        """Make a commit that the precheck has not passed, and return whether `shrink` is due."""
        precheck, before = self._precheck, self._file.size()
        if before > KEPT_BYTES:
            precheck.plain_commits = 0
            self.commit()
            return _growth_steps(self._file.size()) > _growth_steps(before)
        if precheck.plain_commits > 0:
            precheck.plain_commits -= 1
        else:
            precheck.plain_commits = _COMMITS_PER_SIZE_CHECK
            self._pad(before)
        self.commit()
        return False

    def _pad(self, size: int) -> None:
        """Only the holder of SQLite's write lock can change the file's size, and its commit syncs the zeros.

        A WAL that has just been emptied gets little, since the next delete may empty it again.
        """
        if self._durable:
            with contextlib.suppress(apsw.FullError, apsw.IOError):  # The commit itself may still fit.
                self._file.write_zeros(size, min(4 * size, size + _PADDING_STEP, PADDED_BYTES))

    def shrink(self) -> None:
        """Keep writers out until the reads in progress have ended. While reads overlap, the WAL never starts over."""
        deadline = time.monotonic() + self._wait
        with contextlib.suppress(*FAILURES):  # The commit has landed, and the next step of growth tries again.
            while not residue.empty_wal(self._tx) and time.monotonic() < deadline:
                time.sleep(0.001)

    def close(self) -> None:
        self._file.close()


def _growth_steps(size: int) -> int:
    return int(math.log(max(size / KEPT_BYTES, 1), _GROWTH))
