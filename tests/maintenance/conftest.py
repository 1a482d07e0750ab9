import pytest

import tlstore


@pytest.fixture
def repo(path):
    with tlstore.open(path, durability="process") as repository:
        yield repository
