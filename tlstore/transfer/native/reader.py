"""Reading tlstore's own export."""

from typing import Any

from tlstore.errors import Conflict, InvalidInput, Unsupported
from tlstore.model.control import ARCHIVES
from tlstore.model.policy import PersistencePolicy
from tlstore.model.record_formats import format_of
from tlstore.storage.tables import state
from tlstore.storage.tables.registry import size_of
from tlstore.storage.tables.shapes import Content
from tlstore.transfer.job import Job
from tlstore.transfer.native import load
from tlstore.transfer.native.dump import Row
from tlstore.transfer.native.rows import END, FORMAT, HEADER, SESSION_END, checked_row, storable_row
from tlstore.transfer.spool import BATCH_BYTES, ITEM_OVERHEAD, Spool


def is_export_line(entry: dict[str, Any]) -> bool:
    return entry.get("type") == HEADER or (entry.get("type") == "session" and "last_position" in entry)


def _storable(job: Job, entry: dict[str, Any]) -> dict[str, Any]:
    """The values on a line that has no message body, and so is never dropped."""
    row = storable_row(job.access, *checked_row(entry))
    assert row is not None
    return row[1]


class _Arriving:
    """A session whose rows are checked and set aside, so that the write lock never waits for input."""

    def __init__(self, job: Job, line: int, entry: dict[str, Any]) -> None:
        self._access, self.line = job.access, line
        self.values = _storable(job, entry)
        self.id: str = self.values["id"]
        self.rows, self.count, self.damaged = Spool[Row](), 0, False
        self.position = self._deliveries = 0
        self._archives_used: set[int] = set()
        self._archives_recorded = {0}
        # The messages that the policy drops, each with the last kept before it, and then the others that were removed.
        self._dropped: dict[str, str | None] = {}
        self._last_kept: str | None = None
        self._removed: list[str] | None = []

    def _filtered_record(self, space: str, raw: bytes, policy: PersistencePolicy) -> bytes:
        """Only the adapter that wrote a record can see into it."""
        try:
            cls = format_of(space)
        except ImportError as error:
            raise InvalidInput(f"this store's policy cannot filter the session's records: {error}") from None
        if cls is None:
            raise InvalidInput("this store's policy cannot filter a framework's opaque records; import without one")
        return cls().filtered(space, raw, policy, bool(self._dropped))

    def add(self, entry: dict[str, Any]) -> None:
        self.count += 1
        table, values = checked_row(entry)
        kind = table.kind
        if kind == "message":
            if self._removed is None or not self.position < values["position"] <= self.values["last_position"]:
                raise InvalidInput("the message's position is out of order")
            self.position = values["position"]
            self._archives_used.add(values["archived"])
        elif kind == "field" and values["space"] == ARCHIVES:
            number = values["value"]["number"]
            if values["key"] != str(number) or not 0 < number <= self.values["context_epoch"]:
                raise InvalidInput("the archive event's number does not fit its key or the session's context epoch")
            self._archives_recorded.add(number)
        elif kind == "inbox":
            self._deliveries += 1
            if values["sequence"] != self._deliveries:
                raise InvalidInput("the inbox item's sequence is out of order")
        elif kind == "turn":
            values["entries"] = [id for id in values["entries"] if id not in self._dropped]
        elif kind == "set-aside":
            values["after"] = self._dropped.get(values["after"], values["after"])
        elif kind == "notes" and values["id"] in self._dropped:
            return
        elif table.owner == "store":
            raise InvalidInput("shared state cannot be inside a session")
        elif self._access.policy is not None and Content.BYTES in table.contents.values():
            values["value"] = self._filtered_record(values.get("space", ""), values["value"], self._access.policy)
        if (row := storable_row(self._access, table, values)) is None:
            return
        stored_kind, values = row
        if stored_kind != kind:
            self._dropped[values["id"]] = self._last_kept
        elif kind == "message":
            self._last_kept = values["id"]
        if stored_kind == "removed" and self._removed is not None:
            self._removed.append(values["id"])
            return
        if kind != "message":
            self._end_messages()
        self.rows.add((stored_kind, values), size_of(values))

    def end(self, count: object) -> None:
        """Raises `InvalidInput` unless the rows make a whole session."""
        if self.damaged or count != self.count:
            raise InvalidInput("some of its lines are missing or were refused")
        if self._deliveries != self.values["delivered"] or self._archives_used - self._archives_recorded:
            raise InvalidInput("it refers to inbox items or archive events that it does not have")
        self._end_messages()

    def _end_messages(self) -> None:
        """Put the tombstones where a dump has them, so that a second import compares equal."""
        for id in sorted(self._removed or ()):
            self.rows.add(("removed", {"id": id}), len(id))
        self._removed = None


class ExportReader:
    """Stores a session once its last line has arrived, and only if every line of it was sound."""

    def __init__(self, job: Job) -> None:
        job.flush()
        self._job = job
        self._session: _Arriving | None = None
        self._skipping = False
        self._failed: set[str] = set()
        self._sessions = self._states = self._line = 0
        self._ended = False
        self._state: list[tuple[int, dict[str, Any]]] = []
        self._state_bytes = 0

    def lost(self) -> None:
        if self._session is not None:
            self._session.damaged = True

    def feed(self, line: int, entry: dict[str, Any]) -> None:
        kind, session = entry.get("type"), self._session
        if kind == HEADER:
            if self._line:
                self.finish()
            if entry.get("format") != FORMAT:
                raise Unsupported(f"the export has format {entry.get('format')!r:.20}, not {FORMAT}; upgrade tlstore")
            self._sessions = self._states = 0
        self._line, self._ended = line, kind == END
        if kind == "session":
            self._abandon("its last lines are missing")
            self._sessions += 1
            self._skipping = True
            self._failed.add(str(entry.get("id")))
            self._session, self._skipping = _Arriving(self._job, line, entry), False
        elif kind == SESSION_END:
            self._skipping = False
            if session is not None:
                self._store(session, entry.get("rows"))
        elif kind == END:
            self._abandon("its last lines are missing")
            if (entry.get("sessions"), entry.get("states")) != (self._sessions, self._states):
                raise InvalidInput("the export had more sessions or shared values than this file holds")
        elif session is not None:
            try:
                if not session.damaged:
                    session.add(entry)
            except InvalidInput:
                session.damaged = True
                raise
        elif kind == "state":
            self._add_state(line, entry)
        elif kind != HEADER and not self._skipping:
            self._skipping = True
            raise InvalidInput("the session line that this line and the next belong to is missing")

    def _abandon(self, reason: object) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.rows.close()
            self._job.leave_out(session.line, f"session {session.id!r} was left out: {reason}")

    def _store(self, session: _Arriving, count: object) -> None:
        self._failed.discard(session.id)
        try:
            session.end(count)
            if session.values["parent_id"] in self._failed:
                raise InvalidInput("so was its parent")
            outcome, messages, orphaned = load.restore(self._job.access, session.values, session.rows)
        except (InvalidInput, Conflict) as error:
            # A parent that is in the store, though changed, can still take its children.
            if not load.has(self._job.access, session.id, session.values["uuid"]):
                self._failed.add(session.id)
            self._abandon(error)
            return
        session.rows.close()
        self._session = None
        self._job.stored(session.id, outcome == "created", messages)
        if orphaned:
            reason = f"link from {session.id!r} to its parent {session.values['parent_id']!r}, which is not here"
            self._job.leave_out(session.line, reason, harmless=True)

    def _add_state(self, line: int, entry: dict[str, Any]) -> None:
        self._states += 1
        values = _storable(self._job, entry)
        self._state.append((line, values))
        self._state_bytes += size_of(values) + ITEM_OVERHEAD
        if self._state_bytes > BATCH_BYTES:
            self._store_state()

    def _store_state(self) -> None:
        batch, self._state, self._state_bytes = self._state, [], 0
        for index in load.restore_state(self._job.access, [values for _, values in batch]) if batch else ():
            line, values = batch[index]
            self._job.leave_out(
                line, f"the store has another value for the {state.TABLE.describe(values)}, and kept it"
            )

    def finish(self) -> None:
        self._abandon("its last lines are missing")
        self._store_state()
        if not self._ended:
            self._job.leave_out(self._line, "the export is cut short after this line; export it again")
