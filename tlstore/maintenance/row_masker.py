"""What a scrub does to one row, by the kind of content that the registry declares for each column."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tlstore.errors import InvalidInput, StorageError
from tlstore.model.codec import decode, encode
from tlstore.model.limits import LARGEST_INTEGER, MESSAGE_BYTES, METADATA_BYTES
from tlstore.model.record_formats import RecordFormat, format_of
from tlstore.model.redaction.masker import Left, Masker
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables.registry import RowKey, Table, Values
from tlstore.storage.tables.shapes import Content, Structure

Scan = Callable[[str], Iterable[bytes]]


class RowMasker:
    """Masks the rows of one table of one session, or of the store."""

    def __init__(self, masker: Masker, table: Table) -> None:
        self._masker, self.table = masker, table
        self._columns = [name for name, content in table.contents.items() if content is not Content.OWN_JSON]
        self._formats: dict[Callable[[], RecordFormat], RecordFormat] = {}
        # Each row of the present batch with its outcome, since a row is masked to find it and again under the lock.
        self._outcomes: dict[tuple[Any, ...], tuple[Values, set[Left]]] = {}

    def candidates(self, tx: Tx, sid: int, after: RowKey | None) -> tuple[list[RowKey], RowKey | None]:
        """Those of the next few rows that need a closer look, and the last key seen, or None at the end."""
        self._outcomes.clear()
        page = self.table.contents_page(tx, sid, after, self._columns) if self._columns else []
        if not page:
            return [], None
        masker = self._masker
        if Content.BYTES in self.table.contents.values():
            keys = [key for key, _ in page]
        elif masker.has_text:
            keys = [page[index][0] for index in masker.which_may_matter([b"\0".join(row) for _, row in page])]
        elif self._columns == ["body"]:
            keys = [key for key, (raw,) in page if not self._is_clean(raw)]
        elif all(self.table.contents[name] is Content.NAME for name in self._columns):
            keys = [key for key, row in page if masker.holds(b"\n".join(row).decode(errors="replace"))]
        else:
            keys = [key for key, _ in page]
        return keys, page[-1][0]

    def _is_clean(self, body: bytes) -> bool:
        try:
            return self._masker.has_no_credential(decode(body))
        except (ValueError, RecursionError):
            return False

    def changes(self, values: Values, scan: Scan) -> tuple[Values, set[Left]]:
        """The columns that change, with JSON decoded, and why some text stays. A body of None is to be removed."""
        if Content.BYTES in self.table.contents.values():  # A record's outcome may depend on other records.
            return self._changes(values, scan)
        if (row := tuple(values.values())) not in self._outcomes:
            self._outcomes[row] = self._changes(values, scan)
        return self._outcomes[row]

    def _changes(self, values: Values, scan: Scan) -> tuple[Values, set[Left]]:
        masker, table = self._masker, self.table
        masker.left = []
        try:
            old = table.decode(values)
            new = table.masked(old, partial(self._mask, old, scan))
        except StorageError:
            return {}, {Left.DAMAGED}
        except RecursionError:
            return {}, {Left.UNREADABLE}
        changed = {name: value for name, value in new.items() if value is not old[name]}
        limit = METADATA_BYTES if Content.KEY in table.contents_of(values).values() else MESSAGE_BYTES
        for name in self._columns:
            stored: Any = changed.get(name, values[name])
            if name in changed and name in table.json_columns:
                stored = encode(stored, name, LARGEST_INTEGER)
            if name in changed and len(stored) > limit:
                return {}, {Left.TOO_LARGE}
            if not masker.left and isinstance(stored, bytes) and masker.is_literally_in(stored):
                masker.left.append(Left.SYNTAX)
        return changed, set(masker.left)

    def _mask(self, row: Values, scan: Scan, content: Content | Structure, value: Any) -> Any:
        if isinstance(content, Structure):
            return self._structure(value, content)
        if content is Content.BODY and isinstance(value, dict):
            masked = self._masker.message(value)
            # Only a transcript or a line can do without a message.
            return self._masker.keep(value, Left.SIGNED) if masked is None and "turn_id" not in row else masked
        if content is Content.BYTES:
            return self._record(row, value, scan)
        return self._masker.keep(value) if content is Content.NAME else self._masker.value(value)

    def _structure(self, value: Any, user_keys: Structure) -> Any:
        """One of the store's own structures, with only the user's values in it masked."""
        masker = self._masker
        if not isinstance(value, dict):
            return masker.keep(value)
        masked = {
            masker.keep(key): masker.value(item) if key in user_keys else self._structure(item, user_keys)
            for key, item in value.items()
        }
        return value if all(masked[key] is item for key, item in value.items()) else masked

    def _record(self, row: Values, raw: bytes, scan: Scan) -> bytes:
        masker = self._masker
        try:
            cls = format_of(row.get("space", ""))
        except ImportError:
            masker.left.append(Left.NO_FRAMEWORK)
            return raw
        if cls is None:
            return masker.binary(raw)
        if cls not in self._formats:
            self._formats[cls] = cls()
        try:
            masked = self._formats[cls].masked(row["space"], row["key"], raw, masker, scan)
        except (InvalidInput, ValueError) as error:
            masker.left.append(Left.TOO_LARGE if isinstance(error, InvalidInput) else Left.UNREADABLE)
            return raw
        return raw if masked == raw else masked
