import shutil

import pytest

from tests.faults import operations
from tests.faults.disk import Disk


@pytest.fixture
def disk(tmp_path):
    with Disk(tmp_path) as shim:
        yield shim


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "store.db"
    operations.prepare(path)
    return path


@pytest.fixture
def prepared(template, tmp_path):
    """Makes a new copy of the store that the example operations work on."""
    copies = []

    def copy():
        copies.append(tmp_path / f"copy-{len(copies)}.db")
        return shutil.copy(template, copies[-1])

    return copy
