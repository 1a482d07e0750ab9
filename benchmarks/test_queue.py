"""A `Worker`'s syncs for each job, and the queue's calls among many waiting and parked sessions."""

import contextlib
import itertools
import time

import pytest

import tlstore
from benchmarks.slow_disk import syncs

HELLO, REPLY = {"role": "user", "content": "hello"}, {"role": "assistant", "content": "hello to you"}


def serve_backlog(tmp_path, kind, concurrency, jobs):
    """The seconds and the syncs for each job."""
    finished = itertools.count(1)

    def plain(run):
        session = run.load(run.id)
        run.inbox.admit(session)
        session.messages.append(REPLY)
        run.finalize(session)
        if next(finished) == jobs:
            worker.stop()

    async def awaited(run):
        session = await run.load(run.id)
        await run.inbox.admit(session)
        session.messages.append(REPLY)
        await run.finalize(session)
        if next(finished) == jobs:
            worker.stop()

    with tlstore.open(tmp_path / "queue.db") as repo:
        with repo.transaction():
            for number in range(jobs):
                repo.inbox.deliver(repo.create(f"chat-{number}").id, HELLO)
        worker = tlstore.Worker(repo, plain if kind == "plain" else awaited, concurrency=concurrency)
        before, start = syncs(), time.perf_counter()
        worker.run()
        seconds, count = time.perf_counter() - start, syncs() - before
        assert repo.queue.list() == []
    return seconds / jobs, count / jobs


@pytest.mark.parametrize("kind", ["plain", "async"])
@pytest.mark.parametrize(("concurrency", "jobs", "must", "goal"), [(1, 150, 3, 2), (16, 960, 1, 0.3)])
def test_syncs_for_a_job(record, tmp_path, disk, kind, concurrency, jobs, must, goal):
    seconds, count = disk.run(serve_backlog, tmp_path, kind, concurrency, jobs)
    name = f"{kind} handler, concurrency {concurrency} ({seconds * 1e3:.1f} ms a job)"
    record(
        name, count, 1, table="Syncs for a job that admits and finalizes", unit="", must=must, goal=goal, ceiling=True
    )


def build(path, count):
    """Half of the sessions wait for a time, and half are parked."""
    with tlstore.open(path, durability="process") as repo, repo.transaction():
        for number in range(count):
            id = repo.create(f"chat-{number}").id
            repo.queue.park(id, "a reason") if number % 2 else repo.queue.wake(id, at=time.time() + 3600 + number)
        repo.create("busy")
    return tlstore.open(path)


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("queues")
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(build(folder / f"{count}.db", count)) for count in (50_000, 5_000)]


def calls(repo):
    """Each is a timed call, and what prepares its argument."""
    taken, middle = [], repo.queue.list(state="parked", limit=repo.stats().sessions // 4)[-1]

    def make_ready():
        while taken:
            taken.pop().release()
        repo.queue.wake("busy")

    return {
        "queue.list": (lambda: repo.queue.list(), None),
        "queue.list, a middle page": (lambda: repo.queue.list(state="parked", cursor=middle), None),
        "acquire_next, none ready": (lambda: repo.acquire_next("worker"), None),
        "acquire_next": (lambda _: taken.append(repo.acquire_next("worker")), make_ready),
    }


@pytest.mark.parametrize(
    "name", ["queue.list", "queue.list, a middle page", "acquire_next, none ready", "acquire_next"]
)
def test_the_queue_at_ten_times_the_size(record, race, block, stores, name):
    large, small = (block(call, 20, prepare) for call, prepare in (calls(repo)[name] for repo in stores))
    found = race(large, small, rounds=10)
    record(f"{name}, 50,000 waiting or parked / 5,000", *found, must=2, goal=1.2, ceiling=True)
