"""Text too long to index whole. The index has its start, and a Bloom filter of all its words says when to read it."""

from binascii import crc32
from collections.abc import Iterator

from tlstore.search import table
from tlstore.search.table import Entry
from tlstore.storage.engine.connection import Tx, scratch

# These bound the work that one message causes under the write lock.
INDEXED_CHARACTERS = 32 << 10
_FILTER_BYTES = 256 << 10
_BYTES_PER_WORD = 2
# Windows overlap by more than a folded word of a query.
_WINDOW, _OVERLAP = 256 << 10, 32 << 10


def entry(at: int, text: str) -> Entry:
    """What the index holds of a folded text."""
    if len(text) <= INDEXED_CHARACTERS:
        return Entry(at, text, None)
    with scratch("") as tx:
        hashes = {crc32(word.encode()) for words in _windows(tx, text) for word in set(words)}
    bits = bytearray(min(_FILTER_BYTES, 64 + _BYTES_PER_WORD * len(hashes)))
    for hashed in hashes:
        for bit in _bits_of(hashed, len(bits)):
            bits[bit >> 3] |= 1 << (bit & 7)
    # A cut inside a word would index a word that the text does not have.
    return Entry(at, text[:INDEXED_CHARACTERS].rpartition(" ")[0], bytes(bits))


def _bits_of(hashed: int, size: int) -> tuple[int, int]:
    return hashed % (size * 8), (hashed * 0x9E3779B1 >> 24) % (size * 8)


def _windows(tx: Tx, text: str) -> Iterator[list[str]]:
    """The words of overlapping parts of a text, without those that a part's edge may have cut."""
    for start in range(0, len(text), _WINDOW - _OVERLAP):
        end = start + _WINDOW
        # The padding joins a cut word, and otherwise is a word of its own. Either way it is the one dropped.
        yield table.tokens(tx, f"{'x' if start else 'x '}{text[start:end]}{'x' if end < len(text) else ' x'}")[1:-1]


def candidates(tx: Tx, phrases: list[str], sid: int | None, *, punctuated: bool) -> Iterator[int]:
    """The long messages that may have the words of every phrase, newest session first."""
    if not table.has_filters(tx):
        return
    hashes = [crc32(word.encode()) for word in table.tokens(tx, " ".join(phrases))]
    for at, bits in table.filters(tx, sid) if hashes or punctuated else ():
        if not bits or all(bits[bit >> 3] >> (bit & 7) & 1 for each in hashes for bit in _bits_of(each, len(bits))):
            yield at


def has_phrases(tx: Tx, text: str, phrases: list[str]) -> bool:
    """Whether a folded text has the words of each phrase in a row, as the index would find them."""
    wanted = [words for phrase in phrases if (words := table.tokens(tx, phrase))]
    if not all(word in text for words in wanted for word in words):
        return False
    missing, windows = {f" {' '.join(words)} " for words in wanted}, _windows(tx, text)
    while missing and (window := next(windows, None)) is not None:
        joined = f" {' '.join(window)} "
        missing = {phrase for phrase in missing if phrase not in joined}
    return not missing
