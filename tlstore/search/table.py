"""The index's tables: the FTS5 table of message text, a mark for each session, and the state of the whole."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tlstore.model.limits import LARGEST_INTEGER
from tlstore.storage.engine import restores
from tlstore.storage.engine.connection import DAMAGE, DamageError, Tx
from tlstore.storage.tables.keys import at_of, span, sql_position, sql_sid
from tlstore.storage.tables.messages import BATCH_ROWS
from tlstore.storage.tables.search_index import TABLES, exists

# Raise this when the tables or the indexed text change, as it does with any rule of masking.
# An index of another version is rebuilt.
_VERSION = 4
_TOKENIZER = "unicode61", "remove_diacritics", "0", "categories", "L* N* M* Co So"
# The table keeps its own copy of the text, because erasing a row's terms takes the text that they came from.
CREATE_FTS = f'CREATE VIRTUAL TABLE search USING fts5(text, tokenize = "{" ".join(map(repr, _TOKENIZER))}")'
_MARKS = "search_marks (sid INTEGER PRIMARY KEY, born INTEGER, head INTEGER, edit INTEGER, position INTEGER)"
CREATE = f"""
{CREATE_FTS};
INSERT INTO search (search, rank) VALUES ('secure-delete', 1);
CREATE VIRTUAL TABLE search_terms USING fts5vocab(search, instance);
CREATE TABLE search_filters (id INTEGER PRIMARY KEY, bits BLOB);
CREATE TABLE {_MARKS};
CREATE TABLE search_state (version INTEGER, revision INTEGER, cleaned INTEGER, must_merge INTEGER);
INSERT INTO search_state VALUES ({_VERSION}, 0, 0, 0)
"""
_FILTERS_PAGE = 64
_EDITS = "FROM edits INDEXED BY edits_by_revision WHERE sid = ?"


class Mark(NamedTuple):
    """The index has a lifetime's messages up to `position`, with the edits up to (`head`, `edit`) applied."""

    born: int
    head: int
    edit: int
    position: int


class Entry(NamedTuple):
    """What the index holds of a message. `bits` is the filter of one whose `text` is only its start."""

    at: int
    text: str
    bits: bytes | None


def revision(tx: Tx) -> int | None:
    """The revision up to which every change is indexed, or None if there is no index of this version."""
    if not exists(tx) or is_retired(tx):
        return None
    marks_intact = "EXISTS (SELECT 1 FROM search_marks) OR NOT EXISTS (SELECT 1 FROM search_docsize)"
    version, reached = tx.row(f"SELECT version, revision FROM search_state WHERE {marks_intact}") or (None, None)
    if not isinstance(reached, int):
        raise DamageError("the search index has lost its record of what it holds")
    return reached if version == _VERSION else None


def has_reached(tx: Tx, wanted: int) -> bool:
    return (reached := revision(tx)) is not None and reached >= wanted


def advance(tx: Tx, to: int) -> None:
    tx.run("UPDATE search_state SET revision = ?1 WHERE revision < ?1", to)


def cleaned(tx: Tx) -> int:
    """The revision up to which the text that messages lost has been erased."""
    return int(tx.value("SELECT CAST(cleaned AS INTEGER) FROM search_state") or 0)


def set_cleaned(tx: Tx, to: int) -> None:
    tx.run("UPDATE search_state SET cleaned = ?1 WHERE cleaned < ?1", to)


def create(tx: Tx) -> None:
    """Make an empty index, unless there is one."""
    if not exists(tx):
        tx.rows(f"DROP TABLE IF EXISTS search_state; {CREATE}")
        restores.record_schema_version(tx)


def is_retired(tx: Tx) -> bool:
    """Whether the index is only waiting to be dropped. A mark for sid 0 says so, and version 1 always has one."""
    return mark_of(tx, 0) is not None


def retire(tx: Tx) -> None:
    """Put the index out of use, leaving plain tables. `DROP TABLE` would refuse an FTS5 table that it cannot open."""
    try:
        tx.rows("PRAGMA writable_schema = ON; DELETE FROM sqlite_schema WHERE name IN ('search', 'search_terms')")
    finally:
        tx.rows("PRAGMA writable_schema = RESET")
    # Creating and dropping a table makes every connection reread the schema.
    tx.rows("CREATE TABLE IF NOT EXISTS search_state (version); DROP TABLE search_state")
    tx.rows(f"CREATE TABLE IF NOT EXISTS {_MARKS}")
    with suppress(*DAMAGE):  # `drop` needs no mark.
        tx.run("INSERT OR IGNORE INTO search_marks (sid) VALUES (0)")
    restores.record_schema_version(tx)


def drop(tx: Tx) -> None:
    """Remove the index in any state, all at once."""
    retire(tx)
    for name in TABLES:
        tx.rows(f"DROP TABLE IF EXISTS {name}")
    restores.record_schema_version(tx)


def mark_of(tx: Tx, sid: int) -> Mark | None:
    row = tx.row("SELECT born, head, edit, position FROM search_marks WHERE sid = ?", sid)
    return None if row is None else Mark(*row)


def set_mark(tx: Tx, sid: int, mark: Mark) -> None:
    tx.run("INSERT OR REPLACE INTO search_marks VALUES (?, ?, ?, ?, ?)", sid, *mark)


def edits_after(tx: Tx, sid: int, mark: Mark) -> list[tuple[int, int]]:
    """The next (revision, position) pairs that a mark has not seen."""
    select = f"SELECT revision, {sql_position()} {_EDITS} AND"
    return tx.rows(
        f"{select} revision = ? AND at > ? ORDER BY at LIMIT ?", sid, mark.head, at_of(sid, mark.edit), BATCH_ROWS
    ) or tx.rows(f"{select} revision > ? ORDER BY revision, at LIMIT ?", sid, mark.head, BATCH_ROWS)


def edited_since(tx: Tx, sid: int, head: int, ats: list[int]) -> bool:
    sql = f"SELECT 1 {_EDITS} AND revision > ? AND at BETWEEN ? AND ? LIMIT 1"
    return bool(ats) and tx.value(sql, sid, head, min(ats), max(ats)) is not None


def sql_unseen_edit(at: str) -> str:
    """Whether the message at a key has an edit that the mark `m` has not seen."""
    return f"EXISTS (SELECT 1 FROM edits e WHERE at = {at} AND (e.revision, {sql_position()}) > (m.head, m.edit))"


_IS_CURRENT = (
    f"SELECT NOT {sql_unseen_edit('?1')} FROM search_marks m JOIN sessions USING (sid, born) "
    f"WHERE sid = {sql_sid('?1')}"
)


def is_current(tx: Tx, at: int) -> bool:
    """Whether an indexed row still stands for the message at its key."""
    return bool(tx.value(_IS_CURRENT, at))


def text_at(tx: Tx, at: int) -> str:
    return str(tx.value("SELECT c0 FROM search_content WHERE id = ?", at) or "")


def entry_at(tx: Tx, at: int) -> Entry:
    return Entry(at, text_at(tx, at), tx.value("SELECT bits FROM search_filters WHERE id = ?", at))


def add_texts(tx: Tx, texts: list[tuple[int, str]]) -> None:
    tx.run_many("INSERT INTO search (rowid, text) VALUES (?, ?)", [row for row in sorted(texts) if row[1]])


def add(tx: Tx, entries: list[Entry]) -> None:
    add_texts(tx, [(at, text) for at, text, _ in entries])
    tx.run_many("INSERT INTO search_filters VALUES (?, ?)", [(at, bits) for at, _, bits in entries if bits])


def has_filters(tx: Tx) -> bool:
    return tx.value("SELECT 1 FROM search_filters LIMIT 1") is not None


def filters(tx: Tx, sid: int | None) -> Iterator[tuple[int, bytes]]:
    """The filters of one session or of all, by falling key."""
    low, high = (0, LARGEST_INTEGER) if sid is None else span(sid)
    sql = "SELECT id, CAST(bits AS BLOB) FROM search_filters WHERE id BETWEEN ? AND ? ORDER BY id DESC LIMIT ?"
    while rows := tx.rows(sql, low, high, _FILTERS_PAGE):
        yield from rows
        high = rows[-1][0] - 1


def tokens(tx: Tx, text: str) -> list[str]:
    return tx.tokenize(text, *_TOKENIZER)


def matches(tx: Tx, phrases: list[str], sid: int | None, limit: int) -> list[int]:
    """The best rows that have the words of every phrase, the newest first among equals."""
    within, bounds = ("", ()) if sid is None else ("AND rowid BETWEEN ? AND ?", span(sid))
    if tokens(tx, " ".join(phrases)):
        query = " ".join('"{}"'.format(phrase.replace('"', '""')) for phrase in phrases)
        sql = f"SELECT rowid FROM search WHERE search MATCH ? {within} ORDER BY bm25(search), rowid DESC LIMIT ?"
    elif query := max((phrase.strip() for phrase in phrases), key=len):
        # Punctuation alone, such as `=>`, has no entry in the index.
        sql = f"SELECT rowid FROM search_content WHERE instr(c0, ?) {within} ORDER BY rowid DESC LIMIT ?"
    else:
        return []
    return [at for (at,) in tx.rows(sql, query, *bounds, limit)]
