"""A query's matches in the index, best first."""

import json
from collections.abc import Iterable, Iterator

from tlstore.model.limits import LARGEST_INTEGER
from tlstore.search import long_text, table
from tlstore.search.filters import Filters
from tlstore.search.paging import Match, Page
from tlstore.search.terms import Terms
from tlstore.search.text import stored_text
from tlstore.search.windows import Window
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables.keys import span, sql_sid
from tlstore.storage.tables.selection import Sql

_CREATED_AT = "(SELECT created_at FROM history WHERE at = r.at)"
# Nothing if the message has changed since it was indexed.
_ROW = (
    "SELECT s.id, (SELECT id FROM history WHERE at = r.at), r.at, r.punctuation FROM search_rows r "
    f"CROSS JOIN search_marks m ON m.sid = {sql_sid('r.at')} CROSS JOIN sessions s USING (sid, born) "
    f"WHERE r.id = ? AND NOT {table.sql_unseen_edit('r.at')}"
)


def matches(tx: Tx, terms: Terms, filters: Filters, page: Page) -> Iterator[Match]:
    """Those that the page still wants. Filters apply before the window does, so they miss nothing."""
    conditions = filters.conditions(tx, "r.at", _CREATED_AT)
    if filters.role:
        conditions.insert(0, Sql("r.role = ?", (filters.role,)))
    if needed := terms.literals.required_bits:
        conditions.insert(0, Sql("r.punctuation & ? = ?", (needed, needed)))
    low, high = 1, LARGEST_INTEGER
    if (sid := filters.sid(tx)) is not None:
        ((low, high),) = tx.rows("SELECT min(id), max(id) FROM search_rows WHERE at BETWEEN ? AND ?", *span(sid))
    while high:
        window = Window(tx, terms, conditions + _not_full(page), low, high)
        yield from _with_punctuation(tx, terms, _current(tx, window, page))
        high = window.below
    # The messages that match only with the part that is not indexed. Their length would rank them last.
    if terms.expression:
        for match, _ in _current(tx, long_text.candidates(tx, terms, conditions), page):
            if long_text.has_phrases(tx, text := stored_text(tx, match.at), terms) and terms.literals.allow(text):
                yield match


def _not_full(page: Page) -> list[Sql]:
    sids = "SELECT sid FROM sessions WHERE id IN (SELECT value FROM json_each(?))"
    return [Sql(f"{sql_sid('r.at')} NOT IN ({sids})", (json.dumps(full),))] if (full := page.full_sessions()) else []


def _current(tx: Tx, ids: Iterable[int], page: Page) -> Iterator[tuple[Match, int]]:
    """Each row's message, and the bits of its punctuation."""
    for id in ids:
        if (row := tx.row(_ROW, id)) is not None and page.wants(match := Match(*row[:3])):
            yield match, row[3]


def _with_punctuation(tx: Tx, terms: Terms, rows: Iterator[tuple[Match, int]]) -> Iterator[Match]:
    """The matches that hold the query's punctuation, with those that have it exactly as typed in front."""
    literals, later = terms.literals, list[Match]()
    for match, bits in rows:
        if not literals:
            yield match
        elif literals.preferred_bits & ~bits:
            later.append(match)
        elif literals.allow(text := stored_text(tx, match.at)):
            if literals.are_as_typed(text):
                yield match
            else:
                later.append(match)
    yield from (match for match in later if literals.allow(stored_text(tx, match.at)))
