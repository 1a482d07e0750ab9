"""The `set_aside` table: the lines of a session's tree other than its transcript.

A line is a run of rows in order. Its first row names the message that it follows, which is in the transcript or in
another line, and holds the archives that were undone when the line left the transcript.
"""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple

from tlstore.errors import InvalidInput
from tlstore.model.codec import encode
from tlstore.model.control import ArchiveEvent
from tlstore.model.header import Header
from tlstore.model.limits import LARGEST_INTEGER
from tlstore.model.message import Message, shared_body
from tlstore.storage._checksum import of_message
from tlstore.storage.engine.connection import Tx, decoded
from tlstore.storage.tables import message_rows, messages
from tlstore.storage.tables.keys import MAX_POSITION, at_of, span, sql_position
from tlstore.storage.tables.registry import Table, Values, register
from tlstore.storage.tables.shapes import (
    Content,
    Id,
    LastPosition,
    MessageBody,
    Position,
    Row,
    Time,
    conform,
    object_of,
)

# What stands for a message that had to go, since other lines may follow it. Repair leaves it out.
EMPTY_BODY = {"role": "assistant", "content": ""}
# An archive event, and the ids of the messages before the line that it covered.
Archives = list[tuple[dict[str, Any], list[str]]]


class SetAsideRow(Row, tag="set-aside"):
    number: Position
    line: Position  # the number of its line's first row
    id: Id
    created_at: Time
    turn_id: Id | None
    archived: LastPosition
    summary: LastPosition
    after: Id | None
    archives: Annotated[Any, Content.OWN_JSON]
    body: MessageBody


class _SetAside(Table):
    def validate(self, values: Values) -> Values:
        row = super().validate(values)
        shape: Any = list[tuple[object_of(ArchiveEvent), list[str]]]  # type: ignore[misc]
        conform(row["archives"], shape, "the line's archives")
        return row

    def insert(self, tx: Tx, header: Header, values: Values) -> None:
        if messages.has(tx, header, values["id"]):
            raise InvalidInput(f"the message id {values['id']!r} is repeated")
        super().insert(tx, header, values)
        header.branched = 1

    def problems(self, tx: Tx, header: Header, values: Values) -> Iterator[tuple[str, str]]:
        found = find(tx, header, values["id"])
        if found is None or found[0].number > found[1] or messages.has(tx, header, values["id"]):
            yield "branch", f"{self.describe(values)} has lost its line, or is in the transcript too"
        elif values["line"] == values["number"] and not _is_rooted(tx, header, found[0]):
            yield "branch", f"{self.describe(values)} follows a message that is missing"


def _is_rooted(tx: Tx, header: Header, line: "Line") -> bool:
    """Whether a line leads back to the transcript, or to the session's start."""
    seen = {line}
    while line.after is not None and not messages.has(tx, header, line.after):
        if (above := find(tx, header, line.after)) is None or above[0] in seen:
            return False
        seen.add(line := above[0])
    return True


TABLE = register(
    _SetAside(
        "set_aside",
        owner="at, sid",
        fork=None,
        row=SetAsideRow,
        sequence="number",
        checksum=lambda sid, values: message_rows.checksum_of(sid, values, "number"),
        label="set-aside message {id!r}",
        rank=9,
    )
)


class Line(NamedTuple):
    """`number` is that of its first row, and `after` is None if it starts the session."""

    number: int
    first_id: str
    created_at: float
    after: str | None


_FIRST = f"line = {sql_position()}"
_LINES = f"SELECT line, id, created_at, after FROM set_aside WHERE {_FIRST} AND"
_INSERT = (
    "INSERT INTO set_aside "
    "(at, id, created_at, turn_id, archived, summary, body, checksum, sid, line, after, archives) "
    "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
)
_ROWS = "FROM set_aside WHERE sid = ?1 AND line = ?2 AND at > ?3"


def lines(tx: Tx, header: Header) -> list[Line]:
    return [Line._make(row) for row in tx.rows(f"{_LINES} sid = ? ORDER BY created_at, at", header.sid)]


def outline(tx: Tx, header: Header) -> dict[Line, list[str]]:
    """The ids of each line's messages, in order."""
    ids: dict[int, list[str]] = {}
    for number, id in tx.rows("SELECT line, id FROM set_aside WHERE at BETWEEN ? AND ? ORDER BY at", *span(header.sid)):
        ids.setdefault(number, []).append(id)
    return {line: ids[line.number] for line in lines(tx, header)}


def lines_after(tx: Tx, header: Header, id: str | None) -> list[Line]:
    return [Line._make(row) for row in tx.rows(f"{_LINES} sid = ? AND after IS ?", header.sid, id)]


def last_ids(tx: Tx, header: Header) -> list[str]:
    """The last message of each line, in the order in which the lines were set aside."""
    last = "SELECT id FROM set_aside WHERE sid = ?1 AND line = first.line ORDER BY at DESC LIMIT 1"
    sql = f"SELECT ({last}) FROM set_aside first INDEXED BY set_aside_by_fork WHERE sid = ?1 AND {_FIRST} ORDER BY at"
    return [id for (id,) in tx.rows(sql, header.sid)] if header.branched else []


def find(tx: Tx, header: Header, id: str) -> tuple[Line, int] | None:
    """The line that has a message, and the message's number."""
    if not header.branched:
        return None
    row = tx.row(f"SELECT line, {sql_position()} FROM set_aside WHERE sid = ? AND id = ?", header.sid, id)
    first = row and tx.row(f"{_LINES} at = ?", at_of(header.sid, row[0]))
    return (Line._make(first), row[1]) if row and first else None


def between(
    tx: Tx,
    header: Header,
    line: Line,
    after: int = 0,
    before: int = MAX_POSITION,
    limit: int = -1,
    reverse: bool = False,
) -> list[Message]:
    """A line's messages between two numbers. Each has its number as its position."""
    columns = f"{sql_position()}, CAST(body AS BLOB), summary, archived, 0, id, created_at, turn_id"
    sql = f"SELECT {columns} {_ROWS} AND at < ?4 ORDER BY at {'DESC' if reverse else ''} LIMIT ?5"
    rows = tx.rows(sql, header.sid, line.number, at_of(header.sid, after), at_of(header.sid, before), limit)
    return messages.from_rows(header, rows)


def message(tx: Tx, header: Header, id: str) -> Message | None:
    if (found := find(tx, header, id)) is None:
        return None
    return between(tx, header, found[0], found[1] - 1, limit=1)[0]


def length(tx: Tx, header: Header, line: Line) -> int:
    return int(tx.value(f"SELECT count(*) {_ROWS}", header.sid, line.number, 0))


def archives(tx: Tx, header: Header, line: Line, before: int = MAX_POSITION) -> Archives:
    """A line's archives whose summary, or else whose last message, comes before a number."""

    def end(event: ArchiveEvent) -> int:
        places = (find(tx, header, id) for id in (event.summary_id, event.through) if id is not None)
        return next((place[1] for place in places if place is not None and place[0] == line), 0)

    raw = tx.value("SELECT archives FROM set_aside WHERE at = ?", at_of(header.sid, line.number))
    found: Archives = decoded(raw, f"the line of message {line.first_id!r}")
    return [each for each in found if end(ArchiveEvent(**each[0])) < before]


def add(tx: Tx, header: Header, after: str | None, moved: Iterable[Message], undone: Archives, line: int = 0) -> int:
    """Store messages as a new line, or at the end of `line`, and return its number. The caller stores `branched`."""
    low, high = span(header.sid)
    first = (tx.value("SELECT max(at) FROM set_aside WHERE at BETWEEN ? AND ?", low, high) or low) - low + 1

    def rows() -> Iterator[tuple[object, ...]]:
        start = after, encode(undone, "archives", LARGEST_INTEGER)
        for number, each in enumerate(moved, first):
            columns = at_of(header.sid, number), each.id, each.created_at, each.turn_id, *messages.marks_of(each)
            body = encode(shared_body(each), "body", LARGEST_INTEGER)
            yield *columns, body, of_message(*columns, body), header.sid, line or first, *start
            start = None, b"[]"

    tx.run_many(_INSERT, rows())
    return line or first


def remove(tx: Tx, header: Header, line: Line, first: int = 0) -> list[tuple[str, str | None]]:
    """Delete a line's rows from a number on, and return their ids and turns."""
    return tx.rows(f"DELETE {_ROWS} RETURNING id, turn_id", header.sid, line.number, at_of(header.sid, first) - 1)


def rewind(tx: Tx, header: Header, line: Line, first: int) -> list[tuple[str, str | None]]:
    """`remove`, along with the archives that end in those rows. A mark of an archive that is gone means nothing."""
    kept = TABLE.encode({"archives": archives(tx, header, line, first)})
    TABLE.rewrite(tx, header, (at_of(header.sid, line.number),), kept)
    return remove(tx, header, line, first)


def remove_descendants(tx: Tx, header: Header, ids: Iterable[str | None]) -> list[tuple[str, str | None]]:
    """Delete every line that follows one of these messages, however remotely, and return its ids and turns."""
    removed, waiting = [], list(ids)
    while waiting:
        for line in lines_after(tx, header, waiting.pop()):
            removed += (rows := remove(tx, header, line))
            waiting += [id for id, _ in rows]
    return removed


def reattach(tx: Tx, header: Header, old: str | None, new: str | None) -> None:
    """Make the lines that follow one message follow another."""
    tx.run(f"UPDATE set_aside SET after = ? WHERE sid = ? AND after IS ? AND {_FIRST}", new, header.sid, old)


def require_sound(tx: Tx, header: Header, line: Line) -> None:
    TABLE.require_sound(tx, header, (at_of(header.sid, line.number - 1),), f"line = {line.number}")
