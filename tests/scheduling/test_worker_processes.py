"""Workers in real processes, which are killed, redeployed and poisoned. `make stress` has longer runs."""

import asyncio
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tlstore
from tests.killing import KILL
from tests.messages import user
from tests.scheduling.test_worker import until
from tests.stress import workers
from tests.systems import WINDOWS, needs_signals


def test_every_input_is_answered_once_while_workers_are_killed_and_terminated(path):
    faults, _, inputs = workers.run(path, [KILL, signal.SIGTERM], 6, seed=1)
    assert faults == []
    assert inputs >= 20


@needs_signals
def test_a_redeploy_costs_no_attempt(path):
    faults, attempts, _ = workers.run(path, [signal.SIGTERM], 4, seed=1)
    assert (faults, max(attempts)) == ([], 1)


@pytest.mark.parametrize("max_attempts", [1, 3])
def test_handlers_that_raise_or_kill_their_process_are_parked_and_their_neighbours_are_not(path, max_attempts):
    parked, unanswered = workers.poison(path, max_attempts, neighbours=4)
    assert (sorted(parked), unanswered) == (["kill", "raise"], [])
    assert parked["raise"].error == "ValueError: poison"
    assert parked["kill"].error.startswith("LeaseExpired")
    assert parked["kill"].attempt == max(max_attempts, 2)


def command(*arguments, **options):
    root = Path(tlstore.__file__).parents[1]
    return subprocess.Popen(
        [sys.executable, "-m", "tlstore", *map(str, arguments)], cwd=root, encoding="utf-8", **options
    )


def finished(*arguments):
    with command(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        return *process.communicate(timeout=60), process.returncode


@pytest.mark.parametrize("ending", [pytest.param("stop", marks=needs_signals), "kill"])
def test_tlstore_work_replaces_a_dead_process_and_leaves_none_behind(repo, path, ending):
    for text in ("kill", "fine"):
        repo.inbox.deliver(repo.create(text).id, user(text))
    options = "--processes", 1 + (ending == "stop"), "--ttl", 0.5, "--max-attempts", 1
    with command("work", path, "tests.stress.workers:plain", *options, stderr=subprocess.PIPE) as supervisor:
        try:
            until(lambda: workers.is_settled(repo))
            assert [entry.id for entry in repo.queue.list()] == ["kill"]
            assert workers.unanswered(repo, ["fine"]) == []
        finally:
            supervisor.send_signal(signal.SIGTERM if ending == "stop" else KILL)
        # The pipe ends only when every process that has it has gone.
        log = supervisor.communicate(timeout=60)[1]
    assert supervisor.returncode == (0 if ending == "stop" else 1 if WINDOWS else -KILL)
    assert "starting another" in log and "'kill' is parked" in log and "is stopping" in log


async def waits_on_a_thread(run):
    waiting = asyncio.get_running_loop().run_in_executor(None, time.sleep, 120)
    await run.inbox.admit(await run.load(run.id))
    await waiting


@pytest.mark.parametrize(
    ("grace", "signals"), [pytest.param(600, [signal.SIGTERM, signal.SIGINT], marks=needs_signals), (0, [KILL])]
)
def test_tlstore_work_ends_after_a_second_signal_or_its_own_death_though_a_thread_goes_on(store, path, grace, signals):
    store.inbox.deliver("s", user("job"))
    with command("work", path, f"{__name__}:waits_on_a_thread", "--grace", grace, stderr=subprocess.PIPE) as supervisor:
        try:
            until(lambda: not store.inbox.pending("s"))
            for number in signals:
                supervisor.send_signal(number)
            supervisor.communicate(timeout=40)
        finally:
            supervisor.kill()
    assert [(entry.state, entry.attempt) for entry in store.queue.list()] == [("ready", 0)]


@pytest.mark.parametrize("handler", ["json", "no_such_module:handle", "json:nothing", "json:__name__"])
def test_tlstore_work_refuses_a_handler_that_it_cannot_use(path, handler):
    _, said, code = finished("work", path, handler)
    assert (code, said.count("\n"), path.exists()) == (2, 1, False)


def test_tlstore_queue_shows_why_a_session_is_stuck_and_wakes_it(store, path):
    store.queue.park("s", "over \x1b[31mbudget")
    store.queue.wake("a", at=2e10)
    shown = finished("queue", path)[0]
    assert [line.split()[:4] for line in shown.splitlines()[1:]] == [
        ["a", "default", "0", "waiting"],
        ["s", "default", "0", "parked"],
    ]
    assert "budget" in shown and "\x1b" not in shown
    woken = json.loads(finished("queue", path, "--wake", "s", "--state", "ready", "--json")[0])
    assert woken == [store.queue.list()[0]._asdict()] and woken[0]["id"] == "s"
    assert finished("queue", path, "--wake", "nobody")[2] == 3
