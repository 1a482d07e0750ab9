import gc
import threading
import time

import pytest

import tlstore
from tests.control.probes import hear, program, race, rows, stop, tell
from tests.killing import resume
from tests.messages import assistant, contents, user
from tests.systems import needs_fork


def appended(repo, id="s"):
    session = repo.load(id)
    session.messages.append(user("intruder"))
    return session


def archive(repo):
    base = repo.load("s")
    staged = base.copy()
    staged.archive(through=base.messages[0].id, summary="Summary")
    repo.checkpoint_retrieval_window(base, staged)


TRANSCRIPT_WRITES = {
    "commit_turn": lambda repo: repo.durable("s").commit_turn("t", [user("intruder")]),
    "empty turn": lambda repo: repo.durable("s").commit_turn("t", []),
    "append": lambda repo: repo.durable("s").append([user("intruder")]),
    "append_draft": lambda repo: repo.durable("s").append_draft("t", "intr"),
    "pop": lambda repo: repo.durable("s").pop(),
    "save": lambda repo: repo.save(appended(repo)),
    "checkpoint": lambda repo: repo.checkpoint(appended(repo)),
    "finalize": lambda repo: repo.finalize(appended(repo)),
    "update": lambda repo: repo.update("s", lambda session: session.messages.clear()),
    "rewind": lambda repo: repo.rewind("s", before=repo.load("s").messages[0].id),
    "admit": lambda repo: repo.inbox.admit(repo.load("s")),
    "archive": archive,
}


@pytest.fixture
def busy(store):
    store.durable("s").append([user("Hi"), assistant("Hello")])
    store.inbox.deliver("s", user("More"))
    return store


def test_of_runs_racing_for_a_lease_one_wins(store, path, spawn):
    source = """
        try:
            run = repo.acquire("s", f"worker {me}")
            print("won")
        except tlstore.SessionBusy as error:
            print(error)
        input()
    """
    said = race(spawn, path, source)
    assert said.count("won") == 1
    assert sum(f"'worker {said.index('won')}'" in line for line in said) == 3


def test_a_stopped_holder_that_was_replaced_has_every_call_fenced(store, path, spawn):
    source = """
        with repo.acquire("s", "old", ttl=0.3) as run:
            chat, session = run.durable("s"), run.load("s")
            session.messages.append(user("late"))
            proof = run.checkpoint_live_bootstrap(run.load("s"))
            print("holding")
            input()
            calls = [
                lambda: chat.commit_turn("t", [user("late")]), lambda: chat.append([user("late")]), chat.pop,
                lambda: chat.abort_turn("t"), lambda: chat.append_draft("t", "x"), chat.read_messages, chat.delete,
                lambda: run.save(session), lambda: run.checkpoint(session), lambda: run.finalize(session),
                lambda: run.save_control_plane(session), lambda: run.save_startup(session, session),
                lambda: run.checkpoint_live_bootstrap(session), lambda: run.confirm_live_bootstrap(proof, die),
                lambda: run.update("s", print), lambda: run.rename("s", "x"), lambda: run.delete("s"),
                lambda: run.rewind("s", before="m"), lambda: run.fork("s", "copy"), lambda: run.create("new"),
                lambda: run.load("s"), lambda: run.load_control_plane("s"), lambda: run.load("a"),
                lambda: run.tasks.set("s", [], 1), lambda: run.permissions.set_mode("s", "bypass"),
                lambda: run.questions.ask("s", "q", 1), lambda: run.questions.claim("s", "q"),
                lambda: run.children.wait("s", ["a"]), lambda: run.children.finish("a", "error"),
                lambda: run.inbox.admit(session), lambda: run.inbox.deliver("a", user("x")), run.loops.claim,
                lambda: run.usage.append("s", {}), lambda: run.state.set("n", "k", 1), lambda: run.interrupt("s"),
                lambda: run.persistence.save_runtime_session(session), run.transaction().__enter__,
            ]
            for number, attempt in enumerate(calls):
                try:
                    attempt()
                    print("not fenced:", number)
                except tlstore.Fenced:
                    pass
            print("interrupted:", run.interrupted)
    """
    old = spawn(program(source), path)
    assert hear(old) == "holding"
    stop(old, path)
    with store.acquire("s", "new", ttl=600, wait=30) as run:
        before = rows(path)
        resume(old)
        tell(old)
        assert hear(old) == "interrupted: True"
        assert old.wait(30) == 0
        assert rows(path) == before
        assert run.durable("s").append([user("mine")]).newly_committed


def test_a_holder_stopped_past_expiry_with_no_rival_carries_on(store, path, spawn):
    source = """
        with repo.acquire("s", "sleeper", ttl=0.2) as run:
            print("holding")
            input()
            run.durable("s").append([user("awake")])
    """
    sleeper = spawn(program(source), path)
    assert hear(sleeper) == "holding"
    stop(sleeper, path)
    time.sleep(0.5)
    store.rename("s", "A control-plane change fences nobody")
    store.inbox.deliver("s", user("Nor does input"))
    resume(sleeper)
    tell(sleeper)
    assert sleeper.wait(30) == 0
    assert contents(store.load("s").messages) == ["awake"]


def test_a_lease_renews_itself_and_stops_when_released(store, skip_ahead):
    others = set(threading.enumerate())
    with store.acquire("s", "run", ttl=0.6):
        (renewer,) = set(threading.enumerate()) - others
        skip_ahead(1000)
        for _ in range(3000):
            try:
                with store.transaction():
                    store.durable("s").append([user("Is it still expired?")])
                    raise KeyError
            except KeyError:
                time.sleep(0.01)
            except tlstore.SessionBusy:
                break
        else:
            pytest.fail("the lease was never renewed")
    renewer.join(30)
    assert not renewer.is_alive()


def test_a_run_that_is_dropped_unreleased_lets_its_lease_expire(store):
    store.acquire("s", "forgotten", ttl=0.1)
    gc.collect()
    with store.acquire("s", "next", wait=30) as run:
        assert run.attempt == 2


@pytest.mark.parametrize("name", [*TRANSCRIPT_WRITES, "delete"])
def test_others_cannot_change_a_leased_transcript_but_its_run_can(busy, path, name):
    write = TRANSCRIPT_WRITES.get(name, lambda repo: repo.delete("s"))
    with busy.acquire("a", "another run") as other, busy.acquire("s", "holder", ttl=600) as run:
        before = rows(path)["messages"]
        for outsider in (busy, other):
            with pytest.raises(tlstore.SessionBusy, match="holder"):
                write(outsider)
        assert rows(path)["messages"] == before
        other.release()
        before = rows(path)
        write(run)
        assert rows(path) != before


def test_a_leased_descendant_is_neither_deleted_nor_pruned(store):
    with store.acquire("a", "holder"):
        with pytest.raises(tlstore.SessionBusy):
            store.delete("s")
        store.prune(keep_last=0)
        assert store.load("a") is not None


def test_others_can_change_the_control_plane_of_a_leased_session(busy):
    with busy.acquire("s", "holder") as run:
        session = run.load("s")
        run.questions.ask("s", "q", "May I?")
        busy.rename("s", "Trip")
        busy.questions.answer("s", "q", "yes")
        busy.tasks.set("s", ["plan"], 1)
        busy.update("s", lambda theirs: theirs.metadata.update(seen=True))
        run.checkpoint(session)
    assert (session.title, session.tasks, session.metadata) == ("Trip", ["plan"], {"seen": True})
    assert session.questions[0].answer == "yes"


@pytest.mark.parametrize("name", TRANSCRIPT_WRITES)
def test_an_unleased_write_after_expiry_fences_the_run_and_keeps_the_session_ready(busy, skip_ahead, name):
    with busy.acquire("s", "sleeper", ttl=600) as run:
        skip_ahead(1000)
        TRANSCRIPT_WRITES[name](busy)
        with pytest.raises(tlstore.Fenced):
            run.load("s")
    with busy.acquire_next("heir") as heir:
        assert (heir.id, heir.epoch > run.epoch + 1) == ("s", True)


@pytest.mark.parametrize("name", TRANSCRIPT_WRITES)
def test_require_lease_refuses_every_unleased_transcript_write(busy, path, name):
    tlstore.open(path, require_lease=True).close()
    before = rows(path)
    with pytest.raises(tlstore.SessionBusy, match="requires a lease"):
        TRANSCRIPT_WRITES[name](busy)
    with busy.acquire("a", "another run") as other, pytest.raises(tlstore.SessionBusy, match="requires a lease"):
        TRANSCRIPT_WRITES[name](other)
    assert rows(path)["messages"] == before["messages"]
    with busy.acquire("s", "run") as run:
        TRANSCRIPT_WRITES[name](run)


def test_require_lease_is_recorded_in_the_file_until_switched_off(store, path, spawn):
    source = """
        repo.rename("s", "Allowed")
        try:
            print(repo.durable("s").append([user("Hi")]).newly_committed)
        except tlstore.SessionBusy:
            print("refused")
    """
    for required, expected in [(True, "refused"), (None, "refused"), (False, "True")]:
        tlstore.open(path, require_lease=required).close()
        assert hear(spawn(program(source), path)) == expected


@needs_fork
def test_a_forked_child_neither_uses_nor_releases_an_inherited_run(store, path, spawn):
    source = """
        with repo.acquire("s", "parent") as run:
            chat = run.durable("s")
            if pid := os.fork():
                assert os.waitpid(pid, 0)[1] == 0
                chat.append([user("parent")])
            else:
                try:
                    chat.append([user("child")])
                except tlstore.Fenced:
                    with repo.acquire("a", "child") as own:
                        own.durable("a").append([user("child")])
    """
    assert spawn(program(source), path).wait(60) == 0
    assert [contents(store.load(id).messages) for id in "sa"] == [["parent"], ["child"]]


def test_a_released_or_forced_out_run_is_fenced_and_cannot_release_its_successor(store):
    with store.acquire("s", "first") as first:
        second = store.acquire("s", "second", force=True)
    with second, pytest.raises(tlstore.SessionBusy, match="second"):
        store.acquire("s", "second", wait=0.03)
    assert second.epoch > first.epoch
    for run in (first, second):
        with pytest.raises(tlstore.Fenced):
            run.load("s")


def test_text_that_looks_like_a_no_does_not_force_a_run_out(store):
    with store.acquire("s", "first") as first:
        with pytest.raises(tlstore.InvalidInput, match="force"):
            store.acquire("s", "second", force="false")
        assert not first.interrupted


def test_a_run_of_a_deleted_lifetime_cannot_write_to_the_next(store, skip_ahead):
    with store.acquire("b", "old", ttl=600) as old:
        skip_ahead(1000)
        store.delete("b")
        store.create("b")
        with store.acquire("b", "new") as new:
            assert new.epoch == old.epoch
            with pytest.raises(tlstore.SessionDeleted):
                old.rename("b", "Mine")


def test_a_rolled_back_acquisition_owns_nothing(store):
    with pytest.raises(KeyError), store.transaction():
        ghost = store.acquire("s", "ghost")
        raise KeyError
    with store.acquire("s", "real"), pytest.raises(tlstore.Fenced):
        ghost.load("s")


def test_attempt_counts_the_runs_since_one_ended_cleanly(store):
    attempts = []
    for fails in (True, True, False, False):
        run = store.acquire("s", "run")
        run.inbox.admit(run.load("s"))
        attempts.append(run.attempt)
        run.release(failed=fails)
    assert attempts == [1, 2, 3, 1]


def test_an_interrupt_reaches_the_present_run_only(store, path, spawn):
    assert store.interrupt("s") is False
    with store.acquire("s", "first") as run:
        assert not run.interrupted
        assert hear(spawn(program("print(repo.interrupt('s'))"), path)) == "True"
        assert run.interrupted
        run.durable("s").append([assistant("It can still store what it has")])
    with store.acquire("s", "second") as run:
        assert not run.interrupted
