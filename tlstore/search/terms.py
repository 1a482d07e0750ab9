"""The text of a query, in the forms that matching needs."""

import unicodedata
from typing import NamedTuple

from tlstore.model.limits import check_text
from tlstore.search import table, text
from tlstore.search.punctuation import Literals
from tlstore.storage.engine.connection import Tx

_QUERY_CHARACTERS = 4096


class Terms(NamedTuple):
    """With `partial`, the last of the words may be the start of one. `expression` is for FTS5, and needs a word."""

    phrases: list[str]
    partial: bool
    words: list[str]
    expression: str
    literals: Literals


def check_query(query: str) -> str:
    return check_text(query, "the query", _QUERY_CHARACTERS)


def terms_of(tx: Tx, query: str, partial: bool) -> Terms | None:
    """None if the query has nothing to look for."""
    typed = text.phrases(query)
    phrases = list(dict.fromkeys(typed))
    words = table.tokens(tx, " ".join(phrases))
    # A word is whole if punctuation follows it, or if the query has it earlier too.
    partial = (
        partial and bool(words) and typed.count(typed[-1]) == 1 and unicodedata.category(typed[-1][-1])[0] in "LNM"
    )
    quoted = " ".join('"{}"'.format(phrase.replace('"', '""')) for phrase in phrases)
    literals = Literals(phrases, partial, has_words=bool(words))
    return Terms(phrases, partial, words, quoted + "*" * partial if words else "", literals) if phrases else None
