"""Connections for `readonly=True`, which change no file and make none beside the store."""

import contextlib
import os
import time

from tlstore.errors import StorageError, Unsupported
from tlstore.storage import schema
from tlstore.storage.engine import files, restores, wal
from tlstore.storage.engine.connection import TEMPORARY, Options, Tx

_VFS_WITHOUT_LOCKS = "win32-none" if os.name == "nt" else "unix-none"
_WAL_INDEX_IN_MEMORY = "PRAGMA locking_mode = EXCLUSIVE"
# A copy that took longer than this is kept for `_COPY_REUSE` times as long, or a busy store would be copied per read.
_QUICK_COPY = 0.5
_COPY_REUSE = 10


class Reader(Tx):
    """A connection to the store's own file. Open it while holding the file's lock."""

    def __init__(self, options: Options, parameters: str = "mode=ro") -> None:
        self._uri, self._inode = files.uri(options.path, parameters), files.inode(options.path)
        super().__init__(options.path, readonly=True, timeout=options.timeout, uri=self._uri)

    def lineage(self) -> object:
        """While this stays the same, revisions tell all that changes. A restore or an upgrade changes it."""
        return self._inode, restores.schema_version(self)

    def attach_to(self, other: Tx, name: str) -> None:
        """Let another connection read the store in the same way."""
        if files.inode(self.path) != self._inode:
            raise StorageError(f"{self.path} was deleted, renamed or replaced while the store was open")
        other.rows(f"ATTACH ? AS {name}", self._uri)


class ClosedStore(Reader):
    """A store that no writer has open, read without the `-wal` and `-shm` files that SQLite would create.

    Its shared lock keeps a writer that comes later from deleting those files, so they show that one has come.
    """

    def __init__(self, options: Options, lock: files.RawFile) -> None:
        path = options.path
        self._lock, self._in_wal_mode = lock, lock.is_in_wal_mode()
        self._has_wal = self._in_wal_mode and files.size_of(path + "-wal") > 0
        self._watched = [path, path + "-wal"] if self._has_wal else [path]
        self._versions = files.versions(*self._watched)
        super().__init__(options, f"mode=ro&vfs={_VFS_WITHOUT_LOCKS}" if self._has_wal else "mode=ro&immutable=1")
        self.rows(_WAL_INDEX_IN_MEMORY)

    def attach_to(self, other: Tx, name: str) -> None:
        other.rows(_WAL_INDEX_IN_MEMORY)
        try:
            super().attach_to(other, name)
        finally:
            other.rows("PRAGMA locking_mode = NORMAL")

    def is_current(self) -> bool:
        # A writer must switch any other file to WAL mode first, and the lock would keep it waiting.
        return self._in_wal_mode and not _has_side_files(self.path)

    def check_read(self) -> None:
        if not self.is_current() and files.versions(*self._watched) != self._versions:
            raise StorageError(f"{self.path}: a writer opened the store and changed it during this read; retry it")

    def close(self, *, checkpoint: bool) -> None:
        try:
            super().close(checkpoint=False)
        finally:
            self._lock.close()


class UpgradedCopy(Tx):
    """A store of an older format, copied and upgraded in a temporary file that has no name and ends with it."""

    def __init__(self, source: Reader) -> None:
        super().__init__(TEMPORARY, readonly=False, timeout=0)
        self.path, self._source, start = source.path, source, time.monotonic()
        try:
            self._source_version, self._lineage = source.value("PRAGMA data_version"), source.lineage()
            with self.connection.backup("main", source.connection, "main") as backup:
                backup.step(-1)
            source.check_read()
            self.rows("PRAGMA journal_mode = OFF; BEGIN")
            schema.upgrade(self, self.path)
            self.run("COMMIT")
        except BaseException:
            self.discard()
            raise
        took = time.monotonic() - start
        self._kept_until = start + took * _COPY_REUSE if took > _QUICK_COPY else start

    def lineage(self) -> object:
        return self._lineage

    def original(self) -> Tx:
        return self._source

    def is_current(self) -> bool:
        source = self._source
        return time.monotonic() < self._kept_until or (
            source.is_current() and source.value("PRAGMA data_version") == self._source_version
        )

    def close(self, *, checkpoint: bool) -> None:
        try:
            super().close(checkpoint=False)
        finally:
            self._source.close(checkpoint=False)


def _has_side_files(path: str) -> bool:
    return os.access(path + "-shm", os.F_OK) and os.access(path + "-wal", os.F_OK)


def connect(options: Options) -> Tx:
    """A connection that sees the store in the present format."""
    path = options.path
    with contextlib.ExitStack() as on_failure:
        lock = on_failure.enter_context(files.locked(path, options.timeout))
        wal.refuse_foreign(lock, path)
        # Beside a file that has just been restored, side files are those of the store that it replaced.
        closed = not _has_side_files(path) if lock.is_in_wal_mode() else lock.schema_version() == restores.RESTORED
        reader = ClosedStore(options, lock) if closed else Reader(options)
        on_failure.callback(reader.discard)
        version = schema.version_of(reader, path)
        if not closed:
            lock.close()  # The connection has its own by now.
        if not version:
            raise Unsupported(f"{path} is empty; open it once without readonly")
        tx = UpgradedCopy(reader) if version < len(schema.LADDER) else reader
        tx.rows("PRAGMA temp_store = MEMORY")
        on_failure.pop_all()
    return tx
