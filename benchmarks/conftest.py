"""Options, fixtures and the closing report."""

import asyncio
import contextlib
import gc
import json
import os
import statistics
import sys
from functools import partial
from pathlib import Path

import pytest

import tlstore
from benchmarks import report, timing
from benchmarks.corpus import Corpus
from benchmarks.slow_disk import SlowDisk

os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false", OTEL_SDK_DISABLED="true")

ROWS = []
TARGETS = "Targets: tlstore, the peer, and the ratio"


class Stopwatch:
    """pytest-benchmark's clock. It moves only by tlstore's time per call, so peers can run in the same rounds."""

    now = 0.0

    @classmethod
    def read(cls):
        return cls.now


def pytest_addoption(parser):
    parser.addoption("--corpus", metavar="PATH", help='JSON Lines of {"messages": [...]}, in place of generated chats')
    parser.addoption("--ratios", metavar="PATH", help="also write the ratios as JSON")


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=Stopwatch.read))


def pytest_terminal_summary(terminalreporter, config):
    if ROWS:
        terminalreporter.section(f"medians, on {config.getoption('corpus') or 'generated chats'}")
        for line in report.lines(ROWS):
            terminalreporter.write_line(line)
        if path := config.getoption("ratios"):
            Path(path).write_text(json.dumps([row._asdict() | {"ratio": row.ratio} for row in ROWS], indent=1))


@pytest.fixture(scope="session")
def corpus(request):
    path = request.config.getoption("corpus")
    return Corpus.read(path) if path else Corpus.generate()


@pytest.fixture(autouse=True)
def small_heap():
    """Keep the imported frameworks out of garbage collections, which would tax whoever allocates more."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def loop():
    with asyncio.Runner() as runner:
        yield runner.get_loop()


@pytest.fixture
def block(loop):
    return partial(timing.block, loop)


@pytest.fixture
def repo(tmp_path):
    with tlstore.open(tmp_path / "tlstore.db") as repository:
        yield repository


@pytest.fixture
def peer(tmp_path):
    from agents import SQLiteSession

    with contextlib.closing(SQLiteSession("chat", tmp_path / "openai.db")) as session:
        yield session


@pytest.fixture(scope="session")
def disk(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the slow disk needs LD_PRELOAD")
    return SlowDisk(tmp_path_factory.mktemp("disk"))


@pytest.fixture
def record():
    return lambda name, ours, peer, table=TARGETS, **target: ROWS.append(report.Row(table, name, ours, peer, **target))


@pytest.fixture
def race(benchmark):
    """Run contenders in alternating order, and return each one's median. The first is tlstore."""

    def run(*contenders, rounds):
        seconds = [[] for _ in contenders]
        order = list(range(len(contenders)))

        def one_round():
            order.reverse()
            for index in order:
                found = contenders[index]()
                seconds[index] += found
                Stopwatch.now += 0 if index else statistics.median(found)

        benchmark.pedantic(one_round, rounds=rounds)
        return [statistics.median(found) for found in seconds]

    return run
