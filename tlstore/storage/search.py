"""The search index: an FTS5 table of message text, and how far it has followed each session."""

import json
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import apsw

from tlstore.model.header import COLUMNS, Header
from tlstore.storage.blobs import BODY
from tlstore.storage.connection import MEMORY, Tx
from tlstore.storage.schema import MAX_POSITION, span

_TOKENIZER = "unicode61", "remove_diacritics", "0", "categories", "L* N* M* Co So"
_TABLE = f'CREATE VIRTUAL TABLE search USING fts5(text, tokenize = "{" ".join(map(repr, _TOKENIZER))}")'
# The table keeps its own copy of the text, because erasing a row's terms takes the text that they came from.
# The mark of sid 0 is the whole index's: `head` is its revision, and `position` counts erased rows.
_CREATE = f"""
{_TABLE};
INSERT INTO search (search, rank) VALUES ('secure-delete', 1);
CREATE TABLE search_marks (sid INTEGER PRIMARY KEY, born INTEGER, head INTEGER, edit INTEGER, position INTEGER);
INSERT INTO search_marks VALUES (0, 0, 0, 0, 0)
"""
_PARTS = "search_marks", "search_data", "search_idx", "search_content", "search_docsize", "search_config"
_ORPHANS = "SELECT sid FROM search_marks m WHERE sid AND born IS NOT (SELECT born FROM sessions WHERE sid = m.sid)"

# What one transaction takes on.
BATCH_ROWS = 400
BATCH_BYTES = 256 << 10
_MERGE_PAGES = 200


class Mark(NamedTuple):
    """The index has a lifetime's messages up to `position`, with the edits up to (`head`, `edit`) applied."""

    born: int
    head: int
    edit: int
    position: int


def exists(tx: Tx) -> bool:
    return tx.value(f"SELECT 1 FROM sqlite_schema WHERE name IN {('search', *_PARTS)!r}") is not None


def create(tx: Tx) -> None:
    if not exists(tx):
        tx.rows(_CREATE)


def drop(tx: Tx) -> None:
    """Remove the index in any state. `DROP TABLE` would refuse an FTS5 table that it cannot open."""
    try:
        tx.rows("PRAGMA writable_schema = ON; DELETE FROM sqlite_schema WHERE name = 'search'")
    finally:
        tx.rows("PRAGMA writable_schema = RESET")
    # Creating a table makes every connection reread the schema, even if none is left to drop.
    tx.rows("CREATE TABLE IF NOT EXISTS search_marks (sid)")
    for table in _PARTS:
        tx.rows(f"DROP TABLE IF EXISTS {table}")


def is_damage(error: BaseException) -> bool:
    """Whether a failure in the index came from its contents, and not from the disk or a lock."""
    return isinstance(error.__cause__, apsw.CorruptError | apsw.SQLError | apsw.ConstraintError)


def revision(tx: Tx) -> int:
    """The index has every session whose last change is at or before this revision."""
    head = tx.value("SELECT head FROM search_marks WHERE sid = 0")
    if not isinstance(head, int):
        raise apsw.CorruptError("the search index has lost its place")
    return head


def advance(tx: Tx, to: int) -> None:
    tx.run("UPDATE search_marks SET head = ?1 WHERE sid = 0 AND head < ?1", to)


def mark_of(tx: Tx, sid: int) -> Mark | None:
    row = tx.row("SELECT born, head, edit, position FROM search_marks WHERE sid = ?", sid)
    return None if row is None else Mark(*row)


def set_mark(tx: Tx, sid: int, mark: Mark) -> None:
    tx.run("INSERT OR REPLACE INTO search_marks VALUES (?, ?, ?, ?, ?)", sid, *mark)


def changed_after(tx: Tx, after: int) -> Iterator[Header]:
    """Sessions by rising revision."""
    sql = f"SELECT {', '.join(COLUMNS)} FROM sessions WHERE revision > ? ORDER BY revision LIMIT 16"
    while page := [Header(row) for row in tx.rows(sql, after)]:
        yield from page
        after = page[-1].revision


def edits_after(tx: Tx, sid: int, mark: Mark) -> list[tuple[int, int]]:
    """The next (revision, position) pairs that a mark has not seen."""
    select = f"SELECT revision, at & {MAX_POSITION} FROM edits INDEXED BY edits_by_revision WHERE sid = ? AND"
    return tx.rows(
        f"{select} revision = ? AND at > ? ORDER BY at LIMIT ?", sid, mark.head, (sid << 32) + mark.edit, BATCH_ROWS
    ) or tx.rows(f"{select} revision > ? ORDER BY revision, at LIMIT ?", sid, mark.head, BATCH_ROWS)


def edited_since(tx: Tx, sid: int, head: int, ats: list[int]) -> bool:
    sql = (
        "SELECT 1 FROM edits INDEXED BY edits_by_revision WHERE sid = ? AND revision > ? AND at BETWEEN ? AND ? LIMIT 1"
    )
    return bool(ats) and tx.value(sql, sid, head, min(ats), max(ats)) is not None


def bodies(tx: Tx, after: int, through: int, rows: int = BATCH_ROWS) -> list[tuple[int, bytes]]:
    """The next (at, JSON) pairs of a range: up to `rows`, and few enough to fill about one batch."""
    # A blob's key starts with its length.
    sql = "SELECT at, coalesce(octet_length(body), blob >> 32, 0) FROM history WHERE at > ? AND at <= ?"
    through = _batch_end(tx.rows(f"{sql} ORDER BY at LIMIT ?", after, through, rows)) or after
    return tx.rows(f"SELECT at, {BODY} FROM history m WHERE at > ? AND at <= ? ORDER BY at", after, through)


def _batch_end(sizes: list[tuple[int, int]]) -> int | None:
    total = 0
    for at, size in sizes:
        total += size
        if total >= BATCH_BYTES:
            return at
    return sizes[-1][0] if sizes else None


def text_at(tx: Tx, at: int) -> str:
    return str(tx.value("SELECT c0 FROM search_content WHERE id = ?", at) or "")


def add(tx: Tx, texts: list[tuple[int, str]]) -> None:
    tx.run_many("INSERT INTO search (rowid, text) VALUES (?, ?)", [row for row in sorted(texts) if row[1]])


def erase(tx: Tx, ats: list[int]) -> None:
    """Remove rows, and every trace of the terms that only they had."""
    found = [(at, text) for at in sorted(ats) if (text := text_at(tx, at))]
    if found:
        tx.run_many("DELETE FROM search WHERE rowid = ?", [(at,) for at, _ in found])
        tx.run("INSERT INTO search (search) VALUES ('flush')")
        _rename_pages(tx, " ".join(text for _, text in found))
        tx.run("UPDATE search_marks SET position = position + ? WHERE sid = 0", len(found))


def is_sparse(tx: Tx) -> bool:
    """Whether a third of the rows have been erased since `compact`. Erasing empties pages but frees none."""
    erased = tx.value("SELECT position FROM search_marks WHERE sid = 0")
    return bool(erased) and tx.value("SELECT 1 FROM search_docsize LIMIT 1 OFFSET ?", 2 * erased) is None


def compact(tx: Tx) -> bool:
    """Do a batch of merging the index into one dense segment, and return whether there may be more."""
    if starting := is_sparse(tx):
        # FTS5 leaves a lone segment as it is, so give it another.
        tx.rows("UPDATE search_marks SET position = 0 WHERE sid = 0; INSERT INTO search (rowid, text) VALUES (0, 'x')")
    before = tx.connection.total_changes()
    tx.run("INSERT INTO search (search, rank) VALUES ('merge', ?)", -_MERGE_PAGES if starting else _MERGE_PAGES)
    worked = tx.connection.total_changes() - before > 1
    if starting:
        tx.run("DELETE FROM search WHERE rowid = 0")
    return worked


def _rename_pages(tx: Tx, erased: str) -> None:
    """FTS5 files each page under the start of its first term. During a merge, that key can outlive the term."""
    tokenize = tx.connection.fts5_tokenizer(_TOKENIZER[0], list(_TOKENIZER[1:]))
    tokens = tokenize(
        erased.encode(), apsw.FTS5_TOKENIZE_DOCUMENT, None, include_offsets=False, include_colocated=False
    )
    terms = sorted({f"0{token}".encode() for token in tokens})
    wanted, segment = json.dumps([term.hex() for term in terms]), 0
    while segment := tx.value("SELECT min(segid) FROM search_idx WHERE segid > ?", segment):
        for key, page in tx.rows(
            "SELECT term, pgno >> 1 FROM search_idx WHERE segid = ?1 AND length(term) > 2 AND term IN (SELECT "
            "(SELECT max(term) FROM search_idx WHERE segid = ?1 AND term <= unhex(value)) FROM json_each(?2))",
            *(segment, wanted),
        ):
            if not terms[bisect_left(terms, key)].startswith(key):
                continue
            leaf = tx.value("SELECT block FROM search_data WHERE id = ?", (segment << 37) + page)
            if leaf is None:  # A merge has moved the page to another segment.
                tx.run("DELETE FROM search_idx WHERE segid = ? AND term = ?", segment, key)
            elif (first := _first_term(leaf)) and not first.startswith(key):
                tx.run("UPDATE search_idx SET term = ? WHERE segid = ? AND term = ?", first, segment, key)


def _first_term(leaf: bytes) -> bytes:
    """Bytes 2 and 3 of a leaf locate its list of terms. The first term is a length and that many bytes."""
    length, start = _varint(leaf, _varint(leaf, int.from_bytes(leaf[2:4]))[0] or len(leaf))
    return leaf[start : start + length]


def _varint(data: bytes, offset: int) -> tuple[int, int]:
    value = 0
    for byte in data[offset : offset + 8]:
        value, offset = value << 7 | byte & 0x7F, offset + 1
        if byte < 0x80:
            break
    return value, offset


def deleted_since(tx: Tx, after: int) -> bool:
    return tx.value("SELECT 1 FROM deletions WHERE revision > ? LIMIT 1", after) is not None


def orphans(tx: Tx) -> list[int]:
    """The sids that the index holds for deleted sessions."""
    revision(tx)  # Raises if the marks have been lost.
    return [sid for (sid,) in tx.rows(_ORPHANS)]


def erase_orphan(tx: Tx, sid: int) -> bool:
    """Erase a batch of a deleted session's rows, and return whether there may be more."""
    if not exists(tx) or tx.value(f"{_ORPHANS} AND sid = ?", sid) is None:
        return False
    sizes = tx.rows(
        "SELECT id, octet_length(c0) * 8 FROM search_content WHERE id BETWEEN ? AND ? ORDER BY id LIMIT ?",
        *(*span(sid), BATCH_ROWS // 4),
    )  # Erasing is several times slower than adding, so the batch is smaller.
    end = _batch_end(sizes) or 0
    erase(tx, [at for at, _ in sizes if at <= end])
    if tx.value("SELECT 1 FROM search_content WHERE id BETWEEN ? AND ?", max(end + 1, sid << 32), span(sid)[1]):
        return True
    tx.run("DELETE FROM search_marks WHERE sid = ?", sid)
    return False


def matches(tx: Tx, phrases: list[str], sid: int | None, limit: int) -> list[int]:
    """The best rows that have every phrase, the newest first among equals."""
    query = " ".join('"{}"'.format(phrase.replace('"', '""')) for phrase in phrases)
    within, bounds = ("", ()) if sid is None else ("AND rowid BETWEEN ? AND ?", span(sid))
    sql = f"SELECT rowid FROM search WHERE search MATCH ? {within} ORDER BY bm25(search), rowid DESC LIMIT ?"
    return [at for (at,) in tx.rows(sql, query, *bounds, limit)]


def owner(tx: Tx, at: int) -> Header | None:
    row = tx.row(f"SELECT {', '.join(COLUMNS)} FROM sessions WHERE sid = ?", at >> 32)
    return None if row is None else Header(row)


def is_current(tx: Tx, at: int) -> bool:
    """Whether an indexed row still stands for the message at its place."""
    return bool(
        tx.value(
            "SELECT 1 FROM search_marks m JOIN sessions USING (sid, born) WHERE sid = ?1 >> 32 AND NOT EXISTS "
            f"(SELECT 1 FROM edits WHERE at = ?1 AND (edits.revision, at & {MAX_POSITION}) > (m.head, m.edit))",
            at,
        )
    )


def best_of(texts: dict[int, str], phrases: list[str], limit: int) -> list[int]:
    """`matches`, among texts that are in no index."""
    tx = Tx(MEMORY, readonly=False, timeout=0)
    try:
        tx.rows(f"BEGIN; {_TABLE}")
        add(tx, list(texts.items()))
        return matches(tx, phrases, None, limit)
    finally:
        tx.close(checkpoint=False)
