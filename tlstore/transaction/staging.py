"""Building a large session in short transactions, out of sight until the last one."""

import contextlib
import os
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from tlstore.errors import Error
from tlstore.model.header import Header, new_header
from tlstore.storage.engine.connection import Tx
from tlstore.storage.engine.database import Database
from tlstore.storage.tables import detached
from tlstore.transaction import rewinding
from tlstore.transaction.access import Access
from tlstore.transaction.session import SessionTx, Unfinished

T = TypeVar("T")

_ATTEMPTS = 3
_COUNTED = "sid", "last_position", "message_count", "archived_count", "drafting", "branched"


class Restart(Exception):
    """What was staged rests on something that has changed."""


class Staged:
    """A header with a session number of its own and no row. `tx` is the transaction of the present step."""

    def __init__(self, access: Access, tx: Tx, id: str) -> None:
        self.access, self.tx, self.header = access, tx, new_header(id)
        header = self.header
        header.sid = tx.value(f"SELECT {detached.NEXT_SID}")
        header.born = header.revision = header.head = header.control = tx.next_revision()
        # The session that is being copied, if any.
        self.source: Header | None = None

    def counters(self) -> dict[str, Any]:
        """The columns that describe the staged rows."""
        return {name: getattr(self.header, name) for name in _COUNTED}

    def publish(self, parent: Header | None, **columns: Any) -> SessionTx:
        """Create the session, in the last step."""
        return SessionTx.create(self.access, self.tx, self.header.id, parent, **self.counters() | columns)


def build(access: Access, id: str, steps: Callable[[Staged], Generator[None, None, T]]) -> T:
    """Run a generator, committing at each `yield`, and return its result. It ends by giving the rows to a session.

    If it fails, nothing of it shows. A crash leaves rows that the next `sweep` deletes.
    """
    token = int.from_bytes(os.urandom(7))
    begun: list[tuple[Staged, Generator[None, None, T]]] = []

    def step(tx: Tx) -> list[T]:
        if first := not begun:
            begun.append((new := Staged(access, tx, id), steps(new)))
            detached.reserve(tx, new.header.sid, token, None)  # At once, since a step may create other sessions.
        staged, generator = begun[0]
        if not first and not detached.renew(tx, staged.header.sid, token):
            raise Restart
        # No row has kept the revisions that earlier steps took, and the session's must come after them.
        staged.tx, tx.revision = tx, max(tx.revision, staged.header.revision)
        try:
            next(generator)
        except StopIteration as done:
            detached.release(tx, staged.header.sid)
            return [done.value]
        if first and staged.source is not None:
            detached.reserve(tx, staged.header.sid, token, staged.source)
        staged.header.revision = tx.revision
        return []

    try:
        while not (result := access.write_once(step)):
            pass
    except BaseException:
        with contextlib.suppress(Error):
            if len(begun) > 0 and access.database.read(lambda tx: detached.is_reserved(tx, token)):
                access.database.write(lambda tx: detached.abandon(tx, token))
                sweep(access.database)
        raise
    return result[0]


def with_restarts(access: Access, attempt: Callable[[], T]) -> T:
    """Repeat a `build` that raises `Restart`. The last attempt holds the lock throughout, so that it cannot starve."""
    for _ in range(_ATTEMPTS):
        try:
            return attempt()
        except Restart:
            pass
        except Unfinished as unfinished:
            rewinding.finish(access.database, unfinished.header)
    return access.write(lambda _: attempt(), shared=False)


def sweep(database: Database) -> None:
    """Delete the rows of deleted sessions and of abandoned builds, a short transaction at a time."""
    if database.read(detached.needs_sweeping):
        while database.write(detached.sweep):
            pass
