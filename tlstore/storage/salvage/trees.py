"""The records in a file's b-trees. A bad page or cell costs only the rows that it holds."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tlstore.storage.salvage.pages import Pages

_INTERIOR = 2, 5
_TABLE_LEAF = 13
_MALFORMED = (ValueError, IndexError, struct.error)
_INTEGER_SIZES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8}
_CONSTANTS = {0: None, 8: 0, 9: 1}
# See `_cursor.pyx`.
_BROKEN_ESCAPE = re.compile("\uffff(?![0-9a-f]{4})")

# A rowid, or None in an index, and the values. Text that is not valid stays as bytes.
Record = tuple[int | None, list[Any]]


class Trees:
    """`damaged` gathers, by root, the pages on which rows may have been lost."""

    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self.damaged: dict[int, set[int]] = defaultdict(set)
        # A page's parent is written twice, in that parent and in a pointer map, so either can stand in for the other.
        recorded, claimed = pages.recorded_parents(), defaultdict(list)
        for number in range(1, pages.count + 1):
            if number == 1 or pages.pointer_map_of(number) != number:
                for child in _children(pages.read(number), number):
                    claimed[child].append(number)
        self.parents = recorded | {child: by[0] for child, by in claimed.items() if recorded.get(child) not in by}
        self._children = defaultdict(list)
        for child, parent in sorted(self.parents.items()):
            self._children[parent].append(child)

    def records(self, root: int, *, has_rowid: bool, checksummed: bool = False) -> Iterator[Record]:
        """In no order. A table WITHOUT ROWID is stored as an index is.

        A `checksummed` record is given even if its size is wrong, since its checksum will tell if it is whole.
        """
        waiting, seen = [root], {root}
        while waiting:
            number = waiting.pop()
            children = [child for child in reversed(self._children[number]) if child not in seen]
            seen.update(children)
            waiting += children
            page = self._pages.read(number)
            interior = page[_start(number)] in _INTERIOR and bool(children)
            # The inner pages of a table hold no rows, and those of an index do.
            if not (has_rowid and (interior or (children and not any(page)))):
                found, whole = self._page_records(page, number, has_rowid, interior, checksummed)
                yield from found
                if not whole:
                    self.damaged[root].add(number)

    def schema_rows(self) -> list[list[Any]]:
        """The rows of `sqlite_schema`. If page 1 and its pointer map are both lost, nothing links to their pages."""
        if rows := [values for _, values in self.records(1, has_rowid=True) if len(values) == 5]:
            return rows
        unlinked = (number for number in range(2, self._pages.count + 1) if number not in self.parents)
        leaves = (number for number in unlinked if self._pages.read(number)[0] == _TABLE_LEAF)
        found = (values for number in leaves for _, values in self._leaf_records(number))
        return [values for values in found if len(values) == 5 and values[0] in ("table", "index")]

    def _leaf_records(self, number: int) -> list[Record]:
        return self._page_records(self._pages.read(number), number, True, False, False)[0]

    def _page_records(
        self, page: bytes, number: int, has_rowid: bool, interior: bool, checksummed: bool
    ) -> tuple[list[Record], bool]:
        """A page's records, and whether they account for all of its bytes."""
        start, skip = _start(number), 4 * interior
        free, count, content, fragments = struct.unpack_from(">HHHB", page, start + 1)
        found: dict[int, tuple[Record, int]] = {}

        def read(offsets: list[int]) -> None:
            for offset in offsets:
                with suppress(*_MALFORMED):
                    found[offset] = self._cell(page, offset + skip, has_rowid, checksummed)

        read(_cell_offsets(page, start + 8 + skip, count))
        used = sum(max(end - offset, 4) for offset, (_, end) in found.items())
        whole = len(found) == count and used + fragments + _free_bytes(page, free) == len(page) - content
        if not whole:  # The count may be what is wrong.
            read([offset for offset in _cell_offsets(page, start + 8 + skip, len(page)) if offset not in found])
        return [record for record, _ in found.values()], whole

    def _cell(self, page: bytes, offset: int, has_rowid: bool, checksummed: bool) -> tuple[Record, int]:
        """A cell's record, and where the cell ends."""
        size, offset = _varint(page, offset)
        rowid, offset = _varint(page, offset) if has_rowid else (None, offset)
        most = len(page) - 35 if has_rowid else (len(page) - 12) * 64 // 255 - 23
        if size > most:
            with suppress(*_MALFORMED if checksummed else ()):
                values, end = self._overflowing(page, offset, size, most)
                return (rowid, values), end
        values, used = _values(page[offset : len(page) if checksummed else offset + size])
        if size <= 0 or (used != size and not checksummed):
            raise ValueError("the values do not fill the record")
        return (rowid, values), offset + used

    def _overflowing(self, page: bytes, offset: int, size: int, most: int) -> tuple[list[Any], int]:
        """The values of a record that goes on in other pages, and where its cell ends."""
        if size > self._pages.count * len(page):
            raise ValueError("the size is impossible")
        least = (len(page) - 12) * 32 // 255 - 23
        local = least + (size - least) % (len(page) - 4)
        end = offset + (local if local <= most else least)
        payload, link = bytearray(page[offset:end]), page[end : end + 4]
        while len(payload) < size and 0 < (following := int.from_bytes(link)) <= self._pages.count:
            overflow = self._pages.read(following)
            payload += overflow[4:]
            link = overflow[:4]
        values, used = _values(bytes(payload[:size]))
        if used != size:
            raise ValueError("the values do not fill the record")
        return values, end + 4


def _start(number: int) -> int:
    """The file's header comes first on page 1."""
    return 100 if number == 1 else 0


def _cell_offsets(page: bytes, start: int, count: int) -> list[int]:
    """Up to `count`, stopping at the unused space or the first cell. Like SQLite, it ignores bits beyond the page."""
    offsets, first_cell = [], len(page)
    for at in range(start, min(start + 2 * count, len(page) - 1), 2):
        if at >= first_cell or not (offset := (page[at] << 8 | page[at + 1]) % len(page)):
            break
        offsets.append(offset)
        if offset > start + 2 * count or count == len(page):
            first_cell = min(first_cell, offset)
    return offsets


def _children(page: bytes, number: int) -> set[int]:
    start = _start(number)
    if page[start] not in _INTERIOR:
        return set()
    cells = _cell_offsets(page, start + 12, int.from_bytes(page[start + 3 : start + 5]))
    return {int.from_bytes(page[at : at + 4]) for at in (*cells, start + 8)} - {0, 1, number}


def _free_bytes(page: bytes, block: int) -> int:
    total, last = 0, 0
    while last < block <= len(page) - 4:
        last, (block, size) = block, struct.unpack_from(">HH", page, block)
        total += size
    return total


def _varint(data: bytes, offset: int) -> tuple[int, int]:
    value = 0
    for at in range(offset, offset + 8):
        value = value << 7 | data[at] & 0x7F
        if data[at] < 0x80:
            return value, at + 1
    return int.from_bytes((value << 8 | data[offset + 8]).to_bytes(8), signed=True), offset + 9


def _values(payload: bytes) -> tuple[list[Any], int]:
    """A record's values, and how many bytes it takes."""
    header_end, at = _varint(payload, 0)
    values, start = list[Any](), header_end
    while at < header_end:
        kind, at = _varint(payload, at)
        if kind in _CONSTANTS:
            values.append(_CONSTANTS[kind])
            continue
        if kind < 0 or kind in (10, 11):
            raise ValueError("the type is unknown")
        length = 8 if kind == 7 else _INTEGER_SIZES.get(kind, (kind - 12) // 2)
        raw, start = payload[start : start + length], start + length
        if kind <= 7:
            values.append(struct.unpack(">d", raw)[0] if kind == 7 else int.from_bytes(raw, signed=True))
        else:
            values.append(_text(raw) if kind % 2 else raw)
    if start > len(payload):
        raise ValueError("the record is cut short")
    return values, start


def _text(raw: bytes) -> str | bytes:
    try:
        text = raw.decode()
    except UnicodeDecodeError:
        return raw
    return raw if _BROKEN_ESCAPE.search(text) else text
