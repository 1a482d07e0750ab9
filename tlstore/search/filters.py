"""What a search asks of a message, besides its words."""

from datetime import datetime
from typing import NamedTuple

from tlstore.model.limits import check_choice, check_id, check_moment
from tlstore.model.where import Where
from tlstore.search.text import ROLES
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import selection, sessions
from tlstore.storage.tables.keys import span, sql_sid
from tlstore.storage.tables.selection import Selection, Sql
from tlstore.transaction.access import Access
from tlstore.transcript.listing import selection_of

_EVERY_SESSION = Selection()


class Filters(NamedTuple):
    """Checked filters, all of which must hold. `role` is as in `text.Document`, and 0 is any."""

    id: str | None
    chosen: Selection
    role: int
    since: float | None
    until: float | None

    def sid(self, tx: Tx) -> int | None:
        """Raises `NotFound`."""
        return None if self.id is None else sessions.get(tx, self.id).sid

    def conditions(self, tx: Tx, at: str, created_at: str) -> list[Sql]:
        """Every filter but the role, on the SQL expressions for a message's key and time."""
        found = []
        if (sid := self.sid(tx)) is not None:
            found.append(Sql(f"{at} BETWEEN ? AND ?", span(sid)))
        if self.chosen != _EVERY_SESSION:
            found.append(selection.includes(tx, self.chosen, sql_sid(at)))
        if self.since is not None:
            found.append(Sql(f"{created_at} >= ?", (self.since,)))
        if self.until is not None:
            found.append(Sql(f"{created_at} < ?", (self.until,)))
        return found


def check_filters(
    access: Access,
    *,
    id: str | None,
    prefix: str | None,
    where: Where | None,
    role: str | None,
    since: float | datetime | None,
    until: float | datetime | None,
) -> Filters:
    if role is not None:
        check_choice(role, ROLES, "role")
    return Filters(
        None if id is None else check_id(id),
        _EVERY_SESSION if prefix is None and where is None else selection_of(access, prefix=prefix, where=where),
        0 if role is None else ROLES.index(role) + 1,
        check_moment(since, "since"),
        check_moment(until, "until"),
    )
