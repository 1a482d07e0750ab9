"""Finding messages by their words."""

from collections.abc import Callable, Iterator
from functools import partial
from heapq import merge
from itertools import islice
from typing import TypeVar

from tlstore.errors import InvalidInput, StorageError, Timeout
from tlstore.model.limits import LARGEST_INTEGER, check_count, check_flag, check_id, shown
from tlstore.model.message import shared_body
from tlstore.model.redaction import redact_text
from tlstore.results import SearchHit
from tlstore.search import index, indexed, paging, scan, table, text
from tlstore.search.filters import Filters
from tlstore.search.paging import Key, Match, Page
from tlstore.search.private import PrivateIndex
from tlstore.search.table import Mark
from tlstore.search.terms import Terms, check_query, terms_of
from tlstore.storage.engine.connection import MEMORY, DamageError, Tx
from tlstore.storage.tables import messages, sessions, set_aside
from tlstore.storage.tables.keys import position_at, sid_of
from tlstore.transaction.access import Access
from tlstore.transaction.session import finished

T = TypeVar("T")

# How long a search waits for the write lock before it does without.
_LOCK_TIMEOUT = 0.5


def find(
    access: Access,
    query: str,
    filters: Filters,
    *,
    partial: bool,
    set_aside: bool,
    per_session: int | None,
    cursor: SearchHit | None,
    limit: int,
) -> list[SearchHit]:
    check_query(query)
    check_count(limit, "limit")
    if per_session is not None:
        check_count(per_session, "per_session", least=1)
    partial, set_aside = check_flag(partial, "partial"), check_flag(set_aside, "set_aside")
    if cursor is not None and not isinstance(cursor, SearchHit):
        raise InvalidInput(f"cursor must be the last hit of the previous page, not {shown(cursor)}")

    def prepare(tx: Tx) -> Terms | None:
        filters.sid(tx)
        return terms_of(tx, query, partial)

    if (terms := access.read(prepare)) is None or not limit:
        return []
    job = _Search(access, terms, filters, set_aside, per_session, cursor is None)
    earlier = [] if cursor is None else paging.given_through(cursor) or job.hits_through(cursor)
    return paging.as_cursors(earlier, job.page(earlier, limit))


def update_index(access: Access) -> None:
    if access.database.in_transaction():
        raise InvalidInput("the search index cannot be updated inside a transaction; move the call after the block")
    _with_index(access, None, lambda _: True)
    access.database.sidecar.is_wanted = _needs_sidecar(access)


def _needs_sidecar(access: Access) -> bool:
    options = access.database.options
    return options.readonly and options.path != MEMORY


def _with_index(access: Access, timeout: float | None, body: Callable[[Tx], T]) -> T:
    """Run `body`, which must not return None, on an index that has every change so far."""
    try:
        if (result := access.read(lambda tx: body(tx) if index.is_caught_up(tx) else None)) is not None:
            return result
    except DamageError:
        if not _needs_sidecar(access):
            raise
    if _needs_sidecar(access):
        return PrivateIndex(access).caught_up(body)
    index.catch_up(access.database, timeout)
    return access.read(body)


class _Search:
    def __init__(
        self, access: Access, terms: Terms, filters: Filters, aside: bool, per_session: int | None, is_first: bool
    ) -> None:
        self.access, self.terms, self.filters, self.aside, self.per_session = access, terms, filters, aside, per_session
        self.is_first = is_first

    def page(self, earlier: list[Key], limit: int) -> list[SearchHit]:
        database = self.access.database

        def from_index(tx: Tx) -> list[SearchHit]:
            return self.hits(tx, earlier, limit, [], use_index=True)

        # A later page does not start a private index, whose ranking differs from the scan's that gave the first.
        is_private = database.sidecar.is_wanted and (self.is_first or database.sidecar.tx is not None)
        if is_private or not (database.options.readonly or database.in_transaction()):
            try:
                return _with_index(self.access, min(_LOCK_TIMEOUT, database.options.timeout), from_index)
            except (Timeout, StorageError):
                pass  # A busy lock, a full disk or a damaged index costs time, never a result.
        try:
            return self.without_writing(self.access.read(table.revision), earlier, limit)
        except DamageError:
            return self.without_writing(None, earlier, limit)

    def hits_through(self, cursor: SearchHit) -> list[Key]:
        """Search from the start again, to place a cursor that does not know what came before it."""
        wanted, count = (check_id(cursor.session_id), check_id(cursor.entry_id, "message id")), 32
        while wanted not in (keys := [hit[:2] for hit in self.page([], count)]):
            if len(keys) < count:
                raise InvalidInput(
                    f"the cursor, message {wanted[1]!r} of session {wanted[0]!r}, is not a hit of this search; "
                    "search again without it"
                )
            count = min(count * 4, LARGEST_INTEGER)
        return keys[: keys.index(wanted) + 1]

    def best(self, earlier: list[Key], limit: int) -> scan.Best:
        return scan.Best(self.terms, self.filters, partial(Page, earlier, self.per_session), limit)

    def without_writing(self, revision: int | None, earlier: list[Key], limit: int) -> list[SearchHit]:
        """Read what an index at `revision` lacks, or everything, a batch at a time."""
        # The index is asked last, so whatever another process moves into it meanwhile is still found.
        marks: dict[int, Mark] = {}
        best = self.best(earlier, limit)

        def mark_of(tx: Tx, sid: int) -> Mark | None:
            return marks.get(sid) or (table.mark_of(tx, sid) if revision else None)

        def read(after: int, tx: Tx) -> tuple[index.IndexBatch, list[scan.Body]]:
            if self.filters.id is None:
                batch = index.next_batch(tx, after, mark_of)
            else:
                header = sessions.get(tx, self.filters.id)
                step = index.next_step(tx, header, mark_of(tx, header.sid))
                batch = index.IndexBatch([step], after, step.is_last())
            return batch, scan.passing(tx, self.filters, [body for step in batch.steps for body in step.bodies])

        batch = index.IndexBatch([], revision or 0, False)
        while not batch.last:
            batch, bodies = self.access.read(partial(read, batch.revision))
            marks.update((step.header.sid, step.new) for step in batch.steps)
            best.add(bodies)
            # Indexing costs more than one scan, so it is left to the next search, which may never come.
            if not batch.last and self.filters.id is None and _needs_sidecar(self.access):
                self.access.database.sidecar.is_wanted = True

        def finish(tx: Tx) -> list[SearchHit]:
            if revision and not table.has_reached(tx, revision):
                raise DamageError("the search index was replaced during the search")
            now = [body for match in best.ranks for body in messages.bodies(tx, match.at - 1, match.at)]
            return self.hits(tx, earlier, limit, scan.passing(tx, self.filters, now), use_index=bool(revision))

        return self.access.read(finish)

    def hits(
        self, tx: Tx, earlier: list[Key], limit: int, unindexed: list[scan.Body], *, use_index: bool
    ) -> list[SearchHit]:
        page = Page(earlier, self.per_session)
        ranked = indexed.matches(tx, self.terms, self.filters, page) if use_index else iter(())
        if unindexed or self.aside:
            best = self.best(earlier, limit)
            best.add(unindexed)
            for bodies in scan.set_aside_batches(tx, self.filters) if self.aside else ():
                best.add(bodies)
            ranked = self.merged(tx, ranked, best.ranks) if best.ranks else ranked
        return list(islice(filter(None, map(partial(self.hit, tx), page.take(ranked))), limit))

    def merged(self, tx: Tx, from_index: Iterator[Match], scanned: dict[Match, scan.Rank]) -> Iterator[Match]:
        def rank(match: Match) -> scan.Rank:
            return scanned.get(match) or scan.rank(self.terms, text.stored_text(tx, match.at))

        return merge(from_index, scanned, key=rank)

    def hit(self, tx: Tx, match: Match) -> SearchHit | None:
        if (header := sessions.by_sid(tx, sid_of(match.at))) is None:
            return None
        try:
            if match.aside:
                message = set_aside.message(tx, finished(header), match.entry_id)
            else:
                message = messages.at(tx, finished(header), position_at(match.at))
        except StorageError:
            return None  # One damaged message must not hide the others. `check` reports it.
        if message is None:
            return None
        snippet = text.snippet(text.visible_text(shared_body(message)), self.terms.phrases, self.terms.partial)
        title = header.title and redact_text(header.title)
        return SearchHit(header.id, message.id, snippet, message.role, title, message.created_at)
