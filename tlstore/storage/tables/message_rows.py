"""The registry's entries for the tables of a transcript. `messages.py` reads them, and `editor.py` changes them."""

from collections.abc import Iterator, Set
from operator import itemgetter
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

INSERT = "INSERT INTO {} VALUES (?, ?, ?, ?, ?, ?, ?, ?, CAST(? AS TEXT), ?)"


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


class _Messages(Table):
    def insert_many(self, tx: Tx, header: Header, rows: list[Values]) -> None:
        """Counts the messages in `header`, which the caller stores. Their positions must be free."""
        listed = [(header.sid, row["id"], row["position"]) for row in rows if position_in(row["id"]) != row["position"]]
        _require_unused(tx, header, [row["id"] for row in rows], [id for _, id, _ in listed])
        base, active, archive = at_of(header.sid), list[Any](), list[Any]()
        for values in rows:
            id, created_at, turn_id, archived, summary, body = columns = _checksummed(values)
            key = base + values["position"]
            row = key, id, created_at, turn_id, header.head, archived, summary, *blobs.columns(tx, body)
            (archive if archived else active).append((*row, of_message(key, *columns)))
        tx.run_many(INSERT.format("messages"), active)
        tx.run_many(INSERT.format("archive"), archive)
        tx.run_many("INSERT INTO message_ids (sid, id, position) VALUES (?, ?, ?)", listed)
        header.message_count += len(rows)
        header.archived_count += len(archive)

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
