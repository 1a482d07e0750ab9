"""The Pydantic AI store beside the harness's `SqliteConversationStore`."""

import contextlib
import itertools
from functools import partial
from statistics import median
from time import perf_counter

import pytest
from pydantic_ai import Agent, Conversation
from pydantic_ai import messages as m
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage
from pydantic_ai_harness.conversation_store import SqliteConversationStore

import tlstore
from benchmarks.timing import names
from tlstore.adapters.pydantic_ai import TLStoreConversationStore

OTHER = "Pydantic AI: tlstore, SqliteConversationStore, and the ratio"


def converted(chat):
    """Chat messages as Pydantic AI's, one for one."""
    for body in chat:
        text = body.get("content") or ""
        if body["role"] == "assistant":
            calls = [(call["function"], call["id"]) for call in body.get("tool_calls", ())]
            parts = [m.ToolCallPart(function["name"], function["arguments"], id) for function, id in calls]
            yield m.ModelResponse([m.TextPart(text), *parts] if text else parts)
        elif body["role"] == "tool":
            yield m.ModelRequest([m.ToolReturnPart("tool", text, body["tool_call_id"])])
        else:
            yield m.ModelRequest([m.UserPromptPart(text)])


async def reply(messages, info):
    # Without a usage, FunctionModel would estimate one from the whole history.
    return m.ModelResponse([m.TextPart("It is raining. " * 20)], usage=RequestUsage(input_tokens=1, output_tokens=1))


@pytest.fixture
def stores(repo, tmp_path):
    return TLStoreConversationStore(repo), SqliteConversationStore(database=tmp_path / "harness.db")


@pytest.fixture
def conversation(corpus):
    """A function that makes a new conversation of a length."""
    name = names("chat-")

    def make(length):
        # The agent refuses a history that ends in a call.
        chat = [*corpus.messages(length - 1), {"role": "assistant", "content": "That is all."}]
        return Conversation(conversation_id=name(), messages=list(converted(chat)))

    return make


@pytest.mark.parametrize(("length", "rounds"), [(200, 8), (20, 8), (1000, 2)])
def test_load_run_and_save(race, record, loop, stores, conversation, length, rounds):
    agent, in_store = Agent(FunctionModel(reply)), {store: [] for store in stores}

    async def steps(store):
        """One step to warm up, then five that straddle the length."""
        await store.save(made := conversation(length - 6))
        seconds = []
        for _ in range(6):
            start = perf_counter()
            loaded = await store.load(made.conversation_id)
            before = perf_counter()
            result = await agent.run("And tomorrow?", conversation=loaded)
            running = perf_counter() - before
            await store.save(result)
            seconds.append((perf_counter() - start, running))
        in_store[store] += [whole - running for whole, running in seconds[1:]]
        return [whole for whole, _ in seconds[1:]]

    times = race(*(lambda store=store: loop.run_until_complete(steps(store)) for store in stores), rounds=rounds)
    if length == 200:
        record("Pydantic AI load, run and save at 200 / harness", *times, must=2, goal=5)
    else:
        record(f"load, run and save at {length:,}", *times, OTHER, must=1, goal=2)
    record(f"its load and save alone at {length:,}", *map(median, in_store.values()), OTHER, must=1, goal=2)


async def branch_halfway(store, made, entries):
    await store.branch(made.conversation_id, at=len(entries) // 2, expected_revision=made.revision)


CALLS = {
    "first load": lambda store, made, entries: store.load(made.conversation_id),
    "load(limit=20)": lambda store, made, entries: store.load(made.conversation_id, limit=20),
    "read_entry": lambda store, made, entries: store.read_entry(entries[0].id),
    "update": lambda store, made, entries: store.update(made.conversation_id, title="Rain", metadata={"model": "m"}),
    "branch halfway": branch_halfway,
    "fork": lambda store, made, entries: store.fork(made.conversation_id),
    "delete": lambda store, made, entries: store.delete(made.conversation_id),
}


@pytest.mark.parametrize("length", [10, 200])
@pytest.mark.parametrize("name", ["first save", *CALLS])
def test_other_calls(race, record, block, stores, conversation, name, length):
    def contender(store):
        async def saved():
            return (made := conversation(length)), await store.save(made)

        if name == "first save":
            return block(store.save, 3, lambda: conversation(length))
        return block(lambda arguments: CALLS[name](store, *arguments), 3, saved)

    record(f"{name} at {length}", *race(*map(contender, stores), rounds=4), OTHER, must=1, goal=2)


@pytest.mark.parametrize("length", [10, 200])
def test_deleting_a_fork(race, record, block, loop, stores, conversation, length):
    def contender(store):
        loop.run_until_complete(store.save(source := conversation(length)))
        return block(lambda fork: store.delete(fork.conversation_id), 3, lambda: store.fork(source.conversation_id))

    record(f"delete a fork at {length}", *race(*map(contender, stores), rounds=6), OTHER, must=1, goal=2)


@pytest.mark.parametrize("described", [False, True])
def test_first_listing(race, record, block, loop, repo, stores, conversation, described):
    """Each listing has a new repository, so it has no cache and must connect. The peer connects for every call."""

    async def fill(store):
        for number in range(300):
            await store.save(made := conversation(2), scope=f"user-{number % 25}" if described else None)
            if described:
                await store.update(made.conversation_id, title="Rain", metadata={"model": "m", "tags": ["weather"]})

    for store in stores:
        loop.run_until_complete(fill(store))
    with contextlib.ExitStack() as stack:

        def reopened():
            return TLStoreConversationStore(stack.enter_context(tlstore.open(repo.path)))

        ours = block(lambda store: store.list_conversations(), 2, reopened)
        times = race(ours, block(stores[1].list_conversations, 2), rounds=8)
    kind = "with titles and metadata" if described else "plain"
    record(f"list_conversations, the first, 300 {kind}", *times, OTHER, must=1, goal=2)


def test_listing(race, record, block, loop, stores, conversation):
    for store, number in itertools.product(stores, range(500)):
        loop.run_until_complete(store.save(conversation(2), scope=f"user-{number % 25}"))
    forms = {"all 500": {}, "the newest 20": {"limit": 20}, "one scope's 20": {"scope": "user-1"}}
    contenders = [block(partial(store.list_conversations, **form), 3) for form in forms.values() for store in stores]
    times = race(*contenders, rounds=5)
    for name, ours, peer in zip(forms, times[::2], times[1::2], strict=True):
        record(f"list_conversations, {name}", ours, peer, OTHER, must=1, goal=2)
