"""Going through every session without holding a transaction open."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from tlstore.model.header import Header
from tlstore.results import Problem, Progress
from tlstore.storage import inventory
from tlstore.storage.engine.connection import DamageError, Tx
from tlstore.storage.tables import sessions
from tlstore.transaction.access import Access

T = TypeVar("T")


def each_session(
    access: Access, progress: Progress | None, report: Callable[[Problem], object] | None = None
) -> Iterator[Header]:
    """`progress` hears of a session once the caller has finished with it. With `report`, damage is not raised."""

    def read(body: Callable[[Tx], T | None], what: str) -> T | None:
        try:
            return access.read(body)
        except DamageError as error:
            if report is None:
                raise
            report(Problem("integrity", None, f"{what}: {error.__cause__ or error}"))
            return None

    unlisted = "the sessions cannot be listed"
    done, total, sid = 0, read(inventory.session_count, unlisted) or 0, 0
    while sid := read(partial(sessions.sid_after, sid=sid), unlisted) or 0:
        if (header := read(partial(sessions.by_sid, sid=sid), f"session number {sid} cannot be read")) is not None:
            yield header
        done += 1
        if progress is not None:
            progress(done, max(done, total))
