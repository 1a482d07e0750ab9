import pytest

import tlstore
from tlstore import transfer


@pytest.fixture
def target(tmp_path):
    with tlstore.open(tmp_path / "target.db", durability="process") as repository:
        yield repository


@pytest.fixture
def load(target, tmp_path):
    """Import some bytes as a file."""

    def run(raw, into=target, name="input.jsonl"):
        (tmp_path / name).write_bytes(raw)
        return transfer.import_paths(into, tmp_path / name)

    return run
