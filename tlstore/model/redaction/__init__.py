"""Mask credentials, or a given string, in text, JSON trees and streams."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar, cast

from tlstore.errors import InvalidInput
from tlstore.model.codec import digest
from tlstore.model.dialects import opaque_keys
from tlstore.model.redaction._prefixes import PrefixFinder
from tlstore.model.redaction.formats import FORMATS, SECRET_NAMES, matcher

MASK = "[REDACTED]"

_T = TypeVar("_T")

# No unfinished credential is longer than this without matching already.
_LONGEST_UNFINISHED = 4400
# A held-back credential is cut down to about this much of each end.
_KEPT_END = 768


def redact_text(text: str) -> str:
    """`text` with each credential masked; the same object if it has none. JSON stays valid JSON."""
    if not _finder().groups_in(text):
        return text
    # A mask can complete a format that encloses it, so go on until nothing changes.
    while spans := _merged(credential_spans(text)):
        kept = zip([0, *(end for _, end in spans)], [*(start for start, _ in spans), len(text)], strict=True)
        masked = MASK.join([text[start:end] for start, end in kept])
        if masked == text:
            break
        text = masked
    return text


def credential_spans(text: str) -> list[tuple[int, int]]:
    """Where each credential is, without the label or scheme that led to it. Spans may overlap."""
    return [match.span(match.lastindex or 0) for match, _ in _matches(text)]


def _matches(text: str) -> Iterator[tuple[re.Match[str], int]]:
    """Each credential with its format's slack. A pattern is compiled and run only if its prefix is there."""
    for number in _finder().groups_in(text):
        for match in matcher(FORMATS[number]).whole.finditer(text):
            yield match, FORMATS[number].slack


@cache
def _finder() -> PrefixFinder:
    return PrefixFinder(form.prefixes for form in FORMATS)


def _merged(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def redact(value: _T) -> _T:
    """A JSON tree with credentials masked, in keys too; the same object if it has none.

    A string under a key such as `api_key` or `password` is masked whole. Signatures, signed or encrypted
    reasoning and base64 media are never touched.
    """
    return cast(_T, _rewrite(value, _redact_unless_media, by_key=True))


def _redact_unless_media(text: str) -> str:
    if text.startswith("data:") and re.fullmatch(r"data:[\w/+.;=-]{0,100};base64,[A-Za-z0-9+/=]*+", text):
        return text
    return redact_text(text)


@cache
def _secret_endings() -> tuple[str, ...]:
    return tuple(name.replace("_", "") for name in SECRET_NAMES)


def marks_credential(key: str) -> bool:
    """Whether `redact` changes a dict that has an ordinary string under this key."""
    sample = {key: "value"}
    return redact(sample) is not sample


def _names_a_secret(key: str) -> bool:
    name = key.lower().replace("_", "").replace("-", "")
    return name.endswith(_secret_endings()) or name in ("authorization", "proxyauthorization")


def mask_key(key: str, mask: Callable[[str], str] = redact_text) -> str:
    """A key with its secrets masked; the same object if it has none.

    A masked key ends in a digest of the original, so keys that mask alike never share a value.
    """
    if (masked := mask(key)) == key:
        return key
    suffix = f"#{digest(key).hex()}"
    # After a label such as `password=`, the digest would itself be masked the next time.
    return masked + suffix if redact_text(masked + suffix).endswith(suffix) else MASK + suffix


def _rewrite(value: Any, edit: Callable[[str], str], *, by_key: bool) -> Any:
    """Apply `edit` to each string and key, sharing all that is unchanged. `by_key` heeds what a key means."""
    if isinstance(value, str):
        return edit(value)
    if isinstance(value, list):
        items = [_rewrite(item, edit, by_key=by_key) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if not isinstance(value, dict):
        return value
    opaque = opaque_keys(value) if by_key else ()
    edited: dict[str, Any] = {}
    changed = False
    for key, item in value.items():
        if isinstance(item, str) and key in opaque:
            new = item
        elif by_key and isinstance(item, str) and item not in ("", MASK) and _names_a_secret(key):
            new = MASK
        else:
            new = _rewrite(item, edit, by_key=by_key)
        name = mask_key(key, edit)
        changed = changed or new is not item or name is not key
        edited[name] = new
    return edited if changed else value


def escaped_forms(secret: str) -> list[str]:
    """Every way that stored JSON may spell a text, longest first. Raises `InvalidInput` if it is empty."""
    if not isinstance(secret, str) or not secret:
        raise InvalidInput("the text to remove must be a non-empty string")
    forms = {secret}
    for _ in range(2):  # tool arguments are JSON in a string, and may hold JSON in a string themselves
        escaped = {json.dumps(form, ensure_ascii=plain)[1:-1] for form in forms for plain in (True, False)}
        forms |= escaped | {form.replace("/", r"\/") for form in escaped}
    return sorted(forms, key=lambda form: (-len(form), form))


def replace_text(value: _T, needle: str) -> _T:
    """A JSON tree with each of the `escaped_forms` of `needle` masked; the same object if it has none."""
    forms = escaped_forms(needle)
    # Matching the mask as well keeps a needle such as "RED" out of earlier masks.
    pattern = "|".join(map(re.escape, sorted({*forms, MASK}, key=lambda form: (-len(form), form))))

    def edit(text: str) -> str:
        if not any(form in text for form in forms):
            return text
        masked = re.sub(pattern, MASK, text)
        return text if masked == text else masked

    return cast(_T, _rewrite(value, edit, by_key=False))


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
    for match, slack in _matches(text):
        spans.append(match.span())
        closed = slack and text.endswith("-----", 0, match.end())
        if not closed and match.end() + slack >= max(settled, len(text) - 4):
            hold = min(hold, match.start())
    spans = _merged(spans)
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
