"""The one thread that renews all of a repository's leases, in one commit."""

import os
import threading
import time
import weakref
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from tlstore._owned_lock import OwnedLock
from tlstore.errors import Error, Timeout
from tlstore.scheduling import expiry
from tlstore.storage.engine.connection import Tx
from tlstore.storage.engine.database import Database
from tlstore.storage.tables import holders, sessions
from tlstore.storage.tables.holders import Holder

if TYPE_CHECKING:
    from socket import socket

_RENEWALS_PER_TTL = 3
_LONGEST_SLEEP = 5.0
# How long a renewal waits for the write lock before each heartbeat, at most.
_LOCK_WAIT = 0.25


class _Renewable(Protocol):
    key: tuple[int, int]  # the session's sid, and the lease's epoch


L = TypeVar("L", bound=_Renewable)


def _new_holder_id() -> int:
    return int.from_bytes(os.urandom(8)) >> 1


class _Group(Generic[L]):
    """The leases that share a row of `lease_holders`. One that nothing refers to any more drops out."""

    def __init__(self, ttl: float) -> None:
        self.id, self.ttl = _new_holder_id(), ttl
        self.leases: weakref.WeakSet[L] = weakref.WeakSet()
        self.due = time.monotonic() + ttl / _RENEWALS_PER_TTL
        # How many leases have joined, and how many had left at the last renewal that committed.
        self.joined = self.left = 0


class Renewer(Generic[L]):
    """Its thread starts with the first lease, and ends when it wakes to find none."""

    def __init__(self, database: Database) -> None:
        self._database, self._path = weakref.ref(database), database.path
        self._lock = OwnedLock()
        self._groups: dict[float, _Group[L]] = {}
        self._alarm: socket | None = None  # A byte sent here wakes the thread.

    def add(self, tx: Tx, lease: L, ttl: float) -> int:
        """Renew a lease that this transaction is taking, from now on. Returns the id of its holder."""
        with self._lock:
            if (group := self._groups.get(ttl)) is None:
                self._wake()
                group = self._groups[ttl] = _Group(ttl)
            group.leases.add(lease)
            group.joined += 1
        holders.put(tx, Holder(group.id, ttl, expiry.now()))
        return group.id

    def discard(self, lease: L) -> None:
        with self._lock:
            for group in self._groups.values():
                group.leases.discard(lease)

    def leases(self) -> list[L]:
        with self._lock:
            return [lease for group in self._groups.values() for lease in group.leases]

    def stop(self) -> None:
        """Stop renewing the present leases."""
        with self._lock:
            for group in self._groups.values():
                group.leases.clear()
            if self._alarm is not None:
                self._wake()

    def _wake(self) -> None:
        if self._alarm is not None:
            self._alarm.send(b"!")
            return
        # Not an Event: in Pythons built without sem_clockwait, setting the wall clock back prolongs its wait.
        from socket import socketpair

        alarm, listener = socketpair()
        threading.Thread(target=self._run, args=(alarm, listener), name="tlstore-leases", daemon=True).start()
        self._alarm = alarm

    def _run(self, alarm: "socket", listener: "socket") -> None:
        beating, blocked = set[int](), False  # the holders that have a heartbeat, and whether the last try failed
        with alarm, listener:
            while groups := self._live_groups(alarm):
                if (pause := min(group.due for group in groups) - time.monotonic()) > 0:
                    listener.settimeout(min(pause, _LONGEST_SLEEP))
                    with suppress(TimeoutError):
                        listener.recv(4096)
                elif self._renew(groups):
                    if not blocked:  # A read that began before the first commit still needed them.
                        self._remove_heartbeats(beating)
                    blocked = False
                else:
                    blocked = True
                    for group in groups:
                        beating.add(group.id)
                        with suppress(OSError):  # The next try may do better, and expiry alone fences nobody.
                            expiry.write_heartbeat(self._path, group.id)
        self._remove_heartbeats(beating)

    def _live_groups(self, alarm: "socket") -> list[_Group[L]]:
        """The groups that have leases. If there are none, the thread must end."""
        with self._lock:
            if self._alarm is not alarm:  # An interrupt came between this thread's start and its registration.
                return []
            self._groups = {ttl: group for ttl, group in self._groups.items() if group.leases}
            if not self._groups:
                self._alarm = None
            return list(self._groups.values())

    def _renew(self, groups: list[_Group[L]]) -> bool:
        wait = min(_LOCK_WAIT, min(group.ttl for group in groups) / _RENEWALS_PER_TTL / 2)
        if (database := self._database()) is None or database.closed:
            self.stop()
            return True
        try:
            with database.transaction(wait) as tx:
                began = time.monotonic()
                for group in groups:
                    self._renew_group(tx, group)
        except Error as error:
            if not isinstance(error, Timeout):
                time.sleep(wait)
            return False
        for group in groups:
            group.due = began + group.ttl / _RENEWALS_PER_TTL
        return True

    def _renew_group(self, tx: Tx, group: _Group[L]) -> None:
        if (holder := holders.find(tx, group.id)) is None:
            return
        with self._lock:
            left = group.joined - len(group.leases)
        if left != group.left:
            self._let_go(tx, group, holder)
            tx.on_commit.append(partial(setattr, group, "left", left))
        holders.put(tx, holder._replace(renewed=expiry.now()))

    def _let_go(self, tx: Tx, group: _Group[L], holder: Holder) -> None:
        """Move the runs that were dropped without a release to a holder that nobody renews."""
        with self._lock:
            kept = {lease.key for lease in group.leases}
        if dropped := set(holders.leases(tx, group.id)) - kept:
            stale = holder._replace(id=_new_holder_id())
            holders.put(tx, stale)
            for sid, _ in dropped:
                sessions.set_holder(tx, sid, stale.id)

    def _remove_heartbeats(self, beating: set[int]) -> None:
        while beating:
            expiry.remove_heartbeat(self._path, beating.pop())
