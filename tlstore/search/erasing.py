"""Taking text out of the index so that no trace of it stays: a few rows in place, or else the whole index.

FTS5's `secure-delete` removes a row's terms from their pages at once, and never writes a delete marker, which would
spell the term. It also replaces a page's key that spelled one. It misses the pages that an unfinished merge has
already copied, which go when `merge_some` finishes that merge.
"""

import json

from tlstore.search import table, vocabulary
from tlstore.storage.engine.connection import DamageError, Tx
from tlstore.storage.tables import search_index
from tlstore.storage.tables.messages import BATCH_BYTES, BATCH_ROWS

_MERGE_PAGES = 200
_MOST_WORDS = 1 << 20
# The tables that grow with the store, each with its key and the size of a row. The marks go last.
_GROWING = {
    "search_data": ("id", "length(block)"),
    "search_idx": ("segid, term", "length(term)"),
    "search_content": ("id", "octet_length(c0)"),
    "search_rows": ("id", "0"),
    "search_words": ("first", "length(words)"),
    "search_docsize": ("id", "0"),
    "search_filters": ("id", "length(bits)"),
    "search_marks": ("sid", "0"),
}

# The words of rows, by id and digest, which stay true whatever happens to the index.
Words = dict[tuple[int, bytes], list[str]]


def _rows(tx: Tx, ats: list[int]) -> list[tuple[int, bytes]]:
    sql = "SELECT id, digest FROM search_rows WHERE at IN (SELECT value FROM json_each(?)) ORDER BY id"
    return tx.rows(sql, json.dumps(ats)) if ats else []


def look_up(tx: Tx, ats: list[int], known: Words) -> None:
    """Make `known` the words of these rows and their neighbours. It is slow, and needs no write lock."""
    rows = _rows(tx, ats)
    if all(row in known for row in rows):
        return
    for row in known.keys() - rows:
        del known[row]
    for row in rows:
        if row not in known:
            run = vocabulary.run_of(tx, row[0])
            words = vocabulary.words_by_row(tx, run)
            for id, digest in tx.rows("SELECT id, digest FROM search_rows WHERE id BETWEEN ? AND ?", *run[:2]):
                known[id, digest] = words.get(id, [])


def erase(tx: Tx, ats: list[int], known: Words) -> None:
    """Remove rows in place."""
    look_up(tx, ats, known)
    if not (words := {row[0]: known[row] for row in _rows(tx, ats)}):
        return
    texts = [(id, _padded(tx, id, held)) for id, held in words.items()]
    tx.run_many("INSERT INTO search (search, rowid, text) VALUES ('delete', ?, ?)", texts)
    tx.run("INSERT INTO search (search) VALUES ('flush')")
    for name in "search_rows", "search_filters":
        tx.run_many(f"DELETE FROM {name} WHERE id = ?", [(id,) for id in words])
    while words:
        run = vocabulary.run_of(tx, min(words))
        vocabulary.forget(tx, run, {word for id in [*words] if id <= run.last for word in words.pop(id)})
    tx.run("UPDATE search_state SET must_merge = 1")


def _padded(tx: Tx, id: int, words: list[str]) -> str:
    """A text with a row's words, and as many of them as it had, since FTS5 subtracts that from its total."""
    count = 0
    for byte in tx.value("SELECT CAST(sz AS BLOB) FROM search_docsize WHERE id = ?", id) or b"":
        count = count << 7 | byte & 0x7F
    if not len(words) <= count <= _MOST_WORDS or (count and not words):
        raise DamageError("the search index has lost the words of a row")
    return " ".join(words + words[:1] * (count - len(words)))


def must_merge(tx: Tx) -> bool:
    """Whether rows have been erased since the index last had no merge under way."""
    return bool(tx.value("SELECT must_merge FROM search_state"))


def merge_some(tx: Tx) -> bool:
    """Do a batch of the merging that FTS5 has begun or is due to, if need be. Returns whether there may be more."""
    if not must_merge(tx):
        return False
    before = tx.connection.total_changes()
    tx.run("INSERT INTO search (search, rank) VALUES ('merge', ?)", _MERGE_PAGES)
    if not (merged := tx.connection.total_changes() - before > 1):
        tx.run("UPDATE search_state SET must_merge = 0")
    return merged


def drop_some(tx: Tx) -> bool:
    """Delete a batch of a retired index, or its tables once they are empty. Returns whether there is more."""
    if not search_index.exists(tx) or not table.is_retired(tx):
        return False  # Another process has finished it.
    for name, (key, size) in _GROWING.items():
        if tx.value("SELECT 1 FROM sqlite_schema WHERE name = ?", name) is None:
            continue
        rows = f"FROM {name} {'WHERE sid > 0' if key == 'sid' else ''} ORDER BY {key} LIMIT ?"
        count = total = 0
        for (length,) in tx.rows(f"SELECT {size} {rows}", BATCH_ROWS * 4):
            count, total = count + 1, total + (length or 0)
            if total >= BATCH_BYTES * 4:
                break
        if count:
            tx.run(f"DELETE FROM {name} WHERE ({key}) IN (SELECT {key} {rows})", count)
            return True
    table.drop(tx)
    return False
