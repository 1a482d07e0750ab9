"""Faults at random moments while threads write freely, so that they meet groups as those form, commit and end."""

import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import apsw
import pytest

import tlstore
from tests.faults.children import Child, wait_until
from tests.faults.disk import Disk
from tests.faults.test_failed_writes import crash_copy
from tests.stress import power
from tests.stress.ledger import Entry, audit
from tests.stress.workload import Worker
from tests.systems import needs_signals
from tlstore.storage.engine.groups import Groups


@pytest.fixture
def shared(monkeypatch):
    """The size of each group of several writes that has come to its commit."""
    sizes, end_group = [], Groups._end_group

    def counting(groups, tx, size):
        sizes.extend([size] * (size > 1))
        end_group(groups, tx, size)

    monkeypatch.setattr(Groups, "_end_group", counting)
    return sizes


def entries_of(name):
    kinds = itertools.cycle(["turn", "undone", "turn", "transfer", "turn"])
    return (Entry("began", f"{name}.{number}", kind, "0") for number, kind in enumerate(kinds))


@contextmanager
def crowd(repo, report, allowed=()):
    """Five threads write until the block ends. Gives the worker that they use."""
    worker, stop = Worker(repo, "crowd", 1, report), threading.Event()

    def write(name):
        for entry in itertools.takewhile(lambda _: not stop.is_set(), entries_of(name)):
            try:
                worker.perform(entry)
            except allowed as error:
                if not isinstance(error, tlstore.OutcomeUnknown):
                    report(entry._replace(event="refused"))

    with ThreadPoolExecutor(5) as pool:
        writers = [pool.submit(write, f"t{number}") for number in range(5)]
        try:
            yield worker
        finally:
            stop.set()
    worker.loop.close()
    assert [writer.exception() for writer in writers] == [None] * 5


def test_a_power_cut_keeps_what_each_thread_was_told_is_stored(tmp_path, shared):
    (image := tmp_path / "image").mkdir()
    with Disk(tmp_path) as disk, tlstore.open(tmp_path / "store.db") as repo:
        disk.fault = lambda event: event.kind == "sync" and time.sleep(0.002)
        with crowd(repo, disk.events.append):
            wait_until(lambda: len(shared) >= 12)
    cuts = sorted(random.Random(1).choices(power.moments(disk.events), k=60))
    assert power.cut(image, disk.events, cuts, seed=1) == []


def test_writes_and_syncs_that_fail_at_random_lose_nothing_and_land_nothing_refused(path, disk, shared):
    entries, chance, failed = [], random.Random(1), []

    def fault(event):
        # SQLite ignores the failure of a checkpoint that follows a commit, but apsw would raise what its VFS did.
        if not event.name.endswith("-wal"):
            return
        # After a failure the whole WAL is written again, which needs a pause in them.
        if len(entries) > 40 * len(failed) and chance.random() < 0.3:
            failed.append(event)
            raise chance.choice([apsw.IOError, apsw.FullError][: 1 + (event.kind == "write")])("injected")

    with tlstore.open(path) as repo:
        disk.fault = fault
        with crowd(repo, entries.append, tlstore.StorageError):
            wait_until(lambda: len(shared) >= 30 and len(failed) >= 30)
        disk.fault = None
        assert {entry.event for entry in entries} == {"began", "acknowledged", "refused"}
        with tlstore.open(crash_copy(repo.path)) as recovered:
            assert audit(repo, entries) == audit(recovered, entries) == []


@needs_signals
def test_ctrl_c_at_random_moments_leaves_each_write_whole_and_the_other_threads_alone(path, shared):
    def scenario():
        entries, armed, interrupts, chance = [], [], 0, random.Random(1)

        def interrupt(*_):
            if armed:
                armed.clear()
                raise KeyboardInterrupt

        def press():
            while True:
                time.sleep(chance.random() * 0.004)
                os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, interrupt)
        threading.Thread(target=press, daemon=True).start()
        with tlstore.open(path) as repo:
            with crowd(repo, entries.append) as worker:
                for entry in entries_of("main"):
                    with suppress(KeyboardInterrupt):
                        armed.append(True)
                        worker.perform(entry)
                        armed.clear()
                        continue
                    if (interrupts := interrupts + 1) >= 150 and len(shared) >= 50:
                        break
            return audit(repo, entries)

    assert Child(scenario).result() == []
