"""The search index's size, and the cost of a common word in a store of ten times the size."""

import os
import re
from collections import Counter

import pytest

import tlstore
from benchmarks.test_large_store import build


def test_index_size(race, record, block, corpus, tmp_path):
    path = tmp_path / "chats.db"
    with tlstore.open(path, durability="process") as repo:
        for number, messages in enumerate(corpus.conversations):
            repo.durable(f"chat-{number}").append(messages)
    without = os.path.getsize(path)
    with tlstore.open(path) as repo:
        race(block(lambda: repo.search("anything")), rounds=1)
    added = os.path.getsize(path) - without
    record("search index / the store without it", added, without, unit="B", must=0.6, goal=0.25, ceiling=True)


@pytest.fixture(scope="module")
def stores(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("search")
    with build(folder / "large.db", corpus, 1000) as large, build(folder / "small.db", corpus, 100) as small:
        large.search("anything")
        small.search("anything")
        yield large, small


@pytest.mark.parametrize("typed", [None, 1, 2, 3], ids=["whole", "1 letter", "2 letters", "3 letters"])
def test_commonest_word(race, record, block, stores, corpus, typed):
    texts = (str(message.get("content") or "").lower() for message in corpus.pool)
    ((word, _),) = Counter(word for text in texts for word in set(re.findall(r"[a-z]+", text))).most_common(1)
    searches = [lambda repo=repo: repo.search(word[:typed], partial=typed is not None) for repo in stores]
    assert [len(search()) for search in searches] == [20, 20]
    times = race(*(block(search, 2) for search in searches), rounds=5)
    name = "the commonest word" if typed is None else f"the commonest word's first {typed}, as you type"
    record(f"search for {name}, 100,000 messages / 10,000", *times, must=4, goal=1.5, ceiling=True)
