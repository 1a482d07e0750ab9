"""Whether a store's names still lead to the files that its writer has open."""

import time

from tlstore.errors import StorageError
from tlstore.storage.engine import files
from tlstore.storage.engine._precheck import Precheck

_SUFFIXES = ("", "-wal", "-shm")
# A folder that changed more recently than this could change again without getting a new time stamp.
_FINE_TICK_NS, _COARSE_TICK_NS = 30_000_000, 3_000_000_000


class FileIdentity:
    def __init__(self, path: str, precheck: Precheck) -> None:
        self._path, self._precheck = path, precheck
        self._inodes = self._present()

    def _present(self) -> list[tuple[int, int] | None]:
        return [files.inode(self._path + suffix) for suffix in _SUFFIXES]

    def check(self) -> None:
        """Raise `StorageError` if a commit would go to a file that the next `open` will not find."""
        stamp = self._precheck.folder_stamp()
        if stamp == self._precheck.checked_at:
            return
        now = time.time_ns()
        if (name := self.moved()) is not None:
            raise StorageError(
                f"{name} was deleted, renamed or replaced while the store was open, and nothing was written; "
                "close the repository and open the store again"
            )
        if stamp and now - stamp > (_FINE_TICK_NS if stamp % 10_000_000 else _COARSE_TICK_NS):
            self._precheck.checked_at = stamp

    def moved(self) -> str | None:
        """The name of a file that is no longer in its place."""
        pairs = zip(_SUFFIXES, self._inodes, self._present(), strict=True)
        return next((self._path + suffix for suffix, was, now in pairs if was != now), None)

    def has_successor(self) -> bool:
        """Whether another connection has made a new WAL or index at this path."""
        return any(now not in (was, None) for was, now in zip(self._inodes[1:], self._present()[1:], strict=True))
