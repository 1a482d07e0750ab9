"""Finding damage in the search index. One of another version is never read, so it has none to report."""

from collections.abc import Iterator
from contextlib import suppress

from tlstore.model.header import Header
from tlstore.results import Problem
from tlstore.search import long_text, table, vocabulary
from tlstore.search.text import document
from tlstore.storage import audit
from tlstore.storage.engine.connection import DAMAGE, LATEST_REVISION, DamageError, Tx
from tlstore.storage.tables import messages
from tlstore.storage.tables.keys import at_of, sql_position, sql_sid
from tlstore.storage.tables.search_index import TABLES

_RULES = {
    "the index is ahead of the store": (
        "SELECT sid FROM search_marks m JOIN sessions s USING (sid, born) WHERE m.head > s.head "
        f"OR position > last_position UNION ALL SELECT NULL FROM search_state WHERE revision > {LATEST_REVISION}"
    ),
    "the index has skipped it": (
        "SELECT sid FROM sessions s LEFT JOIN search_marks m USING (sid, born) WHERE s.revision <= "
        "(SELECT revision FROM search_state) AND (m.head IS NOT s.head OR position IS NOT last_position)"
    ),
    "the index has text for position {}, where no message is": (
        f"SELECT {sql_sid('c.at')}, {sql_position('c.at')} FROM search_rows c "
        f"LEFT JOIN search_marks m ON m.sid = {sql_sid('c.at')} "
        f"WHERE m.sid IS NULL OR {sql_position('c.at')} > position "
        "OR (m.born = (SELECT born FROM sessions WHERE sid = m.sid) "
        f"AND NOT EXISTS (SELECT 1 FROM history WHERE at = c.at) AND NOT {table.sql_unseen_edit('c.at')})"
    ),
    "the index's words and rows disagree": (
        f"SELECT {sql_sid()} FROM search_rows WHERE id NOT IN (SELECT id FROM search_docsize) "
        "OR id < coalesce((SELECT min(first) FROM search_words), id + 1) "
        "UNION ALL SELECT NULL FROM search_docsize WHERE id NOT IN (SELECT id FROM search_rows)"
    ),
}


def problems(tx: Tx) -> list[Problem]:
    if table.revision(tx) is None:
        return []
    found = [Problem("search", None, text) for text in audit.schema_differences(tx, table.CREATE)]
    for detail, query in _RULES.items():
        found += [Problem("search", id, text) for id, text in audit.breaches(tx, audit.Rule("search", detail, query))]
    try:
        for (first,) in tx.rows("SELECT first FROM search_words"):
            vocabulary.run_of(tx, first)
    except DamageError as error:
        found.append(Problem("search", None, str(error)))
    return found


def file_integrity(tx: Tx) -> list[Problem]:
    """SQLite's findings for the whole file. Those that the index's tables give alone are of the kind `search`."""
    with suppress(*DAMAGE):
        # FTS5 would check against the segments that this connection saw last. A query makes it reload them.
        tx.value("SELECT rowid FROM search WHERE search MATCH 'tlstore'")
    found = audit.integrity(tx)
    in_index = audit.table_integrity(tx, TABLES) if found else []
    return [Problem("search" if text in in_index else "integrity", None, text) for text in found]


def wrong_texts(tx: Tx, header: Header) -> Iterator[str]:
    """Describe each indexed message of a session that has other text than the index holds for it."""
    if table.revision(tx) is None or (mark := table.mark_of(tx, header.sid)) is None:
        return
    after, through = at_of(header.sid), at_of(header.sid, mark.position)
    while bodies := messages.bodies(tx, after, through):
        held = table.facts_between(tx, after, bodies[-1][0])
        for at, raw in bodies:
            if held.get(at) != long_text.entry(document(at, raw)).facts and table.is_current(tx, at):
                id = tx.value("SELECT id FROM history WHERE at = ?", at)
                yield f"the index has the wrong text for message {id!r}"
        after = bodies[-1][0]
