"""Ways to look at a store and to race against it."""

import contextlib
import sqlite3
import textwrap
import time

import tlstore
from tests.killing import KILLED, resume, suspend


def rows(path):
    """Everything that is stored, to show that a call wrote nothing."""
    with contextlib.closing(sqlite3.connect(path)) as connection:
        # Leases are renewed in the background.
        tables = connection.execute("SELECT name FROM sqlite_schema WHERE type = 'table' AND name != 'lease_holders'")
        return {table: connection.execute(f"SELECT * FROM {table}").fetchall() for (table,) in tables.fetchall()}


def woken(repo):
    """The session that a worker would get next, after a run of it that does nothing."""
    run = repo.acquire_next("probe")
    if run is None:
        return None
    with run:
        return run.id


def program(source):
    """Source for `spawn`, with `repo` open on the first argument and `me` set to the second."""
    prelude = """
        import os, signal, sys, time, tlstore
        from tests.messages import *
        repo, me = tlstore.open(sys.argv[1]), sys.argv[-1]
        from tests.killing import die
    """
    return textwrap.dedent(prelude) + textwrap.dedent(source)


def tell(child):
    child.stdin.write("\n")
    child.stdin.flush()


def hear(child):
    return child.stdout.readline().strip()


def race(spawn, path, source, count=4):
    """Releases several processes at once, and returns the line that each prints."""
    children = [spawn(program("print('ready'); input()\n" + textwrap.dedent(source)), path, n) for n in range(count)]
    assert [hear(child) for child in children] == ["ready"] * count
    for child in children:
        tell(child)
    return [hear(child) for child in children]


def run_until_killed(spawn, path, source):
    child = spawn(program(source), path)
    assert child.wait(60) == KILLED


def stop(child, path):
    """Stops a process at a moment when it does not hold the write lock."""
    with tlstore.open(path, timeout=0.5) as probe:
        while True:
            suspend(child)
            with contextlib.suppress(tlstore.Timeout), probe.transaction():
                return
            resume(child)
            time.sleep(0.01)
