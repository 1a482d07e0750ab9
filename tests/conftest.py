"""Fixtures for every test."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tlstore

# The frameworks under test must not report to anyone.
os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false", OTEL_SDK_DISABLED="true")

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
