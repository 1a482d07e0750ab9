"""Storing a `Tree` in short transactions, so that doing it again ends as doing it once would."""

from collections.abc import Generator
from functools import partial
from itertools import islice
from typing import Any

from tlstore.errors import Conflict, InvalidInput
from tlstore.model.codec import digest
from tlstore.model.control import IMPORTED, METADATA
from tlstore.model.limits import TITLE_CHARACTERS, check_id
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import messages, sessions, usage
from tlstore.transaction import rewinding, staging
from tlstore.transaction.session import SessionTx, Unfinished
from tlstore.transaction.staging import Restart, Staged
from tlstore.transfer.foreign import ingest
from tlstore.transfer.foreign.arranging import Arrangement, Steps
from tlstore.transfer.foreign.loading import Load
from tlstore.transfer.foreign.tree import Spent, Tree, model_name
from tlstore.transfer.job import Job
from tlstore.transfer.spool import ITEM_OVERHEAD

# The metadata key that names the session that one was forked from.
FORKED_FROM = "forked_from"
# The field that describes the source as it was at the last whole import.
_SOURCE = "source"
_ATTEMPTS = 10
_USAGE_STEP = 200
# How much one transaction writes. Ids are random, so in a large session each message also dirties an index page.
_STEP_BYTES = 512 << 10


def store(job: Job, tree: Tree, line: int | None) -> bool:
    """Store a tree, or if it is small and new, defer that. A refusal is reported against a line.

    Returns False if it was refused at once.
    """
    size = tree.bodies.size + ITEM_OVERHEAD * (len(tree.nodes) + len(tree.usage))
    if size < _STEP_BYTES and job.access.read(lambda tx: sessions.find(tx, tree.id)) is None:
        job.defer(line, size, partial(_store, job, tree))
        return True
    job.flush()
    if (reason := _store(job, tree)) is not None:
        job.leave_out(line, reason)
    return reason is None


def _store(job: Job, tree: Tree) -> str | None:
    """Returns why the tree was refused, if it was."""
    try:
        check_id(tree.id)
        for _ in range(_ATTEMPTS):
            try:
                job.access.read(lambda tx: _Import(job, tree, SessionTx.find(job.access, tx, tree.id))).run()
            except Restart:
                continue
            except Unfinished as unfinished:
                rewinding.finish(job.access.database, unfinished.header)
                continue
            return None
        raise Conflict("another program keeps changing it; repeat the import")
    except (Conflict, InvalidInput) as error:
        return f"session {tree.id!r} was left out: {error}"


class _Import:
    """One attempt, from the session as it is now. It raises `Restart` if another writer changes that."""

    def __init__(self, job: Job, tree: Tree, stored: SessionTx | None) -> None:
        self._job, self._tree = job, tree
        self._revision = None if stored is None else stored.header.revision
        self._earlier = None if stored is None else stored.field(IMPORTED, _SOURCE)
        self._may_hold_copies = stored is not None and self._earlier is None
        self._source = [tree.changed_at, len(tree.nodes), digest([tree.leaf and tree.leaf.id, tree.title]).hex()[:8]]
        self._arrangement = Arrangement(tree, stored)
        self._models = [model_name(job.access, model) for model in tree.models]
        self._part = ingest.Part(
            id=tree.id,
            origin=tree.origin,
            parent_id=tree.parent_id,
            numbered=False,
            title=None if tree.title or (stored and stored.header.title) else tree.opening(),
            model=None,
            metadata=tree.metadata,
            started_at=tree.started_at,
            entries=[],
            usage=[],
        )

    def run(self) -> None:
        access, steps = self._job.access, self._steps()
        if self._revision is None:
            load = Load(self._tree, self._arrangement)
            done = self._report(*staging.build(access, self._tree.id, partial(self._create, load, steps)))
        else:
            done = False
        while not done:
            done = self._report(*access.write_once(partial(self._advance, steps)))

    def _report(self, created: list[str], done: bool) -> bool:
        job, tree = self._job, self._tree
        for id in created:
            job.stored(id, True, 0)
        if tree.parent_id is not None:
            job.stored(tree.parent_id, False, 0)
        job.stored(tree.id, False, self._arrangement.added)
        self._arrangement.added = 0
        return done

    def _create(self, load: Load, steps: Steps, staged: Staged) -> Generator[None, None, tuple[list[str], bool]]:
        """Load a new session, and take the first steps in the transaction that publishes it."""
        written = 0
        for size in load.steps(staged):
            if (written := written + size) > _STEP_BYTES:
                written = 0
                yield
        return self._advance(steps, staged.tx, context_epoch=load.marks.last_number, **staged.counters())

    def _advance(self, steps: Steps, tx: Tx, **columns: Any) -> tuple[list[str], bool]:
        """Take one transaction's steps. Returns the sessions that it created, and whether the steps were the last."""
        created: list[str] = []
        session = self._arrangement.session = ingest.open_session(self._job.access, tx, self._part, created, **columns)
        header, is_new = session.header, self._tree.id in created
        if self._revision != (None if is_new else header.revision):
            raise Restart
        if is_new and header.message_count:
            session.check_lease()  # As an edit would have.
        # A session that has no messages may be the stand-in for a parent, with the times of its child.
        updated_at = header.updated_at if header.message_count and not is_new else 0.0
        written, done = 0, True
        for size in steps:
            if (written := written + size) > _STEP_BYTES and self._arrangement.can_commit:
                done = False
                break
        if header.revision != self._revision:
            sessions.update(tx, header, updated_at=max(updated_at, header.created_at, self._tree.changed_at))
        self._revision = header.revision
        return created, done

    def _steps(self) -> Steps:
        arrangement, earlier = self._arrangement, self._earlier
        # A source that has not changed, or an older copy of it, undoes nothing that was done here since.
        if earlier is not None and not arrangement.has_new and self._source[:2] <= earlier[:2]:
            if self._source[:2] < earlier[:2]:
                return
            if self._source == earlier:
                yield from self._count()
                return
        arrangement.require_no_loss(is_whole=earlier is not None)
        self._describe(arrangement.session)
        yield from arrangement.steps()
        yield from self._count()
        arrangement.session.set_field(IMPORTED, _SOURCE, self._source)

    def _describe(self, session: SessionTx) -> None:
        tree, header = self._tree, session.header
        ingest.backdate(session, tree.started_at)
        ingest.describe(session, self._part)
        if tree.title:
            session.rename(session.access.filtered_text(tree.title)[:TITLE_CHARACTERS], generated=True)
        if self._models and header.model in (None, *self._models):
            session.update(model=self._models[-1])

    def _count(self) -> Steps:
        """Make the session's usage what it spent itself, as the source now gives it."""
        tree = self._tree
        for key in tree.not_spent if self._may_hold_copies else ():
            session = self._arrangement.session
            usage.remove(session.tx, session.header, key)
            yield ITEM_OVERHEAD
        remaining = iter(tree.usage)
        while keys := list(islice(remaining, _USAGE_STEP)):
            session = self._arrangement.session
            holders = usage.by_key(session.tx, keys)
            has_removed, new = False, []
            for key in keys:
                spent, is_due = tree.usage[key], True
                if key in holders:
                    is_stale, is_due = self._compare(key, holders[key])
                    has_removed |= is_stale and usage.remove(session.tx, session.header, key)
                if is_due:
                    new.append((key, spent.model, spent.at or tree.dated(None), spent.raw))
            usage.add_many(session.tx, session.header, new)
            if (has_removed or new) and session.header.revision == self._revision:
                session.touch()
            yield 2 * ITEM_OVERHEAD * len(keys)

    def _compare(self, key: str, holders: dict[str, tuple[bytes, float]]) -> tuple[bool, bool]:
        """Whether the session must give up its record under a key, and whether it must store the source's."""
        spent, held = self._tree.usage[key], holders.pop(self._tree.id, None)
        is_copy = any(self._has_counted(id, spent, held is not None) for id in holders)
        is_stale = held is not None and (is_copy or held != (spent.raw, spent.at or held[1]))
        return is_stale, not is_copy and (is_stale or held is None)

    def _has_counted(self, id: str, spent: Spent, is_held: bool) -> bool:
        """Whether the record that another session has under the same key is for the same response."""
        session = self._arrangement.session
        other = SessionTx.get(session.access, session.tx, id)
        if is_held and other.field(IMPORTED, _SOURCE) is None:
            return False  # Both have it from an import that told no copies apart, and the other may yet give it up.
        if spent.message_id is not None:
            return messages.position_of(other.tx, other.header, spent.message_id) != (None, 0)
        return any(each.field(METADATA, FORKED_FROM) is not None for each in (session, other))
