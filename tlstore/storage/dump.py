"""A session's rows in a form that no store's numbering shows through, out and back in."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import apsw

from tlstore.errors import InvalidInput
from tlstore.model.codec import decode, encode
from tlstore.model.header import Header
from tlstore.model.limits import LARGEST_INTEGER
from tlstore.model.transcript import position_in
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import blobs, messages, turns
from tlstore.storage.tables.keys import MAX_POSITION, span

# A kind of row, and its values by name. Stored JSON stays encoded.
Row = tuple[str, dict[str, Any]]

_KEYS_PAGE = 4096
_IN_SPAN = "at BETWEEN ? AND ?"


class _Source(NamedTuple):
    table: str
    scope: str
    key: tuple[str, ...]
    columns: dict[str, str]


def _source(table: str, scope: str, key: str, plain: str, **computed: str) -> _Source:
    return _Source(table, scope, tuple(key.split()), {name: name for name in plain.split()} | computed)


_SEQUENCE = f"at & {MAX_POSITION}"
_SOURCES = {
    "message": _source(
        "history", _IN_SPAN, "at", "id created_at turn_id archived summary", position=_SEQUENCE, body=blobs.BODY
    ),
    "removed": _source("message_ids", "position IS NULL", "id", "id"),
    "turn": _source("turns", "", "id", "id outcome digest entries"),
    "field": _source("fields", "", "rowid", "space key value"),
    "inbox": _source("inbox", _IN_SPAN, "at", "kind id state wake delivered_at digest body", sequence=_SEQUENCE),
    "usage": _source("usage", _IN_SPAN, "at", "key model created_at record", sequence=_SEQUENCE),
    "record": _source("records", "", "space key", "space key value"),
}

# A new table belongs in one of these two.
DUMPED = frozenset(
    {"sessions", "messages", "archive", "blobs", "blob_refs", "drafts", "state"}
    | {source.table for kind, source in _SOURCES.items() if kind != "message"}
)
# The change feed, the log that refreshes caches, and the settings describe a file, not its sessions.
LOCAL = frozenset({"deletions", "edits", "settings"})


def _keys(tx: Tx, header: Header, source: _Source) -> Iterator[tuple[Any, ...]]:
    low, high = span(header.sid)
    if source.scope == _IN_SPAN:
        sql = f"SELECT at FROM {source.table} WHERE at > ? AND at <= ? ORDER BY at LIMIT {_KEYS_PAGE}"
        while page := tx.rows(sql, low, high):
            yield from page
            (low,) = page[-1]
        return
    key = ", ".join(source.key)
    select = f"SELECT {key} FROM {source.table} WHERE sid = ? AND {source.scope or 1}"
    if key == "rowid":
        yield from sorted(tx.rows(select, header.sid))
        return
    order, marks = f"ORDER BY {key} LIMIT {_KEYS_PAGE}", ", ".join("?" * len(source.key))
    page = tx.rows(f"{select} {order}", header.sid)
    while page:
        yield from page
        page = tx.rows(f"{select} AND ({key}) > ({marks}) {order}", header.sid, *page[-1])


def rows(tx: Tx, header: Header) -> Iterator[Row]:
    """Every row of a session, messages first. They are fetched singly, as any one may be huge."""
    for kind, source in _SOURCES.items():
        owner = () if source.key in (("at",), ("rowid",)) else (header.sid,)
        match = " AND ".join(f"{name} = ?" for name in ("sid",) * len(owner) + source.key)
        sql = f"SELECT {', '.join(source.columns.values())} FROM {source.table} m WHERE {match}"
        for key in _keys(tx, header, source):
            for values in tx.rows(sql, *owner, *key):
                yield kind, dict(zip(source.columns, values, strict=True))
    for turn_id, text in turns.drafts(tx, header).items():
        yield "draft", {"turn_id": turn_id, "text": text}


def state_rows(tx: Tx) -> Iterator[Row]:
    after = 0
    while row := tx.row("SELECT rowid, namespace, key, value FROM state WHERE rowid > ? ORDER BY 1 LIMIT 1", after):
        after = row[0]
        yield "state", {"namespace": row[1], "key": row[2], "value": row[3]}


def parents(tx: Tx) -> list[tuple[str, str | None]]:
    """Every session with its parent, oldest change first."""
    return tx.rows("SELECT id, parent_id FROM sessions ORDER BY revision")


_INSERTS = {
    "removed": "message_ids (id, removed, sid)",
    "turn": "turns (id, outcome, digest, entries, head, sid)",
    "field": "fields (space, key, value, revision, sid)",
    "inbox": "inbox (kind, id, state, wake, delivered_at, digest, body, at, sid)",
    "usage": "usage (key, model, created_at, record, at, sid)",
    "record": "records (space, key, value, sid)",
    "draft": "drafts (turn_id, text, sequence, sid)",
}


def clear_all_but_messages(tx: Tx, header: Header) -> None:
    tx.run("DELETE FROM drafts WHERE sid = ?", header.sid)
    for kind, source in _SOURCES.items():
        if kind != "message" and source.scope == _IN_SPAN:
            tx.run(f"DELETE FROM {source.table} WHERE {_IN_SPAN}", *span(header.sid))
        elif kind != "message":
            tx.run(f"DELETE FROM {source.table} WHERE sid = ? AND {source.scope or 1}", header.sid)


class Loader:
    """Puts dumped rows into a session, and counts its messages in the header.

    Every revision in them becomes the session's head.
    """

    def __init__(self, tx: Tx, header: Header) -> None:
        self._tx, self._header = tx, header
        # Later chunks of a draft are numbered by revision, and must sort after these.
        self._draft_sequence = -MAX_POSITION
        self._statements = {}
        for kind, target in _INSERTS.items():
            names = target.partition("(")[2].rstrip(")").split(", ")
            self._statements[kind] = f"INSERT INTO {target} VALUES ({', '.join('?' * len(names))})", names

    def add(self, kind: str, values: dict[str, Any]) -> None:
        """Raises `InvalidInput` if the row repeats another's key."""
        header = self._header
        if kind in ("message", "removed") and messages.position_of(self._tx, header, values["id"]) != (None, 0):
            raise InvalidInput(f"the message id {values['id']!r} is repeated")
        if kind == "draft" and turns.find(self._tx, header, values["turn_id"]) is not None:
            raise InvalidInput(f"turn {values['turn_id']!r} has ended, and cannot have a draft")
        if kind == "turn" and values["digest"] is None:
            values = values | {"entries": self._stored_among(values["entries"])}
        try:
            if kind == "message":
                self._add_message(**values)
                return
            self._draft_sequence += kind == "draft"
            own = {"sid": header.sid, "removed": header.head, "head": header.head, "revision": header.head}
            own |= {"at": (header.sid << 32) + values.get("sequence", 0), "sequence": self._draft_sequence}
            sql, names = self._statements[kind]
            self._tx.run(sql, *(own[name] if name in own else values[name] for name in names))
        except apsw.ConstraintError:
            raise InvalidInput(f"a row of type {kind!r} is repeated") from None

    def _stored_among(self, entries: bytes) -> bytes:
        """A turn with no digest lists only stored messages, and an export leaves out a damaged one."""
        ids = [id for id in decode(entries) if messages.position_of(self._tx, self._header, id)[0] is not None]
        return encode(ids, "entry ids", LARGEST_INTEGER)

    def _add_message(
        self, id: str, created_at: float, turn_id: str | None, archived: int, summary: int, position: int, body: bytes
    ) -> None:
        tx, header = self._tx, self._header
        tx.run(
            f"INSERT INTO {'archive' if archived else 'messages'} "
            "(at, id, created_at, turn_id, born, archived, summary, blob, body) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, CAST(? AS TEXT))",
            *((header.sid << 32) + position, id, created_at, turn_id, header.head, archived, summary),
            *blobs.columns(tx, body),
        )
        if position_in(id) != position:
            tx.run("INSERT INTO message_ids (sid, id, position) VALUES (?, ?, ?)", header.sid, id, position)
        header.message_count += 1
        header.archived_count += bool(archived)
