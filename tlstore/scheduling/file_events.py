"""Sleeping until a file is written to, with inotify. Where that cannot be had, it is plain sleeping."""

import os
import sys
import time
from contextlib import suppress

_IN_MODIFY = 2


class FileEvents:
    """It never opens the file, so it cannot drop a POSIX lock on it."""

    def __init__(self, path: str | None) -> None:
        self._descriptor, self.is_watching = -1, False
        if sys.platform == "linux" and path is not None:
            import ctypes
            import select

            self._libc, self._path, self._poll = ctypes.CDLL(None), os.fsencode(path), select.poll()
            self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if self._descriptor >= 0:  # A user has only so many inotify instances.
                self._poll.register(self._descriptor, select.POLLIN)

    def wait(self, seconds: float) -> bool:
        """Whether the file may have been written to since `clear`, waiting that long for it."""
        if self._descriptor >= 0 and not self.is_watching:
            self.clear()
            if self.is_watching:
                return True
        if self.is_watching and seconds >= 0.001:  # `poll` counts whole milliseconds.
            return bool(self._poll.poll(seconds * 1000))
        time.sleep(seconds)
        return self.is_watching and bool(self._poll.poll(0))

    def clear(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._descriptor, 4096)
        # The event may have been the file's deletion, which ends a watch.
        self.is_watching = self._libc.inotify_add_watch(self._descriptor, self._path, _IN_MODIFY) >= 0

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
