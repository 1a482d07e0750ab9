"""One writer process: `python -m benchmarks.writers KIND DB NAME SECONDS < turns`. Prints each write's seconds."""

import asyncio
import itertools
import json
import sqlite3
import sys
from time import perf_counter


async def main(kind, path, name, seconds):
    turns = itertools.cycle(json.loads(sys.stdin.readline()))
    if kind == "tlstore":
        import tlstore

        chat, ids = tlstore.open(path).durable(name), map(str, itertools.count())

        async def write(turn):
            chat.commit_turn(next(ids), turn)
    else:
        from agents import SQLiteSession

        write = SQLiteSession(name, path).add_items
    print("ready", flush=True)
    while sys.stdin.readline():
        waits, end = [], perf_counter() + float(seconds)
        while (start := perf_counter()) < end:
            turn = next(turns)
            while True:
                try:
                    await write(turn)
                    break
                except sqlite3.OperationalError:  # The peer gives up after 5 s; its user would try again.
                    continue
            waits.append(perf_counter() - start)
        print(json.dumps(waits), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
