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


@pytest.fixture
def load_files(target, tmp_path):
    """Write files, given by name, into one folder, and import that."""

    def run(files, into=target, folder="files"):
        (tmp_path / folder).mkdir(exist_ok=True)
        for name, raw in files.items():
            (tmp_path / folder / name).write_bytes(raw)
        return transfer.import_paths(into, tmp_path / folder)

    return run
