"""Deleting old sessions, by `updated_at`."""

import time
from datetime import timedelta
from functools import partial
from typing import NamedTuple

from tlstore.errors import InvalidInput
from tlstore.maintenance.delete import in_batches, leased_member, remove_family
from tlstore.maintenance.purge import purge
from tlstore.model.header import Header
from tlstore.model.limits import check_count, check_flag, check_key, check_seconds
from tlstore.results import Deletion, Progress
from tlstore.scheduling import queue
from tlstore.storage import inventory
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import sessions
from tlstore.transaction.access import Access


class _Family(NamedTuple):
    """Its newest member's time and revision. Families sort by age, and scrubbing cannot reorder equals."""

    updated_at: float
    root_id: str
    revision: int


def _family_of(members: list[Header]) -> _Family:
    return _Family(max(one.updated_at for one in members), members[0].id, max(one.revision for one in members))


def _newest_first(access: Access, prefix: str, include_pinned: bool) -> list[_Family]:
    found: list[_Family] = []

    def page(after: str, tx: Tx) -> str | None:
        ids = inventory.root_ids(tx, prefix, after)
        for id in ids:
            members = sessions.family(tx, sessions.get(tx, id))
            if include_pinned or not any(member.pinned for member in members):
                found.append(_family_of(members))
        return ids[-1] if ids else None

    after: str | None = ""
    while after is not None:
        after = access.read(partial(page, after))
    return sorted(found, reverse=True)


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
    check_flag(include_pinned, "include_pinned")
    ranked = _newest_first(access, "" if prefix is None else check_key(prefix), include_pinned)
    chosen = {family.root_id: family for family in reversed(ranked[kept:]) if family.updated_at <= cutoff}
    ids, skipped, count = list[str](), list[str](), 0

    def remove(tx: Tx, root: Header) -> list[Header]:
        members = sessions.family(tx, root)
        # A family that has changed since it was chosen is in use, and may no longer be among the oldest.
        if _family_of(members).revision > chosen[root.id].revision:
            return []
        expects_work = any(queue.has_future_work(tx, member, time.time()) for member in members)
        if expects_work or leased_member(access, tx, members) is not None:
            skipped.extend(member.id for member in members)
            return []
        if not dry_run:
            remove_family(access, tx, members)
        return members

    try:
        for done, deletion in in_batches(access, list(chosen), remove, dry_run):
            ids += deletion.ids
            count += deletion.message_count
            if progress is not None:
                progress(done, len(chosen))
    except BaseException:
        if ids and not dry_run:
            purge(access.database)
        raise
    if dry_run:
        return Deletion(ids, count, skipped, None)
    if not chosen:
        access.require_writable()
    return Deletion(ids, count, skipped, purge(access.database))
