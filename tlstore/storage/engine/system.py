"""Private and durable files, which each system makes in its own way."""

import contextlib
import errno
import os
import stat
import sys

if sys.platform == "win32":
    from tlstore.storage.engine import windows

    def create_private(path: str) -> None:
        """Make an empty file that no other user can open. Raises `FileExistsError`."""
        windows.create_private(path)

    def copy_access(model: str, path: str) -> None:
        """Let those who can use `model` use `path`, and nobody else, as far as this user may decide that."""
        windows.copy_access(model, path)

    def match_side_files(store: str) -> None:
        """SQLite gives them the store's mode on Unix, but here whatever their folder allows."""
        for suffix in ("-wal", "-shm"):
            windows.copy_access(store, store + suffix)

    def sync(path: str) -> None:
        """Put on the disk a file that no connection has open, or the names in a folder."""
        windows.flush(path)

else:
    _UNSUPPORTED = errno.ENOTSUP, errno.EINVAL, errno.ENOTTY

    def create_private(path: str) -> None:
        # Only a new file is ever opened here, so closing it cannot drop anyone's locks.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))

    def copy_access(model: str, path: str) -> None:
        found, descriptor = os.stat(model), os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        try:
            with contextlib.suppress(PermissionError):
                os.fchown(descriptor, -1 if os.geteuid() else found.st_uid, found.st_gid)
            os.fchmod(descriptor, found.st_mode & 0o666 | stat.S_IWUSR)
        finally:
            os.close(descriptor)

    def match_side_files(store: str) -> None:
        pass

    def sync(path: str) -> None:
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                if not _flush_drive(descriptor):
                    os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            # A folder may be one that can only be written to, or on a file system that syncs none.
            if error.errno not in (errno.EACCES, *_UNSUPPORTED) or not os.path.isdir(path):
                raise

    def _flush_drive(descriptor: int) -> bool:
        """On macOS, `fsync` leaves the data in the drive's cache. Not every file system there can do better."""
        import fcntl

        if (command := getattr(fcntl, "F_FULLFSYNC", None)) is None:
            return False
        try:
            fcntl.fcntl(descriptor, command)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            return False
        return True
