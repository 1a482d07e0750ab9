"""Text as search sees it: masked, folded, and with a space around each character of an unspaced script."""

import re
from bisect import bisect_left
from typing import Any

from tlstore.model import ansi, dialects
from tlstore.model.codec import decode
from tlstore.model.folding import without_case_or_accents
from tlstore.model.redaction import redact, redact_text

_UNSTORABLE = re.compile("[\0\ud800-\udfff\ufffd-\uffff]")
# Thai, Lao, Myanmar, Khmer, symbols, CJK, Hangul and emoji.
_UNSPACED = re.compile(
    "([\u0e00-\u0eff\u1000-\u11ff\u1780-\u17ff\u2100-\u2bff\u2e80-\u9fff\uac00-\ud7ff\uf900-\ufaff"
    "\U0001f000-\U0003ffff\xa6\xa9\xae\xb0])"
)
_SNIPPET, _LEAD, _WINDOW = 160, 40, 512


def visible_text(body: dict[str, Any]) -> str:
    """What a message says, with credentials masked and no terminal codes."""
    text = dialects.searchable(body)
    if text != body.get("content"):
        # A key such as `password` marks a credential, and the text has no keys.
        masked = redact(body)
        text = text if masked is body else dialects.searchable(masked)
    return redact_text(ansi.without_codes(text))


def indexed_text(raw: bytes) -> str:
    """The folded text of a stored body. A damaged one has none, so that it hides no other message."""
    try:
        body = decode(raw)
    except (ValueError, TypeError, RecursionError):
        return ""
    return fold(visible_text(body)) if isinstance(body, dict) else ""


def fold(text: str) -> str:
    """The form of both documents and queries."""
    if text.isascii():
        return text.lower().replace("\0", " ")
    return " ".join(_UNSPACED.split(_UNSTORABLE.sub(" ", without_case_or_accents(text))))


def phrases(query: str) -> list[str]:
    """One phrase for each word of a query."""
    return list(dict.fromkeys(fold(word) for word in ansi.without_codes(query).split()))


def snippet(text: str, wanted: list[str]) -> str:
    """One line of a text, from just before the first phrase that it has."""
    start = max(0, _locate(text, wanted) - _LEAD)
    line = " ".join(text[start : start + _SNIPPET].split())
    return ("…" if start else "") + line + ("…" if start + _SNIPPET < len(text) else "")


def _locate(text: str, wanted: list[str]) -> int:
    """Where a phrase is: one with its punctuation if possible, so that `c++` is not placed at a lone "c"."""
    exact = "|".join(re.escape(phrase.strip()) for phrase in wanted if re.search(r"[^\w\s]", phrase))
    if exact and (offset := _find(text, re.compile(exact))) is not None:
        return offset
    words = (re.findall(r"[^\W_]+", phrase)[:8] or phrase.split()[:1] for phrase in wanted)
    either = "|".join(r"[\W_]*".join(map(re.escape, parts)) for parts in words if parts)
    return _find(text, re.compile(rf"(?<![^\W_])(?:{either})(?![^\W_])")) or 0


def _find(text: str, pattern: re.Pattern[str]) -> int | None:
    # Folding changes lengths, so find the window first, and then the prefix that folds to the match's offset.
    for start in range(0, len(text), _WINDOW // 2):
        window = text[start : start + _WINDOW]
        if match := pattern.search(fold(window)):
            return start + bisect_left(range(len(window)), match.start(), key=lambda end: len(fold(window[:end])))
    return None
