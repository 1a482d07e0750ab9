"""The `inbox` table. A settled row stays, without its message, to recognise a second delivery."""

import math
from typing import Any, Literal, NamedTuple

from tlstore.errors import InvalidInput
from tlstore.model.codec import ERASED_DIGEST
from tlstore.model.control import Loop
from tlstore.model.header import Header
from tlstore.results import LoopCommand
from tlstore.storage.engine.connection import Tx, decoded
from tlstore.storage.tables import sessions
from tlstore.storage.tables.keys import at_of, span, sql_position
from tlstore.storage.tables.registry import Contents, Table, Values, register
from tlstore.storage.tables.shapes import Content, MessageBody, Name, Position, Row, Structure, Time, conform, object_of

INPUT = "input"
LOOP = "loop"

# The `wake` of a child's report that also stands for the end of its parent's wait.
ENDS_WAIT = 2

_COLUMNS = f"id, {sql_position()}, state, wake, delivered_at, digest, body, due_at"
_PENDING = "FROM inbox INDEXED BY inbox_pending WHERE sid = ? AND kind = ? AND state = 'pending'"
_STATES = {INPUT: ("pending", "admitted", "cancelled"), LOOP: ("pending", "applied", "rejected")}


class InboxRow(Row, tag="inbox"):
    kind: Literal["input", "loop"]
    id: Name
    state: Literal["pending", "admitted", "cancelled", "applied", "rejected"]
    wake: Literal[0, 1, 2]
    delivered_at: Time
    digest: bytes
    sequence: Position
    body: MessageBody | None
    due_at: Time | None = None


class _Inbox(Table):
    """The body of a loop item is its command, and then its outcome."""

    def contents_of(self, values: Values) -> Contents:
        return {"id": Content.NAME, "body": Structure({"goal", "reason"})} if values["kind"] == LOOP else self.contents

    def validate(self, values: Values) -> Values:
        row = super().validate(values)
        kind, state = row["kind"], row["state"]
        if state not in _STATES[kind] or (row["body"] is None) != (kind == INPUT and state != "pending"):
            raise InvalidInput("the inbox item's state does not fit its kind or its body")
        if kind == LOOP and state == "pending":
            conform(row["body"], object_of(LoopCommand), "the loop command")
        elif kind == LOOP:
            conform(row["body"].get("loop"), object_of(Loop) | None, "the outcome of the loop command")
        return row


TABLE = register(
    _Inbox(
        "inbox",
        owner="at, sid",
        fork=None,
        row=InboxRow,
        sequence="sequence",
        label="inbox item {id!r}",
        problem="inbox",
        rank=5,
    )
)


class Item(NamedTuple):
    id: str
    sequence: int
    state: str
    wake: int
    delivered_at: float
    digest: bytes
    raw: bytes | None
    due_at: float | None

    def body(self) -> Any:
        return decoded(self.raw or b"null", f"inbox item {self.id!r}")


def find(tx: Tx, header: Header, kind: str, id: str) -> Item | None:
    row = tx.row(f"SELECT {_COLUMNS} FROM inbox WHERE sid = ? AND kind = ? AND id = ?", header.sid, kind, id)
    return None if row is None else Item(*row)


def erase_digests(tx: Tx, header: Header, digests: list[bytes]) -> None:
    """Forget the content of the items that have these digests."""
    sql = f"UPDATE inbox SET digest = ? WHERE at BETWEEN ? AND ? AND digest IN ({', '.join('?' * len(digests))})"
    tx.run(sql, ERASED_DIGEST, *span(header.sid), *digests)


def erase_cancelled_digests(tx: Tx, header: Header) -> None:
    sql = "UPDATE inbox SET digest = ? WHERE at BETWEEN ? AND ? AND state = 'cancelled'"
    tx.run(sql, ERASED_DIGEST, *span(header.sid))


def add(
    tx: Tx, header: Header, kind: str, id: str, wake: bool, digest: bytes, raw: bytes, due_at: float | None = None
) -> Item:
    sessions.touch(tx, header, delivered=header.delivered + 1)
    tx.run(
        "INSERT INTO inbox VALUES (?, ?, ?, ?, 'pending', ?, ?, ?, ?, ?)",
        at_of(header.sid, header.delivered),
        header.sid,
        kind,
        id,
        wake,
        tx.now,
        digest,
        raw,
        due_at,
    )
    return Item(id, header.delivered, "pending", wake, tx.now, digest, raw, due_at)


def pending(tx: Tx, header: Header, kind: str, limit: int = -1, due_by: float = math.inf) -> list[Item]:
    if not header.delivered:
        return []
    sql = f"SELECT {_COLUMNS} {_PENDING} AND (due_at IS NULL OR due_at <= ?) ORDER BY at LIMIT ?"
    return [Item(*row) for row in tx.rows(sql, header.sid, kind, due_by, limit)]


def pending_count(tx: Tx, header: Header, kind: str) -> int:
    return int(tx.value(f"SELECT count(*) {_PENDING}", header.sid, kind))


def has_waking(tx: Tx, header: Header, after: int = 0) -> bool:
    """Whether there is unread waking input after a sequence number, that was not delayed."""
    sql = f"SELECT 1 {_PENDING} AND at > ? AND wake AND due_at IS NULL LIMIT 1"
    return header.delivered > after and tx.value(sql, header.sid, INPUT, at_of(header.sid, after)) is not None


def next_waking(tx: Tx, header: Header, after: int = 0, due_after: float = -math.inf) -> float | None:
    """When the first delayed waking input is due, of that after a sequence number or due after a time."""
    sql = f"SELECT min(due_at) {_PENDING} AND wake AND (at > ? OR due_at > ?)"
    return tx.value(sql, header.sid, INPUT, at_of(header.sid, after), due_after) if header.delivered else None


def has_delayed(tx: Tx, header: Header, now: float) -> bool:
    sql = f"SELECT 1 {_PENDING} AND due_at > ? LIMIT 1"
    return header.delivered > 0 and tx.value(sql, header.sid, INPUT, now) is not None


def delivered_after(tx: Tx, header: Header, sequence: int, due_by: float) -> bool:
    """Whether anything that is due was delivered after a sequence number, whatever has become of it."""
    sql = "SELECT 1 FROM inbox WHERE at > ? AND at <= ? AND (due_at IS NULL OR due_at <= ?) LIMIT 1"
    return tx.value(sql, at_of(header.sid, sequence), at_of(header.sid, header.delivered), due_by) is not None


def mark_ends_wait(tx: Tx, header: Header, item: Item) -> None:
    tx.run("UPDATE inbox SET wake = ? WHERE at = ?", ENDS_WAIT, at_of(header.sid, item.sequence))


def settle(tx: Tx, header: Header, item: Item, state: str, raw: bytes | None = None) -> None:
    tx.run("UPDATE inbox SET state = ?, body = ? WHERE at = ?", state, raw, at_of(header.sid, item.sequence))
