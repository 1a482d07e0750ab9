"""A run for a plain handler's thread, whose writes share commits with those of the worker's other runs."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from tlstore.aio.dispatch import dispatcher_for
from tlstore.control.startup import BootstrapProof
from tlstore.execution import Execution
from tlstore.model.session import Session
from tlstore.scheduling.leases import Lease
from tlstore.storage.engine.connection import Tx
from tlstore.transaction.access import Access

T = TypeVar("T")


class _GroupedAccess(Access):
    thread: int

    def write(self, body: Callable[[Tx], T]) -> T:
        # Any other thread may be the dispatcher's own, which must not wait for itself.
        if threading.get_ident() != self.thread or self.database.in_transaction():
            return super().write(body)
        return dispatcher_for(self.database).write_blocking(partial(super().write, body))


class GroupedExecution(Execution):
    """Make it on the handler's thread. Calls with a callback keep a transaction of their own, so it runs there too."""

    def _access_under(self, access: Access, lease: Lease) -> Access:
        grouped = _GroupedAccess(access.database, access.policy, lease)
        grouped.thread = threading.get_ident()
        return grouped

    def update(self, id: str, mutate: Callable[[Session], object], *, touch: bool = True) -> Session | None:
        with self.transaction():
            return super().update(id, mutate, touch=touch)

    def confirm_live_bootstrap(self, proof: BootstrapProof, publish: Callable[[], T]) -> T:
        with self.transaction():
            return super().confirm_live_bootstrap(proof, publish)
