import pytest

import tlstore
from tests.control.probes import hear, program, rows, run_until_killed, woken
from tests.messages import assistant, contents


@pytest.fixture
def run(store):
    with store.acquire("a", "run") as execution:
        yield execution


def settle(run):
    session = run.load(run.id)
    return [run.loops.checkpoint(session, command) for command in run.loops.claim()]


def test_state_outcome_and_acknowledgement_commit_with_the_checkpoint(store, run):
    assert store.loops.start("a", "op", {"steps": 10}, by="s", goal="Fix it").status == "pending"
    session, (command,) = run.load("a"), run.loops.claim()
    session.messages.append(assistant("step 1"))
    with pytest.raises(KeyError), run.transaction():
        run.loops.checkpoint(session, command)
        raise KeyError
    assert (run.loops.claim(), store.load("a").loop, store.load("a").messages) == ([command], None, [])
    outcome = run.loops.checkpoint(session, command)
    assert outcome == store.loops.outcome("a", "op") == run.loops.checkpoint(session, command)
    assert outcome.status == "applied"
    assert session.loop == outcome.loop == tlstore.Loop("Fix it", {"steps": 10}, 1, False, run.epoch)
    assert (run.loops.claim(), contents(store.load("a", cached=False).messages)) == ([], ["step 1"])


def test_commands_never_enter_the_transcript_or_wake_a_worker(store, run):
    store.loops.start("a", "op", {"steps": 10}, by="s")
    assert store.inbox.pending("a") == run.inbox.admit(run.load("a")) == []
    run.release()
    assert woken(store) is None


def test_a_command_retried_after_a_lost_reply_gets_its_first_outcome(store, run, path, spawn):
    start = "repo.loops.start('a', 'op', {'steps': 10}, by='s')"
    run_until_killed(spawn, path, f"{start}; die()")
    (first,) = settle(run)
    store.loops.stop("a", "stop", by="s")
    settle(run)
    before = rows(path)["inbox"]
    assert hear(spawn(program(f"print({start})"), path)) == str(first)
    with pytest.raises(tlstore.Conflict, match="another command"):
        store.loops.start("a", "op", {"steps": 11}, by="s")
    assert rows(path)["inbox"] == before


def test_a_command_for_an_earlier_run_is_rejected(store, run):
    assert store.loops.epoch("a") == run.epoch
    store.loops.start("a", "unclaimed", {"steps": 1}, by="s")
    (command,) = run.loops.claim()
    with store.acquire("a", "successor", force=True) as successor:
        assert store.loops.start("a", "late", {"steps": 1}, by="s", epoch=run.epoch).status == "rejected"
        assert successor.loops.claim() == []
        assert successor.loops.checkpoint(successor.load("a"), command).status == "rejected"
        with pytest.raises(tlstore.Fenced):
            run.loops.claim()
    assert store.loops.epoch("a") is None
    assert store.loops.stop("a", "no run", by="s").status == "rejected"
    assert store.load("a").loop is None


def test_updates_compare_revisions_and_only_tighten_and_stop_is_final(store, run):
    store.loops.update("a", "too early", 0, {"steps": 5}, by="s")
    store.loops.start("a", "start", {"steps": 10}, by="s")
    store.loops.start("a", "second start", {"steps": 99}, by="s")
    store.loops.update("a", "looser", 1, {"steps": 11}, by="s")
    store.loops.update("a", "tighter", 1, {"steps": 5, "cost": 2}, by="s")
    store.loops.update("a", "stale", 1, {"steps": 4}, by="s")
    store.loops.stop("a", "stop", by="s")
    store.loops.update("a", "after stop", 3, {"steps": 1}, by="s")
    store.loops.start("a", "restart", {"steps": 1}, by="s")
    outcomes = settle(run)
    assert [each.operation_id for each in outcomes if each.status == "applied"] == ["start", "tighter", "stop"]
    assert sum(each.status == "rejected" and bool(each.reason) for each in outcomes) == 6
    assert store.load("a").loop == tlstore.Loop(None, {"steps": 5, "cost": 2}, 3, True, run.epoch)


def test_only_the_parent_sends_and_only_the_run_claims(store, run):
    with pytest.raises(tlstore.Conflict, match="parent"):
        store.loops.stop("a", "op", by="b")
    store.loops.stop("a", "op", by="s")
    store.loops.stop("a", "op 2", by="s")
    (command,) = run.loops.claim(limit=1)
    with pytest.raises(tlstore.Fenced):
        store.loops.claim()
    with store.acquire("b", "sibling") as sibling, pytest.raises(tlstore.Fenced):
        sibling.loops.checkpoint(store.load("a"), command)
    assert store.loops.outcome("a", "op").status == "pending"
