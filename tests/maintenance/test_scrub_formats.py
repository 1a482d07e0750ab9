"""A scrub masks text, and leaves every dialect's and framework's own structure working."""

import asyncio
import base64
import json
import random
import re
from typing import TypedDict

import pytest
from google.adk.events import Event
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from pydantic_ai.messages import ModelMessagesTypeAdapter

import tlstore
from tests.adapters.langgraph import graphs
from tests.adapters.running import python
from tests.maintenance import every_format
from tests.maintenance.files import KEY, stored_bytes
from tests.messages import assistant, call, result, user
from tlstore.adapters.langgraph import TLStoreSaver
from tlstore.model.redaction.masker import Masker

MASK = "[REDACTED]"
SECRETS = pytest.mark.parametrize(("secret", "text"), [(KEY, None), ("Zq7x", "Zq7x")], ids=["credential", "text"])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    asyncio.run(every_format.fill(path := tmp_path_factory.mktemp("formats") / "original.db"))
    return path


@pytest.mark.parametrize("text", ["a", "e", "id", "man", "1", "type", "n", '"', "_", "user", "messages"])
def test_every_session_runs_after_a_scrub_of_part_of_its_structure(original, path, text):
    every_format.scrub_and_check(original, path, text)


def test_a_credential_scrub_finds_nothing_in_the_structure_of_any_format(original, path):
    path.write_bytes(original.read_bytes())
    with tlstore.open(path) as repo:
        assert repo.scrub() == ([], 0, None)


@pytest.mark.parametrize("seed", range(5))
def test_every_session_runs_after_a_scrub_of_a_random_short_string(original, path, seed):
    every_format.scrub_and_check(original, path, random.Random(seed).choice(every_format.short_strings(original)))


def test_a_name_leaves_every_dialect_and_adapter_in_a_process_that_imported_none(original, path):
    path.write_bytes(original.read_bytes())
    child = python("from tlstore.cli import main; main()", "scrub", path, "--text", "Bob", "--yes", "--json")
    assert json.loads(child.stdout)["residue"] == "the text may be in the encrypted reasoning of: 'Responses'"
    assert b"Bob" not in stored_bytes(path)


def test_a_thread_stays_whole_and_is_reported_where_langgraph_is_missing(repo, path):
    graphs.chat(TLStoreSaver(repo)).invoke({"messages": [("user", "I am Bob")]}, graphs.on())
    before = repo.records.scan("t", "lg.c")
    source = "import sys, tlstore; sys.modules['langgraph'] = None; print(tlstore.open(sys.argv[1]).scrub('Bob'))"
    assert "install the adapter's extra" in python(source, path).stdout
    assert repo.records.scan("t", "lg.c") == before


class Held(TypedDict):
    value: object


@pytest.mark.parametrize(
    ("serde", "value", "text", "reason"),
    [
        (None, 4111111111111111, "4111111111111111", "number"),
        (None, every_format.Mood.CALM, "calm", "cannot change"),
        (graphs.encrypting(), "Bob", "Bob", "encrypted"),
        (graphs.encrypting(), KEY, None, "encrypted"),
        (JsonPlusSerializer(pickle_fallback=True), ["Bob", ValueError.__new__], "Bob", "pickled"),
    ],
    ids=["number", "enum", "encrypted", "encrypted credential", "pickled"],
)
def test_graph_state_that_cannot_be_masked_stays_and_is_reported(repo, serde, value, text, reason):
    graph = (
        StateGraph(Held).add_node("n", lambda state: {}).add_edge(START, "n").compile(TLStoreSaver(repo, serde=serde))
    )
    graph.invoke({"value": value}, graphs.on())
    assert reason in repo.scrub(text).residue
    assert graph.get_state(graphs.on()).values == {"value": value}


@pytest.mark.parametrize("size", [1, 500], ids=["inline", "pooled"])
def test_a_users_key_in_graph_state_is_masked_but_a_channel_of_that_name_is_not(repo, size):
    graph = StateGraph(Held).add_node("n", lambda state: {}).add_edge(START, "n").compile(TLStoreSaver(repo))
    graph.invoke({"value": {"value": "." * size}}, graphs.on())
    repo.scrub("value")
    first = list(graph.get_state_history(graphs.on()))[-1]
    for state in (graph.get_state(graphs.on()).values, graph.invoke(None, first.config)):
        assert [key.partition("#")[0] for key in state["value"]] == [MASK]


def test_no_field_of_a_pydantic_ai_message_that_has_a_fixed_form_is_masked():
    shapes = ModelMessagesTypeAdapter.json_schema(mode="serialization")["$defs"]
    marks = ('"enum"', '"const"', '"format"', *(f'/{name}"' for name, shape in shapes.items() if "enum" in shape))
    checked = set()

    def sample(name, path):
        """An object with its labels, and "AAAA" in each field of a fixed form, down to the objects inside it."""
        node = {}
        for key, field in shapes[name].get("properties", {}).items():
            inner = [each for each in re.findall(r'defs/(\w+)"', json.dumps(field)) if "properties" in shapes[each]]
            if key in ("kind", "part_kind") and "const" in field:
                node[key] = field["const"]
            elif inner and len(path) < 4:
                node[key] = [sample(each, (*path, name)) for each in inner]
            elif any(mark in json.dumps(field) for mark in marks) or key == "media_type":
                node[key] = "AAAA"
                checked.add(key)
        return node

    for name in ("ModelRequest", "ModelResponse"):
        body = sample(name, ())
        assert Masker("A").message(body) == body
    assert {"state", "duration", "data", "cause", "authority", "granularity", "thinking"} <= checked


def test_no_enum_or_bytes_field_of_an_adk_event_is_masked():
    schema = Event.model_json_schema(mode="serialization", by_alias=False)
    enums = [f'/{name}"' for name, shape in schema["$defs"].items() if "enum" in shape]
    fields = {
        name
        for shape in (schema, *schema["$defs"].values())
        for name, field in shape.get("properties", {}).items()
        if any(mark in json.dumps(field) for mark in (*enums, '"enum"', '"const"', '"format": "base64'))
    }
    assert {"finish_reason", "thought_signature", "data"} <= fields
    body = {"author": "user", "inline_data": dict.fromkeys(fields, "AAAA")}
    assert Masker("A").message(body) == body


@pytest.mark.parametrize(
    ("arguments", "text", "expected"),
    [
        ('{"pin": 4821, "n": 1.50}', "4821", '{"pin": "[REDACTED]", "n": 1.50}'),
        ('{"q": "a\\nn", "ok": null}', "n", '{"q": "a\\n[REDACTED]", "ok": null}'),
        ('{"q": "\\u00e9 00"}', "00", '{"q": "\\u00e9 [REDACTED]"}'),
        ('{"q": "a\\u003Cb"}', "a<b", '{"q": "[REDACTED]"}'),
        ('{"q": "{\\"pin\\": 7}"}', "7", '{"q": "{\\"pin\\": \\"[REDACTED]\\"}"}'),
        ('{"pin": 4821, "n": 1}', '"pin": 4821', '{"[REDACTED]": "[REDACTED]", "n": 1}'),
        ('{"q": "\\"x\\\\"}', '"', '{"q": "[REDACTED]x\\\\"}'),
    ],
)
def test_arguments_stay_valid_json(arguments, text, expected):
    assert Masker(text).message(call("c", arguments=arguments)) == call("c", arguments=expected)


def test_a_given_text_is_masked_in_every_spelling_and_only_once():
    text = 'pä"ss/\n'
    spellings = [f"a {text} b", json.dumps({"x": text}), json.dumps(json.dumps(text)), json.dumps([text])[:-1]]
    expected = [f"a {MASK} b", json.dumps({"x": MASK}), json.dumps(json.dumps(MASK)), f'["{MASK}"']
    masked = Masker(text).value({text: spellings})
    assert list(masked.values()) == [expected]
    for again in (text, "RED", *"0123456789"):
        assert Masker(again).value(masked) is masked


def test_users_keys_and_a_speakers_name_are_masked_and_a_tools_name_is_not():
    use = {"type": "tool_use", "id": "Bob1", "name": "ask_Bob", "input": {"Bob": 1, "id": "Bob", "type": "Bob"}}
    (block,) = Masker("Bob").message({"role": "assistant", "content": [use]})["content"]
    assert (block["id"], block["name"]) == ("Bob1", "ask_Bob")
    assert "Bob" not in json.dumps(block["input"])
    assert Masker("Bob").message({**user("hi"), "name": "Bob"})["name"] == "REDACTED"


def test_unlabelled_base64_stays_unless_it_is_the_secret(repo):
    data = base64.b64encode(random.Random(1).randbytes(300)).decode()
    repo.create("a", metadata={"picture": data})
    assert "base64" in repo.scrub(data[100:103]).residue
    assert repo.load("a").metadata == {"picture": data}
    assert repo.scrub(data) == (["a"], 1, None)


def signed_histories(thought):
    """A history with signed reasoning, and the same without."""
    thinking, said = {"type": "thinking", "thinking": thought, "signature": "EqQB"}, {"type": "text", "text": "ok"}
    yield [assistant([thinking, {"type": "redacted_thinking", "data": "EmwK"}, said])], [assistant([said])]
    yield [assistant([thinking])], [assistant([{"type": "text", "text": MASK}])]
    yield [{**assistant("ok"), "thinking_blocks": [thinking]}], [assistant("ok")]
    entry = {"type": "assistant", "uuid": "u"}
    yield [{**entry, "message": assistant([thinking, said])}], [{**entry, "message": assistant([said])}]
    part = {"text": thought, "thought": True, "thoughtSignature": "EqQB"}
    yield [{"role": "model", "parts": [part, {"text": "ok"}]}], [{"role": "model", "parts": [{"text": "ok"}]}]
    summary = [{"type": "summary_text", "text": thought}]
    item = {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": "gAAA"}
    used = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c", "output": "ok"}
    yield [item, {**used, "id": "fc_1"}, output], [used, output]
    yield [{"role": "model", "parts": [part]}], [{"role": "model", "parts": [{"text": MASK}]}]
    block = {"reasoningContent": {"reasoningText": {"text": thought, "signature": "EqQB"}}}
    yield [assistant([block])], [assistant([{"text": MASK}])]
    custom = {"type": "custom_tool_call", "call_id": "c", "name": "f", "input": "x"}
    tied = [item, {**said, "id": "msg_1"}, {**custom, "id": "ctc_1"}]
    before, after = ({"type": "ai", "content": content} for content in (tied, [said, custom]))
    yield [before], [after]
    yield [{"type": "ai", "data": before}], [{"type": "ai", "data": after}]


SIGNED = [
    "anthropic", "alone", "gateway", "claude", "gemini", "responses", "gemini alone", "bedrock alone", "langchain",
    "langchain dict",
]  # fmt: skip


@SECRETS
@pytest.mark.parametrize("case", range(len(SIGNED)), ids=SIGNED)
def test_signed_reasoning_that_holds_the_text_is_dropped(repo, path, secret, text, case):
    history, expected = list(signed_histories(f"it is {secret}"))[case]
    innocent, _ = list(signed_histories("nothing"))[case]
    repo.durable("a").commit_turn("t", [user("hi"), *history])
    repo.durable("b").append(innocent)
    assert repo.scrub(text, dry_run=True) == repo.scrub(text) == (["a"], 1, None)
    assert [message.to_dict() for message in repo.load("a").messages] == [user("hi"), *expected]
    assert [message.to_dict() for message in repo.load("b").messages] == innocent
    assert b"Zq7x" not in stored_bytes(path)
    assert repo.check() == []


def sealed_histories(secret):
    thinking = {"type": "thinking", "thinking": "nothing", "signature": "EqQB"}
    yield "signed", [assistant([{"type": "compaction", "content": f"it is {secret}", "signature": "EqQB"}, thinking])]
    item = {"type": "reasoning", "id": "rs_1", "summary": [{"text": secret}], "encrypted_content": "gAAA"}
    yield "signed", [item, {"type": "web_search_call", "id": "ws_1", "status": "completed"}]
    yield "encrypted", [{"type": "compaction", "id": "cmp_1", "encrypted_content": "gAAA"}]
    yield "encrypted", [{"__enc__": 1, "v": 1, "kid": "hkdf-v1", "payload": "gAAAZq7x"}]
    yield "cannot change", [call(secret), result(secret)]
    yield "media", [user([{"type": "image_url", "image_url": {"url": f"https://example.com/?k={secret}"}}])]


@SECRETS
@pytest.mark.parametrize("case", range(6), ids=["compaction", "hosted call", "summary", "session", "id", "url"])
def test_a_message_that_cannot_be_masked_stays_and_is_reported(repo, secret, text, case):
    reason, history = list(sealed_histories(secret))[case]
    repo.durable("a").append(history)
    assert reason in repo.scrub(text).residue
    assert [message.to_dict() for message in repo.load("a").messages] == history


def test_real_transcripts_keep_their_roles_and_calls_whatever_is_masked(real_data):
    for file in [*real_data.glob("claude-code/*"), *real_data.glob("codex/*")]:
        entries = [json.loads(line) for line in file.read_bytes().splitlines()[:40] if line]
        history = [entry["payload"] if entry["type"] == "response_item" else entry for entry in entries]
        for masker in (Masker("e"), Masker("1")):
            masked = [body for body in map(masker.message, history) if body is not None]
            assert every_format.outline(masked) == every_format.outline(history)
