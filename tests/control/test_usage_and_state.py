import random
import time
from collections import Counter
from datetime import UTC, datetime
from types import MappingProxyType

import pytest

import tlstore
from tests.control.probes import race


def test_usage_takes_a_mapping_or_a_line_and_counts_a_key_once(store):
    assert store.usage.append("s", {"input": 1}, key="call-1") is True
    assert store.usage.append("s", {"input": 1}, key="call-1") is False
    assert store.usage.append("a", MappingProxyType({"input": 4}), key="call-1") is True
    store.usage.append("s", '{"input": 2}\n')
    assert store.usage.records("s") == [{"input": 1}, {"input": 2}]


def test_filtered_totals_agree_with_a_plain_list_of_the_records(repo, monkeypatch):
    rng, log, ids = random.Random(1), [], ["b/2", "a", "a/1", "a%", "b/1", "ü"]
    # Both sides of midnight in UTC.
    times = [86_400.0 * day + offset for day in (20_000, 20_001, 20_002) for offset in (-0.0001, 0, 43_200)]
    for id in ids:
        repo.create(id)
    for at in rng.sample(times, len(times)):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda at=at: at)
            with repo.transaction():
                for id in rng.choices(ids, [1, 1, 9, 1, 1, 1], k=120):
                    log.append((id, at, rng.randrange(1, 100)))
                    repo.usage.append(id, {"n": log[-1][2]})
    assert [record["n"] for record in repo.usage.records("a/1")] == [n for id, _, n in log if id == "a/1"]
    for _ in range(40):
        only, prefix = rng.choice([None, None, "a/1"]), rng.choice([None, "", "a", "a%", "b/", "c"])
        since, until = rng.choice([None, *times[:5]]), rng.choice([None, *times[4:]])
        days = Counter()
        for id, at, n in log:
            if only in (None, id) and id.startswith(prefix or "") and (since or 0) <= at < (until or 1e12):
                days[datetime.fromtimestamp(at, UTC).date().isoformat()] += n
        filters = {"prefix": prefix, "since": since and datetime.fromtimestamp(since, UTC), "until": until}
        assert [*repo.usage.totals(only, by="day", **filters).items()] == [(d, {"n": days[d]}) for d in sorted(days)]
        assert repo.usage.totals(only, **filters).get("n", 0) == days.total()


@pytest.mark.parametrize(
    ("name", "value"), [("by", "week"), ("prefix", 7), ("since", "today"), ("until", float("nan"))]
)
def test_a_bad_filter_of_totals_is_refused_by_name(repo, name, value):
    with pytest.raises(tlstore.InvalidInput, match=name):
        repo.usage.totals(**{name: value})


def test_totals_sum_numbers_by_session_or_model(repo):
    repo.create("s", model="big")
    repo.create("t")
    repo.usage.append("s", {"input": 1, "details": {"cached": 2}, "streamed": True})
    repo.usage.append("s", {"input": 10, "model": "small"})
    repo.usage.append("t", {"input": 100, "cost": 0.5, "model": "small"})
    assert repo.usage.totals() == {"input": 111, "details.cached": 2, "cost": 0.5}
    assert repo.usage.totals(by="session") == {
        "s": {"input": 11, "details.cached": 2},
        "t": {"input": 100, "cost": 0.5},
    }
    assert repo.usage.totals("s", by="model") == {"big": {"input": 1, "details.cached": 2}, "small": {"input": 10}}


def test_a_long_log_keeps_its_order(store):
    with store.transaction():
        for n in range(1201):
            store.usage.append("s", {"n": n})
    assert store.usage.records("s") == [{"n": n} for n in range(1201)]


def test_state_outlives_sessions_and_keeps_namespaces_apart(store):
    store.state.set("user", "theme", {"dark": True})
    store.state.set("user", "\ud83d", None)
    store.state.set("app", "theme", 2**70)
    store.delete("s")
    store.state.get("user", "theme").clear()
    assert store.state.items("user") == {"theme": {"dark": True}, "\ud83d": None}
    assert [store.state.delete("user", "theme") for _ in range(2)] == [True, False]
    assert [store.state.get("user", key, "absent") for key in ("theme", "\ud83d")] == ["absent", None]
    assert store.state.get("app", "theme") == 2**70


def test_state_changed_in_transactions_loses_no_update(repo, path, spawn):
    source = """
        for _ in range(20):
            with repo.transaction():
                repo.state.set("app", "count", repo.state.get("app", "count", 0) + 1)
        print("done")
    """
    assert race(spawn, path, source) == ["done"] * 4
    assert repo.state.get("app", "count") == 80
