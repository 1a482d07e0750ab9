"""Keeps SQLite's locks when other code in the process opens and closes the database's files.

A process loses all its POSIX locks on a file when it closes any descriptor of that file. One
`shutil.copy` would let another process delete the live WAL, and commits with it. So the locks of a
protected database belong to a private descriptor instead. On Windows they do anyway, and this module does nothing.
"""

import os

import apsw

from tlstore.storage.locks import _descriptors

_installed = False


def protect(path: str) -> None:
    """Guards the connections that are opened from now on to `path`, a real path. Calls are counted."""
    if os.name == "posix":
        if not _installed:
            _install()
        _descriptors.register(os.fsencode(path))


def unprotect(path: str) -> None:
    """Undoes one `protect`. Connections that are still open stay guarded."""
    if os.name == "posix":
        _descriptors.unregister(os.fsencode(path))


def _install() -> None:
    # Threads may race here: every step can be repeated.
    global _installed
    vfs = apsw.VFS("tlstore-guard", "unix")
    try:
        # "open" goes last, so that no descriptor is tracked before its other calls are.
        for name in ("close", "fcntl", "open"):
            vfs.xSetSystemCall(name, _descriptors.wrap(name, vfs.xGetSystemCall(name)))
    finally:
        vfs.unregister()
    _installed = True
