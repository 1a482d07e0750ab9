"""What a scrub does to one value, whatever its form."""

import re
from typing import Any, TypeVar

from tlstore.model.codec import encode
from tlstore.model.limits import LARGEST_INTEGER
from tlstore.model.redaction import escaped_forms, mask_bytes, redact, replace_text
from tlstore.storage.tables.shapes import Structure

T = TypeVar("T")


class Masker:
    """Masks a given text, or without one every credential. A value with nothing to mask comes back as it is."""

    def __init__(self, text: str | None) -> None:
        self._text = text
        self._forms = [] if text is None else [form.encode(errors="surrogatepass") for form in escaped_forms(text)]
        self._is_number = text is not None and not text.strip("0123456789.-+e")
        # Any way of writing the text in JSON has its longest run of plain characters.
        self._core = max(re.findall(r"[ !#-.0-\[\]-~]*", text or ""), key=len).encode()

    def may_change(self, stored: object) -> bool:
        """A quick test of a stored value, before it is decoded."""
        return self._core in stored if isinstance(stored, bytes) else self._core.decode() in str(stored)

    def tree(self, value: T) -> T:
        return redact(value) if self._text is None else replace_text(value, self._text)

    def finds(self, value: object) -> bool:
        return self.tree(value) is not value

    def in_number(self, value: Any) -> bool:
        """Whether a tree has the text as part of a number, which no mask can stand in for."""
        if not self._is_number:
            return False
        if isinstance(value, dict | list):
            return any(map(self.in_number, value.values() if isinstance(value, dict) else value))
        return type(value) in (int, float) and (self._text or "").encode() in encode(value, "", LARGEST_INTEGER)

    def user_parts(self, value: Any, user_keys: Structure) -> Any:
        """One of the store's own structures, with only the user's values in it masked."""
        if not isinstance(value, dict):
            return value
        masked = {
            key: self.tree(item) if key in user_keys else self.user_parts(item, user_keys)
            for key, item in value.items()
        }
        return value if all(masked[key] is item for key, item in value.items()) else masked

    def in_names(self, value: Any, user_keys: Structure) -> bool:
        """Whether one of the store's own structures has the text in a name."""
        if isinstance(value, dict):
            return any(self.in_names(item, user_keys) for key, item in value.items() if key not in user_keys)
        return self.finds(value)

    def binary(self, raw: bytes) -> bytes:
        """Bytes in any format, masked without changing a length that the format may record."""
        masked = raw
        if self._text is not None:
            for form in self._forms:
                masked = masked.replace(form, b"*" * len(form))
        else:
            masked = mask_bytes.masked(raw)
        return raw if masked == raw else masked

    def may_remain(self, raw: bytes) -> bool:
        """Whether `binary` may have had to leave a credential."""
        return self._text is None and mask_bytes.may_hide_credential(raw)
