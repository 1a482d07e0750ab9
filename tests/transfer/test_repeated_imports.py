"""Importing a conversation that its program has since continued, rewound or compacted."""

from random import Random

import pytest

import tlstore
from tests.messages import user
from tests.transfer.programs import SESSION, ChatGPT, ClaudeCode, Codex, shape, stored_count
from tests.transfer.samples import exported, jsonl, lines_of, problems
from tlstore.model.codec import digest
from tlstore.transaction.access import Access
from tlstore.transfer.foreign import arranging, storing
from tlstore.transfer.foreign._fields import moment
from tlstore.transfer.foreign.conversation import Conversation
from tlstore.transfer.job import Job

PROGRAMS = [ClaudeCode, Codex, ChatGPT]


@pytest.fixture
def tiny_transactions(monkeypatch):
    monkeypatch.setattr(storing, "_STEP_BYTES", 1)
    monkeypatch.setattr(arranging, "BATCH_BYTES", 3000)


def history(program, seed, steps=12):
    source, random = program(), Random(seed)
    for _ in range(steps):
        source.step(random)
    return source


def once(load_files, source):
    with tlstore.open(":memory:") as fresh:
        assert problems(load_files(source.files(), fresh, "once")) == []
        return shape(fresh)


def assert_resumes(repo, source):
    assert repo.durable(SESSION).read_messages(repair=False) == source.context
    assert stored_count(repo) == len(source.said)
    assert repo.usage.totals().get("output_tokens", 0) == source.spent
    assert repo.check() == []


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("program", PROGRAMS)
def test_importing_at_any_moments_ends_as_importing_once(load_files, program, seed, request):
    if seed % 2:
        request.getfixturevalue("tiny_transactions")
    source, random, written = program(), Random(seed), 0
    with tlstore.open(":memory:") as repo:
        for _ in range(14):
            source.step(random)
            if program is ClaudeCode:  # also in the middle of a turn
                part = jsonl(source.lines[: random.randrange(written, written := len(source.lines)) + 1])
                assert problems(load_files({f"{SESSION}.jsonl": part}, repo)) == []
            if random.random() < 0.6:
                assert problems(load_files(source.files(), repo)) == []
                assert_resumes(repo, source)
        load_files(source.files(), repo)
        assert shape(repo) == once(load_files, source)
        before = exported(repo)
        assert load_files(source.files(), repo)[:4] == (0, 0, 1, 0)
        assert exported(repo) == before


@pytest.mark.parametrize("seed", range(4))
def test_a_switch_to_an_undone_line_resumes_as_it_did_then(load_files, target, seed):
    source, random, ends = ClaudeCode(), Random(seed), {}
    for _ in range(15):
        source.step(random, plain=True)
        ends[source.tip] = source.context
    load_files(source.files())
    chat = target.durable(SESSION)
    last_ids = [list(chat.transcript(line=one.entry_id, limit=1000))[-1].entry_id for one in chat.branches()]
    assert last_ids
    for id in [*last_ids, source.tip]:
        target.switch(SESSION, to=id)
        assert chat.read_messages(repair=False) == ends[id]
    assert target.check() == []


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("program", PROGRAMS)
def test_an_import_that_stops_after_any_transaction_is_finished_by_the_next(
    load_files, program, is_first, tiny_transactions, monkeypatch
):
    early, late, write = history(program, 3, 5), history(program, 3, 10), Access.write_once
    expected, left = once(load_files, late), [-1]

    def stopping(*arguments, **options):
        left[0] -= 1
        if left[0] == -1:
            raise KeyboardInterrupt
        return write(*arguments, **options)

    monkeypatch.setattr(Access, "write_once", stopping)
    for commits in range(1, 100):
        with tlstore.open(":memory:") as repo:
            if not is_first:
                load_files(early.files(), repo, "early")
            left[0] = commits
            try:
                load_files(late.files(), repo)
            except KeyboardInterrupt:
                assert repo.check() == []
            else:
                break
            assert problems(load_files(late.files(), repo)) == []
            assert shape(repo) == expected
    assert commits > 2


def after_first_write(monkeypatch, action):
    write, waiting = Access.write_once, [action]

    def writing(*arguments, **options):
        result = write(*arguments, **options)
        if waiting:
            waiting.pop()()
        return result

    monkeypatch.setattr(Access, "write_once", writing)


def test_two_imports_of_a_new_session_at_once_store_it_once(load_files, target, tiny_transactions, monkeypatch):
    source = history(ClaudeCode, 3, 10)
    after_first_write(monkeypatch, lambda: load_files(source.files(), folder="other"))
    assert load_files(source.files())[:4] == (0, 0, 1, 0)
    assert_resumes(target, source)


def test_a_session_that_takes_the_id_during_an_import_is_kept(load_files, target, tiny_transactions, monkeypatch):
    after_first_write(monkeypatch, lambda: target.durable(SESSION).append([user("Mine")]))
    assert load_files(two_turns().files())[:4] == (0, 0, 0, 1)
    assert target.durable(SESSION).read_messages() == [user("Mine")]
    assert target.check() == []


def test_a_removal_between_two_transactions_is_noticed(load_files, target, tiny_transactions, monkeypatch):
    source, stored = two_turns(), Job.stored
    load_files({name: raw.splitlines(True)[0] for name, raw in source.files().items()}, folder="start")
    source.rewind(1)
    source.turn()
    writes = [lambda: target.rewind(SESSION, before=source.active[1][0])]
    monkeypatch.setattr(Job, "stored", lambda *arguments: (stored(*arguments), writes and writes.pop()()))
    assert problems(load_files(source.files())) == []
    assert target.durable(SESSION).read_messages(repair=False) == [source.context[0], *source.context[2:]]
    assert [one.after for one in target.durable(SESSION).branches()] == [source.active[0][0]]
    assert target.check() == []


def import_as_0_1_0(repo, source):
    """Every message in file order, and every usage line."""
    is_claude = isinstance(source, ClaudeCode)
    flat = Conversation(Job(repo._access, None), "claude-code" if is_claude else "codex", SESSION, None)
    for entry in (entry for raw in source.files().values() for entry in lines_of(raw)):
        at, payload = moment(entry["timestamp"]), entry.get("payload", {})
        if "message" in entry:
            flat.add(entry["uuid"], entry["message"], at)
            if "usage" in entry["message"]:
                flat.count(entry["message"]["id"], None, entry["message"]["usage"], None)
        elif entry["type"] == "response_item":
            flat.add(f"{digest([entry['timestamp'], payload]).hex()[:24]}.1", payload, at)
        elif "info" in payload:
            flat.count(digest(payload["info"]).hex(), None, payload["info"]["last_token_usage"], None)
    flat.finish()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("program", [ClaudeCode, Codex])
def test_a_session_that_0_1_0_imported_is_put_right(load_files, target, program, seed):
    source = history(program, seed)
    import_as_0_1_0(target, source)
    assert problems(load_files(source.files())) == []
    assert_resumes(target, source)
    assert shape(target) == once(load_files, source)


def test_a_session_with_a_message_that_0_1_0_misfiled_is_reported(load_files, target):
    source = history(ClaudeCode, 1, 1)
    import_as_0_1_0(target, source)
    target.durable(SESSION).append([tlstore.Message(user("Carry out this plan"), id="of-the-next-session")])
    assert "delete that copy" in problems(load_files(source.files()))[0][1]


def two_turns():
    source = ClaudeCode()
    source.turn()
    source.turn()
    return source


def test_a_moved_message_keeps_its_scrub_and_its_notes(load_files, target):
    source = two_turns()
    load_files(source.files())
    chat, (id, body) = target.durable(SESSION), source.active[2]
    chat.annotate(id, {"rating": 1})
    target.scrub(body["content"])
    source.rewind(1)
    source.turn()
    assert problems(load_files(source.files())) == []
    (moved,) = [one for one in chat.transcript(line=id) if one.entry_id == id]
    assert moved.notes == {"rating": 1}
    assert body["content"].encode() not in exported(target)
    assert [hit.session_id for hit in target.search("answer", set_aside=True)].count(SESSION) == 3


def test_a_switch_or_a_deleted_branch_here_outlasts_a_repeat(load_files, target):
    source = two_turns()
    for _ in range(2):
        source.rewind(1)
        source.turn()
    load_files(source.files())
    first, second = target.durable(SESSION).branches()
    target.switch(SESSION, to=first.entry_id)
    target.rewind(SESSION, before=second.entry_id)
    before = exported(target)
    assert load_files(source.files())[:4] == (0, 0, 1, 0)
    assert exported(target) == before
    source.turn()
    assert load_files(source.files())[:4] == (0, 2, 1, 0)
    assert target.durable(SESSION).read_messages(repair=False) == source.context


@pytest.mark.parametrize("program", PROGRAMS)
def test_an_older_copy_changes_nothing(load_files, target, program):
    load_files(history(program, 2).files())
    before = exported(target)
    assert load_files(history(program, 2, 6).files(), folder="backup")[:4] == (0, 0, 1, 0)
    assert exported(target) == before


def test_a_session_that_was_continued_here_grows_but_is_not_rewound(load_files, target):
    source = two_turns()
    load_files(source.files())
    target.durable(SESSION).append([user("Mine")])
    source.turn()
    assert load_files(source.files())[:4] == (0, 2, 1, 0)
    before = exported(target)
    source.rewind(1)
    source.turn()
    assert "messages that this file lacks" in problems(load_files(source.files()))[0][1]
    assert exported(target) == before


@pytest.mark.parametrize("program", PROGRAMS)
def test_an_imported_tree_survives_an_export(load_files, load, target, program):
    source = history(program, 5)
    load_files(source.files())
    with tlstore.open(":memory:") as copy:
        assert problems(load(exported(target), copy)) == []
        assert load_files(source.files(), copy)[:4] == (0, 0, 1, 0)
        assert shape(copy) == shape(target)
