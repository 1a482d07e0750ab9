"""Text too long to index whole. The index has its start, and a Bloom filter of all its words says when to read it."""

from binascii import crc32
from collections.abc import Iterator
from hashlib import blake2b

from tlstore.model.limits import LARGEST_INTEGER
from tlstore.search import punctuation, table
from tlstore.search._scan import filter_of, may_hold
from tlstore.search.table import Entry, Facts
from tlstore.search.terms import Terms
from tlstore.search.text import Document
from tlstore.storage.engine.connection import Tx, scratch
from tlstore.storage.tables.selection import Sql, joined

# These bound the work that one message causes under the write lock.
INDEXED_CHARACTERS = 32 << 10
_FILTER_BYTES = 256 << 10
_BYTES_PER_WORD = 2
# A filter also has this much of the start of each word, for a query whose last word is unfinished.
_START = 3
_FILTERS_PAGE = 64
# Windows overlap by more than a folded word of a query.
_WINDOW, _OVERLAP = 256 << 10, 32 << 10


def entry(document: Document) -> Entry:
    """What the index holds of a message."""
    at, text, role = document.at, document.text, document.role
    if not text:
        return Entry(at, "", None)
    facts = Facts(blake2b(text.encode(), digest_size=8).digest(), role, punctuation.bits_of(text), None)
    if len(text) <= INDEXED_CHARACTERS:
        return Entry(at, text, facts)
    hashes = set[int]()
    with scratch("") as tx:
        for words in map(set, _windows(tx, text)):
            hashes.update(crc32(word.encode()) for word in words | {f"{word[:_START]}*" for word in words})
    facts.bits = filter_of(list(hashes), min(_FILTER_BYTES, 64 + _BYTES_PER_WORD * len(hashes)))
    # A cut inside a word would index a word that the text does not have.
    return Entry(at, text[:INDEXED_CHARACTERS].rpartition(" ")[0], facts)


def _windows(tx: Tx, text: str) -> Iterator[list[str]]:
    """The words of overlapping parts of a text, without those that a part's edge may have cut."""
    for start in range(0, len(text), _WINDOW - _OVERLAP):
        end = start + _WINDOW
        # The padding joins a cut word, and otherwise is a word of its own. Either way it is the one dropped.
        yield table.tokens(tx, f"{'x' if start else 'x '}{text[start:end]}{'x' if end < len(text) else ' x'}")[1:-1]


def candidates(tx: Tx, terms: Terms, conditions: list[Sql]) -> Iterator[int]:
    """The ids of the long messages that may have the words, newest first. `conditions` are on `search_rows r`."""
    words = terms.words[:]
    if terms.partial and len(last := words.pop()) >= _START:
        words.append(f"{last[:_START]}*")
    hashes, before = [crc32(word.encode()) for word in words], LARGEST_INTEGER
    where = joined(" AND ", [Sql("f.id < ?"), *conditions])
    source = "search_filters f CROSS JOIN search_rows r USING (id)" if conditions else "search_filters f"
    sql = f"SELECT f.id, CAST(bits AS BLOB) FROM {source} WHERE {where.text} ORDER BY f.id DESC LIMIT {_FILTERS_PAGE}"
    while before and (rows := tx.rows(sql, before, *where.values)):
        yield from [id for id, bits in rows if bits is None or may_hold(bits, hashes)]
        before = rows[-1][0] if len(rows) == _FILTERS_PAGE else 0


def has_phrases(tx: Tx, text: str, terms: Terms) -> bool:
    """Whether a folded text has the words of each phrase in a row, as the index would find them."""
    if not all(word in text for word in terms.words):
        return False
    wanted = [f" {' '.join(words)} " for phrase in terms.phrases if (words := table.tokens(tx, phrase))]
    if terms.partial:
        wanted[-1] = wanted[-1].removesuffix(" ")
    windows = _windows(tx, text)
    while wanted and (window := next(windows, None)) is not None:
        spaced = f" {' '.join(window)} "
        wanted = [phrase for phrase in wanted if phrase not in spaced]
    return not wanted
