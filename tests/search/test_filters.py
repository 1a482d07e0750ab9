"""Filters, unfinished words, branches and paging, beside a plain model, on every path that a search can take."""

import asyncio
import json
import random
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import NamedTuple

import apsw
import pytest
from click.testing import CliRunner

import tlstore
import tlstore.aio
from tests.maintenance.files import found
from tests.messages import assistant, user
from tlstore.cli import inspect
from tlstore.search import long_text, windows

WORDS = ["cat", "cat", "catalog", "cattle", "dog", "dogma", "c++", "=>", "emu"]
METADATA = [{}, {"user": "u1"}, {"user": "u2"}, {"user": ["u1", "u3"]}, {"user": None}]


class Said(NamedTuple):
    session_id: str
    entry_id: str
    role: str
    words: list[str]
    time: float


class Model:
    """`lines` has each session's messages: those of its transcript, and those set aside."""

    def __init__(self, repo, seed):
        self.repo, self.chance = repo, random.Random(seed)
        self.metadata = {f"{'ab'[n % 2]}/{n}": self.chance.choice(METADATA) for n in range(7)}
        self.lines = {id: ([], []) for id in self.metadata}
        for id, values in self.metadata.items():
            repo.create(id)
            repo.update(id, lambda session, values=values: session.metadata.update(values))

    def change(self, steps):
        for _ in range(steps):
            id, action = self.chance.choice(list(self.lines)), self.chance.random()
            (present, aside), chat = self.lines[id], self.repo.durable(id)
            if action < 0.12 and present:
                self.repo.branch(id, before=present[-1].entry_id)
                aside.append(present.pop())
            elif action < 0.18 and present:
                chat.pop()
                present.pop()
            else:
                words = self.chance.choices(WORDS, k=self.chance.randint(1, 4))
                body = self.chance.choice([user, assistant])(
                    "filler " * self.chance.choice([0, 3, 50]) + " ".join(words)
                )
                chat.append([body])
                entry = chat.transcript()[-1]
                present.append(Said(id, entry.entry_id, body["role"], words, entry.timestamp))

    def question(self):
        times = [said.time for present, _ in self.lines.values() for said in present]
        choices = {
            "id": list(self.lines),
            "prefix": ["a/", "b/3", "c"],
            "where": [{"user": "u1"}, {"user": None}, {"user": "u3"}],
            "role": ["user", "assistant"],
            "since": times,
            "until": times,
            "per_session": [1, 3],
        }
        options = {name: self.chance.choice(values) for name, values in choices.items() if self.chance.random() < 0.22}
        options |= {"partial": self.chance.random() < 0.5, "set_aside": self.chance.random() < 0.5}
        return self.chance.choice(["cat", "cat", "ca", "catt", "dog cat", "cat do", "c++", "=>", "emu =>"]), options

    def answer(self, text, *, partial, set_aside, id=None, prefix="", where=None, role=None, since=0, until=1e12, **_):
        *whole, last = text.split()

        def is_chosen(one):
            owner = self.metadata[one].get("user")
            is_owned = where is None or where["user"] in (owner if isinstance(owner, list) else [owner])
            return is_owned and one.startswith(prefix) and id in (None, one)

        return {
            said[:2]
            for one in filter(is_chosen, self.lines)
            for said in self.lines[one][0] + self.lines[one][1] * set_aside
            if role in (None, said.role) and since <= said.time < until and set(whole) <= set(said.words)
            if any(word.startswith(last) if partial else word == last for word in said.words)
        }


def pages(stores, text, options, size, *, rebuilt=False):
    """Every hit, with each page from the next of the stores."""
    hits, cursor = [], None
    while page := stores[len(hits) // size % len(stores)].search(text, cursor=cursor, limit=size, **options):
        assert len(hits) % size == 0, "a short page was not the last"
        hits += page
        cursor = tlstore.SearchHit(*json.loads(json.dumps(page[-1]))) if rebuilt else page[-1]
    return [hit[:2] for hit in hits]


@contextmanager
def searching(way, repo, path):
    with tlstore.open(path, readonly=True) as reader:
        if way == "in a transaction":
            with repo.transaction():
                yield repo
        elif way == "busy":
            with tlstore.open(path, timeout=0) as other, held(repo):
                yield other
        else:
            yield repo if way == "indexed" else reader


@contextmanager
def held(repo):
    """The write lock, in the hands of another connection."""
    connection = apsw.Connection(str(repo.path))
    connection.execute("BEGIN IMMEDIATE")
    try:
        yield
    finally:
        connection.close()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("way", ["indexed", "no index", "read-only", "in a transaction", "busy"])
def test_filtered_pages_agree_with_a_model(repo, path, way, seed, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW", 4)
    monkeypatch.setattr(windows, "_FIRST", 2)
    monkeypatch.setattr(windows, "_SAMPLE", 6)
    monkeypatch.setattr(long_text, "INDEXED_CHARACTERS", 200)
    monkeypatch.setattr("tlstore.search.vocabulary.RUN_CHARACTERS", 500)
    monkeypatch.setattr("tlstore.search.scan.BATCH_ROWS", 3)
    monkeypatch.setattr("tlstore.search.index.BATCH_ROWS", 30)
    monkeypatch.setattr("tlstore.storage.tables.selection._FIRST_BUDGET", 3)
    model = Model(repo, f"{way}{seed}")
    model.change(70)
    if way != "no index":
        repo.search("anything")
    model.change(30)
    total = 0
    with searching(way, repo, path) as store:
        for number in range(24):
            text, options = model.question()
            expected, hits = model.answer(text, **options), pages([store], text, options, 9, rebuilt=number % 3 == 0)
            most = options.get("per_session", len(expected))
            counts = {id: min(count, most) for id, count in Counter(id for id, _ in expected).items()}
            assert len(set(hits)) == len(hits), (text, options)
            assert (set(hits) - expected, Counter(id for id, _ in hits)) == (set(), counts), (text, options)
            total += len(hits)
    assert (total > 50, repo.check()) == (True, [])


def test_paging_is_exact_when_the_index_is_built_between_two_pages(repo, path):
    model = Model(repo, 1)
    model.change(80)
    with tlstore.open(path, readonly=True) as reader:
        hits = pages([reader, repo], "cat", {}, 5)
    assert sorted(hits) == sorted(model.answer("cat", partial=False, set_aside=False))


def test_an_old_hit_is_found_behind_more_than_a_window_of_newer_ones(repo):
    repo.durable("t1/old").append([assistant("invoice " + "filler " * 20)])
    repo.update("t1/old", lambda session: session.metadata.update(user="u1"))
    repo.durable("t2/new").append([user("invoice")] * (windows.WINDOW + 10))
    (newer,) = repo.search("invoice", limit=1)
    until = datetime.fromtimestamp(newer.timestamp - 1e-5, UTC)
    for options in {"prefix": "t1/"}, {"where": {"user": "u1"}}, {"role": "assistant"}, {"until": until}:
        assert found(repo, "invoice", **options) == found(repo, "inv", partial=True, **options) == ["t1/old"]
    assert found(repo, "invoice", per_session=1) == ["t2/new", "t1/old"]


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        *[(text, True) for text in ("cat", "CATAL", "big cr", "src/ma", "catalog", "项", '"cata')],
        *[(text, False) for text in ("cat big", "cat cat", "cat.", "alog", "src-ma", "catalogs")],
    ],
)
def test_only_the_last_word_may_be_unfinished(repo, path, text, matches):
    repo.durable("a").append([user("filler " * 40 + "big catalog Crème src/main.py 项目")])
    with tlstore.open(path, readonly=True) as reader:
        for store in reader, repo:
            assert ["catalog" in hit.snippet for hit in store.search(text, partial=True)] == [True] * matches


def test_search_follows_a_switch_at_once(repo, path):
    chat = repo.durable("a")
    _, oslo = chat.append([user("a city"), assistant("city Oslo")]).entry_ids
    repo.search("city")
    repo.branch("a", before=oslo)
    (lima,) = chat.append([assistant("city Lima")]).entry_ids
    with tlstore.open(path, readonly=True) as reader:
        for present in lima, oslo, lima:
            repo.switch("a", to=present)
            for store in reader, repo:
                assert [hit.entry_id for hit in store.search("city", role="assistant")] == [present]
                both = store.search("city", role="assistant", set_aside=True)
                assert sorted(hit.entry_id for hit in both) == sorted([oslo, lima])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("prefix", 3), ("where", "u1"), ("where", {"user": ["u1"]}), ("role", "human"), ("role", ["user"])],
        *[("since", "today"), ("until", float("nan")), ("per_session", 0), ("partial", "no"), ("set_aside", None)],
        *[("cursor", 20), ("cursor", tlstore.SearchHit("a", "gone", "", None, None, 0.0))],
    ],
)
def test_a_bad_search_argument_is_named(repo, name, value):
    with pytest.raises(tlstore.InvalidInput, match=name):
        repo.search("cat", **{name: value})


def test_an_awaited_search_filters_and_pages(repo, path):
    for id in "a1", "a2", "b":
        repo.durable(id).append([user("catalog")] * 2)

    async def main():
        async with tlstore.aio.open(path) as store:
            options = {"prefix": "a", "partial": True, "per_session": 1}
            (first,) = await store.search("cat", limit=1, **options)
            return [first, *await store.search("cat", cursor=first, **options)]

    assert sorted(hit.session_id for hit in asyncio.run(main())) == ["a1", "a2"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "aab"),
        ("--prefix b", "b"),
        ("--where user=u1", "aa"),
        ("--role assistant", "a"),
        ("--since 2999-01-01", ""),
        ("--until 2001-01-01", ""),
        ("--per-session 1", "ab"),
        ("--set-aside", "aabb"),
    ],
)
def test_the_search_command_takes_the_filters(repo, path, arguments, expected):
    repo.durable("a").append([user("catalog"), assistant("catalog")])
    repo.update("a", lambda session: session.metadata.update(user="u1"))
    repo.branch("b", before=repo.durable("b").append([user("catalog")] * 2).entry_ids[1])
    result = CliRunner().invoke(inspect.search, [str(path), "cat", "--partial", "--json", *arguments.split()])
    assert "".join(sorted(hit["session_id"] for hit in json.loads(result.stdout))) == expected
