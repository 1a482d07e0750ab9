"""Bringing the search index up to date, a short transaction at a time."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tlstore.model.header import Header
from tlstore.search import erasing, long_text, stale, table
from tlstore.search.stale import IndexDatabase
from tlstore.search.table import Entry, Mark
from tlstore.search.text import Document, document
from tlstore.search.vocabulary import PackedRun
from tlstore.storage.engine import residue
from tlstore.storage.engine.connection import Tx, damaged
from tlstore.storage.tables import messages, sessions
from tlstore.storage.tables.keys import MAX_POSITION, at_of

MarkOf = Callable[[Tx, int], Mark | None]
# What one transaction indexes. Each makes a segment, which FTS5 must merge later.
BATCH_ROWS, BATCH_BYTES = 1200, 768 << 10
# Only in a damaged store does the same work keep coming back.
_MOST_TRIES = 20
_MANY_BATCHES = 2


class Step(NamedTuple):
    """What takes one session from one mark to the next: keys to erase, and bodies to add."""

    header: Header
    old: Mark | None
    new: Mark
    edited: list[int]
    bodies: list[tuple[int, bytes]]

    def is_last(self) -> bool:
        return self.new == final_mark(self.header)


class IndexBatch(NamedTuple):
    """Steps that bring the index to a revision, which is the store's latest if `last`."""

    steps: list[Step]
    revision: int
    last: bool

    def texts(self) -> list[Document]:
        return [document(at, raw) for step in self.steps for at, raw in step.bodies]


def final_mark(header: Header) -> Mark:
    return Mark(header.born, header.head, MAX_POSITION, header.last_position)


def next_step(tx: Tx, header: Header, old: Mark | None) -> Step:
    """Edits to what is indexed come first, then new messages."""
    final, base = final_mark(header), at_of(header.sid)
    mark = old if old is not None and old.born == header.born else final._replace(position=0)
    edited, bodies, size = list[int](), list[tuple[int, bytes]](), 0
    if mark[:3] != final[:3] and (edits := table.edits_after(tx, header.sid, mark)):
        for revision, position in edits:
            mark = mark._replace(head=revision, edit=position)
            if position <= mark.position:
                edited.append(base + position)
                bodies += (found := messages.bodies(tx, base + position - 1, base + position))
                size += sum(len(raw or b"") for _, raw in found)
                if size >= BATCH_BYTES // 12 or len(edited) >= BATCH_ROWS // 12:
                    break
        return Step(header, old, mark, edited, bodies)
    bodies = messages.bodies(tx, base + mark.position, base + header.last_position, BATCH_ROWS, BATCH_BYTES)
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


def _plan(tx: Tx) -> tuple[int, IndexBatch] | None:
    """The index's revision and the next batch, or None if there is no index of this version."""
    return None if (start := table.revision(tx)) is None else (start, next_batch(tx, start, table.mark_of))


def _apply(start: int, batch: IndexBatch, entries: list[Entry], runs: list[PackedRun] | None, tx: Tx) -> bool:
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
    edited = {at for step in batch.steps for at in step.edited}
    unchanged = {entry.at for entry in entries if entry.at in edited and table.holds(tx, entry)}
    erasing.erase(tx, list(edited - unchanged), {})
    for step in batch.steps:
        table.set_mark(tx, step.header.sid, step.new)
    table.add(tx, [entry for entry in entries if entry.at not in unchanged], None if unchanged else runs)
    table.advance(tx, batch.revision)
    return True


def is_caught_up(tx: Tx) -> bool:
    return table.revision(tx) == sessions.latest_revision(tx)


def catch_up(database: IndexDatabase, timeout: float | None = None) -> None:
    """Create or replace the index if need be, and add every change so far. `timeout` bounds each wait for the lock."""
    if database.read(is_caught_up):
        return
    stale.erase_stale(database, timeout, thorough=False)
    tries = Counter[int]()
    while True:
        plan = database.read(_plan)
        work = hash(plan and (plan[0], *((step.header.revision, step.old) for step in plan[1].steps)))
        tries[work] += 1
        if tries[work] > _MOST_TRIES:
            raise damaged(database.path, "the search index cannot catch up with the messages")
        if plan is None:
            stale.erase_stale(database, timeout, thorough=False)
            stale.write(database, timeout, table.create)
            continue
        start, batch = plan
        if any(step.old is not None and step.old.born != step.header.born for step in batch.steps):
            stale.erase_stale(database, timeout, thorough=True)  # A new session has a deleted one's number.
            continue
        entries = [long_text.entry(each) for each in batch.texts()]
        runs = database.read(partial(table.own_runs, entries))
        if stale.write(database, timeout, partial(_apply, start, batch, entries, runs)) and batch.last:
            break
    # Merging frees pages as it goes, which would leave a large index a third larger than what it holds.
    while len(tries) > _MANY_BATCHES and database.read(residue.free_pages):
        stale.write(database, timeout, residue.return_space)
