"""Taking, renewing, ending and enforcing leases."""

import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from tlstore.errors import Conflict, Error, Fenced, InvalidInput, SessionBusy, SessionDeleted
from tlstore.model.codec import encode
from tlstore.model.header import Header
from tlstore.model.limits import check_id, check_seconds
from tlstore.scheduling import holds, queue
from tlstore.storage.engine.connection import Tx
from tlstore.storage.engine.database import Database
from tlstore.storage.tables import inbox, sessions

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
    """A session taken for a run, in the caller's transaction. Each renewal lasts `ttl` seconds."""

    def __init__(self, database: Database, tx: Tx, header: Header, run_id: str, ttl: float) -> None:
        self._database, self._ttl = database, ttl
        self.work = queue.RunWork(tx, header)
        attempt = header.attempt + 1
        _next_epoch(tx, header, run_id=run_id, due_at=tx.now + ttl, ready_at=None, woken_at=None, attempt=attempt)
        self.fence = Fence(header.copy())
        tx.on_rollback.append(self.fence.mark_released)

    def renew(self) -> None:
        self._database.write(lambda tx: sessions.update(tx, self.fence.check(tx), due_at=tx.now + self._ttl))

    def keep_alive(self) -> threading.Event:
        """Renew in the background until the returned event is set, or nothing uses the lease any more."""
        stop = threading.Event()
        arguments = weakref.ref(self), min(self._ttl / 3, 3600), stop
        threading.Thread(target=_keep_renewing, args=arguments, name="tlstore-lease", daemon=True).start()
        return stop

    def release(self, failed: bool) -> None:
        """End the lease, unless it is lost already."""

        def body(tx: Tx) -> None:
            try:
                header = self.fence.check(tx)
            except Conflict:
                return
            tx.on_commit.append(self.fence.mark_released)
            if not failed:
                with sessions.keeping_age(tx, header):
                    holds.clear_spent(tx, header, self.work)
            # A run that gave up on an abandoned call counts as an attempt, so the next one admits input past it.
            attempt = header.attempt if failed or self.work.stalled_at == header.head else 0
            _next_epoch(tx, header, run_id=None, due_at=None, attempt=attempt)
            queue.after_run(tx, header, self.work, failed)

        self._database.write(body)


def _keep_renewing(reference: "weakref.ref[Lease]", interval: float, stop: threading.Event) -> None:
    while not stop.wait(interval) and (lease := reference()) is not None:
        try:
            lease.renew()
        except (Conflict, InvalidInput):
            return
        except Error:
            pass  # A busy lock or a full disk may pass, and expiry alone fences nobody.
        del lease


def _next_epoch(tx: Tx, header: Header, **columns: Any) -> None:
    """Fence the last run, and reject the loop commands that were bound to it."""
    for command in inbox.pending(tx, header, inbox.LOOP):
        inbox.settle(tx, header, command, "rejected", encode(RUN_ENDED))
    sessions.update(tx, header, epoch=header.epoch + 1, interrupted=0, **columns)


def is_leased(header: Header, now: float) -> bool:
    return header.run_id is not None and header.due_at is not None and header.due_at > now


def busy(header: Header) -> SessionBusy:
    return SessionBusy(
        f"session {header.id!r} is leased to run {header.run_id!r}; wait for it, or send input with inbox.deliver"
    )


def check_outsider(tx: Tx, header: Header, required: bool) -> None:
    """Refuse a write by one who lacks the lease, if it is held or `required`. A write after expiry fences the run."""
    if is_leased(header, tx.now):
        raise busy(header)
    if required:
        raise SessionBusy(f"this store requires a lease to write to session {header.id!r}; use repo.acquire")
    if header.run_id is not None:
        expired_at = header.due_at
        _next_epoch(tx, header, run_id=None, due_at=None)
        queue.wake(tx, header, expired_at)


def check_terms(run_id: str, ttl: float) -> float:
    check_id(run_id, "run id")
    if not (seconds := check_seconds(ttl, "ttl")):
        raise InvalidInput("ttl must be more than zero seconds")
    return seconds


def try_acquire(database: Database, id: str, run_id: str, ttl: float, force: bool) -> Lease | SessionBusy:
    """One attempt. A live lease is noticed without queueing for the write lock."""
    check_id(id)
    ttl = check_terms(run_id, ttl)
    seen = database.read(lambda tx: sessions.get(tx, id).copy())
    if not force and is_leased(seen, time.time()):
        return busy(seen)

    def body(tx: Tx) -> Lease | SessionBusy:
        header = sessions.get(tx, id)
        return busy(header) if not force and is_leased(header, tx.now) else Lease(database, tx, header, run_id, ttl)

    return database.write(body)


def any_ready(database: Database) -> bool:
    return database.read(lambda tx: sessions.longest_ready(tx, time.time())) is not None


def try_acquire_next(database: Database, run_id: str, ttl: float) -> Lease | None:
    ttl = check_terms(run_id, ttl)

    def body(tx: Tx) -> Lease | None:
        id = sessions.longest_ready(tx, tx.now)
        return None if id is None else Lease(database, tx, sessions.get(tx, id), run_id, ttl)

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
