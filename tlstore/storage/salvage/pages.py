"""A database's pages as of its last commit, following https://sqlite.org/fileformat2.html."""

import os
import struct

from tlstore.storage.engine.files import RawFile

_USUAL_SIZE = 4096
_SIZES = [1 << bits for bits in range(9, 16)]
_WAL_HEADER, _FRAME_HEADER = 32, 24
_WAL_ORDERS = {0x377F0682: "<", 0x377F0683: ">"}
# SQLite keeps its locks in the page at this offset, and stores nothing there.
_LOCK_OFFSET = 1 << 30
_TREE_ENTRY = 5


class Pages:
    def __init__(self, file: RawFile, wal: str) -> None:
        self._file = file
        stated = int.from_bytes(file.read(16, 2))
        self.size = stated if stated in _SIZES else _USUAL_SIZE
        self._logged, count, end = _committed_frames(wal, self.size) if os.path.exists(wal) else ({}, 0, 0)
        # Commits in the WAL that lie behind damage, where SQLite stops reading without an error.
        self.cut_off = _commits_from(wal, self.size, end) if end else 0
        self.count = count or -(-file.size() // self.size)
        self.header = self.read(1)[:100]

    def read(self, number: int) -> bytes:
        """What the file lacks reads as zeros."""
        if not 0 < number <= self.count:
            return bytes(self.size)
        page = self._logged.get(number) or self._file.read((number - 1) * self.size, self.size)
        return page.ljust(self.size, b"\0")

    def pointer_map_of(self, number: int) -> int:
        """The page that records this one's parent. Incremental vacuum, which every store has, keeps these maps."""
        page = number - (number - 2) % (self.size // 5 + 1)
        return page + (page == _LOCK_OFFSET // self.size + 1)

    def recorded_parents(self) -> dict[int, int]:
        """The parent of each b-tree page but the roots, according to the pointer maps."""
        parents = {}
        for page in sorted(set(map(self.pointer_map_of, range(2, self.count + 1)))):
            entries = self.read(page)[: self.size // 5 * 5]
            for number, (kind, parent) in enumerate(struct.iter_unpack(">BI", entries), page + 1):
                if kind == _TREE_ENTRY:
                    parents[number] = parent
        return parents


def _committed_frames(path: str, size: int) -> tuple[dict[int, bytes], int, int]:
    """The latest committed copy of each page in a WAL, the database's size in pages or 0, and where the commits end."""
    committed, pending, count, end = dict[int, bytes](), dict[int, bytes](), 0, _WAL_HEADER
    with open(path, "rb") as file:
        header = file.read(_WAL_HEADER)
        if len(header) < _WAL_HEADER or (order := _WAL_ORDERS.get(int.from_bytes(header[:4]))) is None:
            return committed, count, end
        sums = _wal_checksum(header[:24], order, (0, 0))
        while len(frame := file.read(_FRAME_HEADER + size)) == _FRAME_HEADER + size:
            number, size_after, salts, first, second = struct.unpack_from(">II8sII", frame)
            sums = _wal_checksum(frame[:8] + frame[_FRAME_HEADER:], order, sums)
            if salts != header[16:24] or sums != (first, second):
                break
            pending[number] = frame[_FRAME_HEADER:]
            if size_after:
                committed.update(pending)
                pending, count, end = {}, size_after, file.tell()
    return committed, count, end


def _commits_from(path: str, size: int, offset: int) -> int:
    """How many commits follow the last sound one. A single one is taken for a write that a crash tore."""
    with open(path, "rb") as file:
        header, salts = file.read(_WAL_HEADER), []
        for start in range(offset, os.path.getsize(path) - _FRAME_HEADER - size + 1, _FRAME_HEADER + size):
            file.seek(start)
            size_after, salt = struct.unpack(">4xI8s", file.read(16))
            if size_after:
                salts.append(salt)
    if len(salts) < 2:
        return 0
    order = _WAL_ORDERS.get(int.from_bytes(header[:4]))
    sound = order is not None and _wal_checksum(header[:24], order, (0, 0)) == struct.unpack_from(">II", header, 24)
    # Frames with other salts are left over from before the WAL was last emptied.
    count = salts.count(header[16:24] if sound else salts[0])
    return count if count > 1 else 0


def _wal_checksum(data: bytes, order: str, sums: tuple[int, int]) -> tuple[int, int]:
    first, second = sums
    for one, other in struct.iter_unpack(f"{order}II", data):
        first = (first + one + second) & 0xFFFFFFFF
        second = (second + other + first) & 0xFFFFFFFF
    return first, second
