"""One way to recognise a credential.

Every pattern is bounded or possessive, so that matching is linear. None takes a string's closing quote or half of an
escape, so that JSON stays valid once the match is masked. What comes before a prefix can only rule a match out, so a
stream may store it before the prefix arrives.

The search index holds masked text, so a change to any rule needs a new version of the index.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

MASK = "[REDACTED]"

# Given a name and its value, whether the value is a secret.
Judge = Callable[[str, str], bool]

# How far past its prefix a rule reads before `accept` decides. Each rejected value costs no more than this.
LOOKAHEAD = 400
# How far before its prefix a rule reads.
LOOKBEHIND = 20
LONGEST_PREFIX = 28

# A credential starts a word, and an escape such as \n or %20 ends the word before it.
_WORD_START = r"(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2})|(?<=\\u[0-9a-fA-F]{4})"
_WORD_START_OR_CAMEL_HUMP = _WORD_START + "|(?<=[a-z])(?=[A-Z])"


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    """Patterns are compiled on first use: together they would take longer than the rest of start-up."""
    return re.compile(pattern, re.ASCII)


class Rule(NamedTuple):
    """A credential that begins with one of `prefixes`, or that one of them announces."""

    prefixes: tuple[str, ...]
    rest: str  # what follows the prefix; if it has groups, only the last one that matched is secret
    growing: str  # matches all that follows the prefix for as long as more text could change the verdict
    accept: Callable[[str, re.Match[str]], bool] | None = None  # given the prefix as written, and the match of `rest`
    any_case: bool = False
    starts_word: bool = True
    not_after: str = ""  # a pattern for the text just before the prefix that rules it out
    digits_before: bool = False  # whether the digits just before the prefix are a part of the credential
    lookahead: int = LOOKAHEAD
    slack: int = 8  # how far past a match's end more text could still extend it

    def may_start(self, text: str, at: int) -> bool:
        """Whether what comes before an offset allows a prefix there."""
        word_start = _WORD_START_OR_CAMEL_HUMP if self.any_case else _WORD_START
        if self.starts_word and not compiled(word_start).match(text, at):
            return False
        return not (self.not_after and compiled(self.not_after).search(text, max(0, at - LOOKBEHIND), at))

    def match(self, text: str, start: int, end: int) -> re.Match[str] | None:
        """The match of `rest`, if the prefix at `text[start:end]` leads to a credential."""
        pattern = compiled(self.rest)
        match = pattern.match(text, end, len(text) if self.accept is None else end + self.lookahead)
        if match is None or not self.may_start(text, start):
            return None
        if self.accept is None:
            return match
        return pattern.match(text, end) if self.accept(text[start:end], match) else None
