"""Holds: the questions and the child wait that keep a session's tool calls open, and how they end."""

from collections.abc import Collection

from tlstore.model.codec import digest
from tlstore.model.control import (
    CLOSED_QUESTIONS,
    GUARDED,
    QUESTIONS,
    ChildWait,
    Question,
    final_status,
    is_overdue,
    questions_in,
    wait_in,
)
from tlstore.model.entries import ToolCall
from tlstore.model.header import Header
from tlstore.model.message import Body, Message, shared_body
from tlstore.scheduling import queue
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, messages, sessions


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
    queue.reschedule(tx, header)


def clear_answered_calls(tx: Tx, header: Header, stored: list[Body]) -> None:
    """Clear the questions and the wait whose calls have just got their results."""
    from tlstore.model import dialects

    # Providers reuse ids. A result for an earlier call always counts, so that its approval never passes to a new one.
    answered, earlier, called = set[str | None](), set[str | None](), set[str]()
    for body in stored:
        results = {result.call_id for result in dialects.tool_results(body)}
        calls = {call.id for call in dialects.tool_calls(body)}
        earlier |= results - called
        called |= calls
        answered |= results
        answered -= calls
    _clear_calls(tx, header, answered | earlier)


def open_calls(tx: Tx, header: Header, after: int = 0) -> list[ToolCall]:
    """The calls at the end of the transcript that have no result, leaving out those up to a position."""
    from tlstore.model import repair

    newest_first = messages.scan(tx, header, after, page=4, reverse=True, body_only=True)
    return repair.open_calls(repair.last_group(shared_body(message) for message in newest_first))


def clear_removed_calls(tx: Tx, header: Header, open_before: list[ToolCall], removed: list[Message]) -> None:
    """Clear the holds of removed calls, so that an approval never passes to a call that reuses an id."""
    from tlstore.model import dialects

    if gone := [
        call for message in removed for call in dialects.tool_calls(shared_body(message)) if call in open_before
    ]:
        still_open = open_calls(tx, header)
        _clear_calls(tx, header, {call.id for call in gone if call not in still_open})


def _clear_calls(tx: Tx, header: Header, call_ids: Collection[str | None]) -> None:
    """Clear the questions and the wait that hold some calls open."""
    if call_ids:
        holds = fields.holds(tx, header)
        wait = wait_in(holds)
        questions = [question for question in questions_in(holds) if question.call_id in call_ids]
        clear(tx, header, questions, wait if wait is not None and wait.call_id in call_ids else None, over=True)


def clear_spent(tx: Tx, header: Header, work: queue.RunWork | None) -> None:
    """Clear the claimed questions, and what is overdue. A deadline that passed during a run has yet to wake one."""
    holds = fields.holds(tx, header)
    known, as_of = (holds, tx.now) if work is None else (work.holds, work.began_at)
    lapsed = [question for question in questions_in(known) if not question.is_live(as_of)]
    asked = {(question.id, question.deadline) for question in lapsed}
    spent = [each for each in questions_in(holds) if each.state == "claimed" or (each.id, each.deadline) in asked]
    wait = wait_in(holds)
    ended = wait is not None and wait == wait_in(known) and is_overdue(wait.deadline, as_of)
    clear(tx, header, spent, wait if ended else None)


def settle_status(tx: Tx, header: Header, work: queue.RunWork | None) -> None:
    """Give a session the status that its stored holds and wake-ups call for at the end of a run."""
    if work is not None:
        work.record(tx, serving=True)
    if work is not None or header.run_id is None:
        clear_spent(tx, header, work)
    status = final_status(header.status, bool(header.holds), queue.is_woken(tx, header))
    if status != header.status:
        sessions.touch_control(tx, header, status=status)
