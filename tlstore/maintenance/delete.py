"""Deleting sessions."""

from functools import partial

from tlstore.control import children
from tlstore.maintenance.purge import purge
from tlstore.model.header import Header
from tlstore.model.limits import check_id
from tlstore.results import Deletion
from tlstore.scheduling import expiry, leases
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import sessions
from tlstore.transaction import cached
from tlstore.transaction.access import Access


def leased_member(access: Access, tx: Tx, family: list[Header]) -> Header | None:
    return next((one for one in family if expiry.is_leased(tx, one) and access.lease_on(one) is None), None)


def remove_family(access: Access, tx: Tx, family: list[Header]) -> None:
    """Remove a session and its descendants, leased or not. The caller purges afterwards."""
    tails, lifetimes = access.database.draft_tails, {member.born for member in family}
    sessions.remove(tx, family)
    for member in family:
        cached.evict(access.database.cache, member)
    for key in [key for key in list(tails) if key[0] in lifetimes]:
        tx.on_commit.append(partial(tails.pop, key, None))
    if (parent_id := family[0].parent_id) is not None and (parent := sessions.find(tx, parent_id)) is not None:
        with sessions.keeping_age(tx, parent):
            children.wake_if_satisfied(tx, parent)


def summary(removed: list[Header]) -> Deletion:
    return Deletion([one.id for one in removed], sum(one.message_count for one in removed), [], None)


def delete(access: Access, target: str | Header, dry_run: bool = False) -> Deletion:
    """Delete a session, or one lifetime of it, with its descendants."""

    def body(tx: Tx) -> Deletion:
        root = sessions.get_lifetime(tx, target) if isinstance(target, Header) else sessions.find(tx, check_id(target))
        family = [] if root is None else sessions.family(tx, root)
        if (leased := leased_member(access, tx, family)) is not None:
            raise leases.busy(leased)
        if family and not dry_run:
            remove_family(access, tx, family)
        return summary(family)

    if dry_run:
        return access.read(body)
    deletion = access.write(body)
    if not deletion and access.database.in_transaction():
        return deletion
    return deletion._replace(residue=purge(access.database))
