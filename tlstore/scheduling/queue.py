"""The queue's rules: every change of a session's state. It follows the state table in docs/architecture.md."""

import math
import os
from collections.abc import Collection, Iterable
from datetime import datetime
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from tlstore.errors import InvalidInput
from tlstore.log import DEBUG, INFO, WARNING, log
from tlstore.model.control import Fields, held_calls, is_overdue, questions_in, wait_in
from tlstore.model.header import Header
from tlstore.model.limits import check_moment
from tlstore.scheduling import expiry
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, inbox, sessions
from tlstore.storage.tables import queue as indexes

LEASE_EXPIRED = "LeaseExpired: the run's process died or stalled"
NO_PROGRESS = "NoProgress: the handler returned without storing anything or reading the input that woke it"
RELEASED_AS_FAILED = "Failed: the run called release(failed=True)"

_FIRST_BACKOFF, _LONGEST_BACKOFF, _JITTER = 0.5, 300.0, 0.25
# How many sessions whose time has come one transaction makes ready.
_DUE_BATCH = 500
_YEAR_10000 = 253_402_300_800


class Terms(NamedTuple):
    """What a run asks for. Only a `Worker` sets the last two."""

    run_id: str
    ttl: float
    queues: tuple[str, ...] = ()  # empty for `acquire(id)`
    max_attempts: int | None = None
    alone: bool = False  # no other run shares its process


class Outcome(Enum):
    DONE = auto()
    FAILED = auto()
    HANDED_BACK = auto()  # by `release(retry_after=)`
    INTERRUPTED = auto()  # by cancellation, Ctrl-C or `close`


class Ending(NamedTuple):
    outcome: Outcome
    error: str | None = None  # already masked
    retry_after: float = 0.0


class Seen(NamedTuple):
    """Work that a run saw and could not use: input that was delivered and due by then, and these answers."""

    delivered: int = 0
    as_of: float = -math.inf
    answers: Collection[str] = ()


_NOTHING_SEEN = Seen()


class RunWork:
    """What a run found when it began, and what it has done with it. That decides how its release queues the session."""

    def __init__(self, tx: Tx, header: Header, terms: Terms) -> None:
        self.terms, self.began_at, self.found = terms, tx.now, header.copy()
        self.holds = fields.holds(tx, header)
        # A run that is forced out hands over whatever work it had taken, and a timer that has fired is a wake-up.
        inherits = header.run_id is not None or is_overdue(header.timer_at, tx.now)
        self.woken_at = header.woken_at or (tx.now if inherits else None)
        self.was_ready = bool(self.woken_at or header.ready_at) or is_overdue(header.due_at, tx.now)
        # Whether it answers for the session's work: it came from `acquire_next`, or has admitted, claimed or finalized.
        self.serving = bool(terms.queues)
        # Whether it has admitted input or claimed an answer, which then no longer wakes the session.
        self.took_work = False
        # The head at which a call that nothing will answer kept it from admitting input.
        self.stalled_at: int | None = None
        self.only_input: str | None = None

    def record(self, tx: Tx, **changes: object) -> None:
        """Set attributes, and set them back if the transaction rolls back."""
        tx.on_rollback.append(partial(vars(self).update, {name: getattr(self, name) for name in changes}))
        vars(self).update(changes)


def check_due(at: object) -> float | None:
    """The time of a timer or of delayed input. One in milliseconds would leave the work waiting for ever."""
    if (moment := check_moment(at, "at")) is not None and moment >= _YEAR_10000 and not isinstance(at, datetime):
        raise InvalidInput(f"at={at} is after the year 9999; give seconds since the epoch, not milliseconds")
    return moment


# A session's place, while it has no run


def _reasons(tx: Tx, header: Header, seen: Seen) -> tuple[bool, list[float]]:
    """Whether the session has work that waits for no time, and the times at which it will have some."""
    holds = fields.holds(tx, header)
    answered = any(each.state == "answered" and each.id not in seen.answers for each in questions_in(holds))
    if header.woken_at is not None or answered or inbox.has_waking(tx, header, seen.delivered):
        return True, []
    delayed = inbox.next_waking(tx, header, seen.delivered, seen.as_of)
    return False, _present([header.timer_at, delayed, *_deadlines(holds)])


def _deadlines(holds: Fields) -> list[float | None]:
    wait = wait_in(holds)
    return [each.deadline for each in questions_in(holds) if each.state == "pending"] + [wait and wait.deadline]


def _present(moments: Iterable[float | None]) -> list[float]:
    return [moment for moment in moments if moment is not None]


def _arrival(tx: Tx, header: Header) -> float:
    """The session's `ready_at`. A new one follows all the others, even if the clock stands still or has gone back."""
    if header.ready_at is not None:
        return header.ready_at
    if header.due_at is not None and header.due_at <= tx.now:
        return header.due_at
    last = indexes.last_arrival(tx)
    return tx.now if last is None or last < tx.now else math.nextafter(last, math.inf)


def reschedule(tx: Tx, header: Header, seen: Seen = _NOTHING_SEEN) -> None:
    """Make a session idle, waiting, ready or parked, as its stored work calls for. A running one is left."""
    if header.run_id is not None:
        return
    ready_at = due_at = None
    if header.parked:
        pass
    elif header.retry_at is not None and header.retry_at > tx.now:
        due_at = header.retry_at
    else:
        has_work, times = _reasons(tx, header, seen)
        due_at = min(times, default=None)
        if has_work or is_overdue(due_at, tx.now):
            ready_at, due_at = _arrival(tx, header), None
    queued_at = (header.queued_at or tx.now) if header.parked or due_at is not None else None
    if (ready_at, due_at, queued_at) != (header.ready_at, header.due_at, header.queued_at):
        sessions.update(tx, header, ready_at=ready_at, due_at=due_at, queued_at=queued_at)


def wake(tx: Tx, header: Header, since: float | None) -> None:
    """Give the session work that no unread input or answer stands for. None adds none."""
    if header.woken_at is None and since is not None:
        sessions.update(tx, header, woken_at=since)
    reschedule(tx, header)


def is_woken(tx: Tx, header: Header) -> bool:
    """Whether work awaits another run than the present one."""
    woken = header.run_id is not None and header.woken_at is not None
    return woken or inbox.has_waking(tx, header) or is_overdue(inbox.next_waking(tx, header), tx.now)


def has_future_work(tx: Tx, header: Header, now: float) -> bool:
    """Whether the session has a timer, or input, for a time that has not come."""
    return (header.timer_at or now) > now or inbox.has_delayed(tx, header, now)


def resume(tx: Tx, header: Header, by_own_run: bool) -> None:
    """Make the session ready now, with its failures forgotten. Its own run cannot forget them: it may yet fail too."""
    sessions.touch(tx, header, parked=0, error=None, retry_at=None, attempt=header.attempt if by_own_run else 0)
    wake(tx, header, tx.now)


def set_timer(tx: Tx, header: Header, at: float) -> None:
    sessions.touch(tx, header, timer_at=at)
    reschedule(tx, header, _still_deferred(tx, header))


def park(tx: Tx, header: Header, reason: str | None) -> None:
    _log(tx, INFO, "parking session %r", header.id)
    queued_at = header.queued_at if header.parked or header.run_id is not None else None
    sessions.announce(tx, header, parked=1, error=reason, queued_at=queued_at)
    reschedule(tx, header)


def give_up(tx: Tx, header: Header, error: str | None) -> None:
    _log(tx, WARNING, "session %r is parked after %d attempts; `tlstore queue` shows why", header.id, header.attempt)
    park(tx, header, error)


def queue_imported(tx: Tx, header: Header) -> None:
    """Queue a session that has just been imported, with the `ready_at` that it had."""
    reschedule(tx, header, _still_deferred(tx, header, header.updated_at))


def _still_deferred(tx: Tx, header: Header, as_of: float | None = None) -> Seen:
    """A session that is not ready stays so for the work that its last run had to leave."""
    if header.ready_at is not None or is_overdue(header.due_at, tx.now):
        return _NOTHING_SEEN
    return _deferred(tx, header, Seen(header.delivered, as_of or tx.now, _answers(fields.holds(tx, header))))


def _answers(holds: Fields) -> list[str]:
    return [each.id for each in questions_in(holds) if each.state == "answered"]


def _deferred(tx: Tx, header: Header, seen: Seen) -> Seen:
    """Which of the work that a run saw must not wake one run after another.

    It waits only while a question or a wait is outstanding, whose end wakes the session for all of it.
    """
    holds = fields.holds(tx, header)
    outstanding = wait_in(holds) is not None or any(each.state == "pending" for each in questions_in(holds))
    held = seen if held_calls(holds, tx.now) else _NOTHING_SEEN
    return held._replace(answers=seen.answers if outstanding else ())


# Choosing the next session


def _head(tx: Tx, queues: Iterable[str]) -> str | None:
    """The first ready session of some queues. An expired lease arrived when it expired."""
    expired, heads = expiry.expired_holders(tx), []
    for name in queues:
        heads += indexes.first_ready(tx, name)
        for holder in expired:
            heads += [(rank, holder.expires_at, id) for rank, id in indexes.first_held(tx, name, holder.id)]
    return min(heads)[-1] if heads else None


def seconds_until_ready(tx: Tx, queues: Collection[str], now: float) -> float:
    """Zero if a session of some queues is ready, and otherwise the time until the first that waits is due."""
    if _head(tx, queues) is not None:
        return 0
    return max(min(_present(indexes.first_due(tx, name) for name in queues), default=math.inf) - now, 0)


def choose(tx: Tx, terms: Terms) -> Header | None:
    """The session to run next. None does not show that none is ready: a transaction does only so much."""
    due = [id for name in terms.queues for id in indexes.due(tx, name, tx.now, _DUE_BATCH)]
    for id in due:
        header = sessions.get(tx, id)
        sessions.update(tx, header, ready_at=header.due_at, due_at=None, queued_at=None)
    if len(due) >= _DUE_BATCH or (first := _head(tx, terms.queues)) is None:
        return None
    return sessions.get(tx, first)


def last_run_died(header: Header) -> bool:
    """For a session that has no live run."""
    return header.run_id is not None or header.error == LEASE_EXPIRED


def is_used_up(header: Header, terms: Terms) -> bool:
    """Whether to park a ready session, not run it. A process with several runs may have died of another."""
    if terms.max_attempts is None or header.attempt < terms.max_attempts:
        return False
    return bool(header.alone) if last_run_died(header) else header.error is not None


# The start and the end of a run


def note_expiry(tx: Tx, header: Header) -> None:
    """Count a run whose lease has expired as an attempt that has already waited."""
    _log(tx, WARNING, "the lease of run %r on session %r expired", header.run_id, header.id)
    sessions.announce(tx, header, retry_at=None, error=header.error if header.parked else LEASE_EXPIRED)


def start_run(tx: Tx, header: Header, work: RunWork) -> None:
    """Make a session running. `ready_at` keeps its place, for a run that turns out to take no work."""
    due = is_overdue(header.due_at, tx.now)
    sessions.update(
        tx,
        header,
        attempt=header.attempt + 1,
        woken_at=None,
        timer_at=None if is_overdue(header.timer_at, tx.now) else header.timer_at,
        ready_at=header.due_at if due else header.ready_at,
        due_at=None,
        queued_at=tx.now,
        alone=int(work.terms.alone),
    )
    if work.serving:
        sessions.announce(tx, header)
    _log(tx, DEBUG, "run %r has session %r, attempt %d", work.terms.run_id, header.id, header.attempt)


def end_run(tx: Tx, header: Header, work: RunWork, ending: Ending) -> None:
    """Queue a session whose lease has just been released."""
    outcome, found = ending.outcome, work.found
    _log(tx, DEBUG, "run %r released session %r: %s", work.terms.run_id, header.id, outcome.name.lower())
    seen = _deferred(tx, header, Seen(found.delivered, work.began_at, () if work.took_work else _answers(work.holds)))
    uncounted = max(header.attempt - 1, 0)
    if not work.serving and outcome is not Outcome.HANDED_BACK:
        woken_at, queued_at = work.woken_at or header.woken_at, found.queued_at if found.run_id is None else None
        sessions.update(tx, header, attempt=uncounted, woken_at=woken_at, queued_at=queued_at, alone=found.alone)
        reschedule(tx, header, _NOTHING_SEEN if work.was_ready else seen)
        return
    if outcome is Outcome.DONE and _would_spin(tx, header, work, seen):
        outcome, ending = Outcome.FAILED, Ending(Outcome.FAILED, NO_PROGRESS)
    # It has had its turn. At the head of the queue, one session that always fails would starve the rest.
    sessions.update(tx, header, ready_at=None, retry_at=None, queued_at=None, alone=0)
    had_work = work.was_ready or work.took_work or outcome is Outcome.HANDED_BACK
    if had_work or header.error is not None:
        sessions.announce(tx, header)
    if outcome is Outcome.DONE:
        # A run that gave up on an abandoned call counts as an attempt, so the next one admits input past it.
        attempt = header.attempt if work.stalled_at == header.head else 0
        sessions.update(tx, header, attempt=attempt, error=header.error if header.parked else None)
        reschedule(tx, header, seen)
        return
    if outcome is not Outcome.FAILED:
        sessions.update(tx, header, attempt=uncounted, retry_at=_after(tx, ending.retry_after))
    elif had_work and not header.parked:
        _retry_or_park(tx, header, work.terms, ending.error)
    wake(tx, header, tx.now if had_work else None)


def _would_spin(tx: Tx, header: Header, work: RunWork, seen: Seen) -> bool:
    """Whether a worker's run stored nothing, and left the input or the answers that woke it to wake the next."""
    found = work.found
    if work.terms.max_attempts is None or work.took_work or work.stalled_at is not None:
        return False
    if (header.head, header.control) != (found.head, found.control):
        return False
    unread = inbox.pending(tx, header, inbox.INPUT, due_by=work.began_at)
    woke = any(item.wake and seen.delivered < item.sequence <= found.delivered for item in unread)
    return woke or any(id not in seen.answers for id in _answers(work.holds))


def _retry_or_park(tx: Tx, header: Header, terms: Terms, error: str | None) -> None:
    if terms.max_attempts is not None and header.attempt >= terms.max_attempts:
        give_up(tx, header, error)
        return
    delay = backoff(header.attempt)
    sessions.update(tx, header, error=error, retry_at=_after(tx, delay))
    _log(tx, INFO, "attempt %d of session %r failed; the next is in %.1f s", header.attempt, header.id, delay)


def backoff(attempt: int) -> float:
    """The seconds between the failure of an attempt and the next."""
    if attempt <= 1:
        return 0.0
    # Not `random`: a program that seeds it would make all its workers retry together.
    jitter = 1 + _JITTER * (int.from_bytes(os.urandom(2)) / 0xFFFF * 2 - 1)
    return float(min(_FIRST_BACKOFF * 2 ** min(attempt - 2, 32), _LONGEST_BACKOFF) * jitter)


def _after(tx: Tx, delay: float) -> float | None:
    return tx.now + delay if delay else None


def _log(tx: Tx, level: int, message: str, *values: object) -> None:
    tx.on_commit.append(partial(log, level, message, *values))


def problem(tx: Tx, header: Header) -> str | None:
    """What is wrong with a session's place, for `check`. It holds whatever the time is."""
    ready, due_at = header.ready_at is not None, header.due_at
    if header.run_id is not None:
        return None if due_at is None else "it is both running and waiting"
    if header.parked:
        return "it is parked, but also in the ready queue" if ready or due_at is not None else None
    has_work, times = _reasons(tx, header, _NOTHING_SEEN)
    if ready:
        return None if (has_work or times) and due_at is None else "it is in the ready queue with nothing to do"
    if due_at is not None and due_at == header.retry_at:
        return None
    # While something is held, a run may leave input or an answer that it has seen without being woken for it.
    holds = fields.holds(tx, header)
    if header.holds:
        has_work, times = _reasons(tx, header, Seen(header.delivered, math.inf, _answers(holds)))
        if due_at is not None and due_at == inbox.next_waking(tx, header, header.delivered, math.nextafter(due_at, 0)):
            times.append(due_at)
    if has_work:
        return "it has work waiting, but is not in the ready queue"
    return None if due_at == min(times, default=None) else "its place in the ready queue does not match its deadlines"
