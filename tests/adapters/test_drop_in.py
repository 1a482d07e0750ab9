"""Changing the class name is enough: each adapter beside the class that it replaces."""

import asyncio
import contextlib
import gc
import inspect
import shutil
import sqlite3
import uuid
import weakref

import aiosqlite
import pytest
from agents import SessionSettings, SQLiteSession
from agents.extensions.memory import AsyncSQLiteSession
from claude_agent_sdk import InMemorySessionStore, SessionStore
from google.adk.events import Event
from google.adk.sessions import DatabaseSessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from sqlalchemy.ext.asyncio import create_async_engine

import tlstore
from tests.adapters.langgraph.graphs import chat, on, say, texts
from tests.adapters.running import on_asyncio, python
from tlstore.adapters.adk import TLStoreSessionService
from tlstore.adapters.claude_agent import TLStoreSessionStore
from tlstore.adapters.langgraph import TLStoreSaver
from tlstore.adapters.openai_agents import TLStoreSession

ITEM = {"role": "user", "content": "hi"}
KEY = {"app_name": "app", "user_id": "u", "session_id": "s"}
REPLACED = {
    SQLiteSession: TLStoreSession,
    AsyncSQLiteSession: TLStoreSession,
    SqliteSaver: TLStoreSaver,
    AsyncSqliteSaver: TLStoreSaver,
    SqliteSessionService: TLStoreSessionService,
    DatabaseSessionService: TLStoreSessionService,
    InMemorySessionStore: TLStoreSessionStore,
    SessionStore: TLStoreSessionStore,
}
PROTOCOLS = "__init__", "__enter__", "__exit__", "__aenter__", "__aexit__"


def calls_of(function):
    """The shortest call, and the fullest with as many arguments as can be by position, and then by name."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.kind not in (2, 4)]
    positional = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
    yield [], {p.name: None for p in parameters if p.default is p.empty}
    yield positional, {p.name: None for p in parameters if p.kind == p.KEYWORD_ONLY}
    yield [], {p.name: None for p in parameters}


@pytest.mark.parametrize(("theirs", "ours"), REPLACED.items(), ids=[kind.__name__ for kind in REPLACED])
def test_every_public_method_takes_the_same_calls(theirs, ours):
    names = [name for name in dir(theirs) if not name.startswith("_") or name in PROTOCOLS]
    assert [name for name in names if not hasattr(ours, name)] == []
    for name in names:
        original, replacement = getattr(theirs, name), getattr(ours, name)
        if not inspect.isroutine(original) or name == "cursor":
            continue
        for by_position, by_name in calls_of(original):
            if not (name.endswith("exit__") and by_name):
                inspect.signature(replacement).bind(*by_position, **by_name)
        # One class serves both forms of these.
        if name not in ("setup", "from_conn_string") and original is not AsyncSQLiteSession.close:
            for is_kind in (inspect.iscoroutinefunction, inspect.isasyncgenfunction):
                assert is_kind(original) == is_kind(replacement), name


@on_asyncio
async def test_every_public_attribute_is_there_or_says_what_to_use():
    async with AsyncSqliteSaver.from_conn_string(":memory:") as awaited:
        with SqliteSaver.from_conn_string(":memory:") as saver, contextlib.closing(SQLiteSession("s")) as session:
            originals = [session, saver, awaited, DatabaseSessionService("sqlite+aiosqlite://")]
    replacements = [TLStoreSession("s"), TLStoreSaver(":memory:"), TLStoreSaver(":memory:"), TLStoreSessionService("")]
    for original, ours in zip(originals, replacements, strict=True):
        for name in {name for name in vars(original) if not name.startswith("_")} - {"loop"}:
            if not hasattr(ours, name):
                with pytest.raises(tlstore.Unsupported, match="no SQL connection"):
                    getattr(ours, name)


@pytest.mark.parametrize("kind", [SQLiteSession, TLStoreSession])
@on_asyncio
async def test_the_forms_and_errors_of_an_openai_session(kind, path):
    settings = SessionSettings(limit=1)
    forms = [
        (kind("s"), ":memory:", 2),
        (kind(session_id="s", db_path=path), path, 4),
        (kind("s", str(path), "agent_sessions", "agent_messages", settings), str(path), 1),
        (kind("s", session_settings={"limit": 1}), ":memory:", 1),
    ]
    for session, _, _ in forms:
        await session.add_items([ITEM, ITEM])
    for session, db_path, count in forms:
        with pytest.raises(TypeError):
            await session.add_items([ITEM, {"role": "user", "content": object()}])
        assert (session.db_path, await session.get_items()) == (db_path, [ITEM] * count)
        session.close()
        session.close()
        for call in (session.get_items(), session.add_items([]), session.pop_item(), session.clear_session()):
            with pytest.raises(RuntimeError, match="closed"):
                await call


@pytest.mark.parametrize("kind", [AsyncSQLiteSession, TLStoreSession])
@on_asyncio
async def test_an_awaited_openai_session_closes_its_file(kind, path):
    session = kind("s", path)
    await session.add_items([ITEM])
    await session.close()
    assert not path.with_name(f"{path.name}-wal").exists()
    with pytest.raises(RuntimeError, match="closed"):
        await session.get_items()


@on_asyncio
async def test_the_store_can_be_named_as_store_with_the_settings_third(repo):
    await TLStoreSession("s", store=repo).add_items([ITEM, ITEM])
    assert await TLStoreSession("s", repo, SessionSettings(limit=1)).get_items() == [ITEM]
    assert (
        await TLStoreSessionService(store=repo).get_session(**KEY) is TLStoreSaver(store=repo).get_tuple(on()) is None
    )


@pytest.mark.parametrize("method", ["get_items", "add_items", "pop_item", "clear_session"])
@on_asyncio
async def test_compaction_does_not_go_around_an_overridden_method(method):
    async def override(self, *arguments):
        return await getattr(TLStoreSession, method)(self, *arguments)

    session = type("Hooked", (TLStoreSession,), {method: override})("s")
    assert await session._get_compaction_snapshot(1) is None
    assert await session._atomic_replace_items([ITEM]) is False


@pytest.mark.parametrize("kind", [SqliteSaver, TLStoreSaver])
def test_the_forms_of_a_saver(kind, path):
    for turn, name in enumerate([":memory:", "", str(path), str(path)]):
        with kind.from_conn_string(name) as saver:
            saver.setup()
            assert saver.is_setup and len(say(chat(saver), str(turn))) == (4 if turn == 3 else 2)
    assert not path.with_name(f"{path.name}-wal").exists()


@pytest.mark.parametrize("kind", [AsyncSqliteSaver, TLStoreSaver])
@on_asyncio
async def test_the_forms_of_an_awaited_saver(kind, path):
    for turn in (1, 2):
        async with kind.from_conn_string(str(path)) as saver:
            await saver.setup()
            assert len((await chat(saver).ainvoke({"messages": [("user", "hi")]}, on()))["messages"]) == 2 * turn
    assert not path.with_name(f"{path.name}-wal").exists()


@pytest.mark.parametrize("kind", [AsyncSqliteSaver, TLStoreSaver])
@on_asyncio
async def test_a_subclass_that_overrides_both_forms_sees_an_awaited_call_once(kind):
    calls = []

    class Audited(kind):
        def put(self, *arguments):
            calls.append("put")
            return super().put(*arguments)

        async def aput(self, *arguments):
            calls.append("aput")
            return await super().aput(*arguments)

    async with Audited.from_conn_string(":memory:") as saver:
        await saver.aput(on(checkpoint_ns=""), empty_checkpoint(), {}, {})
    assert calls == ["aput"]


def test_history_filters_find_what_the_sqlite_saver_finds():
    run = uuid.UUID(int=1)
    metadata = [
        {"a": {"b": {"c": 1}, "n": None}},
        {"a": {"b": "x"}},
        {"a": [1], "ok": True},
        {"a": 1.0, "run": str(run)},
    ]
    filters = [
        {"a.b.c": 1}, {"a.b": "x"}, {"a.b": {"c": 1}}, {"a.n": None}, {"a.b.c": None}, {"a": [1]}, {"a": 1},
        {"ok": True}, {"run": run}, {"a.b.c": 1, "ok": True}, {"a.b.c.d": 1}, {},
    ]  # fmt: skip

    def found(kind):
        with kind.from_conn_string(":memory:") as saver:
            for step, each in enumerate(metadata):
                saver.put(on(checkpoint_ns=""), empty_checkpoint(), each | {"step": step}, {})
            return [[match.metadata["step"] for match in saver.list(on(), filter=each)] for each in filters]

    assert found(TLStoreSaver) == found(SqliteSaver)


ADK_FORMS = [
    (SqliteSessionService, lambda kind: kind("a b.db"), True),
    (SqliteSessionService, lambda kind: kind(db_path="sqlite:///a%20b.db"), True),
    (SqliteSessionService, lambda kind: kind("sqlite+aiosqlite:///./a b.db?mode=rwc"), True),
    (SqliteSessionService, lambda kind: kind(db_path=":memory:"), False),
    (SqliteSessionService, lambda kind: kind(""), False),
    (DatabaseSessionService, lambda kind: kind(db_url="sqlite+aiosqlite:///a b.db"), True),
    (DatabaseSessionService, lambda kind: kind("sqlite+aiosqlite:///a b.db?timeout=9", pool_pre_ping=True), True),
    (DatabaseSessionService, lambda kind: kind("sqlite+aiosqlite:///:memory:", echo=False), False),
    (DatabaseSessionService, lambda kind: kind("sqlite+aiosqlite://"), False),
]


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(("theirs", "make", "lasts"), ADK_FORMS)
@on_asyncio
async def test_the_forms_of_an_adk_service(theirs, make, lasts, swapped, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    service = make(TLStoreSessionService if swapped else theirs)
    await service.append_event(await service.create_session(**KEY), Event(author="user"))
    await service.close()
    assert [file.name for file in tmp_path.glob("*") if file.name != "a b.db-lock"] == ["a b.db"] * lasts
    if lasts:
        assert len((await service.get_session(**KEY)).events) == 1
        await service.close()


@pytest.mark.parametrize("kind", [DatabaseSessionService, TLStoreSessionService])
@on_asyncio
async def test_the_calls_that_only_the_database_service_has(kind, path):
    async with kind(f"sqlite+aiosqlite:///{path}") as service:
        await service.prepare_tables()
        await service.create_session(**KEY)
        await service.delete_session(*KEY.values())
        assert await service.get_session(**KEY) is None
    for arguments in ({}, {"db_url": "sqlite+aiosqlite://", "db_engine": object()}):
        with pytest.raises(ValueError, match="one of"):
            kind(**arguments)


@on_asyncio
async def test_a_url_can_open_a_store_for_reading_only(repo, path):
    await TLStoreSessionService(repo).create_session(**KEY)
    async with TLStoreSessionService(f"sqlite:///{path}?mode=ro") as service:
        session = await service.get_session(**KEY)
        with pytest.raises(tlstore.Unsupported, match="readonly"):
            await service.append_event(session, Event(author="user"))


@pytest.mark.parametrize("kind", [InMemorySessionStore, TLStoreSessionStore])
@on_asyncio
async def test_the_helpers_of_a_claude_store(kind):
    store, key, entry = kind(), {"project_key": "p", "session_id": "s"}, {"type": "user", "uuid": "a"}
    for each in (key, key | {"subpath": "subagents/a"}, key | {"project_key": "q"}):
        await store.append(each, [entry])
    assert (store.size, store.get_entries(key)) == (2, [entry])
    store.clear()
    assert (store.size, store.get_entries(key), await store.list_subkeys(key)) == (0, [], [])


def test_clearing_a_claude_store_spares_other_sessions(repo):
    repo.create("claude/mine/too")
    TLStoreSessionStore(repo).clear()
    assert repo.count() == 1


def test_what_cannot_carry_over_is_refused_with_the_alternative(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        refused = [
            (lambda: TLStoreSaver(connection), "tlstore import"),
            (lambda: TLStoreSaver(conn=aiosqlite.connect(":memory:")), "tlstore import"),
            (lambda: TLStoreSessionService(db_engine=create_async_engine("sqlite+aiosqlite://")), "tlstore import"),
            (lambda: TLStoreSession("s", "a.db", "chats"), "a prefix"),
            (lambda: TLStoreSession("s", "a.db", messages_table="said"), "a prefix"),
            (lambda: TLStoreSessionService("postgresql+asyncpg://me:hunter2@/chats"), "sqlite:///"),
            (lambda: TLStoreSessionService("sqlite:///a.db?nolock=1"), "tlstore.open"),
            (lambda: TLStoreSessionService("sqlite:///a.db", creator=print), "tlstore.open"),
        ]
        for call, alternative in refused:
            with pytest.raises(tlstore.Unsupported, match=alternative) as raised:
                call()
            assert "hunter2" not in str(raised.value)
    assert list(tmp_path.iterdir()) == []


def test_the_old_file_is_refused_with_the_way_to_bring_it(path):
    SQLiteSession("s", path).close()
    with pytest.raises(tlstore.Unsupported, match="tlstore import"):
        TLStoreSession("s", path)


@on_asyncio
async def test_a_file_closes_with_its_last_adapter_and_a_repository_never(path, tmp_path):
    first, second = TLStoreSession("s", path), TLStoreSaver(path)
    await first.add_items([ITEM])
    first.close()
    say(chat(second), "a")
    second.close()
    with tlstore.open(shutil.copy(path, tmp_path / "copy.db")) as copy:
        TLStoreSession("s", copy).close()
        await TLStoreSessionService(copy).close()
        assert (await TLStoreSession("s", copy).get_items(), texts(chat(TLStoreSaver(copy)))) == (
            [ITEM],
            ["a", "echo a"],
        )


@on_asyncio
async def test_threads_that_open_and_close_one_file_never_get_a_closed_store(path):
    def requests():
        for _ in range(15):
            with TLStoreSaver.from_conn_string(str(path)) as saver:
                saver.put(on(checkpoint_ns=""), empty_checkpoint(), {}, {})

    await asyncio.gather(*(asyncio.to_thread(requests) for _ in range(3)))
    assert len(list(TLStoreSaver(path).list(None))) == 45


@on_asyncio
async def test_a_dropped_adapter_leaves_no_dead_proxy_on_the_heap():
    def proxies():
        gc.collect()
        return sum(type(thing) in weakref.ProxyTypes for thing in gc.get_objects())

    before = proxies()
    await TLStoreSaver(":memory:").aget_tuple(on())
    assert proxies() <= before


MOVED = """
import importlib, sys
for adapter, module, name in zip(*[iter(sys.argv[1:])] * 3):
    delattr(importlib.import_module(module), name)
    try:
        importlib.import_module(f"tlstore.adapters.{adapter}")
    except ImportError as error:
        print(error)
"""


def test_a_name_that_has_moved_is_reported_as_an_unsupported_version():
    child = python(
        MOVED,
        *("openai_agents", "agents.memory.session", "_CompactionSnapshot"),
        *("claude_agent", "claude_agent_sdk", "fold_session_summary"),
        *("adk", "google.adk.sessions._session_util", "extract_json_safe_state_delta"),
        *("langgraph", "langgraph.checkpoint.base", "TranscriptConflictError"),
    )
    assert [line.partition(" is not supported (cannot import name")[0] for line in child.stdout.splitlines()] == [
        f"this version of {package}" for package in ("agents", "claude_agent_sdk", "google.adk", "langgraph")
    ], child.stderr
