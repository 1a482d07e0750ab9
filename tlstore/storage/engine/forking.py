"""Carrying every open repository across `os.fork()`."""

import os
import threading
import time
from typing import Any

from tlstore.storage.engine.cache import Cache
from tlstore.storage.engine.pool import Pool

_WAIT = 5.0

# Strong references, so that a repository that is being collected is still paused.
_open: dict[Pool, Cache] = {}
_forking: list[Pool] = []
_lock: Any = threading.RLock()


def register(pool: Pool, cache: Cache) -> None:
    """Call this before the pool's first connection opens."""
    with _lock:
        _open[pool] = cache


def unregister(pool: Pool) -> None:
    """Call this once the pool is closed. One with a read still running stays, for a fork to wait on."""
    if not pool.is_reading():
        _open.pop(pool, None)


def _before() -> None:
    _lock.acquire()
    for pool, cache in _open.copy().items():
        _forking.append(pool)
        pool.pause(time.monotonic() + _WAIT)
        if pool.writer is None:
            # When the path is reopened it may name another file, with the same revisions.
            cache.clear()


def _in_parent() -> None:
    if _lock._is_owned():
        try:
            while _forking:
                _forking.pop().resume()
        finally:
            _lock.release()


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _forking.clear()
    for pool, cache in _open.copy().items():
        cache.after_fork()
        if stranded := pool.adopt():
            _keep_for_ever(stranded)


def _keep_for_ever(connections: object) -> None:
    """Closing the parent's connections here, even at exit, would roll back under its feet."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(connections))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
