"""The saver against LangGraph's conformance suite and its own savers."""

import asyncio
import copy
import random
import sqlite3
from datetime import date

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langgraph.checkpoint.base import TranscriptConflictError, empty_checkpoint
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.types import _TranscriptEntry, _TranscriptRef, _TranscriptWrite
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Send

import tlstore
from tests.adapters.langgraph.graphs import STATES, chat, encrypting, on, say, shown, texts
from tlstore.adapters.langgraph import TLStoreSaver


@pytest.fixture
def savers(path):
    """Three views of one file, as three processes would have. One has no cache."""
    repos = [tlstore.open(path, durability="process", **options) for options in ({}, {}, {"cache_bytes": 0})]
    yield lambda serde=None: [TLStoreSaver(repo, serde=serde) for repo in repos]
    for repo in repos:
        repo.close()


@pytest.mark.parametrize("serde", [None, encrypting()], ids=["plain", "encrypted"])
def test_the_saver_passes_langgraphs_conformance_suite(serde):
    @checkpointer_test(name="tlstore")
    async def saver():
        with tlstore.open(":memory:") as repo:
            yield TLStoreSaver(repo, serde=serde)

    results = asyncio.run(validate(saver)).results.values()
    assert [failure for result in results for failure in result.failures] == []
    assert sum(result.tests_passed for result in results) == 81


class Note(HumanMessage):
    topic: str = "none"


def random_message(rng):
    id, text = f"m{rng.randrange(60)}", rng.choice(["yes", "no", "é\0", "long " * 900])
    return rng.choice(
        [
            HumanMessage(text, id=id),
            HumanMessage(text, id=id, mood=rng.choice([1, True, 1.0])),
            AIMessage(text, id=id, tool_calls=[{"name": "f", "args": {"n": [rng.randrange(3)]}, "id": "c"}]),
            ToolMessage(text, id=id, tool_call_id="c", artifact=rng.choice([b"\xff", date(2020, 1, 2), {1: 2}])),
            Note(text, id=id, topic="x"),
            {"role": "user", "content": text},
            {"role": "user", "type": "human", "additional_kwargs": {}, "content": text},
        ]
    )


def mutate(rng, messages):
    kind, index = rng.randrange(9), rng.randrange(len(messages) or 1)
    if kind < 4 or not messages:
        messages += [random_message(rng) for _ in range(rng.randrange(12))]
    elif kind == 4:
        del messages[: rng.randrange(4)]
    elif kind == 5:
        messages.insert(index, rng.choice([random_message(rng), *messages]))
    elif kind == 6:
        messages.append(messages.pop(index))
    elif isinstance(messages[index], AIMessage):
        messages[index].tool_calls[0]["args"]["n"].append(True)
    elif not isinstance(messages[index], dict):
        messages[index].content += "!"


def exactly(checkpoint):
    """A form in which 1 is not True."""
    return checkpoint and (checkpoint, repr(checkpoint.checkpoint["channel_values"]), repr(checkpoint.pending_writes))


@pytest.mark.parametrize("seed", range(6))
def test_random_operations_match_the_sqlite_saver(savers, seed):
    rng = random.Random(seed)
    ours, theirs = savers(encrypting() if seed == 5 else None), SqliteSaver(sqlite3.connect(":memory:"))
    known, live = [], {}
    for step in range(120):
        saver, thread, ns = rng.choice(ours), rng.choice("aab"), rng.choice(["", "", "sub:1"])
        config = rng.choice([*known[-4:], on(thread, checkpoint_ns=ns)])
        thread = config["configurable"]["thread_id"]
        messages = live.setdefault(thread, [])
        mutate(rng, messages)
        other = rng.choice([None, 1, "x" * 500, [], {"n": 1, "in": messages[-2:]}, [Send("n", {"m": messages})]])
        action = rng.random()
        if action < 0.5:
            checkpoint = empty_checkpoint() | {"id": f"{rng.randrange(step, step + 5):04}-{thread}{len(known)}"}
            checkpoint["channel_values"] = {"messages": messages, "other": other}
            checkpoint["channel_versions"] = {"messages": step, "other": step}
            arguments = config, checkpoint, {"step": step % 3}, checkpoint["channel_versions"]
            known.append(theirs.put(*arguments))
            assert saver.put(*arguments) == known[-1]
        elif action < 0.7 and "checkpoint_id" in config["configurable"]:
            writes = rng.choice([[("messages", messages[-3:]), ("other", other)], [("__interrupt__", step)]])
            arguments = config, writes, rng.choice("xy"), rng.choice(["", "p"])
            theirs.put_writes(*arguments)
            saver.put_writes(*arguments)
        elif action < 0.8:
            query = {"filter": rng.choice([None, {"step": 1}]), "before": rng.choice([None, *known])}
            query |= {"config": rng.choice([None, config, on(thread)]), "limit": rng.choice([1, 3])}
            assert list(saver.list(**query)) == list(theirs.list(**query))
        elif action < 0.81:
            theirs.delete_thread(thread)
            saver.delete_thread(thread)
        assert exactly(rng.choice(ours).get_tuple(config)) == exactly(theirs.get_tuple(config))
    assert list(ours[0].list(None)) == list(theirs.list(None)) != []
    latest = theirs.get_tuple(on("a"))
    ours[1].prune(["a"])
    assert [saver.get_tuple(on("a")) for saver in ours] == [latest] * 3


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("state", STATES)
def test_random_graph_runs_match_the_memory_saver(savers, path, state, seed):
    rng = random.Random(seed)
    ours, theirs = [chat(saver, STATES[state]) for saver in savers()], chat(InMemorySaver(), STATES[state])

    def history(graph):
        return list(graph.get_state_history(on()))

    with tlstore.open(path) as repo:
        for step in range(20):
            graph, action = rng.choice(ours), rng.random()
            held = theirs.get_state(on()).values.get("messages")
            if not held or action < 0.5:
                durability = rng.choice(["sync", "async", "exit"])
                assert say(graph, f"q{step}", durability=durability) == say(theirs, f"q{step}", durability=durability)
            elif action < 0.65:
                back = rng.choice([i for i, past in enumerate(history(theirs)) if not past.next])
                assert say(graph, f"q{step}", history(graph)[back].config) == say(
                    theirs, f"q{step}", history(theirs)[back].config
                )
            else:
                id = rng.choice(held).id
                edits = [HumanMessage(f"edit {step}", id=id), RemoveMessage(id), RemoveMessage(REMOVE_ALL_MESSAGES)]
                update = {"messages": rng.choices(edits, [4, 4, 1])}
                graph.update_state(on(), copy.deepcopy(update), as_node="reply")
                theirs.update_state(on(), update, as_node="reply")
            assert texts(rng.choice(ours)) == texts(theirs) == shown(repo)
    assert [past.values for past in history(ours[0])] == [past.values for past in history(theirs)]


def outcome(call, *arguments, **options):
    try:
        return call(*arguments, **options)
    except TranscriptConflictError:
        return "conflict"
    except ValueError:
        return "refused"


@pytest.mark.parametrize("seed", range(4))
def test_transcript_writes_are_accepted_and_refused_as_by_the_memory_saver(savers, seed):
    rng, ours, theirs = random.Random(seed), savers(), InMemorySaver()
    root = on(checkpoint_ns="")
    points, puts, results = [(root, "t0", 0)], [], []

    def mostly(usual, *others):
        return usual if rng.random() < 0.9 else rng.choice(others)

    for step in range(250):
        config, id, base = rng.choice(points[-5:])
        fork = (None, None)
        if rng.random() < 0.3:
            base = rng.randrange(base + 2)
            id, fork = f"t{step}", (id, mostly(base, None, 0))
        base = mostly(base, base + 1, 0)
        seqs = range(base + 1, base + 1 + rng.randrange(3))
        entries = [_TranscriptEntry(n, mostly(f"m{n}", "", "x"), mostly(AIMessage("a", id=f"m{n}"), 7)) for n in seqs]
        head = mostly(base + len(entries), base + 1)
        value = mostly(_TranscriptWrite(id, base, head, entries, *fork), _TranscriptRef(id, base))
        checkpoint = empty_checkpoint() | {"channel_values": {"log": value}, "channel_versions": {"log": step}}
        arguments = config, checkpoint, {}, {"log": step}
        if puts and rng.random() < 0.15:
            arguments = rng.choice(puts)
            written = arguments[1]["channel_values"]["log"]
            if isinstance(written, _TranscriptWrite) and rng.random() < 0.5:
                written = written._replace(entries=[entry._replace(message_id="other") for entry in written.entries])
                arguments = arguments[0], arguments[1] | {"channel_values": {"log": written}}, *arguments[2:]
        results.append(outcome(theirs.put, *arguments))
        assert outcome(rng.choice(ours).put, *arguments) == results[-1]
        if isinstance(results[-1], dict) and arguments[1] is checkpoint:
            points.append((results[-1], id, value.head))
            puts.append(arguments)
        query = {"config": root, "ref": _TranscriptRef(rng.choice(points)[1], rng.randrange(5))}
        assert outcome(rng.choice(ours).get_transcript, **query) == outcome(theirs.get_transcript, **query)
    assert "conflict" in results and "refused" in results and len(points) > 30
