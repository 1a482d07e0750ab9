"""Worker processes on one store, killed at random moments."""

import itertools
import os
import random
import time
from collections import Counter
from pathlib import Path

import tlstore
from tests.faults.children import CAN_FORK, Child, wait_until
from tests.stress.ledger import Entry, audit
from tests.stress.workload import RETRIED, Worker

PROCESSES = 8
_BYTES_PER_OPERATION = 80  # of the record, roughly


def _work(folder, name, seed, predecessor, adapters):
    record = os.open(folder / "record", os.O_WRONLY | os.O_APPEND)
    with open(folder / name, "wb", buffering=0) as own:

        def report(entry):
            # One file for each worker, since a kill can cut a line short. The shared one only measures progress.
            own.write(entry.encode())
            os.write(record, entry.encode())

        worker = Worker(tlstore.open(folder / "store.db"), name, seed, report, adapters)
        entries = _entries(folder / predecessor) if predecessor else []
        for entry in _unfinished(entries) or entries[-1:]:
            # Even an acknowledged operation is repeated: its caller may have died before passing that on.
            if entry.kind in RETRIED:
                worker.perform(entry._replace(event="began"))
        while not (folder / "stop").exists():
            worker.step(os.fstat(record).st_size // _BYTES_PER_OPERATION)
        worker.close()


def _entries(path):
    return [Entry.decode(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _unfinished(entries):
    return [entry for entry in {entry.token: entry for entry in entries}.values() if entry.event == "began"]


def run(folder, kills, seed, adapters=None):
    """Returns the faults, the record, and counts of what the kills met."""
    folder, chance = Path(folder), random.Random(seed)
    record = folder / "record"
    record.touch()
    names, workers, counts = [], {}, Counter()
    watched = itertools.cycle(range(PROCESSES))

    def start(slot, predecessor=None):
        names.append(f"w{len(names)}")
        workers[slot] = names[-1], Child(_work, folder, names[-1], seed, predecessor, adapters)

    def have_worked(size):
        # Looking at every worker each time would take processor time from them.
        worked = record.stat().st_size >= size
        for _, child in workers.values() if worked else [workers[next(watched)]]:
            if child.has_ended():
                child.result()
                raise ChildProcessError("a worker stopped unasked")
        return worked

    faults = []
    try:
        for slot in range(PROCESSES):
            start(slot)
        while counts["kills"] < kills:
            size = record.stat().st_size + chance.randrange(4, 24) * _BYTES_PER_OPERATION
            wait_until(lambda size=size: have_worked(size))
            # When all die together, the next to open the store has to recover its WAL.
            slots = list(workers) if chance.random() < 0.02 else [chance.randrange(PROCESSES)]
            if not CAN_FORK:  # Most kills would otherwise meet a Python that is still starting.
                wait_until(lambda victim=workers[slots[0]][0]: have_worked(0) and _entries(folder / victim))
            time.sleep(chance.random() * 0.002)
            counts["total crashes"] += len(slots) == PROCESSES
            for slot in slots:
                workers[slot][1].kill()
            for slot in slots:
                name = workers[slot][0]
                counts["kills"] += 1
                unfinished = len(_unfinished(_entries(folder / name)))
                counts["kills inside an operation"] += unfinished > 0
                counts["kills inside several threads' writes"] += unfinished > 1
                start(slot, name)
        (folder / "stop").touch()
        for _, child in workers.values():
            child.result()
    except ChildProcessError as error:
        faults.append(f"a worker failed: {error}")
    finally:
        for _, child in workers.values():
            child.kill()

    entries = [entry for name in names for entry in _entries(folder / name)]
    # A retry that was itself killed takes nothing back from an earlier acknowledgement.
    entries.sort(key=lambda entry: entry.event != "began")
    # In a child, so that the audit's threads and connections never reach the next round's workers.
    return faults + Child(_audit, folder, entries, adapters).result(600), entries, counts


def _audit(folder, entries, adapters):
    with tlstore.open(folder / "store.db") as repo:
        return audit(repo, entries, adapters)
