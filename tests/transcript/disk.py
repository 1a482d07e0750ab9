"""What a store has put on the disk."""

import apsw

from tests.systems import readable


def all_bytes(path):
    return b"".join(file.read_bytes() for file in readable(path.parent.iterdir()))


def pages_written(path, write):
    """How many pages a call adds to the WAL."""
    connection = apsw.Connection(str(path))
    try:
        assert connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall() == [(0, 0, 0)]
        write()
        return connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()[0][1]
    finally:
        connection.close()
