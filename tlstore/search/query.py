"""Finding messages by their words."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

from tlstore.errors import StorageError, Timeout
from tlstore.model.header import Header
from tlstore.model.limits import LARGEST_INTEGER, check_count, check_id, check_text
from tlstore.model.message import shared_body
from tlstore.model.redaction import redact_text
from tlstore.results import SearchHit
from tlstore.search import index, long_text, table, text
from tlstore.search.punctuation import Literals
from tlstore.search.table import Mark
from tlstore.storage.engine.connection import DamageError, Tx, scratch
from tlstore.storage.tables import messages, sessions
from tlstore.storage.tables.keys import position_at, sid_of
from tlstore.transaction.access import Access
from tlstore.transaction.session import finished

# How long a search waits for the write lock before it does without.
_LOCK_TIMEOUT = 0.5
_QUERY_CHARACTERS = 4096


def find(access: Access, query: str, id: str | None, limit: int) -> list[SearchHit]:
    phrases = text.phrases(check_text(query, "the query", _QUERY_CHARACTERS))
    job = _Search(access, phrases, None if id is None else check_id(id), check_count(limit, "limit"))
    access.read(job.session)
    if not phrases or not limit:
        return []
    database = access.database
    if not database.options.readonly and not database.in_transaction():
        try:
            index.catch_up(database, min(_LOCK_TIMEOUT, database.options.timeout))
            return access.read(lambda tx: job.hits(tx, job.indexed(tx)))
        except (Timeout, StorageError):
            pass  # A busy lock, a full disk or a damaged index costs time, never a result.
    try:
        return job.without_writing(access.read(table.revision))
    except DamageError:
        return job.without_writing(None)


class _Search:
    def __init__(self, access: Access, phrases: list[str], id: str | None, limit: int) -> None:
        self.access, self.phrases, self.id, self.limit = access, phrases, id, limit
        self.literals = Literals(phrases)

    def session(self, tx: Tx) -> Header | None:
        return None if self.id is None else sessions.get(tx, self.id)

    def matches(self, tx: Tx, sid: int | None, count: int) -> list[int]:
        if not self.literals:
            return table.matches(tx, self.phrases, sid, count)
        ranked = table.matches(tx, self.phrases, sid, LARGEST_INTEGER)
        return self.literals.best(ranked, partial(table.text_at, tx), count)

    def best_of(self, texts: dict[int, str]) -> list[int]:
        with scratch(table.CREATE_FTS) as tx:
            table.add_texts(tx, list(texts.items()))
            return self.matches(tx, None, self.limit)

    def indexed(self, tx: Tx) -> list[int]:
        """The index's best matches, leaving out what has changed since it was written."""
        header, count = self.session(tx), self.limit
        sid = None if header is None else header.sid
        while True:
            found = self.matches(tx, sid, count)
            current = [at for at in found if table.is_current(tx, at)]
            if len(current) >= self.limit or len(found) < count:
                return list(islice(chain(current, self.long_matches(tx, sid, current)), self.limit))
            count = min(count * 4, LARGEST_INTEGER)

    def long_matches(self, tx: Tx, sid: int | None, known: list[int]) -> Iterator[int]:
        """The messages that match only with the part that is not indexed. Their length would rank them last."""
        for at in long_text.candidates(tx, self.phrases, sid, punctuated=bool(self.literals)):
            if at in known or not table.is_current(tx, at):
                continue
            whole = {key: text.indexed_text(raw) for key, raw in messages.bodies(tx, at - 1, at)}
            matched = [key for key in whole if long_text.has_phrases(tx, whole[key], self.phrases)]
            yield from self.literals.best(matched, whole.__getitem__, 1)

    def without_writing(self, revision: int | None) -> list[SearchHit]:
        """Read what an index at `revision` lacks, or everything, a batch at a time, keeping the best matches."""
        # The index is asked last, so whatever another process moves into it meanwhile is still found.
        marks: dict[int, Mark] = {}
        best: dict[int, str] = {}

        def mark_of(tx: Tx, sid: int) -> Mark | None:
            return marks.get(sid) or (table.mark_of(tx, sid) if revision else None)

        def read(after: int, tx: Tx) -> index.IndexBatch:
            if (header := self.session(tx)) is None:
                return index.next_batch(tx, after, mark_of)
            step = index.next_step(tx, header, mark_of(tx, header.sid))
            return index.IndexBatch([step], after, step.is_last())

        batch = index.IndexBatch([], revision or 0, False)
        while not batch.last:
            batch = self.access.read(partial(read, batch.revision))
            marks.update((step.header.sid, step.new) for step in batch.steps)
            if texts := batch.texts():
                best.update(texts)
                best = {at: best[at] for at in self.best_of(best)}

        def finish(tx: Tx) -> list[SearchHit]:
            if revision and not table.has_reached(tx, revision):
                raise DamageError("the search index was replaced during the search")
            found = self.indexed(tx) if revision else []
            if best:
                now = (row for at in {*found, *best} for row in messages.bodies(tx, at - 1, at))
                found = self.best_of({at: text.indexed_text(raw) for at, raw in now})
            return self.hits(tx, found)

        return self.access.read(finish)

    def hits(self, tx: Tx, found: list[int]) -> list[SearchHit]:
        hits = []
        for at in found:
            header = sessions.by_sid(tx, sid_of(at))
            if header is None or self.id not in (None, header.id):
                continue
            try:
                message = messages.at(tx, finished(header), position_at(at))
            except StorageError:
                continue  # One damaged message must not hide the others. `check` reports it.
            if message is not None:
                snippet = text.snippet(text.visible_text(shared_body(message)), self.phrases)
                title = header.title and redact_text(header.title)
                hits.append(SearchHit(header.id, message.id, snippet, message.role, title, message.created_at))
        return hits
