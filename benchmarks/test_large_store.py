"""A store of 10,000 sessions and 1,000,000 messages, against one a hundredth the size."""

import contextlib
import itertools
import random
import sqlite3

import pytest

import tlstore
from benchmarks.timing import names

RARE = "zyzzogeton"


def build(path, corpus, sessions):
    pool = itertools.cycle(corpus.pool)
    with tlstore.open(path, durability="process") as repo:
        for first in range(0, sessions, 100):
            with repo.transaction():
                for number in range(first, first + 100):
                    repo.durable(f"chat-{number}").append(list(itertools.islice(pool, 100)))
        repo.durable("chat-7").append([{"role": "user", "content": f"what is a {RARE}?"}])
    return tlstore.open(path)


@pytest.fixture(scope="module")
def stores(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("stores")
    with build(folder / "large.db", corpus, 10_000) as large, build(folder / "small.db", corpus, 100) as small:
        yield (large, 10_000), (small, 100)
    for file in folder.iterdir():
        file.unlink()


def operations(repo, sessions):
    """Each is a timed call, and what prepares its argument. Sessions are picked at random."""
    rng, title, taken = random.Random(1), names("title "), []

    def any_id():
        return f"chat-{rng.randrange(sessions)}"

    def any_chat():
        return repo.durable(any_id())

    def wake_one():
        while taken:
            with taken.pop() as run:
                run.inbox.admit(run.load_control_plane(run.id))
                for pending in run.inbox.pending(run.id):
                    run.inbox.cancel(run.id, pending.receipt)
        repo.inbox.deliver(any_id(), {"role": "user", "content": "hello"})

    return {
        "list": (lambda _: repo.list(), any_id),
        "transcript page": (lambda chat: chat.transcript(limit=50), any_chat),
        "tail read": (lambda chat: chat.read_messages(20), any_chat),
        "control-plane write": (lambda id: repo.rename(id, title()), any_id),
        "acquire_next": (lambda _: taken.append(repo.acquire_next("worker")), wake_one),
    }


@pytest.mark.parametrize("name", list(operations(None, 0)))
def test_operation(race, record, block, stores, name):
    pairs = [operations(*store)[name] for store in stores]
    times = race(*(block(call, 20, prepare) for call, prepare in pairs), rounds=15)
    record(f"{name}, 1,000,000 messages / 10,000", *times, must=2, goal=1.2, ceiling=True)


def test_search(race, record, block, stores):
    repo = stores[0][0]
    assert [hit.session_id for hit in repo.search(RARE)] == ["chat-7"]
    with contextlib.closing(sqlite3.connect(repo.path)) as plain:
        scan = block(lambda: plain.execute("SELECT at FROM messages WHERE body LIKE ?", [f"%{RARE}%"]).fetchall())
        times = race(block(lambda: repo.search(RARE), 20), scan, rounds=5)
    record("search for a rare word / a LIKE scan", *times, must=100, goal=1000)
