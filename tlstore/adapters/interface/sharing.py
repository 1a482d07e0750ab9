"""Finding the repository behind a path, which all of a process's adapters share."""

import atexit
import contextlib
import os
from collections import OrderedDict
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from tlstore import aio
from tlstore._owned_lock import OwnedLock
from tlstore.adapters.interface.arguments import MEMORY, locate, refusal
from tlstore.aio.dispatch import dispatcher_for
from tlstore.errors import Error
from tlstore.execution import Execution
from tlstore.operations import Operations
from tlstore.repository import SessionRepository, open

Store = str | os.PathLike[str] | SessionRepository | Execution | aio.SessionRepository | aio.Execution

# Users make an adapter per request, so the latest files stay open with no adapter alive. The rest close when
# their last adapter goes.
_KEPT_OPEN = 16

_Identity = tuple[int, int]
_lock = OwnedLock()
_shared: WeakValueDictionary[_Identity, SessionRepository] = WeakValueDictionary()
_recent: OrderedDict[str, SessionRepository] = OrderedDict()
# The repository that was opened for each user, and those that their last user has closed.
_users: WeakKeyDictionary[object, SessionRepository] = WeakKeyDictionary()
_released: WeakSet[SessionRepository] = WeakSet()


def resolve(store: Store, user: object) -> Operations:
    """The sync interface behind a store. Every path to one file gives the same repository."""
    if isinstance(store, Operations):
        return store
    if isinstance(store, str | os.PathLike):
        path, readonly = locate(store)
        if path != MEMORY and not readonly:
            return _share(path, user)
        private = open(path, readonly=readonly)
        with _lock:
            _users[user] = private
        return private
    if isinstance(store, aio.SessionRepository | aio.Execution):
        return store.sync
    raise refusal(store)


def release(user: object) -> None:
    """Close the repository that `resolve` opened for a user, unless it has others."""
    with _lock:
        repository = _users.pop(user, None)
        if repository is None or repository in _users.values():
            return
        _released.add(repository)
        if _recent.get(repository.path) is repository:
            del _recent[repository.path]
    repository.close()
    dispatcher_for(repository._access.database).retire()


def _share(path: str, user: object) -> SessionRepository:
    repository = _already_open(path)
    if repository is None:
        # Opening can wait, and must not hold up those who want another file.
        repository = open(path)
        with _lock:
            if (first := _already_open(path)) is None and (identity := _identity(repository.path)) is not None:
                _shared[identity] = repository
        repository = first or repository
    with _lock:
        if usable := repository not in _released:
            _users[user] = repository
            # Keyed by path, so that a file made anew displaces the one that was deleted.
            displaced = [_recent.pop(repository.path, None)]
            _recent[repository.path] = repository
            if len(_recent) > _KEPT_OPEN:
                displaced.append(_recent.popitem(last=False)[1])
    # Dropping the last reference closes a file, so that happens here, outside the lock.
    return repository if usable else _share(path, user)


def _already_open(path: str) -> SessionRepository | None:
    identity = _identity(path)
    repository = None if identity is None else _shared.get(identity)
    if repository is None or repository in _released or repository._access.database.closed:
        return None
    # The file may have been moved, or its number given to another.
    return repository if repository.path == path or _identity(repository.path) == identity else None


def _identity(path: str) -> _Identity | None:
    try:
        status = os.stat(os.path.expanduser(path))
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


@atexit.register
def _close_shared() -> None:
    """Nobody else can close these, and closing folds the WAL in, so that the file alone is the whole store."""
    for identity, repository in list(_shared.items()):
        if _identity(repository.path) == identity:
            with contextlib.suppress(Error):
                repository.close()


def _after_fork() -> None:
    global _lock
    _lock = OwnedLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
