"""Importing the file of LangGraph's `SqliteSaver`."""

import contextlib
import dataclasses
import datetime
import enum
import operator
import random
import sqlite3
import uuid
from typing import Annotated, Any

import ormsgpack
import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel

import tlstore
from tests.adapters.langgraph.graphs import DeltaState, chat, encrypting, file_bytes, on, say, shown, texts
from tests.transfer.databases import damage_page_with, run_sql, stop_after
from tests.transfer.samples import problems
from tlstore.adapters.langgraph import TLStoreSaver
from tlstore.transfer import export, import_paths

SECRET = "sk-ant-api03-" + "Zx9Qw8Er7Ty6Ui5Op4As3Df2Gh1Jk0Lm" * 2
built = []


@dataclasses.dataclass
class Point:
    label: str

    def __post_init__(self):
        built.append(self)


class Plan(BaseModel):
    steps: list[str]


class Colour(enum.Enum):
    RED = "red"


class Aside(AIMessage):
    pass


class OnlyPickles:
    def __reduce__(self):
        return _unpickled, ()

    def __eq__(self, other):
        return type(other) is OnlyPickles


def _unpickled():
    built.append("unpickled")
    return OnlyPickles()


WHEN = datetime.datetime(2024, 5, 6, tzinfo=datetime.UTC)
VALUES = [
    None, b"\0\xff", 2**62, 0.1, "é" * 300, {1: "a", (2, 3): "b"}, {"a", "b"}, WHEN, uuid.UUID(int=7), Colour.RED,
    Point("p"), Plan(steps=["a"]), {"nested": [HumanMessage("inner", id="inner")]}, [],
]  # fmt: skip


class Wide(MessagesState):
    value: Any
    log: Annotated[list, operator.add]


def busy_graph(saver):
    """What it does follows from the last message: a tool call, a fan-out, a subgraph, interrupts or a removal."""

    def reply(state):
        last = state["messages"][-1]
        kind, number = last.content.split()
        id, update = f"re-{last.id}", {"value": VALUES[int(number) % len(VALUES)]}
        if kind == "tool":
            call = AIMessage("", id=id, tool_calls=[{"name": "f", "args": {"n": number}, "id": "c"}])
            return update | {"messages": [call, ToolMessage("ok", id=f"{id}t", tool_call_id="c", artifact=WHEN)]}
        if kind == "forget":
            return update | {"messages": [RemoveMessage(state["messages"][0].id), Aside("forgot", id=id)]}
        return update | {"messages": [AIMessage(f"{kind} done", id=id)]}

    def route(state):
        kind = state["messages"][-1].content.partition(" ")[0]
        return {"fan": [Send("leaf", {"n": n, "messages": state["messages"]}) for n in range(3)], "ask": "inner"}.get(
            kind, []
        )

    inner = StateGraph(Wide).add_node("ask", lambda state: {"log": [interrupt("first?"), interrupt(Point("second?"))]})
    inner.add_edge(START, "ask")
    graph = StateGraph(Wide).add_node("reply", reply).add_node("inner", inner.compile())
    graph.add_node("leaf", lambda given: {"log": [given["n"]]})
    graph.add_edge(START, "reply").add_conditional_edges("reply", route)
    return graph.compile(checkpointer=saver)


def play(graph, rng, steps):
    for _ in range(steps):
        config = on(rng.choice(["t", "ü/2"]))
        state, number = graph.get_state(config), rng.randrange(10**6)
        if state.next:
            graph.invoke(Command(resume=f"answer {number}") if state.interrupts else None, config)
            continue
        if state.values and rng.random() < 0.2:
            config = rng.choice([past for past in graph.get_state_history(config) if not past.next]).config
        text = f"{rng.choice(['say', 'tool', 'fan', 'ask', 'forget'])} {number}"
        graph.invoke({"messages": [HumanMessage(text, id=text)]}, config | {"metadata": {"customer": "c"}})


def everything(saver):
    return sorted(saver.list(None), key=lambda found: sorted(found.config["configurable"].items()))


@pytest.fixture
def old(tmp_path):
    return tmp_path / "old.sqlite"


@contextlib.contextmanager
def theirs(path, serde=None):
    with contextlib.closing(sqlite3.connect(path, check_same_thread=False)) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        yield SqliteSaver(connection, serde=serde)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_history_imports_equal_as_it_grows_and_resumes(repo, old, seed):
    rng, ours = random.Random(seed), TLStoreSaver(repo)
    for _ in range(3):
        with theirs(old) as saver:
            play(busy_graph(saver), rng, 6)
            expected = everything(saver)
        before = file_bytes(old)
        assert problems(import_paths(repo, old)) == []
        assert everything(ours) == expected
        assert file_bytes(old) == before
    revisions = [summary.revision for summary in repo.list()]
    assert import_paths(repo, old)[:4] == (0, 0, 2, 0)
    assert [summary.revision for summary in repo.list()] == revisions
    with theirs(old) as saver:
        graphs = busy_graph(saver), busy_graph(ours)
        for graph in graphs:
            play(graph, random.Random(seed + 100), 6)
        for id in ("t", "ü/2"):
            assert graphs[0].get_state(on(id)).values == graphs[1].get_state(on(id)).values
    assert repo.check() == []


def test_an_interrupt_that_was_replaced_since_the_last_import_is_taken(repo, old):
    graph = StateGraph(Wide).add_node("ask", lambda state: {"log": [interrupt(n) for n in range(4)]})
    graph.add_edge(START, "ask")
    for given in ({"log": []}, *(Command(resume=answer) for answer in "abc")):
        with theirs(old) as saver:
            graph.compile(checkpointer=saver).invoke(given, on())
        import_paths(repo, old)
    assert graph.compile(checkpointer=TLStoreSaver(repo)).invoke(Command(resume="d"), on())["log"] == list("abcd")


@pytest.mark.parametrize("state", [MessagesState, DeltaState])
def test_a_long_thread_is_shown_with_its_own_times(repo, old, state, skip_ahead):
    with theirs(old) as saver:
        for turn in range(20):
            say(chat(saver, state), f"turn {turn}")
        expected = texts(chat(saver, state))
        times = sorted(datetime.datetime.fromisoformat(c.checkpoint["ts"]).timestamp() for c in saver.list(None))
    skip_ahead(1000)
    assert import_paths(repo, old)[:4] == (1, 40, 0, 0)
    (summary,) = repo.list()
    assert (summary.created_at, summary.updated_at, summary.preview) == (times[0], times[-1], "echo turn 19")
    assert [entry.timestamp for entry in repo.durable("t").transcript(limit=99)] == [
        t for n, t in enumerate(times) if n % 3
    ]
    assert shown(repo) == texts(chat(TLStoreSaver(repo), state)) == expected
    say(chat(TLStoreSaver(repo), state), "more")
    assert shown(repo) == [*expected, "more", "echo more"]


@pytest.mark.parametrize("policy", [None, tlstore.PersistencePolicy(redact_secrets=True)])
def test_an_import_builds_no_class_that_the_file_names(path, old, policy):
    with theirs(old) as saver:
        given = {"messages": [AIMessage("hi", additional_kwargs={"p": Point(SECRET)})], "value": Point(SECRET)}
        chat(saver, Wide).invoke(given, on())
    built.clear()
    with tlstore.open(path, policy=policy) as repo:
        assert (problems(import_paths(repo, old)), built) == ([], [])
        value = chat(TLStoreSaver(repo), Wide).get_state(on()).values["value"]
    assert type(value) is Point
    assert (value.label == SECRET) == (SECRET.encode() in file_bytes(path)) == (policy is None)


@pytest.mark.parametrize("state", [Wide, DeltaState])
@pytest.mark.parametrize("serde", [JsonPlusSerializer(pickle_fallback=True), encrypting()], ids=["pickle", "encrypted"])
def test_pickles_and_ciphertext_are_kept_unopened_and_resume(repo, old, serde, state, tmp_path):
    extra = {"p": OnlyPickles()} if type(serde) is JsonPlusSerializer else {}
    with theirs(old, serde) as saver:
        for turn in range(9):
            chat(saver, state).invoke({"messages": [HumanMessage(str(turn), additional_kwargs=extra)]}, on())
        expected, said = everything(saver), texts(chat(saver, state))
    built.clear()
    assert (problems(import_paths(repo, old)), built) == ([], [])
    ours = TLStoreSaver(repo, serde=serde)
    assert everything(ours) == expected
    ours.prune(["t"])
    say(chat(ours, state), "more")
    assert texts(chat(ours, state)) == [*said, "more", "echo more"]
    with tlstore.open(tmp_path / "masked.db", policy=tlstore.PersistencePolicy(redact_secrets=True)) as masked:
        assert "policy cannot look inside" in problems(import_paths(masked, old))[0][1]


def test_a_file_from_before_task_paths_imports(repo, old):
    with theirs(old) as saver:
        say(chat(saver), "a")
    run_sql(old, "ALTER TABLE writes DROP COLUMN task_path")
    assert problems(import_paths(repo, old)) == []
    assert texts(chat(TLStoreSaver(repo))) == ["a", "echo a"]


@pytest.mark.parametrize(
    ("table", "column", "value"),
    [
        ("checkpoints", "checkpoint", b"\xc1"),
        ("checkpoints", "checkpoint", None),
        ("checkpoints", "checkpoint", ormsgpack.packb([1])),
        ("checkpoints", "checkpoint", ormsgpack.packb(ormsgpack.Ext(5, b"\x01"))),
        ("checkpoints", "type", None),
        ("checkpoints", "metadata", b"{"),
        ("checkpoints", "metadata", b"[]"),
        ("checkpoints", "parent_checkpoint_id", b"\xff"),
        ("writes", "value", b"\x92\x01"),
        ("writes", "channel", b"\xff"),
        ("writes", "idx", "first"),
    ],
)
def test_a_damaged_row_is_reported_and_is_taken_once_it_is_mended(repo, old, table, column, value):
    with theirs(old) as saver:
        for text in "ab":
            say(chat(saver), text)
        expected = everything(saver)
    ((sound,),) = run_sql(old, f"SELECT {column} FROM {table} WHERE rowid = 1")
    run_sql(old, f"UPDATE {table} SET {column} = ? WHERE rowid = 1", value)
    for _ in range(2):
        ((row, reason),) = problems(import_paths(repo, old))
        assert row == 1 and f"this row of {table}, in thread 't'" in reason
    assert texts(chat(TLStoreSaver(repo))) == ["a", "echo a", "b", "echo b"]
    run_sql(old, f"UPDATE {table} SET {column} = ? WHERE rowid = 1", sound)
    assert problems(import_paths(repo, old)) == []
    assert everything(TLStoreSaver(repo)) == expected


@pytest.mark.parametrize("column", ["thread_id", "checkpoint_id", "task_id"])
def test_a_key_that_is_not_text_costs_only_its_row(repo, old, column):
    with theirs(old) as saver:
        say(chat(saver), "a")
    run_sql(old, f"UPDATE writes SET {column} = CAST(x'30ff' AS TEXT) WHERE rowid = 1")
    assert (len(problems(import_paths(repo, old))), shown(repo)) == (1, ["a", "echo a"])


def test_a_damaged_page_costs_only_its_rows(repo, old):
    with theirs(old) as saver:
        for id in ("a", "b", "c"):
            say(chat(saver), f"<{id}>" + "x" * 3000, on(id))
    damage_page_with(old, b"<b>xxx")
    found = problems(import_paths(repo, old))
    assert found and all(row is not None and "cannot be read" in reason for row, reason in found)
    assert [len(texts(chat(TLStoreSaver(repo)), on(id))) for id in "ac"] == [2, 2]


def test_a_thread_that_has_gone_on_in_the_store_is_kept(repo, old):
    graph = chat(TLStoreSaver(repo))
    with theirs(old) as saver:
        say(chat(saver), "a")
        import_paths(repo, old)
        say(graph, "here")
        assert problems(import_paths(repo, old)) == []
        say(chat(saver), "there")
    assert "has changed since it was imported" in problems(import_paths(repo, old))[0][1]
    assert texts(graph) == ["a", "echo a", "here", "echo here"]


def test_a_thread_that_was_deleted_and_begun_again_in_the_source_is_not_mixed_in(repo, old):
    with theirs(old) as saver:
        say(chat(saver), "a")
        import_paths(repo, old)
        saver.delete_thread("t")
        say(chat(saver), "b")
    assert "another session" in problems(import_paths(repo, old))[0][1]
    assert shown(repo) == ["a", "echo a"]


def test_a_repeat_undoes_neither_a_prune_nor_a_scrub(repo, old, path, tmp_path):
    ours = TLStoreSaver(repo)
    with theirs(old) as saver:
        say(chat(saver), "quokka", on())
    import_paths(repo, old)
    ours.prune(["t"])
    repo.scrub("echo")
    assert import_paths(repo, old)[:4] == (0, 0, 1, 0)
    assert (len(everything(ours)), shown(repo)) == (1, ["quokka", "[REDACTED] quokka"])
    export(repo, tmp_path / "all.jsonl")
    with tlstore.open(tmp_path / "other.db") as other:
        assert problems(import_paths(other, tmp_path / "all.jsonl")) == []
        assert everything(TLStoreSaver(other)) == everything(ours)


def test_another_session_with_the_id_and_a_store_of_memories_are_reported(repo, old):
    repo.durable("t").append([{"role": "user", "content": "mine"}])
    with theirs(old) as saver:
        say(chat(saver), "a")
    run_sql(old, "CREATE TABLE store AS SELECT 'p' prefix, 'k' key, ? value", b"{}")
    taken, memories = (reason for _, reason in problems(import_paths(repo, old)))
    assert "another session" in taken and "SqliteStore" in memories
    assert shown(repo) == ["mine"]


def test_a_long_thread_is_stored_as_it_is_read_and_an_interrupted_import_is_finished(repo, old):
    with theirs(old) as saver:
        for turn in range(4):
            chat(saver).invoke({"messages": [HumanMessage(str(turn) * 100_000)]}, on())
        expected = everything(saver)
    with pytest.raises(KeyboardInterrupt):
        import_paths(repo, old, progress=stop_after(5_000_000))
    assert 0 < len(everything(TLStoreSaver(repo))) < len(expected)
    assert problems(import_paths(repo, old)) == []
    assert everything(TLStoreSaver(repo)) == expected
