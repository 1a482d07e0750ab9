"""Taking, renewing, ending and enforcing leases."""

import os
import time
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from tlstore.errors import Conflict, Fenced, InvalidInput, SessionBusy, SessionDeleted
from tlstore.model.codec import encode
from tlstore.model.header import Header
from tlstore.model.limits import check_id, check_seconds
from tlstore.scheduling import expiry, holds, queue
from tlstore.scheduling.renewal import Renewer
from tlstore.storage.engine.connection import Tx
from tlstore.storage.engine.database import Database
from tlstore.storage.tables import holders, inbox, sessions

# How often a waiting worker or watcher polls the store.
POLL_SECONDS = 0.015
# The outcome of a loop command whose run is over.
RUN_ENDED = {"reason": "its run has ended", "loop": None}


class _DeletedUnderRun(Fenced, SessionDeleted):
    """A run whose session has gone is fenced too."""


class Fence:
    """One run's claim on one session. `start` is the session's header when the run began."""

    def __init__(self, start: Header) -> None:
        self.start, self.pid, self.released = start, os.getpid(), False

    def is_ours(self) -> bool:
        """Whether this process has a lease to release."""
        return not self.released and self.pid == os.getpid()

    def mark_released(self) -> None:
        self.released = True

    def check(self, tx: Tx) -> Header:
        """The session's header, if this run still owns it."""
        start = self.start
        if self.pid != os.getpid():
            raise Fenced(f"session {start.id!r}: a forked child cannot use its parent's run; acquire its own")
        try:
            header = sessions.get_lifetime(tx, start)
        except SessionDeleted:
            raise _DeletedUnderRun(
                f"session {start.id!r} was deleted while run {start.run_id!r} held it; stop"
            ) from None
        if header.epoch != start.epoch or self.released:
            holder = "" if header.run_id is None else f", and run {header.run_id!r} holds it now"
            raise Fenced(f"run {start.run_id!r} no longer owns session {start.id!r}{holder}; stop, or acquire it again")
        return header


class Lease:
    """A session taken for a run, in the caller's transaction. It is renewed until it is released or dropped."""

    def __init__(
        self, database: Database, tx: Tx, header: Header, run_id: str, ttl: float, *, from_queue: bool
    ) -> None:
        self._database, self._renewer = database, _renewer_for(database)
        self.work = queue.RunWork(tx, header, from_queue)
        self.key = header.sid, header.epoch + 1
        tx.on_rollback.append(partial(self._renewer.discard, self))
        holder = self._renewer.add(tx, self, ttl)
        _next_epoch(tx, header, run_id=run_id, holder=holder, due_at=None, woken_at=None, attempt=header.attempt + 1)
        self.fence = Fence(header.copy())
        tx.on_rollback.append(self.fence.mark_released)

    def release(self, failed: bool) -> None:
        """End the lease, unless it is lost already. If that fails, the lease expires."""

        def body(tx: Tx) -> None:
            try:
                header = self.fence.check(tx)
            except Conflict:
                return
            tx.on_commit.append(self.fence.mark_released)
            if self.work.serving and not failed:
                with sessions.keeping_age(tx, header):
                    holds.clear_spent(tx, header, self.work)
            _next_epoch(tx, header, run_id=None, holder=None)
            queue.after_run(tx, header, self.work, failed)

        try:
            self._database.write(body)
        finally:
            self._renewer.discard(self)


_renewers: "weakref.WeakKeyDictionary[Database, Renewer[Lease]]" = weakref.WeakKeyDictionary()

if hasattr(os, "register_at_fork"):
    # A child has neither the parent's thread nor its leases.
    os.register_at_fork(after_in_child=_renewers.clear)


def _renewer_for(database: Database) -> Renewer[Lease]:
    return _renewers.get(database) or _renewers.setdefault(database, Renewer(database))


def stop_renewing(database: Database) -> None:
    if (renewer := _renewers.get(database)) is not None:
        renewer.stop()


def _next_epoch(tx: Tx, header: Header, **columns: Any) -> None:
    """Fence the last run, and reject the loop commands that were bound to it."""
    for command in inbox.pending(tx, header, inbox.LOOP):
        inbox.settle(tx, header, command, "rejected", encode(RUN_ENDED))
    sessions.update(tx, header, epoch=header.epoch + 1, interrupted=0, **columns)
    for holder_id in holders.remove_unused(tx):
        tx.on_commit.append(partial(expiry.remove_heartbeat, tx.path, holder_id))


def busy(header: Header) -> SessionBusy:
    return SessionBusy(
        f"session {header.id!r} is leased to run {header.run_id!r}; wait for it, or send input with inbox.deliver"
    )


def check_outsider(tx: Tx, header: Header, required: bool) -> None:
    """Refuse a write by one who lacks the lease, if it is held or `required`. A write after expiry fences the run."""
    if expiry.is_leased(tx, header):
        raise busy(header)
    if required:
        raise SessionBusy(f"this store requires a lease to write to session {header.id!r}; use repo.acquire")
    if header.run_id is not None:
        _next_epoch(tx, header, run_id=None, holder=None)
        queue.wake(tx, header, tx.now)


def check_terms(run_id: str, ttl: float) -> float:
    check_id(run_id, "run id")
    if not (seconds := check_seconds(ttl, "ttl")):
        raise InvalidInput("ttl must be more than zero seconds")
    return seconds


def try_acquire(database: Database, id: str, run_id: str, ttl: float, force: bool) -> Lease | SessionBusy:
    """One attempt. A live lease is noticed without queueing for the write lock."""
    check_id(id)
    ttl = check_terms(run_id, ttl)

    def refusal(tx: Tx) -> SessionBusy | None:
        header = sessions.get(tx, id)
        return busy(header) if not force and expiry.is_leased(tx, header) else None

    def take(tx: Tx) -> Lease | SessionBusy:
        return refusal(tx) or Lease(database, tx, sessions.get(tx, id), run_id, ttl, from_queue=False)

    return database.read(refusal) or database.write(take)


def any_ready(database: Database) -> bool:
    return database.read(lambda tx: queue.longest_ready(tx, time.time())) is not None


def try_acquire_next(database: Database, run_id: str, ttl: float) -> Lease | None:
    ttl = check_terms(run_id, ttl)

    def body(tx: Tx) -> Lease | None:
        id = queue.longest_ready(tx, tx.now)
        return None if id is None else Lease(database, tx, sessions.get(tx, id), run_id, ttl, from_queue=True)

    return database.write(body) if any_ready(database) else None


def interrupt(tx: Tx, header: Header) -> bool:
    """Flag the session's run, and return whether it has one."""
    if header.run_id is not None and not header.interrupted:
        with sessions.keeping_age(tx, header):
            sessions.touch(tx, header, interrupted=1)
    return header.run_id is not None


def pauses(wait: float) -> Iterator[float]:
    """How long to sleep before each attempt of a call that may wait: not at all before the first."""
    deadline = time.monotonic() + check_seconds(wait, "wait")
    yield 0.0
    while (left := deadline - time.monotonic()) > 0:
        yield min(left, POLL_SECONDS)


def set_required(database: Database, required: bool) -> None:
    if database.read(sessions.requires_lease) != required:
        database.write(lambda tx: sessions.set_require_lease(tx, required))
