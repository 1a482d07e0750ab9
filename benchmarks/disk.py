"""A disk that counts its syncs."""

import time

import apsw

SYNC_SECONDS = 0.003


class SlowDisk(apsw.VFS):
    """Counts SQLite's syncs, and makes each take as long as on a laptop."""

    def __init__(self):
        self.base, self.syncs = apsw.vfs_names()[0], 0
        super().__init__("slow disk", self.base, makedefault=True)

    def xOpen(self, name, flags):
        return SlowFile(self, name, flags)


class SlowFile(apsw.VFSFile):
    def __init__(self, disk, name, flags):
        self.disk = disk
        super().__init__(disk.base, name, flags)

    def xSync(self, flags):
        super().xSync(flags)
        self.disk.syncs += 1
        time.sleep(SYNC_SECONDS)
