"""Deleting sessions."""

from typing import NamedTuple

from tlstore.model.header import Header
from tlstore.model.limits import check_id
from tlstore.operations import children, leases, reading
from tlstore.operations.access import Access, live_header
from tlstore.storage import sessions
from tlstore.storage.connection import Tx


class Deletion(NamedTuple):
    """The ids of the deleted sessions. It is false if there were none."""

    ids: list[str]

    def __bool__(self) -> bool:
        return bool(self.ids)


def _family(tx: Tx, root: Header) -> list[Header]:
    family = [root]
    for member in family:
        family += [sessions.get(tx, id) for id in sessions.children(tx, member.id)]
    return family


def delete(access: Access, target: str | Header) -> Deletion:
    """Delete a session, or one lifetime of it, with its descendants."""

    def body(tx: Tx) -> Deletion:
        root = live_header(tx, target) if isinstance(target, Header) else sessions.find(tx, check_id(target))
        family = [] if root is None else _family(tx, root)
        for member in family:
            if leases.is_leased(member, tx.now) and access.fence_on(member) is None:
                raise leases.busy(member)
        for member in family:
            sessions.remove(tx, member)
            reading.evict(access.database.cache, member)
        if root is not None and root.parent_id is not None:
            children.wake_if_satisfied(tx, sessions.get(tx, root.parent_id))
        return Deletion([member.id for member in family])

    return access.write(body)
