"""Mask credentials in text that arrives in chunks."""

import re
from collections import defaultdict
from functools import cache

from tlstore.model import ansi
from tlstore.model.redaction.rule import LONGEST_PREFIX, LOOKBEHIND, Rule, compiled
from tlstore.model.redaction.text import (
    Span,
    Uncoloured,
    all_prefixes,
    credentials,
    digits_start,
    merged_spans,
    prefixes_in,
    redact_start,
)

# No unfinished credential is longer than this without matching already.
_LONGEST_UNFINISHED = 4400
# A held-back credential is cut down to about this much of each end.
_KEPT_END = 768
# A held-back tail that is longer than this loses its terminal codes.
_LONGEST_COLOURED = 65_536
_UNFINISHED_ESCAPE = r"(?:\\\\{0,15}+(?:[nrt]|u[0-9a-fA-F]{0,4})?|%[0-9A-F]{0,2})\Z"


def split_stream(text: str, context: str = "") -> tuple[str, str]:
    """Split streamed text into a redacted part that is safe to store, and a tail that may be a credential.

    Prepend the tail to the next chunk; at the end of the stream, pass it to `redact_text`. The tail is raw, except
    that a very long credential loses its middle, which keeps the cost of each chunk bounded.

    If both are given the `context` from `stream_context`, the parts add up to `redact_text` of the whole,
    however it is cut. Without it, a chunk that starts inside a word may have more masked.
    """
    uncoloured, skip = Uncoloured(text[: ansi.unfinished_code_start(text)]), len(context)
    hold, spans = _first_unsettled(context + uncoloured.text, skip)
    cut = uncoloured.before_codes(hold - skip)
    tail = text[cut:]
    for start, end in reversed(spans):
        if start >= hold and end - start > 3 * _KEPT_END:
            first, last = uncoloured.original((start - skip, end - skip))
            tail = tail[: first - cut] + _shortened(uncoloured.text[start - skip : end - skip]) + tail[last - cut :]
    if len(tail) > _LONGEST_COLOURED:
        tail = ansi.without_codes(tail)
    return redact_start(text, cut, context) if spans else text[:cut], tail


def stream_context(context: str, stored: str) -> str:
    """What `split_stream` needs to know of the text so far, once it has returned one more part to store."""
    return (context + ansi.without_codes(stored))[-LOOKBEHIND - 2 :]


def _first_unsettled(text: str, first: int) -> tuple[int, list[Span]]:
    """From where on more text could change what is masked, and the credentials so far with their names."""
    hold, spans = _first_unfinished(text, first), []
    for rule, (start, end), _ in credentials(text, first):
        spans.append((start, end))
        is_closed_key = rule.prefixes == ("-----BEGIN ",) and text.endswith("-----", 0, end)
        if not is_closed_key and end + rule.slack >= len(text):
            hold = min(hold, start)
    spans = merged_spans(spans)
    while True:
        # A number may be the start of a token, and an escape decides whether a word starts after it.
        earlier = digits_start(text, hold) if text[hold : hold + 1] in ":" else hold
        if escape := compiled(_UNFINISHED_ESCAPE).search(text, max(0, earlier - 22), earlier):
            earlier = escape.start()
        earlier = max(first, earlier)
        hold = next((start for start, end in spans if start < earlier < end), earlier)
        if hold == earlier:
            return hold, spans


def _first_unfinished(text: str, first: int) -> int:
    """The start of the first prefix, or of the beginning of one, that the end of the text leaves undecided."""
    hold, stubs = len(text), _stubs()
    for at in range(max(first, hold - LONGEST_PREFIX), hold):
        rules = stubs.get(text[at:].lower())
        if rules and any(_may_become(prefix, rule, text, at) for prefix, rule in rules):
            hold = at
            break
    for rule, start, end in prefixes_in(text, max(first, len(text) - _LONGEST_UNFINISHED)):
        if compiled(rule.growing).fullmatch(text, end) and rule.may_start(text, start):
            return min(hold, start)
    return hold


def _may_become(prefix: str, rule: Rule, text: str, at: int) -> bool:
    return (rule.any_case or prefix.startswith(text[at:])) and rule.may_start(text, at)


@cache
def _stubs() -> dict[str, list[tuple[str, Rule]]]:
    """The prefixes by each of their beginnings in lower case. Of those that one beginning leads to, one a rule."""
    stubs: dict[str, dict[tuple[str, int], tuple[str, Rule]]] = defaultdict(dict)
    for prefix, rule in all_prefixes():
        for length in range(1, len(prefix)):
            stubs[prefix[:length].lower()][prefix[:length], id(rule)] = prefix, rule
    return {stub: list(found.values()) for stub, found in stubs.items()}


def _shortened(credential: str) -> str:
    """Both ends of a credential, joined inside plain runs where it has them, so that it still matches."""
    head, foot = credential[:_KEPT_END], credential[-_KEPT_END:]
    last_run = re.match(r"(?s).*[A-Za-z0-9+/]{16}", head)
    first_run = re.search(r"[A-Za-z0-9+/]{16}", foot)
    return last_run[0] + foot[first_run.start() :] if last_run and first_run else head + foot
