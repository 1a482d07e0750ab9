"""The one thread that polls a store for all of a repository's watchers and waiting workers."""

import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple, Protocol, TypeVar

from tlstore._owned_lock import OwnedLock
from tlstore.errors import Error
from tlstore.scheduling.file_events import FileEvents
from tlstore.storage.engine.connection import MEMORY, Tx
from tlstore.storage.engine.database import Database, PerDatabase
from tlstore.storage.tables import sessions

T = TypeVar("T")
Wake = Callable[[], object]

# The longest pause between polls: where only they find commits, and where inotify does and they find expired leases.
_INTERVAL, _WATCHED_INTERVAL = 0.015, 0.1
# A write to the WAL comes before its commit can be seen. So polls follow it at pauses that double from this.
_FIRST_PAUSE = 0.0001
# In a busy store, polls come no more often than this, after a burst.
_SPACING, _BURST = 0.002, 32
# How long the poller leaves the GIL to those whom it has woken.
_HEAD_START = 0.001
# The thread outlives its last waiter by this long, since a worker soon waits again.
_LINGER = 1.0
_CHANGES = 200
# Only Windows needs to leave a wait in order to notice Ctrl-C.
_MAIN_THREAD_WAIT = 0.25 if sys.platform == "win32" else threading.TIMEOUT_MAX


class Changes(NamedTuple):
    """The topic of a change to one session, or to any."""

    id: str | None


class Condition(Hashable, Protocol):
    """A topic that wakes its waiters for as long as it holds. Equal ones are evaluated once."""

    def delay(self, tx: Tx) -> float:
        """Zero if it holds, and otherwise the seconds until it is known to, which may be infinite."""


Topic = Changes | Condition


class _Poller:
    def __init__(self, database: Database) -> None:
        self._database = weakref.ref(database)
        self._wal = None if database.path == MEMORY else database.path + "-wal"
        self._lock = OwnedLock()
        self._watchers: dict[Topic, set[Wake]] = {}
        self._waiters: dict[Topic, set[Wake]] = {}
        self._thread: threading.Thread | None = None
        self._revision: int | None = None
        self._next_due = math.inf  # seconds from the last poll

    @contextmanager
    def subscribe(self, topic: Topic, wake: Wake) -> Iterator[None]:
        topics = self._topics(topic)
        try:
            with self._lock:
                topics.setdefault(topic, set()).add(wake)
                if self._thread is None:
                    thread = threading.Thread(target=self._run, name="tlstore-poll", daemon=True)
                    thread.start()
                    self._thread = thread
            yield
        finally:
            with self._lock:
                topics.get(topic, set()).discard(wake)
                if not topics.get(topic):
                    topics.pop(topic, None)

    def _run(self) -> None:
        events = FileEvents(self._wal)
        pause, next_poll, needed_at = _FIRST_PAUSE, 0.0, time.monotonic()
        try:
            while True:
                written = events.wait(min(pause, self._next_due))
                next_poll = max(next_poll, time.monotonic() - _SPACING * _BURST) + _SPACING
                if (early := next_poll - time.monotonic()) > 0:
                    time.sleep(early)
                if written:
                    events.clear()
                longest = _WATCHED_INTERVAL if events.is_watching else _INTERVAL
                pause, self._next_due = _FIRST_PAUSE if written else min(pause * 2, longest), math.inf
                if self._watchers or self._waiters:
                    self._poll()
                    needed_at = time.monotonic()
                elif time.monotonic() - needed_at > _LINGER and self._retire():
                    return
        finally:
            events.close()

    def _retire(self) -> bool:
        with self._lock:
            if self._watchers or self._waiters:
                return False
            self._thread = None
            return True

    def _poll(self) -> None:
        try:
            topics = [] if (database := self._database()) is None else database.read(self._happened)
        except Error:
            # Each waiter's own read then raises the error.
            topics = list(self._watchers) + list(self._waiters)
        with self._lock:
            wakes = [wake for topic in topics for wake in self._topics(topic).get(topic, ())]
        for wake in wakes:
            wake()
        if wakes:
            time.sleep(_HEAD_START)

    def _topics(self, topic: Topic) -> dict[Topic, set[Wake]]:
        return self._watchers if isinstance(topic, Changes) else self._waiters

    def _happened(self, tx: Tx) -> list[Topic]:
        delays = {each: each.delay(tx) for each in list(self._waiters) if not isinstance(each, Changes)}
        self._next_due = min(filter(None, delays.values()), default=math.inf)
        topics: list[Topic] = [each for each, delay in delays.items() if not delay]
        before, self._revision = self._revision, sessions.latest_revision(tx) if self._watchers else None
        if self._revision not in (None, before):
            ids = [] if before is None else [row[1] for row in sessions.changes(tx, before, None, None, _CHANGES)]
            known = 0 < len(ids) < _CHANGES and all(ids)  # An erased session's id is empty.
            topics += map(Changes, [None, *ids]) if known else list(self._watchers)
        return topics


_pollers = PerDatabase(_Poller)


def subscription(database: Database, topic: Topic, wake: Wake) -> AbstractContextManager[None]:
    """Have the poller's thread call `wake` when the topic may have happened. Look for yourself once, after entering."""
    return _pollers.of(database).subscribe(topic, wake)


def wait_for(database: Database, topic: Topic, attempt: Callable[[], T | None], seconds: float) -> T | None:
    """The first result of `attempt` that is not None, or None after `seconds`. It is tried at each wake-up."""
    deadline = time.monotonic() + seconds
    if (result := attempt()) is not None or not seconds:
        return result
    woken = threading.Lock()  # Not an Event: Ctrl-C can leave the lock inside one held, which would stop the poller.
    woken.acquire()

    def wake() -> None:
        with suppress(RuntimeError):  # An earlier wake-up is still pending.
            woken.release()

    longest = _MAIN_THREAD_WAIT if threading.current_thread() is threading.main_thread() else threading.TIMEOUT_MAX
    with subscription(database, topic, wake):
        while (result := attempt()) is None and (left := deadline - time.monotonic()) > 0:
            woken.acquire(timeout=min(left, longest))
    return result
