"""Bringing the search index up to date, a short transaction at a time."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from tlstore.model.codec import decode
from tlstore.model.header import Header
from tlstore.search import erasing, table, text
from tlstore.search.table import Mark
from tlstore.storage.engine.connection import DamageError, Tx
from tlstore.storage.engine.database import Database
from tlstore.storage.tables import messages, sessions
from tlstore.storage.tables.keys import MAX_POSITION, at_of
from tlstore.storage.tables.messages import BATCH_BYTES, BATCH_ROWS

T = TypeVar("T")
MarkOf = Callable[[Tx, int], Mark | None]


class Step(NamedTuple):
    """What takes one session from one mark to the next: keys to erase, and bodies to add."""

    header: Header
    old: Mark | None
    new: Mark
    stale: list[int]
    bodies: list[tuple[int, bytes]]

    def is_last(self) -> bool:
        return self.new == final_mark(self.header)


class IndexBatch(NamedTuple):
    """Steps that bring the index to a revision, which is the store's latest if `last`."""

    steps: list[Step]
    revision: int
    last: bool

    def texts(self) -> list[tuple[int, str]]:
        return [(at, indexed_text(raw)) for step in self.steps for at, raw in step.bodies]


def indexed_text(raw: bytes) -> str:
    """The text of a stored body. A damaged one has none, so that it hides no other message."""
    try:
        body = decode(raw)
    except (ValueError, TypeError, RecursionError):
        return ""
    return text.fold(text.visible_text(body)) if isinstance(body, dict) else ""


def final_mark(header: Header) -> Mark:
    return Mark(header.born, header.head, MAX_POSITION, header.last_position)


def next_step(tx: Tx, header: Header, old: Mark | None) -> Step:
    """Edits to what is indexed come first, then new messages."""
    final, base = final_mark(header), at_of(header.sid)
    mark = old if old is not None and old.born == header.born else final._replace(position=0)
    stale, bodies, size = list[int](), list[tuple[int, bytes]](), 0
    if mark[:3] != final[:3] and (edits := table.edits_after(tx, header.sid, mark)):
        for revision, position in edits:
            mark = mark._replace(head=revision, edit=position)
            if position <= mark.position:
                stale.append(base + position)
                bodies += (found := messages.bodies(tx, base + position - 1, base + position))
                size += sum(len(raw or b"") for _, raw in found)
                if size >= BATCH_BYTES // 4 or len(stale) >= BATCH_ROWS // 4:
                    break
        return Step(header, old, mark, stale, bodies)
    bodies = messages.bodies(tx, base + mark.position, base + header.last_position)
    more = len(bodies) == BATCH_ROWS or sum(len(raw or b"") for _, raw in bodies) >= BATCH_BYTES
    return Step(header, old, final._replace(position=bodies[-1][0] - base) if more else final, [], bodies)


def next_batch(tx: Tx, after: int, mark_of: MarkOf) -> IndexBatch:
    steps, rows, size = list[Step](), 0, 0
    for header in sessions.changed_after(tx, after):
        if rows >= BATCH_ROWS or size >= BATCH_BYTES:
            return IndexBatch(steps, after, False)
        rows += 1
        if (mark := mark_of(tx, header.sid)) != final_mark(header):
            steps.append(step := next_step(tx, header, mark))
            if not step.is_last():
                return IndexBatch(steps, after, False)
            rows += len(step.bodies)
            size += sum(len(raw or b"") for _, raw in step.bodies)
        after = header.revision
    return IndexBatch(steps, sessions.latest_revision(tx), True)


def _plan(tx: Tx) -> tuple[int, list[int], IndexBatch | None] | None:
    """The index's revision, and either deleted sessions to erase or the next batch, if there is anything to do."""
    if (start := table.revision(tx)) is None:
        return None
    if start == sessions.latest_revision(tx):
        return start, [], None
    deleted = tx.value("SELECT 1 FROM deletions WHERE revision > ? LIMIT 1", start)
    orphans = erasing.orphans(tx) if deleted else []
    return start, orphans, None if orphans else next_batch(tx, start, table.mark_of)


def _apply(start: int, batch: IndexBatch, texts: list[tuple[int, str]], tx: Tx) -> bool:
    """Store a batch, unless someone else has, or its text has been deleted or scrubbed since it was read."""
    if not table.has_reached(tx, start):
        return False
    for step in batch.steps:
        now = sessions.find(tx, step.header.id)
        if now is None or now.born != step.header.born:
            return False
        if table.edited_since(tx, now.sid, step.header.head, [at for at, _ in step.bodies]):
            return False
        if table.mark_of(tx, now.sid) != step.old:
            return False
    for step in batch.steps:
        erasing.erase(tx, step.stale)
        table.set_mark(tx, step.header.sid, step.new)
    table.add(tx, texts)
    table.advance(tx, batch.revision)
    return True


def _write(database: Database, timeout: float | None, body: Callable[[Tx], T]) -> T:
    with database.transaction(timeout):
        return database.write(body)


def catch_up(database: Database, timeout: float | None = None) -> None:
    """Create or replace the index if need be, and add every change so far. `timeout` bounds each wait for the lock."""
    while True:
        if (plan := database.read(_plan)) is None:
            _write(database, timeout, table.create)
            continue
        start, orphans, batch = plan
        if orphans:
            _erase_orphans(database, orphans, timeout)
        elif batch is None or (_write(database, timeout, partial(_apply, start, batch, batch.texts())) and batch.last):
            return


def _erase_orphans(database: Database, sids: list[int], timeout: float | None = None, by_merge: bool = False) -> None:
    done = 0
    while batch := sids[done : done + BATCH_ROWS]:
        done += _write(database, timeout, partial(erasing.erase_orphans, sids=batch, by_merge=by_merge))


def remove_deleted_text(database: Database, edits: bool) -> None:
    """Erase the terms of deleted sessions, and with `edits` those of changed messages too."""
    if not database.read(table.exists):
        return
    with suppress(DamageError):
        if database.read(table.revision) is not None:
            orphans = database.read(erasing.orphans)
            _erase_orphans(
                database, orphans, by_merge=database.read(partial(erasing.is_quicker_to_merge, sids=orphans))
            )
            if edits:
                catch_up(database)
            if database.read(erasing.merge_state) != "clean":
                while database.write(erasing.compact):
                    pass
            return
    database.write(table.drop)  # It is damaged or of another version. The next search builds a new one.
