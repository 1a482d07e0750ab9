"""Each adapter beside its framework's own store."""

import asyncio
import contextlib
import itertools
import json
import sqlite3

import aiosqlite
import pytest
from agents import SQLiteSession
from claude_agent_sdk import InMemorySessionStore
from google.adk.events import Event, EventActions
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.genai import types
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from benchmarks import langgraph_graph
from benchmarks.timing import names
from tlstore.adapters.adk import TLStoreSessionService
from tlstore.adapters.claude_agent import TLStoreSessionStore
from tlstore.adapters.langgraph import TLStoreSaver
from tlstore.adapters.openai_agents import TLStoreSession

OTHER = "Other adapter calls: tlstore, the framework's store, and the ratio"


@pytest.fixture
def openai_sides(repo, tmp_path):
    """Two functions that make a session: ours and the SDK's."""
    with contextlib.ExitStack() as stack:
        yield (
            lambda id: TLStoreSession(id, repo),
            lambda id: stack.enter_context(contextlib.closing(SQLiteSession(id, tmp_path / "openai.db"))),
        )


def test_openai_add_items(race, record, block, corpus, openai_sides):
    times = race(*(block(make("chat").add_items, 25, corpus.turns().__next__) for make in openai_sides), rounds=60)
    record("adapter add_items / OpenAI", *times, must=1.1, goal=2)


@pytest.mark.parametrize(("length", "must", "goal"), [(100, 2, 4), (1000, 6, 12)])
def test_openai_step(race, record, block, loop, corpus, openai_sides, length, must, goal):
    def contender(make):
        name, turns = names("chat-"), corpus.turns()

        def run():
            session = make(name())

            async def step(turn):
                await session.get_items()
                await session.add_items(turn)

            # One step to warm up, then five that straddle the length.
            loop.run_until_complete(session.add_items(corpus.messages(length - 12)))
            return block(step, 6, turns.__next__)()[1:]

        return run

    record(
        f"adapter step at {length:,} / OpenAI", *race(*map(contender, openai_sides), rounds=40), must=must, goal=goal
    )


def test_openai_64_tasks(race, record, block, corpus, openai_sides):
    def contender(make):
        sessions, turns = [make(f"chat-{number}") for number in range(64)], corpus.turns()

        async def task(session):
            for _ in range(5):
                await session.add_items(next(turns))

        return block(lambda: asyncio.gather(*map(task, sessions)))

    record("adapter, 64 tasks x 5 turns / OpenAI", *race(*map(contender, openai_sides), rounds=15), must=3, goal=6)


@pytest.mark.parametrize("name", ["get_items(limit=20)", "pop_item", "clear_session", "new session object and read"])
def test_openai_other(race, record, block, loop, corpus, openai_sides, name):
    def contender(make):
        session = make("chat")
        loop.run_until_complete(session.add_items(corpus.messages(1000)))
        if name == "clear_session":
            return block(lambda _: session.clear_session(), 3, lambda: session.add_items(corpus.messages(100)))
        calls = {"get_items(limit=20)": lambda: session.get_items(20), "pop_item": session.pop_item}
        return block(calls.get(name, lambda: make("chat").get_items(20)), 10)

    record(f"OpenAI {name}", *race(*map(contender, openai_sides), rounds=10), table=OTHER, must=1, goal=2)


@pytest.mark.parametrize("length", [10, 100, 1000])
def test_openai_opened_for_each_request(race, record, block, corpus, tmp_path, length):
    """Nothing else has the file open, so each request opens and closes it."""

    def contender(kind):
        path, name, turns = tmp_path / f"{kind.__name__}.db", names("chat-"), corpus.turns()

        async def prepare():
            with contextlib.closing(kind(id := name(), path)) as session:
                await session.add_items(corpus.messages(length))
            return id, next(turns)

        async def request(prepared):
            id, (question, *answer) = prepared
            with contextlib.closing(kind(id, path)) as session:
                await session.get_items()
                await session.add_items([question])
                await session.add_items(answer)

        return block(request, 3, prepare)

    times = race(contender(TLStoreSession), contender(SQLiteSession), rounds=5 if length > 100 else 15)
    record(f"OpenAI open, read {length:,}, write twice and close", *times, table=OTHER, must=1, goal=2)


@pytest.mark.parametrize("interface", ["sync", "async"])
def test_langgraph(race, record, block, loop, corpus, repo, tmp_path, interface):
    async def connect():
        return await aiosqlite.connect(tmp_path / "saver.db")

    async def async_saver():
        return AsyncSqliteSaver(connection)

    if interface == "sync":
        connection = sqlite3.connect(tmp_path / "saver.db", check_same_thread=False)
        peer, run_turn = SqliteSaver(connection), langgraph_graph.run_turn
    else:
        connection = loop.run_until_complete(connect())
        peer, run_turn = loop.run_until_complete(async_saver()), langgraph_graph.arun_turn

    def contender(saver):
        graph = langgraph_graph.build(saver)
        turn = block(lambda messages: run_turn(graph, "thread", messages), 1, corpus.exchanges().__next__)
        for _ in range(180):
            turn()
        return turn

    times = race(contender(TLStoreSaver(repo)), contender(peer), rounds=20)
    repo.close()
    if closing := connection.close():
        loop.run_until_complete(closing)
    if interface == "sync":
        sizes = (sum(file.stat().st_size for file in tmp_path.glob(f"{name}.db*")) for name in ("tlstore", "saver"))
        record("LangGraph, bytes after 200 turns / SqliteSaver", *sizes, unit="B", must=20, goal=50)
    record(f"LangGraph, a late turn, {interface} / SqliteSaver", *times, must=1.1, goal=2)


def adk_events(corpus):
    for number, message in enumerate(itertools.cycle(corpus.pool)):
        content = types.Content(role="user", parts=[types.Part(text=json.dumps(message))])
        actions = EventActions(state_delta={"step": number} if number % 4 == 0 else {})
        yield Event(author="user", invocation_id="run", content=content, actions=actions)


@pytest.mark.parametrize("name", ["append_event", "get_session", "list_sessions", "create_session"])
def test_adk(race, record, block, loop, corpus, repo, tmp_path, name):
    owner = {"app_name": "app", "user_id": "user"}

    def contender(service):
        session = loop.run_until_complete(service.create_session(**owner))
        append = block(lambda event: service.append_event(session, event), 20, adk_events(corpus).__next__)
        for _ in range(5):
            append()
        if name == "append_event":
            return append
        key = {"session_id": session.id} if name == "get_session" else {}
        return block(lambda: getattr(service, name)(**owner, **key), 5)

    times = race(
        contender(TLStoreSessionService(repo)), contender(SqliteSessionService(str(tmp_path / "adk.db"))), rounds=20
    )
    if name == "append_event":
        record("ADK append_event / SqliteSessionService", *times, must=3, goal=6)
    else:
        record(f"ADK {name}", *times, table=OTHER)


@pytest.mark.parametrize("name", ["append", "load", "list_sessions", "list_session_summaries"])
def test_claude(race, record, block, loop, corpus, repo, name):
    """The SDK ships no durable store, so the peer here writes nothing to disk."""
    key = {"project_key": "project", "session_id": "session"}

    def contender(store):
        uuid, turns = names("uuid-"), corpus.turns()

        def entries():
            return [{"type": message["role"], "uuid": uuid(), "message": message} for message in next(turns)]

        append = block(lambda batch: store.append(key, batch), 25, entries)
        for _ in range(10):
            append()
        if name == "append":
            return append
        return block(lambda: getattr(store, name)(key if name == "load" else "project"), 10)

    times = race(contender(TLStoreSessionStore(repo)), contender(InMemorySessionStore()), rounds=10)
    record(f"Claude {name} (the peer is in memory)", *times, table=OTHER)
