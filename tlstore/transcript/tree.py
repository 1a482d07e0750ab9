"""Reading a session's tree: the path through a message, and the alternatives to one."""

from itertools import islice
from typing import NamedTuple

from tlstore.errors import NotFound, StorageError
from tlstore.model.control import ARCHIVES, ArchiveEvent
from tlstore.model.limits import check_id
from tlstore.model.message import Message
from tlstore.model.transcript import position_in
from tlstore.storage.engine.connection import damaged
from tlstore.storage.tables import fields, messages, set_aside
from tlstore.storage.tables.keys import MAX_POSITION
from tlstore.storage.tables.set_aside import Line
from tlstore.transaction import cached, rewinding
from tlstore.transaction.session import SessionTx

# Where a message is on a path: the index of its segment, and its position there.
Place = tuple[int, int]


class Segment(NamedTuple):
    """The messages of a line, or without one of the transcript, up to a position."""

    line: Line | None
    through: int


def locate(session: SessionTx, id: object) -> Segment:
    """The segment that ends in a message. Raises `NotFound`."""
    id = check_id(id, "message id")
    if (position := messages.position_of(session.tx, session.header, id)[0]) is not None:
        return Segment(None, position)
    if (found := set_aside.find(session.tx, session.header, id)) is None:
        raise NotFound(f"session {session.header.id!r} has no message {id!r}")
    return Segment(*found)


def _read(
    session: SessionTx, line: Line | None, after: int, before: int, limit: int = -1, reverse: bool = False
) -> list[Message]:
    if line is None:
        return messages.between(session.tx, session.header, after, before, limit, reverse=reverse)
    return set_aside.between(session.tx, session.header, line, after, before, limit, reverse)


def message(session: SessionTx, id: object) -> Message:
    """A message of the transcript, or one that is set aside. Raises `NotFound`."""
    line, position = locate(session, id)
    return _reaching(session, id, _read(session, line, position - 1, position + 1))[0]


def _reaching(session: SessionTx, id: object, read: list[Message]) -> list[Message]:
    """A message is found by one index and read by another, and damage to either makes them disagree."""
    if not read or read[-1].id != id:
        raise damaged(session.tx.path, f"the line of message {id!r} in session {session.header.id!r} is incomplete")
    return read


class Path:
    """The messages from the session's first, through one, to where that one's line ends. By default, the transcript."""

    def __init__(self, session: SessionTx, through: str | None = None) -> None:
        self._session = session
        self.segments = [Segment(None if through is None else locate(session, through).line, MAX_POSITION - 1)]
        while (line := self.segments[0].line) is not None:
            above = Segment(None, 0) if line.after is None else locate(session, line.after)
            if any(above.line == segment.line for segment in self.segments):
                raise StorageError(f"the branches of session {session.header.id!r} form a cycle; run `tlstore check`")
            self.segments.insert(0, above)

    def place(self, id: str) -> Place:
        """Raises `NotFound` if the message is not on the path."""
        line, position = locate(self._session, id)
        for index, segment in enumerate(self.segments):
            if segment.line == line and position <= segment.through:
                return index, position
        raise NotFound(f"message {id!r} of session {self._session.header.id!r} is on another line; pass it as `line`")

    def page(self, start: Place | None, limit: int, reverse: bool = False) -> list[Message]:
        """The messages after a place, or with `reverse` those before it, nearest first. A negative limit means all."""
        first, position = start or ((len(self.segments) - 1, MAX_POSITION) if reverse else (0, 0))
        found: list[Message] = []
        for index in range(first, -1, -1) if reverse else range(first, len(self.segments)):
            line, through = self.segments[index]
            after, before = 0, through + 1
            if index == first:
                after, before = (0, min(before, position)) if reverse else (position, before)
            found += _read(self._session, line, after, before, limit - len(found), reverse)
            if len(found) == limit:
                break
        return found

    def with_its_archives(self, page: list[Message]) -> list[Message]:
        """Messages of the path, archived as they would be after a switch to it."""
        if len(self.segments) == 1:
            return page
        tx, header = self._session.tx, self._session.header
        events = {int(number) for number in fields.items(tx, header, ARCHIVES)}
        events -= set(rewinding.archives_ending_from(tx, header, self.segments[0].through + 1))
        covered: dict[str, int] = {}
        for line, through in self.segments[1:]:
            assert line is not None
            for stored, earlier in set_aside.archives(tx, header, line, through + 1):
                events.add(number := ArchiveEvent(**stored).number)
                covered |= dict.fromkeys(earlier, number)
        marks = (messages.marks_of(message)[0] for message in page)
        return [
            messages.under_archive(message, mark if mark in events else covered.get(message.id, 0))
            for message, mark in zip(page, marks, strict=True)
        ]


def ending_in(session: SessionTx, id: str, limit: int | None) -> list[Message]:
    """The last `limit` messages of the path to one, oldest first."""
    line, position = locate(session, id)
    if line is None and limit is None:
        whole = cached.whole_transcript(session.access.database.cache, session.tx, session.header)
        return list(islice(whole.log, whole.log.locate(position + 1)))
    path = Path(session, id)
    page = path.page((len(path.segments) - 1, position + 1), -1 if limit is None else limit, reverse=True)
    return [] if limit == 0 else _reaching(session, id, page[::-1])


def alternatives(session: SessionTx, predecessor: str | None) -> list[str]:
    """The ids of the messages that follow one, or that start the session, oldest first; none unless there are two."""
    if not (lines := set_aside.lines_after(session.tx, session.header, predecessor)):
        return []
    line, position = Segment(None, 0) if predecessor is None else locate(session, predecessor)
    found = [(each.created_at, each.first_id) for each in lines]
    found += [(each.created_at, each.id) for each in _read(session, line, position, MAX_POSITION, 1)]
    # A coarse clock gives several messages one time. A minted id ends in a position, which only grows.
    found.sort(key=lambda each: (each[0], position_in(each[1]), each[1]))
    return [id for _, id in found] if len(found) > 1 else []
