"""Questions and approvals."""

from datetime import datetime
from itertools import count
from typing import Any

from tlstore.errors import Conflict, InvalidInput, NotFound
from tlstore.model.codec import freeze
from tlstore.model.control import CLOSED_QUESTIONS, QUESTIONS, REUSED_QUESTIONS, Question, is_overdue, question_of
from tlstore.model.limits import check_id, check_moment
from tlstore.scheduling import holds, queue
from tlstore.storage.tables import fields
from tlstore.transaction.access import Handle
from tlstore.transaction.session import SessionTx, finished


def _is_taken(session: SessionTx, question_id: str) -> bool:
    return any(session.field(space, question_id) is not None for space in (QUESTIONS, CLOSED_QUESTIONS))


def _open_question(session: SessionTx, question_id: str) -> Question | None:
    """A question, or None if it has been cleared."""
    stored = session.field(QUESTIONS, check_id(question_id, "question id"))
    if stored is None and session.field(CLOSED_QUESTIONS, question_id) is None:
        raise NotFound(f"session {session.header.id!r} has no question {question_id!r}")
    return None if stored is None else Question(**stored)


# An id names one question for good. A later question that is asked under it is stored as "id#2", "id#3" and so on,
# and `REUSED_QUESTIONS` keeps the latest number.


def _numbered(question_id: str, number: int) -> str:
    return question_id if number == 1 else f"{question_id}#{number}"


def _latest_number(session: SessionTx, question_id: str) -> int:
    return int(session.field(REUSED_QUESTIONS, check_id(question_id, "question id"), 1))


def _latest_id(session: SessionTx, question_id: str) -> str:
    return _numbered(question_id, _latest_number(session, question_id))


def _next_id(session: SessionTx, question_id: str) -> str:
    """Take a new id for a question that reuses a closed one's."""
    number = next(
        n for n in count(_latest_number(session, question_id)) if not _is_taken(session, _numbered(question_id, n))
    )
    fields.put(session.tx, session.header, REUSED_QUESTIONS, question_id, number)
    return check_id(_numbered(question_id, number), "question id")


def _named_question(session: SessionTx, question_id: str) -> Question | None:
    """`_open_question` for a call that may be a late retry, and so must not reach a later question."""
    question = _open_question(session, question_id)
    if question is None and (later := _open_question(session, _latest_id(session, question_id))) is not None:
        raise Conflict(
            f"question {question_id!r} of session {session.header.id!r} is over, and a later one has reused its id; "
            f"if that is the one meant, use its id from `pending`, {later.id!r}"
        )
    return question


def _repeats_a_closed_one(session: SessionTx, question: Question, fingerprints: set[str]) -> bool:
    latest = _latest_number(session, question.id)
    # Providers reuse call ids, so the same words about a later call are a new question.
    if _has_call_after(session, question.call_id, session.field(CLOSED_QUESTIONS, _numbered(question.id, latest))[1]):
        return False
    # With no call to tell by, an older question's words may be meant again.
    numbers = [latest] if question.call_id is None else range(latest, 0, -1)
    closed = (session.field(CLOSED_QUESTIONS, _numbered(question.id, number)) for number in numbers)
    return any(record is not None and record[0] in fingerprints for record in closed)


def _store(session: SessionTx, question: Question, **columns: Any) -> None:
    session.set_field(QUESTIONS, question.id, question._stored(), **columns)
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

        A question that reuses the id of an earlier one is stored under a new id, which `pending` gives and `answer`
        needs. At the deadline the question lapses and the session becomes ready. Raises `Conflict` if a different
        question is open under the same id, and `SessionBusy` while another run holds the session.
        """
        given = Question(
            check_id(question_id, "question id"),
            freeze(payload, "payload"),
            None if call_id is None else check_id(call_id, "call id"),
            bool(to_parent),
            check_moment(deadline),
            position=0,
        )
        question = given._replace(payload=self._access.filtered(given.payload))
        # A writer with no policy may have asked it first.
        fingerprints = {holds.fingerprint(each) for each in ([question, given] if self._access.redacts else [question])}

        def body(session: SessionTx) -> bool:
            session.check_lease(only_if_held=True)
            header, stored_id = session.header, question.id
            if to_parent and header.parent_id is None:
                raise InvalidInput(f"session {id!r} has no parent to ask")
            if (stored := session.field(QUESTIONS, _latest_id(session, question.id))) is not None:
                if holds.fingerprint(Question(**stored)) not in fingerprints:
                    raise Conflict(f"session {id!r} already has another question {question_id!r}; use a new id")
                return False
            if _is_taken(session, question.id):
                if _repeats_a_closed_one(session, question, fingerprints):
                    return False
                stored_id = _next_id(session, question.id)
            _store(session, question._replace(id=stored_id, position=header.last_position), holds=header.holds + 1)
            return True

        return self._access.write_session(id, body)

    def pending(self, id: str | None = None) -> list[Question]:
        """One session's questions that have not been cleared, or every session's, oldest first. Each has a `state`."""
        if id is None:
            return self._access.read(
                lambda tx: [question_of(finished(header).id, stored) for header, stored in fields.all_questions(tx)]
            )
        held = self._access.read_session(id, SessionTx.holds)
        return [question_of(id, stored) for stored in held.get(QUESTIONS, {}).values()]

    def answer(self, id: str, question_id: str, answer: Any, *, by: str | None = None) -> bool:
        """Answer a question and wake the session. Returns whether this answer won: only the first does.

        Raises `NotFound`, or `Conflict` after the deadline, while a later question that reused this id is open, or
        if the question is for the parent and either `by` is not the parent's id or the child's own run answers.
        """
        if answer is None:
            raise InvalidInput("an answer cannot be None, which `claim` returns when there is no answer")
        answer = self._access.storable(answer, "answer")
        if by is not None:
            check_id(by, "answerer")

        def body(session: SessionTx) -> bool:
            tx, header = session.tx, session.header
            question = _named_question(session, question_id)
            if question is not None and question.to_parent and (by != header.parent_id or session.lease is not None):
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
        run again. A reused id stands for its latest question. Raises `NotFound`, or `SessionBusy` where a write to
        the transcript would.
        """

        def body(session: SessionTx) -> Any:
            session.check_lease()
            tx, header = session.tx, session.header
            question = _open_question(session, _latest_id(session, question_id))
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
        """Withdraw a question, and return whether it was still there.

        Raises `NotFound`, or `Conflict` while a later question that reused this id is open.
        """

        def body(session: SessionTx) -> bool:
            tx, header = session.tx, session.header
            question = _named_question(session, question_id)
            if question is not None:
                holds.clear(tx, header, [question], None)
            return question is not None

        return self._access.write_session(id, body)
