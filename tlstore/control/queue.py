"""The queue, as a service steers it: routing, priorities, timers and parking."""

import time
from datetime import datetime

from tlstore.errors import InvalidInput
from tlstore.model.limits import PRIORITY, check_choice, check_count, check_id, check_text, shown
from tlstore.results import QueueEntry, QueueState
from tlstore.scheduling import queue
from tlstore.storage.tables import sessions
from tlstore.transaction.access import Handle
from tlstore.transaction.session import SessionTx


class Queue(Handle):
    """When, and in which order, `acquire_next` hands sessions out. No call needs a lease. Each raises `NotFound`."""

    def assign(self, id: str, *, queue: str | None = None, priority: int | None = None) -> None:
        """Move a session to another queue, or change its priority. Higher goes first, and None changes nothing.

        Children that are created afterwards start with the same two.
        """
        if priority is not None and (type(priority) is not int or abs(priority) > PRIORITY):
            raise InvalidInput(f"priority must be an integer from -2**53 to 2**53, not {shown(priority)}")
        wanted = {"queue": None if queue is None else check_id(queue, "queue name"), "priority": priority}

        def body(session: SessionTx) -> None:
            header = session.header
            changes = {name: value for name, value in wanted.items() if value not in (None, getattr(header, name))}
            if changes:
                sessions.announce(session.tx, header, **changes)

        return self._access.write_session(id, body)

    def wake(self, id: str, *, at: float | datetime | None = None) -> None:
        """Make a session ready now, with no input. That ends a backoff or a parking, and resets `attempt`.

        A run that wakes its own session gets another run after it, and its attempt still counts if it fails.

        With `at`, only set the session's one timer. It survives runs until it fires, and delays nothing.
        """
        moment = queue.check_due(at)

        def body(session: SessionTx) -> None:
            if moment is None:
                queue.resume(session.tx, session.header, by_own_run=session.lease is not None)
            else:
                queue.set_timer(session.tx, session.header, moment)

        return self._access.write_session(id, body)

    def park(self, id: str, reason: str) -> None:
        """Keep a session from being ready until `wake`. Its input is kept, and a run that has it carries on."""
        text = self._access.filtered_text(check_text(reason, "the reason"))
        return self._access.write_session(id, lambda session: queue.park(session.tx, session.header, text))

    def list(
        self,
        *,
        queue: str | None = None,
        state: QueueState | None = None,
        cursor: QueueEntry | None = None,
        limit: int = 50,
    ) -> list[QueueEntry]:
        """The sessions that are not idle: running, then ready, waiting and parked, each in the order of their turn.

        For the next page, pass the last entry as `cursor`.
        """
        from tlstore.scheduling import entries

        if queue is not None:
            check_id(queue, "queue name")
        if state is not None:
            check_choice(state, entries.STATES, "state")
        if cursor is not None and not (isinstance(cursor, QueueEntry) and cursor.state in entries.STATES):
            raise InvalidInput(f"cursor must be the last entry of the page before, not {shown(cursor)}")
        check_count(limit, "limit")
        return self._access.read(lambda tx: entries.page(tx, time.time(), queue, state, cursor, limit))
