"""Making deleted bytes leave the files: free pages, the WAL, and the unused gap of each b-tree page.

`secure_delete` zeroes a cell where it is. But when SQLite rebalances pages it can leave a copy of a moved cell in
the gap between a page's cell pointers and its cells, and no statement reaches that. So the gaps are zeroed in the
file itself, under the write lock and with the WAL empty. Nothing ever reads a gap, so this is safe beside readers
and at a crash.
"""

import os
import struct
from hashlib import blake2b

import apsw

from tlstore.errors import StorageError
from tlstore.storage.connection import MEMORY, Tx

_INTERIOR, _LEAF = (2, 5), (10, 13)
_POINTER_BYTES = bytes(range(16))
_DIGEST_BYTES = 8
_VACUUM_PAGES = 2048
# A file of up to this many pages is always swept whole.
SMALL_FILE = 1024
# A checkpoint keeps writers out while it waits for readers.
_READER_WAIT = 0.03


def free_pages(tx: Tx) -> int:
    """How many pages `return_space` could give back."""
    return int(tx.value("SELECT iif(auto_vacuum, freelist_count, 0) FROM pragma_auto_vacuum, pragma_freelist_count"))


def return_space(tx: Tx) -> bool:
    """Cut a batch of free pages off the file, and return whether there were more."""
    more = free_pages(tx) > _VACUUM_PAGES
    tx.rows(f"PRAGMA incremental_vacuum({_VACUUM_PAGES})")
    return more


def forget_sweeps(tx: Tx) -> None:
    """Make the next sweep look at every page."""
    tx.run("DELETE FROM settings WHERE name = 'swept'")


def sweep(tx: Tx, budget: int) -> bool | None:
    """Empty the WAL and clean about `budget` pages. Call it in the writer's turn, outside any transaction.

    Returns whether that was all of them, or None if a reader still needs the WAL.
    """
    if tx.path == MEMORY:
        return True
    tx.patience = _READER_WAIT
    if tx.value("PRAGMA wal_checkpoint(TRUNCATE)"):
        return None
    tx.run("BEGIN IMMEDIATE")
    if os.path.getsize(tx.path + "-wal"):
        tx.run("ROLLBACK")
        return None
    small = tx.value("PRAGMA page_count") <= SMALL_FILE
    stored = b"" if small else tx.value("SELECT CAST(value AS BLOB) FROM settings WHERE name = 'swept'") or b""
    known = {stored[start : start + _DIGEST_BYTES] for start in range(0, len(stored), _DIGEST_BYTES)}
    # SQLite's own file object, because closing any other would drop the process's locks.
    file = apsw.VFSFile(tx.connection.open_vfs, tx.path, [apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_MAIN_DB, 0])
    try:
        walk = _Sweep(file, tx.value("PRAGMA page_size"), known, budget + SMALL_FILE * small)
        for (root,) in tx.rows("SELECT rootpage FROM sqlite_schema WHERE rootpage"):
            walk.visit(root)
        if walk.wrote:
            file.xSync(apsw.SQLITE_SYNC_FULL)
    except (struct.error, IndexError, RecursionError) as error:
        raise StorageError(f"{tx.path} has a damaged page; run `tlstore check`") from error
    finally:
        file.xClose()
    if walk.wrote:
        # A cached page would bring its gap back. The checkpoint has emptied the caches of other connections.
        tx.connection.release_memory()
    if not small and walk.clean != known:
        tx.run("INSERT OR REPLACE INTO settings VALUES ('swept', ?)", b"".join(walk.clean))
    tx.run("COMMIT")
    return walk.finished


class _Sweep:
    """A walk that skips the leaves of a parent that is unchanged since they were cleaned.

    Cells move between leaves only in a rebalance, which rewrites their parent.
    """

    def __init__(self, file: apsw.VFSFile, size: int, known: set[bytes], budget: int) -> None:
        self._file, self._size, self._known, self._budget = file, size, known, budget
        self.clean: set[bytes] = set()
        self.finished, self.wrote = True, False

    def _read(self, number: int) -> bytes:
        return self._file.xRead(self._size, (number - 1) * self._size)

    def visit(self, number: int) -> None:
        page = self._clean(number)
        if page[0] in _LEAF:
            return
        digest = blake2b(page, digest_size=_DIGEST_BYTES, salt=number.to_bytes(4)).digest()
        if digest in self._known:
            self.clean.add(digest)
            return
        count, last = struct.unpack_from(">H3xI", page, 3)
        above_leaves = self._read(last)[0] in _LEAF
        if above_leaves and self._budget <= 0:
            self.finished = False
            return
        for cell in struct.unpack_from(f">{count}H", page, 12):
            self.visit(int.from_bytes(page[cell : cell + 4]))
        self.visit(last)
        if above_leaves:
            self._budget -= count + 1
            self.clean.add(digest)

    def _clean(self, number: int) -> bytes:
        page = self._read(number)
        kind, count, end = struct.unpack_from(">B2xHH", page)
        header = 8 if kind in _LEAF else 12
        start, end = header + 2 * count, end or self._size
        gap = page[start:end]
        # Old cell pointers are in most leaves' gaps, and their high bytes are control characters, never text.
        # A parent loses those too, so that adding a leaf and removing it again shows as a change.
        if not (gap[::2].translate(None, _POINTER_BYTES) if kind in _LEAF else gap.strip(b"\0")):
            return page
        # The gap is overwritten only if the page is sound, since a damaged header could put cells inside it.
        cells = struct.unpack_from(f">{count}H", page, header)
        if kind not in _LEAF + _INTERIOR or end > self._size or min(cells, default=end) < end:
            raise IndexError(number)
        self._file.xWrite(bytes(len(gap)), (number - 1) * self._size + start)
        self.wrote = True
        return page[:start] + bytes(len(gap)) + page[end:]
