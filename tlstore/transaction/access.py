"""What an operation runs against: a database, a policy, and for a run, its lease."""

from collections.abc import Callable, Mapping
from functools import partial
from types import CoroutineType
from typing import Any, TypeVar

from tlstore._fastmerge import same
from tlstore.errors import InvalidInput
from tlstore.model import codec
from tlstore.model.header import Header
from tlstore.model.limits import check_id
from tlstore.model.policy import PersistencePolicy
from tlstore.model.where import Where, check_where
from tlstore.scheduling.leases import Lease
from tlstore.storage.engine.blame import call_user
from tlstore.storage.engine.connection import Tx
from tlstore.storage.engine.database import Database
from tlstore.transaction import rewinding
from tlstore.transaction.session import SessionTx, Unfinished

T = TypeVar("T")


class Access:
    """Runs bodies in transactions, after checking the run's fence if there is one, and applies the policy."""

    def __init__(self, database: Database, policy: PersistencePolicy | None, lease: Lease | None = None) -> None:
        self.database, self.policy, self.lease = database, policy, lease
        self.redacts = policy is not None and policy.redact_secrets

    def read(self, body: Callable[[Tx], T]) -> T:
        while True:
            try:
                return self.database.read(body if self.lease is None else partial(_fenced, self.lease, body))
            except Unfinished as unfinished:
                rewinding.finish(self.database, unfinished.header)

    def try_read_nowait(self, body: Callable[[Tx], T]) -> T | None:
        try:
            return self.database.try_read_nowait(body if self.lease is None else partial(_fenced, self.lease, body))
        except Unfinished:
            return None

    def write(self, body: Callable[[Tx], T], shared: bool = True) -> T:
        """A `shared` body may run on another thread, and again after a rollback. So it calls no user's code."""
        if self.lease is not None:
            body = partial(_fenced, self.lease, body)
        while True:
            try:
                return self.database.write(body, shared)
            except Unfinished as unfinished:
                rewinding.finish(self.database, unfinished.header)

    def write_once(self, body: Callable[[Tx], T]) -> T:
        """`write` for a body that cannot run twice. On `Unfinished`, the caller finishes the rewind and starts over."""
        return self.database.write(body if self.lease is None else partial(_fenced, self.lease, body))

    def read_session(self, target: str | Header, body: Callable[[SessionTx], T]) -> T:
        """`read` on the session that `SessionTx.get` finds."""
        target = target if isinstance(target, Header) else check_id(target)
        return self.read(lambda tx: body(SessionTx.get(self, tx, target)))

    def require_writable(self) -> None:
        """Raise what a write would, so that a read-only store refuses a call that finds nothing to change."""
        self.write(lambda tx: None)

    def write_session(self, target: str | Header, body: Callable[[SessionTx], T]) -> T:
        """`write` on the session that `SessionTx.get` finds."""
        target = target if isinstance(target, Header) else check_id(target)
        return self.write(lambda tx: body(SessionTx.get(self, tx, target)))

    def lease_on(self, header: Header) -> Lease | None:
        """This run's lease, if it is on that session."""
        lease = self.lease
        return lease if lease is not None and lease.fence.start.born == header.born else None

    def filtered(self, tree: T) -> T:
        """A checked value as the policy lets it reach the disk."""
        if not self.redacts:
            return tree
        from tlstore.model.redaction import redact

        return redact(tree)

    def matches(self, stored: object, given: object) -> bool:
        """Whether a stored value is the caller's checked one. A writer with no policy may have stored it unmasked."""
        return same(stored, given) or (self.redacts and same(stored, self.filtered(given)))

    def filtered_text(self, text: str) -> str:
        if not self.redacts:
            return text
        from tlstore.model.redaction import redact_text

        return redact_text(text)

    def filtered_key(self, key: str) -> str:
        if not self.redacts:
            return key
        from tlstore.model.redaction import mask_key

        return mask_key(key)

    def conditions(self, where: object) -> Where:
        """A caller's `where`, checked, under the keys that the policy stores."""
        return {self.filtered_key(key): value for key, value in check_where(where).items()}

    def storable(self, value: object, path: str) -> Any:
        """A private, checked and filtered copy of a caller's value."""
        return self.filtered(codec.freeze(value, path))

    def encode_under(self, key: str, value: object, path: str) -> bytes:
        """Check, filter and encode a caller's value. Its key can mark it as a credential."""
        if self.redacts:
            (value,) = self.filtered({key: codec.freeze(value, path)}).values()
        return codec.encode(value, path)

    def encode_values(self, values: Mapping[str, Any], path: str) -> dict[str, bytes]:
        """`encode_under` for each item, by filtered key."""
        return {
            self.filtered_key(key): self.encode_under(key, value, f"{path}[{key!r}]") for key, value in values.items()
        }


class DeferredAccess(Access):
    """Its `write` returns the write as a call to make later, in place of the result.

    A call that ends by returning the result of its one write can so do its encoding ahead of a shared transaction.
    """

    def write(self, body: Callable[[Tx], T], shared: bool = True) -> Any:
        return partial(super().write, body, shared)


class Handle:
    """An object that users hold, whose calls go through one `Access`."""

    def __init__(self, access: Access) -> None:
        self._access = access


def _fenced(lease: Lease, body: Callable[[Tx], T], tx: Tx) -> T:
    lease.fence.check(tx)
    return body(tx)


def run_callback(callback: Callable[[], T], name: str) -> T:
    """Call a caller's function under the write lock, where nothing can be awaited."""
    result = call_user(callback)
    if isinstance(result, CoroutineType):
        result.close()
        raise InvalidInput(f"{name} runs under the write lock, so it must be a plain function, not an async one")
    return result
