"""How long one large operation keeps another process's writes waiting, at 200,000 messages against 20,000."""

import itertools
import os
import shutil
import statistics
import subprocess
import sys

import pytest

import tlstore
from benchmarks import transcripts
from tlstore import transfer

SIZES = 200_000, 20_000
ROUNDS = 3

OTHER_WRITER = """
import select, sys, time, tlstore
chat, worst = tlstore.open(sys.argv[1]).durable("other"), 0
print(flush=True)
while not select.select([sys.stdin], [], [], 0.002)[0]:
    start = time.perf_counter()
    chat.append([{"role": "user", "content": "Hi"}])
    worst = max(worst, time.perf_counter() - start)
print(worst)
"""

OPERATIONS = {
    "delete": lambda repo, folder: repo.delete("u/big"),
    "prune": lambda repo, folder: repo.prune(prefix="u/"),
    "erase": lambda repo, folder: repo.erase("u"),
    "fork": lambda repo, folder: repo.fork("u/big", "copy"),
    "rewind": lambda repo, folder: repo.rewind("u/big", before=repo.durable("u/big").messages(limit=9)[-1].id),
    "import": lambda repo, folder: transfer.import_paths(repo, folder / "export.jsonl"),
    "import of Claude Code": lambda repo, folder: transfer.import_paths(repo, folder / "claude.jsonl"),
    "import of Codex": lambda repo, folder: transfer.import_paths(repo, folder / "codex.jsonl"),
    "search": lambda repo, folder: repo.search("flight"),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory, corpus):
    made = []
    for size in SIZES:
        made.append(folder := tmp_path_factory.mktemp("stalls"))
        transcripts.write(folder, corpus.messages(size))
        pool = itertools.cycle(corpus.pool)
        with tlstore.open(folder / "full.db", durability="process") as repo:
            chat = repo.durable("u/big")
            for first in range(0, size // 4, 500):
                with repo.transaction():
                    for number in range(first, first + 500):
                        chat.commit_turn(f"turn-{number}", list(itertools.islice(pool, 4)))
            transfer.export(repo, folder / "export.jsonl")
    yield made
    for folder in made:
        shutil.rmtree(folder)


def worst_wait(name, folder):
    path = folder / "store.db"
    path.unlink(missing_ok=True)
    if not name.startswith("import"):
        shutil.copy(folder / "full.db", path)
    os.sync()  # A copy that is still being written back would stall the other writer's syncs.
    with tlstore.open(path) as repo:
        command = [sys.executable, "-c", OTHER_WRITER, path]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
            other.stdout.readline()
            OPERATIONS[name](repo, folder)
            return float(other.communicate("")[0])


@pytest.mark.parametrize("name", OPERATIONS)
def test_another_writers_worst_wait(record, folders, name):
    waits = [[worst_wait(name, folder) for folder in folders] for _ in range(ROUNDS)]
    large, small = map(statistics.median, zip(*waits, strict=True))
    record(f"worst wait during {name}, 200,000 messages / 20,000", large, small, must=2.5, goal=1.2, ceiling=True)
