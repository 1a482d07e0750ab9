"""Branches and notes, where the state machine does not reach."""

import asyncio
import os
import random

import pytest

import tlstore
from tests.maintenance.files import sql, stored_bytes
from tests.messages import assistant, call, contents, result, user
from tlstore import transfer


@pytest.fixture
def ids(repo, chat):
    """A question, the reply that is set aside, and the reply that took its place."""
    question, old = chat.commit_turn("t1", [user("Hi"), assistant("zqold reply")]).entry_ids
    chat.annotate(old, {"why": "zqnote"})
    assert repo.branch("s", before=old) == 1
    return question, old, chat.commit_turn("t2", [assistant("new reply")], None).entry_ids[0]


def test_a_regenerated_reply_keeps_its_turn_notes_and_preview(repo, chat, ids):
    question, old, new = ids
    (branch,) = chat.branches()
    assert branch == (old, question, 1, branch.created_at, "zqold reply")
    assert (repo.list()[0].message_count, [message.id for message in chat.messages()]) == (2, [question, new])
    entry = chat.transcript(line=old)[-1]
    assert (entry.outcome, entry.notes, entry.alternatives) == ("success", {"why": "zqnote"}, [old, new])
    assert "zqnote" not in repr(chat.read_messages())


def test_switching_to_the_present_line_changes_nothing(repo, chat, ids):
    before = repo.list()
    repo.switch("s", to=ids[0])
    assert repo.list() == before


def test_another_body_under_a_set_aside_id_is_refused_and_a_retry_is_not(repo, chat):
    message = tlstore.Message(assistant("old"))
    chat.append([user("Hi"), message])
    repo.branch("s", before=message.id)
    assert not chat.append([message]).newly_committed
    session = repo.load("s")
    session.messages.append(message.replace(content="edited"))
    for add in (lambda: chat.append(session.messages[-1:]), lambda: repo.save(session)):
        with pytest.raises(tlstore.InvalidInput, match="pass a dict"):
            add()
    assert contents(chat.read_messages()) == ["Hi"]


def test_a_stale_edit_of_a_message_that_was_set_aside_is_a_lost_edit(repo, chat):
    ids = chat.append([user("Hi"), assistant("old")]).entry_ids
    stale = repo.load("s")
    repo.branch("s", before=ids[1])
    stale.messages[1] = stale.messages[1].replace(content="edited")
    assert [lost.path for lost in repo.save(stale).conflicts] == [("messages", ids[1])]
    assert chat.transcript(line=ids[1])[-1].content == "old"


def test_a_branch_clears_the_questions_of_its_calls_and_leaves_input_unread(repo, chat):
    ids = chat.append([user("Hi"), call("c")]).entry_ids
    repo.questions.ask("s", "q", "sure?", call_id="c")
    repo.inbox.deliver("s", user("later"), wake=False)
    epoch = repo.load("s").context_epoch
    repo.branch("s", before=ids[1])
    assert (repo.questions.pending("s"), len(repo.inbox.pending("s"))) == ([], 1)
    assert repo.load("s").context_epoch == epoch + 1
    assert repo.acquire_next("run") is None


def test_switching_back_to_a_result_clears_the_question_of_its_call(repo, chat):
    ids = chat.append([user("Hi"), call("c"), result("c")]).entry_ids
    repo.branch("s", before=ids[2])
    repo.questions.ask("s", "q", "again?", call_id="c")
    repo.switch("s", to=ids[2])
    assert repo.questions.pending("s") == []


def test_bad_arguments_are_named_and_write_nothing(repo, chat, ids):
    before = repo.list()
    refusals = [
        (tlstore.NotFound, lambda: repo.branch("s", before="nothing")),
        (tlstore.NotFound, lambda: repo.switch("absent", to=ids[1])),
        (tlstore.NotFound, lambda: chat.annotate("nothing", {})),
        (tlstore.NotFound, lambda: chat.transcript(ids[1])),
        (tlstore.Conflict, lambda: repo.branch("s", before=ids[1])),
        (tlstore.InvalidInput, lambda: repo.switch("s", to=None)),
        (tlstore.InvalidInput, lambda: chat.annotate(ids[0], ["rating"])),
        (tlstore.InvalidInput, lambda: chat.annotate(ids[0], {"big": "x" * 70_000})),
        (tlstore.InvalidInput, lambda: chat.transcript(ids[0], around=ids[0])),
        (tlstore.InvalidInput, lambda: chat.transcript(reveal="false")),
        (tlstore.InvalidInput, lambda: chat.transcript(reverse=None)),
        (tlstore.InvalidInput, lambda: chat.messages(reverse="yes")),
        (tlstore.InvalidInput, lambda: repo.update("s", lambda session: session.metadata.update(a=1), touch="no")),
    ]
    for kind, refused in refusals:
        with pytest.raises(kind):
            refused()
    assert repo.list() == before


def test_notes_need_no_lease_and_show_in_watch(repo, chat, ids):
    with repo.acquire("s", "run"):
        changes = repo.watch(timeout=0)
        assert chat.annotate(ids[2], {"rating": 1}) == {"rating": 1}
        assert [change.id for change in changes] == ["s"]


@pytest.mark.parametrize("how", ["delete", "erase", "scrub", "rewind"])
def test_removal_reaches_set_aside_messages_and_notes(repo, path, ids, how):
    if how == "rewind":
        repo.rewind("s", before=ids[0])
    if how == "scrub":
        assert [repo.scrub(word).residue for word in ("zqold", "zqnote")] == [None, None]
        assert not repo.durable("s").commit_turn("t1", [user("Hi"), assistant("zqold reply")]).newly_committed
        repo.switch("s", to=ids[1])
        assert contents(repo.durable("s").read_messages()) == ["Hi", "[REDACTED] reply"]
    else:
        assert (repo.erase("s") if how == "erase" else repo.delete("s" if how == "delete" else "no")).residue is None
    assert not any(word in stored_bytes(path) for word in (b"zqold", b"zqnote"))
    assert repo.check() == []


@pytest.mark.parametrize(
    "damage",
    ["set_aside SET after = 'gone'", "set_aside SET line = 7", "set_aside SET body = '{'", "notes SET value = 1"],
)
def test_check_notices_a_damaged_branch_or_note(repo, path, ids, damage):
    sql(path, f"UPDATE {damage}")
    assert {problem.session_id for problem in repo.check()} == {"s"}


def test_an_import_whose_policy_drops_the_fork_point_keeps_both_lines(repo, chat, tmp_path):
    thought = {"type": "reasoning", "id": "rs", "summary": []}
    ids = chat.append([user("Hi"), thought, assistant("old")]).entry_ids
    repo.branch("s", before=ids[2])
    (new,) = chat.append([assistant("new")]).entry_ids
    transfer.export(repo, file := tmp_path / "export.jsonl")
    with tlstore.open(":memory:", policy=tlstore.PersistencePolicy(keep_reasoning=False)) as strict:
        assert transfer.import_paths(strict, file).problems == 0
        assert [entry.alternatives for entry in strict.durable("s").transcript()] == [[], [ids[2], new]]
        assert strict.check() == []


def test_clear_session_removes_every_line(repo, chat, ids):
    openai = pytest.importorskip("tlstore.adapters.openai_agents")
    repo.branch("s", before=ids[0])
    asyncio.run(openai.TLStoreSession("s", repo).clear_session())
    assert (chat.branches(), chat.transcript(), repo.check()) == ([], [], [])


def test_ten_regenerates_of_a_long_chat_add_only_the_replies(path):
    chance = random.Random(1)
    with tlstore.open(path, durability="process") as repo:
        last = repo.durable("s").append([user(chance.randbytes(500).hex()) for _ in range(1000)]).entry_ids[-1]
    before = os.path.getsize(path)
    with tlstore.open(path, durability="process") as repo:
        for number in range(10):
            repo.branch("s", before=last)
            (last,) = repo.durable("s").commit_turn(f"t{number}", [assistant(chance.randbytes(500).hex())]).entry_ids
    assert os.path.getsize(path) - before <= 10 * 1000 + 4 * 4096


def test_scrub_drops_signed_reasoning_that_is_set_aside(repo, path, chat):
    thought = {
        "type": "reasoning",
        "id": "rs",
        "encrypted_content": "e30=",
        "summary": [{"type": "summary_text", "text": "zqsecret"}],
    }
    answer = {"type": "message", "id": "msg", "role": "assistant", "content": "Done"}
    ids = chat.commit_turn("t", [user("Hi"), thought, answer]).entry_ids
    repo.branch("s", before=ids[1])
    assert repo.scrub("zqsecret").residue is None
    assert b"zqsecret" not in stored_bytes(path)
    repo.switch("s", to=ids[2])
    assert chat.read_messages() == [user("Hi"), {"type": "message", "role": "assistant", "content": "Done"}]
    assert repo.check() == []


@pytest.mark.parametrize("table", ["messages", "set_aside"])
def test_changing_lines_never_makes_a_damaged_message_look_sound(repo, path, ids, table):
    sql(path, f"UPDATE {table} SET body = CAST(replace(body, 'reply', 'replx') AS BLOB)")
    with pytest.raises(tlstore.StorageError, match="is damaged"):
        repo.switch("s", to=ids[1])
    assert "checksum" in {problem.kind for problem in repo.check()}


def test_a_line_is_paged_with_the_archives_that_a_switch_gives_it(repo, chat):
    def archived(**line):
        return [entry.content for entry in chat.transcript(**line) if entry.archived]

    _, first = chat.append([user("Name a city"), assistant("Oslo")]).entry_ids
    repo.branch("s", before=first)
    (second,) = chat.append([assistant("Lima")]).entry_ids
    staged = (base := repo.load("s")).copy()
    staged.archive(second, tlstore.Message(user("A city was named")))
    repo.checkpoint_retrieval_window(base, staged)
    assert archived(line=first) == []
    repo.switch("s", to=first)
    assert archived(line=second) == ["Name a city", "Lima"]


def test_alternatives_made_within_one_clock_tick_keep_their_order(repo, chat, monkeypatch):
    chat.append([user("Name a city")])
    made = []
    monkeypatch.setattr("time.time", lambda: 1_800_000_000.0)
    for number in range(8):
        made += chat.append([assistant(str(number))]).entry_ids
        repo.branch("s", before=made[-1])
    entries = [chat.transcript(line=id)[-1] for id in made]
    assert len({entry.timestamp for entry in entries}) == 1
    assert entries[0].alternatives == made


def test_rewinding_a_set_aside_summary_unarchives_what_it_covered(repo, chat):
    turn = [user("Name a city"), assistant("Oslo")]
    _, reply = chat.append(turn).entry_ids
    staged, summary = (base := repo.load("s")).copy(), tlstore.Message(user("A city was named"))
    staged.archive(reply, summary)
    repo.checkpoint_retrieval_window(base, staged)
    repo.branch("s", before=reply)
    repo.rewind("s", before=summary.id)
    assert [entry.archived for entry in chat.transcript(line=reply)] == [False, False]
    repo.switch("s", to=reply)
    assert (chat.read_messages(), repo.check()) == (turn, [])
