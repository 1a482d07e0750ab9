"""Deleting sessions."""

from collections.abc import Callable, Iterator
from functools import partial

from tlstore.control import children
from tlstore.errors import Error
from tlstore.maintenance.purge import purge
from tlstore.model.header import Header
from tlstore.model.limits import check_id
from tlstore.results import Deletion
from tlstore.scheduling import expiry, leases
from tlstore.storage.engine import residue
from tlstore.storage.engine.connection import FAILURES, Tx
from tlstore.storage.tables import sessions
from tlstore.transaction import cached
from tlstore.transaction.access import Access

_BATCH_FAMILIES = 64
_BATCH_MESSAGES = 5000
_FEW_PAGES = 256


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


def _summary(removed: list[Header]) -> Deletion:
    return Deletion([one.id for one in removed], sum(one.message_count for one in removed), [], None)


def in_batches(
    access: Access, ids: list[str], remove: Callable[[Tx, Header], list[Header]], dry_run: bool
) -> Iterator[tuple[int, Deletion]]:
    """Call `remove` on each session that still exists, in short transactions. It returns those that it took.

    After each transaction, yields how many of `ids` are done, and what went.
    """
    waiting = ids[::-1]

    def batch(tx: Tx) -> Deletion:
        removed, size = list[Header](), 0
        for _ in range(_BATCH_FAMILIES):
            if not waiting or size >= _BATCH_MESSAGES:
                break
            if (root := sessions.find(tx, waiting.pop())) is not None:
                removed += (family := remove(tx, root))
                size += sum(member.message_count for member in family)
        return _summary(removed)

    while waiting:
        deletion = access.read(batch) if dry_run else access.write(batch, shared=False)  # It uses up the ids.
        yield len(ids) - len(waiting), deletion


class _CannotShrink(Error):
    """Damage elsewhere in the file, or a full disk, must not keep a session from being deleted."""


def _shrink(tx: Tx) -> None:
    """Cut off a few free pages now. That spares the purge a commit, and they are never written."""
    try:
        if 0 < residue.free_pages(tx) <= _FEW_PAGES:
            residue.return_space(tx)
    except FAILURES as error:
        raise _CannotShrink from error


def delete(
    access: Access, target: str | Header, dry_run: bool = False, check: Callable[[Tx], object] | None = None
) -> Deletion:
    """Delete a session, or one lifetime of it, with its descendants, unless `check` raises in the same transaction."""

    def body(tx: Tx, shrink: bool = False) -> Deletion:
        if check is not None:
            check(tx)
        root = sessions.get_lifetime(tx, target) if isinstance(target, Header) else sessions.find(tx, check_id(target))
        family = [] if root is None else sessions.family(tx, root)
        if (leased := leased_member(access, tx, family)) is not None:
            raise leases.busy(leased)
        if family and not dry_run:
            remove_family(access, tx, family)
            if shrink:
                _shrink(tx)
        return _summary(family)

    if dry_run:
        return access.read(body)
    try:
        deletion = access.write(partial(body, shrink=not access.database.in_transaction()))
    except _CannotShrink:
        deletion = access.write(body)
    if not deletion and access.database.in_transaction():
        return deletion
    return deletion._replace(residue=purge(access.database))
