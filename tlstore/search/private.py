"""The index of a read-only repository, which it keeps in its sidecar."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TypeVar

from tlstore.errors import StorageError
from tlstore.search import index, table
from tlstore.storage.engine.connection import Tx
from tlstore.storage.engine.sidecar import STORE
from tlstore.storage.tables import search_index, sessions
from tlstore.transaction.access import Access

T = TypeVar("T")


class PrivateIndex:
    def __init__(self, access: Access) -> None:
        self._access, self._sidecar, self.path = access, access.database.sidecar, access.database.path

    def caught_up(self, body: Callable[[Tx], T]) -> T:
        """Run `body` on an index that has every change so far. After a `StorageError` the next call starts anew."""
        sidecar, wanted = self._sidecar, list[int]()

        def attempt(tx: Tx) -> tuple[T] | None:
            # A busy store is always ahead, so the first revision seen will do. A fork or a restore empties the index.
            wanted.append(sessions.latest_revision(tx))
            return (body(tx),) if table.has_reached(tx, min(wanted)) else None

        with sidecar.lock:
            sidecar.is_wanted = True
            try:
                while (result := self.read(attempt)) is None:
                    index.catch_up(self)
            except StorageError:
                sidecar.close()
                sidecar.is_wanted = sidecar.is_new = False
                raise
        return result[0]

    def read(self, body: Callable[[Tx], T]) -> T:
        def on_index(tx: Tx) -> T:
            # The store's own index is a head start, but only once: it may be damaged, or not worth cleaning.
            if not search_index.exists(tx):
                if self._sidecar.is_new:
                    table.create_from(tx, STORE)
                table.create(tx)
                self._sidecar.is_new = False
            return body(tx)

        return self._access.read(partial(self._sidecar.run, on_index))

    write = read

    def transaction(self, timeout: float | None) -> AbstractContextManager[None]:
        """There is no other writer to wait for."""
        return nullcontext()
