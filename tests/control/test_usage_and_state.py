from types import MappingProxyType

from tests.control.probes import race


def test_usage_takes_a_mapping_or_a_line_and_counts_a_key_once(store):
    assert store.usage.append("s", {"input": 1}, key="call-1") is True
    assert store.usage.append("s", {"input": 1}, key="call-1") is False
    assert store.usage.append("a", MappingProxyType({"input": 4}), key="call-1") is True
    store.usage.append("s", '{"input": 2}\n')
    assert store.usage.records("s") == [{"input": 1}, {"input": 2}]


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
