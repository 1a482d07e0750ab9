"""The viewer over HTTP, on 100,000 messages in 10,000 sessions against a hundredth of both.

Half of the messages are in one conversation, four to a turn. Both stores end alike, so the same pages are drawn.
"""

import contextlib
import itertools

import httpx
import pytest

import tlstore
from tests.ui import serving

TABLE = "The viewer: the large store, the small one, and the ratio"
# Forty messages of either store have "zeppelin", and one message in twenty has "weekday".
SCREENS = {
    "the first screen": "",
    "a conversation's last page": "session?id=long",
    "a search for a rare word": "?q=zeppelin",
    "a search for the start of one": "?q=zepp",
    "a search for a common word": "?q=weekday",
}


def build(path, corpus, sessions):
    backwards = list(itertools.islice(corpus.turns(), sessions * 5 // 4))
    with tlstore.open(path, durability="process") as repo:
        with repo.transaction():
            for left in reversed(range(sessions)):
                words = ["weekday"] * (left % 2) + ["zeppelin"] * (left < 40)
                last = {"role": "assistant", "content": " ".join(["See you on", *words])}
                repo.durable(f"chat-{left}").append([*backwards[left], last])
            chat = repo.durable("long")
            for number, turn in enumerate(reversed(backwards)):
                chat.commit_turn(f"turn-{number}", turn)
        repo.search("index")
        repo.backup(f"{path}-unindexed")
    return path


@contextlib.contextmanager
def viewing(path):
    with serving.in_process(path) as (url, _), httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
        yield lambda screen: client.get(screen).raise_for_status().text


@pytest.fixture(scope="module")
def stores(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("viewer")
    yield build(folder / "large", corpus, 10_000), build(folder / "small", corpus, 100)
    for file in folder.iterdir():
        file.unlink()


@pytest.fixture(scope="module")
def viewers(stores):
    with viewing(stores[0]) as large, viewing(stores[1]) as small:
        yield large, small


@pytest.mark.parametrize("name", list(SCREENS))
def test_screen(race, record, block, viewers, name):
    (rows,) = {get(SCREENS[name]).count("data-stop") for get in viewers}
    assert rows >= 30
    times = race(*(block(lambda get=get: get(SCREENS[name]), 3) for get in viewers), rounds=9)
    record(name, *times, table=TABLE, must=2, goal=1.2, ceiling=True)


def test_a_search_without_an_index(race, record, block, stores):
    """The first search, which is not timed, waits for the index that the viewer builds when it starts."""
    with viewing(f"{stores[0]}-unindexed") as large, viewing(f"{stores[1]}-unindexed") as small:
        assert [get("?q=zeppelin").count("<mark>") for get in (large, small)] == [30, 30]
        times = race(*(block(lambda get=get: get("?q=zeppelin"), 3) for get in (large, small)), rounds=9)
    record("a search of a store that has never been searched", *times, table=TABLE, must=2, goal=1.2, ceiling=True)


def test_a_20_mb_result(race, record, block, repo, corpus):
    text = "\n".join(str(message["content"]) for message in corpus.pool)
    for id, size in (("large", 20_000_000), ("small", 200_000)):
        output = (text * (size // len(text) + 1))[:size]
        corpus.fill(repo.durable(id), 40).append([{"role": "tool", "tool_call_id": "c", "content": output}])
    with viewing(repo.path) as get:
        assert len(get("session?id=large")) < 300_000
        times = race(*(block(lambda id=id: get(f"session?id={id}")) for id in ("large", "small")), rounds=5)
    record("a page with a 20 MB result, and with 200 KB", *times, table=TABLE, ceiling=True)
