import asyncio
import codecs
import json
import shutil
import tracemalloc

import pytest

import tlstore
from tests.messages import assistant, user
from tests.transfer import samples
from tests.transfer.samples import (
    CHATS,
    CLAUDE,
    CODEX,
    PLAIN,
    SECRET,
    START,
    claude_line,
    contents,
    exported,
    jsonl,
    problems,
)
from tlstore import transfer
from tlstore.transfer import _lines, scanning

BY_LINE = {"claude": CLAUDE, "codex": CODEX, "chats": CHATS, "messages": PLAIN}


def sample(kind):
    if kind == "export":
        with tlstore.open(":memory:") as store:
            samples.fill(store)
            return exported(store)
    documents = {"list": PLAIN, "object": CHATS[0], "list of chats": CHATS}
    return jsonl(BY_LINE[kind]) if kind in BY_LINE else json.dumps(documents[kind], indent=1).encode() + b"\n"


KINDS = [*BY_LINE, "export", "list", "object", "list of chats"]


def test_claude_code_messages_are_verbatim_with_times_titles_and_subagents(target, load):
    imported = load(jsonl(CLAUDE))
    assert [item[1:] for item in imported.left_out] == [(2, "queue-operation entry", True)]
    main = [CLAUDE[index]["message"] for index in (2, 3, 4, 6)]
    assert contents(target) == {
        "s1": ("Reading notes", None, "m-1", main),
        "s1/agent-x7": ("Explore", "s1", None, [user("Explore")]),
    }
    session = target.load("s1")
    assert [(one.id, one.created_at - START) for one in session.messages] == [
        ("u1", 1),
        ("u2", 2),
        ("u3", 3),
        ("u4", 5),
    ]
    assert (session.created_at, session.updated_at) == (START + 1, START + 5)
    assert target.usage.totals("s1") == {"output_tokens": 30}
    assert target.usage.totals("s1", by="day") == {"2026-01-01": {"output_tokens": 30}}


def test_a_folder_links_subagents_and_summaries_across_files(target, tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "a-summary.jsonl").write_bytes(jsonl(CLAUDE[:1]))
    (folder / "agent-x7.jsonl").write_bytes(jsonl([CLAUDE[5]]))
    (folder / "s1.jsonl").write_bytes(jsonl([*CLAUDE[2:5], CLAUDE[6]]))
    (folder / "package.json").write_text('{\n "name": "x"\n}')
    (folder / "notes.md").write_text("[link](there)")
    imported = transfer.import_paths(target, folder)
    assert imported[:4] == (2, 5, 0, 0)
    assert len(imported.left_out) == 2
    assert (target.load("s1").title, target.load("s1").created_at) == ("Reading notes", START + 1)
    assert target.load("s1/agent-x7").parent_id == "s1"


def test_subagents_inside_the_main_file_are_told_apart_by_their_chains(target, load):
    links = [("a", None), ("b", None), ("a2", "a"), ("b2", "b")]
    load(jsonl(claude_line(id, 1, user(id), isSidechain=True, parentUuid=parent) for id, parent in links))
    assert contents(target)["s1/agent-a"][3] == [user("a"), user("a2")]
    assert contents(target)["s1/agent-b"][3] == [user("b"), user("b2")]


def test_codex_items_are_verbatim(target, load):
    assert [(item.line, item.harmless) for item in load(jsonl(CODEX)).left_out] == [(3, True)]
    assert contents(target) == {"r1": ("List the files", None, "m-2", samples.CODEX_ITEMS)}
    assert target.load("r1").metadata["instructions"] == "Be brief."
    assert target.load("r1").messages[0].created_at == START + 3
    assert target.usage.totals(by="model") == {"m-2": {"total_tokens": 9}}


@pytest.mark.parametrize("kind", ["chats", "list of chats"])
def test_conversations_keep_their_ids_titles_and_other_keys(target, load, kind):
    assert load(sample(kind)) == (3, 7, 0, 0, [])
    assert contents(target)["a"] == ("First", None, None, PLAIN)
    assert contents(target).keys() == {"a", "7", "input#3"}
    assert (target.load("a").metadata["source"], target.load("a").created_at) == ("test", START)


@pytest.mark.parametrize("kind", ["list", "messages"])
def test_bare_messages_are_named_after_their_file(target, load, kind):
    load(sample(kind), name="talk.txt")
    assert contents(target)["talk"][3] == PLAIN


def test_files_of_one_name_become_separate_sessions(target, tmp_path):
    for name in ("one", "two"):
        (tmp_path / "runs" / name).mkdir(parents=True)
        (tmp_path / "runs" / name / "messages.json").write_text(json.dumps([user("Same"), assistant(name)]))
    assert transfer.import_paths(target, tmp_path / "runs") == (2, 4, 0, 0, [])
    assert transfer.import_paths(target, tmp_path / "runs" / "two") == (0, 0, 1, 0, [])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "change",
    [
        lambda raw: raw.replace(b"\n", b"\r\n"),
        lambda raw: codecs.BOM_UTF8 + raw,
        lambda raw: b"\n \n" + raw.replace(b"\n", b"\n\n\t\n"),
        lambda raw: raw.rstrip(),
        lambda raw: codecs.BOM_UTF8 + b"\r\n" + raw.rstrip().replace(b"\n", b"\r\n\r\n"),
    ],
    ids=["crlf", "bom", "blank lines", "no final newline", "all"],
)
def test_line_endings_and_marks_make_no_difference(load, kind, change):
    raw = sample(kind)
    with tlstore.open(":memory:") as plain, tlstore.open(":memory:") as changed:
        expected = load(raw, plain)
        assert (expected.problems, bool(expected.messages)) == (0, True)
        assert load(change(raw), changed)[:4] == expected[:4]
        assert contents(changed) == contents(plain)


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_import_changes_nothing(target, load, kind):
    raw = sample(kind)
    first = load(raw)
    before = exported(target)
    assert load(raw)[:4] == (0, 0, first.sessions, 0)
    assert exported(target) == before


@pytest.mark.parametrize("kind", BY_LINE)
def test_a_torn_last_line_is_reported_and_the_grown_file_adds_only_the_rest(target, load, kind):
    entries = BY_LINE[kind]
    with tlstore.open(":memory:") as whole:
        total = load(jsonl(entries), whole).messages
        added = 0
        for count in range(2, len(entries) + 1):
            imported = load(jsonl(entries[:count])[:-9])
            [(line, reason)] = problems(imported)
            assert (line, "torn" in reason) == (count, True)
            added += imported.messages
        assert added > 0
        assert added + load(jsonl(entries)).messages == total
        assert contents(target) == contents(whole)


def test_a_torn_list_keeps_what_came_before(target, load):
    raw = sample("list")
    assert "torn" in problems(load(raw[:-12]))[0][1]
    assert contents(target)["input"][3] == PLAIN[:-1]
    assert load(raw) == (0, 1, 1, 0, [])


def test_bad_lines_are_named_and_the_others_are_imported(target, load):
    deep = b'{"id": "deep", "messages": [{"role": "user", "content": ' + b"[" * 300 + b"]" * 300 + b"}]}\n"
    raw = (
        b'{"torn\n'
        + jsonl(CHATS[:1])
        + b"\n42\n\xff\xfe{\n"
        + deep
        + jsonl([{"id": "b", "messages": [5, user("Hi")]}, {}])
    )
    assert [line for line, _ in problems(load(raw))] == [1, 4, 5, 6, 7, 8]
    assert contents(target)["a"][3] == PLAIN
    assert contents(target)["b"][3] == [user("Hi")]


def test_an_import_never_adds_to_a_different_session(target, load):
    target.durable("a").append([user("Mine")])
    load(jsonl([{"id": 7, "messages": [user("Other")]}]))
    assert [line for line, _ in problems(load(jsonl([CHATS[0], {"id": 7, "messages": PLAIN}])))] == [1, 2]
    assert {id: session[3] for id, session in contents(target).items()} == {"a": [user("Mine")], "7": [user("Other")]}


def test_a_second_import_undoes_no_rename_removal_or_scrub(target, load):
    load(jsonl(CLAUDE))
    target.rename("s1", "Mine")
    target.durable("s1").pop()
    target.scrub("my notes")
    before = contents(target)
    assert load(jsonl(CLAUDE)).problems == 0
    assert contents(target) == before


def test_a_leased_session_is_reported_and_left_alone(target, load):
    load(jsonl(CLAUDE[:4]))
    with target.acquire("s1", "run"):
        assert "leased" in problems(load(jsonl(CLAUDE)))[0][1]
    assert load(jsonl(CLAUDE)).messages == 2


def test_the_policy_applies_to_messages_titles_and_metadata(tmp_path, load):
    chat = {"id": "a", "title": SECRET, "api_key": "hunter22", "messages": [user(SECRET)]}
    with tlstore.open(tmp_path / "strict.db", policy=tlstore.PersistencePolicy(redact_secrets=True)) as strict:
        load(jsonl([chat]), strict)
        assert load(jsonl([chat]), strict) == (0, 0, 1, 0, [])
    stored = (tmp_path / "strict.db").read_bytes()
    assert SECRET.encode() not in stored
    assert b"hunter22" not in stored


def test_a_title_made_from_a_message_holds_no_part_of_a_credential(target, load):
    load(jsonl([user("word " * 12 + SECRET)]))
    assert target.load("input").title.endswith("[REDACTED]")


def test_a_missing_path_stops_the_import_before_it_starts(target, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(jsonl(CHATS))
    with pytest.raises(tlstore.NotFound):
        transfer.import_paths(target, [tmp_path / "a.jsonl", tmp_path / "missing"])
    assert target.list() == []


@pytest.mark.parametrize("raw", [b"plain text", b'{"name": "x"}', b"[1, 2]", json.dumps(PLAIN).encode("utf-16")])
def test_a_named_file_of_no_known_kind_is_one_problem(target, load, raw):
    assert load(raw).problems == 1
    assert target.list() == []


def test_a_line_past_the_limit_is_refused_unparsed_and_the_next_is_read(target, load, monkeypatch):
    monkeypatch.setattr(_lines, "LINE_BYTES", 2 << 20)
    monkeypatch.setattr(scanning, "MESSAGE_BYTES", 2 << 20)
    huge = user("x" * (3 << 20))
    for entries in (
        [CLAUDE[2], claude_line("big", 1, huge), CLAUDE[3] | {"parentUuid": "big"}],
        [CHATS[0], {"messages": [huge]}, CHATS[1]],
    ):
        imported = load(jsonl(entries))
        [(line, reason)] = problems(imported)
        assert (line, "limit" in reason) == (2, True)
    assert [len(contents(target)[id][3]) for id in ("s1", "a", "7")] == [2, 5, 1]


def test_a_long_first_line_is_still_recognised(target, load):
    message = user("é" * (1 << 20))
    load(jsonl([claude_line("u1", 1, message)]))
    assert contents(target)["s1"][3] == [message]


@pytest.mark.parametrize("shape", ["list", "one line", "claude"])
def test_memory_does_not_grow_with_a_session(target, tmp_path, shape):
    messages = [user(f"{number} " + "x" * 40_000) for number in range(800)]
    entries = {
        "list": [messages],
        "one line": [{"messages": messages, "id": "last"}],
        "claude": [claude_line(f"u{n}", 1, message, parentUuid=f"u{n - 1}") for n, message in enumerate(messages)],
    }
    (tmp_path / "in.json").write_bytes(jsonl(entries[shape]))
    tracemalloc.start()
    try:
        assert transfer.import_paths(target, tmp_path / "in.json") == (1, 800, 0, 0, [])
        transfer.export(target, tmp_path / "out.jsonl")
        with tlstore.open(tmp_path / "again.db", durability="process") as again:
            assert transfer.import_paths(again, tmp_path / "out.jsonl") == (1, 800, 0, 0, [])
            peak = tracemalloc.get_traced_memory()[1]
            assert [session[3] for session in contents(again).values()] == [messages]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "in.json").stat().st_size / 2


def test_an_interrupted_import_ends_whole_when_repeated(target, tmp_path):
    messages = [user(f"{number} " + "x" * 100_000) for number in range(60)]
    (tmp_path / "in.json").write_text(json.dumps(messages))

    def interrupt(done, total):
        if done > total * 0.8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        transfer.import_paths(target, tmp_path / "in.json", progress=interrupt)
    assert 0 < target.list()[0].message_count < 60
    transfer.import_paths(target, tmp_path / "in.json")
    assert contents(target)["in"][3] == messages


def files_in(folder):
    return {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.iterdir()}


@pytest.mark.parametrize("state", ["closed", "no wal", "crashed", "only a wal"])
def test_an_openai_database_is_read_whole_and_left_untouched(target, tmp_path, state):
    live, left = tmp_path / "live", tmp_path / "left"
    live.mkdir()
    with samples.openai_database(
        live / "o.db", {"a": PLAIN, "b": ["{torn", user("Hi")], "empty": []}, state != "no wal"
    ):
        shutil.copytree(live, left)
    if state == "only a wal":
        (left / "o.db-shm").unlink()
    folder = live if state in ("closed", "no wal") else left
    before = files_in(folder)
    imported = transfer.import_paths(target, folder)
    assert files_in(folder) == before
    assert [line for line, _ in problems(imported)] == [6]
    assert {id: session[3] for id, session in contents(target).items()} == {"a": PLAIN, "b": [user("Hi")], "empty": []}
    assert (target.load("a").created_at, target.load("a").messages[0].created_at) == (START, START + 9)


def test_a_user_of_the_openai_sdk_keeps_their_history(target, tmp_path):
    agents = pytest.importorskip("agents")
    from tlstore.adapters.openai_agents import TLStoreSession

    async def switch():
        old = agents.SQLiteSession("user:1", tmp_path / "old.db", sessions_table="s", messages_table="m")
        for _ in range(2):
            await old.add_items(samples.CODEX_ITEMS)
            assert transfer.import_paths(target, tmp_path / "old.db").messages == 4
        assert await TLStoreSession("user:1", target).get_items() == await old.get_items()
        old.close()

    asyncio.run(switch())


def test_other_databases_are_refused_with_a_reason(repo, path, target, load):
    repo.close()
    assert "tlstore export" in problems(transfer.import_paths(target, path))[0][1]
    assert "cannot be read" in problems(load(b"SQLite format 3\0" + b"\xff" * 2000))[0][1]
    assert "imported into" in problems(transfer.import_paths(target, target.path))[0][1]


def test_a_langgraph_thread_survives_the_trip(repo, target, load):
    graphs = pytest.importorskip("langgraph.graph")
    from tlstore.adapters.langgraph import TLStoreSaver

    def talk(store, text):
        builder = graphs.StateGraph(graphs.MessagesState)
        builder.add_node("echo", lambda state: {"messages": [("ai", f"{len(state['messages'])}")]})
        builder.set_entry_point("echo")
        graph = builder.compile(checkpointer=TLStoreSaver(store))
        state = graph.invoke({"messages": [("user", text)]}, {"configurable": {"thread_id": "t"}})
        return [message.content for message in state["messages"]]

    talk(repo, "One")
    assert load(exported(repo)).problems == 0
    assert talk(target, "Two") == ["One", "1", "Two", "3"]


@pytest.mark.parametrize("change", ["grown", "popped", "replaced", "emptied", "cleared and refilled"])
def test_a_repeated_sqlite_session_import_resumes_the_same_history_or_says_why_not(target, tmp_path, change):
    agents = pytest.importorskip("agents")
    from tlstore.adapters.openai_agents import TLStoreSession

    old, new = agents.SQLiteSession("a", tmp_path / "old.db"), TLStoreSession("a", target)
    first = [user("one"), assistant("two")]

    async def main():
        await old.add_items(first)
        transfer.import_paths(target, tmp_path / "old.db")
        assert await new.get_items() == first
        for _ in range({"popped": 1, "replaced": 1, "emptied": 2}.get(change, 0)):
            await old.pop_item()
        if change == "cleared and refilled":
            await old.clear_session()
        if change not in ("popped", "emptied"):
            await old.add_items([user("three")])
        again = transfer.import_paths(target, tmp_path / "old.db")
        if change != "grown":
            ((_, reason),) = problems(again)
            assert "this database lacks" in reason
            assert await new.get_items() == first
            target.delete("a")
            again = transfer.import_paths(target, tmp_path / "old.db")
        assert not again.problems
        assert await new.get_items() == await old.get_items()

    asyncio.run(main())
    old.close()


def test_no_line_of_a_utf16_file_is_imported(target, load):
    ((_, reason),) = problems(
        load(codecs.BOM_UTF16_LE + jsonl([user("one"), user("two")] * 2).decode().encode("utf-16-le"))
    )
    assert "save the file as UTF-8" in reason
    assert target.list() == []


def test_a_repeated_import_counts_the_parent_of_a_lone_subagent(load):
    raw = jsonl([{"type": "user", "sessionId": "s", "isSidechain": True, "agentId": "a", "message": user("hi")}])
    assert load(raw).sessions == load(raw).existing == 2


def test_an_advanced_sqlite_session_imports_as_its_main_branch(target, tmp_path):
    memory = pytest.importorskip("agents.extensions.memory")
    old = memory.AdvancedSQLiteSession(session_id="a", db_path=tmp_path / "old.db", create_tables=True)
    main_branch = [user("one"), assistant("two"), user("three")]

    async def fill():
        await old.add_items(main_branch)
        await old.create_branch_from_turn(2, "other")
        await old.add_items([user("elsewhere")])

    asyncio.run(fill())
    old.close()
    assert problems(transfer.import_paths(target, tmp_path / "old.db")) == [
        (4, "the message is outside the main branch of session 'a'")
    ]
    assert target.durable("a").read_messages() == main_branch
