"""The inbox: input that reaches a transcript exactly once."""

from datetime import datetime

from tlstore._fastmerge import same
from tlstore.errors import Conflict, InboxFull, InvalidInput, NotFound
from tlstore.model.codec import ERASED_DIGEST, digest
from tlstore.model.control import GUARDED, held_calls
from tlstore.model.frameworks import Action
from tlstore.model.header import Header
from tlstore.model.limits import PENDING_INPUTS, check_id, shown
from tlstore.model.message import Encoded, Message, MessageLike, encode_message, new_id, shared_body
from tlstore.model.session import Session
from tlstore.results import PendingInput, Receipt
from tlstore.scheduling import holds, queue
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, inbox, messages
from tlstore.storage.tables.inbox import INPUT
from tlstore.transaction.access import Access, Handle
from tlstore.transaction.session import SessionTx
from tlstore.transcript.saving import Save


def _receipt(header: Header, item: inbox.Item) -> Receipt:
    return Receipt(header.id, item.id, item.sequence, item.delivered_at)


def _message(item: inbox.Item, id: str) -> Message:
    return Message._wrap(item.body(), f"inbox item {item.id!r}", id, item.delivered_at)


def encode_input(access: Access, message: MessageLike) -> tuple[bytes, bytes]:
    """The digest and the JSON of a message on its way to an inbox."""
    _, body, raw = encode_message(message, "message", access.policy)
    if body is None:
        raise InvalidInput("the store's policy keeps nothing of this message, so it cannot be delivered")
    return digest(body), raw


def require_room(tx: Tx, header: Header, kind: str) -> None:
    if header.delivered >= PENDING_INPUTS and inbox.pending_count(tx, header, kind) >= PENDING_INPUTS:
        raise InboxFull(f"session {header.id!r} has {PENDING_INPUTS:,} unread inbox items; admit or cancel some")


def _reopen(session: SessionTx) -> None:
    """New work for a child that has finished lets it finish again."""
    if session.header.parent_id is not None and session.field(GUARDED, "outcome") is not None:
        session.update()
        fields.remove(session.tx, session.header, GUARDED, "outcome")


def _entry(session: SessionTx, item: inbox.Item) -> Encoded | None:
    """Input as a message to append, unless it is already in the transcript."""
    message = _message(item, item.id)
    if (stored := messages.find(session.tx, session.header, item.id)) is not None:
        if same(shared_body(stored), shared_body(message)):
            return None
        message = _message(item, new_id())
    return encode_message(message, f"inbox item {item.id!r}", session.access.policy)


def _call_is_open(session: SessionTx) -> bool:
    tx, header, lease = session.tx, session.header, session.lease
    calls = holds.open_calls(tx, header)
    if not calls or lease is None:
        return bool(calls)
    held, start = held_calls(session.holds(), tx.now), lease.fence.start
    if any(call.id in held for call in calls) or holds.open_calls(tx, header, start.last_position):
        return True
    # An earlier run left the call. One run gets the chance to supply its result before input goes past it.
    if start.attempt == 1:
        lease.work.record(tx, stalled_at=header.head)
    return start.attempt == 1


def _admit(session: SessionTx) -> list[Message]:
    tx, header, lease = session.tx, session.header, session.lease
    if lease is not None:
        lease.work.record(tx, serving=True)
    only = lease and lease.work.only_input
    items = [item for item in inbox.pending(tx, header, INPUT, due_by=tx.now) if only in (None, item.id)]
    if not items or _call_is_open(session):
        return []
    session.allow(Action.ADMIT)
    with session.edit() as edit:
        ids = set(edit.append([entry for item in items if (entry := _entry(session, item))]))
    for item in items:
        inbox.settle(tx, header, item, "admitted")
    if any(item.wake for item in items):
        _reopen(session)
    queue.reschedule(tx, header)
    if lease is not None:
        lease.work.record(tx, took_work=True)
    return [message for message in edit.delta.values() if message and message.id in ids]


class Inbox(Handle):
    """Input for a session from any thread or process, whether or not a run holds it."""

    def deliver(
        self,
        id: str,
        message: MessageLike,
        *,
        message_id: str | None = None,
        wake: bool = True,
        at: float | datetime | None = None,
    ) -> Receipt:
        """Queue a message. With `wake` the session becomes ready for `acquire_next`.

        Before the time `at`, it is neither admitted nor waking, and holds nothing else back.

        The same id and content give the original receipt for ever; other content raises `Conflict`. The id
        defaults to that of a `Message`, or to a new one. Raises `InboxFull` past 1,024 unread items.
        """
        fingerprint, raw = encode_input(self._access, message)
        # A writer with no policy may have made the first delivery.
        unfiltered = fingerprint if self._access.policy is None else digest(encode_message(message, "", None).body)
        default = message.id if isinstance(message, Message) else new_id()
        key = default if message_id is None else check_id(message_id, "message id")
        moment = queue.check_due(at)

        def body(session: SessionTx) -> Receipt:
            tx, header = session.tx, session.header
            item = inbox.find(tx, header, INPUT, key)
            if item is None:
                require_room(tx, header, INPUT)
                due_at = moment if moment is not None and moment > tx.now else None
                item = inbox.add(tx, header, INPUT, key, bool(wake), fingerprint, raw, due_at)
                if wake and due_at is None:
                    _reopen(session)
                if wake:
                    queue.reschedule(tx, header)
            elif item.digest not in (fingerprint, unfiltered, ERASED_DIGEST):
                raise Conflict(f"input {key!r} was delivered to session {id!r} with other content; use a new id")
            return _receipt(header, item)

        return self._access.write_session(id, body)

    def pending(self, id: str) -> list[PendingInput]:
        """The unread input, oldest first."""

        def body(session: SessionTx) -> list[PendingInput]:
            tx, header = session.tx, session.header
            items = inbox.pending(tx, header, INPUT)
            return [
                PendingInput(_receipt(header, item), _message(item, item.id), bool(item.wake), item.due_at)
                for item in items
            ]

        return self._access.read_session(id, body)

    def cancel(self, id: str, message_id: str | Receipt) -> bool:
        """Withdraw unread input. Returns False if it was already admitted or cancelled; raises `NotFound`."""
        if isinstance(message_id, Receipt):
            if message_id.session_id != id:
                raise InvalidInput(f"this receipt is for session {message_id.session_id!r}, not {shown(id)}")
            message_id = message_id.message_id
        key = check_id(message_id, "message id")

        def body(session: SessionTx) -> bool:
            tx, header = session.tx, session.header
            item = inbox.find(tx, header, INPUT, key)
            if item is None:
                raise NotFound(f"nothing was delivered to session {id!r} as {key!r}")
            if item.state == "pending":
                session.touch()
                inbox.settle(tx, header, item, "cancelled")
                queue.wake(tx, header, item.delivered_at if item.wake == inbox.ENDS_WAIT else None)
            return item.state == "pending"

        return self._access.write_session(id, body)

    def admit(self, session: Session) -> list[Message]:
        """Checkpoint the snapshot, append the unread input to it and acknowledge that input, together.

        Returns the admitted messages, oldest first. While a tool call is open it admits nothing, unless the call
        was abandoned: an earlier run left it, `attempt` is above 1, and no question or wait holds it.
        Raises `SessionBusy` where a write to the transcript would.
        """
        save = Save(self._access, session)

        def body(tx: Tx) -> list[Message]:
            stored = save.begin(tx, will_edit=True)
            stored.check_lease()
            save.apply()
            admitted = _admit(stored)
            save.publish()
            return admitted

        return self._access.write(body)
