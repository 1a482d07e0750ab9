import pytest

import tlstore
from tests.control.probes import race, rows, run_until_killed, woken
from tests.messages import assistant, call, contents, result, user


def test_the_same_delivery_returns_the_original_receipt_for_ever(store, path):
    receipt = store.inbox.deliver("s", user("Hi"), message_id="m")
    for step in (lambda: None, lambda: store.inbox.admit(store.load("s")), lambda: store.rewind("s", before="m")):
        step()
        before = rows(path)
        assert store.inbox.deliver("s", {"content": "Hi", "role": "user"}, message_id="m") == receipt
        with pytest.raises(tlstore.Conflict, match="other content"):
            store.inbox.deliver("s", user("Bye"), message_id="m")
        assert rows(path) == before


def test_input_delivered_and_admitted_by_racing_processes_is_stored_once(store, path, spawn):
    source = """
        session = repo.load("s")
        repo.inbox.deliver("s", user("Hi"), message_id="m")
        print(len(repo.inbox.admit(session)))
    """
    assert sorted(race(spawn, path, source)) == ["0", "0", "0", "1"]
    assert contents(store.load("s").messages) == ["Hi"]


def test_admit_checkpoints_then_appends_oldest_first_under_the_delivered_ids(store):
    session = store.load("s")
    store.inbox.deliver("s", user("one"), message_id="z", wake=False)
    store.inbox.deliver("s", tlstore.Message(user("two"), id="a"))
    assert [(item.message.text, item.wake) for item in store.inbox.pending("s")] == [("one", False), ("two", True)]
    session.messages.append(assistant("unsaved"))
    assert [message.id for message in store.inbox.admit(session)] == ["z", "a"]
    assert contents(session.messages) == contents(store.load("s").messages) == ["unsaved", "one", "two"]
    assert store.inbox.admit(session) == store.inbox.pending("s") == []


def test_input_whose_id_names_another_message_is_still_admitted(store):
    store.durable("s").append([tlstore.Message(user("stored"), id="m")])
    store.inbox.deliver("s", user("new"), message_id="m")
    store.inbox.admit(store.load("s"))
    assert contents(store.load("s").messages) == ["stored", "new"]


def test_admit_through_a_control_plane_snapshot_keeps_the_history(store):
    store.durable("s").append([user("old")])
    store.inbox.deliver("s", user("new"))
    session = store.load_control_plane("s")
    assert contents(store.inbox.admit(session)) == ["new"]
    store.save(session)
    assert contents(store.load("s").messages) == ["old", "new"]


def test_admit_waits_while_a_tool_call_is_open(store):
    with store.acquire("s", "run") as run:
        session = run.load("s")
        session.messages += [user("Go"), call("c1")]
        store.inbox.deliver("s", user("Wait"))
        assert run.inbox.admit(session) == []
        session.messages.append(result("c1"))
        run.inbox.admit(session)
    assert contents(store.load("s").messages) == ["Go", None, "ok", "Wait"]


def test_a_rolled_back_admit_leaves_the_input_pending_and_the_snapshot_as_it_was(store):
    session = store.load("s")
    store.inbox.deliver("s", user("Hi"))
    with pytest.raises(KeyError), store.transaction():
        store.inbox.admit(session)
        raise KeyError
    assert session.messages == []
    assert contents(store.inbox.admit(session)) == ["Hi"]


DEATHS = {
    "before admit": "die()",
    "inside admit": "tlstore.storage.tables.inbox.settle = lambda *_: die(); run.inbox.admit(session)",
    "after admit": "run.inbox.admit(session); die()",
    "in a tool call": "run.inbox.admit(session); session.messages.append(call('c')); run.checkpoint(session); die()",
}


@pytest.mark.parametrize("death", DEATHS)
def test_input_survives_a_worker_that_dies_around_admit(store, path, spawn, death):
    store.inbox.deliver("s", user("Hi"), message_id="m")
    run_until_killed(spawn, path, f"run = repo.acquire_next('w', ttl=0.1); session = run.load('s')\n{DEATHS[death]}")
    with store.acquire_next("heir", wait=30) as run:
        assert (run.id, run.attempt) == ("s", 2)
        store.inbox.deliver("s", user("Anyone?"))
        session = run.load("s")
        run.inbox.admit(session)
    assert [message.text for message in session.messages if message.role == "user"] == ["Hi", "Anyone?"]
    assert woken(store) is None


def test_cancelled_input_is_never_admitted_and_wakes_nobody(store):
    receipt = store.inbox.deliver("s", user("Oops"), message_id="m")
    assert [store.inbox.cancel("s", receipt), store.inbox.cancel("s", "m")] == [True, False]
    assert store.inbox.deliver("s", user("Oops"), message_id="m") == receipt
    assert store.inbox.admit(store.load("s")) == []
    assert woken(store) is None


def test_admitted_input_cannot_be_cancelled(store):
    receipt = store.inbox.deliver("s", user("Hi"))
    store.inbox.admit(store.load("s"))
    assert store.inbox.cancel("s", receipt) is False


def test_a_full_inbox_refuses_new_input_but_not_a_retry_or_a_childs_report(store):
    with store.transaction():
        receipts = [store.inbox.deliver("s", user("Hi"), message_id=str(n)) for n in range(1024)]
    with pytest.raises(tlstore.InvalidInput, match="1,024"):
        store.inbox.deliver("s", user("Hi"))
    assert store.inbox.deliver("s", user("Hi"), message_id="0") == receipts[0]
    store.children.finish("a", "completed", user("42"))
    assert len(store.inbox.admit(store.load("s"))) == 1025
    assert store.inbox.deliver("s", user("Hi")).sequence == 1026


@pytest.mark.parametrize(("wake", "status"), [(True, "idle"), (False, "completed")])
def test_a_session_with_unread_waking_input_is_not_completed(store, wake, status):
    session = store.load("s")
    session.status = "completed"
    store.inbox.deliver("s", user("Hi"), wake=wake)
    store.finalize(session)
    assert store.load("s").status == status


LANGCHAIN_CALL = {"type": "ai", "content": "", "tool_calls": [{"id": "c", "name": "f", "args": {}}]}
ADK_CALL = {"author": "a", "content": {"role": "model", "parts": [{"function_call": {"id": "c", "name": "f"}}]}}


@pytest.mark.parametrize("open_call", [LANGCHAIN_CALL, ADK_CALL], ids=["LangChain", "ADK"])
def test_input_waits_behind_a_frameworks_open_call(store, open_call):
    store.durable("s").append([open_call])
    store.inbox.deliver("s", user("Hi"))
    assert store.inbox.admit(store.load("s")) == []
