import time

import pytest

import tlstore
from tests.control.probes import race, rows, run_until_killed, woken
from tests.messages import call, contents, result, user
from tlstore import transfer


@pytest.fixture
def asked(store):
    store.durable("s").append([user("Deploy"), call("c1", "deploy")])
    assert store.questions.ask("s", "q", {"text": "May I?"}, call_id="c1") is True
    return store


def test_pending_with_no_id_lists_every_sessions_questions_oldest_first(store):
    asked = [("b", "q1"), ("s", "q1"), ("a", "q2"), ("b", "q0"), ("s", "q3")]
    assert store.questions.pending() == []
    for id, question_id in asked:
        store.questions.ask(id, question_id, "May I?")
    store.questions.answer("b", "q1", "yes")
    store.questions.cancel("s", "q3")
    store.delete("a")
    found = store.questions.pending()
    assert [(each.session_id, each.id) for each in found] == [("b", "q1"), ("s", "q1"), ("b", "q0")]
    assert found[::2] == store.questions.pending("b") == store.load("b").questions
    assert tlstore.Session.from_dict(store.load("b").to_dict()).questions == found[::2]


def test_a_retried_question_is_stored_once_and_another_under_its_id_conflicts(asked, path):
    before = rows(path)
    assert asked.questions.ask("s", "q", {"text": "May I?"}, call_id="c1") is False
    with pytest.raises(tlstore.Conflict):
        asked.questions.ask("s", "q", {"text": "Other"}, call_id="c1")
    assert rows(path) == before


def test_several_questions_are_pending_oldest_first(asked):
    asked.questions.ask("s", "another", "Which region?")
    assert [question.id for question in asked.questions.pending("s")] == ["q", "another"]
    assert asked.load("s").questions == asked.questions.pending("s")


def test_of_racing_answers_one_wins(asked, path, spawn):
    said = race(spawn, path, "print(repo.questions.answer('s', 'q', me))")
    assert sorted(said) == ["False", "False", "False", "True"]
    assert asked.questions.claim("s", "q") == str(said.index("True"))


def test_of_racing_claims_one_gets_the_answer(asked, path, spawn):
    asked.questions.answer("s", "q", "yes")
    assert sorted(race(spawn, path, "print(repo.questions.claim('s', 'q'))")) == ["None", "None", "None", "yes"]


def test_an_answer_wakes_the_session_and_touches_no_transcript(asked):
    head = asked.load("s").head
    assert asked.questions.claim("s", "q") is None
    assert woken(asked) is None
    asked.questions.answer("s", "q", False)
    assert asked.load("s").head == head
    with asked.acquire_next("worker") as run:
        assert run.questions.claim("s", "q") is False
    assert woken(asked) is None


def test_a_call_is_held_open_until_its_answer_is_claimed(asked):
    stored = [user("Deploy"), call("c1", "deploy")]
    assert asked.durable("s").read_messages() == stored
    asked.questions.answer("s", "q", "yes")
    assert asked.durable("s").read_messages() == stored


def test_a_call_claimed_by_a_worker_that_died_is_not_run_again(asked, path, spawn):
    asked.questions.answer("s", "q", "yes")
    source = """
        run = repo.acquire_next("doomed", ttl=0.1)
        assert run.questions.claim("s", "q") == "yes"
        die()
    """
    run_until_killed(spawn, path, source)
    with asked.acquire_next("heir", wait=30) as run:
        assert run.questions.claim("s", "q") is None
        assert run.questions.answer("s", "q", "yes") is False
        closing = run.durable("s").read_messages()[-1]
        assert closing["tool_call_id"] == "c1"
        assert "unknown" in closing["content"]
        assert run.load("s").read_messages()[-1] == closing
    assert asked.questions.pending("s") == []
    assert woken(asked) is None


@pytest.mark.parametrize("way", ["turn", "append", "save"])
def test_storing_the_result_clears_the_question_for_good(asked, way):
    asked.questions.answer("s", "q", "yes")
    if way == "turn":
        asked.durable("s").commit_turn("t", [result("c1")])
    elif way == "append":
        asked.durable("s").append([result("c1")])
    else:
        assert asked.update("s", lambda session: session.messages.append(result("c1"))).questions == []
    assert asked.questions.ask("s", "q", {"text": "May I?"}, call_id="c1") is False
    assert asked.questions.claim("s", "q") is None
    assert asked.questions.pending("s") == []
    assert woken(asked) is None


def test_a_reused_call_id_needs_a_new_approval(asked):
    asked.questions.answer("s", "q", "yes")
    asked.durable("s").append([result("c1"), call("c1", "deploy")])
    assert asked.questions.ask("s", "q", {"text": "May I?"}, call_id="c1") is True
    assert asked.questions.claim("s", "q") is None


def test_only_the_parent_answers_a_childs_question_and_only_in_time(store, path, skip_ahead):
    for id in ("early", "late"):
        store.questions.ask("a", id, "May I?", to_parent=True, deadline=time.time() + 100)
    before = rows(path)
    for by in (None, "a", "b"):
        with pytest.raises(tlstore.Conflict, match="only its parent"):
            store.questions.answer("a", "early", "yes", by=by)
    assert rows(path) == before
    assert store.questions.answer("a", "early", "yes", by="s") is True
    skip_ahead(200)
    with pytest.raises(tlstore.Conflict, match="deadline"):
        store.questions.answer("a", "late", "yes", by="s")
    assert store.questions.claim("a", "early") == "yes"


def test_a_cancelled_question_cannot_be_answered_and_releases_its_call(asked):
    assert [asked.questions.cancel("s", "q") for _ in range(2)] == [True, False]
    assert asked.questions.answer("s", "q", "yes") is False
    assert "unknown" in contents(asked.durable("s").read_messages())[-1]


def test_a_session_is_suspended_only_while_a_question_remains(asked):
    session = asked.load("s")
    session.status = "running"
    asked.finalize(session)
    assert session.status == "suspended"
    asked.questions.cancel("s", "q")
    asked.finalize(session)
    assert session.status == "idle"


def replace_the_call(store, message):
    store.update("s", lambda session: session.messages.__setitem__(-1, message))


def pop_and_append(store, message):
    store.durable("s").pop()
    store.durable("s").append([message])


@pytest.mark.parametrize("swap", [replace_the_call, pop_and_append])
def test_the_approval_of_a_removed_call_does_not_pass_to_one_that_reuses_its_id(asked, swap):
    asked.questions.answer("s", "q", "yes")
    swap(asked, call("c1", "drop_database"))
    assert asked.questions.claim("s", "q") is None
    assert asked.questions.ask("s", "q", {"text": "May I?"}, call_id="c1") is True


def test_a_question_outlives_changes_that_leave_its_call_open(store):
    store.durable("s").append([call("c1"), result("c1"), user("Again"), call("c1")])
    store.questions.ask("s", "q", "May I?", call_id="c1")
    store.update("s", lambda session: session.messages.__delitem__(slice(2)))
    replace_the_call(store, call("c1"))
    assert [question.id for question in store.questions.pending("s")] == ["q"]


def ask_again(store, name):
    """Finish the open call, and ask about another with the same call id and question id."""
    store.durable("s").append([result("c1"), call("c1", name)])
    assert [store.questions.ask("s", "q", name, call_id="c1") for _ in range(2)] == [True, False]
    (question,) = store.questions.pending("s")
    return question


def test_a_retried_answer_or_cancel_never_reaches_a_question_that_reuses_its_id(asked, path):
    earlier = ["q"]
    asked.questions.answer("s", "q", "yes")
    for name in ("ls", "rm", "rm"):
        question, before = ask_again(asked, name), rows(path)
        with pytest.raises(tlstore.Conflict, match=question.id):
            asked.questions.answer("s", "q", "yes")
        with pytest.raises(tlstore.Conflict, match=question.id):
            asked.questions.cancel("s", "q")
        assert not any(asked.questions.answer("s", id, "yes") for id in earlier[1:])
        assert asked.questions.claim("s", "q") is None
        assert rows(path) == before
        assert asked.questions.answer("s", question.id, name)
        assert [asked.questions.claim("s", id) for id in ("q", question.id)] == [name, None]
        earlier.append(question.id)
    assert earlier == ["q", "q#2", "q#3", "q#4"]


def test_a_late_retry_of_any_earlier_ask_stores_nothing(asked, path):
    ask_again(asked, "ls")
    asked.durable("s").append([result("c1")])
    before = rows(path)
    assert not any(asked.questions.ask("s", "q", payload, call_id="c1") for payload in ({"text": "May I?"}, "ls"))
    assert asked.questions.answer("s", "q", "yes") is False
    assert rows(path) == before


def test_a_reused_id_does_not_take_the_id_of_another_question(store):
    for id, payload in [("q#2", "Other"), ("q", "First")]:
        store.questions.ask("s", id, payload)
    store.questions.cancel("s", "q")
    store.questions.ask("s", "q", "Second")
    assert [question[:2] for question in store.questions.pending("s")] == [("q#2", "Other"), ("q#3", "Second")]


def test_an_export_remembers_which_ids_were_reused(asked, tmp_path):
    question = ask_again(asked, "rm")
    transfer.export(asked, tmp_path / "all.jsonl")
    with tlstore.open(":memory:") as copy:
        transfer.import_paths(copy, tmp_path / "all.jsonl")
        with pytest.raises(tlstore.Conflict):
            copy.questions.answer("s", "q", "yes")
        assert copy.questions.answer("s", question.id, "no")
        assert (copy.questions.claim("s", "q"), copy.check()) == ("no", [])
