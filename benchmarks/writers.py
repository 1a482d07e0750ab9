"""Processes, threads and tasks that commit turns as fast as they can."""

import asyncio
import contextlib
import multiprocessing
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import NamedTuple

import tlstore
from benchmarks.timing import names


class Team(NamedTuple):
    """Each process has these threads, each thread these tasks, and each task a session."""

    store: str  # blocking, awaited or openai
    processes: int = 1
    threads: int = 1
    tasks: int = 1


def _adder(store, source, id):
    if store == "openai":
        from agents import SQLiteSession

        return SQLiteSession(id, source).add_items
    chat, turn_id = source.durable(id), names("turn-")
    awaited = tlstore.aio.DurableSession(chat)

    async def add(turn):
        chat.commit_turn(turn_id(), turn)

    return add if store == "blocking" else lambda turn: awaited.commit_turn(turn_id(), turn)


async def _write_until(end, add, turns):
    waits = []
    while (start := perf_counter()) < end:
        turn = next(turns)
        while True:
            with contextlib.suppress(sqlite3.OperationalError):  # The peer gives up after 5 s; its user would retry.
                await add(turn)
                break
        waits.append(perf_counter() - start)
    return waits


def _serve(pipe, team, path, number, corpus):
    source = path if team.store == "openai" else tlstore.open(path)
    threads = [
        [(_adder(team.store, source, f"chat-{number}-{thread}-{task}"), corpus.turns()) for task in range(team.tasks)]
        for thread in range(team.threads)
    ]

    async def run(tasks):
        return [wait for waits in await asyncio.gather(*(_write_until(end, *task) for task in tasks)) for wait in waits]

    with ThreadPoolExecutor(team.threads) as pool:
        pipe.send("ready")
        while end := pipe.recv():
            pipe.send([wait for waits in pool.map(asyncio.run, map(run, threads)) for wait in waits])


@contextlib.contextmanager
def started(team, path, corpus):
    """Gives a function that has the team write for some seconds, and returns how long each write took."""
    if team.store == "openai":
        import agents  # noqa: F401 (once, for all the forks)
    starter, pipes = multiprocessing.get_context("fork" if hasattr(os, "fork") else "spawn"), []

    def write(seconds):
        end = perf_counter() + seconds
        for pipe in pipes:
            pipe.send(end)
        return [wait for pipe in pipes for wait in pipe.recv()]

    with contextlib.ExitStack() as stack:
        for number in range(team.processes):
            pipe, theirs = starter.Pipe()
            (process := starter.Process(target=_serve, args=(theirs, team, path, number, corpus))).start()
            stack.callback(process.kill)
            theirs.close()
            pipe.recv()
            pipes.append(pipe)
        yield write
