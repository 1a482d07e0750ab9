"""The stored messages of a session as of one revision, in memory."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from tlstore._fastmerge import extend, locate, total_size
from tlstore.model.message import Message

# Appended messages sit this far apart, which leaves room to insert between them.
STRIDE = 64

# What each changed position now holds; None if it is empty.
Delta = Mapping[int, Message | None]


def positional_ids(after: int, count: int) -> list[str]:
    """Ids for the messages to be appended after a position.

    An id that ends in its message's position needs no index entry, which saves a page on every commit.
    """
    pattern, first = os.urandom(6).hex() + "-%x", after // STRIDE + 1
    return [pattern % slot for slot in range(first, first + count)]


def position_in(id: str) -> int:
    """The position that an id from `positional_ids` points at; 0 for most other ids."""
    try:
        return int(id[13:20], 16) * STRIDE if id[12:13] == "-" else 0
    except ValueError:
        return 0


class Transcript(NamedTuple):
    """The first `length` messages of `log`, in position order.

    Later transcripts append to the same log, so growing one costs only the new messages. A `partial`
    transcript has forgotten some stored messages, and one that is not `loaded` never had any.
    """

    log: list[Message]
    length: int
    head: int
    last_position: int
    size: int = 0
    partial: bool = False
    loaded: bool = True

    @classmethod
    def of(cls, messages: list[Message], head: int, last_position: int) -> "Transcript":
        return cls(messages, len(messages), head, last_position, total_size(messages))

    def messages(self) -> list[Message]:
        return self.log[: self.length]

    def at(self, position: int) -> Message | None:
        index = locate(self.log, self.length, position)
        return self.log[index] if index < self.length and self.log[index].position == position else None

    def grown(self, added: list[Message], head: int, last_position: int) -> "Transcript":
        """The transcript after an append."""
        log = extend(self.log, self.length, added) if added else self.log
        return Transcript(
            log, self.length + len(added), head, last_position, self.size + total_size(added), self.partial
        )

    def apply(self, delta: Delta, head: int, last_position: int, forget: bool = False) -> "Transcript":
        """The transcript after a change. With `forget`, the delta also drops messages that stay stored."""
        positions = sorted(delta)
        arrivals = [message for position in positions if (message := delta[position]) is not None]
        overlaps = bool(positions and self.length and positions[0] <= self.log[self.length - 1].position)
        gone = [old for position in positions if (old := self.at(position)) is not None] if overlaps else []
        if self.partial:
            held = {message.id for message in gone}
            arrivals = [message for message in arrivals if message._born > self.head or message.id in held]
        if overlaps:
            log = self._splice(positions, {message.position: message for message in arrivals})
        else:
            log = extend(self.log, self.length, arrivals) if arrivals else self.log
        length = self.length - len(gone) + len(arrivals)
        size = self.size - total_size(gone) + total_size(arrivals)
        return Transcript(log, length, head, last_position, size, self.partial or forget)

    def _splice(self, positions: list[int], arrivals: dict[int, Message]) -> list[Message]:
        log: list[Message] = []
        start = 0
        for position in positions:
            index = locate(self.log, self.length, position)
            log += self.log[start:index]
            start = index + (index < self.length and self.log[index].position == position)
            if position in arrivals:
                log.append(arrivals[position])
        log += self.log[start : self.length]
        return log
