"""When a session needs a run, and what becomes of the questions and waits that hold it back."""

from collections.abc import Collection, Iterable

from tlstore.model import dialects
from tlstore.model.codec import digest
from tlstore.model.control import (
    CLOSED_QUESTIONS,
    GUARDED,
    QUESTIONS,
    ChildWait,
    Fields,
    Question,
    held_calls,
    is_overdue,
    questions_in,
    wait_in,
)
from tlstore.model.header import Header
from tlstore.model.message import Body
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, inbox, sessions
from tlstore.transaction.access import Fence


def holds_of(tx: Tx, header: Header) -> Fields:
    """The session's questions and child wait, without the rest of its fields."""
    if not header.holds:
        return {}
    wait = fields.get(tx, header, GUARDED, "child_wait")
    return {QUESTIONS: fields.items(tx, header, QUESTIONS), GUARDED: {"child_wait": wait}}


def reschedule(tx: Tx, header: Header, inputs_after: int = 0, seen_answers: Collection[str] = ()) -> None:
    """Recompute the session's place in the ready queue. While it is leased, only its expiry counts.

    Input up to the sequence number `inputs_after`, and the answers to `seen_answers`, wake nobody this time.
    """
    if header.run_id is not None:
        return
    holds = holds_of(tx, header)
    questions, wait = questions_in(holds), wait_in(holds)
    reasons = [header.woken_at, inbox.waking_since(tx, header, inputs_after) if header.delivered else None]
    reasons += [each.answered_at for each in questions if each.state == "answered" and each.id not in seen_answers]
    deadlines = [question.deadline for question in questions if question.state == "pending"]
    deadlines.append(None if wait is None else wait.deadline)
    ready_at, due_at = _earliest(reasons), _earliest(deadlines)
    if (ready_at, due_at) != (header.ready_at, header.due_at):
        sessions.update(tx, header, ready_at=ready_at, due_at=due_at)


def _earliest(moments: Iterable[float | None]) -> float | None:
    return min((moment for moment in moments if moment is not None), default=None)


def fingerprint(question: Question) -> str:
    return digest([question.payload, question.call_id, question.to_parent]).hex()


def clear(tx: Tx, header: Header, questions: list[Question], wait: ChildWait | None, over: bool = False) -> None:
    """Remove some questions, and the wait if it is given. With `over`, their calls have results or are gone."""
    if not questions and wait is None:
        return
    sessions.touch_control(tx, header, holds=header.holds - len(questions) - (wait is not None))
    for question in questions:
        fields.remove(tx, header, QUESTIONS, question.id)
        # An open call with the same id after this position is a new one.
        position = question.position if over else header.last_position
        fields.put(tx, header, CLOSED_QUESTIONS, question.id, [fingerprint(question), position])
    if wait is not None:
        fields.remove(tx, header, GUARDED, "child_wait")
    reschedule(tx, header)


def clear_answered_calls(tx: Tx, header: Header, stored: list[Body]) -> None:
    """Clear the questions and the wait whose calls have just got their results."""
    # Providers reuse ids. A result for an earlier call always counts, so that its approval never passes to a new one.
    answered, earlier, called = set[str | None](), set[str | None](), set[str]()
    for body in stored:
        results = {result.call_id for result in dialects.tool_results(body)}
        calls = {call.id for call in dialects.tool_calls(body)}
        earlier |= results - called
        called |= calls
        answered |= results
        answered -= calls
    clear_calls(tx, header, answered | earlier)


def clear_calls(tx: Tx, header: Header, call_ids: Collection[str | None]) -> None:
    """Clear the questions and the wait that hold some calls open."""
    if call_ids:
        holds = holds_of(tx, header)
        wait = wait_in(holds)
        questions = [question for question in questions_in(holds) if question.call_id in call_ids]
        clear(tx, header, questions, wait if wait is not None and wait.call_id in call_ids else None, over=True)


def clear_spent(tx: Tx, header: Header, as_of: float, known: Fields | None = None) -> None:
    """Clear the questions that were claimed, and whatever of `known`, by default all, was overdue at a given time."""
    holds = holds_of(tx, header)
    known = holds if known is None else known
    lapsed = [question for question in questions_in(known) if not question.is_live(as_of)]
    asked = {(question.id, question.deadline) for question in lapsed}
    spent = [each for each in questions_in(holds) if each.state == "claimed" or (each.id, each.deadline) in asked]
    wait = wait_in(holds)
    ended = wait is not None and wait == wait_in(known) and is_overdue(wait.deadline, as_of)
    clear(tx, header, spent, wait if ended else None)


def settle_status(tx: Tx, header: Header, fence: Fence | None) -> None:
    """Give a session the status that its stored holds and wake-ups call for at the end of a run."""
    if fence is not None:
        # A deadline that passed during the run has yet to wake one.
        clear_spent(tx, header, fence.acquired_at, fence.holds)
    elif header.run_id is None:
        clear_spent(tx, header, tx.now)
    status = header.status
    if status == "running":
        status = "suspended" if header.holds else "completed"
    if (status == "suspended" and not header.holds) or (status == "completed" and _is_woken(tx, header)):
        status = "idle"
    if status != header.status:
        sessions.touch_control(tx, header, status=status)


def _is_woken(tx: Tx, header: Header) -> bool:
    awaits_next_run = header.run_id is not None and header.woken_at is not None
    return awaits_next_run or inbox.waking_since(tx, header) is not None


def reschedule_after_run(tx: Tx, header: Header, fence: Fence) -> None:
    """Keep what a run saw and could not use yet from waking one run after another.

    That waits only while a question or a wait is outstanding, whose end wakes the session for all of it.
    """
    holds = holds_of(tx, header)
    outstanding = wait_in(holds) is not None or any(each.state == "pending" for each in questions_in(holds))
    seen = [each.id for each in questions_in(fence.holds) if each.state == "answered"]
    inputs_after = fence.start.delivered if held_calls(holds, tx.now) else 0
    reschedule(tx, header, inputs_after, seen if outstanding and not fence.took_work else ())
