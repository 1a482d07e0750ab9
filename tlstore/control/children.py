"""Waiting for child sessions."""

from collections.abc import Iterable
from datetime import datetime
from typing import get_args

from tlstore.control.inbox import encode_input
from tlstore.errors import Conflict, InvalidInput
from tlstore.model.control import GUARDED, WAIT_CURSOR, ChildStatus, ChildWait, WaitPolicy, wait_in
from tlstore.model.header import Header
from tlstore.model.limits import check_choice, check_id, check_list, check_moment
from tlstore.model.message import MessageLike
from tlstore.scheduling import holds, queue
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, inbox, sessions
from tlstore.transaction.access import Handle
from tlstore.transaction.session import SessionTx


def _outcome(tx: Tx, parent_id: str, id: str) -> ChildStatus | None:
    """How a child finished, if it has. One that was deleted counts as cancelled, even if its id is in use again."""
    child = sessions.find(tx, id)
    if child is None or child.parent_id != parent_id:
        return "cancelled"
    outcome: ChildStatus | None = fields.get(tx, child, GUARDED, "outcome")
    return outcome


def _unfinished(tx: Tx, parent: Header, wait: ChildWait, start: int = 0) -> int | None:
    """The index of a child that has not finished, searching from one index round to the one before it."""
    ids = wait.child_ids
    indexes = ((start + step) % len(ids) for step in range(len(ids)))
    return next((index for index in indexes if _outcome(tx, parent.id, ids[index]) is None), None)


def _ends_early(wait: ChildWait, outcome: ChildStatus | None) -> bool:
    return outcome is not None and (wait.policy == "any" or (wait.policy == "first_error" and outcome == "error"))


def _is_satisfied(tx: Tx, parent: Header, wait: ChildWait) -> bool:
    early = wait.policy != "all" and any(_ends_early(wait, _outcome(tx, parent.id, id)) for id in wait.child_ids)
    return early or _unfinished(tx, parent, wait) is None


def _is_satisfied_by(tx: Tx, parent: Header, wait: ChildWait, outcome: ChildStatus) -> bool:
    """`_is_satisfied` after one more awaited child finishes, without looking at every other child again."""
    if _ends_early(wait, outcome):
        return True
    start = fields.get(tx, parent, WAIT_CURSOR, "", 0)
    index = _unfinished(tx, parent, wait, start)
    if index not in (None, start):
        fields.put(tx, parent, WAIT_CURSOR, "", index)
    return index is None


def wake_if_satisfied(tx: Tx, parent: Header) -> None:
    """Clear the parent's wait and make it ready, if its children have done enough."""
    wait = wait_in(fields.holds(tx, parent))
    if wait is not None and _is_satisfied(tx, parent, wait):
        _end_wait(tx, parent, wait, None)


def _end_wait(tx: Tx, parent: Header, wait: ChildWait, report: inbox.Item | None) -> None:
    # A report carries the wake-up, so that a run which admits it is not followed by one with nothing to do.
    if report is None:
        queue.wake(tx, parent, tx.now)
    else:
        inbox.mark_ends_wait(tx, parent, report)
    holds.clear(tx, parent, [], wait)
    if parent.status == "suspended" and not parent.holds:
        sessions.touch_control(tx, parent, status="idle")


class Children(Handle):
    """A parent's wait for its child sessions, and their reports back."""

    def wait(
        self,
        parent_id: str,
        child_ids: Iterable[str],
        policy: WaitPolicy = "all",
        *,
        deadline: float | datetime | None = None,
        call_id: str | None = None,
    ) -> bool:
        """Arm the parent's wait, in place of any other. Returns False, and arms nothing, if it is satisfied.

        `first_error` is satisfied by one error, or by all finishing. The parent becomes ready when the wait is
        satisfied or overdue, and until then the tool call `call_id` stays open. Raises `NotFound`, or
        `SessionBusy` while another run holds the parent.
        """
        check_choice(policy, get_args(WaitPolicy), "policy")
        ids = list(dict.fromkeys(check_id(id, "child id") for id in check_list(child_ids, "child_ids")))
        if not ids:
            raise InvalidInput("child_ids must be a list of at least one session id")
        call_id = None if call_id is None else check_id(call_id, "call id")
        wait = ChildWait(ids, policy, check_moment(deadline), call_id, 0)

        def body(session: SessionTx) -> bool:
            session.check_lease(only_if_held=True)
            tx, parent = session.tx, session.header
            for id in ids:
                if sessions.get(tx, id).parent_id != parent_id:
                    raise InvalidInput(f"session {id!r} is not a child of {parent_id!r}; create it with parent_id")
            if _is_satisfied(tx, parent, wait):
                return False
            earlier = wait_in(session.holds())
            if earlier is None or earlier._replace(position=0) != wait:
                armed = wait._replace(position=parent.last_position)._asdict()
                session.set_field(GUARDED, "child_wait", armed, holds=parent.holds + (earlier is None))
                queue.reschedule(tx, parent)
            return True

        return self._access.write_session(parent_id, body)

    def finish(self, child_id: str, status: ChildStatus, message: MessageLike | None = None) -> bool:
        """Record a child's outcome, deliver its message, and wake the parent if it has nothing left to wait for.

        The first outcome stands until the child gets new waking input: a repeat returns False and delivers
        nothing, and another status raises `Conflict`. Raises `SessionBusy` while another run holds the child.
        """
        check_choice(status, get_args(ChildStatus), "status")
        report = None if message is None else encode_input(self._access, message)

        def body(session: SessionTx) -> bool:
            tx, child = session.tx, session.header
            if child.parent_id is None:
                raise InvalidInput(f"session {child_id!r} has no parent to report to")
            if (earlier := _outcome(tx, child.parent_id, child_id)) is not None:
                if earlier != status:
                    raise Conflict(f"session {child_id!r} has already finished as {earlier}")
                return False
            session.check_lease(only_if_held=True)
            session.set_field(GUARDED, "outcome", status, status=status)
            parent, item = sessions.get(tx, child.parent_id), None
            wait = wait_in(fields.holds(tx, parent))
            if wait is not None and child_id not in wait.child_ids:
                wait = None
            if report is not None:
                report_id = f"{child.uuid}:{child.revision}"
                item = inbox.add(tx, parent, inbox.INPUT, report_id, wait is None, digest=report[0], raw=report[1])
            if wait is not None and _is_satisfied_by(tx, parent, wait, status):
                _end_wait(tx, parent, wait, item)
            elif wait is None and item is not None:
                queue.reschedule(tx, parent)
            return True

        return self._access.write_session(child_id, body)

    def outcomes(self, parent_id: str) -> dict[str, ChildStatus | None]:
        """How each child has finished, oldest first; None for one that has not."""

        def body(session: SessionTx) -> dict[str, ChildStatus | None]:
            tx, parent = session.tx, session.header
            return {id: _outcome(tx, parent.id, id) for id in sessions.children(tx, parent.id)}

        return self._access.read_session(parent_id, body)

    def cancel_wait(self, parent_id: str) -> bool:
        """Drop the parent's wait without waking it, and return whether it had one."""

        def body(session: SessionTx) -> bool:
            tx, parent = session.tx, session.header
            wait = wait_in(session.holds())
            holds.clear(tx, parent, [], wait)
            return wait is not None

        return self._access.write_session(parent_id, body)
