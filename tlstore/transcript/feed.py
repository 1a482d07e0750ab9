"""The change feed, which `watch` follows."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tlstore.errors import Conflict
from tlstore.model.limits import check_count, check_id, check_seconds
from tlstore.results import Change
from tlstore.scheduling import polling
from tlstore.scheduling.leases import Fence
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import sessions
from tlstore.transaction.access import Access

_PAGE = 200


class _ChangedOrFenced(NamedTuple):
    """What a run's watcher waits for. Losing the lease must end its wait too."""

    fence: Fence
    after: int
    id: str | None
    uuid: str | None

    def delay(self, tx: Tx) -> float:
        try:
            self.fence.check(tx)
        except Conflict:
            return 0
        return 0 if sessions.changes(tx, self.after, self.id, self.uuid, 1) else math.inf


class Feed:
    """A position in the change feed. It holds nothing open between pages."""

    def __init__(self, access: Access, after: int | None, id: str | None, timeout: float | None) -> None:
        self._access, self._id = access, None if id is None else check_id(id)
        self.timeout = math.inf if timeout is None else check_seconds(timeout, "timeout")
        self._after = access.read(sessions.latest_revision) if after is None else check_count(after, "after")
        header = None if id is None else access.read(lambda tx: sessions.find(tx, id))
        self._uuid = None if header is None else header.uuid

    def topic(self) -> polling.Topic:
        if (lease := self._access.lease) is None:
            return polling.Changes(self._id)
        return _ChangedOrFenced(lease.fence, self._after, self._id, self._uuid)

    def next_page(self) -> list[Change] | None:
        rows = self._access.read(lambda tx: sessions.changes(tx, self._after, self._id, self._uuid, _PAGE))
        if not rows:
            return None
        self._after, self._uuid = rows[-1][0], rows[-1][2]
        return [Change(revision, id, uuid, head, bool(deleted)) for revision, id, uuid, head, deleted in rows]

    def __iter__(self) -> Iterator[Change]:
        while changes := polling.wait_for(self._access.database, self.topic(), self.next_page, self.timeout):
            yield from changes
