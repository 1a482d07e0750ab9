"""A worker that waits in `acquire_next`: how soon it wakes, and what waiting costs."""

import random
import subprocess
import sys
import time

WORKER = """
import sys, time, tlstore
repo = tlstore.open(sys.argv[1])
while True:
    print("waiting", flush=True)
    with repo.acquire_next("worker", wait=60) as run:
        woke = time.time()
        run.inbox.admit(run.load(run.id))
    print(woke, flush=True)
"""
TABLE = "A waiting worker: tlstore, the bar, and the ratio"


def test_wake_from_another_process(record, repo):
    repo.create("chat")
    rng, delays = random.Random(1), []
    with subprocess.Popen([sys.executable, "-c", WORKER, repo.path], stdout=subprocess.PIPE, text=True) as worker:
        for _ in range(100):
            worker.stdout.readline()
            time.sleep(rng.uniform(0.005, 0.035))
            start = time.time()
            repo.inbox.deliver("chat", {"role": "user", "content": "hello"})
            delays.append(float(worker.stdout.readline()) - start)
        worker.kill()
    delays.sort()
    record("wake-up, median / 20 ms", delays[50], 0.02, table=TABLE, ceiling=True)
    record("wake-up, worst of 100 / 20 ms", delays[-1], 0.02, table=TABLE, ceiling=True)


def test_idle_processor_time(record, repo):
    start = time.process_time()
    repo.acquire_next("worker", wait=3)
    record("processor time / time waited", time.process_time() - start, 3, table=TABLE, ceiling=True)
