"""Mask one given text in strings."""

import json
import os
import re
import unicodedata
from bisect import bisect_left, bisect_right
from hashlib import blake2b

from tlstore.errors import InvalidInput
from tlstore.model import ansi
from tlstore.model.dialects._words import has_base64_run
from tlstore.model.dialects.base import DATA_URL_START
from tlstore.model.limits import KEY_CHARACTERS
from tlstore.model.redaction.rule import MASK
from tlstore.model.redaction.text import Uncoloured, merged_spans

_JSON_SCALAR = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"|-?\d[\d.eE+-]*+'
_DATA_URL = DATA_URL_START + r"[\w+/=-]*+"
_BASE64_RUN = r"(?<![\w+/-])[\w+/-]{128,}+=*"
# A text this long is not in base64 by chance, so an unlabelled run that has it is the secret and not media.
_UNMISTAKABLE = 16
_SUFFIX_BYTES = 8


def escaped_forms(text: str) -> list[str]:
    """The ways that JSON, or JSON inside JSON, commonly spells a text."""
    forms = {text}
    for _ in range(2):
        escaped = {json.dumps(form, ensure_ascii=plain)[1:-1] for form in forms for plain in (True, False)}
        forms |= escaped | {form.replace("/", r"\/") for form in escaped}
    return list(forms)


def is_base64(text: str) -> bool:
    """Whether a whole string is long and mixed enough to be encoded bytes."""
    return bool(re.fullmatch(_BASE64_RUN, text, re.ASCII)) and not (text.islower() or re.fullmatch("[A-F0-9]+", text))


def is_json_document(text: str) -> bool:
    """Whether a text is a JSON object, array or string. Raw control characters and huge numbers are let through."""
    if not text[:64].lstrip().startswith(("{", "[", '"')):
        return False
    try:
        json.loads(text, parse_int=len, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


class ExactText:
    """A text to remove. Raises `InvalidInput` if it is empty."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str) or not text:
            raise InvalidInput("the text to remove must be a non-empty string")
        self.text, self.encoded = text, text.encode(errors="surrogatepass")
        # An accent may be a character of its own, as in a file name from macOS, and look just the same.
        self._spellings = {text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)}
        self._encoded_spellings = [spelling.encode(errors="surrogatepass") for spelling in self._spellings]
        # JSON writers escape none of these characters, so every form of the text has this part.
        runs = re.findall(r"[\w .,:;@#%*()!?~-]*", unicodedata.normalize("NFC", text), re.ASCII)
        self.core: str = max((run for run in runs if run in text), key=len)
        self._encoded_core = self.core.encode()
        self._forms = [form for spelling in self._spellings for form in escaped_forms(spelling)]
        # Matching the mask as well keeps a text such as "RED" out of earlier masks.
        longest_first = sorted({*self._forms, MASK}, key=lambda form: (-len(form), form))
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))
        # It is never stored, so nobody can test a guess against the suffix of a masked key.
        self._salt = os.urandom(16)

    def may_be_in(self, raw: bytes) -> bool:
        """A quick test of JSON or UTF-8."""
        if self._encoded_core in raw and (b"\\" in raw or any(form in raw for form in self._encoded_spellings)):
            return True
        return ansi.may_have_codes(raw)

    def is_in(self, string: str) -> bool:
        uncoloured = ansi.without_codes(string)
        return any(form in string or (uncoloured is not string and form in uncoloured) for form in self._forms)

    def spans(self, string: str) -> list[tuple[int, int]]:
        """Where the text is, outside earlier masks and base64. Colour codes may split it, as grep's do."""
        found = self._matches(string)
        if ansi.has_codes(string):
            plain = Uncoloured(string)
            found = merged_spans(found + [plain.original(span) for span in self._matches(plain.text)])
        if found and (media := self._media(string)):
            return [(start, end) for start, end in found if not any(a <= start and end <= b for a, b in media)]
        return found

    def _matches(self, string: str) -> list[tuple[int, int]]:
        found = self._pattern.finditer(string) if self.core in string else ()
        return [match.span() for match in found if match[0] != MASK]

    def _may_hold(self, string: str) -> bool:
        if self.core in string and ("\\" in string or any(spelling in string for spelling in self._spellings)):
            return True
        return ansi.has_codes(string)

    def _media(self, string: str) -> list[tuple[int, int]]:
        spans = [url.span() for url in re.finditer(_DATA_URL, string, re.ASCII)] if ";base64," in string else []
        if len(self.text) < _UNMISTAKABLE and has_base64_run(string, 128):
            spans += [run.span() for run in re.finditer(_BASE64_RUN, string, re.ASCII) if is_base64(run[0])]
        return spans

    def masked(self, string: str) -> str:
        """The string with the text masked; the same object if nothing changes. JSON stays valid JSON."""
        if not self._may_hold(string):
            return string
        masked = self._masked_json(string) if is_json_document(string) else self._masked_plain(string)
        return string if masked == string else masked

    def _masked_plain(self, string: str) -> str:
        pieces, at = [], 0
        for start, end in self.spans(string):
            pieces.append(string[at:start])
            at = end
        return MASK.join([*pieces, string[at:]])

    def _masked_json(self, document: str) -> str:
        """Only strings and numbers change, and a masked number becomes a string."""
        # A text such as `"pin": 4821` lies across several values, and takes each of them whole.
        has_syntax = re.search(r'[":,\[\]{}]', self.text)
        across = [found.span() for found in re.finditer(re.escape(self.text), document)] if has_syntax else []

        def scalar(match: re.Match[str]) -> str:
            token, quote = match[0], int(match[0][0] == '"')
            if not (across or "\\" in token or self._may_hold(token)):
                return token
            first, last = match.start() + quote, match.end() - quote
            value = json.loads(token, strict=False) if quote else token
            if not quote:
                masked = self._masked_plain(value)
            elif document[match.end() : match.end() + 8].lstrip().startswith(":"):
                masked = self.masked_key(value)
            else:
                masked = self.masked(value)
            touching = across[bisect_right(across, (first - len(self.text), first)) : bisect_left(across, (last, 0))]
            if any(start < first or end > last for start, end in touching):
                masked = MASK
            return token if masked == value else json.dumps(masked, ensure_ascii=token.isascii())

        return re.sub(_JSON_SCALAR, scalar, document, flags=re.DOTALL)

    def masked_key(self, key: str) -> str:
        """A user's key with the text masked; the same object if nothing changes.

        It gains a suffix, so that keys that mask alike keep a value each. One key gets one suffix throughout a scrub.
        """
        if not self._may_hold(key) or self._is_letters_of_field(key):
            return key
        name = re.sub(r"#[0-9a-f]{16,32}\Z", "", key) if MASK in key else key
        if (masked := self._masked_plain(name)) == name:
            return key
        suffix = blake2b(key.encode(errors="surrogatepass"), digest_size=_SUFFIX_BYTES, key=self._salt).hexdigest()
        return f"{masked[: KEY_CHARACTERS - len(suffix) - 1]}#{suffix}"

    def _is_letters_of_field(self, key: str) -> bool:
        """The "man" in `command` says nothing about anyone, and a program reads that field by its name."""
        if len(self.text) > 3 or not re.fullmatch(r"[a-z_]\w*", key, re.ASCII):
            return False
        return not re.search(r"\d", self.text) and self.text not in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key)
