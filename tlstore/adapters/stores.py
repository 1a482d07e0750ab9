"""What every adapter accepts as its `store`, and the error for a missing framework."""

import os
import threading
from collections import OrderedDict
from weakref import WeakValueDictionary

from tlstore import aio
from tlstore.aio.dispatch import Dispatcher, dispatcher_for
from tlstore.errors import InvalidInput
from tlstore.execution import Execution
from tlstore.repository import SessionRepository, open
from tlstore.sessions import Sessions

Store = str | os.PathLike[str] | SessionRepository | Execution | aio.SessionRepository | aio.Execution

# Users make an adapter per request, so the latest files stay open with no adapter alive. The rest close when
# their last adapter goes.
_KEPT_OPEN = 16

_lock = threading.Lock()
_shared: WeakValueDictionary[tuple[int, int], SessionRepository] = WeakValueDictionary()
_recent: OrderedDict[tuple[int, int], SessionRepository] = OrderedDict()


def resolve(store: Store) -> Sessions:
    """The sync interface behind a store. Every path to one file gives the same repository."""
    if isinstance(store, Sessions):
        return store
    if isinstance(store, aio.SessionRepository | aio.Execution):
        return store.sync
    if not isinstance(store, str | os.PathLike):
        raise InvalidInput(f"store must be a path, a repository or a run, not {type(store).__name__}")
    if store == ":memory:":
        return open(store)
    with _lock:
        key = _identity(store)
        repository = None if key is None else _shared.get(key)
        if key is None or repository is None:
            repository = open(store)
            status = os.stat(repository.path)
            key = status.st_dev, status.st_ino
            _shared[key] = repository
        _recent[key] = repository
        _recent.move_to_end(key)
        if len(_recent) > _KEPT_OPEN:
            _recent.popitem(last=False)
        return repository


def _identity(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    try:
        status = os.stat(os.path.expanduser(path))
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def dispatcher(sessions: Sessions) -> Dispatcher:
    """Runs an adapter's sync code off the event loop, sharing commits with everyone else on the store."""
    return dispatcher_for(sessions._access.database)


def missing_extra(extra: str, error: ImportError) -> ImportError:
    return ImportError(f'this adapter needs its framework ({error}); install it with: pip install "tlstore[{extra}]"')
