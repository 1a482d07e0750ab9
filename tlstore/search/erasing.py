"""Removing rows from the index, with every trace of their terms: in place, or by merging its segments."""

import json
from bisect import bisect_left

from tlstore.search import table
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables.keys import span
from tlstore.storage.tables.messages import BATCH_BYTES, BATCH_ROWS

_FLUSH = "INSERT INTO search (search) VALUES ('flush')"
_ORPHANS = "SELECT sid FROM search_marks m WHERE born IS NOT (SELECT born FROM sessions WHERE sid = m.sid)"
# The FTS5 file formats whose pages `_rekey_pages` can read.
_KNOWN_FORMATS = 4, 5
_MERGE_PAGES = 200
# Erasing a row's terms in place costs about as much as merging this many rows.
_ERASE_COST = 40
_FEW_ROWS = 200


def erase(tx: Tx, ats: list[int], by_merge: bool = False) -> None:
    """Remove rows. With `by_merge`, or in an unknown format, their terms stay until `compact` has finished."""
    if not (found := {at: text for at in sorted(ats) if (text := table.text_at(tx, at))}):
        return
    by_merge = by_merge or tx.value("SELECT v FROM search_config WHERE k = 'version'") not in _KNOWN_FORMATS
    if by_merge:
        _command(tx, "secure-delete", 0)
    tx.run_many("DELETE FROM search WHERE rowid = ?", [(at,) for at in found])
    tx.run(_FLUSH)
    if by_merge:
        _command(tx, "secure-delete", 1)
        tx.run("UPDATE search_state SET merge_state = 'due'")
    else:
        _rekey_pages(tx, " ".join(found.values()))
        tx.run("UPDATE search_state SET erased_rows = erased_rows + ?", len(found))


def orphans(tx: Tx) -> list[int]:
    """The sids that the index holds for deleted sessions."""
    return [sid for (sid,) in tx.rows(_ORPHANS)]


def is_quicker_to_merge(tx: Tx, sids: list[int]) -> bool:
    """Whether these sessions have so many of the rows that rewriting the index beats erasing each one's terms."""
    rows = sum(tx.value("SELECT count(*) FROM search_docsize WHERE id BETWEEN ? AND ?", *span(sid)) for sid in sids)
    return rows > _FEW_ROWS and not _has_more_rows(tx, rows * _ERASE_COST)


def erase_orphans(tx: Tx, sids: list[int], by_merge: bool) -> int:
    """Erase a batch of deleted sessions' rows, and return how many of the first `sids` have none left."""
    if table.revision(tx) is None:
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
    erase(tx, ats, by_merge)
    return done


def _has_more_rows(tx: Tx, than: int) -> bool:
    return tx.value("SELECT 1 FROM search_docsize LIMIT 1 OFFSET ?", than) is not None


def merge_state(tx: Tx) -> str:
    """`clean`, `due` or `merging`. Erasing in place frees no pages, so a third of the rows erased makes it due."""
    state, erased = tx.row("SELECT merge_state, erased_rows FROM search_state") or ("clean", 0)
    return "due" if erased and not _has_more_rows(tx, 2 * erased) else str(state)


def compact(tx: Tx) -> bool:
    """Do a batch of merging the index into one dense segment, and return whether there may be more."""
    if merge_state(tx) == "due":
        # With a higher `usermerge`, a few new segments would pause this merge, and it would seem to have ended.
        _command(tx, "usermerge", 2)
        # FTS5 leaves a lone segment as it is, so give it another.
        tx.rows(f"INSERT INTO search (rowid, text) VALUES (0, 'x'); {_FLUSH}")
        state = "merging" if _merge(tx, -_MERGE_PAGES) else "due"
        tx.rows("DELETE FROM search WHERE rowid = 0; UPDATE search_state SET erased_rows = 0")
    else:
        state = "merging" if _merge(tx, _MERGE_PAGES) else "clean"
    tx.run("UPDATE search_state SET merge_state = ?", state)
    return state != "clean"


def _merge(tx: Tx, pages: int) -> bool:
    """Whether there was anything to merge. A negative count starts a merge of every segment."""
    before = tx.connection.total_changes()
    _command(tx, "merge", pages)
    return tx.connection.total_changes() - before > 1


def _command(tx: Tx, command: str, value: int) -> None:
    tx.run("INSERT INTO search (search, rank) VALUES (?, ?)", command, value)


def _rekey_pages(tx: Tx, erased: str) -> None:
    """FTS5 keys each page by a prefix of its first term. During a merge, that key can outlive the term."""
    terms = sorted(f"0{token}".encode() for token in set(table.tokens(tx, erased)))
    pages_of_terms = (
        "SELECT term, pgno >> 1 FROM search_idx WHERE segid = ?1 AND length(term) > 2 AND term IN (SELECT "
        "(SELECT max(term) FROM search_idx WHERE segid = ?1 AND term <= unhex(value)) FROM json_each(?2))"
    )
    wanted, segment = json.dumps([term.hex() for term in terms]), 0
    while segment := tx.value("SELECT min(segid) FROM search_idx WHERE segid > ?", segment):
        for key, page in tx.rows(pages_of_terms, segment, wanted):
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
