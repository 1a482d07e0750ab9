"""What an export reads: the store itself, or once that proves damaged, a copy of all that can be read of it."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from tlstore.errors import StorageError
from tlstore.results import Problem
from tlstore.storage import audit
from tlstore.storage.engine.connection import DamageError, Tx
from tlstore.storage.salvage import copying
from tlstore.storage.tables import sessions
from tlstore.transaction import rewinding
from tlstore.transaction.access import Access

T = TypeVar("T")


@contextmanager
def salvaged(path: str) -> Iterator[copying.Salvage]:
    """`copying.of_file`, with the rewinds finished that the store had committed."""
    with copying.of_file(path) as salvage:
        tx = salvage.tx
        for header in sessions.being_rewound(tx):
            tx.revision, tx.now = sessions.latest_revision(tx), time.time()
            try:
                rewinding.finish_in(tx, header)
            except StorageError:
                salvage.lost.append(Problem("header", header.id, "a rewind that was marked as unfinished was left so"))
            sessions.update(tx, header, rewinding=0)
        yield salvage


class Source(ExitStack):
    def __init__(self, access: Access) -> None:
        super().__init__()
        self._access = access
        self._salvage: copying.Salvage | None = None

    @property
    def lost(self) -> list[Problem]:
        """What the copy lacks."""
        return [] if self._salvage is None else self._salvage.lost

    def read(self, body: Callable[[Tx], T]) -> T:
        """`body` is called again, on the copy, if it meets damage."""
        if self._salvage is None:
            try:
                return self._access.read(body)
            except DamageError:
                with ExitStack() as stack:
                    path = self._access.read(lambda tx: stack.enter_context(copying.page_copy(tx)))
                    self._salvage = self.enter_context(salvaged(path))
        return body(self._salvage.tx)

    def verify(self) -> None:
        """Turn to the copy now if the store has damage that would hide rows without raising an error."""

        def body(tx: Tx) -> None:
            if self._salvage is None and audit.may_hide_rows(tx):
                raise DamageError

        self.read(body)
