"""Opening and closing a repository's connections, and carrying them across `os.fork()`."""

import contextlib
import os
import sys
import time

from tlstore._owned_lock import OwnedLock
from tlstore.errors import InvalidInput, StorageError
from tlstore.storage.engine.cache import Cache
from tlstore.storage.engine.connection import FAILURES, MEMORY, Options, Tx
from tlstore.storage.engine.groups import Groups
from tlstore.storage.engine.opening import connect, prepare
from tlstore.storage.engine.readers import ReaderPool
from tlstore.storage.engine.readonly import Reader
from tlstore.storage.engine.sidecar import Sidecar
from tlstore.storage.engine.writer import Writer

_CALLS_WAIT = 5.0
_QUEUE_WAIT = 0.25

# Strong references, so that a repository that is being collected is still paused.
_open: set["Connections"] = set()
_fork_lock = OwnedLock()
# During a fork: the locks that it has taken, and the repositories in which no call is running.
_held: list[OwnedLock] = []
_quiet: set["Connections"] = set()
# The files that were in use when this process was forked. SQLite's record of their locks is the parent's.
_inherited: set[str] = set()


class Connections:
    """The writer and the readers of one repository. Errors are the driver's own."""

    def __init__(self, options: Options, cache: Cache) -> None:
        self._options, self._path, self._cache = options, options.path, cache
        self.closed = self._closed_by_fork = self._forked_in_use = False
        self.writer, self.readers = Writer(options, self.check_usable), ReaderPool(options, self.check_usable)
        self.groups, self.sidecar = Groups(options, self.writer), Sidecar(options)

    def check_usable(self) -> None:
        if self.closed:
            raise InvalidInput(f"the repository for {self._path} is closed")
        if self._forked_in_use or (_inherited and self._path in _inherited):
            raise StorageError(
                f"{self._path} was in use when this process was forked, so the child cannot open it safely; "
                "fork outside a transaction, or use the spawn start method"
            )

    def open(self) -> None:
        with _fork_lock:
            _open.add(self)
        with self.writer.mutex:
            self.check_usable()
            tx = prepare(self._options, self.writer.queue)
            if type(tx) in (Tx, Reader):
                self.writer.attach(tx)
            elif tx.is_current():  # It can fall behind, and only the pool replaces a connection that has.
                self.readers.idle.append(tx)
            else:
                tx.discard()

    def close(self, *, wait: bool) -> None:
        """Wait for the writes in progress, and close. With `wait`, wait for reads and other processes too."""
        writer, readers = self.writer, self.readers
        if wait:
            self.groups.close()
        with writer.gate, writer.mutex, readers.gate:
            try:
                was_open, self.closed, readers.max_idle = not self.closed, True, 0
                readers.wait_for_reads(time.monotonic() + _CALLS_WAIT * wait)
                checkpoint = False
                # The last close deletes the WAL, which must not race another process's first open.
                with contextlib.suppress(*FAILURES):
                    if was_open and wait and self._has_wal_left_by_fork():
                        writer.tx = connect(self._options._replace(timeout=_QUEUE_WAIT), writer=True)
                    checkpoint = writer.tx is not None and writer.queue.acquire(_QUEUE_WAIT * wait)
                self._disconnect(checkpoint)
            finally:
                writer.queue.close()
        if not readers.lent:  # Otherwise a fork must still wait for that read.
            _open.discard(self)

    def _has_wal_left_by_fork(self) -> bool:
        """A fork closes the writer but leaves the WAL, without which the database file is not the whole store."""
        usable = not (self._forked_in_use or self._path in _inherited or self._options.readonly)
        return self.writer.tx is None and self._closed_by_fork and usable and os.path.exists(self._path + "-wal")

    def _disconnect(self, checkpoint: bool) -> None:
        if not self.readers.lent:  # Otherwise it may be in use, and is closed when it is collected.
            self.sidecar.close()
        self.readers.close_idle()
        self.writer.detach(checkpoint=checkpoint)

    def pause(self) -> None:
        """Before a fork, stop new work and close the connections: one that crosses a fork loses commits."""
        writer, deadline = self.writer, time.monotonic() + _CALLS_WAIT
        if not writer.mutex.is_mine() and self._stop_calls(deadline):
            if self._path != MEMORY:
                self._closed_by_fork |= writer.tx is not None
                self._disconnect(checkpoint=False)
            _quiet.add(self)
        if writer.tx is None:
            self._cache.clear()  # When the path is reopened it may name another file, with the same revisions.

    def _stop_calls(self, deadline: float) -> bool:
        for lock in (self.writer.gate, self.writer.mutex, self.readers.gate):
            _held.append(lock)
            if not lock.acquire(deadline - time.monotonic()):
                return False
        return self.readers.wait_for_reads(deadline)

    def reset_in_child(self) -> None:
        writer, readers = self.writer, self.readers
        self._cache.after_fork()
        stranded = [*filter(None, [writer.tx, self.sidecar.tx]), *readers.idle, *readers.lent]
        # Even with no connection in sight, a thread may have been opening one.
        if self not in _quiet and (stranded or not self.closed):
            import ctypes

            # Closing the parent's connections here, even at exit, would roll back its transaction. So leak them.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(stranded))
            self._forked_in_use, writer.tx, readers.idle = True, None, []
            if self._path != MEMORY:
                _inherited.add(self._path)
            for tx in stranded:
                tx.writing = False
        self.sidecar = Sidecar(self._options)
        self.groups.reset()
        writer.reset_locks()
        readers.reset_locks()
        writer.queue.abandon()


def _before_fork() -> None:
    _fork_lock.acquire()
    for connections in _open.copy():
        connections.pause()
    # A module that another thread is importing would stay locked in the child. Importing it too waits for that thread.
    for name in [name for name in sys.modules.copy() if name.startswith("tlstore.")]:
        __import__(name)


def _after_fork_in_parent() -> None:
    if _fork_lock.is_mine():
        try:
            _quiet.clear()
            while _held:
                _held[-1].release()
                _held.pop()
        finally:
            _fork_lock.release()


def _after_fork_in_child() -> None:
    global _fork_lock
    _fork_lock = OwnedLock()
    for connections in _open.copy():
        connections.reset_in_child()
    _held.clear()
    _quiet.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
