"""The stored messages of a session as of one revision, in memory."""

import os
from typing import NamedTuple

from tlstore._fastmerge import Log, total_size
from tlstore.model.message import Message

# Appended messages sit this far apart, which leaves room to insert between them.
STRIDE = 64
_DIGITS = b"0123456789abcdefghjkmnpqrstvwxyz" * 8

# What each changed position now holds; None if it is empty.
Delta = dict[int, Message | None]


def positional_ids(after: int, count: int) -> list[str]:
    """Ids for the messages to be appended after a position.

    An id that ends in its message's position needs no index entry, which saves a page on every commit.
    Neighbours start alike, so the tombstones of a rewind share pages. The next ten digits are 50 random bits.
    """
    first = after // STRIDE + 1
    start = bytes((first >> 12 & 31, first >> 7 & 31)) + os.urandom(10)
    pattern = start.translate(_DIGITS).decode() + "-%x"
    return [pattern % slot for slot in range(first, first + count)]


def position_in(id: str) -> int:
    """The position that an id from `positional_ids` points at; 0 for most other ids."""
    try:
        return int(id[13:20], 16) * STRIDE if id[12:13] == "-" else 0
    except ValueError:
        return 0


class Transcript(NamedTuple):
    """The `length` messages of `log`, in position order.

    A `partial` transcript has forgotten some stored messages, and one that is not `loaded` never had any.
    """

    log: Log
    length: int
    head: int
    last_position: int
    size: int = 0
    partial: bool = False
    loaded: bool = True

    @classmethod
    def of(cls, messages: list[Message], head: int, last_position: int) -> "Transcript":
        return cls(Log(messages), len(messages), head, last_position, total_size(messages))

    def messages(self) -> list[Message]:
        return self.log.to_list()

    def grown(self, added: list[Message], head: int, last_position: int) -> "Transcript":
        """The transcript after an append."""
        log = self.log.extended(added)
        return Transcript(log, len(log), head, last_position, self.size + total_size(added), self.partial)

    def apply(self, delta: Delta, head: int, last_position: int, forget: bool = False) -> "Transcript":
        """The transcript after a change. With `forget`, the delta also drops messages that stay stored."""
        gone = [old for old in map(self.log.at, delta) if old is not None]
        arrivals = [message for message in delta.values() if message is not None]
        if self.partial:
            held = {message.id for message in gone}
            arrivals = [message for message in arrivals if message._born > self.head or message.id in held]
            delta = dict.fromkeys(delta) | {message.position: message for message in arrivals}
        log, size = self.log.changed(delta), self.size - total_size(gone) + total_size(arrivals)
        return Transcript(log, len(log), head, last_position, size, self.partial or forget)
