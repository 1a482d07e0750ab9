"""Taking sessions out of a store, row by row. What is damaged is left out, and the rest still makes a session."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from tlstore.model import codec
from tlstore.model.control import ARCHIVES, ArchiveEvent
from tlstore.model.header import Header
from tlstore.model.limits import check_id
from tlstore.results import Problem
from tlstore.storage import inventory
from tlstore.storage.engine.connection import DamageError, Tx
from tlstore.storage.tables import registry, sessions, set_aside, state
from tlstore.storage.tables.registry import Table, Values
from tlstore.transaction.session import finished
from tlstore.transfer.native import reattaching

# The kind of a row, and its exported columns.
Row = tuple[str, Values]


def rows(tx: Tx, header: Header) -> Iterator[Row]:
    """Every exported row of a session, unchecked: its own, then its messages, then the rest."""
    for table in registry.with_rows():
        yield from table.export(tx, header.sid)


def selection(ids: Iterable[str] | None, tx: Tx) -> list[str]:
    """Some sessions with their descendants, or all. Parents come first, and otherwise the oldest change."""
    if ids is None:
        parents = inventory.parents(tx)
    else:
        family = [member for id in ids for member in sessions.family(tx, sessions.get(tx, check_id(id)))]
        parents = {member.id: member.parent_id for member in sorted(family, key=lambda one: one.revision)}
    ordered: list[str] = []
    for first in list(parents):
        line, id = [], first
        while id in parents:
            line.append(id)
            id = parents.pop(id) or ""
        ordered += reversed(line)
    return ordered


def _sound_rows(tx: Tx, table: Table, sid: int, lose: Callable[[str, str], object]) -> Iterator[Values]:
    for page in table.pages(tx, sid, table.exported):
        if table.has_no_fault(sid, page):
            yield from registry.rows_of({name: page[name] for name in table.columns})
            continue
        for values in registry.rows_of(page):
            if fault := table.fault(sid, values):
                lose(*fault)
            else:
                yield {name: values[name] for name in table.columns}


def state_rows(tx: Tx, lost: list[Problem]) -> Iterator[Row]:
    for values in _sound_rows(tx, state.TABLE, 0, lambda kind, text: lost.append(Problem(kind, None, text))):
        yield state.TABLE.kind, values


class SessionDump:
    """A session's sound rows. Once `rows` is exhausted, `own` is a row for the session that agrees with them.

    `lost` names what was left out. Raises `DamageError` if the session's own row is unsound.
    """

    def __init__(self, tx: Tx, header: Header) -> None:
        self._tx, self._header = tx, finished(header)
        self.lost: list[Problem] = []
        self.own = next(_sound_rows(tx, sessions.TABLE, header.sid, self._lose), {})
        if not self.own:
            raise DamageError(f"the header of session {header.id!r} is damaged; run `tlstore recover`")
        self._message_ids: set[str] = set()
        self._turn_ids: set[str] = set()
        self._set_aside_ids: set[str] = set()
        self._position = self._deliveries = 0
        # By archive number: the last message under it, its summary, and whether its event is stored.
        self._archived: dict[int, str] = {}
        self._summaries: dict[int, str] = {}
        self._events: set[int] = set()

    def rows(self) -> Iterator[Row]:
        """Messages first."""
        for table in registry.with_rows():
            if table is not sessions.TABLE:
                named = len(self.lost)
                for values in _sound_rows(self._tx, table, self._header.sid, self._lose):
                    if self._fits(table.kind, values):
                        yield table.kind, values
                    else:
                        self._lose(table.problem, f"{table.describe(values)} contradicts the other rows")
                self._count(table.kind, len(self.lost) - named)
        yield from self._missing_events()
        own = self.own
        own["last_position"] = max(own["last_position"], self._position)
        own["context_epoch"] = max(own["context_epoch"], *self._events, *self._archived, 0)
        own["delivered"] = self._deliveries

    def _lose(self, kind: str, text: str) -> None:
        self.lost.append(Problem(kind, self._header.id, text))

    def _fits(self, kind: str, values: Values) -> bool:
        """Take note of a row, unless it cannot stand beside the earlier ones."""
        if kind == "message":
            if values["id"] in self._message_ids or values["position"] <= self._position:
                return False
            self._message_ids.add(values["id"])
            self._position = values["position"]
            for mark, ids in (("archived", self._archived), ("summary", self._summaries)):
                if values[mark]:
                    ids[values[mark]] = values["id"]
        elif kind == "removed":
            return values["id"] not in self._message_ids
        elif kind == "set-aside":
            if values["id"] in self._message_ids or values["id"] in self._set_aside_ids:
                return False
            self._set_aside_ids.add(values["id"])
            values |= (changed := self._reattached.get(values["number"], {}))
            if changed and values["line"] == values["number"]:
                self._lose("branch", f"where the line of {values['id']!r} forks; it now starts the session")
        elif kind == "turn":
            self._turn_ids.add(values["id"])
        elif kind == "draft":
            return values["turn_id"] not in self._turn_ids
        elif kind == "inbox":
            values["sequence"] = self._deliveries = self._deliveries + 1
        elif kind == "field" and values["space"] == ARCHIVES:
            number = codec.decode(values["value"])["number"]
            if values["key"] != str(number) or not 0 < number < 1 << 32:
                return False
            self._events.add(number)
        return True

    @cached_property
    def _reattached(self) -> dict[int, Values]:
        sound = _sound_rows(self._tx, set_aside.TABLE, self._header.sid, lambda kind, text: None)
        return reattaching.reattached(sound, self._message_ids)

    def _count(self, kind: str, named: int) -> None:
        """Name the rows that the header counts, and that are not there at all."""
        counts: dict[str, tuple[str, Any, int]] = {
            "message": ("messages", self._header.message_count, len(self._message_ids)),
            "inbox": ("inbox items", self._header.delivered, self._deliveries),
        }
        noun, expected, found = counts.get(kind, ("", 0, 0))
        if isinstance(expected, int) and expected > found + named:
            self._lose("counter", f"{expected - found - named:,} of its {expected:,} {noun} cannot be found")

    def _missing_events(self) -> Iterator[Row]:
        """An archived message needs its event, and its marks say nearly all that the event did."""
        for number in sorted(self._archived.keys() - self._events):
            self._lose("archive", f"the time of archive {number}")
            event = ArchiveEvent(number, self._archived[number], self._summaries.get(number), self.own["updated_at"])
            yield "field", {"space": ARCHIVES, "key": str(number), "value": codec.encode(event._asdict())}
