"""Kill writers and cut the power, audit each store against what was acknowledged, and look for removed text."""

import argparse
import gc
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import tlstore
from tests.faults.children import CAN_FORK, children
from tests.maintenance import removals
from tests.stress import kills, power
from tests.stress.ledger import PARTS, Entry
from tests.stress.workload import Worker

_KILLS_PER_STORE = 500
_CUTS_PER_STORE = 800
_FAULTS_SHOWN = 20


def _rounds(total, size):
    return [min(size, total - start) for start in range(0, total, size)]


def _kill(total, seed, adapters):
    faults, counts, seconds = [], Counter(), defaultdict(list)
    for number, size in enumerate(_rounds(total, _KILLS_PER_STORE)):
        with tempfile.TemporaryDirectory() as folder:
            found, entries, met = kills.run(folder, size, f"{seed}-{number}", adapters)
        faults += found
        counts.update(met)
        for entry in entries:
            if entry.event != "began":
                counts[entry.event] += 1
            if entry.event == "acknowledged":
                seconds[entry.kind].append(entry.seconds)
    for name, count in counts.items():
        print(f"{name}: {count:,}")
    print(f"{'latency, ms':12}{'count':>9}{'p50':>9}{'p90':>9}{'p99':>9}{'max':>9}")
    for kind, times in sorted(seconds.items()):
        times.sort()
        shown = (times[int(share * (len(times) - 1))] * 1000 for share in (0.5, 0.9, 0.99, 1))
        print(f"{kind:12}{len(times):9,}" + "".join(f"{value:9.1f}" for value in shown))
    return faults


def _cut_power(total, seed, adapters):
    processes = min(os.cpu_count(), kills.PROCESSES)
    # The images are simulated, so nothing is gained by writing them to a real disk.
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None

    def share(process):
        faults, images, runs, wanted = [], 0, 0, len(range(process, total, processes))
        while images < wanted:
            with tempfile.TemporaryDirectory(dir=memory) as folder:
                cuts = min(_CUTS_PER_STORE, 2 * (wanted - images))
                found, count = power.run(folder, cuts, f"{seed}-{process}-{runs}", adapters)
            faults, images, runs = faults + found, images + count, runs + 1
        return faults, images, runs

    with children(share, processes) as running:
        faults, images, runs = zip(*(child.result(timeout=None) for child in running), strict=True)
    print(f"distinct power-loss images: {sum(images):,}, of {sum(runs):,} recorded runs")
    return [fault for found in faults for fault in found]


def _warm_up(adapters):
    """Do each kind of operation once, or every forked worker would import and compile what it needs anew."""
    with tempfile.TemporaryDirectory() as folder:
        worker = Worker(tlstore.open(Path(folder, "store.db")), "warm", 0, lambda entry: None, adapters)
        for kind in PARTS:
            worker.perform(Entry("began", kind, kind, "0"))
        worker.close()


def _remove_text(total, seed, adapters):
    faults, checks = [], 0
    for number in range(total):
        with tempfile.TemporaryDirectory() as folder:
            found, count = removals.run(folder, f"{seed}-{number}", steps=150)
        faults += found
        checks += count
    print(f"runs of writes and removals: {total:,}, with {checks:,} scans of the files")
    return faults


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.stress", description=__doc__)
    parser.add_argument("--kills", type=int, default=20_000, help="writers to kill (default: %(default)s)")
    parser.add_argument("--images", type=int, default=100_000, help="power-loss images (default: %(default)s)")
    parser.add_argument("--removals", type=int, default=300, help="runs that remove text (default: %(default)s)")
    parser.add_argument("--seed", default="1", help="fixes the random choices, but not the processes' timing")
    options = parser.parse_args(arguments)

    adapters = None
    if CAN_FORK:  # Otherwise each new process would take seconds to import them.
        from tests.stress.frameworks import ADAPTERS

        adapters = ADAPTERS
        _warm_up(adapters)

    # Otherwise each worker's first collection would copy the frameworks' share of the heap.
    gc.freeze()
    faults = []
    for phase, total in ((_kill, options.kills), (_cut_power, options.images), (_remove_text, options.removals)):
        if not total:
            continue
        start = time.monotonic()
        faults += phase(total, options.seed, adapters)
        print(f"took {time.monotonic() - start:.0f} s\n", flush=True)
    print(*faults[:_FAULTS_SHOWN], f"faults: {len(faults):,}", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
