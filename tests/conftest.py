"""Fixtures for every test."""

import os
import signal
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tlstore
from tests.storage.processes import spawn  # noqa: F401
from tlstore.scheduling import clock

# The frameworks under test must not report to anyone.
os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false", OTEL_SDK_DISABLED="true")
# A shell makes a background job ignore Ctrl-C, and the processes that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


@pytest.fixture
def repo(path):
    with tlstore.open(path) as repository:
        yield repository


@pytest.fixture
def real_data():
    """The folder of real transcripts, which is not part of the project."""
    folder = Path(os.environ.get("TLSTORE_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not folder.is_dir():
        pytest.skip("no real transcripts; set TLSTORE_TEST_DATA")
    return folder


@pytest.fixture
def other(path, repo):
    """A second repository on the same file, with its own connections and cache."""
    with tlstore.open(path) as repository:
        yield repository


@pytest.fixture
def chat(repo):
    return repo.durable("s")


@pytest.fixture
def elsewhere(path, spawn):  # noqa: F811
    """Runs one-line statements in another process, where `repo` is open on the same file."""

    def run(*statements):
        prelude = "import sys, tlstore", "repo = tlstore.open(sys.argv[1], timeout=20)"
        assert spawn("\n".join([*prelude, *statements]), path).wait() == 0

    return run


@pytest.fixture
def store(repo):
    """A repository with a session "s" and its children "a" and "b"."""
    repo.create("s")
    repo.create("a", parent_id="s")
    repo.create("b", parent_id="s")
    return repo


@pytest.fixture
def skip_ahead(monkeypatch):
    """Moves this process's time forward. Lease renewal keeps real time, so its runs seem to have stalled."""

    def skip(seconds):
        wall, awake = time.time, clock.awake
        monkeypatch.setattr(time, "time", lambda: wall() + seconds)
        monkeypatch.setattr(clock, "awake", lambda: awake() + seconds)

    return skip
