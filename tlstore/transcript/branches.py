"""Going back to an earlier message."""

from tlstore.storage.tables import messages
from tlstore.transaction import rewinding
from tlstore.transaction.access import Access
from tlstore.transaction.session import SessionTx
from tlstore.transcript import reading


def rewind(access: Access, id: str, before: str) -> int:
    """Remove one message and all later ones, and return how many."""

    def count(session: SessionTx) -> tuple[int, int]:
        return session.header.head, messages.count_from(
            session.tx, session.header, reading.position_of(session, before)
        )

    def body(session: SessionTx) -> int:
        cut = reading.position_of(session, before)
        session.check_lease()
        removed = counted if session.header.head == head else count(session)[1]
        rewinding.start(access.database, session.tx, session.header, cut)
        return removed

    # Counting reads every row, so it is done before the lock is taken.
    head, counted = access.read_session(id, count)
    return access.write_session(id, body)
