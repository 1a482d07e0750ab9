"""The distinct words of each run of indexed rows.

Erasing a row from FTS5 takes the row's words, and by then its message is gone. A copy of the text would be as large
as the store. The words of a whole run are a tenth of that, and the index says which of them each row has.
"""

import json
import re
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from tlstore.model.limits import LARGEST_INTEGER
from tlstore.storage.engine.connection import DamageError, Tx

# A run takes rows until it has this much text. A longer one is smaller on disk, and slower to erase from.
RUN_CHARACTERS = 32 << 10
_LOST = "the search index has lost the words of its rows"
_HOLDERS = "search WHERE search MATCH '\"' || value || '\"' AND search.rowid BETWEEN ?2 AND ?3"
# A row of `search_words`.
PackedRun = tuple[int, int, bytes]


class Run(NamedTuple):
    """The rows with ids from `first` to `last`, and how many characters have been added to them."""

    first: int
    last: int
    size: int
    words: set[str]


def sql_first(id: str) -> str:
    """The first id of the run that has a row."""
    return f"(SELECT max(first) FROM search_words WHERE first <= {id})"


def _unpacked(raw: bytes) -> str:
    try:
        return zlib.decompress(raw).decode()
    except (zlib.error, TypeError, ValueError):
        raise DamageError(_LOST) from None


def run_of(tx: Tx, id: int) -> Run:
    following = "SELECT min(first) - 1 FROM search_words WHERE first > ?1"
    columns = f"first, ({following}), coalesce(CAST(size AS INTEGER), 0), words"
    if (row := tx.row(f"SELECT {columns} FROM search_words WHERE first = {sql_first('?1')}", id)) is None:
        raise DamageError(_LOST)
    return Run(row[0], row[1] or LARGEST_INTEGER, row[2], set(_unpacked(row[3]).split("\n")) - {""})


def endings(tx: Tx, start: str, low: int, high: int) -> str:
    """A JSON array of what follows `start` in the words of the rows between two ids, and of their neighbours."""
    pattern = re.compile(f"\n{re.escape(start)}(.*)")
    runs = tx.rows(f"SELECT words FROM search_words WHERE first BETWEEN {sql_first('?1')} AND ?2", low, high)
    return _array({ending for (raw,) in runs for ending in pattern.findall(f"\n{_unpacked(raw)}")})


def open_run(tx: Tx, id: int) -> Run:
    """The run that a new row joins."""
    has_room = tx.value("SELECT size < ? FROM search_words ORDER BY first DESC LIMIT 1", RUN_CHARACTERS)
    return run_of(tx, id) if has_room else Run(id, LARGEST_INTEGER, 0, set())


def packed(run: Run) -> PackedRun:
    return run.first, run.size, zlib.compress("\n".join(run.words).encode(), 1)


def store_packed(tx: Tx, runs: list[PackedRun]) -> None:
    tx.run_many("INSERT OR REPLACE INTO search_words VALUES (?, ?, ?)", runs)


def words_by_row(tx: Tx, run: Run) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    sql = f"SELECT search.rowid, value FROM json_each(?1) CROSS JOIN {_HOLDERS}"
    for id, word in tx.rows(sql, _array(run.words), run.first, run.last):
        found.setdefault(id, []).append(word)
    return found


def forget(tx: Tx, run: Run, erased: set[str]) -> None:
    """Take out of a run the words of erased rows that none of its other rows has."""
    if tx.value("SELECT 1 FROM search_rows WHERE id BETWEEN ? AND ?", run.first, run.last) is None:
        tx.run("DELETE FROM search_words WHERE first = ?", run.first)
        return
    sql = f"SELECT value FROM json_each(?1) WHERE NOT EXISTS (SELECT 1 FROM {_HOLDERS})"
    unused = {word for (word,) in tx.rows(sql, _array(erased), run.first, run.last)}
    store_packed(tx, [packed(run._replace(words=run.words - unused))])


def _array(words: Iterable[str]) -> str:
    return json.dumps(sorted(words), ensure_ascii=False)
