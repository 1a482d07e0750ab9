"""The index's tables: the FTS5 table of words, a row for each message, a mark for each session, and the state."""

from contextlib import suppress
from typing import NamedTuple

from tlstore.model.untracked import Untracked
from tlstore.search import vocabulary
from tlstore.search._scan import distinct_pieces
from tlstore.search.vocabulary import PackedRun, Run
from tlstore.storage.engine.connection import DAMAGE, DamageError, Tx
from tlstore.storage.tables.keys import at_of, sql_position, sql_sid
from tlstore.storage.tables.messages import BATCH_ROWS
from tlstore.storage.tables.search_index import TABLES, exists

# Raise this when the tables or the indexed text change, as it does with any rule of masking.
# An index of another version is rebuilt.
_VERSION = 5
_TOKENIZER = "unicode61", "remove_diacritics", "0", "categories", "L* N* M* Co So"
_TOKENIZE = " ".join(map(repr, _TOKENIZER))
CREATE_FTS = f"CREATE VIRTUAL TABLE search USING fts5(text, content = '', tokenize = \"{_TOKENIZE}\")"
_MARKS = "search_marks (sid INTEGER PRIMARY KEY, born INTEGER, head INTEGER, edit INTEGER, position INTEGER)"
# FTS5's rowid is `search_rows.id`, not `at`: consecutive ids take less room, and the highest are the newest.
# Merging 16 segments at a time rewrites each word half as often as FTS5's 4. A crisis merge is not done in steps.
CREATE = f"""
{CREATE_FTS};
INSERT INTO search (search, rank) VALUES
    ('secure-delete', 1), ('automerge', 16), ('usermerge', 16), ('crisismerge', 64);
CREATE TABLE search_rows (
    id INTEGER PRIMARY KEY, at INTEGER UNIQUE, size INTEGER, digest BLOB, role INTEGER, punctuation INTEGER
);
CREATE TABLE search_words (first INTEGER PRIMARY KEY, size INTEGER, words BLOB);
CREATE TABLE search_filters (id INTEGER PRIMARY KEY, bits BLOB);
CREATE TABLE {_MARKS};
CREATE TABLE search_state (version INTEGER, revision INTEGER, cleaned INTEGER, must_merge INTEGER);
INSERT INTO search_state VALUES ({_VERSION}, 0, 0, 0)
"""
_EDITS = "FROM edits INDEXED BY edits_by_revision WHERE sid = ?"


class Mark(NamedTuple):
    """The index has a lifetime's messages up to `position`, with the edits up to (`head`, `edit`) applied."""

    born: int
    head: int
    edit: int
    position: int


class Facts(Untracked, eq=True):
    """What the index records of a message's whole text. `bits` is the filter of one that is indexed only in part."""

    digest: bytes
    role: int
    punctuation: int
    bits: bytes | None


class Entry(Untracked):
    """A message as it enters the index. `text` is the part to index, and one without text has no `facts`."""

    at: int
    text: str
    facts: Facts | None


def revision(tx: Tx) -> int | None:
    """The revision up to which every change is indexed, or None if there is no index of this version."""
    return _revision(tx) if exists(tx) else None


def _revision(tx: Tx) -> int | None:
    if is_retired(tx):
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
        tx.rows(f"DROP TABLE IF EXISTS main.search_state; {CREATE}")
        tx.record_schema_version()


def create_from(tx: Tx, schema: str) -> None:
    """Where there is no index, make one that is a copy of an attached database's, if that has one of this version."""
    # Until this database has the tables, their names mean the attached one's.
    is_usable = exists(tx, schema) and _revision(tx) is not None
    create(tx)
    if is_usable:
        for (name,) in tx.rows("SELECT name FROM sqlite_schema WHERE type = 'table' AND rootpage"):
            tx.rows(f"DELETE FROM {name}; INSERT INTO {name} SELECT * FROM {schema}.{name}")
        tx.rows("PRAGMA writable_schema = RESET")  # FTS5 would go on remembering that it is empty.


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
    tx.record_schema_version()


def drop(tx: Tx) -> None:
    """Remove the index in any state, all at once."""
    retire(tx)
    for name in TABLES:
        tx.rows(f"DROP TABLE IF EXISTS main.{name}")
    tx.record_schema_version()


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


def facts_between(tx: Tx, after: int, through: int) -> dict[int, Facts]:
    """What the index records of the messages in a range of keys."""
    source = "search_rows LEFT JOIN search_filters USING (id) WHERE at > ? AND at <= ?"
    rows = tx.rows(f"SELECT at, digest, role, punctuation, bits FROM {source}", after, through)
    return {row[0]: Facts(*row[1:]) for row in rows}


def holds(tx: Tx, entry: Entry) -> bool:
    """Whether the index has this very entry."""
    return facts_between(tx, entry.at - 1, entry.at).get(entry.at) == entry.facts


def add_texts(tx: Tx, texts: list[tuple[int, str]]) -> None:
    tx.run_many("INSERT INTO search (rowid, text) VALUES (?, ?)", texts)


def add(tx: Tx, entries: list[Entry], runs: list[PackedRun] | None = None) -> None:
    """`runs` are the entries' `own_runs`. Without them, their words join the last run."""
    first = int(tx.value("SELECT coalesce(max(id), 0) + 1 FROM search_rows"))
    rows, filters, texts = [], [], list[tuple[int, str]]()
    for entry in entries:
        if (facts := entry.facts) is not None:
            id = first + len(texts)
            rows.append((id, entry.at, len(entry.text), facts.digest, facts.role, facts.punctuation))
            texts.append((id, entry.text))
            if facts.bits:
                filters.append((id, facts.bits))
    tx.insert_many("search_rows", "(?, ?, ?, ?, ?, ?)", rows)
    tx.run_many("INSERT INTO search_filters VALUES (?, ?)", filters)
    if runs is None and texts:
        last = vocabulary.open_run(tx, first)
        runs = _runs(tx, [text for _, text in texts], last._replace(first=last.first - first))
    vocabulary.store_packed(tx, [(first + offset, size, words) for offset, size, words in runs or ()])
    add_texts(tx, texts)


def own_runs(entries: list[Entry], tx: Tx) -> list[PackedRun] | None:
    """The words of entries that fill several runs. This is a third of adding them, and needs no write lock."""
    texts = [entry.text for entry in entries if entry.facts is not None]
    return _runs(tx, texts, Run(0, 0, 0, set())) if sum(map(len, texts)) > 4 * vocabulary.RUN_CHARACTERS else None


def _runs(tx: Tx, texts: list[str], run: Run) -> list[PackedRun]:
    """Fill a run and then new ones. Ids count from the first text's."""
    packed, start, size = [], 0, run.size
    for end, text in enumerate(texts, 1):
        size += len(text)
        if size >= vocabulary.RUN_CHARACTERS or end == len(texts):
            words = run.words | _distinct_tokens(tx, " ".join(texts[start:end]))
            packed.append(vocabulary.packed(run._replace(size=size, words=words)))
            run, start, size = Run(end, 0, 0, set()), end, 0
    return packed


def _distinct_tokens(tx: Tx, folded: str) -> set[str]:
    """`set(tokens(...))`, but quicker: a run of ASCII letters and digits is a token as it stands."""
    words, others = distinct_pieces(folded.encode())
    return words.union(tokens(tx, " ".join(others))) if others else words


def tokens(tx: Tx, text: str) -> list[str]:
    is_plain = text.isascii() and text.islower() and text.replace(" ", "").isalnum()
    return text.split() if is_plain else tx.tokenize(text, *_TOKENIZER)
