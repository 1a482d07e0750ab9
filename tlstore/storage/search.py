"""The search index: an FTS5 table of message text, and how far it has followed each session."""

import json
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, cast

import apsw

from tlstore.storage.engine.connection import MEMORY, Tx
from tlstore.storage.tables.keys import MAX_POSITION, span
from tlstore.storage.tables.messages import BATCH_BYTES, BATCH_ROWS

_TOKENIZER = "unicode61", "remove_diacritics", "0", "categories", "L* N* M* Co So"
_TABLE = f'CREATE VIRTUAL TABLE search USING fts5(text, tokenize = "{" ".join(map(repr, _TOKENIZER))}")'
# The table keeps its own copy of the text, because erasing a row's terms takes the text that they came from.
# The mark of sid 0 is the whole index's: `head` is its revision, `position` counts erased rows, and `edit` says
# whether the terms of removed rows await a merge.
_CREATE = f"""
{_TABLE};
INSERT INTO search (search, rank) VALUES ('secure-delete', 1);
CREATE TABLE search_marks (sid INTEGER PRIMARY KEY, born INTEGER, head INTEGER, edit INTEGER, position INTEGER);
INSERT INTO search_marks VALUES (0, 0, 0, 0, 0)
"""
_FLUSH = "INSERT INTO search (search) VALUES ('flush')"
_PARTS = "search_marks", "search_data", "search_idx", "search_content", "search_docsize", "search_config"
_ORPHANS = "SELECT sid FROM search_marks m WHERE sid AND born IS NOT (SELECT born FROM sessions WHERE sid = m.sid)"

_MERGE_PAGES = 200

# Erasing a row's terms in place costs about as much as merging this many rows.
_ERASE_COST = 40
_FEW_ROWS = 200
_CLEAN, _MERGE_DUE, _MERGING = range(3)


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


def text_at(tx: Tx, at: int) -> str:
    return str(tx.value("SELECT c0 FROM search_content WHERE id = ?", at) or "")


def add(tx: Tx, texts: list[tuple[int, str]]) -> None:
    tx.run_many("INSERT INTO search (rowid, text) VALUES (?, ?)", [row for row in sorted(texts) if row[1]])


def erase(tx: Tx, ats: list[int]) -> None:
    """Remove rows, and every trace of the terms that only they had."""
    found = [(at, text) for at in sorted(ats) if (text := text_at(tx, at))]
    if found:
        tx.run_many("DELETE FROM search WHERE rowid = ?", [(at,) for at, _ in found])
        tx.run(_FLUSH)
        _rename_pages(tx, " ".join(text for _, text in found))
        tx.run("UPDATE search_marks SET position = position + ? WHERE sid = 0", len(found))


def _abandon(tx: Tx, ats: list[int]) -> None:
    """Remove rows, and leave their terms for `compact` to drop."""
    _command(tx, "secure-delete", 0)
    tx.run_many("DELETE FROM search WHERE rowid = ?", [(at,) for at in ats])
    tx.run(_FLUSH)
    _command(tx, "secure-delete", 1)
    tx.run("UPDATE search_marks SET edit = ? WHERE sid = 0", _MERGE_DUE)


def _has_more_rows(tx: Tx, than: int) -> bool:
    return tx.value("SELECT 1 FROM search_docsize LIMIT 1 OFFSET ?", than) is not None


def _merge_state(tx: Tx) -> int:
    """A merge is also due once a third of the rows have been erased, which empties pages but frees none."""
    state, erased = tx.row("SELECT edit, position FROM search_marks WHERE sid = 0") or (_CLEAN, 0)
    return _MERGE_DUE if erased and not _has_more_rows(tx, 2 * erased) else int(state)


def needs_compacting(tx: Tx) -> bool:
    return _merge_state(tx) != _CLEAN


def compact(tx: Tx) -> bool:
    """Do a batch of merging the index into one dense segment, and return whether there may be more."""
    if _merge_state(tx) == _MERGE_DUE:
        # With a higher `usermerge`, a few new segments would pause this merge, and it would seem to have ended.
        _command(tx, "usermerge", 2)
        # FTS5 leaves a lone segment as it is, so give it another.
        tx.rows(f"INSERT INTO search (rowid, text) VALUES (0, 'x'); {_FLUSH}")
        state = _MERGING if _merge(tx, -_MERGE_PAGES) else _MERGE_DUE
        tx.rows("DELETE FROM search WHERE rowid = 0; UPDATE search_marks SET position = 0 WHERE sid = 0")
    else:
        state = _MERGING if _merge(tx, _MERGE_PAGES) else _CLEAN
    tx.run("UPDATE search_marks SET edit = ? WHERE sid = 0", state)
    return state != _CLEAN


def _merge(tx: Tx, pages: int) -> bool:
    """Whether there was anything to merge. A negative count starts a merge of every segment."""
    before = tx.connection.total_changes()
    _command(tx, "merge", pages)
    return tx.connection.total_changes() - before > 1


def _command(tx: Tx, command: str, value: int) -> None:
    tx.run("INSERT INTO search (search, rank) VALUES (?, ?)", command, value)


def _tokens(tx: Tx, text: str) -> list[str]:
    tokenize = tx.connection.fts5_tokenizer(_TOKENIZER[0], list(_TOKENIZER[1:]))
    found = tokenize(text.encode(), apsw.FTS5_TOKENIZE_DOCUMENT, None, include_offsets=False, include_colocated=False)
    return cast("list[str]", found)


def _rename_pages(tx: Tx, erased: str) -> None:
    """FTS5 files each page under the start of its first term. During a merge, that key can outlive the term."""
    terms = sorted(f"0{token}".encode() for token in set(_tokens(tx, erased)))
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


def is_quicker_to_merge(tx: Tx, sids: list[int]) -> bool:
    """Whether these sessions have so many of the rows that rewriting the index beats erasing each one's terms."""
    rows = sum(tx.value("SELECT count(*) FROM search_docsize WHERE id BETWEEN ? AND ?", *span(sid)) for sid in sids)
    return rows > _FEW_ROWS and not _has_more_rows(tx, rows * _ERASE_COST)


def erase_orphans(tx: Tx, sids: list[int], by_merge: bool) -> int:
    """Erase a batch of deleted sessions' rows, and return how many of the first `sids` have none left.

    With `by_merge` their terms stay in the file until `compact` has finished.
    """
    if not exists(tx):
        return len(sids)
    # Erasing in place is several times slower than adding, so its batch is smaller.
    rows, size = (BATCH_ROWS, BATCH_BYTES) if by_merge else (BATCH_ROWS // 4, BATCH_BYTES // 8)
    ats, done = list[int](), 0
    sql = "SELECT id, octet_length(c0) FROM search_content WHERE id BETWEEN ? AND ? ORDER BY id LIMIT ?"
    for sid in sids:
        if tx.value(f"{_ORPHANS} AND sid = ?", sid) is not None:
            left = tx.rows(sql, *span(sid), rows + 1)[::-1]
            while left and len(ats) < rows and size > 0:
                at, length = left.pop()
                ats.append(at)
                size -= length or 0
            if left:
                break
            tx.run("DELETE FROM search_marks WHERE sid = ?", sid)
        done += 1
    if ats:
        (_abandon if by_merge else erase)(tx, ats)
    return done


def matches(tx: Tx, phrases: list[str], sid: int | None, limit: int) -> list[int]:
    """The best rows that have the words of every phrase, the newest first among equals."""
    within, bounds = ("", ()) if sid is None else ("AND rowid BETWEEN ? AND ?", span(sid))
    if _tokens(tx, " ".join(phrases)):
        query = " ".join('"{}"'.format(phrase.replace('"', '""')) for phrase in phrases)
        sql = f"SELECT rowid FROM search WHERE search MATCH ? {within} ORDER BY bm25(search), rowid DESC LIMIT ?"
    elif query := max((phrase.strip() for phrase in phrases), key=len):
        # Punctuation alone, such as `=>`, has no entry in the index.
        sql = f"SELECT rowid FROM search_content WHERE instr(c0, ?) {within} ORDER BY rowid DESC LIMIT ?"
    else:
        return []
    return [at for (at,) in tx.rows(sql, query, *bounds, limit)]


def is_current(tx: Tx, at: int) -> bool:
    """Whether an indexed row still stands for the message at its place."""
    return bool(
        tx.value(
            "SELECT 1 FROM search_marks m JOIN sessions USING (sid, born) WHERE sid = ?1 >> 32 AND NOT EXISTS "
            f"(SELECT 1 FROM edits WHERE at = ?1 AND (edits.revision, at & {MAX_POSITION}) > (m.head, m.edit))",
            at,
        )
    )


@contextmanager
def scratch(texts: dict[int, str]) -> Iterator[Tx]:
    """An index in memory, for texts that are in no other."""
    tx = Tx(MEMORY, readonly=False, timeout=0)
    try:
        tx.rows(f"BEGIN; {_TABLE}")
        add(tx, list(texts.items()))
        yield tx
    finally:
        tx.close(checkpoint=False)
