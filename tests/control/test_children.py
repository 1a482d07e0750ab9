import itertools

import pytest

import tlstore
from tests.control.probes import hear, program, race, rows, woken
from tests.messages import call, contents, result, user
from tests.sql import traced


@pytest.mark.parametrize(
    ("policy", "statuses", "ends_after"),
    [
        ("all", ["error", "completed"], 2),
        ("any", ["cancelled", "completed"], 1),
        ("first_error", ["error", "completed"], 1),
        ("first_error", ["cancelled", "completed"], 2),
    ],
)
def test_a_wait_ends_when_its_policy_is_satisfied(store, policy, statuses, ends_after):
    assert store.children.wait("s", ["a", "b"], policy) is True
    for id, status in list(zip("ab", statuses, strict=True))[:ends_after]:
        assert store.load("s").child_wait.policy == policy
        assert woken(store) is None
        store.children.finish(id, status, user(f"{id} is done"))
    assert store.load("s").child_wait is None
    with store.acquire_next("worker") as run:
        assert len(run.inbox.admit(run.load("s"))) == ends_after
    assert woken(store) is None


@pytest.mark.parametrize(("moment", "report"), list(itertools.product(range(4), [True, False])))
def test_a_parent_never_sleeps_through_its_childs_finish(store, path, spawn, moment, report):
    def child_finishes(at):
        if at == moment:
            source = f"print(repo.children.finish('a', 'completed', user('42') if {report} else None))"
            assert hear(spawn(program(source), path)) == "True"

    with store.acquire("s", "first") as run:
        session = run.load("s")
        child_finishes(0)
        armed = run.children.wait("s", ["a"])
        assert armed == (moment > 0)
        child_finishes(1)
        session.status = "suspended"
        run.finalize(session)
        assert session.status == ("idle" if moment < 2 else "suspended")
        child_finishes(2)
    child_finishes(3)
    assert (store.load("s").status, store.load("s").child_wait) == ("idle", None)
    if armed or report:
        with store.acquire_next("second") as run:
            run.inbox.admit(run.load("s"))
    assert contents(store.load("s").messages) == ["42"] * report
    assert woken(store) is None


def test_a_parent_woken_during_its_run_is_not_completed(store):
    with store.acquire("s", "run") as run:
        session = run.load("s")
        session.status = "running"
        run.children.wait("s", ["a"])
        store.children.finish("a", "completed")
        run.finalize(session)
    assert session.status == "idle"


def test_a_finish_from_several_processes_reports_once(store, path, spawn):
    said = race(spawn, path, "print(repo.children.finish('a', 'completed', user('42')))")
    assert sorted(said) == ["False", "False", "False", "True"]
    assert len(store.inbox.pending("s")) == 1
    before = rows(path)
    with pytest.raises(tlstore.Conflict, match="already finished"):
        store.children.finish("a", "error")
    assert rows(path) == before
    assert store.children.outcomes("s") == {"a": "completed", "b": None}


def test_a_child_that_gets_new_work_can_be_waited_for_again(store):
    store.children.finish("a", "completed", user("first"))
    store.inbox.deliver("a", user("One more thing"))
    assert store.children.wait("s", ["a"]) is True
    assert store.children.finish("a", "error", user("second")) is True
    assert contents(store.inbox.admit(store.load("s"))) == ["first", "second"]


def test_a_wait_holds_its_call_open_until_the_result_is_stored(store):
    chat = store.durable("s")
    chat.append([user("Go"), call("c1")])
    store.children.wait("s", ["a"], call_id="c1")
    assert chat.read_messages() == [user("Go"), call("c1")]
    chat.append([result("c1")])
    assert store.load("s").child_wait is None


def test_a_deleted_child_counts_as_cancelled_even_if_its_id_is_reused(store):
    store.children.wait("s", ["a", "b"])
    store.delete("a")
    store.create("a")
    store.children.finish("b", "completed")
    assert woken(store) == "s"


def test_deleting_the_last_child_wakes_the_parent(store):
    store.children.wait("s", ["a"])
    store.delete("a")
    assert woken(store) == "s"


def test_a_run_keeps_the_wait_that_it_inherited_and_never_stores_it_again(store):
    store.children.wait("s", ["a"])
    with store.acquire("s", "run") as run:
        session = run.load("s")
        store.children.finish("a", "completed")
        run.inherited_child_wait.child_ids.clear()
        session.status = "suspended"
        run.checkpoint(session)
        run.finalize(session)
        assert run.inherited_child_wait.child_ids == ["a"]
    assert (session.child_wait, session.status) == (None, "idle")
    with store.acquire("s", "next") as run:
        assert run.inherited_child_wait is None


def test_a_cancelled_wait_wakes_nobody(store):
    store.children.wait("s", ["a"])
    assert [store.children.cancel_wait("s") for _ in range(2)] == [True, False]
    assert woken(store) is None


@pytest.mark.parametrize("policy", ["all", "first_error"])
@pytest.mark.parametrize("step", [1, -1])
def test_finishing_children_costs_as_many_statements_each_however_many_there_are(store, policy, step):
    def statements_each(count):
        parent, ids = str(count), [f"child {n} of {count}" for n in range(count)]
        with store.transaction():
            store.create(parent)
            for id in ids:
                store.create(id, parent_id=parent)
            store.children.wait(parent, ids, policy)
            with traced() as sql:
                for id in ids[::step]:
                    store.children.finish(id, "completed")
        assert woken(store) == parent
        return len(sql.statements) / count

    assert 0 < statements_each(200) < statements_each(20) + 2


def test_a_wait_does_not_end_while_a_child_that_had_finished_has_new_work(store):
    store.children.wait("s", ["a", "b"])
    store.children.finish("a", "completed")
    store.inbox.deliver("a", user("One more thing"))
    store.children.finish("b", "completed")
    assert store.load("s").child_wait is not None
    store.children.finish("a", "completed")
    assert store.load("s").child_wait is None
