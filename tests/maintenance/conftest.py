import pytest

import tlstore
from tests.storage.processes import spawn  # noqa: F401


@pytest.fixture
def repo(path):
    with tlstore.open(path, durability="process") as repository:
        yield repository
