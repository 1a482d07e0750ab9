"""Reading and damaging other programs' SQLite files."""

import contextlib
import sqlite3


def run_sql(path, sql, *values):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(sql, values).fetchall()


def damage_page_with(path, text):
    """Give an unknown type to the first leaf page of a table that holds some text."""
    raw, ((size,),) = bytearray(path.read_bytes()), run_sql(path, "PRAGMA page_size")
    raw[next(at for at in range(size, len(raw), size) if raw[at] == 13 and text in raw[at : at + size])] = 99
    path.write_bytes(raw)


def stop_after(count):
    """A `progress` that interrupts an import once it has read that many bytes."""

    def progress(done, total):
        if done > count:
            raise KeyboardInterrupt

    return progress
