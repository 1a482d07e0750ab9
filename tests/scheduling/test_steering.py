"""Delayed input, timers, priorities, routing, backoff, hand-back and parking."""

import asyncio
import contextlib
import io
import logging
import pickle
import time
from datetime import UTC, datetime

import pytest

import tlstore
from tests.control.probes import woken
from tests.messages import call, contents, user
from tests.sql import traced
from tests.systems import readable
from tlstore import transfer

KEY = "sk-ant-api03-" + "Zq7xW2mK9pLr4TvB" * 5


def entry(repo, id="s"):
    return next((each for each in repo.queue.list() if each.id == id), None)


def admit(run):
    return contents(run.inbox.admit(run.load(run.id)))


def fail(repo, error=None):
    error = ConnectionError("refused") if error is None else error
    with contextlib.suppress(type(error)), repo.acquire_next("worker") as run:
        raise error
    return run


def test_delayed_input_is_neither_admitted_nor_waking_before_its_time(store, skip_ahead):
    at = time.time() + 100
    receipt = store.inbox.deliver("s", user("later"), message_id="m", at=datetime.fromtimestamp(at, UTC))
    assert store.inbox.deliver("s", user("later"), message_id="m", at=at + 5000) == receipt
    assert [item.at for item in store.inbox.pending("s")] == [pytest.approx(at, abs=0.001)]
    assert (entry(store).state, woken(store)) == ("waiting", None)
    store.inbox.deliver("s", user("now"))
    with store.acquire_next("worker") as run:
        assert admit(run) == ["now"]
        session = run.load("s")
        session.status = "running"
        run.finalize(session)
        assert session.status == "completed"
    assert "s" in store.prune(keep_last=0).skipped
    skip_ahead(200)
    with store.acquire_next("worker") as run:
        assert admit(run) == ["later"]
    assert store.queue.list() == []


def test_cancelling_delayed_input_leaves_the_session_idle(store):
    assert store.inbox.cancel("s", store.inbox.deliver("s", user("later"), at=time.time() + 100))
    assert store.queue.list() == []


def test_the_live_bootstrap_ignores_delayed_input_until_it_is_due(store, skip_ahead):
    with store.acquire("s", "run", ttl=600) as run:
        store.inbox.deliver("s", user("before"), at=time.time() + 100)
        proofs = [run.checkpoint_live_bootstrap(run.load("s")) for _ in range(2)]
        store.inbox.deliver("s", user("after"), at=time.time() + 1000)
        assert run.confirm_live_bootstrap(proofs[0], lambda: "published") == "published"
        skip_ahead(200)
        with pytest.raises(tlstore.Conflict):
            run.confirm_live_bootstrap(proofs[1], pytest.fail)


def test_delayed_input_behind_a_held_call_wakes_one_run_when_it_is_due(store, skip_ahead):
    store.durable("s").append([user("Go"), call("c1")])
    store.questions.ask("s", "q", "May I?", call_id="c1")
    store.inbox.deliver("s", user("later"), at=time.time() + 100)
    store.inbox.deliver("s", user("now"))
    assert [woken(store), woken(store), store.check()] == ["s", None, []]
    skip_ahead(200)
    assert [woken(store), woken(store), store.check()] == ["s", None, []]


def test_delayed_input_lets_a_finished_child_finish_again_only_once_it_is_admitted(store, skip_ahead):
    store.children.finish("a", "completed")
    store.inbox.deliver("a", user("later"), at=time.time() + 100)
    assert store.children.outcomes("s")["a"] == "completed"
    skip_ahead(200)
    admit(store.acquire_next("worker"))
    assert store.children.outcomes("s")["a"] is None


def test_a_timer_survives_runs_delays_nothing_and_fires_once(store, skip_ahead):
    store.queue.wake("s", at=time.time() + 5000)
    store.queue.wake("s", at=time.time() + 100)
    store.inbox.deliver("s", user("now"))
    with store.acquire_next("worker") as run:
        admit(run)
    assert (entry(store).state, woken(store)) == ("waiting", None)
    skip_ahead(200)
    assert [woken(store), woken(store), entry(store)] == ["s", None, None]


def test_a_child_starts_in_its_parents_queue_and_a_fork_in_the_default(store):
    store.queue.assign("s", queue="slow", priority=7)
    store.queue.park("s", "a reason")
    store.create("child", parent_id="s")
    store.fork("s", "fork")
    for id in ("child", "fork"):
        store.queue.wake(id)
    assert [each[:4] for each in store.queue.list(state="ready")] == [
        ("child", "slow", 7, "ready"),
        ("fork", "default", 0, "ready"),
    ]
    assert [woken(store), woken(store)] == ["fork", None]
    assert store.acquire_next("worker", queues=["other", "slow"]).id == "child"


@pytest.mark.parametrize("tick", [0, -1])
def test_equals_go_in_order_of_arrival_when_the_clock_stands_still_or_goes_back(repo, monkeypatch, tick):
    ids = [repo.create(id).id for id in "dbeac"]
    for number, id in enumerate(ids):
        monkeypatch.setattr(time, "time", lambda number=number: 1e9 + tick * number)
        repo.queue.assign(id, queue=f"q{number % 2}")
        repo.inbox.deliver(id, user("Hi"))
    runs = [repo.acquire_next("worker", queues=["q0", "q1"]) for _ in ids]
    assert [run.id for run in runs] == ids


def test_the_highest_priority_goes_first_among_more_timers_than_one_transaction_handles(skip_ahead):
    with tlstore.open(":memory:") as repo:
        for number in range(1100):
            repo.queue.wake(repo.create(f"s{number}").id, at=time.time() + 100)
        repo.queue.assign("s1099", priority=1)
        skip_ahead(200)
        assert [woken(repo), woken(repo)] == ["s1099", "s0"]


def test_retries_are_immediate_and_then_double_to_five_minutes(store, skip_ahead):
    store.inbox.deliver("s", user("job"))
    fail(store)
    assert entry(store).state == "ready"
    for attempt, delay in enumerate([0.5, 1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300], 2):
        assert fail(store).attempt == attempt
        store.inbox.deliver("s", user("New input does not shorten it"))
        found = entry(store)
        assert (found.state, found.error) == ("waiting", "ConnectionError: refused") or delay < 4
        assert found.due_at is None or 0.749 * delay <= found.due_at - found.since <= 1.251 * delay
        skip_ahead(400)
    with store.acquire_next("worker") as run:
        admit(run)
    assert entry(store) is None


def test_the_stored_error_is_masked_and_bounded_and_survives_a_broken_str(store):
    class Broken(Exception):
        def __str__(self):
            raise RuntimeError

    for error, expected in [(Broken(), "Broken"), (ValueError("\0\ud83d" + "x" * 9000), "ValueError: \0\ud83dxx")]:
        store.queue.wake("s")
        fail(store, error)
        assert entry(store).error.startswith(expected) and len(entry(store).error) < 1100
    store.queue.wake("s")
    fail(store, PermissionError(f"bad key {KEY}"))
    assert entry(store).error.startswith("PermissionError: bad key ") and KEY[15:] not in entry(store).error


def test_acquire_by_id_ignores_backoff_and_parking_and_leaves_them(store):
    store.inbox.deliver("s", user("job"))
    store.acquire_next("worker").release(retry_after=100)
    store.queue.park("a", "a reason")
    before = store.queue.list()
    for id in "sa":
        store.acquire(id, "admin").release()
    assert store.queue.list() == before


@pytest.mark.parametrize("how", ["retry_after", "Ctrl-C", "cancellation", "close", "async close"])
def test_work_that_is_handed_back_costs_no_attempt(store, path, skip_ahead, how):
    store.inbox.deliver("s", user("job"))

    async def awaited():
        async with tlstore.aio.open(path) as repo:
            if how == "async close":
                run = await repo.acquire_next("worker")
                await run.inbox.admit(await run.load("s"))
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None) as limit, repo.acquire_next("worker") as run:
                    await run.inbox.admit(await run.load("s"))
                    limit.reschedule(0)
                    await asyncio.sleep(60)

    if how in ("cancellation", "async close"):
        asyncio.run(awaited())
    else:
        with tlstore.open(path) as repo, contextlib.suppress(KeyboardInterrupt), repo.acquire_next("worker") as run:
            admit(run)
            if how == "Ctrl-C":
                raise KeyboardInterrupt
            repo.close() if how == "close" else run.release(retry_after=100)
    if how == "retry_after":
        assert woken(store) is None
        skip_ahead(200)
    assert (entry(store).error, store.acquire_next("next").attempt) == (None, 1)


def test_async_with_acquire_next_gives_none_when_nothing_is_ready(path):
    async def main():
        async with tlstore.aio.open(path) as repo, repo.acquire_next("worker") as run:
            return run, await repo.queue.list()

    assert asyncio.run(main()) == (None, [])


@pytest.mark.parametrize("fails", [False, True])
def test_parking_a_running_session_applies_at_its_release_and_keeps_its_input(store, fails):
    store.queue.wake("s")
    with contextlib.suppress(KeyError), store.acquire_next("worker"):
        store.queue.park("s", "over budget")
        store.inbox.deliver("s", user("kept"))
        assert (entry(store).state, entry(store).run_id) == ("running", "worker")
        if fails:
            raise KeyError
    assert (entry(store).state, entry(store).error, woken(store)) == ("parked", "over budget", None)
    store.queue.wake("s")
    with store.acquire_next("worker") as run:
        assert (run.attempt, admit(run)) == (1, ["kept"])


def test_watch_reports_each_change_of_the_queue_but_not_a_visit(store):
    def reported(change):
        after = store.stats().revision
        result = change()
        assert [each.id for each in store.watch(after, timeout=0)] == ["s"]
        return result

    reported(lambda: store.queue.assign("s", priority=1))
    reported(lambda: store.queue.park("s", "a reason"))
    reported(lambda: store.queue.wake("s", at=time.time() + 100))
    reported(lambda: store.queue.wake("s"))
    for ending in ({"failed": True}, {"retry_after": 0}, {}):
        run = reported(lambda: store.acquire_next("worker"))
        reported(lambda run=run, ending=ending: run.release(**ending))
    before = store.stats().revision
    store.acquire("s", "admin").release()
    assert store.stats().revision == before


def test_session_busy_names_the_holder_and_a_full_inbox_has_its_own_error():
    with tlstore.open(":memory:") as repo, repo.acquire(repo.create("s").id, "holder"):
        with pytest.raises(tlstore.SessionBusy) as caught:
            repo.durable("s").append([user("Hi")])
        assert caught.value.run_id == pickle.loads(pickle.dumps(caught.value)).run_id == "holder"
        for _ in range(1024):
            repo.inbox.deliver("s", user("Hi"), wake=False)
        with pytest.raises(tlstore.InboxFull) as full:
            repo.inbox.deliver("s", user("Hi"))
        assert isinstance(full.value, tlstore.InvalidInput)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda repo: repo.queue.assign("s", queue=""),
        lambda repo: repo.queue.assign("s", priority=1.5),
        lambda repo: repo.queue.assign("s", priority=2**63),
        lambda repo: repo.queue.wake("s", at=float("nan")),
        lambda repo: repo.queue.park("s", None),
        lambda repo: repo.queue.list(state="idle"),
        lambda repo: repo.queue.list(cursor="s"),
        lambda repo: repo.inbox.deliver("s", user("Hi"), at="tomorrow"),
        lambda repo: repo.inbox.deliver("s", user("Hi"), at=time.time() * 1000),
        lambda repo: repo.queue.wake("s", at=time.time() * 1000),
        lambda repo: repo.acquire_next("worker", queues="default"),
        lambda repo: repo.acquire_next("worker", queues=[]),
        lambda repo: repo.acquire("s", "run").release(retry_after=-1),
        lambda repo: repo.acquire("s", "run").release(failed=True, retry_after=1),
    ],
)
def test_a_bad_argument_to_the_queue_is_refused_and_changes_nothing(store, misuse):
    before = store.stats().revision
    with pytest.raises(tlstore.InvalidInput):
        misuse(store)
    assert store.stats().revision == before


def fill(repo):
    """A session in each state."""
    for id in ("ready", "failing", "parked", "timer", "delayed"):
        repo.create(id)
    repo.inbox.deliver("failing", user("job"))
    fail(repo, ValueError("about zebras"))
    repo.acquire_next("worker").release(retry_after=1000)
    repo.queue.assign("ready", queue="slow", priority=-3)
    repo.queue.wake("ready")
    repo.queue.park("parked", "too many zebras")
    repo.queue.wake("timer", at=time.time() + 2000)
    repo.inbox.deliver("delayed", user("later"), at=time.time() + 3000)


def test_an_export_carries_every_state_of_the_queue(repo, tmp_path, skip_ahead):
    fill(repo)
    out = io.BytesIO()
    transfer.export(repo, out)
    (tmp_path / "export.jsonl").write_bytes(out.getvalue())
    with tlstore.open(tmp_path / "target.db") as target:
        transfer.import_paths(target, tmp_path / "export.jsonl")
        assert (target.queue.list(), target.check()) == (repo.queue.list(), [])
        skip_ahead(5000)
        runs = [target.acquire_next("worker") for _ in range(3)]
        assert [(run.id, run.attempt) for run in runs] == [("failing", 2), ("timer", 1), ("delayed", 1)]


def test_scrub_masks_errors_and_reasons_and_delete_removes_them(repo, path):
    fill(repo)
    before = repo.queue.list()
    assert sorted(repo.scrub("zebras").ids) == ["failing", "parked"]
    assert [each._replace(error=None) for each in repo.queue.list()] == [each._replace(error=None) for each in before]
    assert not any(b"zebras" in file.read_bytes() for file in readable(path.parent.iterdir()))
    for each in before:
        repo.delete(each.id)
    assert (repo.queue.list(), repo.check()) == ([], [])


def test_a_policy_masks_the_reason_for_parking(path):
    with tlstore.open(path, policy=tlstore.PersistencePolicy(redact_secrets=True)) as repo:
        repo.queue.park(repo.create("s").id, f"revoked {KEY}")
        assert KEY[15:] not in entry(repo).error


def test_listing_and_taking_fetch_no_more_rows_among_many_waiting_and_parked_sessions():
    def rows_fetched(count):
        with tlstore.open(":memory:") as repo:
            for number in range(count):
                id = repo.create(f"s{number}").id
                repo.queue.park(id, "a reason") if number % 2 else repo.queue.wake(id, at=time.time() + 1000)
            repo.queue.wake("s0")
            with traced() as trace:
                assert len(repo.queue.list(limit=5) + repo.queue.list(state="parked", limit=5)) == 10
                assert woken(repo) == "s0"
            return len(trace.rows)

    assert rows_fetched(20) == rows_fetched(200)


def test_leases_retries_and_parking_are_logged_without_users_text(store, caplog, skip_ahead):
    caplog.set_level(logging.DEBUG, "tlstore")
    store.inbox.deliver("s", user("private"))
    fail(store, ValueError("private"))
    store.acquire_next("doomed")
    skip_ahead(100)
    store.acquire_next("heir").release()
    store.queue.park("s", "private")
    for text in ("run 'worker' has session 's'", "attempt 1 of session 's' failed", "'doomed' on", "parking session"):
        assert text in caplog.text
    assert "private" not in caplog.text


def test_a_long_wait_for_the_write_lock_is_logged(store, caplog, monkeypatch):
    store.rename("s", "Quick")
    assert caplog.text == ""
    monkeypatch.setattr("tlstore.storage.engine.writer._LONG_WAIT", -1)
    store.rename("s", "Slow")
    assert "s for the lock" in caplog.text


def test_a_run_that_wakes_its_own_session_and_then_raises_still_backs_off(store):
    store.queue.wake("s")
    for _ in range(2):
        with contextlib.suppress(ConnectionError), store.acquire_next("worker") as run:
            run.queue.wake("s")
            raise ConnectionError
    assert entry(store).attempt == 2
    store.queue.wake("s")
    with store.acquire_next("worker") as run:
        run.queue.wake("s")
    assert (entry(store).state, entry(store).attempt) == ("ready", 0)


def test_a_run_released_as_failed_leaves_a_reason(store):
    store.queue.wake("s")
    store.acquire_next("worker").release(failed=True)
    assert "release(failed=True)" in entry(store).error


def test_routing_and_parking_leave_a_sessions_age(store, skip_ahead):
    before = store.load("s").updated_at
    skip_ahead(100)
    store.queue.assign("s", queue="batch", priority=1)
    store.queue.park("s", "over budget")
    assert store.load("s").updated_at == before


def test_creating_a_store_is_not_logged_as_an_upgrade(path, caplog):
    with caplog.at_level(logging.INFO, "tlstore"):
        tlstore.open(path).close()
    assert caplog.messages == []
