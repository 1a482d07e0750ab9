"""The ready queue: when a session needs a run. docs/architecture.md has its state table."""

from collections.abc import Collection, Iterable
from functools import partial

from tlstore.model.control import held_calls, is_overdue, questions_in, wait_in
from tlstore.model.header import Header
from tlstore.scheduling import expiry
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, holders, inbox, sessions


class RunWork:
    """What a run found when it began, and what it has done with it. That decides how its release queues the session."""

    def __init__(self, tx: Tx, header: Header, from_queue: bool) -> None:
        self.began_at, self.delivered = tx.now, header.delivered
        self.holds = fields.holds(tx, header)
        # A run that is forced out hands over whatever work it had taken.
        self.was_ready = header.ready_at is not None or header.run_id is not None or is_overdue(header.due_at, tx.now)
        self.woken_at = header.woken_at or (None if header.run_id is None else tx.now)
        # Whether it answers for the session's work: it came from `acquire_next`, or has admitted, claimed or finalized.
        self.serving = from_queue
        # Whether it has admitted input or claimed an answer, which then no longer wakes the session.
        self.took_work = False
        # The head at which a call that nothing will answer kept it from admitting input.
        self.stalled_at: int | None = None
        self.only_input: str | None = None

    def record(self, tx: Tx, **changes: object) -> None:
        """Set attributes, and set them back if the transaction rolls back."""
        tx.on_rollback.append(partial(vars(self).update, {name: getattr(self, name) for name in changes}))
        vars(self).update(changes)


def reschedule(tx: Tx, header: Header, inputs_after: int = 0, seen_answers: Collection[str] = ()) -> None:
    """Recompute the session's place in the ready queue. That waits for the release if it is leased.

    Input up to the sequence number `inputs_after`, and the answers to `seen_answers`, wake nobody this time.
    """
    if header.run_id is not None:
        return
    holds = fields.holds(tx, header)
    questions, wait = questions_in(holds), wait_in(holds)
    reasons = [header.woken_at, inbox.waking_since(tx, header, inputs_after) if header.delivered else None]
    reasons += [each.answered_at for each in questions if each.state == "answered" and each.id not in seen_answers]
    deadlines = [question.deadline for question in questions if question.state == "pending"]
    deadlines.append(None if wait is None else wait.deadline)
    ready_at, due_at = _earliest(reasons), _earliest(deadlines)
    ready_at = ready_at and (header.ready_at or ready_at)
    if (ready_at, due_at) != (header.ready_at, header.due_at):
        sessions.update(tx, header, ready_at=ready_at, due_at=due_at)


def _earliest(moments: Iterable[float | None]) -> float | None:
    return min((moment for moment in moments if moment is not None), default=None)


def wake(tx: Tx, header: Header, since: float | None) -> None:
    """Make the session ready for a reason that no unread input or answer stands for. None adds no reason."""
    if header.woken_at is None and since is not None:
        sessions.update(tx, header, woken_at=since)
    reschedule(tx, header)


def is_woken(tx: Tx, header: Header) -> bool:
    """Whether work awaits another run than the present one."""
    return (header.run_id is not None and header.woken_at is not None) or inbox.waking_since(tx, header) is not None


def longest_ready(tx: Tx, now: float) -> str | None:
    """The session that has waited longest for a run."""
    waiting = sessions.longest_ready(tx, now)
    for holder in expiry.expired_holders(tx):
        waiting += [(holder.renewed.wall + holder.ttl, id) for id in sessions.held_by(tx, holder.id, 1)]
    return min(waiting)[1] if waiting else None


def count_leased_and_ready(tx: Tx, now: float) -> tuple[int, int]:
    running, ready = sessions.count_running_and_ready(tx, now)
    expired = sum(len(holders.leases(tx, holder.id)) for holder in expiry.expired_holders(tx))
    return running - expired, ready + expired


def after_run(tx: Tx, header: Header, work: RunWork, failed: bool) -> None:
    """Queue a session whose lease has just been released."""
    if not work.serving:
        sessions.update(tx, header, attempt=header.attempt - 1, woken_at=work.woken_at or header.woken_at)
        reschedule(tx, header, *(() if work.was_ready else _deferred(tx, header, work)))
        return
    # A run that gave up on an abandoned call counts as an attempt, so the next one admits input past it.
    attempt = header.attempt if failed or work.stalled_at == header.head else 0
    sessions.update(tx, header, attempt=attempt, ready_at=None)
    if failed:
        wake(tx, header, tx.now if work.was_ready or work.took_work else None)
    else:
        reschedule(tx, header, *_deferred(tx, header, work))
    if header.ready_at is not None and header.ready_at <= work.began_at:
        # It has had its turn. At the head of the queue, one session that always fails would starve the rest.
        sessions.update(tx, header, ready_at=tx.now)


def _deferred(tx: Tx, header: Header, work: RunWork) -> tuple[int, Collection[str]]:
    """The input and the answers that a run saw and could not use yet, which must not wake one run after another.

    They wait only while a question or a wait is outstanding, whose end wakes the session for all of them.
    """
    holds = fields.holds(tx, header)
    outstanding = wait_in(holds) is not None or any(each.state == "pending" for each in questions_in(holds))
    seen = [each.id for each in questions_in(work.holds) if each.state == "answered"]
    return work.delivered if held_calls(holds, tx.now) else 0, seen if outstanding and not work.took_work else ()
