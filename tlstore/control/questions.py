"""Questions and approvals."""

from datetime import datetime
from typing import Any

from tlstore.errors import Conflict, InvalidInput, NotFound
from tlstore.model.control import CLOSED_QUESTIONS, QUESTIONS, Question, is_overdue, questions_in
from tlstore.model.limits import check_id, check_moment
from tlstore.scheduling import holds, queue
from tlstore.storage.tables import fields
from tlstore.transaction.access import Handle
from tlstore.transaction.session import SessionTx


def _open_question(session: SessionTx, question_id: str) -> Question | None:
    """A question, or None if it has been cleared."""
    stored = session.field(QUESTIONS, check_id(question_id, "question id"))
    if stored is None and session.field(CLOSED_QUESTIONS, question_id) is None:
        raise NotFound(f"session {session.header.id!r} has no question {question_id!r}")
    return None if stored is None else Question(**stored)


def _store(session: SessionTx, question: Question, **columns: Any) -> None:
    session.set_field(QUESTIONS, question.id, question._asdict(), **columns)
    queue.reschedule(session.tx, session.header)


def _has_call_after(session: SessionTx, call_id: str | None, position: int) -> bool:
    """Whether the transcript ends in an open call with this id, stored after a position."""
    if call_id is None or session.header.last_position <= position:
        return False
    return any(call.id == call_id for call in holds.open_calls(session.tx, session.header, position))


class Questions(Handle):
    """Questions that a run asks of a person, or of its parent session. Each is answered once and claimed once."""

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
        question = Question(
            check_id(question_id, "question id"),
            self._access.storable(payload, "payload"),
            None if call_id is None else check_id(call_id, "call id"),
            bool(to_parent),
            check_moment(deadline),
            position=0,
        )
        fingerprint = holds.fingerprint(question)

        def body(session: SessionTx) -> bool:
            tx, header = session.tx, session.header
            if to_parent and header.parent_id is None:
                raise InvalidInput(f"session {id!r} has no parent to ask")
            if (stored := session.field(QUESTIONS, question_id)) is not None:
                if holds.fingerprint(Question(**stored)) != fingerprint:
                    raise Conflict(f"session {id!r} already has another question {question_id!r}; use a new id")
                return False
            if (closed := session.field(CLOSED_QUESTIONS, question_id)) is not None:
                # Providers reuse call ids, so the same words about a later call are a new question.
                if closed[0] == fingerprint and not _has_call_after(session, call_id, closed[1]):
                    return False
                fields.remove(tx, header, CLOSED_QUESTIONS, question_id)
            _store(session, question._replace(position=header.last_position), holds=header.holds + 1)
            return True

        return self._access.write_session(id, body)

    def pending(self, id: str) -> list[Question]:
        """The questions that have not been cleared, oldest first. Each has a `state`."""
        return questions_in(self._access.read_session(id, SessionTx.holds))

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

        def body(session: SessionTx) -> bool:
            tx, header = session.tx, session.header
            question = _open_question(session, question_id)
            if question is not None and question.to_parent and by != header.parent_id:
                raise Conflict(f"only its parent {header.parent_id!r} may answer {question_id!r} of session {id!r}")
            if question is None or question.state != "pending":
                return False
            if is_overdue(question.deadline, tx.now):
                raise Conflict(f"question {question_id!r} of session {id!r} is past its deadline")
            _store(session, question._replace(state="answered", answer=answer, answered_by=by, answered_at=tx.now))
            return True

        return self._access.write_session(id, body)

    def claim(self, id: str, question_id: str) -> Any:
        """Hand out the answer, once. Returns None if there is none yet or it was already claimed.

        Claim before running an approved call: after a crash the call then reads as outcome unknown, and is not
        run again. Raises `NotFound`.
        """

        def body(session: SessionTx) -> Any:
            tx, header = session.tx, session.header
            question = _open_question(session, question_id)
            if question is None or question.state != "answered":
                return None
            if question.call_id is None:
                holds.clear(tx, header, [question], None)
            else:
                _store(session, question._replace(state="claimed"))
            if session.lease is not None:
                session.lease.work.record(tx, serving=True, took_work=True)
            return question.answer

        return self._access.write_session(id, body)

    def cancel(self, id: str, question_id: str) -> bool:
        """Withdraw a question, and return whether it was still there. Raises `NotFound`."""

        def body(session: SessionTx) -> bool:
            tx, header = session.tx, session.header
            question = _open_question(session, question_id)
            if question is not None:
                holds.clear(tx, header, [question], None)
            return question is not None

        return self._access.write_session(id, body)
