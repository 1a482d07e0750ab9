"""What the adapters share: finding the store, naming sessions, awaiting writes, and the missing-framework error."""

import asyncio
import atexit
import contextlib
import os
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Generator
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from tlstore import aio
from tlstore.aio.dispatch import Dispatcher, dispatcher_for
from tlstore.errors import Error, InvalidInput
from tlstore.execution import Execution
from tlstore.model.limits import check_id
from tlstore.model.message import Body
from tlstore.repository import SessionRepository, open
from tlstore.sessions import Sessions
from tlstore.transaction.session import copied_bodies
from tlstore.transcript.reading import try_read_messages_nowait

T = TypeVar("T")
Store = str | os.PathLike[str] | SessionRepository | Execution | aio.SessionRepository | aio.Execution

# Users make an adapter per request, so the latest files stay open with no adapter alive. The rest close when
# their last adapter goes.
_KEPT_OPEN = 16

_Identity = tuple[int, int]
_lock = threading.Lock()
_shared: WeakValueDictionary[_Identity, SessionRepository] = WeakValueDictionary()
_recent: OrderedDict[str, SessionRepository] = OrderedDict()


def resolve(store: Store) -> Sessions:
    """The sync interface behind a store. Every path to one file gives the same repository."""
    if isinstance(store, Sessions):
        return store
    if isinstance(store, str | os.PathLike):
        return open(store) if os.fspath(store) == ":memory:" else _share(os.fspath(store))
    if isinstance(store, aio.SessionRepository | aio.Execution):
        return store.sync
    raise InvalidInput(f"store must be a path, a repository or a run, not {type(store).__name__}")


def _share(path: str) -> SessionRepository:
    repository = _already_open(path)
    if repository is None:
        # Opening can wait, and must not hold up those who want another file.
        repository = open(path)
        with _lock:
            if (first := _already_open(path)) is None and (identity := _identity(repository.path)) is not None:
                _shared[identity] = repository
        repository = first or repository
    with _lock:
        # Keyed by path, so that a file made anew displaces the one that was deleted.
        displaced = [_recent.pop(repository.path, None)]
        _recent[repository.path] = repository
        if len(_recent) > _KEPT_OPEN:
            displaced.append(_recent.popitem(last=False)[1])
    # Dropping the last reference closes a file, so that happens here, outside the lock.
    return repository


def _already_open(path: str) -> SessionRepository | None:
    identity = _identity(path)
    repository = None if identity is None else _shared.get(identity)
    if repository is None or repository._access.database.closed:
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
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def dispatcher(sessions: Sessions) -> Dispatcher:
    """Runs an adapter's sync code off the event loop, sharing commits with everyone else on the store."""
    return dispatcher_for(sessions._access.database)


def read_bodies(sessions: Sessions, id: str, limit: int | None) -> Awaitable[list[Body]]:
    """Fresh copies of a session's last bodies, exactly as stored; none if it is absent."""
    access = sessions._access
    try_nowait = partial(try_read_messages_nowait, access, id, None, limit, False)
    return dispatcher(sessions).read_soon(try_nowait, partial(access.read, partial(copied_bodies, access, id, limit)))


class Uncancellable(Generic[T]):
    """Awaits a future to its end, and only then lets a cancellation of the task through.

    It is a future as far as a task can tell, but refuses `cancel`, so the task holds the cancellation until it
    wakes. A shield would cost every write another turn of the event loop.
    """

    __slots__ = ("_asyncio_future_blocking", "add_done_callback", "future", "get_loop")

    def __init__(self, future: "asyncio.Future[T]") -> None:
        self.future, self.add_done_callback, self.get_loop = future, future.add_done_callback, future.get_loop

    def cancel(self, msg: object = None) -> bool:
        return False

    def __await__(self) -> Generator[Any, None, T]:
        self._asyncio_future_blocking = True
        yield self
        return self.future.result()


def join_key(*parts: str) -> str:
    """One session id for a framework's composite key. Different keys never give the same id."""
    for part in parts:
        if not isinstance(part, str):
            raise InvalidInput(f"each part of a session's key must be a string, not {part!r:.60}")
    return check_id("/".join([part.replace("%", "%25").replace("/", "%2F") for part in parts]))


def split_key(id: str) -> list[str]:
    """The parts that `join_key` was given."""
    return [part.replace("%2F", "/").replace("%25", "%") for part in id.split("/")]


def missing_extra(extra: str, error: ImportError) -> ImportError:
    return ImportError(
        f"this adapter needs its framework ({error}); install tlstore[{extra}]: "
        f'in a clone of tlstore, run pip install ".[{extra}]"'
    )
