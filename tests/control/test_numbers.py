"""Any number that a call accepts works in totals, check, export and import."""

import contextlib
import math

import pytest

import tlstore
from tests.messages import user
from tlstore import transfer

NUMBERS = [1, 1.5, 2**53 + 1, 2**63 - 1, 10**20, 10**400, -(10**400), 1e308, -1e300, -9e14, math.inf, math.nan]


def start_loop(repo, number):
    with repo.acquire("a", "run") as run:
        repo.loops.start("a", "op", {"tokens": number}, by="s")
        run.loops.checkpoint(run.load("a"), *run.loops.claim())


def save_dated(repo, number):
    document = {"id": "new", "messages": [{"id": "m", "created_at": number, "body": user("Hi")}]}
    repo.save(tlstore.Session.from_dict(document))


@pytest.mark.parametrize("number", NUMBERS, ids=range(len(NUMBERS)))
def test_a_store_with_an_accepted_number_checks_clean_and_imports_whole(store, tmp_path, number):
    for attempt in (
        lambda: start_loop(store, number),
        lambda: save_dated(store, number),
        lambda: store.tasks.set("s", [number], number),
        lambda: store.permissions.set_mode("s", "ask", policy_revision=number),
        lambda: store.questions.ask("s", "q", number, deadline=number),
        lambda: store.children.wait("s", ["b"], deadline=number),
        lambda: store.acquire("b", "run", ttl=number).release(),
    ):
        with contextlib.suppress(tlstore.InvalidInput):
            attempt()
    for each in (number, 0.5, number):
        store.usage.append("s", {"n": each})
    assert store.check() == []
    exported = transfer.export(store, tmp_path / "all.jsonl")
    with tlstore.open(":memory:") as copy:
        assert transfer.import_paths(copy, tmp_path / "all.jsonl").sessions == exported.sessions
        assert (copy.check(), copy.usage.totals(), copy.load("a").loop) == (
            [],
            store.usage.totals(),
            store.load("a").loop,
        )


@pytest.mark.parametrize(
    ("numbers", "total"),
    [([10**400, 2.0], 10**400 + 2), ([1e308, 1e308], 2 * int(1e308)), ([1, math.nan, math.inf, 0.5], 1.5)],
    ids=["past a float", "floats that overflow", "not finite"],
)
def test_one_odd_number_does_not_spoil_a_total(store, numbers, total):
    for number in numbers:
        store.usage.append("s", {"n": number})
    assert store.usage.totals() == {"n": total}
