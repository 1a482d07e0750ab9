"""Mask credentials in text."""

import re
from collections.abc import Iterator
from functools import cache

from tlstore.model.redaction._prefixes import PrefixFinder
from tlstore.model.redaction.formats import FORMATS, matcher

MASK = "[REDACTED]"


def redact_text(text: str) -> str:
    """`text` with each credential masked; the same object if it has none. JSON stays valid JSON."""
    if not _finder().groups_in(text):
        return text
    # A mask can complete a format that encloses it, so go on until nothing changes.
    while spans := merged_spans(credential_spans(text)):
        kept = zip([0, *(end for _, end in spans)], [*(start for start, _ in spans), len(text)], strict=True)
        masked = MASK.join([text[start:end] for start, end in kept])
        if masked == text:
            break
        text = masked
    return text


def credential_spans(text: str) -> list[tuple[int, int]]:
    """Where each credential is, without the label or scheme that led to it. Spans may overlap."""
    return [match.span(match.lastindex or 0) for match, _ in matches(text)]


def matches(text: str) -> Iterator[tuple[re.Match[str], int]]:
    """Each credential with its format's slack. A pattern is compiled and run only if its prefix is there."""
    for number in _finder().groups_in(text):
        for match in matcher(FORMATS[number]).whole.finditer(text):
            yield match, FORMATS[number].slack


@cache
def _finder() -> PrefixFinder:
    return PrefixFinder(form.prefixes for form in FORMATS)


def merged_spans(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged
