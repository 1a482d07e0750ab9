"""Comparing text in any case or accent."""

import re
import unicodedata

# Accents, Hebrew and Arabic vowel points, and variation selectors.
_MARKS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u065f\u1dc0-\u1dff\ufe00-\ufe0f]")


def without_case_or_accents(text: str) -> str:
    if text.isascii():
        return text.lower()
    decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", _MARKS.sub("", decomposed))


def contains(text: str | None, part: str) -> bool:
    return text is not None and without_case_or_accents(part) in without_case_or_accents(text)
