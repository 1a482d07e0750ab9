"""Erasing an owner: sessions, state, and the names that a delete would leave in the change feed."""

from functools import partial

from tlstore.errors import InvalidInput
from tlstore.maintenance.delete import in_batches, remove_family
from tlstore.maintenance.purge import left_by_restores, listed, purge
from tlstore.maintenance.references import referring_to
from tlstore.maintenance.walk import each_session
from tlstore.model.control import METADATA
from tlstore.model.header import Header
from tlstore.model.limits import check_id
from tlstore.model.where import Where, matches
from tlstore.results import Deletion
from tlstore.storage import inventory
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, sessions, state
from tlstore.storage.tables.messages import BATCH_ROWS
from tlstore.transaction.access import Access


def erase(access: Access, owner: str | None, where: Where | None, dry_run: bool) -> Deletion:
    conditions = access.conditions(where)
    owner = None if owner in (None, "") else check_id(owner, "owner")
    if bool(owner) == bool(conditions):
        raise InvalidInput("erase needs either an owner or a non-empty where, and not both; nothing was erased")
    # It would match nothing, and dropping the slash would turn an empty user name into everyone.
    if owner and owner.endswith("/"):
        raise InvalidInput(f"the owner {owner!r} ends in a slash; give the name without it. Nothing was erased")
    if not dry_run:
        access.require_writable()
    try:
        counts = _erase_sessions(access, owner, conditions, dry_run)
        if owner and not dry_run:
            _erase_state_and_past_ids(access, owner)
    finally:
        unpurged = None if dry_run else purge(access.database)
    survivors = referring_to(access, owner, counts.keys(), pending=dry_run)
    left = [survivors and f"an erased name is still in what was not erased: {listed(survivors)}", unpurged]
    left.append(left_by_restores(access.database))
    return Deletion(list(counts), sum(counts.values()), [], "; ".join(text for text in left if text) or None)


def _is_match(tx: Tx, header: Header, where: Where) -> bool:
    return matches(where, partial(fields.get, tx, header, METADATA))


def _erase_sessions(access: Access, owner: str | None, where: Where, dry_run: bool) -> dict[str, int]:
    """Returns the number of messages of each session that went."""
    counts: dict[str, int] = {}

    def remove(tx: Tx, root: Header) -> list[Header]:
        if not _is_match(tx, root, where):  # It has changed hands since it was chosen.
            return []
        family = sessions.family(tx, root)
        counts.update((member.id, member.message_count) for member in family)
        if not dry_run:
            remove_family(access, tx, family)
            for member in family:
                sessions.blank_deletions(tx, member.id)
        return family

    if owner:
        ids = access.read(lambda tx: inventory.owned_names(tx, "sessions", "id", owner))
    else:
        headers = each_session(access, None)
        ids = sorted(one.id for one in headers if access.read(partial(_is_match, header=one, where=where)))
    for _ in in_batches(access, ids, remove, dry_run):
        pass
    return counts


def _erase_state_and_past_ids(access: Access, owner: str) -> None:
    def blank(ids: list[str], tx: Tx) -> None:
        for id in ids:
            sessions.blank_deletions(tx, id)

    for namespace in access.read(lambda tx: inventory.owned_names(tx, "state", "namespace", owner)):
        while access.write(partial(state.remove_some, namespace=namespace)):
            pass
    past = access.read(lambda tx: inventory.owned_names(tx, "deletions", "id", owner))
    for start in range(0, len(past), BATCH_ROWS):
        access.write(partial(blank, past[start : start + BATCH_ROWS]))
