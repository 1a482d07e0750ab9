"""A conversation that another program keeps as a tree: the line it would resume with, and those that it undid.

Which line that is shows only at the end of the file. Until then the links are in memory and the bodies on disk.
"""

import io
import tempfile
import time
from collections.abc import Set
from operator import attrgetter
from typing import IO, Any, Self

from tlstore.errors import InvalidInput
from tlstore.model import codec
from tlstore.model.limits import ID_BYTES, MESSAGE_BYTES, check_id
from tlstore.model.message import encode_message
from tlstore.model.untracked import Untracked
from tlstore.transaction.access import Access
from tlstore.transfer.foreign.conversation import opening
from tlstore.transfer.spool import BATCH_BYTES

_BUFFER_BYTES = 64 << 10


class Saved(Untracked):
    """Where a message's JSON is in `Bodies`, and the message's time."""

    offset: int
    size: int
    at: float | None


class Bodies:
    """Checked and filtered messages, which move to a private temporary file as they grow."""

    def __init__(self, access: Access) -> None:
        self._policy = access.policy
        # Not a `SpooledTemporaryFile`, whose every call goes through Python.
        self._file: IO[bytes] = io.BytesIO()
        self.size, self._is_at_end = 0, True

    def save(self, id: str, body: object, at: float | None) -> Saved | None:
        """None if the policy drops the message. Raises `InvalidInput` if it cannot be stored."""
        check_id(id, "message id")
        if self._policy is None and type(body) is dict:
            raw = codec.encode(body, "message", MESSAGE_BYTES)
        elif not (raw := encode_message(body, "message", self._policy).raw):
            return None
        offset = self.size
        self.size += len(raw)
        if offset <= BATCH_BYTES < self.size:
            self._move_to_disk()
        if not self._is_at_end:
            self._file.seek(offset)
            self._is_at_end = True
        self._file.write(raw)
        return Saved(offset, len(raw), at)

    def _move_to_disk(self) -> None:
        memory, self._file = self._file, tempfile.TemporaryFile(buffering=_BUFFER_BYTES)  # noqa: SIM115
        memory.seek(0)
        self._file.write(memory.read())

    def read(self, saved: Saved) -> bytes:
        self._is_at_end = False
        self._file.seek(saved.offset)
        return self._file.read(saved.size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.size > BATCH_BYTES:  # What is in memory stays readable, for a deferred write.
            self._file.close()


class Node(Untracked):
    """A message, or without `saved` only a link. If it `compacts`, all that comes before it is archived."""

    id: str
    parent: "Node | None"
    saved: Saved | None
    compacts: bool = False
    summary: bool = False
    may_title: bool = False

    def __repr__(self) -> str:
        return f"<Node {self.id!r}>"


class Spent(Untracked):
    """A usage record. Another session that has its key and the message `message_id` shares the response."""

    model: str | None
    raw: bytes
    at: float | None
    message_id: str | None


class Tree:
    """Add each node after its parent, and set `leaf` to the end of the present line.

    `not_spent` has the usage keys that the session must not hold. It is `partial` if its start could not be read.
    """

    def __init__(self, access: Access, bodies: Bodies, origin: str, id: str, parent_id: str | None = None) -> None:
        self.access, self.bodies, self.origin, self.id, self.parent_id = access, bodies, origin, id, parent_id
        self.nodes: dict[str, Node] = {}
        self.leaf: Node | None = None
        self.title: str | None = None
        self.models: list[str] = []
        self.metadata: dict[str, bytes] = {}
        self.started_at: float | None = None
        self.changed_at = 0.0
        self.usage: dict[str, Spent] = {}
        self.not_spent: dict[str, None] = {}
        self.partial = False
        self._now = time.time()

    def add(self, node: Node) -> Node:
        self.nodes[node.id] = node
        if node.saved is not None:
            self.saw(node.saved.at)
        return node

    def __del__(self) -> None:
        # Freeing a long chain from its end would overflow the C stack, which only tracked objects are guarded against.
        for node in self.nodes.values():
            node.parent = None

    def saw(self, at: float | None) -> None:
        """Note the time of something that changed the conversation."""
        if at is not None:
            if at > self.changed_at:
                self.changed_at = at
            if self.started_at is None or at < self.started_at:
                self.started_at = at

    def dated(self, at: float | None) -> float:
        return at or self.started_at or self._now

    def used(self, model: str | None) -> None:
        """Note a model. The last is the session's."""
        if model is not None and (not self.models or model != self.models[-1]):
            self.models.append(model)

    def note(self, key: str, value: object) -> None:
        """Keep a value in the session's metadata, unless it has that key already."""
        if value is not None and key not in self.metadata:
            self.metadata |= self.access.encode_values({key: value}, "metadata")

    def opening(self) -> str | None:
        """A title from the first prompt, on whichever line."""
        prompts = [node.saved for node in self.nodes.values() if node.may_title and node.saved]
        prompts.sort(key=attrgetter("offset"))
        return next(filter(None, (opening(codec.decode(self.bodies.read(saved))) for saved in prompts)), None)

    def lines(self, removed: Set[str]) -> list[list[Node]]:
        """The present line, and then the others, each after the one that it forks from.

        Links and `removed` messages are left out, and no longer stand between a node and its `parent`.
        """
        left_out = {node for node in self.nodes.values() if node.saved is None or (removed and node.id in removed)}
        for node in self.nodes.values() if left_out else ():
            if (above := node.parent) is not None and above in left_out:
                node.parent, node.compacts = above.parent, node.compacts or (above.compacts and above.saved is None)
        placed = set[Node]()

        def line_to(end: Node | None) -> list[Node]:
            line = []
            while end is not None and end not in placed:
                line.append(end)
                end = end.parent
            placed.update(line)
            return line[::-1]

        present = line_to(self.leaf.parent if self.leaf is not None and self.leaf in left_out else self.leaf)
        others = [node for node in self.nodes.values() if node not in placed and node not in left_out]
        parents = {node.parent for node in others}
        ends = [node for node in others if node not in parents]
        ends.sort(key=lambda node: (node.saved and node.saved.at) or 0.0)
        return [present, *map(line_to, reversed(ends))]


def spent(
    access: Access, model: str | None, record: dict[str, Any], at: float | None, message_id: str | None = None
) -> Spent:
    """Raises `InvalidInput` if the record cannot be stored."""
    for key, value in record.items():
        if type(value) is str and key.endswith("tokens"):
            raise InvalidInput(f"its usage was not counted: {key:.40} is text, not a number")
    raw = codec.encode(access.storable(record, "usage") if access.redacts else record, "usage")
    return Spent(model and model_name(access, model), raw, at, message_id)


def model_name(access: Access, model: str) -> str:
    return access.filtered_text(model)[:ID_BYTES]
