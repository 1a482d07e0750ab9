"""Turns, reads, checkpoints, the native core, many processes, size and start-up."""

import contextlib
import copy
import json
import os
import random
import statistics
import subprocess
import sys
from time import perf_counter

import apsw
import msgspec
import pytest
from agents import SQLiteSession

import tlstore
from benchmarks.timing import names
from benchmarks.writers import Team, started
from tests.transcript import reference
from tlstore import _fastmerge


def committing(block, corpus, chat):
    turn_id = names("turn-")
    return block(lambda turn: chat.commit_turn(turn_id(), turn), 25, corpus.turns().__next__)


def checkpointing(block, corpus, repo, id, calls=10):
    session = repo.load(id)

    def checkpoint(turn):
        session.messages.extend(turn)
        repo.checkpoint(session)

    return block(checkpoint, calls, corpus.turns().__next__)


def test_commit_turn(race, record, block, corpus, repo, peer):
    theirs = block(peer.add_items, 25, corpus.turns().__next__)
    times = race(committing(block, corpus, repo.durable("chat")), theirs, rounds=60)
    record("commit_turn / OpenAI add_items", *times, must=1.5, goal=2)


def test_bare_insert(race, record, block, corpus, peer, tmp_path):
    """The floor under `commit_turn`: SQLite alone, with no ids, checks or indexes."""
    connection = apsw.Connection(str(tmp_path / "bare.db"))
    connection.execute("PRAGMA journal_mode = WAL; CREATE TABLE messages (body)").fetchall()

    def insert(turn):
        with connection:
            connection.executemany("INSERT INTO messages VALUES (?)", [(msgspec.json.encode(m),) for m in turn])

    times = race(*(block(call, 25, corpus.turns().__next__) for call in (insert, peer.add_items)), rounds=60)
    connection.close()
    record("  for scale: a bare SQLite insert / OpenAI add_items", *times)


@pytest.fixture
def long_chat(loop, corpus, repo, peer):
    loop.run_until_complete(peer.add_items(corpus.messages(10_000)))
    return corpus.fill(repo.durable("chat"), 10_000)


def test_first_read(race, record, block, repo, peer, long_chat):
    def reopened():
        return tlstore.open(repo.path).durable("chat")

    times = race(block(lambda chat: chat.read_messages(), 1, reopened), block(peer.get_items), rounds=25)
    record("read_messages, 10,000, first / OpenAI get_items", *times, must=2, goal=3)


def test_read_again(race, record, block, peer, long_chat):
    long_chat.read_messages()
    times = race(block(long_chat.read_messages, 3), block(peer.get_items, 3), rounds=12)
    record("read_messages, 10,000, again / OpenAI get_items", *times, must=15, goal=30)


def test_checkpoint(race, record, block, corpus, repo, tmp_path):
    corpus.fill(repo.durable("chat"), 10_000)
    file, draft = tmp_path / "session.json", tmp_path / "session.tmp"
    file.write_text(json.dumps({"metadata": {}, "messages": corpus.messages(10_000)}))

    def rewrite(turn):
        session = json.loads(file.read_bytes())
        session["messages"] += turn
        with open(draft, "w") as out:
            out.write(json.dumps(session))
            out.flush()
            os.fsync(out.fileno())
        os.replace(draft, file)

    times = race(checkpointing(block, corpus, repo, "chat"), block(rewrite, 1, corpus.turns().__next__), rounds=25)
    record("checkpoint onto 10,000 / rewriting a JSON file", *times, must=60, goal=120)


@pytest.mark.parametrize("operation", ["commit_turn", "checkpoint"])
def test_writes_at_100_000(race, record, block, corpus, repo, operation):
    def contender(id, count):
        chat = corpus.fill(repo.durable(id), count)
        return committing(block, corpus, chat) if operation == "commit_turn" else checkpointing(block, corpus, repo, id)

    small = names("small-")
    times = race(contender("large", 100_000), lambda: contender(small(), 100)(), rounds=30)
    record(f"{operation} at 100,000 / at 100", *times, must=2, goal=1.2, ceiling=True)


def test_diff(race, record, block, corpus, repo):
    log = corpus.fill(repo.durable("chat"), 10_000).session().messages
    current = [*log, *map(tlstore.Message, corpus.messages(4))]
    current[5000] = current[5000].replace(content="edited")
    times = race(*(block(lambda m=m: m.diff(log, len(log), current), 3) for m in (_fastmerge, reference)), rounds=20)
    record("diff of 10,000 / plain Python", *times, must=10, goal=50)


def test_merge(race, record, block):
    base = {f"tool-{n}": {"calls": n, "tags": ["a", "b"], "limits": {"rate": 1.5, "on": True}} for n in range(200)}
    ours, theirs = copy.deepcopy(base), copy.deepcopy(base)
    ours["tool-3"]["calls"], theirs["tool-3"]["limits"]["on"], theirs["new"] = -1, False, 1
    times = race(*(block(lambda m=m: m.merge(base, ours, theirs), 10) for m in (_fastmerge, reference)), rounds=20)
    record("metadata merge, 200 keys / plain Python", *times, must=10, goal=50)


def test_eight_processes(race, record, corpus, tmp_path):
    worst = {}

    def writers(store):
        write = stack.enter_context(started(Team(store, 8), tmp_path / store, corpus))

        def run():
            start, waits = perf_counter(), write(2)
            worst.setdefault(store, []).append(max(waits))
            return [(perf_counter() - start) / len(waits)]

        return run

    with contextlib.ExitStack() as stack:
        times = race(writers("blocking"), writers("openai"), rounds=5)
    record("eight processes, time per turn / OpenAI", *times, must=1.2, goal=2)
    waits = (statistics.median(worst[kind]) for kind in ("blocking", "openai"))
    record("eight processes, worst wait / OpenAI", *waits, must=30, goal=50)


def test_bytes_on_disk(record, loop, corpus, repo, tmp_path):
    for number, messages in enumerate(corpus.conversations):
        chat = repo.durable(f"chat-{number}")
        with contextlib.closing(SQLiteSession(chat.id, tmp_path / "openai.db")) as peer:
            for start in range(0, len(messages), 4):
                chat.commit_turn(f"turn-{start}", messages[start : start + 4])
                loop.run_until_complete(peer.add_items(messages[start : start + 4]))
    repo.close()
    sizes = (sum(file.stat().st_size for file in tmp_path.glob(f"{name}.db*")) for name in ("tlstore", "openai"))
    record("bytes on disk / OpenAI", *sizes, unit="B", must=1.3, goal=0.8, ceiling=True)


def test_import_and_open(race, record, repo, tmp_path, monkeypatch):
    # Both sides get bytecode, which a checkout or a fresh environment may lack.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path / "bytecode"))

    # -S skips .pth files. An editable install has one that loads `re` and `pathlib` untimed, and a wheel has none.
    folders = dict.fromkeys(os.path.dirname(package.__path__[0]) for package in (tlstore, apsw, msgspec))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(folders))

    def timed(source):
        program = f"import site; from time import perf_counter as t; s = t(); {source}; print(t() - s)"
        return lambda: [float(subprocess.check_output([sys.executable, "-S", "-c", program]))]

    times = race(timed(f"import tlstore; r = tlstore.open({repo.path!r})"), timed("import apsw, msgspec"), rounds=25)
    record("import and open / import apsw, msgspec", *times, must=2.3, goal=1.5, ceiling=True)


@pytest.mark.parametrize("dialect", [None, "chat"])
def test_token_budget_at_ten_times_the_size(race, record, block, corpus, repo, dialect):
    def contender(id, count):
        # Both sessions end alike, so both reads return the same.
        chat = corpus.fill(repo.durable(id), count - 1000)
        chat.append(corpus.messages(1000))
        return block(lambda: chat.read_messages(max_tokens=8000, dialect=dialect), 10)

    times = race(contender("large", 200_000), contender("small", 20_000), rounds=15)
    name = f"max_tokens=8,000{' as chat' if dialect else ''}, 200,000 messages / 20,000"
    record(name, *times, must=2, goal=1.2, ceiling=True)


@pytest.mark.parametrize("change", ["save one edit", "archive a few messages"])
def test_small_change_at_ten_times_the_size(race, record, block, corpus, repo, change):
    def contender(id, count):
        session, rng = corpus.fill(repo.durable(id), count).session(), random.Random(1)
        prompts = (message.id for message in session.messages[1:] if message.role == "user")

        def edited():
            index = rng.randrange(count)
            session.messages[index] = session.messages[index].replace(content=str(rng.random()))
            return session

        def staged():
            copy = session.copy()
            copy.archive(through=next(prompts), summary="Earlier.")
            return copy

        if change == "save one edit":
            return block(repo.save, 5, edited)
        return block(lambda copy: repo.checkpoint_retrieval_window(session, copy), 1, staged)

    times = race(contender("large", 200_000), contender("small", 20_000), rounds=15)
    record(f"{change}, 200,000 messages / 20,000", *times, must=4, goal=1.5, ceiling=True)
