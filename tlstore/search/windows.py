"""Ranking the index's matches a window at a time, newest first, so that a common word costs the same in any store."""

from collections.abc import Iterator

from tlstore.search import vocabulary
from tlstore.search.terms import Terms
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables.selection import Sql, joined

# How many matches are ranked together.
WINDOW = 5000
# Most searches use no more of a window than this, and SQLite finds the best few faster than it sorts them all.
_FIRST = 64
# How many rows tell how common an unfinished word is.
_SAMPLE = 250
_WITH_ROWS = "search CROSS JOIN search_rows r ON r.id = search.rowid"


class Window:
    """The ids of the newest matches from `low` to `high`, best first. `conditions` are on `search_rows r`.

    Once they have all been read, `below` is where the next window starts, or 0 if there is none.
    """

    def __init__(self, tx: Tx, terms: Terms, conditions: list[Sql], low: int, high: int) -> None:
        self._tx, self._terms, self._conditions, self._low, self._high = tx, terms, conditions, low, high
        self.below = 0

    def __iter__(self) -> Iterator[int]:
        query = self._by_words() if self._terms.expression else self._by_punctuation()
        if self._terms.partial and (span := self._common_span()) is not None:
            query, self.below = self._by_endings(span), self._high - span
        yield from (ids := self._ids(query, _FIRST))
        if len(ids) == _FIRST:
            yield from (ids := self._ids(query, WINDOW))[_FIRST:]
        if len(ids) == WINDOW:
            self.below = min(ids) - 1

    def _ids(self, matches: Sql, limit: int) -> list[int]:
        sql = f"SELECT id FROM ({matches.text} ORDER BY 1 DESC LIMIT ?) ORDER BY score, id DESC LIMIT ?"
        return [id for (id,) in self._tx.rows(sql, *matches.values, WINDOW, limit)]

    def _select(self, start: str, *own: Sql) -> Sql:
        where = joined(" AND ", [*own, *self._conditions])
        return Sql(f"{start} WHERE {where.text}", where.values)

    def _by_words(self) -> Sql:
        return self._select(
            f"SELECT search.rowid AS id, bm25(search) AS score FROM {_WITH_ROWS if self._conditions else 'search'}",
            Sql("search MATCH ? AND search.rowid BETWEEN ? AND ?", (self._terms.expression, self._low, self._high)),
        )

    def _by_punctuation(self) -> Sql:
        """Punctuation alone, such as `=>`, is no word of the index."""
        between = Sql("id BETWEEN ? AND ?", (self._low, self._high))
        return self._select("SELECT id, 0 AS score FROM search_rows r", between)

    def _by_endings(self, span: int) -> Sql:
        """Look up each way to finish the last word in the newest rows. Those with the most for their length lead."""
        low, unfinished = self._high - span + 1, self._terms.expression.removesuffix('"*')
        endings = vocabulary.endings(self._tx, self._terms.words[-1], low, self._high)
        found = (
            "SELECT search.rowid AS id, count(*) AS words FROM json_each(?) CROSS JOIN search "
            "WHERE search MATCH ? || value || '\"' AND search.rowid BETWEEN ? AND ? GROUP BY 1"
        )
        start = f"SELECT id, (r.size + 100.0) / words AS score FROM ({found}) CROSS JOIN search_rows r USING (id)"
        text, values = self._select(start, Sql("TRUE"))
        return Sql(text, (endings, unfinished, low, self._high, *values))

    def _common_span(self) -> int | None:
        """How many rows hold a window of matches, if it is quicker to go through them than to use a prefix query.

        FTS5 answers a prefix query by merging every occurrence in the index, whatever the range of ids.
        """
        self._high = min(self._high, self._tx.value("SELECT coalesce(max(id), 0) FROM search_rows"))
        if (rows := self._high - self._low) < max(4 * WINDOW, _SAMPLE):
            return None
        sample = self._by_endings(_SAMPLE)
        share = self._tx.value(f"SELECT count(*) FROM ({sample.text})", *sample.values) / _SAMPLE
        return int(1.1 * WINDOW / share) if share * share * rows > 2 * WINDOW else None
