"""What an operation runs against: a database, a policy, and for a run, its fence."""

import os
from collections.abc import Callable
from types import CoroutineType
from typing import Any, TypeVar

from tlstore.errors import Fenced, InvalidInput, SessionDeleted
from tlstore.model import codec
from tlstore.model.control import Fields
from tlstore.model.header import Header
from tlstore.model.policy import PersistencePolicy
from tlstore.model.redaction import mask_key, redact, redact_text
from tlstore.storage.engine.connection import Tx
from tlstore.storage.engine.database import Database
from tlstore.storage.tables import sessions

T = TypeVar("T")


class Fence:
    """One run's claim on one session. `start` and `holds` are its header, questions and wait when it began."""

    def __init__(self, start: Header, holds: Fields, acquired_at: float, was_ready: bool) -> None:
        self.start, self.holds, self.acquired_at, self.was_ready = start, holds, acquired_at, was_ready
        self.pid = os.getpid()
        self.released = False
        # Whether it has admitted input or claimed an answer, which then no longer wakes the session.
        self.took_work = False
        # The head at which a call that nothing will answer kept it from admitting input.
        self.stalled_at: int | None = None
        self.only_input: str | None = None

    def is_ours(self) -> bool:
        """Whether this process has a lease to release."""
        return not self.released and self.pid == os.getpid()

    def check(self, tx: Tx) -> Header:
        """The session's header, if this run still owns it."""
        start = self.start
        if self.pid != os.getpid():
            raise Fenced(f"session {start.id!r}: a forked child cannot use its parent's run; acquire its own")
        header = live_header(tx, start)
        if header.epoch != start.epoch or self.released:
            holder = "" if header.run_id is None else f", and run {header.run_id!r} holds it now"
            raise Fenced(f"run {start.run_id!r} no longer owns session {start.id!r}{holder}; stop, or acquire it again")
        return header


def live_header(tx: Tx, known: Header) -> Header:
    """The present header of the lifetime that `known` came from."""
    header = sessions.find(tx, known.id)
    if header is None or header.born != known.born or header.uuid != known.uuid:
        raise SessionDeleted(f"session {known.id!r} was deleted, or is from another store; load or create it again")
    return header


class Access:
    """`read` and `write` run a body in a transaction, after checking the fence if there is one."""

    def __init__(self, database: Database, policy: PersistencePolicy | None, fence: Fence | None = None) -> None:
        self.database, self.policy, self.fence = database, policy, fence
        self._redacts = policy is not None and policy.redact_secrets

    def read(self, body: Callable[[Tx], T]) -> T:
        return self.database.read(body if self.fence is None else self._fenced(self.fence, body))

    def try_read_nowait(self, body: Callable[[Tx], T]) -> T | None:
        return self.database.try_read_nowait(body if self.fence is None else self._fenced(self.fence, body))

    def write(self, body: Callable[[Tx], T]) -> T:
        return self.database.write(body if self.fence is None else self._fenced(self.fence, body))

    @staticmethod
    def _fenced(fence: Fence, body: Callable[[Tx], T]) -> Callable[[Tx], T]:
        def checked(tx: Tx) -> T:
            fence.check(tx)
            return body(tx)

        return checked

    def fence_on(self, header: Header) -> Fence | None:
        """This run's fence, if the session is the one that it owns."""
        fence = self.fence
        return fence if fence is not None and fence.start.born == header.born else None

    def filtered(self, tree: T) -> T:
        """A checked value as the policy lets it reach the disk."""
        return redact(tree) if self._redacts else tree

    def filtered_text(self, text: str) -> str:
        return redact_text(text) if self._redacts else text

    def filtered_key(self, key: str) -> str:
        return mask_key(key) if self._redacts else key

    def storable(self, value: object, path: str) -> Any:
        """A private, checked and filtered copy of a caller's value."""
        return self.filtered(codec.freeze(value, path))

    def encode_under(self, key: str, value: object, path: str) -> bytes:
        """Check, filter and encode a caller's value. Its key can mark it as a credential."""
        if self._redacts:
            (value,) = redact({key: codec.freeze(value, path)}).values()
        return codec.encode(value, path)


def run_callback(callback: Callable[[], T], name: str) -> T:
    """Call a caller's function under the write lock, where nothing can be awaited."""
    result = callback()
    if isinstance(result, CoroutineType):
        result.close()
        raise InvalidInput(f"{name} runs under the write lock, so it must be a plain function, not an async one")
    return result
