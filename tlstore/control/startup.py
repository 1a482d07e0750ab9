"""The checks that a run makes before it calls a provider."""

from collections.abc import Callable
from typing import TypeVar

from tlstore._fastmerge import same
from tlstore.errors import Conflict, InvalidInput, NotFound
from tlstore.model.control import GUARDED, QUESTIONS, Fields
from tlstore.model.header import Header
from tlstore.model.session import Session
from tlstore.results import Receipt, SaveResult
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import inbox
from tlstore.transaction.access import Access, Fence, run_callback
from tlstore.transcript import reading
from tlstore.transcript.saving import Save, check_session

T = TypeVar("T")


class BootstrapProof:
    """Shows that no input was pending at one checkpoint. It can be confirmed once."""

    def __init__(self, fence: Fence) -> None:
        self._fence = fence
        self._unused: list[tuple[int, int]] = []


def _require_owned(fence: Fence, session: Session) -> None:
    if check_session(session).uuid != fence.start.uuid:
        raise InvalidInput(f"this run owns session {fence.start.id!r}, not this snapshot of {session.id!r}")


def _profile(header: Header, fields: Fields) -> list[object]:
    return [header.metadata_version, fields.get(GUARDED, {}).get("permission"), fields.get(QUESTIONS, {})]


def save_startup(access: Access, fence: Fence, session: Session, expected: Session) -> SaveResult:
    _require_owned(fence, session)
    _require_owned(fence, expected)
    profile = _profile(*expected._base[:2])

    def require_profile(tx: Tx, header: Header) -> None:
        if not same(profile, _profile(header, reading.current_fields(access.database.cache, tx, header))):
            raise Conflict(
                f"the title, pin, model, permission or questions of session {header.id!r} changed during startup; "
                "load it and start again"
            )

    return Save(access, session, keep=True).run(before=require_profile)


def restrict_inbox(access: Access, fence: Fence, receipt: Receipt) -> None:
    if not isinstance(receipt, Receipt) or receipt.session_id != fence.start.id:
        raise InvalidInput(f"expected a receipt of a delivery to session {fence.start.id!r}")
    item = access.read(lambda tx: inbox.find(tx, fence.check(tx), inbox.INPUT, receipt.message_id))
    if item is None or item.sequence != receipt.sequence:
        raise NotFound(f"session {receipt.session_id!r} has no delivery {receipt.message_id!r}")
    if fence.only_input not in (None, receipt.message_id):
        raise Conflict(f"this run is already restricted to input {fence.only_input!r}")
    fence.only_input = receipt.message_id


def checkpoint_bootstrap(access: Access, fence: Fence, session: Session) -> BootstrapProof:
    _require_owned(fence, session)
    proof, job = BootstrapProof(fence), Save(access, session, keep=True)

    def require_quiet(tx: Tx, header: Header) -> None:
        if inbox.pending_count(tx, header, inbox.INPUT) or inbox.pending_count(tx, header, inbox.LOOP):
            raise Conflict(f"session {header.id!r} has unread input; admit it first")

    def prove(tx: Tx, header: Header) -> None:
        job.transcript.finish()
        proof._unused.append((header.head, header.delivered))
        tx.on_rollback.append(proof._unused.clear)

    job.run(before=require_quiet, after=prove)
    return proof


def confirm_bootstrap(access: Access, fence: Fence, proof: BootstrapProof, publish: Callable[[], T]) -> T:
    if not isinstance(proof, BootstrapProof) or not callable(publish):
        raise InvalidInput("expected a proof from checkpoint_live_bootstrap, and a function to call")

    def body(tx: Tx) -> T:
        header = fence.check(tx)
        if proof._fence is not fence or not proof._unused:
            raise Conflict(f"this proof for session {header.id!r} is used up or is another run's; make a new one")
        if proof._unused.pop() != (header.head, header.delivered):
            raise Conflict(f"session {header.id!r} got input or new messages after the proof; admit them first")
        return run_callback(publish, "publish")

    return access.write(body)
