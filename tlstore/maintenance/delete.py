"""Deleting sessions."""

import time
from datetime import timedelta
from functools import partial

from tlstore.control import children
from tlstore.errors import InvalidInput
from tlstore.maintenance.purge import purge
from tlstore.model.header import Header
from tlstore.model.limits import check_count, check_id, check_key, check_seconds
from tlstore.results import Deletion, Progress
from tlstore.scheduling import leases
from tlstore.storage import inventory
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import sessions
from tlstore.transaction import cached
from tlstore.transaction.access import Access

_BATCH_FAMILIES = 64
_BATCH_MESSAGES = 5000


def _leased(access: Access, family: list[Header]) -> Header | None:
    now = time.time()
    return next((one for one in family if leases.is_leased(one, now) and access.lease_on(one) is None), None)


def _remove(access: Access, tx: Tx, family: list[Header]) -> None:
    tails, lifetimes = access.database.draft_tails, {member.born for member in family}
    for member in family:
        sessions.remove(tx, member)
        cached.evict(access.database.cache, member)
    for key in [key for key in list(tails) if key[0] in lifetimes]:
        tx.on_commit.append(partial(tails.pop, key, None))
    if (parent_id := family[0].parent_id) is not None and (parent := sessions.find(tx, parent_id)) is not None:
        children.wake_if_satisfied(tx, parent)


def _summary(removed: list[Header]) -> Deletion:
    return Deletion([one.id for one in removed], sum(one.message_count for one in removed), [], None)


def delete(access: Access, target: str | Header, dry_run: bool = False) -> Deletion:
    """Delete a session, or one lifetime of it, with its descendants."""

    def body(tx: Tx) -> Deletion:
        root = sessions.get_lifetime(tx, target) if isinstance(target, Header) else sessions.find(tx, check_id(target))
        family = [] if root is None else sessions.family(tx, root)
        if (leased := _leased(access, family)) is not None:
            raise leases.busy(leased)
        if family and not dry_run:
            _remove(access, tx, family)
        return _summary(family)

    if dry_run:
        return access.read(body)
    deletion = access.write(body)
    if not deletion and access.database.in_transaction():
        return deletion
    return deletion._replace(residue=purge(access.database))


def _newest(family: list[Header]) -> int:
    return max(member.revision for member in family)


def _is_pinned(family: list[Header]) -> bool:
    return any(member.pinned for member in family)


def _ranked_roots(access: Access, prefix: str | None, include_pinned: bool) -> list[tuple[int, float, str]]:
    """The last revision, the last change and the root of each family, newest first."""
    found: dict[str, tuple[int, float, str]] = {}

    def page(after: str, tx: Tx) -> str | None:
        ids = inventory.root_ids(tx, prefix or "", after)
        for id in ids:
            family = sessions.family(tx, sessions.get(tx, id))
            if include_pinned or not _is_pinned(family):
                found[id] = _newest(family), max(member.updated_at for member in family), id
        return ids[-1] if ids else None

    after: str | None = ""
    while after is not None:
        after = access.read(partial(page, after))
    return sorted(found.values(), reverse=True)


def prune(
    access: Access,
    older_than: float | timedelta | None,
    keep_last: int | None,
    prefix: str | None,
    include_pinned: bool,
    dry_run: bool,
    progress: Progress | None,
) -> Deletion:
    if older_than is None and keep_last is None and not (prefix is not None and check_key(prefix)):
        raise InvalidInput("prune needs older_than, keep_last or a prefix; keep_last=0 deletes everything")
    age = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
    cutoff = float("inf") if age is None else time.time() - check_seconds(age, "older_than")
    kept = 0 if keep_last is None else check_count(keep_last, "keep_last")
    ranked = _ranked_roots(access, None if prefix is None else check_key(prefix), include_pinned)
    waiting = [(id, revision) for revision, updated_at, id in ranked[kept:] if updated_at <= cutoff]
    total, ids, skipped, count = len(waiting), list[str](), list[str](), 0

    def batch(tx: Tx) -> Deletion:
        removed, size = list[Header](), 0
        for _ in range(_BATCH_FAMILIES):
            if not waiting or size >= _BATCH_MESSAGES:
                break
            id, revision = waiting.pop()
            root = sessions.find(tx, id)
            # A family that has changed since it was chosen is in use, and is no longer among the oldest.
            if root is None or _newest(family := sessions.family(tx, root)) > revision:
                continue
            if _leased(access, family) is not None:
                skipped.extend(member.id for member in family)
                continue
            if not dry_run:
                _remove(access, tx, family)
            removed += family
            size += sum(member.message_count for member in family)
        return _summary(removed)

    try:
        while waiting:
            done = (access.read if dry_run else access.write)(batch)
            ids += done.ids
            count += done.message_count
            if progress is not None:
                progress(total - len(waiting), total)
    except BaseException:
        if ids and not dry_run:
            purge(access.database)
        raise
    if dry_run:
        return Deletion(ids, count, skipped, None)
    if not total:
        access.write(lambda tx: None)  # A read-only store refuses, whatever it holds.
    return Deletion(ids, count, skipped, purge(access.database))
