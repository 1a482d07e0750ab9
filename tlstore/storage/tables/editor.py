"""Changing message rows."""

from typing import NamedTuple

from tlstore.errors import InvalidInput, StorageError
from tlstore.model.header import Header
from tlstore.model.message import Body, Encoded, Message
from tlstore.model.transcript import STRIDE, position_in, positional_ids
from tlstore.storage._checksum import MODULUS, of_message, shift
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import blobs, message_rows, messages, notes, sessions, set_aside, turns
from tlstore.storage.tables.keys import MAX_POSITION, at_of, span
from tlstore.storage.tables.message_rows import sql_moved

_INSERT_ACTIVE = message_rows.INSERT.format("messages")
_MOVE = "INSERT INTO {} SELECT at, id, created_at, turn_id, born, {}, summary, blob, body, {} FROM {} WHERE"
_SET_ID = "INSERT OR REPLACE INTO message_ids VALUES (?, ?, ?, ?)"
_LOG_EDIT = "INSERT OR REPLACE INTO edits VALUES (?, ?, ?)"


class _Stored(NamedTuple):
    """The columns of a row that its `Message` does not give."""

    born: int
    blob: int | None
    body: bytes | None
    checksum: int


def _table(archived: int) -> str:
    return "archive" if archived else "messages"


class Editor:
    """The changes that one operation makes to one transcript, under one revision. End with `finish`.

    `delta` gathers what each changed position holds, for the messages that the caller passed as `Message`.
    `stored` gathers the bodies of the new messages.
    """

    __slots__ = ("_base", "_last_at", "_sealed", "delta", "header", "revision", "stored", "tx")

    def __init__(self, tx: Tx, header: Header) -> None:
        self.tx, self.header = tx, header
        self.revision = tx.next_revision()
        self.delta: dict[int, Message | None] = {}
        self.stored: list[Body] = []
        self._base = at_of(header.sid)
        self._sealed: set[str] = set()
        self._last_at: float | None = None  # the time of the last message, while that is one just appended

    def append(self, entries: list[Encoded], turn_id: str | None = None) -> list[str]:
        """Add messages at the end, and return the ids of those that the policy kept."""
        last, count = self.header.last_position, len(entries)
        self._extend_to(end := last + STRIDE * count)
        return self._put(entries, range(last + STRIDE, end + 1, STRIDE), turn_id, positional_ids(last, count))

    def insert(self, before: int, entries: list[Encoded], after: int = 0, *, reattach: bool = True) -> None:
        """Add messages ahead of whatever is at or after a position, and behind the position `after`.

        With `reattach`, the lines that followed their predecessor now follow them.
        """
        tx, first = self.tx, self._base
        below = "SELECT at FROM history WHERE at > ? AND at < ? ORDER BY at DESC LIMIT 1"
        low = max((tx.value(below, first, first + before) or first) - first, after if after < before else 0)
        # Following messages make way until there is room. Asking for more room as more of them move keeps
        # repeated insertion at one spot from moving the same ones every time.
        moving: list[Message] = []
        for following in messages.scan(tx, self.header, low, page=2):
            high = following.position
            if high - low >= (len(entries) + len(moving) + 1) * min(1 + len(moving), STRIDE // 2):
                break
            moving.append(following)
        else:
            high = self.header.last_position + STRIDE * (len(entries) + len(moving) + 1)
            low = self.header.last_position
            self._extend_to(high - STRIDE)
        slot_end = low - low % STRIDE + STRIDE
        if not moving and low + len(entries) < slot_end < high:
            # A live snapshot may hold a message there that the policy kept off the disk.
            high = slot_end
        step = (high - low) // (len(entries) + len(moving) + 1)
        positions = range(low + step, high, step)
        rows = [self._take(message) for message in moving]
        follows = messages.id_before(tx, self.header, positions[0]) if self.header.branched else None
        ids = self._put(entries, positions[: len(entries)], None, [], logged=True)
        if ids and self.header.branched and reattach:
            # What followed these messages' predecessor keeps its alternatives.
            set_aside.reattach(tx, self.header, follows, ids[-1])
        for message, row, position in zip(moving, rows, positions[len(entries) :], strict=False):
            checksum = (row.checksum + shift(position=position - message.position)) % MODULUS
            self._place(message._with(position=position), row._replace(checksum=checksum))
            tx.run(_SET_ID, self.header.sid, message.id, position, None)

    def replace(self, stored: Message, entry: Encoded) -> None:
        """Give a stored message another body."""
        content, body, raw = entry
        assert content is not None
        self._seal(stored)
        is_sound = messages.is_sound(self.tx, self.header, stored.position)
        blob = self._take(stored).blob
        message = stored._with(content=content)
        if body is None:
            self._forget(stored)
            self.delta[stored.position] = message
        else:
            at, archived, summary = self._base + stored.position, stored._archived, stored._summary
            checksum = of_message(at, stored.id, stored.created_at, stored.turn_id, archived, summary, raw)
            # The new body may derive from the old, as in a scrub, so a damaged message must not come out sound.
            checksum = checksum if is_sound else (checksum + 1) % MODULUS
            self._place(message, _Stored(stored._born, *blobs.columns(self.tx, raw), checksum))
        if blob is not None:
            blobs.release(self.tx, blob)

    def archive(self, active: list[Message], event: int) -> None:
        """Put stored messages under an archive event."""
        keys = [(self._base + message.position,) for message in active]
        move = _MOVE.format("archive", int(event), sql_moved(archived=event), "messages")
        self.tx.run_many(f"{move} at = ?", keys)
        self.tx.run_many("DELETE FROM messages WHERE at = ?", keys)
        self.tx.run_many(_LOG_EDIT, [(at, self.header.sid, self.revision) for (at,) in keys])
        self.delta.update((message.position, message._with(archived=event)) for message in active)
        self.header.archived_count += len(active)

    def archive_before(self, position: int, event: int, limit: int) -> int:
        """Archive up to `limit` of the messages before a position, and return how many. `delta` does not follow."""
        where = "at IN (SELECT at FROM messages WHERE at > ? AND at < ? ORDER BY at LIMIT ?)"
        values = (self._base, self._base + position, limit)
        self.tx.run(f"{_MOVE.format('archive', int(event), sql_moved(archived=event), 'messages')} {where}", *values)
        moved = self._delete_all("messages", where, values)
        self.header.archived_count += moved
        return moved

    def unarchive(self, events: list[int], limit: int) -> int:
        """Take up to `limit` messages out from under archive events, and return how many. `delta` does not follow."""
        # No index leads from an event to its messages, so one scan finds them for all the events.
        among = ", ".join("?" * len(events))
        last = f"SELECT at, archived FROM archive WHERE at BETWEEN ? AND ? AND archived IN ({among})"
        ranges = f"SELECT min(at), max(at), archived FROM ({last} ORDER BY at DESC LIMIT ?) GROUP BY archived"
        where, moved = "at BETWEEN ? AND ? AND archived = ?", 0
        for found in self.tx.rows(ranges, *span(self.header.sid), *events, limit):
            self.tx.run(f"{_MOVE.format('messages', 0, sql_moved(archived=-found[2]), 'archive')} {where}", *found)
            moved += self._delete_all("archive", where, found)
        self.header.archived_count -= moved
        return moved

    def remove_from(self, position: int) -> None:
        """Remove every message from a position on, whose turns the caller has voided. `delta` does not follow."""
        tx, header, self._last_at = self.tx, self.header, None
        where, values = "at BETWEEN ? AND ?", (self._base + position, self._base + MAX_POSITION)
        tombstones = f"INSERT OR REPLACE INTO message_ids SELECT ?, id, NULL, ? FROM history WHERE {where}"
        tx.run(tombstones, header.sid, self.revision, *values)
        blobs.release_between(tx, *values)
        archived = self._delete_all("archive", where, values) if header.archived_count else 0
        header.archived_count -= archived
        header.message_count -= archived + self._delete_all("messages", where, values)

    def _delete_all(self, table: str, where: str, values: tuple[int, ...]) -> int:
        log = f"INSERT OR REPLACE INTO edits SELECT at, ?, ? FROM {table} WHERE {where}"
        self.tx.run(log, self.header.sid, self.revision, *values)
        return self.tx.run(f"DELETE FROM {table} WHERE {where}", *values)

    def remove(self, stored: Message) -> None:
        """Remove a stored message, leaving a tombstone with its id."""
        self.take_out(stored)
        self._forget(stored)

    def take_out(self, stored: Message) -> None:
        """Remove a message that the caller will store elsewhere. Its notes and the lines that follow it stay."""
        self._seal(stored)
        if (blob := self._take(stored).blob) is not None:
            blobs.release(self.tx, blob)

    def leave_tombstones(self, ids: list[str]) -> None:
        """Record that the session has had some messages which are not in its transcript."""
        self.tx.run_many(_SET_ID, [(self.header.sid, id, None, self.revision) for id in ids])

    def finish(self) -> None:
        """Write the header."""
        last_at = self._last_at or sessions.last_message_at(self.tx, self.header)
        sessions.set_head(self.tx, self.header, self.revision, last_at)

    def _extend_to(self, position: int) -> None:
        if position >= MAX_POSITION:
            raise StorageError(f"session {self.header.id!r} has had too many messages; continue in a new one")
        self.header.last_position = position

    def _put(
        self,
        entries: list[Encoded],
        positions: range,
        turn_id: str | None,
        new_ids: list[str],
        logged: bool = False,
    ) -> list[str]:
        tx, header, revision, base = self.tx, self.header, self.revision, self._base
        rows, ids = [], []
        for index, (message, body, raw) in enumerate(entries):
            position = positions[index]
            if message is None:
                id, created_at, summary = new_ids[index], tx.now, 0
            else:
                id, created_at, summary = message.id, message.created_at, message._summary
                if header.branched and set_aside.find(tx, header, id) is not None:
                    raise InvalidInput(
                        f"message {id!r} of session {header.id!r} is set aside; to add an alternative to it, pass "
                        "a dict, such as its to_dict(), and to bring it back, call switch"
                    )
                self.delta[position] = message._with(position=position, born=revision, turn_id=turn_id or "")
                if body is not None and position_in(id) != position:
                    tx.run(_SET_ID, header.sid, id, position, None)
            if body is None:
                continue
            blob, inline = blobs.columns(tx, raw) if len(raw) > blobs.THRESHOLD else (None, raw)
            at = base + position
            checksum = of_message(at, id, created_at, turn_id, 0, summary, raw)
            rows.append((at, id, created_at, turn_id, revision, 0, summary, blob, inline, checksum))
            if logged:
                tx.run(_LOG_EDIT, at, header.sid, revision)
            ids.append(id)
            self.stored.append(body)
        tx.run_many(_INSERT_ACTIVE, rows)
        header.message_count += len(ids)
        self._last_at = rows[-1][2] if rows and not logged else None
        return ids

    def _take(self, stored: Message) -> _Stored:
        """Delete a row, and return what `_place` needs of it."""
        at, self._last_at = self._base + stored.position, None
        source = f"FROM {_table(stored._archived)} WHERE at = ?"
        (row,) = self.tx.rows(f"SELECT born, blob, CAST(body AS BLOB), checksum {source}", at)
        self.tx.run(f"DELETE {source}", at)
        self._log(stored.position, None, stored._archived, -1)
        return _Stored._make(row)

    def _place(self, message: Message, row: _Stored) -> None:
        self.tx.run(
            message_rows.INSERT.format(_table(message._archived)),
            self._base + message.position,
            message.id,
            message.created_at,
            message.turn_id,
            row.born,
            message._archived,
            message._summary,
            row.blob,
            row.body,
            row.checksum,
        )
        self._log(message.position, message, message._archived, 1)

    def _log(self, position: int, message: Message | None, archived: int, change: int) -> None:
        self.tx.run(_LOG_EDIT, self._base + position, self.header.sid, self.revision)
        self.delta[position] = message
        self.header.message_count += change
        self.header.archived_count += change if archived else 0

    def _forget(self, stored: Message) -> None:
        self.tx.run(_SET_ID, self.header.sid, stored.id, None, self.revision)
        notes.remove(self.tx, self.header, [stored.id])
        if self.header.branched:
            set_aside.reattach(
                self.tx, self.header, stored.id, messages.id_before(self.tx, self.header, stored.position)
            )

    def _seal(self, stored: Message) -> None:
        if stored.turn_id is not None and stored.turn_id not in self._sealed:
            self._sealed.add(stored.turn_id)
            turns.seal(self.tx, self.header, stored.turn_id)
