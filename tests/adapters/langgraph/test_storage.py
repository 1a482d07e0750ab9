"""What reaches the file, and how a thread behaves as a session."""

import base64
import pickle
from dataclasses import dataclass
from typing import Any

import pytest
from langchain_core.messages import AIMessage, ChatMessage, HumanMessage, RemoveMessage, ToolMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import MessagesState

import tlstore
from tests.adapters.langgraph.graphs import STATES, chat, encrypting, file_bytes, on, say, shown, texts
from tests.aio.test_encoding import lock_is_free
from tlstore.adapters.langgraph import TLStoreSaver
from tlstore.transfer import export, import_paths

KEY = "sk-ant-api03-" + "Zq7x" * 12


@dataclass
class Box:
    held: Any


class Wide(MessagesState):
    extra: Any


class Scrambled(JsonPlusSerializer):
    def dumps_typed(self, value):
        return "scrambled", base64.b64encode(pickle.dumps(value))

    def loads_typed(self, data):
        return pickle.loads(base64.b64decode(data[1]))


def ask(graph, text, **more):
    return graph.invoke({"messages": [HumanMessage(text)], **more}, on())


@pytest.mark.parametrize("cache_bytes", [0, 1 << 24])
@pytest.mark.parametrize("state", STATES.values(), ids=STATES)
def test_each_message_is_in_the_file_once(path, state, cache_bytes):
    with tlstore.open(path, cache_bytes=cache_bytes) as repo:
        graph = chat(TLStoreSaver(repo), state, lambda state: {"messages": [AIMessage(f"<{len(state['messages'])}>.")]})
        for turn in range(12):
            ask(graph, f"<{2 * turn}>.")
    data = file_bytes(path)
    assert [data.count(f"<{number}>.".encode()) for number in range(24)] == [1] * 24


def test_a_message_in_writes_that_come_before_their_checkpoint_is_stored_once(path):
    checkpoint, message = empty_checkpoint(), HumanMessage("<early>", id="m")
    with tlstore.open(path, cache_bytes=0) as repo:
        saver, config = TLStoreSaver(repo), {"configurable": {"thread_id": "t", "checkpoint_ns": ""}}
        ahead = {"configurable": config["configurable"] | {"checkpoint_id": checkpoint["id"]}}
        saver.put_writes(ahead, [("messages", [message])], "task")
        saver.put(config, checkpoint | {"channel_values": {"messages": [message]}}, {}, {})
    assert file_bytes(path).count(b"<early>") == 1


@pytest.mark.parametrize("serde", [None, encrypting()], ids=["plain", "encrypted"])
def test_a_late_turn_takes_no_more_space_than_an_early_one(path, serde):
    sizes = []
    for block in range(3):
        with tlstore.open(path, durability="process") as repo:
            graph = chat(TLStoreSaver(repo, serde=serde), Wide)
            for turn in range(25):
                extra = {} if block or turn else {"extra": "document " * 5000}
                given = [{"role": "user", "content": f"{block} {turn} {part}"} for part in range(15)]
                graph.invoke({"messages": given, **extra}, on())
        sizes.append(path.stat().st_size)
    assert sizes[2] - sizes[1] < min(1.15 * (sizes[1] - sizes[0]), 25 * 16_000)


def test_changing_a_put_or_returned_checkpoint_changes_nothing_stored(repo):
    calls = [{"name": "f", "args": {"list": [1]}, "id": "c"}]
    graph = chat(TLStoreSaver(repo), node=lambda state: {"messages": [AIMessage("hi", tool_calls=calls)]})
    for held in (say(graph, "a"), graph.get_state(on()).values["messages"]):
        held[0].content = "changed"
        held[1].tool_calls[0]["args"]["list"].append(2)
        question, reply = graph.get_state(on()).values["messages"]
        assert (question.content, reply.tool_calls[0]["args"]) == ("a", {"list": [1]})


def test_a_message_changed_in_place_is_stored_again(repo):
    def stamp(state):
        state["messages"][0].additional_kwargs["seen"] = len(state["messages"])
        return {"messages": [AIMessage("ok")]}

    graph = chat(TLStoreSaver(repo), node=stamp)
    say(graph, "a", durability="sync")
    first = graph.get_state(on()).config
    say(graph, "b", durability="sync")
    assert [graph.get_state(at).values["messages"][0].additional_kwargs["seen"] for at in (first, on())] == [1, 3]


def test_a_rolled_back_write_leaves_nothing_in_the_cache(repo, path):
    saver = TLStoreSaver(repo)
    graph = chat(saver)
    say(graph, "a")
    config, writes = graph.get_state(on()).config, [("log", [HumanMessage("again", id="again")])]
    with pytest.raises(TypeError):
        saver.put_writes(config, [*writes, ("log", object())], "task")
    saver.put_writes(config, writes, "task")
    with tlstore.open(path) as other:
        assert TLStoreSaver(other).get_tuple(config).pending_writes == [("task", *writes[0])]


def test_a_message_pruned_elsewhere_is_stored_again(repo, path):
    graph = chat(TLStoreSaver(repo))
    say(graph, "a")
    saver, config = graph.checkpointer, graph.get_state(on()).config
    writes = [("log", [HumanMessage("aside", id="aside")])]
    saver.put_writes(config, writes, "task")
    say(graph, "b")
    with tlstore.open(path) as other:
        TLStoreSaver(other).prune(["t"])
        saver.put_writes(graph.get_state(on()).config, writes, "task")
        assert TLStoreSaver(other).get_tuple(on()).pending_writes == [("task", *writes[0])]


def test_prune_frees_the_messages_that_only_old_checkpoints_held(path):
    with tlstore.open(path) as repo:
        graph = chat(TLStoreSaver(repo), node=lambda state: {})
        say(graph, "outdated")
        say(graph, "current")
        graph.update_state(on(), {"messages": [RemoveMessage("outdated")]})
        say(graph, "last")
        graph.checkpointer.prune(["t"])
        assert texts(graph) == ["current", "last"]
    assert b"outdated" not in file_bytes(path)


def test_a_thread_is_listed_searched_and_deleted_as_a_session(repo):
    graph = chat(
        TLStoreSaver(repo), node=lambda state: {"messages": [ToolMessage("png", tool_call_id="c", artifact=b"1")]}
    )
    say(graph, "walrus")
    assert [(summary.id, summary.message_count) for summary in repo.list()] == [("t", 2)]
    assert shown(repo) == ["walrus", "png"]
    assert repo.list(order="message")[0].preview == "walrus"
    assert [hit.session_id for hit in repo.search("walrus")] == ["t"]
    repo.delete("t")
    assert texts(graph) == [] and repo.list() == []
    assert len(say(graph, "seal")) == 2


def test_edits_of_the_session_reach_the_graph(repo):
    graph = chat(TLStoreSaver(repo))
    say(graph, "a")
    session = repo.load("t")
    session.messages[0] = session.messages[0].replace(content="edited")
    del session.messages[1]
    repo.save(session)
    say(graph, "b")
    assert texts(graph) == shown(repo) == ["edited", "b", "echo b"]


@pytest.mark.parametrize("serde", [encrypting(), Scrambled()], ids=["encrypted", "subclass"])
@pytest.mark.parametrize("state", [Wide, STATES["delta"], STATES["transcript"]])
def test_no_plaintext_reaches_a_file_with_another_serializer(repo, path, state, serde):
    graph = chat(TLStoreSaver(repo, serde=serde), state)
    for turn in range(5):
        given = {"messages": [HumanMessage(f"walrus {turn}")], "extra": {"walrus": [HumanMessage("walrus " * 99)]}}
        graph.invoke(given, {**on(), "metadata": {"user": "walrus"}})
    assert b"walrus" not in file_bytes(path)
    with tlstore.open(path) as other:
        assert texts(chat(TLStoreSaver(other, serde=serde), state))[-2:] == ["walrus 4", "echo walrus 4"]


def test_another_key_cannot_read_a_cached_thread(repo):
    say(chat(TLStoreSaver(repo, serde=encrypting())), "a")
    with pytest.raises(ValueError, match="MAC"):
        TLStoreSaver(repo, serde=encrypting(b"x" * 32)).get_tuple(on())


@pytest.mark.parametrize("serde", [None, encrypting()], ids=["plain", "encrypted"])
def test_the_policy_covers_messages_and_every_other_value(path, serde):
    def reply(state):
        thought = [{"type": "thinking", "thinking": "pondering"}, {"type": "text", "text": "done"}]
        messages = [
            AIMessage(thought, additional_kwargs={"reasoning_content": "pondering"}),
            AIMessage(thought[:1]),
            ToolMessage("payroll", tool_call_id="c", artifact=b"payroll"),
        ]
        boxed = [Box(KEY), Box(messages), {1: KEY, "password": "hunter22"}, KEY.encode(), {KEY}]
        return {"messages": messages, "extra": boxed}

    policy = tlstore.PersistencePolicy(redact_secrets=True, keep_reasoning=False, keep_tool_output=False)
    with tlstore.open(path, policy=policy) as repo:
        graph = chat(TLStoreSaver(repo, serde=serde), Wide, reply)
        live = graph.invoke({"messages": [("user", f"use {KEY}")]}, {**on(), "metadata": {"note": KEY}})
        assert live["messages"][0].content == f"use {KEY}" and live["messages"][3].content == "payroll"
        assert texts(graph)[::3] == ["use [REDACTED]", "[tool output not stored]"]
        assert graph.get_state(on()).values["extra"][0] == Box("[REDACTED]")
        stored = file_bytes(path) + repr(list(graph.checkpointer.list(None))).encode()
    assert [word for word in (KEY, "pondering", "payroll", "hunter22") if word.encode() in stored] == []


def test_a_value_that_the_policy_cannot_inspect_is_refused(path):
    with tlstore.open(path, policy=tlstore.PersistencePolicy(redact_secrets=True)) as repo:
        saver = TLStoreSaver(repo, serde=JsonPlusSerializer(pickle_fallback=True))
        with pytest.raises(tlstore.Unsupported, match="cannot look inside"):
            saver.put_writes(on(checkpoint_id="1"), [("a", ValueError.__new__)], "task")


@pytest.mark.parametrize(("secret", "needle"), [(KEY, None), ('naïve "plan"', 'naïve "plan"'), ("0000", "0000")])
@pytest.mark.parametrize("state", [Wide, STATES["delta"], STATES["transcript"]])
def test_a_scrubbed_thread_loads_and_never_brings_the_secret_back(repo, path, state, secret, needle):
    graph = chat(TLStoreSaver(repo), state)
    for turn, text in enumerate([secret, f"{secret} " + "x" * 300, f"it is {secret}"]):
        graph.invoke({"messages": [HumanMessage(text, id=f"m{turn}")], "extra": [text, 65]}, on())
    graph.update_state(on(), {"messages": [RemoveMessage("m0"), RemoveMessage("re-m1")]}, as_node="reply")
    assert repo.scrub(needle).ids == ["t"]
    assert len(say(graph, "after")) == 6
    for past in graph.get_state_history(on()):
        assert all(secret not in message.content for message in past.values["messages"])
        assert secret not in past.values.get("extra", [""])[0]
    assert needle == "0000" or secret.encode() not in file_bytes(path)


def test_scrub_finds_a_credential_in_a_value_of_any_length(repo, path):
    saver = TLStoreSaver(repo)
    say(chat(saver), "a")
    config = saver.get_tuple(on()).config
    saver.put_writes(config, [("log", f"{KEY} " + "x" * size) for size in range(300)], "task")
    saver.get_tuple(config)
    repo.scrub()
    values = [value for _, _, value in saver.get_tuple(config).pending_writes]
    assert [value.partition(" ")[2] for value in values] == ["x" * size for size in range(300)]
    assert KEY not in "".join(values) and KEY.encode() not in file_bytes(path)


@pytest.mark.parametrize("serde", [None, encrypting()], ids=["plain", "encrypted"])
@pytest.mark.parametrize("state", STATES.values(), ids=STATES)
def test_a_thread_continues_after_export_and_import(repo, tmp_path, state, serde):
    saver = TLStoreSaver(repo, serde=serde)
    graph = chat(saver, state)
    for turn in range(12):
        say(graph, f"q{turn}")
    graph.update_state(on(), {"messages": [HumanMessage("edited", id="q1")]}, as_node="reply")
    export(repo, tmp_path / "threads.jsonl")
    with tlstore.open(tmp_path / "other.db") as other:
        say(chat(TLStoreSaver(other)), "already here", on("neighbour"))
        import_paths(other, tmp_path / "threads.jsonl")
        moved = chat(TLStoreSaver(other, serde=serde), state)
        assert list(moved.checkpointer.list(on())) == list(saver.list(on()))
        assert say(moved, "more") == say(graph, "more")
        assert shown(other) == shown(repo)


STRICT = tlstore.PersistencePolicy(redact_secrets=True, keep_reasoning=False, keep_tool_output=False)


@pytest.mark.parametrize("state", [Wide, STATES["delta"], STATES["transcript"]])
def test_an_import_filters_a_thread_as_the_saver_would(repo, tmp_path, state):
    def reply(state):
        thought = [{"type": "thinking", "thinking": "pondering"}, {"type": "text", "text": "done"}]
        turn = len(state["messages"])
        messages = [AIMessage(thought, id=f"a{turn}"), ToolMessage("payroll", tool_call_id="c", id=f"t{turn}")]
        messages.append(AIMessage(thought[:1], id=f"r{turn}"))
        return {"messages": messages, "extra": [Box(KEY), Box(messages), {1: KEY}, KEY.encode(), f"{KEY} " * 20]}

    def fill(store):
        saver = TLStoreSaver(store)
        graph = chat(saver, state, reply)
        for turn in range(3):
            given = {"messages": [HumanMessage(f"use {KEY}", id=f"m{turn}")], "extra": {"password": "hunter22"}}
            graph.invoke(given, {**on(), "metadata": {"note": KEY}})
        mixed = {"password": "hunter22", "messages": [HumanMessage(KEY, id="w")]}
        writes = [("log", KEY.encode()), ("password", "hunter22"), ("api_key", "hunter22" * 50), ("mixed", mixed)]
        saver.put_writes(saver.get_tuple(on()).config, writes, "task")

    def seen(store):
        graph = chat(TLStoreSaver(store), state, reply)
        return [past.values for past in graph.get_state_history(on())], graph.checkpointer.get_tuple(
            on()
        ).pending_writes

    fill(repo)
    export(repo, tmp_path / "threads.jsonl")
    with tlstore.open(tmp_path / "strict.db", policy=STRICT) as strict, tlstore.open(":memory:", policy=STRICT) as live:
        assert [import_paths(strict, tmp_path / "threads.jsonl")[::3] for _ in range(2)] == [(1, 0), (0, 0)]
        fill(live)
        assert seen(strict) == seen(live)
        assert len(say(chat(TLStoreSaver(strict), state), "more")) == 14
        stored = file_bytes(tmp_path / "strict.db")
    assert [word for word in (KEY, "pondering", "payroll", "hunter22") if word.encode() in stored] == []


@pytest.mark.parametrize("cause", ["msgpack+aes", "TranscriptChannel", "damaged"])
def test_an_import_leaves_out_a_thread_that_the_policy_cannot_filter(repo, tmp_path, cause):
    saver = TLStoreSaver(repo, serde=encrypting() if cause == "msgpack+aes" else None)
    thought = ChatMessage([{"type": "thinking", "thinking": "pondering"}], role="assistant", id="a")
    state = STATES["transcript" if cause == "TranscriptChannel" else "add_messages"]
    say(chat(saver, state, lambda state: {"messages": [thought]}), "hi")
    if cause == "damaged":
        repo.records.put("t", "lg.p", {"999": b"not a record"})
    export(repo, tmp_path / "threads.jsonl")
    with tlstore.open(":memory:", policy=STRICT) as strict:
        assert cause in import_paths(strict, tmp_path / "threads.jsonl").left_out[0].reason
        assert strict.list() == []


class Login(MessagesState):
    password: str


@pytest.mark.parametrize("password", ["hunter22", "hunter22" * 50], ids=["inline", "pooled"])
def test_scrub_masks_a_channel_that_is_named_as_a_credential(repo, path, password):
    graph = chat(TLStoreSaver(repo), Login, lambda state: {"password": password})
    say(graph, "hi")
    assert graph.get_state(on()).values["password"] == password
    repo.scrub()
    assert b"hunter22" not in file_bytes(path)
    assert graph.get_state(on()).values["password"] == "[REDACTED]"


@pytest.mark.parametrize("serde", [None, encrypting()], ids=["plain", "encrypted"])
@pytest.mark.parametrize("state", STATES)
def test_a_copied_thread_is_filtered_by_the_policy_and_resumes(path, state, serde):
    with tlstore.open(path) as repo:
        graph = chat(TLStoreSaver(repo, serde=serde), STATES[state])
        graph.invoke({"messages": [HumanMessage(f"use {KEY}", id="1")]}, on())
    with tlstore.open(path, policy=tlstore.PersistencePolicy(redact_secrets=True)) as repo:
        saver = TLStoreSaver(repo, serde=serde)
        saver.copy_thread("t", "copy")
        saver.delete_thread("t")
        assert KEY not in repr(list(saver.list(on("copy"))))
        assert say(chat(saver, STATES[state]), "more", on("copy"))[0].content == "use [REDACTED]"
    assert KEY.encode() not in path.read_bytes()


def test_the_serializer_runs_while_the_write_lock_is_free(path):
    seen = []

    class Watching(JsonPlusSerializer):
        def dumps_typed(self, value):
            seen.append(lock_is_free(path))
            return super().dumps_typed(value)

    with tlstore.open(path) as repo:
        saver, checkpoint = TLStoreSaver(repo, serde=Watching()), empty_checkpoint()
        checkpoint["channel_values"] = {"messages": [HumanMessage("hi", id="1")], "notes": "long " * 200}
        saver.put_writes(saver.put(on(), checkpoint, {}, {}), [("messages", [AIMessage("yes", id="2")])], "task")
    assert seen
    assert all(seen)
