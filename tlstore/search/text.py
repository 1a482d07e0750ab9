"""Text as search sees it: masked, folded, and with a space around each character of an unspaced script."""

import re
from bisect import bisect_left
from typing import Any

from tlstore.model import ansi, dialects
from tlstore.model.codec import decode
from tlstore.model.dialects.parsing import parse
from tlstore.model.dialects.views import searchable_in
from tlstore.model.folding import without_case_or_accents
from tlstore.model.redaction import redact, redact_text
from tlstore.model.untracked import Untracked
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import messages

_UNSTORABLE = re.compile("[\0\ud800-\udfff\ufffd-\uffff]")
# Thai, Lao, Myanmar, Khmer, symbols, CJK, Hangul and emoji.
_UNSPACED = re.compile(
    "([\u0e00-\u0eff\u1000-\u11ff\u1780-\u17ff\u2100-\u2bff\u2e80-\u9fff\uac00-\ud7ff\uf900-\ufaff"
    "\U0001f000-\U0003ffff\xa6\xa9\xae\xb0])"
)
_SNIPPET, _LEAD, _WINDOW = 160, 40, 512
ROLES = "system", "developer", "user", "assistant", "tool"
_ROLE_NUMBERS: dict[str | None, int] = {role: number for number, role in enumerate(ROLES, 1)}


class Document(Untracked):
    """A message's key and folded text. `role` counts from 1 in `ROLES`, and is 0 for any other."""

    at: int
    text: str
    role: int


def visible_text(body: dict[str, Any]) -> str:
    """What a message says, with credentials masked and no terminal codes."""
    return _masked(body, dialects.searchable(body))


def _masked(body: dict[str, Any], text: str) -> str:
    if text != body.get("content"):
        # A key such as `password` marks a credential, and the text has no keys.
        masked = redact(body)
        text = text if masked is body else dialects.searchable(masked)
    return redact_text(ansi.without_codes(text))


def document(at: int, raw: bytes) -> Document:
    """A damaged body has no text, so that it hides no other message."""
    try:
        body = decode(raw)
    except (ValueError, TypeError, RecursionError):
        body = None
    if not isinstance(body, dict):
        return Document(at, "", 0)
    parsed = parse(body)
    role = _ROLE_NUMBERS.get(parsed.role, 0)
    return Document(at, fold(_masked(body, searchable_in(parsed))), role)


def stored_text(tx: Tx, at: int) -> str:
    return "".join(document(at, raw).text for _, raw in messages.bodies(tx, at - 1, at))


def fold(text: str) -> str:
    """The form of both documents and queries."""
    if text.isascii():
        return text.lower().replace("\0", " ")
    return "\n".join([fold(line) if line.isascii() else _fold_line(line) for line in text.split("\n")])


def _fold_line(line: str) -> str:
    return " ".join(_UNSPACED.split(_UNSTORABLE.sub(" ", without_case_or_accents(line))))


def phrases(query: str) -> list[str]:
    """One phrase for each word of a query."""
    return [phrase for word in ansi.without_codes(query).split() if (phrase := fold(word)).strip()]


def snippet(text: str, wanted: list[str], partial: bool = False) -> str:
    """One line of a text, from just before the first phrase that it has."""
    start = max(0, _locate(text, wanted, partial) - _LEAD)
    line = " ".join(text[start : start + _SNIPPET].split())
    return ("…" if start else "") + line + ("…" if start + _SNIPPET < len(text) else "")


def _locate(text: str, wanted: list[str], partial: bool) -> int:
    """Where a phrase is: one with its punctuation if possible, so that `c++` is not placed at a lone "c"."""
    exact = "|".join(re.escape(phrase.strip()) for phrase in wanted if re.search(r"[^\w\s]", phrase))
    if exact and (offset := _find(text, re.compile(exact))) is not None:
        return offset
    words = (re.findall(r"[^\W_]+", phrase)[:8] or phrase.split()[:1] for phrase in wanted)
    either = "|".join(r"[\W_]*".join(map(re.escape, parts)) for parts in words if parts)
    rest = r"[^\W_]*" if partial else ""
    return _find(text, re.compile(rf"(?<![^\W_])(?:{either}{rest})(?![^\W_])")) or 0


def _find(text: str, pattern: re.Pattern[str]) -> int | None:
    # Folding changes lengths, so find the window first, and then the prefix that folds to the match's offset.
    for start in range(0, len(text), _WINDOW // 2):
        window = text[start : start + _WINDOW]
        if match := pattern.search(fold(window)):
            return start + bisect_left(range(len(window)), match.start(), key=lambda end: len(fold(window[:end])))
    return None
