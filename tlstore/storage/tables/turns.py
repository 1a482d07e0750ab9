"""The `turns` table."""

from collections.abc import Iterator, Set
from typing import Annotated, Literal, NamedTuple

from tlstore.errors import InvalidInput
from tlstore.model.codec import ERASED_DIGEST, decode, decode_plain, digest, encode
from tlstore.model.header import Header
from tlstore.model.limits import LARGEST_INTEGER
from tlstore.model.message import Message, shared_body
from tlstore.storage.engine.connection import Tx, decoded
from tlstore.storage.tables import messages, set_aside
from tlstore.storage.tables.keys import at_of
from tlstore.storage.tables.registry import Fork, Page, Table, Values, register
from tlstore.storage.tables.shapes import Content, Name, Row

# Outcomes that only make a later commit of the turn conflict.
ABORTED = "aborted"
REWOUND = "rewound"

_SEALED = "FROM turns INDEXED BY turns_sealed WHERE sid = ? AND digest NOT NULL"


class StoredTurn(NamedTuple):
    """`digest` is set once the turn's stored messages may differ from those that were committed."""

    outcome: str
    head: int
    digest: bytes | None
    entry_ids: list[str]


def find(tx: Tx, header: Header, turn_id: str) -> StoredTurn | None:
    row = tx.row("SELECT outcome, head, digest, entries FROM turns WHERE sid = ? AND id = ?", header.sid, turn_id)
    if row is None:
        return None
    outcome, head, fingerprint, entries = row
    return StoredTurn(outcome, head, fingerprint, decoded(entries, f"turn {turn_id!r} of session {header.id!r}"))


def put(
    tx: Tx,
    header: Header,
    turn_id: str,
    outcome: str,
    head: int,
    entry_ids: list[str],
    sealed: bytes | None = None,
) -> None:
    entries = encode(entry_ids, "entry ids", LARGEST_INTEGER)
    tx.run(
        "INSERT OR REPLACE INTO turns VALUES (?, ?, ?, ?, ?, ?)",
        header.sid,
        turn_id,
        outcome,
        head,
        sealed,
        entries,
    )


def messages_of(tx: Tx, header: Header, turn: StoredTurn) -> list[Message]:
    """Those of a turn's messages that are still stored, on any line."""
    return [
        message
        for id in turn.entry_ids
        if (message := messages.find(tx, header, id) or set_aside.message(tx, header, id))
    ]


def digest_of(tx: Tx, header: Header, turn: StoredTurn) -> bytes:
    """The digest of the bodies that a turn was committed with."""
    return turn.digest or digest([shared_body(message) for message in messages_of(tx, header, turn)])


def seal(tx: Tx, header: Header, turn_id: str) -> None:
    """Record a turn's digest before one of its messages changes. Most turns never need one."""
    turn = find(tx, header, turn_id)
    if turn is not None and turn.digest is None and turn.entry_ids:
        put(tx, header, turn_id, turn.outcome, turn.head, turn.entry_ids, digest_of(tx, header, turn))


def erase_digests(tx: Tx, header: Header, changing: list[tuple[str, str | None]]) -> None:
    """Give the turns of these messages, given as (id, turn id), a digest that says nothing of their content."""
    sql = "UPDATE turns SET digest = ? WHERE sid = ? AND id = ?"
    tx.run_many(sql, [(ERASED_DIGEST, header.sid, id) for id in containing(tx, header, changing)])


def has_any(tx: Tx, header: Header) -> bool:
    return tx.value("SELECT 1 FROM turns WHERE sid = ? LIMIT 1", header.sid) is not None


def containing(tx: Tx, header: Header, rows: list[tuple[str, str | None]]) -> set[str]:
    """The turns that have any of some messages, given as (id, turn id)."""
    found = {turn_id for _, turn_id in rows if turn_id is not None}
    # A message that a checkpoint stored before its turn has no `turn_id`; only that turn, which is sealed, lists it.
    if ids := {id for id, turn_id in rows if turn_id is None}:
        for turn_id, entries in tx.rows(f"SELECT id, entries {_SEALED}", header.sid):
            if not ids.isdisjoint(decoded(entries, f"turn {turn_id!r} of session {header.id!r}")):
                found.add(turn_id)
    return found


def outcomes(tx: Tx, header: Header, rows: list[tuple[str, str | None]]) -> dict[str, str]:
    """The outcome of the turn of each message that has one, by the message's id."""
    sql, turn_ids = "SELECT id, outcome FROM turns WHERE sid = ? AND id IN", {turn_id for _, turn_id in rows if turn_id}
    named = dict(tx.rows_among(sql, header.sid, among=list(turn_ids)))
    found = {id: named[turn_id] for id, turn_id in rows if turn_id in named}
    for turn_id in containing(tx, header, [row for row in rows if row[1] is None]):
        if (turn := find(tx, header, turn_id)) is not None:
            found |= dict.fromkeys(turn.entry_ids, turn.outcome)
    return found


def failed_without_messages(tx: Tx, header: Header) -> list[tuple[str, str]]:
    """The id and outcome of each turn that failed or was cancelled and stored nothing, oldest first."""
    sql = "SELECT id, outcome FROM turns WHERE sid = ? AND outcome IN ('error', 'cancelled') AND entries = ?"
    return tx.rows(f"{sql} ORDER BY head, id", header.sid, encode([]))


def void(tx: Tx, header: Header, rows: list[tuple[str, str | None]]) -> None:
    """Mark as rewound every turn that has one of these messages. It keeps its other entries."""
    ids = {id for id, _ in rows}
    for turn_id in containing(tx, header, rows):
        turn = find(tx, header, turn_id)
        left = [] if turn is None else [id for id in turn.entry_ids if id not in ids]
        put(tx, header, turn_id, REWOUND, header.head, left, turn.digest if turn is not None and left else None)


def _fork(_: Table, fork: Fork) -> None:
    """Copy the turns whose messages all lie before the cut."""
    tx, source, target = fork.tx, fork.source, fork.target
    low, high = fork.keys
    in_step = "FROM history WHERE at > ?1 AND at <= ?2 AND turn_id NOT NULL"
    # Turns do not interleave, so only the last one here can run past the cut. One that goes on is left to a later step.
    following = "SELECT turn_id, at FROM history WHERE at > ? AND at < ? ORDER BY at LIMIT 1"
    later = tx.value(following, high, cut := at_of(source.sid, fork.before))
    end = None if later else tx.row(f"SELECT turn_id, at {in_step} ORDER BY at DESC LIMIT 1", low, high)
    last = end and end[0]
    # A turn whose end is set aside stands if the fork has what replaced that end.
    replaced = last if end and tx.row(following, end[1], cut) else None
    sql = (
        "INSERT OR IGNORE INTO turns SELECT ?3, id, outcome, ?4, digest, entries FROM turns "
        f"WHERE sid = ?5 AND id IN (SELECT turn_id {in_step}) AND id != ?6"
    )
    tx.run(sql, low, high, target.sid, target.born, source.sid, later or last)
    # As in `containing`, a sealed turn may list messages that have no `turn_id`.
    sealed = [] if fork.after else tx.rows(f"SELECT id {_SEALED}", source.sid)
    for (turn_id,) in sealed if last is None else [*sealed, (last,)]:
        if (turn := find(tx, source, turn_id)) is not None:
            positions = [found for id in turn.entry_ids if (found := messages.position_of(tx, source, id)[0])]
            if turn_id != replaced:
                positions += [fork.before for id in turn.entry_ids if set_aside.find(tx, source, id)]
            if max(positions, default=fork.before * (turn_id != last)) < fork.before:
                put(tx, target, turn_id, turn.outcome, target.born, turn.entry_ids, turn.digest)


class TurnRow(Row, tag="turn"):
    id: Name
    outcome: Literal["success", "error", "cancelled", "aborted", "rewound"]
    digest: bytes | None
    entries: Annotated[list[str], Content.OWN_JSON]


class _Turns(Table):
    """A turn with no digest lists only stored messages."""

    def insert_many(self, tx: Tx, header: Header, rows: list[Values]) -> None:
        # An export leaves out a damaged message.
        lost = _lost(tx, header, [values["entries"] for values in rows if values["digest"] is None])
        for values in rows:
            if lost and values["digest"] is None:
                values = values | self.encode({"entries": [id for id in decode(values["entries"]) if id not in lost]})
            row = header.sid, values["id"], values["outcome"], header.control, values["digest"], values["entries"]
            if not tx.run("INSERT OR IGNORE INTO turns VALUES (?, ?, ?, ?, ?, ?)", *row):
                raise InvalidInput(f"{self.describe(values)} is repeated")

    def has_no_fault(self, sid: int, page: Page) -> bool:
        try:
            return self.has_shape(page | {"entries": tuple(map(decode_plain, page["entries"]))})
        except (ValueError, TypeError, RecursionError):
            return False

    def has_no_problems(self, tx: Tx, header: Header, page: Page, stored: Set[str]) -> bool:
        pairs = zip(page["entries"], page["digest"], strict=True)
        return not _lost(tx, header, [entries for entries, digest in pairs if digest is None], stored)

    def problems(self, tx: Tx, header: Header, values: Values) -> Iterator[tuple[str, str]]:
        if values["digest"] is None and _lost(tx, header, [values["entries"]]):
            yield "turn", f"{self.describe(values)} has lost a message"


def _lost(tx: Tx, header: Header, entries: list[bytes], stored: Set[str] = frozenset()) -> set[str]:
    """The ids in some turns' entries that have no message."""
    ids = [id for raw in entries for id in decode(raw) if id not in stored]
    return set(ids) - messages.stored_among(tx, header, ids)


TABLE = register(
    _Turns(
        "turns",
        owner="sid",
        fork=_fork,
        row=TurnRow,
        key="id",
        stamp="head",
        label="turn {id!r}",
        problem="turn",
        rank=3,
    )
)
