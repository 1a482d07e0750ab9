"""Taking, renewing, ending and enforcing leases."""

import math
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from tlstore.errors import Conflict, Error, Fenced, InvalidInput, SessionBusy, SessionDeleted
from tlstore.model.codec import encode
from tlstore.model.header import Header
from tlstore.model.limits import check_flag, check_id, check_seconds, shown
from tlstore.scheduling import expiry, holds, queue
from tlstore.scheduling.queue import Ending, Outcome, Terms
from tlstore.scheduling.renewal import Renewer
from tlstore.storage.engine.connection import Tx
from tlstore.storage.engine.database import Database, PerDatabase
from tlstore.storage.tables import holders, inbox, sessions

DONE, INTERRUPTED = Ending(Outcome.DONE), Ending(Outcome.INTERRUPTED)
_ERROR_CHARACTERS = 1000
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

    def __init__(self, database: Database, tx: Tx, header: Header, terms: Terms) -> None:
        self._database, self._renewer = database, _renewers.of(database)
        if header.run_id is not None and not expiry.is_leased(tx, header):
            queue.note_expiry(tx, header)
        self.work = queue.RunWork(tx, header, terms)
        self.key = header.sid, header.epoch + 1
        tx.on_rollback.append(self.abandon)
        _next_epoch(tx, header, run_id=terms.run_id, holder=self._renewer.add(tx, self, terms.ttl))
        queue.start_run(tx, header, self.work)
        self.fence = Fence(header.copy())
        tx.on_rollback.append(self.fence.mark_released)

    def release(self, ending: Ending) -> None:
        """End the lease, unless it is lost already. If that fails, the lease expires."""

        def body(tx: Tx) -> None:
            try:
                header = self.fence.check(tx)
            except Conflict:
                return
            tx.on_commit.append(self.fence.mark_released)
            if self.work.serving and ending.outcome is Outcome.DONE:
                with sessions.keeping_age(tx, header):
                    holds.clear_spent(tx, header, self.work)
            _next_epoch(tx, header, run_id=None, holder=None)
            queue.end_run(tx, header, self.work, ending)

        try:
            self._database.write(body, shared=True)
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Stop renewing."""
        self._renewer.discard(self)

    def mark_alone(self) -> None:
        """Record that no other run shares this one's process, so that a death from now on is its own."""
        self._database.write(lambda tx: sessions.update(tx, self.fence.check(tx), alone=1))


def first_cause(error: BaseException) -> BaseException:
    """The first exception inside a group, since a task group's own text says only how many it has."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def failure(error: BaseException) -> Ending:
    """The ending of a run that raised."""
    from tlstore.model.redaction import redact_text

    error = first_cause(error)
    try:
        text = redact_text(str(error))
    except Exception:
        text = ""
    return Ending(Outcome.FAILED, f"{type(error).__name__}: {text[:_ERROR_CHARACTERS]}".removesuffix(": "))


_renewers = PerDatabase[Renewer[Lease]](Renewer)


def hand_back_all(database: Database) -> None:
    """Release a repository's leases before it closes. Those that cannot be released expire."""
    if (renewer := _renewers.get(database)) is None or not renewer.leases() or database.in_transaction():
        return
    try:
        with suppress(Error), database.transaction():
            for lease in renewer.leases():
                lease.release(INTERRUPTED)
    finally:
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
        f"session {header.id!r} is leased to run {header.run_id!r}; wait for it, or send input with inbox.deliver",
        run_id=header.run_id,
    )


def check_outsider(tx: Tx, header: Header, required: bool) -> None:
    """Refuse a write by one who lacks the lease, if it is held or `required`. A write after expiry fences the run."""
    if expiry.is_leased(tx, header):
        raise busy(header)
    if required:
        raise SessionBusy(f"this store requires a lease to write to session {header.id!r}; use repo.acquire")
    if header.run_id is not None:
        _end_expired(tx, header)


def _end_expired(tx: Tx, header: Header) -> None:
    queue.note_expiry(tx, header)
    _next_epoch(tx, header, run_id=None, holder=None)
    queue.wake(tx, header, tx.now)


def check_terms(run_id: str, ttl: float) -> Terms:
    if not (seconds := check_seconds(ttl, "ttl")):
        raise InvalidInput("ttl must be more than zero seconds")
    return Terms(check_id(run_id, "run id"), seconds)


def check_queue_terms(run_id: str, ttl: float, queues: Iterable[str]) -> Terms:
    """`check_terms` for a run that takes its session from some queues."""
    terms = check_terms(run_id, ttl)
    listed = isinstance(queues, Iterable) and not isinstance(queues, str)
    if not (names := tuple(dict.fromkeys(check_id(name, "queue name") for name in queues)) if listed else ()):
        raise InvalidInput(f"queues must be a list of at least one name, such as ['default'], not {shown(queues)}")
    return terms._replace(queues=names)


class Free(NamedTuple):
    """The condition that a session is not leased, or is gone."""

    id: str

    def delay(self, tx: Tx) -> float:
        header = sessions.find(tx, self.id)
        return math.inf if header is not None and expiry.is_leased(tx, header) else 0


class Ready(NamedTuple):
    """The condition that a session in one of some queues is ready."""

    queues: tuple[str, ...]

    def delay(self, tx: Tx) -> float:
        return queue.seconds_until_ready(tx, self.queues, time.time())


def try_acquire(database: Database, id: str, terms: Terms, force: bool, refusals: list[SessionBusy]) -> Lease | None:
    """One attempt, which leaves its refusal in the list. A live lease is noticed without the write lock."""

    check_flag(force, "force")

    def is_free(tx: Tx) -> bool:
        header = sessions.get(tx, id)
        refusals[:] = [busy(header)] if not force and expiry.is_leased(tx, header) else []
        return not refusals

    def take(tx: Tx) -> Lease | None:
        return Lease(database, tx, sessions.get(tx, id), terms) if is_free(tx) else None

    return database.write(take, shared=True) if database.read(is_free) else None


def take_next(database: Database, terms: Terms, tx: Tx) -> Lease | None:
    """One step towards the next session's lease. After None, `Ready` says whether to try again."""
    if (header := queue.choose(tx, terms)) is None:
        return None
    if not queue.is_used_up(header, terms):
        return Lease(database, tx, header, terms)
    if header.run_id is not None:
        _end_expired(tx, header)
    queue.give_up(tx, header, header.error)
    return None


def try_acquire_next(database: Database, terms: Terms) -> Lease | None:
    """With nothing ready, it takes no lock."""
    while not database.read(Ready(terms.queues).delay):
        if lease := database.write(partial(take_next, database, terms), shared=True):
            return lease
    return None


def interrupt(tx: Tx, header: Header) -> bool:
    """Flag the session's run, and return whether it has one."""
    if header.run_id is not None and not header.interrupted:
        sessions.announce(tx, header, interrupted=1)
    return header.run_id is not None


def set_required(database: Database, required: bool) -> None:
    if database.read(sessions.requires_lease) != required:
        database.write(lambda tx: sessions.set_require_lease(tx, required))
