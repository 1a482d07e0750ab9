"""`acquire_next` neither loses a wake-up nor hands out a session without end."""

import asyncio
import contextlib
import time

import pytest

import tlstore
from tests.control.probes import hear, program, race, woken
from tests.messages import call, contents, result, user
from tests.sql import traced


def admit(run):
    return contents(run.inbox.admit(run.load(run.id)))


def test_the_longest_waiting_session_comes_first(store):
    store.inbox.deliver("s", user("quiet"), wake=False)
    assert woken(store) is None
    for id in "bsab":
        store.inbox.deliver(id, user("Hi"))
    runs = [store.acquire_next("worker") for _ in range(4)]
    assert [run and run.id for run in runs] == ["b", "s", "a", None]


def test_racing_workers_never_share_a_session(store, path, spawn):
    for id in "sab":
        store.inbox.deliver(id, user("Hi"))
    assert sorted(race(spawn, path, "run = repo.acquire_next(me); print(run and run.id)")) == ["None", "a", "b", "s"]


def test_a_waiting_worker_wakes_for_a_delivery_from_another_process(store, path, spawn):
    worker = spawn(program("print('waiting'); print(repo.acquire_next('worker', wait=60).id)"), path)
    assert hear(worker) == "waiting"
    store.inbox.deliver("a", user("Hi"))
    assert hear(worker) == "a"


def test_an_idle_worker_sleeps_between_looks_and_never_takes_the_write_lock(store, path):
    with tlstore.open(path, timeout=0) as worker, store.transaction(), traced() as trace:
        assert worker.acquire_next("worker", wait=0.3) is None
    assert 2 <= trace.statements.count("BEGIN") <= 30
    assert "BEGIN IMMEDIATE" not in trace.statements


def test_a_cancelled_async_worker_leaves_the_session_for_another(store, path):
    async def main():
        async with tlstore.aio.open(path) as repo:
            await repo.inbox.deliver("s", user("Hi"))
            for steps in range(12):
                waiting = asyncio.ensure_future(repo.acquire_next("impatient", ttl=600, wait=30))
                await asyncio.sleep(steps * 0.0003)
                if not waiting.cancel():
                    await waiting.result().release()
                async with await repo.acquire_next("patient", wait=30) as run:
                    assert run.id == "s"

    asyncio.run(main())


def test_input_that_arrives_after_a_runs_last_admit_wakes_the_next(store):
    with store.acquire("s", "run") as run:
        admit(run)
        store.inbox.deliver("s", user("Late"))
        assert woken(store) is None
    assert woken(store) == "s"


@pytest.mark.parametrize("work", ["admitted", "claimed", "woken", "taken over"])
def test_a_run_that_raises_leaves_the_work_it_took_for_another(store, work):
    store.questions.ask("s", "q", "May I?")
    if work == "woken":
        store.children.wait("s", ["a"])
        store.children.finish("a", "completed")
    run = store.acquire("s", "run")
    if work == "claimed":
        store.questions.answer("s", "q", "yes")
        run.questions.claim("s", "q")
    elif work != "woken":
        store.inbox.deliver("s", user("Hi"))
        admit(run)
    with pytest.raises(KeyError), store.acquire("s", "rival", force=True) if work == "taken over" else run:
        raise KeyError
    assert [woken(store), woken(store)] == ["s", None]


def test_a_run_that_raises_with_no_work_wakes_nobody(store):
    with pytest.raises(KeyError), store.acquire("s", "run"):
        raise KeyError
    assert woken(store) is None


def test_a_session_that_always_fails_does_not_starve_the_others(store):
    for id in "sab":
        store.inbox.deliver(id, user("Hi"))
    served = []
    for _ in range(4):
        run = store.acquire_next("worker")
        served.append(run.id)
        run.release(failed=True)
    assert served == ["s", "a", "b", "s"]


HOLDS = {
    "wait": lambda repo, deadline: repo.children.wait("s", ["a"], deadline=deadline),
    "question": lambda repo, deadline: repo.questions.ask("s", "q", "May I?", deadline=deadline),
}


@pytest.mark.parametrize("hold", HOLDS)
@pytest.mark.parametrize("passes", ["before the run", "before finalize", "before release", "after release"])
def test_a_deadline_wakes_the_session_exactly_once(store, skip_ahead, hold, passes):
    with store.acquire("s", "run", ttl=600) as run:
        HOLDS[hold](run, time.time() + (-100 if passes == "before the run" else 100))
        skip_ahead(200 * (passes == "before finalize"))
        run.finalize(run.load("s"))
        skip_ahead(200 * (passes == "before release"))
    if passes == "after release":
        assert woken(store) is None
        skip_ahead(200)
    assert [woken(store), woken(store)] == ["s", None]
    assert (store.load("s").child_wait, store.load("s").questions) == (None, [])


def test_cancelling_the_report_that_ended_a_wait_does_not_cancel_the_wake_up(store):
    store.children.wait("s", ["a"])
    store.children.finish("a", "completed", user("42"))
    store.inbox.cancel("s", store.inbox.pending("s")[0].receipt)
    assert [woken(store), woken(store)] == ["s", None]


def test_cancelling_unrelated_input_does_not_cancel_the_end_of_a_wait(store):
    receipt = store.inbox.deliver("s", user("note"), wake=False)
    store.children.wait("s", ["a"])
    store.children.finish("a", "completed")
    store.inbox.cancel("s", receipt)
    assert [woken(store), woken(store)] == ["s", None]


@pytest.mark.parametrize("ending", ["answer", "cancel"])
def test_input_behind_a_held_call_wakes_one_run_and_then_waits_for_the_hold(store, ending):
    store.durable("s").append([user("Go"), call("c1")])
    store.questions.ask("s", "q", "May I?", call_id="c1")
    store.inbox.deliver("s", user("Hello?"))
    with store.acquire_next("worker") as run:
        assert admit(run) == []
    assert woken(store) is None
    store.questions.answer("s", "q", "yes") if ending == "answer" else store.questions.cancel("s", "q")
    with store.acquire_next("worker") as run:
        run.durable("s").append([result("c1")])
        assert admit(run) == ["Hello?"]
    assert woken(store) is None


def test_input_behind_an_abandoned_call_gets_in_on_the_second_run(store):
    store.durable("s").append([user("Go"), call("c1")])
    store.inbox.deliver("s", user("Hello?"))
    admitted = []
    for _ in range(2):
        with store.acquire_next("worker") as run:
            admitted.append(admit(run))
    assert admitted == [[], ["Hello?"]]
    assert woken(store) is None
    assert [each["role"] for each in store.durable("s").read_messages()] == ["user", "assistant", "tool", "user"]


def test_a_worker_may_leave_an_answer_until_the_other_questions_have_theirs(store):
    for id in "pq":
        store.questions.ask("s", id, "May I?")
    store.questions.answer("s", "p", "yes")
    assert [woken(store), woken(store)] == ["s", None]
    store.questions.answer("s", "q", "no")
    assert [woken(store), woken(store)] == ["s", "s"]


def test_a_worker_may_claim_one_answer_a_run(store):
    for id in "pqr":
        store.questions.ask("s", id, "May I?")
    for id in "pq":
        store.questions.answer("s", id, "yes")
    for id in "pq":
        with store.acquire_next("worker") as run:
            assert run.questions.claim("s", id) == "yes"
    assert woken(store) is None


def test_work_taken_in_a_rolled_back_transaction_does_not_wake_a_failed_run_again(store):
    with pytest.raises(ZeroDivisionError), store.acquire("s", "run") as run:
        store.inbox.deliver("s", user("quiet"), wake=False)
        with pytest.raises(KeyError), run.transaction():
            assert contents(run.inbox.admit(run.load("s"))) == ["quiet"]
            raise KeyError
        raise ZeroDivisionError
    assert store.acquire_next("next") is None


def crashed_after_admitting(store, skip_ahead):
    store.inbox.deliver("s", user("job"))
    admit(store.acquire_next("doomed", ttl=600))
    skip_ahead(1000)


def failed_after_admitting(store, _):
    store.inbox.deliver("s", user("job"))
    with contextlib.suppress(KeyError), store.acquire_next("doomed") as run:
        admit(run)
        raise KeyError


def wait_satisfied(store, _):
    store.children.wait("s", ["a"])
    store.children.finish("a", "completed")


def overdue(store, skip_ahead):
    HOLDS["question"](store, time.time() + 100)
    skip_ahead(200)


@pytest.mark.parametrize("cause", [crashed_after_admitting, failed_after_admitting, wait_satisfied, overdue])
@pytest.mark.parametrize("visit", ["reads", "edits", "raises", "finalizes"])
def test_only_a_run_that_takes_the_work_ends_it(store, skip_ahead, cause, visit):
    cause(store, skip_ahead)
    with contextlib.suppress(KeyError), store.acquire("s", "admin") as admin:
        session = admin.load("s")
        if visit == "edits":
            admin.durable("s").append([user("a correction")])
        elif visit == "finalizes":
            admin.finalize(session)
        elif visit == "raises":
            raise KeyError
    run = store.acquire_next("worker")
    assert (run and run.attempt) == (None if visit == "finalizes" else admin.attempt)


def test_a_run_that_takes_no_work_leaves_the_sessions_place_in_the_queue(store):
    for id in "asb":
        store.inbox.deliver(id, user("Hi"))
    store.acquire("s", "admin").release()
    runs = [store.acquire_next("worker") for _ in range(3)]
    assert [run.id for run in runs] == ["a", "s", "b"]


@pytest.mark.parametrize("step", [0, -0.001], ids=["standing", "going back"])
def test_sessions_are_taken_in_order_of_arrival_whatever_the_clock_does(repo, monkeypatch, step):
    """Before Python 3.13, Windows' clock moves only every 15.6 ms."""
    ids, now = list("dbeac"), time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    for id in ids:
        repo.inbox.deliver(repo.create(id).id, user("hello"))
        now += step
    with contextlib.ExitStack() as runs:
        assert [runs.enter_context(repo.acquire_next("worker")).id for _ in ids] == ids
