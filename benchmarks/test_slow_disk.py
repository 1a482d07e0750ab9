"""Writers and LangGraph runs on a disk whose syncs take 3 ms, beside their peers on the same disk."""

import asyncio
import itertools
import sqlite3
import statistics
from time import perf_counter

import pytest

import tlstore
from benchmarks.slow_disk import syncs
from benchmarks.timing import names
from benchmarks.writers import Team, started

TABLE = "On a disk whose syncs take 3 ms: tlstore, the peer, and the ratio"
ROUNDS, SECONDS = 3, 1.0


def alternate(contenders, rounds):
    """Each contender does some work and returns how much. Gives the median seconds, and syncs, for one piece."""
    found = {contender: [] for contender in contenders}
    for number in range(rounds):
        for contender in contenders[:: -1 if number % 2 else 1]:
            before, start = syncs(), perf_counter()
            count = contender()
            found[contender].append(((perf_counter() - start) / count, (syncs() - before) / count))
    medians = [map(statistics.median, zip(*samples, strict=True)) for samples in found.values()]
    return list(zip(*medians, strict=True))


def race_writers(folder, corpus, ours, theirs):
    with started(ours, folder / "ours.db", corpus) as first, started(theirs, folder / "theirs.db", corpus) as second:
        return alternate([lambda: len(first(SECONDS)), lambda: len(second(SECONDS))], ROUNDS)


RACES = {
    "eight processes of 16 tasks, a turn / OpenAI": (Team("awaited", 8, tasks=16), Team("openai", 8, tasks=16), 12, 30),
    "eight processes of 16 threads, a turn / OpenAI": (Team("blocking", 8, 16), Team("openai", 8, 16), 6, 20),
    "sixteen threads, a turn / one thread": (Team("blocking", threads=16), Team("blocking"), 5, 12),
    "one writer, a turn / OpenAI": (Team("blocking"), Team("openai"), 0.97, 1),
}


@pytest.mark.parametrize("name", RACES)
def test_writers(record, disk, corpus, tmp_path, name):
    *sides, must, goal = RACES[name]
    times, counts = disk.run(race_writers, tmp_path, corpus, *sides)
    record(name, *times, table=TABLE, syncs=counts, must=must, goal=goal)


def race_graphs(folder, corpus, awaited):
    import aiosqlite
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    from benchmarks import langgraph_graph
    from tlstore.adapters.langgraph import TLStoreSaver

    async def async_saver():
        return AsyncSqliteSaver(await aiosqlite.connect(folder / "saver.db"))

    def contender(saver):
        graph, thread_id, turns = langgraph_graph.build(saver, nodes=3), names("thread-"), corpus.exchanges()

        def run():
            id = thread_id()
            for turn in itertools.islice(turns, 4):
                if awaited:
                    runner.run(langgraph_graph.arun_turn(graph, id, turn))
                else:
                    langgraph_graph.run_turn(graph, id, turn)
            return 4

        return run

    with asyncio.Runner() as runner, tlstore.open(folder / "tlstore.db") as repo:
        if awaited:
            peer = runner.run(async_saver())
        else:
            peer = SqliteSaver(sqlite3.connect(folder / "saver.db", check_same_thread=False))
        try:
            return alternate([contender(TLStoreSaver(repo)), contender(peer)], 15)
        finally:
            runner.run(peer.conn.close()) if awaited else peer.conn.close()


@pytest.mark.parametrize("call", ["invoke", "ainvoke"])
def test_langgraph(record, disk, corpus, tmp_path, call):
    times, counts = disk.run(race_graphs, tmp_path, corpus, call == "ainvoke")
    record(f"a three-node LangGraph {call} / SqliteSaver", *times, table=TABLE, syncs=counts, must=1.3, goal=2)
