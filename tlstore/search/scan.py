"""Matching the messages that the index lacks, by reading them a batch at a time and keeping only the best."""

import json
from collections.abc import Callable, Iterator
from itertools import islice

from tlstore.search import table, text
from tlstore.search.filters import Filters
from tlstore.search.paging import Match, Page
from tlstore.search.terms import Terms
from tlstore.storage.engine.connection import Tx, scratch
from tlstore.storage.tables.keys import MAX_POSITION, MAX_SID, at_of, span, sql_beyond, sql_sid
from tlstore.storage.tables.messages import BATCH_BYTES, BATCH_ROWS
from tlstore.storage.tables.selection import Sql, joined

# The lowest is the best.
Rank = tuple[bool, float]
Body = tuple[Match, bytes]
# BM25's constants, and a typical length in characters in place of the store's average.
_SATURATION, _LENGTH_WEIGHT, _TYPICAL_LENGTH = 1.2, 0.75, 400


def rank(terms: Terms, folded: str) -> Rank:
    """It depends on no other message, so that batches can be compared."""
    damping = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * len(folded) / _TYPICAL_LENGTH)
    counts = (folded.count(word) for word in terms.words)
    return not terms.literals.are_as_typed(folded), -sum(count / (count + damping) for count in counts)


class Best:
    """The matches so far that could be among the first `limit` of a page."""

    def __init__(self, terms: Terms, filters: Filters, new_page: Callable[[], Page], limit: int) -> None:
        self._terms, self._filters, self._new_page, self._limit = terms, filters, new_page, limit
        self.ranks: dict[Match, Rank] = {}

    def add(self, bodies: list[Body]) -> None:
        documents = ((match, text.document(match.at, raw)) for match, raw in bodies)
        texts = [(match, each.text) for match, each in documents if self._filters.role in (0, each.role)]
        if texts and self._terms.expression:
            with scratch(table.CREATE_FTS) as tx:
                table.add_texts(tx, [(number, folded) for number, (_, folded) in enumerate(texts)])
                found = tx.rows("SELECT rowid FROM search WHERE search MATCH ?", self._terms.expression)
            texts = [texts[number] for (number,) in found]
        if new := {match: rank(self._terms, folded) for match, folded in texts if self._terms.literals.allow(folded)}:
            ranks = self.ranks | new
            ranked = sorted(ranks, key=lambda match: (ranks[match], match.aside, -match.at))
            self.ranks = {match: ranks[match] for match in islice(self._new_page().take(ranked), self._limit)}


def _passing(tx: Tx, source: str, keys: Sql, filters: Filters, limit: int) -> list[Match]:
    """The messages that pass the filters, the role apart. One that has no session is being deleted or imported."""
    where = joined(" AND ", [keys, Sql("owner NOT NULL"), *filters.conditions(tx, "b.at", "b.created_at")])
    owner = f"(SELECT id FROM sessions WHERE sid = {sql_sid('b.at')}) AS owner"
    rows = tx.rows(
        f"SELECT {owner}, id, at FROM {source} b WHERE {where.text} ORDER BY at LIMIT ?", *where.values, limit
    )
    return [Match(session_id, id, at, aside=source == "set_aside") for session_id, id, at in rows]


def passing(tx: Tx, filters: Filters, bodies: list[tuple[int, bytes]]) -> list[Body]:
    """Those of a transcript's bodies that pass the filters, the role apart."""
    raws = dict(bodies)
    keys = Sql("b.at IN (SELECT value FROM json_each(?))", (json.dumps([*raws]),))
    return [(match, raws[match.at]) for match in _passing(tx, "history", keys, filters, len(raws))]


def set_aside_batches(tx: Tx, filters: Filters) -> Iterator[list[Body]]:
    """The set-aside messages that pass the filters, the role apart."""
    after, last = (0, at_of(MAX_SID, MAX_POSITION)) if (sid := filters.sid(tx)) is None else span(sid)
    while True:
        keys = Sql(f"{sql_beyond('b.at', '>', '?')} AND b.at <= ?", (after, after, last))
        batch, size = list[Body](), 0
        for match in _passing(tx, "set_aside", keys, filters, BATCH_ROWS):
            raw = tx.value("SELECT CAST(body AS BLOB) FROM set_aside WHERE at = ?", after := match.at)
            batch.append((match, raw))
            if (size := size + len(raw)) >= BATCH_BYTES:
                break
        if not batch:
            return
        yield batch
