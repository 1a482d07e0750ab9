"""Many operations on a store of constant size: `python -m tests.robustness.churn COUNT`. Fails on a leak."""

import asyncio
import contextlib
import gc
import os
import sys
import tempfile
import threading
import time

import tlstore
from tests.messages import call, result, user

OPERATIONS_PER_ROUND = 250


async def one_round(repo, face):
    chat = repo.durable("chat")
    session, awaited = chat.session(), await face.durable("chat")
    for number in range(20):
        chat.commit_turn(f"t{number}", [user("a" * 300 * number), call("c"), result("c", "\ud83d")])
        chat.read_messages()
        chat.transcript(limit=2)
        session.messages.insert(len(session.messages) // 2, user("b"))
        session.metadata["n"] = {"n": [number]}
        repo.save(session)
        repo.load("chat")
        repo.rename("chat", str(number))
        repo.inbox.deliver("chat", user("c"))
        with contextlib.suppress(tlstore.InvalidInput):
            chat.append([user(object())])
        with contextlib.suppress(tlstore.TurnConflict):
            chat.commit_turn("t0", [])
        await asyncio.gather(awaited.append([user("d")]), awaited.append([user("e")]), awaited.read_messages(2))
    with repo.acquire_next("worker") as run:
        run.inbox.admit(session)
    with tlstore.open(repo.path) as other:
        other.list()
    repo.search("b")
    repo.delete("chat")


def usage():
    """Python objects, resident bytes, descriptors and threads, once idle threads have ended."""
    deadline = time.monotonic() + 10
    while threading.active_count() > 1 and time.monotonic() < deadline:
        time.sleep(0.05)
    gc.collect()
    with open("/proc/self/statm") as statm:
        resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return sys.getallocatedblocks(), resident, len(os.listdir("/proc/self/fd")), threading.active_count()


async def churn(path, rounds):
    with tlstore.open(path, durability="process") as repo:
        face = tlstore.aio.SessionRepository(repo)
        for _ in range(rounds):
            await one_round(repo, face)
        # Measured with the store open, since closing it would free whatever it had piled up.
        return usage()


def main(count):
    with tempfile.TemporaryDirectory() as folder:
        before = asyncio.run(churn(f"{folder}/store.db", 10))
        after = asyncio.run(churn(f"{folder}/store.db", count // OPERATIONS_PER_ROUND))
    growth = [now - was for was, now in zip(before, after, strict=True)]
    print("after {:,} operations: {:+,} objects, {:+,} bytes, {:+} descriptors, {:+} threads".format(count, *growth))
    # Statement caches and pooled readers level off; one object lost in each operation would not.
    return any(grown > allowed for grown, allowed in zip(growth, (2_000, 24 << 20, 8, 0), strict=True))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
