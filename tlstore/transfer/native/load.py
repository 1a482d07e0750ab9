"""Putting a dumped session into a store, whole or not at all."""

from collections.abc import Generator, Iterable, Iterator
from functools import partial
from itertools import groupby, islice, takewhile, zip_longest
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from tlstore._fastmerge import same
from tlstore.errors import Conflict, InvalidInput
from tlstore.model.control import QUESTIONS, wait_in
from tlstore.model.header import Header
from tlstore.scheduling import queue
from tlstore.storage.engine.connection import Tx, decoded
from tlstore.storage.tables import fields, message_rows, registry, sessions, set_aside, state
from tlstore.storage.tables.keys import MAX_POSITION
from tlstore.transaction import staging
from tlstore.transaction.access import Access
from tlstore.transaction.session import SessionTx, finished
from tlstore.transaction.staging import Restart, Staged
from tlstore.transfer.native import dump
from tlstore.transfer.native.dump import Row

# A session's place in the ready queue and its count of runs, which change without `updated_at`.
_SCHEDULE = "woken_at", "ready_at", "epoch", "attempt", "parked", "error", "retry_at", "queued_at"
# What it keeps wherever it goes.
_CARRIED = [name for name in sessions.TABLE.columns if name not in (*_SCHEDULE, "revision", "parent_uuid")]
_COMPARED = {*_CARRIED} - {"framework"}
# How much one transaction loads, and what a row counts for beside its bytes.
_STEP_BYTES, _ROW_BYTES = 1 << 20, 1000


class Restored(NamedTuple):
    """`orphaned` means that the session's parent is not in the store, so that it became a root."""

    outcome: Literal["created", "extended", "unchanged"]
    messages: int
    orphaned: bool


def restore(access: Access, session: dict[str, Any], rows: Iterable[Row]) -> Restored:
    """Store a session from checked and filtered rows, which may be iterated several times.

    Raises `Conflict` if its id is taken, unless by an untouched earlier copy that it only adds to.
    """

    id, given = session["id"], {name: session[name] for name in (*_CARRIED, *_SCHEDULE) if name != "id"}

    def find(tx: Tx) -> tuple[Header | None, Header | None, dict[str, Any]]:
        """The session that has the id, the parent that it would have, and its columns."""
        stored, parent = sessions.find(tx, id), session["parent_id"] and sessions.find(tx, session["parent_id"])
        # A stored root keeps its descendants, which are already rooted at it.
        if not parent or parent.uuid != session["parent_uuid"] or (stored is not None and stored.parent_id is None):
            return stored, None, given | {"parent_id": None}
        return stored, parent, dict(given)

    def compare(tx: Tx) -> int | None:
        """The revision of the earlier copy, 0 if there is none, or None if it is the same."""
        stored, _, columns = find(tx)
        if stored is None:
            return 0
        if _is_same(tx, finished(stored), columns, rows):
            return None
        _require_earlier_copy(tx, stored, columns, rows)
        return stored.revision

    def load(compared: int, staged: Staged) -> Generator[None, None, Restored]:
        yield from _insert(staged, rows)
        tx, (stored, parent, columns) = staged.tx, find(staged.tx)
        if (0 if stored is None else stored.revision) != compared or (stored is not None and stored.run_id is not None):
            raise Restart
        # Revisions of the old store live on in receipts and in callers' hands, so none may be used again.
        tx.revision = max(tx.revision, session["revision"])
        if stored is None:
            _settle(staged.publish(parent, **columns))
            return Restored("created", staged.header.message_count, columns["parent_id"] != session["parent_id"])
        revision, added = tx.next_revision(), staged.header.message_count - stored.message_count
        columns = staged.counters() | columns | {"epoch": max(stored.epoch, columns["epoch"])}
        sessions.renumber(tx, stored, columns.pop("sid"))
        sessions.update(tx, stored, revision=revision, head=revision, control=revision, **columns)
        _settle(SessionTx(access, tx, stored))
        return Restored("extended", added, False)

    def attempt() -> Restored:
        if (compared := access.read(compare)) is None:
            return Restored("unchanged", 0, False)
        restored = staging.build(access, id, partial(load, compared))
        if compared:
            staging.sweep(access.database)
        return restored

    return staging.with_restarts(access, attempt)


def _equal(ours: Iterable[Row], theirs: Iterable[Row]) -> bool:
    return all(one == other for one, other in zip_longest(ours, theirs))


def _is_same(tx: Tx, stored: Header, columns: dict[str, Any], rows: Iterable[Row]) -> bool:
    alike = all(getattr(stored, name) == value for name, value in columns.items() if name in _COMPARED)
    return alike and _equal(islice(dump.rows(tx, stored), 1, None), rows)


def _require_earlier_copy(tx: Tx, stored: Header, columns: dict[str, Any], rows: Iterable[Row]) -> None:
    if (stored.uuid, stored.parent_id) != (columns["uuid"], columns["parent_id"]):
        raise Conflict("the store has another session with this id; delete that one, or import into another store")
    # Only creating a session, or restoring one, leaves these three equal.
    untouched = stored.revision == stored.head == stored.control and stored.run_id is None
    later = stored.updated_at < columns["updated_at"] and stored.last_position <= columns["last_position"]
    kept = takewhile(lambda row: row[0] == "message" and row[1]["position"] <= stored.last_position, rows)
    if not (untouched and later and _equal(message_rows.TABLE.export(tx, stored.sid), kept)):
        raise Conflict("the store's copy of it differs, and was kept; delete that copy to import this one")


def _steps(rows: Iterable[Row]) -> Iterator[list[Row]]:
    step, size = list[Row](), 0
    for row in rows:
        if size > _STEP_BYTES:
            yield step
            step, size = [], 0
        step.append(row)
        size += registry.size_of(row[1]) + _ROW_BYTES
    yield step


def _insert(staged: Staged, rows: Iterable[Row]) -> Generator[None, None, None]:
    tables = {table.kind: table for table in registry.with_rows()}
    staged.header.last_position = MAX_POSITION
    for number, step in enumerate(_steps(rows)):
        if number:
            yield
        for kind, alike in groupby(step, itemgetter(0)):
            tables[kind].insert_many(staged.tx, staged.header, [values for _, values in alike])
    # A line may follow one that comes later in the file.
    for _, values in set_aside.TABLE.scan(staged.tx, staged.header.sid):
        for _, problem in set_aside.TABLE.problems(staged.tx, staged.header, values):
            raise InvalidInput(problem)


def _settle(session: SessionTx) -> None:
    """Bring the header in line with the session's fields."""
    sessions.mark_framework(session.tx, session.header)
    tx, header = session.tx, session.header
    session.check_metadata_size()
    header.holds = 1
    waits = wait_in(fields.holds(tx, header)) is not None
    sessions.update(tx, header, holds=len(fields.items(tx, header, QUESTIONS)) + waits)
    sessions.update(tx, header, last_message_at=sessions.last_message_at(tx, header))
    queue.queue_imported(tx, header)


def restore_state(access: Access, values: list[dict[str, Any]]) -> list[int]:
    """Store the shared values that are absent. Returns the indexes of those that the store has otherwise."""

    def body(tx: Tx) -> list[int]:
        kept = []
        for index, row in enumerate(values):
            stored = state.get(tx, row["namespace"], row["key"], ...)
            if stored is ...:
                state.put(tx, row["namespace"], row["key"], row["value"])
            elif not same(stored, decoded(row["value"], "a shared value")):
                kept.append(index)
        return kept

    return access.write(body)


def has(access: Access, id: str, uuid: str) -> bool:
    header = access.read(lambda tx: sessions.find(tx, id))
    return header is not None and header.uuid == uuid
