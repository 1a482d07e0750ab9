"""Mask credentials in text."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import cache

from tlstore.model import ansi
from tlstore.model.redaction._prefixes import PrefixFinder
from tlstore.model.redaction.rule import MASK, Rule, compiled

Span = tuple[int, int]

# Only this much of the end of a key can name a secret.
NAME_END = 64
_NUMBER_AT_END = r"(?:\\u[0-9a-fA-F]{4})?+(\d{0,16}+)\Z"


@cache
def all_prefixes() -> list[tuple[str, Rule]]:
    # Imported on first use: most programs never mask anything, and start-up should not pay for the rules.
    from tlstore.model.redaction.contexts import CONTEXTS
    from tlstore.model.redaction.formats import FORMATS

    return [(prefix, rule) for rule in FORMATS + CONTEXTS for prefix in rule.prefixes]


@cache
def _finder() -> PrefixFinder:
    return PrefixFinder(prefix for prefix, _ in all_prefixes())


class Uncoloured:
    """A text without its terminal codes, and the way back to offsets in the original."""

    def __init__(self, original: str) -> None:
        self.text = ansi.without_codes(original)
        # Where each code was in `text`, and how many characters have gone before the first, the second and so on.
        self._places, self._shifts = list[int](), [0]
        for start, end in () if self.text is original else ansi.removed_spans(original):
            self._places.append(start - self._shifts[-1])
            self._shifts.append(self._shifts[-1] + end - start)

    def before_codes(self, offset: int) -> int:
        return offset + self._shifts[bisect_left(self._places, offset)]

    def original(self, span: Span) -> Span:
        """The span with the codes inside it, and none of those at its edges."""
        return span[0] + self._shifts[bisect_right(self._places, span[0])], self.before_codes(span[1])


def redact_text(text: str, context: str = "") -> str:
    """`text` with each credential masked; the same object if it has none. JSON stays valid JSON.

    `context` is for the tail of a stream: see `split_stream`.
    """
    if _finder().occurs_in(text, _may_matter) or (context and _finder().find(text, 0)):
        return redact_start(text, len(text), context)
    return text


def may_have_credentials(tree: object) -> bool:
    """A quick test of a JSON tree. Most have nothing that begins or names one."""
    return _finder().occurs_in(tree, _may_matter)


def _may_matter(text: str, at: int, numbers: list[int]) -> bool:
    """Whether the prefixes at an offset lead to a credential, or are where they could name one that is elsewhere."""
    for number in numbers:
        prefix, rule = all_prefixes()[number]
        if (rule.any_case or text.startswith(prefix, at)) and rule.match(text, at, at + len(prefix)):
            return True
    return len(text) - at <= NAME_END


def redact_start(text: str, length: int, context: str) -> str:
    """`text[:length]` with its credentials masked, judged with what follows it and a `context` that it follows."""
    head, rest = text[:length], text[length:]
    # A mask can complete a credential that encloses it, so go on until nothing changes.
    while spans := merged_spans(span for span in credential_spans(head + rest, context) if span[1] <= len(head)):
        kept = zip([0, *(end for _, end in spans)], [*(start for start, _ in spans), len(head)], strict=True)
        masked = MASK.join([head[start:end] for start, end in kept])
        if masked == head:
            break
        head = masked
    return head


def credential_spans(text: str, context: str = "") -> list[Span]:
    """Where each credential is, without the name or scheme that led to it. Spans may overlap."""
    if ansi.has_codes(text):
        uncoloured, skip = Uncoloured(text), len(context)
        found = credentials(context + uncoloured.text, skip)
        return [uncoloured.original((start - skip, end - skip)) for _, _, (start, end) in found]
    skip = len(context)
    return [(start - skip, end - skip) for _, _, (start, end) in credentials(context + text, skip)]


def prefixes_in(text: str, start: int) -> Iterator[tuple[Rule, int, int]]:
    """Each prefix from an offset on, with its rule, its start and its end."""
    while found := _finder().find(text, start):
        at, numbers = found
        for number in numbers:
            prefix, rule = all_prefixes()[number]
            if rule.any_case or text.startswith(prefix, at):
                yield rule, at, at + len(prefix)
        start = at + 1


def credentials(text: str, first: int) -> Iterator[tuple[Rule, Span, Span]]:
    """Each credential from an offset on, with and without the name that led to it. The text has no terminal codes."""
    # A rule does not look inside its own matches, or a long one would be read many times over.
    matched_to: dict[int, int] = {}
    for rule, start, end in prefixes_in(text, first):
        if start >= matched_to.get(id(rule), 0) and (match := rule.match(text, start, end)):
            matched_to[id(rule)] = match.end()
            whole = max(first, digits_start(text, start)) if rule.digits_before else start, match.end()
            yield rule, whole, match.span(match.lastindex) if match.lastindex else whole


def digits_start(text: str, end: int) -> int:
    """Where a number of up to 16 digits starts that ends at an offset. The digits of an escape are not a part of it."""
    if not text[end - 1 : end].isdigit():
        return end
    match = compiled(_NUMBER_AT_END).search(text, max(0, end - 22), end)
    return match.start(1) if match else end


def merged_spans(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged
