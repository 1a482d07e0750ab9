"""A store's files as bytes and locks, below SQL.

They are opened through SQLite's VFS, because closing an ordinary descriptor would drop this process's locks.
"""

import contextlib
import os
import time
from collections.abc import Iterator

import apsw

from tlstore.storage.engine import system
from tlstore.storage.locks import guard

_CHUNK = 1 << 16  # The VFS takes less than 128 KB at a time.
_SIDE_FILES = "-wal", "-shm", "-journal", "-lock"


class RawFile:
    """A file that exists. Its locks are SQLite's own, so connections respect them. Errors are the driver's."""

    def __init__(self, path: str, *, writable: bool = False) -> None:
        mode = apsw.SQLITE_OPEN_READWRITE if writable else apsw.SQLITE_OPEN_READONLY
        self._file = apsw.VFSFile("", path, [apsw.SQLITE_OPEN_MAIN_DB | mode, 0])

    def size(self) -> int:
        return self._file.xFileSize()

    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes than `size` only at the end of the file."""
        size = min(size, self.size() - offset)
        return self._file.xRead(size, offset) if size > 0 else b""

    def chunks(self) -> Iterator[tuple[int, bytes]]:
        for offset in range(0, self.size(), _CHUNK):
            yield offset, self.read(offset, _CHUNK)

    def write(self, offset: int, data: bytes) -> None:
        self._file.xWrite(data, offset)

    def write_zeros(self, start: int, end: int) -> None:
        """Each write but the first is aligned, which lets the kernel cache the file in large pieces."""
        while start < end:
            stop = min(end, start - start % _CHUNK + _CHUNK)
            self.write(start, bytes(stop - start))
            start = stop

    def sync(self) -> None:
        self._file.xSync(apsw.SQLITE_SYNC_FULL)

    def lock(self, timeout: float, *, exclusive: bool = False) -> None:
        """Lock until `close`. Every connection to a WAL database holds the shared lock for as long as it is open."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                self._file.xLock(apsw.SQLITE_LOCK_SHARED)
                if exclusive:
                    self._file.xLock(apsw.SQLITE_LOCK_RESERVED)
                    self._file.xLock(apsw.SQLITE_LOCK_EXCLUSIVE)
                return
            except apsw.BusyError:
                self._file.xUnlock(apsw.SQLITE_LOCK_NONE)
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.002)

    def is_in_wal_mode(self) -> bool:
        return self.read(18, 1) == b"\2"

    def change_counter(self) -> int:
        return int.from_bytes(self.read(24, 4))

    def schema_version(self) -> int:
        return int.from_bytes(self.read(40, 4))

    def user_version(self) -> int:
        return int.from_bytes(self.read(60, 4))

    def application_id(self) -> int:
        return int.from_bytes(self.read(68, 4))

    def close(self) -> None:
        self._file.xClose()

    def __enter__(self) -> "RawFile":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def guarded(path: str, *, writable: bool = False) -> RawFile:
    """Open a database so that its locks are kept as a connection's are."""
    guard.protect(path)
    try:
        return RawFile(path, writable=writable)
    finally:
        guard.unprotect(path)


def locked(path: str, timeout: float, *, exclusive: bool = False) -> RawFile:
    """Open and lock the database that has this name once the lock is held: a restore may replace it meanwhile."""
    while True:
        with contextlib.ExitStack() as on_failure:
            before = inode(path)
            file = on_failure.enter_context(guarded(path, writable=exclusive))
            file.lock(timeout, exclusive=exclusive)
            if inode(path) == before:
                on_failure.pop_all()
                return file


@contextlib.contextmanager
def partial(beside: str) -> Iterator[str]:
    """An empty, hidden and private file. What is left of it, and of a store made in it, is removed afterwards."""
    path = os.path.join(os.path.dirname(beside), f".tlstore-{os.urandom(8).hex()}.partial")
    system.create_private(path)
    try:
        yield path
    finally:
        remove(*(path + suffix for suffix in ("", *_SIDE_FILES)))


def store_using(path: str) -> str | None:
    """The file beside which `path` would be a log, an index of one or a lock, if there is one."""
    # Most disks of Windows and macOS ignore case.
    stores = (path[: -len(suffix)] for suffix in _SIDE_FILES if path.lower().endswith(suffix))
    return next(filter(os.path.isfile, stores), None)


def belongs_to(path: str, store: str) -> bool:
    """Whether `path`, however it is spelled, is a store's database or would be one of its side files."""
    own = inode(store)
    return own is not None and own in (inode(name) for name in (path, store_using(path)) if name is not None)


def sync_folder(path: str) -> None:
    """Make the names in a file's folder durable."""
    system.sync(os.path.dirname(path))


def put_in_place(partial: str, path: str) -> None:
    """Give a finished file its name, so that after a power cut the name leads to all of it or to what it did before."""
    system.sync(partial)
    os.replace(partial, path)
    sync_folder(path)


def uri(path: str, parameters: str) -> str:
    return "file:" + "".join(f"%{byte:02x}" for byte in os.fsencode(path.replace(os.sep, "/"))) + "?" + parameters


def status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def inode(path: str) -> tuple[int, int] | None:
    return None if (found := status(path)) is None else (found.st_dev, found.st_ino)


def versions(*paths: str) -> list[tuple[int, int] | None]:
    """Values that change when the files are written to."""
    return [found and (found.st_mtime_ns, found.st_size) for found in map(status, paths)]


def size_of(path: str) -> int:
    """0 for a missing file."""
    return 0 if (found := status(path)) is None else found.st_size


def remove(*paths: str) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
