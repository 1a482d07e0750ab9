"""A disk that fails on demand and loses power, as a SQLite VFS over real files."""

import os
import zlib
from pathlib import Path
from typing import NamedTuple

import apsw

SECTOR = 512


class Event(NamedTuple):
    kind: str  # write, truncate, sync or delete
    name: str
    offset: int = 0
    data: bytes = b""


class Disk(apsw.VFS):
    """The default VFS inside a `with` block. It logs in `events` what reaches the files of one folder.

    `fault` is called with each event before it happens, and may raise.
    """

    def __init__(self, folder):
        super().__init__(f"test-disk-{id(self)}", "", makedefault=True)
        self.folder = os.path.realpath(folder)
        self.events = []
        self.fault = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.unregister()

    def fail(self, number, error, *, lasting=False):
        """Raise at the write or sync of this number, counting from now. Returns a list of those that failed."""
        seen, failed = [], []

        def fault(event):
            if event.kind in ("write", "sync"):
                seen.append(event)
                if len(seen) - 1 == number or (lasting and failed):
                    failed.append(event)
                    raise error("injected") if event.kind == "write" else apsw.IOError("injected")

        self.fault = fault
        return failed

    def log(self, kind, path, offset=0, data=b""):
        if os.path.dirname(path) == self.folder:
            event = Event(kind, os.path.basename(path), offset, bytes(data))
            if self.fault is not None:
                self.fault(event)
            self.events.append(event)

    def xOpen(self, name, flags):
        return _File(self, name, flags)

    def xDelete(self, filename, syncdir):
        super().xDelete(filename, syncdir)
        self.log("delete", filename)


class _File(apsw.VFSFile):
    def __init__(self, disk, name, flags):
        super().__init__("win32" if os.name == "nt" else "unix", name, flags)
        self.disk, self.path = disk, name.filename() if isinstance(name, apsw.URIFilename) else name or ""

    def xWrite(self, data, offset):
        self.disk.log("write", self.path, offset, data)
        super().xWrite(data, offset)

    def xTruncate(self, newsize):
        self.disk.log("truncate", self.path, newsize)
        super().xTruncate(newsize)

    def xSync(self, flags):
        # The log is what is durable here, so the real disk need not be waited for.
        self.disk.log("sync", self.path)

    def excepthook(self, *_):
        """SQLite gets the error's code, and that is all that a real disk would give it."""


class Platter:
    """Follows a log of events, knowing what has been synced and what a power cut could still take back."""

    def __init__(self):
        self.synced, self.unsynced, self.deleted = {}, {}, {}

    def apply(self, event):
        name = event.name
        if event.kind == "delete":
            self.deleted[name] = self.synced.pop(name, bytearray()), self.unsynced.pop(name, [])
        elif event.kind == "sync":
            if name not in self.synced and name.endswith(("-wal", "-journal")):
                self.deleted.clear()  # SQLite syncs the folder with a new journal's first sync.
            content = self.synced.setdefault(name, bytearray())
            for change in self.unsynced.pop(name, []):
                _change(content, change)
        else:
            self.unsynced.setdefault(name, []).append(event)

    def cut_power(self, folder, random):
        """Fill a folder with what might be left: unsynced changes each kept, lost or torn, and deletions undone.

        Returns a checksum of it.
        """
        files = {name: kept for name, kept in self.deleted.items() if random.random() < 0.5}
        for name in sorted(self.synced.keys() | self.unsynced.keys()):
            files[name] = self.synced.get(name, b""), self.unsynced.get(name, [])
        for old in Path(folder).iterdir():
            old.unlink()
        share, checksum = random.choice([0, 0.5, 0.9, 1]), 0
        for name, (synced, changes) in files.items():
            content = bytearray(synced)
            for change in changes:
                if random.random() < share:
                    _change(content, change)
                elif share and change.kind == "write":
                    for sector in _sectors(change):
                        if random.random() < 0.5:
                            _change(content, sector)
            Path(folder, name).write_bytes(content)
            checksum = zlib.crc32(content, zlib.crc32(name.encode(), checksum))
        return checksum


def _change(content, event):
    content.extend(bytes(max(0, event.offset - len(content))))
    content[event.offset : event.offset + len(event.data) if event.kind == "write" else None] = event.data


def _sectors(write):
    start, end = write.offset, write.offset + len(write.data)
    while start < end:
        stop = min(end, (start // SECTOR + 1) * SECTOR)
        yield write._replace(offset=start, data=write.data[start - write.offset : stop - write.offset])
        start = stop
