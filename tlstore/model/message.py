"""`Message`, and the form that a message takes on its way to the disk."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, Protocol, Self

from tlstore._fastmerge import Envelope, checked, copy_tree, plain_entries, same
from tlstore.errors import InvalidInput
from tlstore.model.codec import encode, encode_checked, encode_plain
from tlstore.model.limits import MESSAGE_BYTES, check_id
from tlstore.model.policy import PersistencePolicy, filter_message

Body = dict[str, Any]
TokenCounter = Callable[[Body], int]
Target = Literal["chat"]

# The number of an archive event until the store gives it one.
STAGED = -1


class SDKObject(Protocol):
    """A provider SDK's message or content block."""

    def model_dump(self) -> Any: ...


def _checked_body(value: object, path: str) -> tuple[Body, bool]:
    body, needs_stdlib_json = checked(value, path, MESSAGE_BYTES)
    if type(body) is not dict:
        raise InvalidInput(f"{path}: a message is a JSON object, not {type(value).__name__}")
    return body, needs_stdlib_json


def new_id() -> str:
    """A random id. It starts with the time only so that new ids share a page of their index."""
    return f"{time.time_ns() // 1_000_000:011x}{os.urandom(7).hex()}"


class Message(Envelope):
    """An immutable envelope around any JSON object, which it keeps verbatim.

    `id` is unique within a session, `created_at` is in seconds since the epoch, `turn_id` names the turn
    that stored it, and `position` orders it in its session, or is 0 if it is unstored.
    Raises `InvalidInput`, naming the path, if the body is not JSON or is past a limit.
    """

    __slots__ = ()

    def __init__(self, body: Mapping[str, Any] | SDKObject, *, id: str | None = None) -> None:
        tree, needs_stdlib_json = _checked_body(body, "message")
        self._fill(
            new_id() if id is None else check_id(id, "message id"), time.time(), copy_tree(tree), needs_stdlib_json
        )

    @classmethod
    def _wrap(cls, body: object, path: str, id: str, created_at: float) -> Self:
        tree, needs_stdlib_json = _checked_body(body, path)
        message = cls.__new__(cls)
        message._fill(id, created_at, copy_tree(tree), needs_stdlib_json)
        return message

    @property
    def archived(self) -> bool:
        """Whether an archive has taken this message out of the model's context."""
        return self._archived != 0

    @property
    def is_summary(self) -> bool:
        """Whether this message stands for those that an archive took out."""
        return self._summary != 0

    @property
    def role(self) -> str | None:
        """`system`, `developer`, `user`, `assistant` or `tool`, in any dialect."""
        from tlstore.model import dialects

        return dialects.role(self._body)

    @property
    def text(self) -> str:
        """The visible text, in any dialect."""
        from tlstore.model import dialects

        return dialects.text(self._body)

    def to_dict(self) -> Body:
        """A fresh copy of the body."""
        return copy_tree(self._body)

    def replace(self, /, **fields: Any) -> Self:
        """This message, under the same id, with the given fields of its body set."""
        return self._with(content=Message({**self._body, **fields}, id=self.id))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Message):
            return NotImplemented
        return self.id == other.id and self.archived == other.archived and same(self._body, other._body)

    def __reduce__(self) -> tuple[Any, ...]:
        marks = {"position": self.position, "archived": self._archived, "summary": self._summary, "born": self._born}
        return _unpickle, (self._body, self.id, self.created_at, marks | {"turn_id": self.turn_id})

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Message {self.id!r} {self.role}{' archived' if self.archived else ''} {self.text[:40]!r}>"


def shared_body(message: Message) -> Body:
    """A message's own body, for reading without a copy. Changing it would corrupt caches and snapshots."""
    return message._body


def _unpickle(body: Body, id: str, created_at: float, marks: dict[str, Any]) -> Message:
    return Message._wrap(body, "message", id, created_at)._with(**marks)


MessageLike = Message | Mapping[str, Any] | SDKObject


class Encoded(NamedTuple):
    """A message ready for the disk: the caller's `Message` if it gave one, the filtered body, and its JSON.

    Without a body, the policy dropped it.
    """

    message: Message | None
    body: Body | None
    raw: bytes


def encode_message(item: object, path: str, policy: PersistencePolicy | None) -> Encoded:
    """Check, filter and encode one message."""
    message: Message | None
    if isinstance(item, Message):
        # Archive marks belong to the session that the message was read from.
        message = item._with(archived=0, summary=0) if item._archived or item._summary else item
        body, needs_stdlib_json = item._body, item._needs_stdlib_json
    else:
        message, (body, needs_stdlib_json) = None, _checked_body(item, path)
    if policy is not None:
        filtered = filter_message(body, policy, path)
        if filtered is not body:
            return Encoded(message, filtered, b"" if filtered is None else encode(filtered, path, MESSAGE_BYTES))
    # A named tuple's own constructor is written in Python, and this is on the path of every commit.
    return tuple.__new__(Encoded, (message, body, encode_checked(body, needs_stdlib_json, path, MESSAGE_BYTES)))


def encode_dated(body: object, id: str, created_at: float, policy: PersistencePolicy | None) -> Encoded:
    """`encode_message` for a body that nothing else holds, under a given id and time. It makes no copy."""
    entry = encode_message(body, "message", policy)
    if entry.body is None:
        return entry
    message = Message.__new__(Message)
    message._fill(check_id(id, "message id"), created_at, entry.body, False)
    return Encoded(message, entry.body, entry.raw)


def encode_messages(items: Iterable[object], policy: PersistencePolicy | None) -> list[Encoded]:
    """Check, filter and encode a caller's list of messages."""
    if policy is None and type(items) is list and (plain := plain_entries(items, Encoded, encode_plain, MESSAGE_BYTES)):
        return plain
    if type(items) is not list and (
        isinstance(items, Mapping | str | bytes) or hasattr(items, "model_dump") or not isinstance(items, Iterable)
    ):
        raise InvalidInput(f"messages must be a list of messages, not {type(items).__name__}")
    entries: list[Encoded] = []
    for item in items:
        try:
            entries.append(encode_message(item, "", policy))
        except InvalidInput as error:
            # Naming the place only now keeps it off the path of every commit.
            raise InvalidInput(f"messages[{len(entries)}]{error}") from error.__cause__
    return entries
