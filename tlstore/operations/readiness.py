"""When a session needs a run, and what becomes of the questions and waits that hold it back."""

from collections.abc import Iterable

from tlstore.model import dialects
from tlstore.model.codec import digest
from tlstore.model.control import (
    CLOSED_QUESTIONS,
    GUARDED,
    QUESTIONS,
    ChildWait,
    Fields,
    Question,
    is_overdue,
    questions_in,
    wait_in,
)
from tlstore.model.header import Header
from tlstore.model.message import Body
from tlstore.storage import fields, inbox, sessions
from tlstore.storage.connection import Tx


def holds_of(tx: Tx, header: Header) -> Fields:
    """The session's questions and child wait, without the rest of its fields."""
    if not header.holds:
        return {}
    wait = fields.get(tx, header, GUARDED, "child_wait")
    return {QUESTIONS: fields.items(tx, header, QUESTIONS), GUARDED: {"child_wait": wait}}


def reschedule(tx: Tx, header: Header, inputs_after: int = 0) -> None:
    """Recompute the session's place in the ready queue. While it is leased, only its expiry counts."""
    if header.run_id is not None:
        return
    holds = holds_of(tx, header)
    questions, wait = questions_in(holds), wait_in(holds)
    reasons = [header.woken_at, inbox.waking_since(tx, header, inputs_after) if header.delivered else None]
    reasons += [question.answered_at for question in questions if question.state == "answered"]
    deadlines = [question.deadline for question in questions if question.state == "pending"]
    deadlines.append(None if wait is None else wait.deadline)
    ready_at, due_at = _earliest(reasons), _earliest(deadlines)
    if (ready_at, due_at) != (header.ready_at, header.due_at):
        sessions.update(tx, header, ready_at=ready_at, due_at=due_at)


def _earliest(moments: Iterable[float | None]) -> float | None:
    return min((moment for moment in moments if moment is not None), default=None)


def fingerprint(question: Question) -> str:
    return digest([question.payload, question.call_id, question.to_parent]).hex()


def clear(tx: Tx, header: Header, questions: list[Question], wait: ChildWait | None) -> None:
    """Remove some questions, and the wait if it is given."""
    if not questions and wait is None:
        return
    sessions.touch_control(tx, header, holds=header.holds - len(questions) - (wait is not None))
    for question in questions:
        fields.remove(tx, header, QUESTIONS, question.id)
        fields.put(tx, header, CLOSED_QUESTIONS, question.id, [fingerprint(question), header.last_position])
    if wait is not None:
        fields.remove(tx, header, GUARDED, "child_wait")
    reschedule(tx, header)


def clear_answered_calls(tx: Tx, header: Header, stored: list[Body]) -> None:
    """Clear the questions and the wait whose calls have just got their results."""
    answered: set[str | None] = set()
    for body in stored:
        answered.update(result.call_id for result in dialects.tool_results(body))
        answered.difference_update(call.id for call in dialects.tool_calls(body))
    if answered:
        holds = holds_of(tx, header)
        wait = wait_in(holds)
        questions = [question for question in questions_in(holds) if question.call_id in answered]
        clear(tx, header, questions, wait if wait is not None and wait.call_id in answered else None)


def clear_spent(tx: Tx, header: Header, as_of: float) -> None:
    """Clear the questions that were claimed, and whatever was overdue at a given time."""
    holds = holds_of(tx, header)
    wait = wait_in(holds)
    spent = [question for question in questions_in(holds) if not question.is_live(as_of)]
    clear(tx, header, spent, wait if wait is not None and is_overdue(wait.deadline, as_of) else None)
