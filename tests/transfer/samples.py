"""Small files of each kind, and a store that uses every table."""

import contextlib
import io
import json
import sqlite3

from tests.messages import assistant, call, result, system, user
from tlstore import Message, PermissionSeed, TurnOutcome, transfer

SECRET = "sk-ant-api03-" + "Ab1dEf7hIj" * 9 + "xyzAA"
START = 1_767_225_600.0  # 2026-01-01T00:00:00Z

THINKING = {"type": "thinking", "thinking": "Look first.", "signature": "c2lnbmVk"}
TOOL_USE = {"type": "tool_use", "id": "toolu_1", "name": "Read", "input": {"path": "café.txt"}}
TOOL_RESULT = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "项目 notes"}


def claude_line(uuid, second, message, **more):
    stamp = f"2026-01-01T00:00:{second:02}.000Z"
    entry = {"parentUuid": None, "sessionId": "s1", "cwd": "/app", "type": message["role"], "message": message}
    return entry | {"uuid": uuid, "timestamp": stamp} | more


def _reply(block, tokens):
    return {"id": "msg_1", "role": "assistant", "model": "m-1", "content": [block], "usage": {"output_tokens": tokens}}


CLAUDE = [
    {"type": "summary", "summary": "Reading notes", "leafUuid": "u4"},
    {"type": "queue-operation", "operation": "dequeue", "sessionId": "s1"},
    claude_line("u1", 1, user("Read my notes")),
    claude_line("u2", 2, _reply(THINKING, 1), parentUuid="u1"),
    claude_line("u3", 3, _reply(TOOL_USE, 30), parentUuid="u2"),
    claude_line("a1", 4, user("Explore"), isSidechain=True, agentId="x7"),
    claude_line("u4", 5, user([TOOL_RESULT]), parentUuid="u3"),
]

CODEX_ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "List the files"}]},
    {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"},
    {"type": "function_call", "name": "shell", "arguments": '{"cmd":"ls"}', "call_id": "c1"},
    {"type": "function_call_output", "call_id": "c1", "output": "a.txt"},
]
_SPENT = {
    "type": "token_count",
    "info": {"total_token_usage": {"total_tokens": 9}, "last_token_usage": {"total_tokens": 9}},
}
CODEX = [
    {"timestamp": f"2026-01-01T00:00:{second:02}Z", "type": kind, "payload": payload}
    for second, (kind, payload) in enumerate(
        [
            ("session_meta", {"id": "r1", "cwd": "/app", "base_instructions": {"text": "Be brief."}}),
            ("turn_context", {"model": "m-2"}),
            ("event_msg", {"type": "user_message", "message": "List the files"}),
            *(("response_item", item) for item in CODEX_ITEMS),
            ("event_msg", _SPENT),
            ("event_msg", _SPENT),
        ]
    )
]

PLAIN = [user("Où est [it]?"), call("c1"), result("c1", 'a "quoted" } ]\\'), assistant("Here"), assistant("Here")]
CHATS = [
    {"id": "a", "title": "First", "created_at": START, "source": "test", "messages": PLAIN},
    {"id": 7, "messages": [user("Hi")]},
    {"messages": [user("No id")]},
]


def jsonl(entries):
    return "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries).encode()


def exported(repo, ids=None, **options):
    out = io.BytesIO()
    transfer.export(repo, out, ids, **options)
    return out.getvalue()


def lines_of(raw):
    return [json.loads(line) for line in raw.splitlines()]


def portable(repo):
    """A store's export without its own revisions."""
    return [json.dumps(entry | {"revision": 0}) for entry in lines_of(exported(repo))]


def contents(repo):
    """What a person would compare between two stores."""
    return {
        one.id: (one.title, one.parent_id, one.model, repo.durable(one.id).read_messages(repair=False))
        for one in repo.list(limit=1000)
    }


def problems(imported):
    return [(item.line, item.reason) for item in imported.left_out if not item.harmless]


def fill(repo):
    """Put rows into every table that an export covers."""
    repo.create("main", model="m-1", metadata={"zebra": 1, "apple": {"nan": float("nan"), "big": 1 << 70}})
    chat = repo.durable("main")
    chat.append([system("Be brief.")])
    chat.commit_turn("t1", [user("odd \0 \ud800 text"), assistant("large " * 1000)])
    chat.commit_turn("t2", [Message(user("Own id"), id="mine"), assistant("Popped")])
    chat.pop()
    chat.finalize_turn("t3", [user("Again"), assistant("Failed")], outcome=TurnOutcome.ERROR)
    chat.abort_turn("t4", "gave up")
    (other,) = chat.append([assistant("Set aside")]).entry_ids
    chat.annotate(other, {"rating": -1})
    repo.branch("main", before=other)
    base = repo.load("main")
    staged = base.copy()
    staged.archive(through=base.messages[2].id, summary="Earlier talk")
    repo.checkpoint_retrieval_window(base, staged)
    repo.rename("main", "By a person")
    repo.tasks.set("main", [{"do": "it"}], 3)
    session = repo.load("main")
    session.pinned = True
    repo.permissions.seed_activation(session, PermissionSeed("ask"))
    repo.inbox.deliver("main", user("Admitted"), message_id="in-1")
    repo.inbox.admit(session)
    repo.inbox.deliver("main", user("Waiting"), message_id="in-2")
    chat.append([call("c9")])
    repo.questions.ask("main", "q1", {"ok?": True}, call_id="c9")
    repo.usage.append("main", {"tokens": 5}, key="r1")
    repo.records.put("main", "framework", {"k": b"\x00\xff", "": b""})
    for chunk in ("Half a ", "sentence"):
        chat.append_draft("t5", chunk)
    repo.create("child", parent_id="main")
    repo.durable("child").append([user("large " * 1000), assistant("large " * 1000)])
    repo.children.wait("main", ["child"])
    repo.state.set("app", "theme", None)
    repo.state.set("app", "count", 2)


def openai_database(path, sessions, wal=True):
    """A database laid out as the OpenAI Agents SDK does. Returns its open connection."""
    connection = sqlite3.connect(path, isolation_level=None)
    connection.executescript(
        f"PRAGMA journal_mode = {'WAL' if wal else 'DELETE'};"
        "CREATE TABLE agent_sessions (session_id TEXT PRIMARY KEY, created_at TIMESTAMP, updated_at TIMESTAMP);"
        "CREATE TABLE agent_messages (id INTEGER PRIMARY KEY, session_id TEXT, message_data TEXT, created_at TIMESTAMP)"
    )
    for id, items in sessions.items():
        connection.execute("INSERT INTO agent_sessions VALUES (?, '2026-01-01 00:00:00', NULL)", [id])
        for item in items:
            text = item if isinstance(item, str) else json.dumps(item)
            connection.execute("INSERT INTO agent_messages VALUES (NULL, ?, ?, '2026-01-01 00:00:09')", [id, text])
    return contextlib.closing(connection)
