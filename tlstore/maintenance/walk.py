"""Going through every session without holding a transaction open."""

from collections.abc import Iterator
from functools import partial

from tlstore.model.header import Header
from tlstore.results import Progress
from tlstore.storage import inventory
from tlstore.storage.tables import sessions
from tlstore.transaction.access import Access


def each_session(access: Access, progress: Progress | None) -> Iterator[Header]:
    """`progress` hears of a session once the caller has finished with it."""
    done, total, sid = 0, access.read(inventory.session_count), 0
    while (header := access.read(partial(sessions.after_sid, sid=sid))) is not None:
        yield header
        done, sid = done + 1, header.sid
        if progress is not None:
            progress(done, max(done, total))
