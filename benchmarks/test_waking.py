"""Waiting workers and watchers: how soon they wake, and what waiting and holding leases cost."""

import asyncio
import contextlib
import random
import statistics
import subprocess
import sys
import time

import pytest

import tlstore

# With a pause, it polls as 0.1.0 did.
WAITER = """
import sys, time, tlstore
repo, (id, kind, pause) = tlstore.open(sys.argv[1]), sys.argv[2:]
wait = 0 if float(pause) else 60
while True:
    after = repo.stats().revision
    print("waiting", flush=True)
    while not (found := repo.acquire_next("worker", queues=[id], wait=wait) if kind == "worker" else
               next(repo.watch(after, id=id, timeout=wait), None)):
        time.sleep(float(pause))
    woke = time.time()
    if kind == "worker":
        with found as run:
            run.inbox.admit(run.load(id))
    print(woke, flush=True)
"""
WAKING = "Waking from another process: tlstore, a 15 ms poll, and the ratio"
IDLE = "Processor time while idle: tlstore, the baseline, and the ratio"


@pytest.mark.parametrize("kind", ["worker", "watcher"])
def test_wake_from_another_process(record, repo, kind):
    rng, delays, waiters = random.Random(1), {"ours": [], "poll": []}, {}
    with contextlib.ExitStack() as stack:
        for id, pause in (("ours", "0"), ("poll", "0.015")):
            repo.queue.assign(repo.create(id).id, queue=id)
            command = [sys.executable, "-c", WAITER, repo.path, id, kind, pause]
            waiters[id] = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(waiters[id].kill)
        for _ in range(80):
            for id, waiter in waiters.items():
                waiter.stdout.readline()
                time.sleep(rng.uniform(0.005, 0.035))
                start = time.time()
                repo.inbox.deliver(id, {"role": "user", "content": "hello"})
                delays[id].append(float(waiter.stdout.readline()) - start)
    record(f"a {kind}, median", *map(statistics.median, delays.values()), table=WAKING, must=3, goal=10)
    record(f"a {kind}, worst of 80", *map(max, delays.values()), table=WAKING)


def test_idle_worker(record, repo):
    repo.acquire_next("worker", wait=0.1)
    start = time.process_time()
    repo.acquire_next("worker", wait=2)
    used = time.process_time() - start
    record("a waiting worker / 1% of the time", used, 0.02, table=IDLE, must=2, goal=1, ceiling=True)


async def idle_seconds(path, kind, count):
    async with tlstore.aio.open(path) as repo:
        ids = [f"chat-{number}" for number in range(count)]
        await asyncio.gather(*map(repo.create, ids))
        if kind == "watchers":
            held = [asyncio.ensure_future(anext(repo.watch(id=id))) for id in ids]
        else:
            held = await asyncio.gather(*(repo.acquire(id, "run", ttl=0.3) for id in ids))
        await asyncio.sleep(0.3)
        start = time.process_time()
        await asyncio.sleep(1.2)
        used = time.process_time() - start
        for task in held if kind == "watchers" else ():
            task.cancel()
    return used


@pytest.mark.parametrize("kind", ["watchers", "leases"])
def test_idle_cost_of_ten_times_as_many(record, tmp_path, kind):
    found = {300: [], 30: []}
    for round in range(3):
        for count, seconds in found.items():
            seconds.append(asyncio.run(idle_seconds(tmp_path / f"{count}-{round}.db", kind, count)))
    record(f"300 {kind} / 30", *map(statistics.median, found.values()), table=IDLE, must=2, goal=1.2, ceiling=True)
