"""Signal `Worker` processes at random during a backlog, then see that every input was answered once."""

import argparse
import asyncio
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import tlstore
from tests.killing import KILL, die
from tests.messages import assistant, user

_PROGRAM = """
import sys, tlstore
from tests.stress import workers
path, handler, max_attempts = sys.argv[1:]
handler = getattr(workers, handler)
tlstore.Worker(path, handler, concurrency=4, max_attempts=int(max_attempts), ttl=0.5, grace=0.02).run()
"""


def _reply(session):
    """Answer whatever follows the last answer. An input's text can make the handler misbehave."""
    asked = []
    for message in reversed(session.messages):
        if message.role == "assistant":
            break
        asked.insert(0, message.text)
    if "raise" in asked:
        raise ValueError("poison")
    if "kill" in asked:
        die()
    session.messages += [assistant(f"re: {text}") for text in asked]


def _thinking_time(session):
    return 0.3 if any(message.text == "slow" for message in session.messages) else random.uniform(0, 0.05)


def plain(run):
    session = run.load(run.id)
    run.inbox.admit(session)
    time.sleep(_thinking_time(session))
    _reply(session)
    run.finalize(session)


async def awaited(run):
    session = await run.load(run.id)
    await run.inbox.admit(session)
    await asyncio.sleep(_thinking_time(session))
    _reply(session)
    await run.finalize(session)


class Pool:
    """Worker processes, with plain and async handlers in turn, that are restarted when they end."""

    def __init__(self, path, size, max_attempts):
        self._path, self._max_attempts, self._started = path, max_attempts, 0
        self.processes = [self._start() for _ in range(size)]

    def _start(self):
        self._started += 1
        arguments = [self._path, ("plain", "awaited")[self._started % 2], str(self._max_attempts)]
        command = [sys.executable, "-c", _PROGRAM, *arguments]
        return subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=subprocess.DEVNULL)

    def until(self, condition, seconds=200):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, "the workers made no progress"
            self.processes = [process if process.poll() is None else self._start() for process in self.processes]
            time.sleep(0.01)
        return result

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()


def is_settled(repo):
    return all(entry.state == "parked" for entry in repo.queue.list(limit=1))


def unanswered(repo, inputs):
    """The inputs that are not stored once and answered once."""
    said = Counter(message.text for summary in repo.list(limit=10_000) for message in repo.load(summary.id).messages)
    return [text for text in inputs if (said[text], said[f"re: {text}"]) != (1, 1)]


def run(path, signals, rounds, seed):
    """Send a signal to a busy worker in each round. Returns the faults, every attempt seen, and the count of inputs."""
    rng, inputs, attempts = random.Random(seed), [], set()

    def busy_process():
        entries = repo.queue.list(limit=1000)
        attempts.update(entry.attempt for entry in entries)
        if len(entries) < 12:
            with repo.transaction():
                for number in rng.sample(range(40), 20):
                    inputs.append(f"input {len(inputs)}")
                    repo.inbox.deliver(repo.load_or_create(f"s{number}").id, user(inputs[-1]))
        owners = {entry.run_id for entry in entries}
        return [process for process in pool.processes if f"worker-{process.pid}" in owners and process.poll() is None]

    with tlstore.open(path) as repo, Pool(path, 2, max_attempts=1000) as pool:
        for _ in range(rounds):
            victim = rng.choice(pool.until(busy_process))
            time.sleep(rng.uniform(0, 0.05))
            victim.send_signal(rng.choice(signals))
            victim.wait(60)
        pool.until(lambda: is_settled(repo))
        faults = [f"{text} was not answered once" for text in unanswered(repo, inputs)]
        return faults + [str(problem) for problem in repo.check() + repo.queue.list()], attempts, len(inputs)


def poison(path, max_attempts, neighbours):
    """Mix a session that raises and one that kills its process into a backlog. Returns the queue at the end."""
    with tlstore.open(path) as repo:
        texts = ["kill", "raise", *(f"input {number}" for number in range(neighbours))]
        for text in texts:
            repo.create(text)
            for each in [text] if text in ("kill", "raise") else [text, "slow"]:
                repo.inbox.deliver(text, user(each))
        with Pool(path, 1, max_attempts) as pool:
            pool.until(lambda: is_settled(repo))
        return {entry.id: entry for entry in repo.queue.list()}, unanswered(repo, texts[2:])


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stress.workers", description=__doc__)
    parser.add_argument("--signals", type=int, default=300, help="in each of two runs (default: %(default)s)")
    parser.add_argument("--seed", default="1")
    options, faults = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for name, signals in (("kills", [KILL, signal.SIGTERM]), ("redeploys", [signal.SIGTERM])):
            found, attempts, count = run(f"{folder}/{name}.db", signals, options.signals, options.seed)
            faults += found + ["a redeploy cost an attempt"] * (name == "redeploys" and max(attempts) > 1)
            print(f"{name}: {options.signals:,} signals, {count:,} inputs, highest attempt {max(attempts)}", flush=True)
        for max_attempts in (1, 2, 3, 6):
            parked, lost = poison(f"{folder}/poison-{max_attempts}.db", max_attempts, 30)
            faults += lost + [f"parked: {sorted(parked)}"] * (parked.keys() != {"kill", "raise"})
    print(*faults[:20], f"faults: {len(faults):,}", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
