"""The punctuation of a query. The index knows only words, so its matches are checked against their text."""

import re
import unicodedata
from collections.abc import Callable, Iterable

_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_SENTENCE_MARKS = ".,;:?!\u3002\u3001 "
_APOSTROPHES = "'\u2019"


class Literals:
    """What a folded text must hold of a query's phrases, besides their words. It is false if that is nothing."""

    def __init__(self, phrases: list[str]) -> None:
        # People quote a phrase and end a question without meaning to search for those marks.
        bare = [phrase.lstrip(_QUOTES).rstrip(_QUOTES + _SENTENCE_MARKS) or phrase for phrase in phrases]
        self._required = [_pattern(phrase) for phrase in bare if _is_punctuated(phrase)]
        self._preferred = [_pattern(phrase) for phrase in phrases if phrase not in bare and _is_punctuated(phrase)]

    def __bool__(self) -> bool:
        return bool(self._required or self._preferred)

    def best(self, ranked: Iterable[int], text_of: Callable[[int], str], limit: int) -> list[int]:
        """The first rows that hold the punctuation, with those that have the query exactly as typed in front."""
        exact, near = list[int](), list[int]()
        for at in ranked:
            text = text_of(at)
            if all(pattern.search(text) for pattern in self._required):
                (exact if all(pattern.search(text) for pattern in self._preferred) else near).append(at)
                if len(exact) == limit:
                    break
        return (exact + near)[:limit]


def _is_punctuated(phrase: str) -> bool:
    return any(unicodedata.category(character)[0] in "PS" for character in phrase)


def _pattern(phrase: str) -> re.Pattern[str]:
    """Matches a phrase, but not as part of a longer word: `50%` is not in `150%`."""
    phrase = phrase.strip()
    first, *rest = (f"[{_APOSTROPHES}]" if each in _APOSTROPHES else re.escape(each) for each in phrase)
    # Looking back from the second character leaves the pattern a literal start, which is found much faster.
    start = r"(?<![^\W_].)" if phrase[0].isalnum() else ""
    end = r"(?![^\W_])" if phrase[-1].isalnum() else ""
    return re.compile(first + start + "".join(rest) + end)
