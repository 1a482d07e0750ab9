"""A stream's syncs and delay, and a chat window's calls near the end of a long session."""

import itertools
import json
import subprocess
import sys
import time
from time import perf_counter

import pytest

import tlstore
from benchmarks.slow_disk import syncs
from benchmarks.timing import names

CHUNKS, RATE = 600, 200

# Prints when it first saw each chunk. Each chunk is one character.
WATCHER = """
import json, sys, time, tlstore
repo, seen = tlstore.open(sys.argv[1]), []
chat, changes = repo.durable("chat"), repo.watch(repo.stats().revision, id="chat")
print(flush=True)
for _ in changes:
    seen += [time.time()] * (len(chat.drafts().get("turn", "")) - len(seen))
    if len(seen) == int(sys.argv[2]):
        break
print(json.dumps(seen))
"""


def stream_chunks(tmp_path):
    with tlstore.open(tmp_path / "stream.db") as repo:
        chat, written = repo.durable("chat"), []
        command = [sys.executable, "-c", WATCHER, repo.path, str(CHUNKS)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
            watcher.stdout.readline()
            before, start = syncs(), perf_counter()
            with chat.stream("turn") as stream:
                for number in range(CHUNKS):
                    time.sleep(max(0, start + number / RATE - perf_counter()))
                    written.append(time.time())
                    stream.write("x")
            rate = (syncs() - before) / (perf_counter() - start)
            seen = json.load(watcher.stdout)
    return rate, max(then - now for now, then in zip(written, seen, strict=True))


def test_stream(record, tmp_path, disk):
    rate, worst = disk.run(stream_chunks, tmp_path)
    record("syncs a second for 200 chunks a second", rate, 1, unit="", must=25, goal=15, ceiling=True)
    record("slowest chunk to reach another process / 100 ms", worst, 0.1, must=1, goal=1, ceiling=True)


@pytest.fixture(scope="module")
def chats(corpus, tmp_path_factory):
    """Two sessions that end alike."""
    with tlstore.open(tmp_path_factory.mktemp("desktop") / "chats.db") as repo:
        for id, count in (("large", 200_000), ("small", 20_000)):
            corpus.fill(repo.durable(id), count - 1000).append(corpus.messages(1000))
        yield repo


def branching(block, repo, chat):
    turn_id = names("turn-")

    def reply():
        return chat.commit_turn(turn_id(), [{"role": "assistant", "content": "Again"}]).entry_ids[0]

    return block(lambda id: repo.branch(chat.id, before=id), 1, reply)


def switching(block, repo, chat):
    first = chat.messages(limit=4, reverse=True)[-1].id
    repo.branch(chat.id, before=first)
    (second,) = chat.commit_turn("other line", [{"role": "assistant", "content": "Other"}]).entry_ids
    return block(lambda id: repo.switch(chat.id, to=id), 10, itertools.cycle([first, second]).__next__)


def annotating(block, repo, chat):
    id, rating = chat.messages(limit=1, reverse=True)[0].id, itertools.count()
    return block(lambda: chat.annotate(id, {"rating": next(rating)}), 10)


def centring(block, repo, chat):
    id = chat.messages(limit=100, reverse=True)[-1].id
    return block(lambda: chat.transcript(around=id, limit=50), 5)


CALLS = {"branch": branching, "switch": switching, "annotate": annotating, "around": centring}


@pytest.mark.parametrize("name", CALLS)
def test_window_at_ten_times_the_size(race, record, block, chats, name):
    times = race(*(CALLS[name](block, chats, chats.durable(id)) for id in ("large", "small")), rounds=40)
    record(f"{name}, 200,000 messages / 20,000", *times, must=2, goal=1.2, ceiling=True)
