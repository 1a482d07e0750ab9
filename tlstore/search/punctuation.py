"""The punctuation of a query. The index knows only words, so its matches are checked against their text."""

import re
import unicodedata

from tlstore.search._scan import union_of

_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_SENTENCE_MARKS = ".,;:?!\u3002\u3001 "
_APOSTROPHES = "'\u2019"
# A bit for each ASCII mark but the apostrophe, which matches a curly one. The commonest are lowest, to store small.
_MARKS = b'.,:"-_?!(){}[]/$*#@=;&%+<>`\\|~^'
# The number of each byte's bit. The lowest stands for all that is not ASCII, and the highest is not kept.
_BIT_NUMBERS = bytes(0 if byte > 127 else _MARKS.find(byte) + 1 or 63 for byte in range(256))


def bits_of(text: str) -> int:
    """Which marks a text has. The index keeps this, so that a query reads only messages that have all of its own."""
    return union_of(text.encode(), _BIT_NUMBERS) & ~(1 << 63)


class Literals:
    """What a folded text must hold of a query's phrases, besides their words. It is false if that is nothing."""

    def __init__(self, phrases: list[str], partial: bool, *, has_words: bool) -> None:
        # People quote a phrase and end a question without meaning to search for those marks.
        bare = [phrase.lstrip(_QUOTES).rstrip(_QUOTES + _SENTENCE_MARKS) or phrase for phrase in phrases]
        required = [phrase for phrase in bare if _is_punctuated(phrase) or not has_words]
        preferred = [phrase for phrase in phrases if phrase not in bare and _is_punctuated(phrase)]
        unfinished = (phrases[-1], bare[-1]) if partial else ()
        self._required = [_pattern(phrase, phrase in unfinished) for phrase in required]
        self._preferred = [_pattern(phrase, phrase in unfinished) for phrase in preferred]
        self.required_bits, self.preferred_bits = _needed_bits(required), _needed_bits(preferred)

    def __bool__(self) -> bool:
        return bool(self._required or self._preferred)

    def allow(self, text: str) -> bool:
        return all(pattern.search(text) for pattern in self._required)

    def are_as_typed(self, text: str) -> bool:
        """Whether the text also has the marks that only rank."""
        return all(pattern.search(text) for pattern in self._preferred)


def _needed_bits(phrases: list[str]) -> int:
    return bits_of("".join(map(str.strip, phrases)).replace("\u2019", "")) if phrases else 0


def _is_punctuated(phrase: str) -> bool:
    return not phrase.isalnum() and any(unicodedata.category(character)[0] in "PS" for character in phrase)


def _pattern(phrase: str, unfinished: bool) -> re.Pattern[str]:
    """Matches a phrase, but not as part of a longer word: `50%` is not in `150%`."""
    phrase = phrase.strip()
    first, *rest = (f"[{_APOSTROPHES}]" if each in _APOSTROPHES else re.escape(each) for each in phrase)
    # Looking back from the second character leaves the pattern a literal start, which is found much faster.
    start = r"(?<![^\W_].)" if phrase[0].isalnum() else ""
    end = r"(?![^\W_])" if phrase[-1].isalnum() and not unfinished else ""
    return re.compile(first + start + "".join(rest) + end)
