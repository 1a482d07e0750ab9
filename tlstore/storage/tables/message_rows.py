"""The registry's entries for the tables of a transcript. `messages.py` reads them, and `editor.py` changes them."""

from collections.abc import Iterable, Iterator, Sequence, Set
from itertools import compress, repeat
from operator import itemgetter, not_
from typing import Any

from tlstore.errors import InvalidInput
from tlstore.model.codec import are_objects
from tlstore.model.header import Header
from tlstore.model.transcript import position_in
from tlstore.storage._checksum import MODULUS, of_message, shift
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import blobs
from tlstore.storage.tables.blobs import BODY
from tlstore.storage.tables.keys import at_of, span
from tlstore.storage.tables.messages import NTH, listed_positions, placed_ids
from tlstore.storage.tables.registry import Fork, Page, Table, Values, register
from tlstore.storage.tables.shapes import Id, LastPosition, MessageBody, Name, Position, Row, Time

_VALUES = "(?, ?, ?, ?, ?, ?, ?, ?, CAST(? AS TEXT), ?)"
INSERT = f"INSERT INTO {{}} VALUES {_VALUES}"


class MessageRow(Row, tag="message"):
    # A scrub finds the ids that users chose in `message_ids` and `turns`.
    id: Id
    created_at: Time
    turn_id: Id | None
    archived: LastPosition
    summary: LastPosition
    position: Position
    body: MessageBody


class RemovedRow(Row, tag="removed"):
    id: Name


def _require_unused(tx: Tx, header: Header, ids: list[str], elsewhere: list[str]) -> None:
    """`elsewhere` has the ids that may end in the position of a stored message."""
    used = placed_ids(tx, header, elsewhere).union(listed_positions(tx, header, ids))
    for id in ids:
        if id in used:
            raise InvalidInput(f"the message id {id!r} is repeated")
        used.add(id)


_checksummed = itemgetter("id", "created_at", "turn_id", "archived", "summary", "body")


def checksum_of(sid: int, values: Values, position: str = "position") -> int:
    return of_message(at_of(sid, values[position]), *_checksummed(values))


def sql_moved(sid: int = 0, archived: int = 0) -> str:
    """A message's checksum once these are added to its sid and its archive number. A wrong one stays wrong."""
    return f"(checksum + {shift(sid, 0, archived)}) % {MODULUS}"


def put_rows(tx: Tx, header: Header, positions: Sequence[int], *columns: Sequence[Any]) -> None:
    """Store messages at free positions, given each column's values, and count them in `header`.

    The columns are id, created_at, turn_id, archived, summary and body. Call `list_ids` before the rows can be read.
    """
    ids, times, turn_ids, archived, summaries, bodies = columns
    keys = list(map(at_of(header.sid).__add__, positions))
    large: Iterable[int | None] = repeat(None)
    if max(map(len, bodies)) > blobs.THRESHOLD:
        large, bodies = zip(*[blobs.columns(tx, body) for body in bodies], strict=True)
    sums = map(of_message, keys, *columns)
    rows = list(zip(keys, ids, times, turn_ids, repeat(header.head), archived, summaries, large, bodies, sums))
    tx.insert_many("messages", _VALUES, list(compress(rows, map(not_, archived))))
    tx.insert_many("archive", _VALUES, list(compress(rows, archived)))
    header.message_count += len(rows)
    header.archived_count += len(rows) - archived.count(0)


def list_ids(tx: Tx, header: Header, positions: Iterable[tuple[str, int]]) -> None:
    """Let messages be found by their ids. One whose id ends in its position can be without this."""
    tx.insert_many("message_ids", "(?, ?, ?, NULL)", [(header.sid, id, position) for id, position in positions])


class _Messages(Table):
    def insert_many(self, tx: Tx, header: Header, rows: list[Values]) -> None:
        """Counts the messages in `header`, which the caller stores. Their positions must be free."""
        listed = [(row["id"], row["position"]) for row in rows if position_in(row["id"]) != row["position"]]
        _require_unused(tx, header, [row["id"] for row in rows], [id for id, _ in listed])
        if rows:
            put_rows(tx, header, [values["position"] for values in rows], *zip(*map(_checksummed, rows), strict=True))
        list_ids(tx, header, listed)

    def delete_some(self, tx: Tx, sid: int, limit: int) -> int:
        low, high = span(sid)
        high = tx.value(NTH.format(""), low, high, limit - 1) or high
        blobs.release_between(tx, low, high)
        return sum(tx.run(f"DELETE FROM {part} WHERE at BETWEEN ? AND ?", low, high) for part in self.parts)

    def is_intact(self, sid: int, page: Page) -> bool:
        sums = tuple(map(of_message, map(at_of(sid).__add__, page["position"]), *_checksummed(page)))
        return sums == page["checksum"] and min(sums) >= 0

    def has_no_fault(self, sid: int, page: Page) -> bool:
        return self.is_intact(sid, page) and are_objects(page["body"]) and self.has_shape(page | {"body": ()})

    def has_no_problems(self, tx: Tx, header: Header, page: Page, stored: Set[str]) -> bool:
        listed = listed_positions(tx, header, page["id"])
        found = tuple([listed.get(id) or position_in(id) for id in page["id"]])
        large = [(key, body) for key, body in zip(page["blob"], page["body"], strict=True) if key is not None]
        return found == page["position"] and all(blobs.hash_of(body) == key for key, body in large)

    def problems(self, tx: Tx, header: Header, values: Values) -> Iterator[tuple[str, str]]:
        listed = tx.value("SELECT position FROM message_ids WHERE sid = ? AND id = ?", header.sid, values["id"])
        if values["position"] != (listed or position_in(values["id"])):
            yield "message_id", f"{self.describe(values)} cannot be found by its id"
        if values["blob"] is not None and blobs.hash_of(values["body"]) != values["blob"]:
            yield "blob", f"the body of {self.describe(values)} is stored under the wrong key"


class _Ids(Table):
    """Only tombstones are exported: a message brings its own entry."""

    def insert_many(self, tx: Tx, header: Header, rows: list[Values]) -> None:
        ids = [values["id"] for values in rows]
        _require_unused(tx, header, ids, ids)
        tx.run_many("INSERT INTO message_ids VALUES (?, ?, NULL, ?)", [(header.sid, id, header.control) for id in ids])


def _fork_messages(table: Table, fork: Fork) -> None:
    """The copies share the large bodies."""
    tx, target = fork.tx, fork.target
    low, high = fork.keys
    copy = (
        "INSERT INTO {0} SELECT at + ?, id, created_at, turn_id, ?, archived, summary, blob, body, "
        f"{sql_moved(sid=target.sid - fork.source.sid)} "
        "FROM {0} WHERE at > ? AND at <= ?"
    )
    offset = at_of(target.sid) - at_of(fork.source.sid)
    active, archived = (tx.run(copy.format(part), offset, target.born, low, high) for part in table.parts)
    for (key,) in tx.rows("SELECT blob FROM history WHERE at > ? AND at <= ? AND blob NOT NULL", low, high):
        blobs.retain(tx, key)
    target.message_count += active + archived
    target.archived_count += archived


def _fork_ids(_: Table, fork: Fork) -> None:
    sql = (
        "INSERT INTO message_ids SELECT ?1, i.id, position, NULL FROM history m CROSS JOIN message_ids i "
        "ON i.sid = ?2 AND i.id = m.id WHERE at > ?3 AND at <= ?4 AND position NOT NULL"
    )
    fork.tx.run(sql, fork.target.sid, fork.source.sid, *fork.keys)


TABLE = register(
    _Messages(
        "history",
        owner="at",
        fork=_fork_messages,
        row=MessageRow,
        parts=("messages", "archive"),
        sequence="position",
        computed={"body": BODY},
        local={"blob": None},
        checksum=checksum_of,
        label="message {id!r}",
        rank=1,
    )
)
IDS = register(
    _Ids(
        "message_ids",
        owner="sid",
        fork=_fork_ids,
        row=RemovedRow,
        key="id",
        stamp="removed",
        exported="position IS NULL",
        problem="message_id",
        rank=2,
    )
)
# The log that refreshes caches.
register(Table("edits", owner="at, sid", fork=None))
