"""Questions and approvals."""

from datetime import datetime
from typing import Any

from tlstore.errors import Conflict, InvalidInput, NotFound
from tlstore.model.control import CLOSED_QUESTIONS, QUESTIONS, Question, is_overdue, questions_in
from tlstore.model.dialects import ToolCall, tool_calls
from tlstore.model.header import Header
from tlstore.model.limits import check_id, check_moment
from tlstore.model.message import Message
from tlstore.scheduling import queue
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, sessions
from tlstore.transaction.access import Access
from tlstore.transcript import reading


def _open_question(tx: Tx, header: Header, question_id: str) -> Question | None:
    """A question, or None if it has been cleared."""
    stored = fields.get(tx, header, QUESTIONS, check_id(question_id, "question id"))
    if stored is None and fields.get(tx, header, CLOSED_QUESTIONS, question_id) is None:
        raise NotFound(f"session {header.id!r} has no question {question_id!r}")
    return None if stored is None else Question(**stored)


def _store(tx: Tx, header: Header, question: Question, **columns: Any) -> None:
    sessions.touch_control(tx, header, **columns)
    fields.put(tx, header, QUESTIONS, question.id, question._asdict())
    queue.reschedule(tx, header)


def open_calls_of(tx: Tx, header: Header, leaving: list[Message]) -> list[ToolCall]:
    """The open calls that some messages make. Ask before removing those, and pass the result to `withdraw`."""
    calls = [call for message in leaving for call in tool_calls(message._body)]
    return [call for call in reading.open_calls_after(tx, header, 0) if call in calls] if calls else []


def withdraw(tx: Tx, header: Header, removed: list[ToolCall]) -> None:
    """End the questions and the wait of removed calls, so that an approval never passes to a call that reuses an id."""
    if removed:
        still_open = reading.open_calls_after(tx, header, 0)
        queue.clear_calls(tx, header, {call.id for call in removed if call not in still_open})


class Questions:
    """Questions that a run asks of a person, or of its parent session. Each is answered once and claimed once."""

    def __init__(self, access: Access) -> None:
        self._access = access

    def ask(
        self,
        id: str,
        question_id: str,
        payload: Any,
        *,
        call_id: str | None = None,
        to_parent: bool = False,
        deadline: float | datetime | None = None,
    ) -> bool:
        """Store a question, and return False if this repeats one. It holds the tool call `call_id` open.

        At the deadline the question lapses and the session becomes ready. Raises `Conflict` if a different
        question is open under the same id.
        """
        check_id(id)
        question = Question(
            check_id(question_id, "question id"),
            self._access.storable(payload, "payload"),
            None if call_id is None else check_id(call_id, "call id"),
            bool(to_parent),
            check_moment(deadline),
            position=0,
        )
        fingerprint = queue.fingerprint(question)

        def body(tx: Tx) -> bool:
            header = sessions.get(tx, id)
            if to_parent and header.parent_id is None:
                raise InvalidInput(f"session {id!r} has no parent to ask")
            if (stored := fields.get(tx, header, QUESTIONS, question_id)) is not None:
                if queue.fingerprint(Question(**stored)) != fingerprint:
                    raise Conflict(f"session {id!r} already has another question {question_id!r}; use a new id")
                return False
            if (closed := fields.get(tx, header, CLOSED_QUESTIONS, question_id)) is not None:
                # Providers reuse call ids, so the same words about a later call are a new question.
                if closed[0] == fingerprint and not reading.has_call_after(tx, header, call_id, closed[1]):
                    return False
                fields.remove(tx, header, CLOSED_QUESTIONS, question_id)
            _store(tx, header, question._replace(position=header.last_position), holds=header.holds + 1)
            return True

        return self._access.write(body)

    def pending(self, id: str) -> list[Question]:
        """The questions that have not been cleared, oldest first. Each has a `state`."""
        return self._access.read(lambda tx: questions_in(queue.holds_of(tx, sessions.get(tx, check_id(id)))))

    def answer(self, id: str, question_id: str, answer: Any, *, by: str | None = None) -> bool:
        """Answer a question and wake the session. Returns whether this answer won: only the first does.

        Raises `NotFound`, or `Conflict` after the deadline or if the question is for the parent and `by` is not
        the parent's id.
        """
        if answer is None:
            raise InvalidInput("an answer cannot be None, which `claim` returns when there is no answer")
        answer = self._access.storable(answer, "answer")
        if by is not None:
            check_id(by, "answerer")

        def body(tx: Tx) -> bool:
            header = sessions.get(tx, check_id(id))
            question = _open_question(tx, header, question_id)
            if question is not None and question.to_parent and by != header.parent_id:
                raise Conflict(f"only its parent {header.parent_id!r} may answer {question_id!r} of session {id!r}")
            if question is None or question.state != "pending":
                return False
            if is_overdue(question.deadline, tx.now):
                raise Conflict(f"question {question_id!r} of session {id!r} is past its deadline")
            _store(
                tx,
                header,
                question._replace(state="answered", answer=answer, answered_by=by, answered_at=tx.now),
            )
            return True

        return self._access.write(body)

    def claim(self, id: str, question_id: str) -> Any:
        """Hand out the answer, once. Returns None if there is none yet or it was already claimed.

        Claim before running an approved call: after a crash the call then reads as outcome unknown, and is not
        run again. Raises `NotFound`.
        """

        def body(tx: Tx) -> Any:
            header = sessions.get(tx, check_id(id))
            question = _open_question(tx, header, question_id)
            if question is None or question.state != "answered":
                return None
            if question.call_id is None:
                queue.clear(tx, header, [question], None)
            else:
                _store(tx, header, question._replace(state="claimed"))
            if (fence := self._access.fence_on(header)) is not None:
                fence.took_work = True
            return question.answer

        return self._access.write(body)

    def cancel(self, id: str, question_id: str) -> bool:
        """Withdraw a question, and return whether it was still there. Raises `NotFound`."""

        def body(tx: Tx) -> bool:
            header = sessions.get(tx, check_id(id))
            question = _open_question(tx, header, question_id)
            if question is not None:
                queue.clear(tx, header, [question], None)
            return question is not None

        return self._access.write(body)
