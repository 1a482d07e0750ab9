"""The queue in which the processes that write to one database take turns.

SQLite's busy handler lets one writer starve the rest for seconds. The queue adds only fairness:
`BEGIN IMMEDIATE` keeps writes safe without it, so on a Unix without OFD locks it admits everyone at once.
"""

import os

from tlstore.storage.locks._writer_queue import TicketLock


class WriterQueue(TicketLock):
    """A first-come, first-served lock on `<database_path>-lock`, which the first `acquire` creates.

    Instances exclude each other, within a process too. One thread at a time may use an instance.
    One that is not `enabled` admits everyone at once, and creates no file.
    """

    def __init__(self, database_path: str, enabled: bool = True) -> None:
        super().__init__(os.fsencode(database_path), enabled)

    def close(self) -> None:
        """Releases the lock and closes the file. A later `acquire` reopens it."""
        self.release()
        self.abandon()
