"""Writers and LangGraph runs on a disk whose syncs take 3 ms, beside their peers on the same disk."""

import asyncio
import contextlib
import itertools
import multiprocessing
import sqlite3
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter

import pytest

import tlstore
from benchmarks.slow_disk import syncs
from benchmarks.timing import names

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


def writer(store, path, id, turns):
    """An async function that commits turns until a time, and returns how many."""
    turn_id = names("turn-")
    if store == "openai":
        from agents import SQLiteSession

        add = SQLiteSession(id, path).add_items
    else:
        chat = path.durable(id)

        async def add(turn):
            if store == "awaited":
                await tlstore.aio.DurableSession(chat).commit_turn(turn_id(), turn)
            else:
                chat.commit_turn(turn_id(), turn)

    async def write_until(end):
        count = 0
        while perf_counter() < end:
            with contextlib.suppress(sqlite3.OperationalError):  # The peer gives up after 5 s.
                await add(next(turns))
                count += 1
        return count

    return write_until


def serve(pipe, store, path, number, threads, tasks, corpus):
    """One process's writers. They run until each time that the pipe gives."""
    path = path if store == "openai" else tlstore.open(path)
    teams = [
        [writer(store, path, f"chat-{number}-{thread}-{task}", corpus.turns()) for task in range(tasks)]
        for thread in range(threads)
    ]

    async def run(team, end):
        return sum(await asyncio.gather(*(write_until(end) for write_until in team)))

    with ThreadPoolExecutor(threads) as pool:
        pipe.send("ready")
        while end := pipe.recv():
            pipe.send(sum(pool.map(lambda team, end=end: asyncio.run(run(team, end)), teams)))


def race_writers(folder, corpus, *sides):
    """A side is a store, and its numbers of processes, of threads in each, and of tasks in each of those."""
    if any(store == "openai" for store, *_ in sides):
        import agents  # noqa: F401 (once, for all the forks)
    fork = multiprocessing.get_context("fork")

    def start(side, store, processes, threads, tasks):
        pipes = []
        for number in range(processes):
            pipe, theirs = fork.Pipe()
            arguments = theirs, store, folder / f"{side}.db", number, threads, tasks, corpus
            (process := fork.Process(target=serve, args=arguments)).start()
            stack.callback(process.kill)
            theirs.close()
            pipe.recv()
            pipes.append(pipe)
        return partial(one_round, pipes)

    def one_round(pipes):
        end = perf_counter() + SECONDS
        for pipe in pipes:
            pipe.send(end)
        return sum(pipe.recv() for pipe in pipes)

    with contextlib.ExitStack() as stack:
        return alternate([start(index, *side) for index, side in enumerate(sides)], ROUNDS)


RACES = {
    "8 processes of 16 tasks, a turn / OpenAI": (("awaited", 8, 1, 16), ("openai", 8, 1, 16), 12, 30),
    "8 processes of 16 threads, a turn / OpenAI": (("blocking", 8, 16, 1), ("openai", 8, 16, 1), 6, 20),
    "16 threads, a turn / one thread": (("blocking", 1, 16, 1), ("blocking", 1, 1, 1), 5, 12),
    "one writer, a turn / OpenAI": (("blocking", 1, 1, 1), ("openai", 1, 1, 1), 0.97, 1),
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
