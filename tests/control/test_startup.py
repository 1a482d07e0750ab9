import pytest

import tlstore
from tests.control.probes import hear, program, woken
from tests.messages import assistant, contents, user


@pytest.fixture
def run(store):
    with store.acquire("a", "run") as execution:
        yield execution


@pytest.mark.parametrize(
    "change",
    [
        lambda repo: repo.rename("a", "New"),
        lambda repo: repo.update("a", lambda session: setattr(session, "model", "other")),
        lambda repo: repo.permissions.set_mode("a", "ask"),
        lambda repo: repo.questions.cancel("a", "q"),
        lambda repo: repo.questions.answer("a", "q", "yes"),
    ],
)
def test_startup_writes_nothing_if_the_profile_has_changed(store, run, change):
    run.questions.ask("a", "q", "May I?")
    session = run.load("a")
    expected = session.copy()
    session.status = "running"
    session.messages.append(user("Hi"))
    change(store)
    with pytest.raises(tlstore.Conflict, match="during startup"):
        run.save_startup(session, expected)
    assert (store.load("a").status, store.load("a").messages) == ("idle", [])


def test_startup_merges_changes_outside_the_profile(store, run):
    session = run.load("a")
    expected = session.copy()
    session.status = "running"
    store.update("a", lambda theirs: theirs.metadata.update(seen=True))
    run.save_startup(session, expected)
    assert (store.load("a").status, session.metadata) == ("running", {"seen": True})


def test_a_restricted_run_admits_one_input_and_leaves_the_rest_for_the_next(store, run):
    first, second = (store.inbox.deliver("a", user(text)) for text in ("first", "second"))
    assert run.inbox_receipt is None
    run.restrict_inbox(second)
    with pytest.raises(tlstore.Conflict):
        run.restrict_inbox(first)
    assert run.inbox_receipt == second
    assert [contents(run.inbox.admit(run.load("a"))) for _ in range(2)] == [["second"], []]
    run.release()
    with store.acquire_next("next") as successor:
        assert contents(successor.inbox.admit(successor.load("a"))) == ["first"]
    assert woken(store) is None


def test_a_run_refuses_receipts_and_snapshots_that_are_not_its_sessions(store, run):
    foreign, snapshot = store.inbox.deliver("b", user("Hi")), store.load("b")
    with pytest.raises(tlstore.NotFound):
        run.restrict_inbox(foreign._replace(session_id="a"))
    for attempt in (
        lambda: run.restrict_inbox(foreign),
        lambda: run.save_startup(snapshot, snapshot),
        lambda: run.checkpoint_live_bootstrap(snapshot),
        lambda: run.confirm_live_bootstrap("proof", print),
    ):
        with pytest.raises(tlstore.InvalidInput):
            attempt()


def test_a_proof_checkpoints_and_publishes_once(store, run):
    session, published = run.load("a"), []
    session.messages.append(user("Hi"))
    proof = run.checkpoint_live_bootstrap(session)
    store.rename("a", "A rename does not spoil it")
    assert run.confirm_live_bootstrap(proof, lambda: published.append(1) or "sent") == "sent"
    with pytest.raises(tlstore.Conflict, match="used up"):
        run.confirm_live_bootstrap(proof, lambda: published.append(2))
    assert (published, contents(store.load("a").messages)) == ([1], ["Hi"])


def test_a_proof_is_used_up_even_if_publish_raises(run):
    proof = run.checkpoint_live_bootstrap(run.load("a"))
    with pytest.raises(ZeroDivisionError):
        run.confirm_live_bootstrap(proof, lambda: 1 / 0)
    with pytest.raises(tlstore.Conflict):
        run.confirm_live_bootstrap(proof, pytest.fail)


def test_no_bootstrap_proof_is_given_while_input_is_pending(store, run):
    store.inbox.deliver("a", user("Hi"), wake=False)
    with pytest.raises(tlstore.Conflict, match="unread input"):
        run.checkpoint_live_bootstrap(run.load("a"))


def test_input_delivered_and_cancelled_after_a_proof_stops_the_publish(run, path, spawn):
    proof = run.checkpoint_live_bootstrap(run.load("a"))
    assert hear(spawn(program("print(repo.inbox.cancel('a', repo.inbox.deliver('a', user('Oops'))))"), path)) == "True"
    with pytest.raises(tlstore.Conflict, match="after the proof"):
        run.confirm_live_bootstrap(proof, pytest.fail)


@pytest.mark.parametrize("change", ["transcript", "loop command", "owner"])
def test_a_change_after_a_proof_stops_the_publish(store, run, change):
    proof = run.checkpoint_live_bootstrap(run.load("a"))
    if change == "transcript":
        run.durable("a").append([assistant("More")])
    elif change == "loop command":
        store.loops.stop("a", "op", by="s")
    else:
        with store.acquire("a", "rival", force=True) as rival, pytest.raises(tlstore.Conflict, match="another run"):
            rival.confirm_live_bootstrap(proof, pytest.fail)
    with pytest.raises(tlstore.Conflict):
        run.confirm_live_bootstrap(proof, pytest.fail)
