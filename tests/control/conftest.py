import time

import pytest

from tests.storage.processes import spawn  # noqa: F401


@pytest.fixture
def store(repo):
    """A repository with a session "s" and its children "a" and "b"."""
    repo.create("s")
    repo.create("a", parent_id="s")
    repo.create("b", parent_id="s")
    return repo


@pytest.fixture
def skip_ahead(monkeypatch):
    """Moves this process's wall clock forward. Lease renewal keeps real time, as in a laptop that slept."""

    def skip(seconds):
        earlier = time.time
        monkeypatch.setattr(time, "time", lambda: earlier() + seconds)

    return skip
