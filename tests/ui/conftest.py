import httpx
import pytest

from tests.ui import serving


def connect(url):
    return httpx.Client(base_url=url, trust_env=False, timeout=60)


@pytest.fixture
def url(repo, path):
    with serving.in_thread(path) as address:
        yield address


@pytest.fixture
def client(url):
    with connect(url) as opened:
        yield opened
