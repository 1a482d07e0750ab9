import pytest

import tlstore
from tests.storage.processes import spawn  # noqa: F401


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
