"""A conversation of a kind that is not imported stores nothing, and is named."""

import json
from pathlib import Path

import pytest

from tests.messages import assistant, user
from tests.transfer.samples import claude_line, jsonl, problems
from tlstore import transfer

PI = {"type": "message", "id": "a", "message": user([{"type": "text", "text": "Hi"}])}
QWEN = {"type": "user", "uuid": "a", "sessionId": "q", "message": {"role": "user", "parts": [{"text": "Hi"}]}}
GEMINI = [{"id": "1", "type": "user", "content": "Hi"}, {"id": "2", "type": "gemini", "content": "Hello"}]
OPENCODE = {"id": "m", "role": "user", "sessionID": "s", "time": {"created": 1}}
SIDE = {"isSidechain": True, "agentId": "model-calls"}

FILES = [
    ("pi", [{"type": "session", "id": "p", "cwd": "/app"}, PI]),
    ("pi", [PI, PI]),
    ("Qwen Code", [QWEN]),
    ("Qwen Code", [{"type": "system", "uuid": "0", "sessionId": "q"}, QWEN]),
    ("Gemini CLI", [{"sessionId": "g", "projectHash": "h", "messages": GEMINI}]),
    ("Gemini CLI", [{"sessionId": "g", "projectHash": "h", "messages": GEMINI[:1]}]),
    ("Gemini CLI", [{"sessionId": "g", "projectHash": "h"}, *GEMINI]),
    ("opencode", [{"info": {"id": "s"}, "messages": [{"info": OPENCODE, "parts": [{"type": "text", "text": "Hi"}]}]}]),
    ("opencode", [OPENCODE]),
    ("streamed output", [{"type": "assistant", "message": assistant("Hi"), "session_id": "s"}]),
    ("early Codex", [{"id": "r", "timestamp": "2025-05-01", "instructions": None}, user("Hi")]),
    ("claude.ai", [{"uuid": "c", "chat_messages": [{"sender": "human", "text": "Hi"}]}]),
    ("ADK", [{"id": "1", "app_name": "app", "events": []}]),
    ("LangChain", [{"type": "human", "data": {"content": "Hi"}}]),
    ("ShareGPT", [{"conversations": [{"from": "human", "value": "Hi"}]}]),
    ("another program", [{"role": "user", "message": {"content": "Hi"}}]),
    ("another program", [{"messages": [{"sender": "me", "text": "Hi"}]}]),
    ("another program", [{"chat": {"turns": [user("Hi")]}}]),
]


@pytest.mark.parametrize(("name", "entries"), FILES)
def test_it_is_one_problem_in_a_folder_whatever_the_file_is_called(load_files, target, name, entries):
    files = {"lines.log": jsonl(entries)}
    if len(entries) == 1 and "type" not in entries[0]:
        files |= {"list.json": json.dumps(entries).encode(), "one.json": json.dumps(entries[0], indent=1).encode()}
    assert [name in reason for _, reason in problems(load_files(files))] == [True] * len(files)
    assert target.list() == []


SIDE_FILES = [
    ("side log", [{"type": "attachment", "sessionId": "s1"} | SIDE, claude_line("a", 1, user("Sum up"), **SIDE)]),
    ("workflow", [{"type": "started", "key": "v2:1", "agentId": "a1"}]),
    ("prompt history", [{"display": "Hi", "project": "/app", "timestamp": 1, "sessionId": "s"}]),
    ("prompt history", [{"session_id": "s", "ts": 1, "text": "Hi"}]),
    ("thread names", [{"id": "s", "thread_name": "Hi", "updated_at": "2026-01-01T00:00:00Z"}]),
    ("compared", [{"conversation_id": "c", "user_id": "u", "input": {"messages": [user("Hi")]}, "output": {}}]),
]


@pytest.mark.parametrize(("name", "entries"), SIDE_FILES)
def test_a_side_file_is_named_and_is_a_problem_only_if_it_was_asked_for(load, load_files, target, name, entries):
    (found,) = load_files({"side.jsonl": jsonl(entries)}).left_out
    (asked_for,) = load(jsonl(entries)).left_out
    assert name in found.reason
    assert (found.harmless, asked_for.harmless, asked_for.reason) == (True, False, found.reason)
    assert target.list() == []


def test_a_logged_model_call_does_not_hide_the_transcript_around_it(load, target):
    lines = [claude_line("a", 1, user("Hi")), claude_line("b", 2, user("Sum up"), **SIDE)]
    assert load(jsonl(lines))[:4] == (1, 1, 0, 0)


def test_of_a_programs_home_only_the_transcripts_are_read(target, tmp_path):
    session, chat = "11111111-1111-4111-8111-111111111111", jsonl([user("Not a conversation of this program")])
    rollout = [{"type": "session_meta", "payload": {"id": "thread"}}, {"type": "response_item", "payload": user("Hi")}]
    files = {
        f".claude/projects/app/{session}.jsonl": jsonl([claude_line("a", 1, user("Hi"), sessionId=session)]),
        f".claude/projects/app/{session}/tool-results/output.json": chat,
        ".claude/file-history/copy": chat,
        ".codex/archived_sessions/rollout.jsonl": jsonl(rollout),
        ".codex/worktrees/app/fixture.jsonl": chat,
    }
    for name, raw in files.items():
        (path := tmp_path / "home" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(raw)
    imported = transfer.import_paths(target, tmp_path / "home")
    assert {each.id for each in target.list()} == {session, "thread"}
    assert imported.problems == 0
    assert {Path(each.path).name for each in imported.left_out} == {"tool-results", "file-history", "worktrees"}


def test_a_transcript_saved_as_one_list_is_told_what_it_needs(load):
    assert "one entry a line" in problems(load(json.dumps([claude_line("a", 1, user("Hi"))]).encode()))[0][1]


def test_unrelated_files_are_passed_over(load_files):
    files = {
        "package.json": {"name": "x", "author": "y", "version": "1"},
        "todos.json": [{"content": "Test it", "status": "pending"}],
        "agent-1.meta.json": {"agentType": "Explore"},
    }
    imported = load_files({name: json.dumps(value).encode() for name, value in files.items()})
    assert [one.harmless for one in imported.left_out] == [True] * 3


def test_a_users_own_keys_do_not_make_their_messages_another_kind(load, target):
    assert load(jsonl([{"id": "a", "sessionID": "s", "messages": [user("Hi")]}])) == (1, 1, 0, 0, [])
    assert load(jsonl([user("Hi") | {"sessionID": "s"}])) == (1, 1, 0, 0, [])


def test_a_line_that_is_no_message_is_not_stored_as_one(load, target):
    assert [line for line, _ in problems(load(jsonl([user("Hi"), {"tokens": 5}, assistant("Hello")])))] == [2]
    assert target.durable("input").read_messages(repair=False) == [user("Hi"), assistant("Hello")]
