"""The `turns` and `drafts` tables."""

from typing import NamedTuple

from tlstore.model.codec import digest, encode
from tlstore.model.header import Header
from tlstore.model.limits import LARGEST_INTEGER
from tlstore.model.message import Message, shared_body
from tlstore.storage.engine.connection import Tx, decoded
from tlstore.storage.tables import messages
from tlstore.storage.tables.keys import span

# Outcomes that only make a later commit of the turn conflict.
ABORTED = "aborted"
REWOUND = "rewound"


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
    """Those of a turn's messages that are still stored."""
    return [message for id in turn.entry_ids if (message := messages.find(tx, header, id)) is not None]


def digest_of(tx: Tx, header: Header, turn: StoredTurn) -> bytes:
    """The digest of the bodies that a turn was committed with."""
    return turn.digest or digest([shared_body(message) for message in messages_of(tx, header, turn)])


def seal(tx: Tx, header: Header, turn_id: str) -> None:
    """Record a turn's digest before one of its messages changes. Most turns never need one."""
    turn = find(tx, header, turn_id)
    if turn is not None and turn.digest is None and turn.entry_ids:
        put(tx, header, turn_id, turn.outcome, turn.head, turn.entry_ids, digest_of(tx, header, turn))


def void_from(tx: Tx, header: Header, position: int, head: int) -> None:
    """Mark as rewound every turn that has a message at or after a position."""
    low, high = span(header.sid)
    rows = tx.rows("SELECT id, turn_id FROM history WHERE at BETWEEN ? AND ?", low + position, high)
    voided = {turn_id for _, turn_id in rows if turn_id is not None}
    # A message that a checkpoint stored before its turn has no `turn_id`; only that turn, which is sealed, lists it.
    ids = {id for id, _ in rows}
    for turn_id, entries in tx.rows("SELECT id, entries FROM turns WHERE sid = ? AND digest NOT NULL", header.sid):
        if not ids.isdisjoint(decoded(entries, f"turn {turn_id!r} of session {header.id!r}")):
            voided.add(turn_id)
    for turn_id in voided:
        put(tx, header, turn_id, REWOUND, head, [])


def copy(tx: Tx, source: Header, target: Header, before: int) -> None:
    """Copy the turns whose messages all lie before a position."""
    low, high = span(source.sid)
    between = "SELECT turn_id FROM history WHERE at >= ? AND at < ?"
    tx.run(
        "INSERT INTO turns SELECT ?, id, outcome, ?, digest, entries FROM turns "
        f"WHERE sid = ? AND id IN ({between} EXCEPT {between})",
        *(target.sid, target.born, source.sid, low, low + before, low + before, high),
    )
    # As in `void_from`, a sealed turn may list messages that have no `turn_id`.
    for (turn_id,) in tx.rows("SELECT id FROM turns WHERE sid = ? AND digest NOT NULL", source.sid):
        if (turn := find(tx, source, turn_id)) is not None:
            positions = [found for id in turn.entry_ids if (found := messages.position_of(tx, source, id)[0])]
            if positions and max(positions) < before:
                put(tx, target, turn_id, turn.outcome, target.born, turn.entry_ids, turn.digest)


def append_draft(tx: Tx, header: Header, turn_id: str, text: str) -> None:
    tx.run("INSERT INTO drafts VALUES (?, ?, ?, ?)", header.sid, turn_id, header.revision, text)


def drafts(tx: Tx, header: Header) -> dict[str, str]:
    chunks: dict[str, list[str]] = {}
    for turn_id, text in tx.rows("SELECT turn_id, text FROM drafts WHERE sid = ? ORDER BY sequence", header.sid):
        chunks.setdefault(turn_id, []).append(text)
    return {turn_id: "".join(texts) for turn_id, texts in chunks.items()}


def remove_draft(tx: Tx, header: Header, turn_id: str) -> bool:
    """Remove one turn's draft, and return whether the session has others."""
    tx.run("DELETE FROM drafts WHERE sid = ? AND turn_id = ?", header.sid, turn_id)
    return tx.value("SELECT 1 FROM drafts WHERE sid = ? LIMIT 1", header.sid) is not None
