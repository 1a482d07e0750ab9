"""The `inbox` table. A settled row stays, without its message, to recognise a second delivery."""

from typing import Any, Literal, NamedTuple

from tlstore.errors import InvalidInput
from tlstore.model.codec import ERASED_DIGEST
from tlstore.model.control import Loop
from tlstore.model.header import Header
from tlstore.storage.engine.connection import Tx, decoded
from tlstore.storage.tables import sessions
from tlstore.storage.tables.keys import at_of, span, sql_position
from tlstore.storage.tables.registry import Contents, Table, Values, register
from tlstore.storage.tables.shapes import Content, MessageBody, Name, Position, Row, Structure, Time, conform, object_of

INPUT = "input"
LOOP = "loop"

# The `wake` of a child's report that also stands for the end of its parent's wait.
ENDS_WAIT = 2

_COLUMNS = f"id, {sql_position()}, state, wake, delivered_at, digest, body"
_PENDING = "FROM inbox INDEXED BY inbox_pending WHERE sid = ? AND kind = ? AND state = 'pending'"
_STATES = {INPUT: ("pending", "admitted", "cancelled"), LOOP: ("pending", "applied", "rejected")}
_LOOP = object_of(Loop) | None


class InboxRow(Row, tag="inbox"):
    kind: Literal["input", "loop"]
    id: Name
    state: Literal["pending", "admitted", "cancelled", "applied", "rejected"]
    wake: Literal[0, 1, 2]
    delivered_at: Time
    digest: bytes
    sequence: Position
    body: MessageBody | None


class _Inbox(Table):
    """The body of a loop item is its command, and then its outcome."""

    def contents_of(self, values: Values) -> Contents:
        return {"id": Content.NAME, "body": Structure({"goal", "reason"})} if values["kind"] == LOOP else self.contents

    def validate(self, values: Values) -> Values:
        row = super().validate(values)
        kind, state = row["kind"], row["state"]
        if state not in _STATES[kind] or (row["body"] is None) != (kind == INPUT and state != "pending"):
            raise InvalidInput("the inbox item's state does not fit its kind or its body")
        if kind == LOOP:
            conform(row["body"].get("loop"), _LOOP, "the outcome of the loop command")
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

    def body(self) -> Any:
        return decoded(self.raw or b"null", f"inbox item {self.id!r}")


def find(tx: Tx, header: Header, kind: str, id: str) -> Item | None:
    row = tx.row(f"SELECT {_COLUMNS} FROM inbox WHERE sid = ? AND kind = ? AND id = ?", header.sid, kind, id)
    return None if row is None else Item(*row)


def erase_digests(tx: Tx, header: Header, digests: list[bytes]) -> None:
    """Forget the content of the items that have these digests."""
    sql = f"UPDATE inbox SET digest = ? WHERE at BETWEEN ? AND ? AND digest IN ({', '.join('?' * len(digests))})"
    tx.run(sql, ERASED_DIGEST, *span(header.sid), *digests)


def add(tx: Tx, header: Header, kind: str, id: str, wake: bool, digest: bytes, raw: bytes) -> Item:
    sessions.touch(tx, header, delivered=header.delivered + 1)
    tx.run(
        "INSERT INTO inbox VALUES (?, ?, ?, ?, 'pending', ?, ?, ?, ?)",
        at_of(header.sid, header.delivered),
        header.sid,
        kind,
        id,
        wake,
        tx.now,
        digest,
        raw,
    )
    return Item(id, header.delivered, "pending", wake, tx.now, digest, raw)


def pending(tx: Tx, header: Header, kind: str, limit: int = -1) -> list[Item]:
    if not header.delivered:
        return []
    return [Item(*row) for row in tx.rows(f"SELECT {_COLUMNS} {_PENDING} ORDER BY at LIMIT ?", header.sid, kind, limit)]


def pending_count(tx: Tx, header: Header, kind: str) -> int:
    return int(tx.value(f"SELECT count(*) {_PENDING}", header.sid, kind))


def waking_since(tx: Tx, header: Header, after: int = 0) -> float | None:
    """When the oldest unread waking input after a sequence number arrived."""
    since: float | None = tx.value(
        f"SELECT delivered_at {_PENDING} AND at > ? AND wake ORDER BY at LIMIT 1",
        header.sid,
        INPUT,
        at_of(header.sid, after),
    )
    return since


def mark_ends_wait(tx: Tx, header: Header, item: Item) -> None:
    tx.run("UPDATE inbox SET wake = ? WHERE at = ?", ENDS_WAIT, at_of(header.sid, item.sequence))


def settle(tx: Tx, header: Header, item: Item, state: str, raw: bytes | None = None) -> None:
    tx.run("UPDATE inbox SET state = ?, body = ? WHERE at = ?", state, raw, at_of(header.sid, item.sequence))
