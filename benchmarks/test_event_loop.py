"""How long a large awaited read keeps the event loop from its other tasks."""

import asyncio
import itertools
import statistics
from time import perf_counter

import pytest

import tlstore
from tlstore.adapters.openai_agents import TLStoreSession

TABLE = "An awaited read of 200,000 messages: the loop's longest pause, the whole read, and the ratio"
READS = {
    "read_messages": lambda repo, chat: chat.read_messages(),
    "load": lambda repo, chat: repo.load(chat.id),
    "get_items": lambda repo, chat: TLStoreSession(chat.id, repo).get_items(),
}


@pytest.fixture(scope="module")
def path(corpus, tmp_path_factory):
    with tlstore.open(tmp_path_factory.mktemp("loop") / "chat.db", durability="process") as repo:
        corpus.fill(repo.durable("chat"), 200_000)
        return repo.path


async def longest_pause(read):
    task, ticks = asyncio.ensure_future(read), [perf_counter()]
    while not task.done():
        await asyncio.wait([task], timeout=0.001)
        ticks.append(perf_counter())
    task.result()
    return max(later - earlier for earlier, later in itertools.pairwise(ticks)), ticks[-1] - ticks[0]


@pytest.mark.parametrize("name", READS)
def test_longest_pause(record, loop, path, name):
    async def first_and_second():
        async with tlstore.aio.open(path, cache_bytes=1 << 30) as repo:
            chat = await repo.durable("chat")
            return [await longest_pause(READS[name](repo, chat)) for _ in range(2)]

    rounds = [loop.run_until_complete(first_and_second()) for _ in range(3)]
    for which, found in zip(("first", "second"), zip(*rounds, strict=True), strict=True):
        record(f"{name}, {which}", *map(statistics.median, zip(*found, strict=True)), table=TABLE)
