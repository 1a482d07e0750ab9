"""Mask credentials in text that arrives in chunks."""

import re

from tlstore.model.redaction.formats import FORMATS, matcher
from tlstore.model.redaction.text import matches, merged_spans, redact_text

# No unfinished credential is longer than this without matching already.
_LONGEST_UNFINISHED = 4400
# A held-back credential is cut down to about this much of each end.
_KEPT_END = 768


def split_stream(text: str) -> tuple[str, str]:
    """Split streamed text into a redacted part that is safe to store, and a tail that may be a credential.

    Prepend the tail to the next chunk; at the end of the stream, pass it to `redact_text`. The tail is raw,
    except that a very long credential loses its middle, which keeps the cost of each chunk bounded.
    """
    hold = len(text)
    window = max(0, hold - _LONGEST_UNFINISHED)
    for form in FORMATS:
        if unfinished := matcher(form).unfinished.search(text, window):
            hold = min(hold, unfinished.start())
    spans = []
    settled = len(text.rstrip("\\"))  # an escape that has only begun may continue a quoted value
    for match, slack in matches(text):
        spans.append(match.span())
        closed = slack and text.endswith("-----", 0, match.end())
        if not closed and match.end() + slack >= max(settled, len(text) - 4):
            hold = min(hold, match.start())
    spans = merged_spans(spans)
    hold = next((start for start, end in spans if start < hold < end), hold)
    # An escape decides whether a word starts after it, so it stays with what follows.
    if escape := re.search(r"(?:\\(?:[nrt]|u[0-9a-fA-F]{0,4})?|%[0-9A-F]{0,2})\Z", text[max(0, hold - 6) : hold]):
        before = hold - len(escape[0])
        if not any(start < before < end for start, end in spans):
            hold = before
    tail = text[hold:]
    for start, end in reversed(spans):
        if start >= hold and end - start > 3 * _KEPT_END:
            tail = tail[: start - hold] + _shortened(text[start:end]) + tail[end - hold :]
    return redact_text(text[:hold]), tail


def _shortened(credential: str) -> str:
    """Both ends of a credential, joined inside plain runs where it has them, so that it still matches."""
    head, foot = credential[:_KEPT_END], credential[-_KEPT_END:]
    last_run = re.match(r"(?s).*[A-Za-z0-9+/]{16}", head)
    first_run = re.search(r"[A-Za-z0-9+/]{16}", foot)
    return last_run[0] + foot[first_run.start() :] if last_run and first_run else head + foot
