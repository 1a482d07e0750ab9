import pytest

from tlstore.adapters.pydantic_ai import TLStoreConversationStore


@pytest.fixture
def store(repo):
    return TLStoreConversationStore(repo)
