"""Reading, repair and the person's view."""

import contextlib
import itertools
import json
import sqlite3

import pytest

import tlstore
from tests.maintenance.files import sql
from tests.messages import assistant, call, contents, result, system, user
from tlstore.model import dialects
from tlstore.model.repair import repair

CALLS = {
    "chat": call("c"),
    "responses": {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    "anthropic": assistant([{"type": "tool_use", "id": "c", "name": "f", "input": {}}]),
    "gemini": {"role": "model", "parts": [{"functionCall": {"id": "c", "name": "f", "args": {}}}]},
    "gemini_snake": {"role": "model", "parts": [{"function_call": {"id": "c", "name": "f", "args": {}}}]},
}


@pytest.mark.parametrize("cached", [False, True])
def test_a_limit_widens_to_a_user_message_and_keeps_the_instructions(chat, cached):
    history = [system("rules"), user("old"), assistant("x"), user("q"), call("c"), result("c"), assistant("a")]
    chat.append(history)
    if cached:
        assert chat.read_messages() == history
    assert chat.read_messages(2) == [history[0], *history[3:]]
    for limit in range(9):
        assert chat.read_messages(limit, repair=False) == history[max(0, len(history) - limit) :]


@pytest.mark.parametrize("dialect", CALLS)
def test_a_call_whose_worker_died_is_closed_on_reading_only(chat, elsewhere, dialect):
    history = [user("go"), CALLS[dialect]]
    elsewhere(f"repo.durable('s').append({history})", "import os; os._exit(0)")
    *kept, closing = chat.read_messages()
    (closed,) = dialects.tool_results(closing)
    assert kept == history and closed.call_id == "c" and "unknown" in closed.text
    assert chat.read_messages(repair=False) == history


def test_a_pending_question_holds_its_call_open(repo, chat):
    chat.append([user("go"), call("c")])
    assert len(chat.read_messages()) == 3
    repo.questions.ask("s", "q", {}, call_id="c")
    assert chat.read_messages() == chat.session().read_messages() == [user("go"), call("c")]


def test_repair_moves_displaced_results_and_drops_strays(chat):
    chat.append([result("none"), call("c"), user("wait"), assistant(""), result("c", "")])
    assert chat.read_messages() == [call("c"), result("c", ""), user("wait")]


def test_a_second_repair_changes_nothing_when_gemini_ids_are_mixed():
    def part(kind, id, **fields):
        return {kind: {"name": "f", **({"id": id} if id else {}), **fields}}

    for call_ids, result_ids in itertools.product(itertools.product(("1", "2", None), repeat=3), repeat=2):
        calls = {"role": "model", "parts": [part("functionCall", id) for id in call_ids]}
        results = [part("functionResponse", id, response={"n": n}) for n, id in enumerate(result_ids)]
        for count in (2, 3):
            once = repair([calls, user("wait"), {"role": "user", "parts": results[:count]}])
            assert repair(once) == once


def test_changing_messages_that_were_read_changes_nothing_stored(chat):
    chat.commit_turn("t", [call("c"), result("c")])
    for read in (chat.read_messages, lambda: chat.get_turn("t").messages, chat.session().read_messages):
        read()[0]["tool_calls"].clear()
        assert read() == [call("c"), result("c")]


def test_the_transcript_pages_both_ways_after_a_cursor(chat):
    ids = chat.commit_turn("t", [user(text) for text in "abcde"]).entry_ids

    def page(*arguments, **options):
        return "".join(entry.content for entry in chat.transcript(*arguments, **options))

    assert (page(None, 2), page(ids[1], 2), page(ids[4])) == ("ab", "cd", "")
    assert (page(None, 2, reverse=True), page(ids[3], reverse=True)) == ("ed", "cba")
    assert contents(chat.messages(ids[2])) == ["d", "e"]
    with pytest.raises(tlstore.NotFound, match="'s' has no message 'unknown'"):
        chat.transcript("unknown")


def test_the_transcript_is_normalized_and_has_no_provider_payload(chat):
    thinking = {"type": "thinking", "thinking": "hm", "signature": "SIGNED"}
    use = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}
    failure = {"type": "tool_result", "tool_use_id": "c", "content": "no", "is_error": True}
    chat.commit_turn("t", [assistant([thinking, {"type": "text", "text": "Hi"}, use]), user([failure])])
    first, second = entries = chat.transcript()
    assert (first.turn_id, first.role, first.content, first.tool_calls) == (
        "t",
        "assistant",
        "Hi",
        [("c", "f", {"a": 1})],
    )
    assert (second.role, second.content, second.tool_call_id, second.is_error) == ("tool", "no", "c", True)
    assert "SIGNED" not in repr(entries)


def test_real_conversations_come_back_equal_and_repair_pairs_every_call(path, real_data):
    lines = (real_data / "chats.jsonl").read_bytes().splitlines()
    chats = {chat["id"]: chat["messages"] for chat in map(json.loads, lines)}
    chats |= {file.name: json.loads(file.read_bytes())["items"] for file in (real_data / "provider").iterdir()}
    assert len(chats) > 100
    with tlstore.open(path, durability="process") as repo:
        for id, bodies in chats.items():
            starts = [0, *(n for n, body in enumerate(bodies) if n and dialects.is_user_turn(body)), len(bodies)]
            for start, end in itertools.pairwise(starts):
                repo.durable(id).commit_turn(str(start), bodies[start:end])
    with tlstore.open(path) as repo:
        for id, bodies in chats.items():
            assert json.dumps(repo.durable(id).read_messages(repair=False)) == json.dumps(bodies)
            for limit in (None, 3):
                waiting = []
                for body in repo.durable(id).read_messages(limit):
                    assert not (waiting and dialects.is_user_turn(body))
                    waiting += [each.id for each in dialects.tool_calls(body)]
                    for each in dialects.tool_results(body):
                        waiting.remove(each.call_id)
                assert waiting == []


@pytest.mark.parametrize("length", [1400, 2000])
def test_a_first_read_is_exact_around_large_and_odd_bodies(repo, path, length):
    history = [user(str(number)) for number in range(length)]
    history[0], history[127], history[128] = user("x" * 9000), user("y" * 90_000), user("\ud83d")
    history[600], history[-1] = user("y" * 90_000), user("w" * 90_000)
    history[1100] = {"role": "user", "content": "z" * 9000, "limit": float("inf")}
    repo.durable("chat").append(history)
    repo.durable("next").append([user("another session's")])
    with tlstore.open(path) as reopened:
        assert reopened.durable("chat").read_messages(repair=False) == history


@pytest.mark.parametrize("damage", ["{},{}", '{"a":[', "", "7", '"{}"', None])
def test_a_first_read_names_a_damaged_body(path, damage):
    with tlstore.open(path) as repo:
        ids = repo.durable("chat").append([user("a")] * 300).entry_ids
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("UPDATE messages SET body = ? WHERE id = ?", (damage, ids[1]))
    with tlstore.open(path) as repo, pytest.raises(tlstore.StorageError, match=ids[1]):
        repo.durable("chat").read_messages()


def test_a_failure_to_fetch_a_later_page_fails_a_long_read(repo, chat, path):
    chat.append([user("a" * 100)] * 2000)
    repo.close()
    ((page,),) = sql(path, "SELECT pageno FROM dbstat WHERE name = 'messages' ORDER BY path LIMIT 1 OFFSET 40")
    with open(path, "r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(bytes(4096))
    with tlstore.open(path) as reopened, pytest.raises(tlstore.StorageError, match="damaged"):
        reopened.durable(chat.id).read_messages()


def test_a_dropped_repository_frees_its_cache_at_once(chat, path):
    chat.append([user("a")])
    other = tlstore.open(path)
    other.durable(chat.id).read_messages()
    cache = other._access.database.cache
    assert cache.size
    del other
    assert not cache.size
