"""The `drafts` table: the streamed text of open turns, a row for each chunk."""

from tlstore.errors import InvalidInput
from tlstore.model.header import Header
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import turns
from tlstore.storage.tables.keys import MAX_POSITION
from tlstore.storage.tables.registry import RowKey, Table, Values, register
from tlstore.storage.tables.shapes import Name, Row, Text


class DraftRow(Row, tag="draft"):
    turn_id: Name
    text: Text


class _Drafts(Table):
    """A row is a whole draft under the key of its first chunk, because a secret may straddle two chunks."""

    def insert(self, tx: Tx, header: Header, values: Values) -> None:
        if turns.find(tx, header, values["turn_id"]) is not None:
            raise InvalidInput(f"turn {values['turn_id']!r} has ended, and cannot have a draft")
        # Later chunks are numbered by revision, and must sort after these.
        last = tx.value("SELECT max(sequence) FROM drafts WHERE sid = ?", header.sid) or -MAX_POSITION
        super().insert(tx, header, values | {"sequence": last + 1})
        header.drafting = 1

    def rewrite(self, tx: Tx, header: Header | None, key: RowKey, changes: Values) -> None:
        assert header is not None
        tx.run("DELETE FROM drafts WHERE sid = ? AND sequence > ? AND turn_id = ?", header.sid, *key)
        super().rewrite(tx, header, key, changes)


_WHOLE_DRAFTS = (
    "(SELECT sid, turn_id, min(sequence) AS sequence, group_concat(text, '' ORDER BY sequence) AS text "
    "FROM drafts GROUP BY sid, turn_id)"
)

register(
    _Drafts(
        "drafts",
        owner="sid",
        fork=None,
        row=DraftRow,
        key="sequence, turn_id",
        source=_WHOLE_DRAFTS,
        label="the draft of turn {turn_id!r}",
        problem="draft",
        rank=8,
    )
)


def append(tx: Tx, header: Header, turn_id: str, text: str) -> None:
    tx.run("INSERT INTO drafts VALUES (?, ?, ?, ?)", header.sid, turn_id, header.revision, text)


def first_chunk(tx: Tx, header: Header, turn_id: str) -> int | None:
    """The number of a draft's first chunk, which changes only when the draft is cleared."""
    first: int | None = tx.value("SELECT min(sequence) FROM drafts WHERE sid = ? AND turn_id = ?", header.sid, turn_id)
    return first


def texts(tx: Tx, header: Header) -> dict[str, str]:
    chunks: dict[str, list[str]] = {}
    for turn_id, text in tx.rows("SELECT turn_id, text FROM drafts WHERE sid = ? ORDER BY sequence", header.sid):
        chunks.setdefault(turn_id, []).append(text)
    return {turn_id: "".join(texts) for turn_id, texts in chunks.items()}


def remove(tx: Tx, header: Header, turn_id: str) -> bool:
    """Remove one turn's draft, and return whether the session has others."""
    tx.run("DELETE FROM drafts WHERE sid = ? AND turn_id = ?", header.sid, turn_id)
    return tx.value("SELECT 1 FROM drafts WHERE sid = ? LIMIT 1", header.sid) is not None
