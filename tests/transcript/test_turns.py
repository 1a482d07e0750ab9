"""Turns, appends and drafts."""

import json

import pytest

import tlstore
from tests.messages import assistant, contents, system, user
from tests.transcript.disk import pages_written
from tlstore import Conflict, InvalidInput, Message, SessionDeleted, TurnConflict, TurnOutcome

TURN = [user("Hi"), assistant("Hello")]


def test_a_retried_turn_returns_the_first_result_and_writes_nothing(path, chat):
    first = chat.commit_turn("t", TURN)
    assert first.newly_committed and len(first.entry_ids) == 2 and first.head == chat.session().head

    def retry():
        reordered = [dict(reversed(body.items())) for body in TURN]
        assert chat.commit_turn("t", reordered) == first._replace(newly_committed=False)
        for bodies, outcome in [([user("Hi")], "success"), (TURN[::-1], "success"), (TURN, "error")]:
            with pytest.raises(TurnConflict, match="'t' of session 's'"):
                chat.finalize_turn("t", bodies, outcome=TurnOutcome(outcome))

    assert pages_written(path, retry) == 0
    assert chat.get_turn("t") == (TurnOutcome.SUCCESS, TURN)
    assert chat.committed_turn_entry_ids("t") == first.entry_ids


@pytest.mark.parametrize("value", [True, 1.0, "1"])
def test_a_retry_is_compared_type_exactly(chat, value):
    chat.commit_turn("t", [{"n": 1, "x": float("nan")}])
    assert not chat.commit_turn("t", [{"n": 1, "x": float("nan")}]).newly_committed
    with pytest.raises(TurnConflict):
        chat.commit_turn("t", [{"n": value, "x": float("nan")}])


def test_a_retry_is_recognised_after_its_messages_were_edited_and_archived(repo, chat):
    ids = chat.commit_turn("t", TURN).entry_ids
    base = repo.update("s", lambda s: s.messages.__setitem__(0, s.messages[0].replace(content="edited")))
    staged = base.copy()
    staged.archive(through=ids[1])
    repo.checkpoint_retrieval_window(base, staged)
    assert chat.commit_turn("t", TURN)[:2] == (ids, False)
    assert chat.read_messages() == []


def race(spawn, path, count, source):
    prelude = "import sys, json, tlstore; chat = tlstore.open(sys.argv[1]).durable('s'); print(); input()\n"
    children = [spawn(prelude + source, path, number) for number in range(count)]
    for child in children:
        child.stdout.readline()
    for child in children:
        print(file=child.stdin, flush=True)
    outputs = [child.stdout.read() for child in children]
    assert [child.wait() for child in children] == [0] * count
    return outputs


def test_eight_processes_commit_one_turn_once(spawn, path, chat):
    results = [json.loads(line) for line in race(spawn, path, 8, f"print(json.dumps(chat.commit_turn('t', {TURN})))")]
    assert sum(new for _, new, _ in results) == 1
    assert all(ids == chat.committed_turn_entry_ids("t") for ids, _, _ in results)
    assert chat.read_messages() == TURN


def test_turns_of_two_processes_are_all_kept_and_never_interleave(spawn, path, chat):
    source = "for n in range(100): t = f'{sys.argv[2]}-{n}'; chat.commit_turn(t, [{'t': t, 'i': i} for i in range(3)])"
    race(spawn, path, 2, source)
    stored = chat.read_messages()
    turns = [body["t"] for body in stored[::3]]
    assert stored == [{"t": turn, "i": i} for turn in turns for i in range(3)]
    for writer in "01":
        assert [turn for turn in turns if turn[0] == writer] == [f"{writer}-{n}" for n in range(100)]


def test_a_turn_checks_lifetime_then_outcome_then_head(repo, chat):
    head = chat.session().head
    chat.commit_turn("t", TURN, expected_head=head)
    assert not chat.commit_turn("t", TURN, expected_head=head).newly_committed
    with pytest.raises(TurnConflict):
        chat.commit_turn("t", [], expected_head=head)
    for write in (
        lambda: chat.commit_turn("u", TURN, expected_head=head),
        lambda: chat.append(TURN, expected_head=head),
    ):
        with pytest.raises(Conflict, match="head") as caught:
            write()
        assert type(caught.value) is Conflict
    assert chat.get_turn("u") is None
    chat.delete()
    repo.create("s")
    for use in (lambda: chat.commit_turn("t", TURN), chat.read_messages, chat.session, chat.delete, chat.drafts):
        with pytest.raises(SessionDeleted):
            use()


def test_an_aborted_turn_cannot_commit_and_a_finished_one_cannot_abort(chat):
    head = chat.commit_turn("done", TURN).head
    for _ in range(2):
        chat.abort_turn("t", "stop")
    with pytest.raises(TurnConflict, match="aborted"):
        chat.commit_turn("t", TURN)
    with pytest.raises(TurnConflict):
        chat.abort_turn("done", "stop")
    assert (chat.get_turn("t"), chat.committed_turn_entry_ids("t"), chat.session().head) == (None, [], head)


@pytest.mark.parametrize("outcome", TurnOutcome)
def test_a_turn_without_messages_keeps_its_outcome(chat, outcome):
    assert chat.committed_turn_entry_ids("t") == []
    assert chat.finalize_turn("t", [], outcome=outcome).entry_ids == []
    assert len(chat.committed_turn_entry_ids("t")) == 1
    assert (chat.get_turn("t"), chat.transcript()) == ((outcome, []), [])


def test_a_turn_adopts_what_a_checkpoint_has_stored(repo, chat):
    session = chat.session()
    session.messages.append(user("Hi"))
    repo.checkpoint(session)
    turn = [session.messages[0], assistant("Hello")]
    assert chat.commit_turn("t", turn).entry_ids[0] == turn[0].id
    assert not chat.commit_turn("t", turn).newly_committed
    assert chat.read_messages() == chat.get_turn("t").messages == TURN


def test_append_skips_a_stored_id_and_pop_returns_the_last_message(chat):
    message = Message(user("a"), id="m")
    assert chat.append([message, message, {"id": "m"}, {"id": "m"}]).entry_ids[0] == "m"
    assert not chat.append([message]).newly_committed
    assert [chat.pop() for _ in range(4)] == [{"id": "m"}, {"id": "m"}, user("a"), None]
    assert not chat.append([message]).newly_committed


def test_a_bad_message_names_its_path_and_leaves_the_store_free(chat, elsewhere):
    with pytest.raises(InvalidInput, match=r"messages\[1\]"):
        chat.commit_turn("t", [user("good"), object()])
    elsewhere("assert repo.durable('s').commit_turn('t', [{'content': 'theirs'}]).newly_committed")
    assert contents(chat.read_messages()) == ["theirs"]


def test_drafts_survive_a_crash_until_their_turn_ends(chat, elsewhere):
    elsewhere(
        "import os",
        "for turn, text in ('a1', 'b2', 'a3', 'c4'): repo.durable('s').append_draft(turn, text)",
        "os._exit(0)",
    )
    assert list(chat.drafts().items()) == [("a", "13"), ("b", "2"), ("c", "4")]
    assert chat.read_messages() == []
    chat.commit_turn("a", TURN)
    chat.abort_turn("b", "stop")
    assert chat.drafts() == {"c": "4"}
    with pytest.raises(TurnConflict):
        chat.append_draft("a", "late")


def test_a_draft_chunk_costs_the_same_however_long_the_draft_is(path, chat):
    chat.append_draft("t", "x" * 1_000_000)
    assert pages_written(path, lambda: chat.append_draft("t", "more")) <= 6


def test_a_handle_describes_its_store(path, repo, chat):
    assert (chat.id, chat.uuid, chat.file_path) == ("s", repo.load("s").uuid, path.resolve())
    assert chat.capabilities().survives_power_loss
    with tlstore.open(":memory:") as memory:
        volatile = memory.durable("s")
        volatile.commit_turn("t", [system("rules"), *TURN])
        assert memory.fork("s", "copy").read_messages() == volatile.read_messages() == [system("rules"), *TURN]
        assert not volatile.capabilities().survives_process_crash


def test_a_readonly_repository_follows_writes_and_makes_none(path, chat):
    with tlstore.open(path, readonly=True) as reader:
        chat.commit_turn("t", TURN)
        view, session = reader.durable("s"), reader.load_or_create("s")
        assert view.read_messages() == TURN and not view.capabilities().writable
        for write in (view.pop, lambda: reader.save(session), lambda: reader.create("new")):
            with pytest.raises(tlstore.Unsupported, match="readonly"):
                write()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_turn_that_a_rewind_cut_lists_the_entries_that_are_left(repo, chat, checkpointed):
    turn = [tlstore.Message(user(text)) for text in "abc"]
    if checkpointed:
        chat.append(turn)
    ids = chat.commit_turn("t", turn).entry_ids
    repo.rewind("s", before=ids[2])
    assert (chat.committed_turn_entry_ids("t"), chat.get_turn("t"), repo.check()) == (ids[:2], None, [])
    chat.pop()
    assert (chat.committed_turn_entry_ids("t"), repo.check()) == (ids[:1], [])
    repo.rewind("s", before=ids[0])
    assert (chat.committed_turn_entry_ids("t"), repo.check()) == ([], [])
