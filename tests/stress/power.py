"""A recorded run of the mixed load, and the stores that a power cut during it could leave."""

import random
from pathlib import Path

import tlstore
from tests.faults.disk import Disk, Platter
from tests.stress.ledger import Entry, audit
from tests.stress.workload import Worker


def record(folder, operations, seed, adapters=None, **options):
    """One log of disk events and ledger entries, from creating the store to closing it."""
    chance = random.Random(seed)
    with Disk(folder) as disk:

        def start(name):
            return Worker(tlstore.open(Path(folder, "store.db"), **options), name, seed, disk.events.append, adapters)

        workers = [start("a"), start("b")]
        for number in range(operations):
            chance.choice(workers).step()
            if number == operations // 2:
                # The last close removes the WAL, and the next write starts another.
                for worker in workers:
                    worker.close()
                workers = [start("c"), start("d")]
        for worker in workers:
            worker.close()
    return disk.events


def moments(log):
    """Where in a log to cut the power: as each sync begins, and just after each acknowledgement."""
    before_syncs = {index for index, item in enumerate(log) if not isinstance(item, Entry) and item.kind == "sync"}
    after_acks = {index + 1 for index, item in enumerate(log) if isinstance(item, Entry) and item.event != "began"}
    return sorted(before_syncs | after_acks | {len(log)})


def cut(folder, log, cuts, seed, adapters=None, seen=None):
    """Recover an image at each of the sorted `cuts`, and return the faults.

    `seen` collects each moment and image. One that is there already is passed over.
    """
    chance, platter, entries, faults, done = random.Random(seed), Platter(), [], [], 0
    seen, known = set() if seen is None else seen, {}
    for moment in cuts:
        for item in log[done:moment]:
            (entries.append if isinstance(item, Entry) else platter.apply)(item)
        done = moment
        if (image := (moment, platter.cut_power(folder, chance))) in seen:
            continue
        seen.add(image)
        try:
            with tlstore.open(Path(folder, "store.db"), durability="process") as repo:
                found = audit(repo, entries, adapters, known)
        except tlstore.Error as error:
            found = [f"unreadable: {error}"]
        faults += [f"{fault} (seed {seed}, cut at event {moment})" for fault in found]
    return faults


def run(folder, attempts, seed, adapters=None):
    """Cut one recorded run at random moments of `moments`. Returns the faults, and how many images differed."""
    live, image, seen = Path(folder, "live"), Path(folder, "image"), set()
    live.mkdir()
    image.mkdir()
    log = record(live, 50, seed, adapters)
    cuts = sorted(random.Random(seed).choices(moments(log), k=attempts))
    return cut(image, log, cuts, seed, adapters, seen), len(seen)
