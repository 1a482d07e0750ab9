"""Reading message rows."""

from collections.abc import Iterator, Sequence
from itertools import chain, takewhile
from typing import Any, NamedTuple

from tlstore._fastmerge import decode_arrays, decode_rows
from tlstore.errors import StorageError
from tlstore.model.codec import decode_lines, decode_plain, decode_stdlib
from tlstore.model.header import Header
from tlstore.model.message import Encoded, Message
from tlstore.model.transcript import STRIDE, position_in
from tlstore.storage._checksum import of_message
from tlstore.storage.engine.connection import DamageError, Tx, damaged
from tlstore.storage.tables import blobs
from tlstore.storage.tables.blobs import BODY
from tlstore.storage.tables.keys import MAX_POSITION, at_of, position_at, span, sql_beyond, sql_position

_BODY_ONLY = f"{sql_position()}, {BODY}, summary"
_WHOLE = f"{_BODY_ONLY}, archived, born, id, created_at, turn_id"
_AFTER = sql_beyond("at", ">", "?1")
_DECODED_AT_ONCE = 512
_LARGEST_PAGE = 1024

# How much of a transcript one short transaction of maintenance handles.
BATCH_ROWS = 400
BATCH_BYTES = 256 << 10


def _decode(tx: Tx, header: Header, rows: list[Any]) -> list[Message]:
    if len(rows) > _DECODED_AT_ONCE:  # Other threads, such as an event loop's, can run only between native calls.
        pages = (rows[start : start + _DECODED_AT_ONCE] for start in range(0, len(rows), _DECODED_AT_ONCE))
        return list(chain.from_iterable(_decode(tx, header, page) for page in pages))
    try:
        return decode_rows(Message, rows, decode_plain, decode_stdlib)
    except ValueError as error:
        id = tx.value("SELECT id FROM history WHERE at = ?", at_of(header.sid, error.args[0]))
        raise StorageError(
            f"message {id!r} of session {header.id!r} is damaged ({error.__cause__}); run `tlstore check`"
        ) from None


def from_rows(header: Header, rows: list[Any]) -> list[Message]:
    """Messages from another table's rows, which have the columns that `decode_rows` takes."""
    try:
        return decode_rows(Message, rows, decode_plain, decode_stdlib)
    except ValueError as error:
        raise StorageError(
            f"a message of session {header.id!r} is damaged ({error.__cause__}); run `tlstore check`"
        ) from None


def marks_of(message: Message) -> tuple[int, int]:
    """The archive events that cover a message and that it summarises, or 0."""
    return message._archived, message._summary


def with_summary_mark(entry: Encoded, original: Message) -> Encoded:
    """An entry that is stored as the summary that the original was. Encoding drops that mark."""
    return entry._replace(message=original._with(archived=0))


def under_archive(message: Message, event: int) -> Message:
    """The message as it would be under an archive event, or with 0 under none."""
    return message._with(archived=event)


def from_encoded(placed: list[tuple[int, bytes]]) -> list[Message]:
    """Body-only messages from the positions and JSON of rows just written."""
    return decode_rows(Message, [(position, raw, 0) for position, raw in placed], decode_plain, decode_stdlib)


def _select(table: str, columns: str, reverse: bool) -> str:
    query = f"SELECT {columns}{{}} FROM {{}} m WHERE at > ?1 AND at < ?2"
    order = f"{'DESC' if reverse else ''} LIMIT ?3"
    if table != "history":
        return f"{query.format('', table)} ORDER BY at {order}"
    both = " UNION ALL ".join(query.format(", at", part) for part in ("messages", "archive"))
    return f"{both} ORDER BY at {order}"


_AT = {table: f"SELECT {_WHOLE} FROM {table} m WHERE at = ?" for table in ("messages", "history")}
_RANGES = {
    (table, body_only, reverse): _select(table, _BODY_ONLY if body_only else _WHOLE, reverse)
    for table, body_only in (("messages", True), ("messages", False), ("history", False))
    for reverse in (False, True)
}


def between(
    tx: Tx,
    header: Header,
    after: int = 0,
    before: int = MAX_POSITION,
    limit: int = -1,
    *,
    reverse: bool = False,
    active: bool = False,
    body_only: bool = False,
) -> list[Message]:
    """The messages between two positions. `body_only` ones are active, and have only a body and a position."""
    table = "messages" if active or body_only or not header.archived_count else "history"
    base = at_of(header.sid)
    rows = tx.rows(_RANGES[table, body_only, reverse], base + after, base + before, limit)
    if rows and not after < rows[-1][0] < before:
        raise _disordered(tx)
    return _decode(tx, header, rows)


def _disordered(tx: Tx) -> DamageError:
    """The last key of a page is where the next one starts, so one that goes backwards would make a cycle."""
    return damaged(tx.path, "its messages are out of order")


# A page of body-only rows as two runs of JSON. A summary stands as null, as does a body past 32 KiB, which bounds it.
_ARRAYS = (
    f"SELECT {sql_position('max(at)')}, group_concat({sql_position()}, '\n'), "
    f"CAST(group_concat(iif(summary OR {blobs.SIZE} > 32768, 'null', {blobs.TEXT}), '\n') AS BLOB) "
    "FROM messages m WHERE at > ?1 AND at <= coalesce((SELECT at FROM messages WHERE at > ?1 AND at < ?2 "
    "LIMIT 1 OFFSET ?3 - 1), ?2)"
)
# A larger page's buffers would come fresh from the system each time, at a page fault for every 4 KiB.
_ARRAYS_PAGE = 128
# Each page that another thread fetches costs two wake-ups.
_PREFETCHED_PAGE = 256
_FEWEST_FOR_ARRAYS = 128
_FEWEST_FOR_PREFETCH = 1500


class _Arrays(NamedTuple):
    after: int
    last: int
    positions: str
    bodies: bytes


def all_body_only(tx: Tx, header: Header) -> list[Message]:
    """`between(body_only=True)` for a whole session. A page fetched as one value costs much less than its rows."""
    if (count := header.message_count - header.archived_count) < _FEWEST_FOR_ARRAYS:
        return between(tx, header, body_only=True)
    # A write needs its cache for the pages that it has changed.
    if count < _FEWEST_FOR_PREFETCH or tx.writing:
        found, gaps = _decode_arrays(_arrays(tx, header, _ARRAYS_PAGE))
    else:
        from tlstore.storage.engine.prefetch import prefetched

        with tx.reading_once(), prefetched(_arrays(tx, header, _PREFETCHED_PAGE)) as pages:
            found, gaps = _decode_arrays(pages)
    for index, after, before in reversed(gaps):
        found[index : index + 1] = between(tx, header, after, before, body_only=True)
    return found


def _arrays(tx: Tx, header: Header, size: int) -> Iterator[_Arrays]:
    after, base = 0, at_of(header.sid)
    while True:
        ((last, positions, bodies),) = tx.rows(_ARRAYS, base + after, base + MAX_POSITION, size)
        if last is None:
            return
        if last <= after:
            raise _disordered(tx)
        yield _Arrays(after, last, positions, bodies)
        after = last


def _decode_arrays(pages: Iterator[_Arrays]) -> tuple[list[Any], list[tuple[int, int, int]]]:
    """Messages, with None for each gap. A gap is its index, and the positions between which its rows lie."""
    found, gaps = list[Any](), list[tuple[int, int, int]]()
    for after, last, positions, bodies in pages:
        try:
            page, left_out = decode_arrays(Message, positions, bodies, decode_lines)
            gaps += [(len(found) + index, position - 1, position + 1) for index, position in left_out]
            found += page
        except (ValueError, TypeError, RecursionError):  # a body that msgspec cannot decode
            gaps.append((len(found), after, last + 1))
            found.append(None)
    return found, gaps


def scan(
    tx: Tx,
    header: Header,
    after: int = 0,
    before: int = MAX_POSITION,
    page: int = 64,
    *,
    reverse: bool = False,
    active: bool = False,
    body_only: bool = False,
) -> Iterator[Message]:
    """`between`, fetched in growing pages as the caller asks for more."""
    while True:
        found = between(tx, header, after, before, page, reverse=reverse, active=active, body_only=body_only)
        yield from found
        if len(found) < page:
            return
        after, before = (after, found[-1].position) if reverse else (found[-1].position, before)
        page = min(page * 2, _LARGEST_PAGE)


def _batch_end(tx: Tx, after: int, through: int, rows: int, most_bytes: int) -> int:
    sizes = f"SELECT at, {blobs.SIZE} FROM history WHERE at > ? AND at <= ?"
    last, total = after, 0
    for key, size in tx.rows(f"{sizes} ORDER BY at LIMIT ?", after, through, rows):
        last, total = key, total + size
        if total >= most_bytes:
            break
    if total and not after < last <= through:
        raise _disordered(tx)
    return last


def batch_end(tx: Tx, header: Header, after: int) -> int | None:
    """The last position of the batch of messages that follows one, or None if no message does."""
    low, high = span(header.sid, after)
    return None if (last := _batch_end(tx, low, high, BATCH_ROWS, BATCH_BYTES)) == low else position_at(last)


def bodies(
    tx: Tx, after: int, through: int, rows: int = BATCH_ROWS, size: int = BATCH_BYTES
) -> list[tuple[int, bytes]]:
    """The next (at, JSON) pairs of a range of keys: up to `rows`, and few enough to have about `size` bytes."""
    last = _batch_end(tx, after, through, rows, size)
    return tx.rows(f"SELECT at, {BODY} FROM history m WHERE {_AFTER} AND at <= ? ORDER BY at", after, last)


NTH = f"SELECT at FROM history WHERE {_AFTER} AND at <= ? ORDER BY at {{}} LIMIT 1 OFFSET ?"


def nth_position(tx: Tx, header: Header, n: int, *, after: int, reverse: bool = False) -> int | None:
    """Of the messages after a position, where the nth from the first, or from the last, is."""
    low, high = span(header.sid, after)
    found = tx.value(NTH.format("DESC" if reverse else ""), low, high, n - 1)
    return None if found is None else position_at(found)


def id_before(tx: Tx, header: Header, position: int) -> str | None:
    """The id of the last message before a position."""
    sql = "SELECT id, at FROM history WHERE at > ? AND at < ? ORDER BY at DESC LIMIT 1"
    id: str | None = tx.value(sql, at_of(header.sid), at_of(header.sid, position))
    return id


def ids_from(tx: Tx, header: Header, position: int) -> list[tuple[str, str | None]]:
    """The id and the turn of each message from a position on."""
    low, high = span(header.sid, position)
    return tx.rows("SELECT id, turn_id FROM history WHERE at BETWEEN ? AND ?", low, high)


def outline(tx: Tx, header: Header) -> dict[str, bool]:
    """The id of each message, in order, and whether it is a summary."""
    rows = tx.rows("SELECT id, summary, at FROM history WHERE at BETWEEN ? AND ? ORDER BY at", *span(header.sid))
    return {id: bool(summary) for id, summary, _ in rows}


def tombstones(tx: Tx, header: Header) -> set[str]:
    """The ids of the messages that were removed or set aside."""
    return {id for (id,) in tx.rows("SELECT id FROM message_ids WHERE sid = ? AND position IS NULL", header.sid)}


def archived_under(tx: Tx, header: Header, event: int, before: int) -> list[str]:
    sql = "SELECT id FROM archive WHERE at > ? AND at < ? AND archived = ?"
    return [id for (id,) in tx.rows(sql, at_of(header.sid), at_of(header.sid, before), event)]


def size_of_last(tx: Tx, header: Header, count: int) -> float:
    """How many bytes the bodies of the last active messages take."""
    sizes = f"SELECT {blobs.SIZE} AS size FROM messages WHERE at BETWEEN ? AND ? ORDER BY at DESC LIMIT ?"
    return float(tx.value(f"SELECT total(size) FROM ({sizes})", *span(header.sid), count))


def count_from(tx: Tx, header: Header, position: int) -> int:
    low, high = span(header.sid, position)
    return int(tx.value("SELECT count(*) FROM history WHERE at BETWEEN ? AND ?", low, high))


def forget_edits(tx: Tx, header: Header) -> None:
    """Empty the log of a session that no cache has seen."""
    tx.run("DELETE FROM edits WHERE at BETWEEN ? AND ?", *span(header.sid))


def at(tx: Tx, header: Header, position: int) -> Message | None:
    rows = tx.rows(_AT["history" if header.archived_count else "messages"], at_of(header.sid, position))
    return _decode(tx, header, rows)[0] if rows else None


def is_sound(tx: Tx, header: Header, position: int) -> bool:
    """Whether a stored message matches its checksum."""
    sql = f"SELECT checksum, at, id, created_at, turn_id, archived, summary, {BODY} FROM history m WHERE at = ?"
    ((checksum, *columns),) = tx.rows(sql, at_of(header.sid, position))
    return bool(0 <= of_message(*columns) == checksum)


def position_of(tx: Tx, header: Header, id: str) -> tuple[int | None, int]:
    """Where a message is, or else the revision that removed it: 0 if it was never stored."""
    row = tx.row("SELECT position, removed FROM message_ids WHERE sid = ? AND id = ?", header.sid, id)
    if row is not None and row[0] is not None:
        return row[0], 0
    # Even with a tombstone: a message that comes back to the position in its id writes no index entry.
    position = position_in(id)
    if 0 < position <= header.last_position:
        stored = tx.value("SELECT id FROM history WHERE at = ?", at_of(header.sid, position))
        if stored == id:
            return position, 0
    return None, 0 if row is None else row[1]


def has(tx: Tx, header: Header, id: str) -> bool:
    """Whether a message is in the transcript, archived or not."""
    return position_of(tx, header, id)[0] is not None


def listed_positions(tx: Tx, header: Header, ids: Sequence[str]) -> dict[str, int | None]:
    """What `message_ids` has of some ids: a position, or None for a tombstone."""
    if tx.value("SELECT 1 FROM message_ids WHERE sid = ? LIMIT 1", header.sid) is None:
        return {}
    return dict(tx.rows_among("SELECT id, position FROM message_ids WHERE sid = ? AND id IN", header.sid, among=ids))


def placed_ids(tx: Tx, header: Header, ids: Sequence[str]) -> set[str]:
    """Those of some ids whose message is at a position that one of them ends in."""
    base, last, found = at_of(header.sid), header.last_position, set[str]()
    for part in "messages", "archive":
        keys = [base + position for position in map(position_in, ids) if 0 < position <= last]
        there = set(chain.from_iterable(tx.rows_among(f"SELECT id FROM {part} WHERE at IN", among=keys)))
        found |= there.intersection(ids)
        ids = list(set(ids) - there)
    return found


def stored_among(tx: Tx, header: Header, ids: Sequence[str]) -> set[str]:
    """Those of some ids that have a message. For many, it is much quicker than `position_of`."""
    found = placed_ids(tx, header, ids)
    listed = listed_positions(tx, header, list(set(ids) - found))
    return found.union(id for id, position in listed.items() if position is not None)


def find(tx: Tx, header: Header, id: str) -> Message | None:
    position = position_of(tx, header, id)[0]
    return None if position is None else at(tx, header, position)


def edited_positions(tx: Tx, header: Header, head: int, last_position: int = MAX_POSITION) -> list[int]:
    """The positions, up to one, that have been changed since a revision by anything but an append."""
    sql = f"SELECT {sql_position()} FROM edits INDEXED BY edits_by_revision WHERE sid = ? AND revision > ?"
    return [position for (position,) in tx.rows(sql, header.sid, head) if position <= last_position]


def added_since(tx: Tx, header: Header, head: int) -> Iterator[Message]:
    """The messages at the end of the transcript that were stored after a revision, newest first."""
    return takewhile(lambda message: message._born > head, scan(tx, header, page=4, reverse=True))


def delta(
    tx: Tx, header: Header, head: int, last_position: int, *, body_only: bool = False
) -> dict[int, Message | None]:
    """What has changed since the transcript had this head and ended at this position."""
    if head == header.head:
        return {}
    changed: dict[int, Message | None] = dict.fromkeys(edited_positions(tx, header, head, last_position))
    found = between(tx, header, last_position, body_only=body_only)
    for first, last in _runs(sorted(changed)):
        found += between(tx, header, first - 1, last + 1, body_only=body_only)
    for message in found:
        if message.position > last_position or message.position in changed:
            changed[message.position] = message
    return changed


def _runs(positions: list[int]) -> Iterator[tuple[int, int]]:
    """Group nearby positions, so that a large archive is fetched as one range."""
    start = 0
    for index, position in enumerate(positions):
        if index + 1 == len(positions) or positions[index + 1] - position > 4 * STRIDE:
            yield positions[start], position
            start = index + 1
