"""A sidebar among 100,000 sessions, against one among 1,000. A tenant has 100 sessions, spread over the store."""

import itertools

import pytest

import tlstore

TENANT = 100
QUERIES = {
    "one tenant": {"user": "u7"},
    "one tenant and a common key": {"app": "chat", "user": "u7"},
    "one tenant and None": {"hidden": None, "user": "u7"},
    "one tenant in a list": {"members": "u7"},
}
PAGES = QUERIES | {"every session": {}, "a common key": {"app": "chat"}, "None": {"hidden": None}}


def build(path, corpus, sessions):
    pool = itertools.cycle(corpus.pool)
    with tlstore.open(path, durability="process") as repo:
        for first in range(0, sessions, 1000):
            with repo.transaction():
                for number in range(first, first + 1000):
                    round, tenant = divmod(number, sessions // TENANT)
                    metadata = {"app": "chat", "user": f"u{tenant}", "members": [f"u{tenant}", "admin"]}
                    repo.create(f"chat-{number}", metadata=metadata | ({} if round % 10 else {"hidden": True}))
                    repo.durable(f"chat-{number}").append(list(itertools.islice(pool, 2)))
    return tlstore.open(path)


@pytest.fixture(scope="module")
def stores(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("sidebars")
    with build(folder / "large.db", corpus, 100_000) as large, build(folder / "small.db", corpus, 1000) as small:
        yield large, small
    for file in folder.iterdir():
        file.unlink()


@pytest.mark.parametrize("name", list(PAGES))
def test_page(race, record, block, stores, name):
    def page(repo):
        assert len(repo.list(where=PAGES[name], order="message", metadata_keys=["user"])) == 50

    times = race(*(block(lambda repo=repo: page(repo), 10) for repo in stores), rounds=15)
    record(f"a page by last message, {name}, 100,000 sessions / 1,000", *times, must=2, goal=1.2, ceiling=True)


@pytest.mark.parametrize("name", list(QUERIES))
def test_count(race, record, block, stores, name):
    assert len({repo.count(where=QUERIES[name]) for repo in stores}) == 1
    times = race(*(block(lambda repo=repo: repo.count(where=QUERIES[name]), 10) for repo in stores), rounds=15)
    record(f"count, {name}, 100,000 sessions / 1,000", *times, must=2, goal=1.2, ceiling=True)
