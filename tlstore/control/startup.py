"""The checks that a run makes before it calls a provider."""

from collections.abc import Callable
from typing import TypeVar

from tlstore._fastmerge import same
from tlstore.errors import Conflict, InvalidInput, NotFound
from tlstore.model.control import GUARDED, QUESTIONS, Fields
from tlstore.model.header import Header
from tlstore.model.session import Session
from tlstore.results import Receipt, SaveResult
from tlstore.scheduling.leases import Fence, Lease
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import inbox
from tlstore.transaction.access import Access, run_callback
from tlstore.transcript.saving import Save, check_snapshot

T = TypeVar("T")


class BootstrapProof:
    """Shows that no input was pending at one checkpoint. It can be confirmed once."""

    def __init__(self, fence: Fence) -> None:
        self._fence = fence
        self._unused: list[tuple[int, int]] = []


def _require_owned(lease: Lease, session: Session) -> None:
    if check_snapshot(session).uuid != lease.fence.start.uuid:
        raise InvalidInput(f"this run owns session {lease.fence.start.id!r}, not this snapshot of {session.id!r}")


def _profile(header: Header, fields: Fields) -> list[object]:
    return [header.metadata_version, fields.get(GUARDED, {}).get("permission"), fields.get(QUESTIONS, {})]


def save_startup(access: Access, lease: Lease, session: Session, expected: Session) -> SaveResult:
    _require_owned(lease, session)
    _require_owned(lease, expected)
    profile, save = _profile(expected._base.header, expected._base.fields), Save(access, session)

    def body(tx: Tx) -> SaveResult:
        stored = save.begin(tx)
        if not same(profile, _profile(stored.header, stored.fields())):
            raise Conflict(
                f"the title, pin, model, permission or questions of session {session.id!r} changed during startup; "
                "load it and start again"
            )
        save.apply()
        return save.publish()

    return access.write(body)


def restrict_inbox(access: Access, lease: Lease, receipt: Receipt) -> None:
    if not isinstance(receipt, Receipt) or receipt.session_id != lease.fence.start.id:
        raise InvalidInput(f"expected a receipt of a delivery to session {lease.fence.start.id!r}")
    item = access.read(lambda tx: inbox.find(tx, lease.fence.check(tx), inbox.INPUT, receipt.message_id))
    if item is None or item.sequence != receipt.sequence:
        raise NotFound(f"session {receipt.session_id!r} has no delivery {receipt.message_id!r}")
    if lease.work.only_input not in (None, receipt.message_id):
        raise Conflict(f"this run is already restricted to input {lease.work.only_input!r}")
    lease.work.only_input = receipt.message_id


def _has_unread(tx: Tx, header: Header) -> bool:
    return any(inbox.pending(tx, header, kind, 1, due_by=tx.now) for kind in (inbox.INPUT, inbox.LOOP))


def checkpoint_bootstrap(access: Access, lease: Lease, session: Session) -> BootstrapProof:
    _require_owned(lease, session)
    proof, save = BootstrapProof(lease.fence), Save(access, session)

    def body(tx: Tx) -> BootstrapProof:
        header = save.begin(tx).header
        if _has_unread(tx, header):
            raise Conflict(f"session {header.id!r} has unread input; admit it first")
        save.apply()
        save.publish()
        proof._unused.append((header.head, header.delivered))
        tx.on_rollback.append(proof._unused.clear)
        return proof

    return access.write(body)


def confirm_bootstrap(access: Access, lease: Lease, proof: BootstrapProof, publish: Callable[[], T]) -> T:
    if not isinstance(proof, BootstrapProof) or not callable(publish):
        raise InvalidInput("expected a proof from checkpoint_live_bootstrap, and a function to call")

    def body(tx: Tx) -> T:
        header = lease.fence.check(tx)
        if proof._fence is not lease.fence or not proof._unused:
            raise Conflict(f"this proof for session {header.id!r} is used up or is another run's; make a new one")
        head, delivered = proof._unused.pop()
        if head != header.head or inbox.delivered_after(tx, header, delivered, tx.now) or _has_unread(tx, header):
            raise Conflict(f"session {header.id!r} got input or new messages after the proof; admit them first")
        return run_callback(publish, "publish")

    return access.write(body, shared=False)
