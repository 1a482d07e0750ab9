"""The inbox: input that reaches a transcript exactly once."""

from tlstore._fastmerge import same
from tlstore.errors import Conflict, InvalidInput, NotFound
from tlstore.model.codec import digest
from tlstore.model.control import GUARDED, held_calls
from tlstore.model.header import Header
from tlstore.model.limits import PENDING_INPUTS, check_id, shown
from tlstore.model.message import Encoded, Message, MessageLike, encode_message, new_id
from tlstore.model.session import Session
from tlstore.results import PendingInput, Receipt
from tlstore.scheduling import queue
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, inbox, messages, sessions
from tlstore.storage.tables.inbox import INPUT
from tlstore.transaction.access import Access
from tlstore.transcript import reading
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
        raise InvalidInput(f"session {header.id!r} has {PENDING_INPUTS:,} unread inbox items; admit or cancel some")


def _reopen(tx: Tx, header: Header) -> None:
    """New work for a child that has finished lets it finish again."""
    if header.parent_id is not None and fields.get(tx, header, GUARDED, "outcome") is not None:
        sessions.touch_control(tx, header)
        fields.remove(tx, header, GUARDED, "outcome")


class Inbox:
    """Input for a session from any thread or process, whether or not a run holds it."""

    def __init__(self, access: Access) -> None:
        self._access = access

    def deliver(self, id: str, message: MessageLike, *, message_id: str | None = None, wake: bool = True) -> Receipt:
        """Queue a message. With `wake` the session becomes ready for `acquire_next`.

        The same id and content give the original receipt for ever; other content raises `Conflict`. The id
        defaults to that of a `Message`, or to a new one. Raises `InvalidInput` past 1,024 unread items.
        """
        check_id(id)
        fingerprint, raw = encode_input(self._access, message)
        default = message.id if isinstance(message, Message) else new_id()
        key = default if message_id is None else check_id(message_id, "message id")

        def body(tx: Tx) -> Receipt:
            header = sessions.get(tx, id)
            item = inbox.find(tx, header, INPUT, key)
            if item is None:
                require_room(tx, header, INPUT)
                item = inbox.add(tx, header, INPUT, key, bool(wake), fingerprint, raw)
                if wake:
                    _reopen(tx, header)
                    queue.reschedule(tx, header)
            elif item.digest != fingerprint:
                raise Conflict(f"input {key!r} was delivered to session {id!r} with other content; use a new id")
            return _receipt(header, item)

        return self._access.write(body)

    def pending(self, id: str) -> list[PendingInput]:
        """The unread input, oldest first."""

        def body(tx: Tx) -> list[PendingInput]:
            header = sessions.get(tx, check_id(id))
            items = inbox.pending(tx, header, INPUT)
            return [PendingInput(_receipt(header, item), _message(item, item.id), bool(item.wake)) for item in items]

        return self._access.read(body)

    def cancel(self, id: str, message_id: str | Receipt) -> bool:
        """Withdraw unread input. Returns False if it was already admitted or cancelled; raises `NotFound`."""
        if isinstance(message_id, Receipt):
            if message_id.session_id != id:
                raise InvalidInput(f"this receipt is for session {message_id.session_id!r}, not {shown(id)}")
            message_id = message_id.message_id
        key = check_id(message_id, "message id")

        def body(tx: Tx) -> bool:
            header = sessions.get(tx, check_id(id))
            item = inbox.find(tx, header, INPUT, key)
            if item is None:
                raise NotFound(f"nothing was delivered to session {id!r} as {key!r}")
            if item.state == "pending":
                ended_wait = item.delivered_at if item.wake == inbox.ENDS_WAIT else None
                sessions.touch(tx, header, woken_at=header.woken_at or ended_wait)
                inbox.settle(tx, header, item, "cancelled")
                queue.reschedule(tx, header)
            return item.state == "pending"

        return self._access.write(body)

    def admit(self, session: Session) -> list[Message]:
        """Checkpoint the snapshot, append the unread input to it and acknowledge that input, together.

        Returns the admitted messages, oldest first. While a tool call is open it admits nothing, unless the call
        was abandoned: an earlier run left it, `attempt` is above 1, and no question or wait holds it.
        """
        access, job, admitted = self._access, Save(self._access, session, keep=True), list[Message]()

        def step(tx: Tx, header: Header) -> None:
            fence = access.fence_on(header)
            items = inbox.pending(tx, header, INPUT)
            if fence is not None and fence.only_input is not None:
                items = [item for item in items if item.id == fence.only_input]
            if not items or self._call_is_open(tx, header):
                return
            editor = job.transcript.editor
            ids = set(editor.append([entry for item in items if (entry := self._entry(tx, header, item))]))
            admitted.extend(message for message in editor.delta.values() if message and message.id in ids)
            for item in items:
                inbox.settle(tx, header, item, "admitted")
            if any(item.wake for item in items):
                _reopen(tx, header)
            queue.reschedule(tx, header)
            if fence is not None:
                fence.took_work = True

        job.run(after=step)
        return admitted

    def _entry(self, tx: Tx, header: Header, item: inbox.Item) -> Encoded | None:
        message = _message(item, item.id)
        if (stored := messages.find(tx, header, item.id)) is not None:
            if same(stored._body, message._body):
                return None
            message = _message(item, new_id())
        return encode_message(message, f"inbox item {item.id!r}", self._access.policy)

    def _call_is_open(self, tx: Tx, header: Header) -> bool:
        calls = reading.open_calls_after(tx, header, 0)
        fence = self._access.fence_on(header)
        if not calls or fence is None:
            return bool(calls)
        held = held_calls(queue.holds_of(tx, header), tx.now)
        if any(call.id in held for call in calls) or reading.open_calls_after(tx, header, fence.start.last_position):
            return True
        # An earlier run left the call. One run gets the chance to supply its result before input goes past it.
        if fence.start.attempt == 1:
            fence.stalled_at = header.head
        return fence.start.attempt == 1
