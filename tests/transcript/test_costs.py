"""The cache is never stale, and a read or a write costs what changed."""

import gc
import tracemalloc

import apsw
import pytest

import tlstore
from tests.messages import assistant, call, contents, result, user
from tests.sql import traced
from tests.transcript.disk import pages_written

# Once in each stored message, so its count in the fetched rows is the number of messages read.
ROLE = '"role"'


def filler(count):
    return [user(f"message {n} " * 10) for n in range(count)]


def test_the_cache_follows_another_process_and_fetches_only_what_changed(repo, chat, elsewhere):
    chat.append(filler(500))
    repo.load("s").messages.clear()
    chat.read_messages()
    elsewhere(
        "s = repo.load('s'); s.messages[0] = s.messages[0].replace(content='edited'); del s.messages[250]",
        "s.messages.append({'role': 'user', 'content': 'new'}); s.metadata['k'] = 1; repo.save(s)",
    )
    with traced() as sql:
        session, bodies = repo.load("s"), chat.read_messages()
    assert sql.fetched(ROLE) == 4
    assert session == repo.load("s", cached=False) and session.metadata == {"k": 1}
    assert contents(bodies) == contents(session.messages) and contents(bodies)[::499] == ["edited", "new"]


def test_the_control_plane_and_a_write_read_no_history_and_a_listing_only_its_preview(repo, other, chat):
    chat.append(filler(100))
    session = chat.session()
    with traced() as sql:
        plane = other.load_control_plane("s")
        plane.title = "T"
        other.save_control_plane(plane)
        session.messages.append(user("new"))
        other.checkpoint(session)
        other.durable("s").commit_turn("t", filler(2))
        assert sql.fetched(ROLE) == 0
        assert other.list()[0].message_count == 103
        assert sql.fetched(ROLE) == 1
        other.load("s")
        assert sql.fetched(ROLE) == 1 + 103


def test_statements_and_rows_per_call_do_not_grow_with_the_conversation(repo):
    def costs(id, length):
        chat = repo.durable(id)
        chat.append(filler(length))
        session = chat.session()
        session.messages.append(user("more"))
        chat.read_messages()
        for work in (lambda: repo.checkpoint(session), lambda: chat.commit_turn("t", filler(2)), chat.read_messages):
            with traced() as sql:
                work()
            yield len(sql.statements), len(sql.rows)

    short, long = list(costs("short", 10)), list(costs("long", 2000))
    assert short == long and short[0][0] > 0


def test_the_cache_stays_within_its_bytes(path, repo):
    with repo.transaction():
        for n in range(40):
            repo.durable(str(n)).append([user(f"{n} {i} " + "x" * 1000) for i in range(100)])

    def held(cache_bytes):
        with tlstore.open(path, cache_bytes=cache_bytes) as reader:
            tracemalloc.start()
            try:
                for n in range(40):
                    assert len(reader.load(str(n)).messages) == len(reader.durable(str(n)).read_messages()) == 100
                gc.collect()
                return tracemalloc.get_traced_memory()[0]
            finally:
                tracemalloc.stop()

    assert held(0) < 200_000 and held(1_000_000) < 1_200_000 and held(100_000_000) > 8_000_000


def test_pages_per_commit_do_not_grow_with_the_conversation(path, repo):
    def typical_pages(id, length):
        chat = repo.durable(id)
        chat.append(filler(length))
        session = chat.session()

        def checkpoint():
            session.messages.append(user("more"))
            repo.checkpoint(session)

        def edit():
            session.messages[3] = session.messages[3].replace(content=str(session.revision))
            repo.save(session)

        writes = (lambda: chat.commit_turn(str(repo.list()[0].revision), filler(2)), checkpoint, edit)
        return [sorted(pages_written(path, write) for _ in range(5))[2] for write in writes]

    short, long = typical_pages("short", 10), typical_pages("long", 10_000)
    assert all(0 < many <= few + 1 <= 8 for few, many in zip(short, long, strict=True)), (short, long)


def test_a_large_metadata_key_is_not_rewritten_with_a_small_one(path, repo):
    session = repo.create("s", metadata={"large": "x" * 2_000_000, "small": 0})
    session.metadata["small"] = 1
    assert 0 < pages_written(path, lambda: repo.save(session)) <= 5


def test_a_large_body_is_shared_by_forks_and_outlives_the_original(path, repo, chat):
    image = user("x" * 2_000_000)
    chat.append([image])
    assert pages_written(path, lambda: (repo.fork("s", "fork"), chat.append([image]))) < 30
    chat.delete()
    assert repo.durable("fork").read_messages() == [image]


def test_a_read_after_this_repositorys_own_turn_fetches_nothing(repo, chat):
    chat.append(filler(3))
    chat.read_messages()
    odd = {"role": "user", "content": "x" * 100_000, "n": 2**70, "pair": (1, 2)}
    chat.commit_turn("t", [odd])
    odd["content"] = "changed afterwards"
    with traced() as sql:
        assert chat.read_messages()[3:] == [{"role": "user", "content": "x" * 100_000, "n": 2**70, "pair": [1, 2]}]
    assert sql.fetched(ROLE) == 0


def test_the_cache_grows_only_by_what_was_committed_next(repo, other, chat):
    chat.append([user("first")])
    chat.read_messages()
    with repo.transaction():
        with pytest.raises(KeyError), repo.transaction():
            chat.append([user("undone")])
            raise KeyError
        chat.append([user("kept")])
    other.durable("s").append([user("foreign")])
    chat.append([user("last")])
    assert contents(chat.read_messages()) == ["first", "kept", "foreign", "last"]


RUNS = {
    "chat": [call("c"), result("c")],
    "anthropic": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "ok"}]},
    ],
    "gemini": [
        {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {}}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {}}}]},
    ],
    "hosted tools": [{"type": "reasoning", "summary": []}, {"type": "web_search_call", "id": "w"}],
    "monologue": [assistant("thinking"), assistant("aloud")],
}


@pytest.mark.parametrize("run", RUNS)
def test_admitting_input_reads_only_the_end_of_a_long_run(repo, chat, run):
    chat.append([user("go"), *[body | {"in_run": True} for body in RUNS[run]] * 1000])
    session = chat.session()
    repo.inbox.deliver("s", user("stop"))
    with traced() as sql:
        assert contents(repo.inbox.admit(session)) == ["stop"]
    assert sql.fetched("in_run") <= (4 if run in ("chat", "anthropic", "gemini") else 256)


def archive_the_first(repo, base):
    staged = base.copy()
    staged.archive(through=base.messages[0].id, summary="summary")
    repo.checkpoint_retrieval_window(base, staged)


def archive_an_unsaved_one(repo, base):
    staged = base.copy()
    staged.archive(through=base.messages[-1].id)
    repo.checkpoint_retrieval_window(base, staged)
    base.messages.append(user("unsaved"))
    staged = base.copy()
    staged.archive(through=staged.messages[-1].id, summary="summary")
    repo.checkpoint_retrieval_window(base, staged)


def edit_the_first(repo, base):
    base.messages[0] = base.messages[0].replace(content="edited")
    repo.save(base)


@pytest.mark.parametrize("change", [archive_the_first, archive_an_unsaved_one, edit_the_first])
def test_changing_one_message_builds_nothing_the_size_of_the_history_under_the_lock(repo, chat, change):
    chat.append(filler(10_000))
    peaks = []

    def measure_each_write(sql):
        if sql == "BEGIN IMMEDIATE":
            tracemalloc.start()
        elif sql in ("COMMIT", "ROLLBACK") and tracemalloc.is_tracing():
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    with traced(measure_each_write):
        change(repo, chat.session())
    assert 0 < peaks[-1] < 40_000  # One list of the history takes 80,000 bytes.


def test_sqlite_prepares_a_statement_with_a_limit_only_once(repo, chat):
    chat.append(filler(5))
    connection, repeats = repo._access.database._writer.tx.connection, []
    connection.trace_v2(
        apsw.SQLITE_TRACE_PROFILE, lambda event: repeats.append(event["stmt_status"]["SQLITE_STMTSTATUS_REPREPARE"])
    )
    for _ in range(3):
        chat.pop()
    assert repeats and not any(repeats)
