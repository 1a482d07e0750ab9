import shutil
import struct

import pytest
from xxhash import xxh64_intdigest

import tlstore
from tests.maintenance.files import found, sql, stored_bytes
from tests.messages import assistant, contents, user

A = "WHERE id = 'a'"
DAMAGE = [
    ("schema", "DROP INDEX sessions_due"),
    ("schema", "DROP TABLE drafts"),
    ("schema", "ALTER TABLE state ADD COLUMN extra"),
    ("header", f"UPDATE sessions SET status = 'asleep' {A}"),
    ("header", f"UPDATE sessions SET last_position = NULL {A}"),
    ("counter", f"UPDATE sessions SET message_count = 99 {A}"),
    ("counter", f"UPDATE sessions SET archived_count = 0 {A}"),
    ("revision", f"UPDATE sessions SET head = revision + 1 {A}"),
    ("revision", "UPDATE sessions SET revision = 1000"),
    ("revision", "UPDATE sessions SET born = 1 WHERE id = 'b'"),
    ("revision", "UPDATE messages SET born = 1000"),
    ("revision", "UPDATE fields SET revision = 1000"),
    ("position", f"UPDATE sessions SET last_position = 1 {A}"),
    ("position", "INSERT INTO messages SELECT * FROM archive"),
    ("message_id", "DELETE FROM message_ids"),
    ("message_id", "INSERT INTO message_ids VALUES (1, 'ghost', 5, NULL)"),
    ("message_id", "UPDATE message_ids SET removed = 1000 WHERE removed"),
    ("edit", "UPDATE edits SET revision = 1000"),
    ("blob", "DELETE FROM blobs"),
    ("blob", "UPDATE blob_refs SET refs = 5"),
    ("blob", "INSERT INTO blobs (body) VALUES ('{}')"),
    ("checksum", "UPDATE blobs SET body = replace(body, 'long', 'lung')"),
    ("checksum", "UPDATE messages SET body = replace(body, 'walrus', 'walnus')"),
    ("checksum", "UPDATE archive SET body = replace(body, 'one', 'ono')"),
    ("checksum", "UPDATE messages SET id = '_' || substr(id, 2) WHERE body LIKE '%walrus%'"),
    ("checksum", "UPDATE messages SET created_at = created_at + 1e-6"),
    ("checksum", "UPDATE archive SET turn_id = 'u'"),
    ("checksum", "UPDATE archive SET turn_id = NULL"),
    ("checksum", "UPDATE messages SET summary = 0"),
    ("checksum", "UPDATE archive SET archived = 2"),
    ("checksum", "UPDATE messages SET at = at - 1 WHERE body LIKE '%walrus%'"),
    ("checksum", "UPDATE messages SET at = at + (1 << 32) WHERE body LIKE '%walrus%'"),
    ("checksum", "UPDATE messages SET checksum = NULL"),
    ("checksum", "UPDATE records SET value = x'fe'"),
    ("checksum", "UPDATE records SET sid = 2"),
    ("counter", "DELETE FROM messages WHERE body LIKE '%walrus%'"),
    ("archive", "UPDATE messages SET archived = 1"),
    ("archive", "DELETE FROM fields WHERE space = 'archives'"),
    ("archive", "UPDATE sessions SET context_epoch = 0"),
    ("turn", "UPDATE turns SET outcome = 'maybe'"),
    ("turn", "UPDATE turns SET entries = '{'"),
    ("turn", """UPDATE turns SET entries = '["ghost"]'"""),
    ("draft", "UPDATE sessions SET drafting = 0"),
    ("draft", "UPDATE drafts SET turn_id = 't'"),
    ("hold", "UPDATE sessions SET holds = 0"),
    ("field", "UPDATE fields SET value = '{}' WHERE space = 'questions'"),
    ("field", "UPDATE fields SET value = '7' WHERE key = 'tasks'"),
    ("inbox", "DELETE FROM inbox"),
    ("inbox", "UPDATE inbox SET body = NULL"),
    ("ready", "UPDATE sessions SET ready_at = NULL"),
    ("ready", f"UPDATE sessions SET ready_at = 1 {A}"),
    ("ready", "UPDATE sessions SET due_at = NULL"),
    ("ready", "UPDATE sessions SET run_id = 'run' WHERE id = 'b'"),
    ("parent", "UPDATE sessions SET parent_id = 'nobody' WHERE id = 'child'"),
    ("parent", "UPDATE sessions SET root_id = 'a' WHERE id = 'b'"),
    ("orphan", "DELETE FROM sessions WHERE id = 'b'"),
    ("orphan", "UPDATE records SET sid = 99"),
    ("orphan", "UPDATE usage SET sid = 2"),
    ("json", "UPDATE archive SET body = '[]'"),
    ("json", "UPDATE fields SET value = '{' WHERE space = 'metadata'"),
    ("json", "UPDATE inbox SET body = x'ff'"),
    ("json", "UPDATE usage SET record = '1'"),
    ("json", "UPDATE state SET value = ''"),
]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A closed store with rows in every table."""
    path = tmp_path_factory.mktemp("sound") / "store.db"
    with tlstore.open(path, durability="process") as repo:
        repo.create("a", metadata={"k": 1})
        chat = repo.durable("a")
        chat.commit_turn("t", [user("one"), assistant("two"), tlstore.Message(user("long " * 1000), id="mine")])
        chat.append([assistant("popped")])
        chat.pop()
        session = repo.load("a")
        staged = session.copy()
        staged.archive(through=session.messages[1].id, summary="recap")
        repo.checkpoint_retrieval_window(session, staged)
        chat.append_draft("open", "dra")
        repo.questions.ask("a", "q", "ok?", deadline=4e9)
        repo.tasks.set("a", [], 1)
        repo.usage.append("a", {"tokens": 1})
        repo.records.put("a", "graph", {"k": b"\xff"})
        repo.state.set("app", "k", 1)
        repo.durable("b").append([user("walrus")])
        repo.inbox.deliver("b", user("wake"))
        repo.create("child", parent_id="a")
        repo.fork("a", "cut", before="mine")
        assert repo.check() == []
    return path


@pytest.mark.parametrize(("kind", "damage"), DAMAGE)
def test_each_broken_invariant_is_reported_and_left_as_it_is(sound, path, kind, damage):
    shutil.copy(sound, path)
    sql(path, damage)
    before = path.read_bytes()
    with tlstore.open(path) as repo:
        assert kind in {problem.kind for problem in repo.check()}
    assert path.read_bytes() == before


@pytest.mark.parametrize("table", ["messages", "sessions", "fields", "sessions_by_parent"])
def test_an_overwritten_page_is_reported(sound, path, table):
    shutil.copy(sound, path)
    ((page,),) = sql(path, f"SELECT rootpage FROM sqlite_schema WHERE name = '{table}'")
    with open(path, "r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xab" * 4096)
    with tlstore.open(path) as repo:
        assert "integrity" in {problem.kind for problem in repo.check()}


def test_a_damaged_message_is_named_and_harms_nothing_else(repo, path):
    ids = repo.durable("a").append([user("fine"), user("broken")]).entry_ids
    repo.durable("b").append([user("fine")])
    sql(path, "UPDATE messages SET body = '{\"role' WHERE body LIKE '%broken%'")
    with tlstore.open(path) as fresh:
        with pytest.raises(tlstore.StorageError, match=ids[1]):
            fresh.load("a")
        assert contents(fresh.load("b").messages) == ["fine"]
        assert [summary.message_count for summary in fresh.list()] == [1, 2]
        assert sorted(found(fresh, "fine")) == ["a", "b"]
        (problem,) = fresh.check()
    assert (problem.kind, problem.session_id) == ("json", "a")
    assert ids[1] in problem.detail
    assert b'{"role' in stored_bytes(path)


def test_checksums_are_those_that_the_format_page_defines(repo, path):
    chat = repo.durable("a")
    chat.append([user("x" * length) for length in (*range(70), 5000)])
    chat.commit_turn("té", [tlstore.Message(user("项目"), id="né")])
    session = repo.load("a")
    staged = session.copy()
    staged.archive(through=session.messages[1].id, summary="recap")
    repo.checkpoint_retrieval_window(session, staged)
    repo.fork("a", "b")
    repo.records.put("b", "space", {"key": b"\0value"})
    prime, body = 2**31 - 1, "CAST(coalesce(body, (SELECT body FROM blobs)) AS BLOB)"
    rows = sql(path, f"SELECT at, id, created_at, turn_id, archived, summary, {body}, checksum FROM history")
    assert len(rows) == 2 * 73
    for at, id, created_at, turn_id, archived, summary, raw, checksum in rows:
        state = int.from_bytes(struct.pack(">d", created_at)) + summary
        for part in (raw, id.encode(), *([] if turn_id is None else [turn_id.encode()])):
            state = xxh64_intdigest(part, state)
        assert checksum == (state + (at >> 32) * 0x4F1BBCDD + at % 2**32 + archived * 0x2545F491) % prime
    expected = xxh64_intdigest(b"key", xxh64_intdigest(b"space", xxh64_intdigest(b"\0value", 2))) % prime
    assert sql(path, "SELECT checksum FROM records") == [(expected,)]


def test_a_changed_message_is_still_reported_after_it_is_moved_archived_forked_or_scrubbed(repo, path):
    ids = repo.durable("a").append([user("first"), user("walrus zebra"), user("last")]).entry_ids
    sql(path, "UPDATE messages SET body = replace(body, 'walrus', 'walnus')")
    session = repo.load("a")
    session.messages[1:1] = [user(f"in {number}") for number in range(100)]
    repo.save(session)
    staged = session.copy()
    staged.archive(through=ids[1], summary="recap")
    repo.checkpoint_retrieval_window(session, staged)
    repo.fork("a", "b")
    assert repo.scrub("zebra").values == 2
    detail = f"message {ids[1]!r} does not match its checksum"
    assert repo.check() == [("checksum", "a", detail), ("checksum", "b", detail)]


def test_check_finds_nothing_while_another_process_writes(repo, path, spawn):
    source = """
        import sys, tlstore
        from tests.maintenance.files import churn
        with tlstore.open(sys.argv[1], durability="process") as repo:
            for seed in range(4):
                churn(repo, seed, sessions=3, steps=60)
                repo.search("anything")
                repo.prune(keep_last=0)
    """
    writer = spawn(source, path)
    while writer.poll() is None:
        assert repo.check() == []
    assert writer.returncode == 0


def test_check_reports_progress(sound):
    steps = []
    with tlstore.open(sound, readonly=True) as repo:
        assert repo.check(progress=lambda *step: steps.append(step)) == []
    assert steps == [(1, 4), (2, 4), (3, 4), (4, 4)]
