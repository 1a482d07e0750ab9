"""What holds for every adapter."""

import asyncio
import os
import shutil

import pytest
from google.adk.events import Event, EventActions
from google.genai.types import Content, Part
from pydantic_ai import Conversation, DeferredToolRequests, ToolCallPart

import tlstore
import tlstore.aio
from tests.adapters.pydantic_ai import conversations
from tests.adapters.running import on_asyncio, python, write_lock_held
from tests.storage.processes import descriptors_under
from tests.systems import needs_fork, needs_symlinks, removes_open_files
from tlstore.adapters.adk import TLStoreSessionService
from tlstore.adapters.claude_agent import TLStoreSessionStore
from tlstore.adapters.interface import Backend
from tlstore.adapters.openai_agents import TLStoreSession
from tlstore.adapters.pydantic_ai import TLStoreConversationStore
from tlstore.transfer import export, import_paths

SECRET = "sk-ant-api03-" + "Zx9Qw8Er7Ty6Ui5Op4As3Df2Gh1Jk0Lm" * 2


class OpenAI:
    id = "chat"

    def __init__(self, store):
        self.session = TLStoreSession(self.id, store)

    async def say(self, text):
        await self.session.add_items([{"role": "user", "content": text}])

    async def heard(self):
        return [item["content"] for item in await self.session.get_items()]


class Claude:
    id = "claude/p/s"

    def __init__(self, store):
        self.store, self.key = TLStoreSessionStore(store), {"project_key": "p", "session_id": "s"}

    async def say(self, text):
        entry = {"type": "user", "uuid": os.urandom(8).hex(), "message": {"role": "user", "content": text}}
        await self.store.append(self.key, [entry])

    async def heard(self):
        return [entry["message"]["content"] for entry in await self.store.load(self.key) or []]


class ADK:
    id = "adk/app/u/s"

    def __init__(self, store):
        self.service, self.key = TLStoreSessionService(store), {"app_name": "app", "user_id": "u", "session_id": "s"}

    async def say(self, text):
        session = await self.service.get_session(**self.key) or await self.service.create_session(**self.key)
        actions = EventActions(state_delta=dict.fromkeys(["last", "user:last", "app:last"], text))
        content = Content(role="user", parts=[Part(text=text)])
        await self.service.append_event(session, Event(author="user", content=content, actions=actions))

    async def heard(self):
        session = await self.service.get_session(**self.key)
        return [event.content.parts[0].text for event in session.events] if session else []


class PydanticAI:
    id = "pydantic-ai/chat"

    def __init__(self, store):
        self.store = TLStoreConversationStore(store)

    async def say(self, text):
        conversation = await self.store.load("chat") or Conversation(conversation_id="chat")
        conversation.messages.append(conversations.ask(text))
        conversation.deferred_tool_requests = DeferredToolRequests(calls=[ToolCallPart("echo", {"text": text})])
        await self.store.save(conversation, scope="ann")
        await self.store.update("chat", title=text, metadata={"last": text})

    async def heard(self):
        conversation = await self.store.load("chat")
        return conversations.texts(conversation) if conversation else []


@pytest.fixture(params=[OpenAI, Claude, ADK, PydanticAI])
def adapter(request):
    return request.param


def resolve(path):
    return Backend(path)._sessions


def on_disk(path):
    return b"".join(file.read_bytes() for file in path.parent.glob(f"{path.name}*"))


@on_asyncio
async def test_every_kind_of_store_reaches_the_same_session(adapter, repo, path):
    async with tlstore.aio.open(path) as async_repo:
        for number, store in enumerate((str(path), path, repo, async_repo)):
            await adapter(store).say(str(number))
        with repo.acquire(adapter.id, "sync") as run:
            await adapter(run).say("4")
        async with async_repo.acquire(adapter.id, "async") as run:
            await adapter(run).say("5")
    assert await adapter(path).heard() == list("012345")


@on_asyncio
async def test_each_store_in_memory_is_separate(adapter):
    first, second = adapter(":memory:"), adapter(":memory:")
    await first.say("a")
    assert (await first.heard(), await second.heard()) == (["a"], [])


def test_an_adapter_refuses_an_invalid_store_at_once(adapter, tmp_path):
    with pytest.raises(tlstore.InvalidInput, match="store must be"):
        adapter(7)
    with pytest.raises(tlstore.NotFound, match="directory"):
        adapter(tmp_path / "missing" / "store.db")


@on_asyncio
async def test_a_read_creates_nothing(adapter, repo):
    assert await adapter(repo).heard() == []
    assert repo.list() == []


@on_asyncio
async def test_the_session_is_listed_shown_found_and_deleted(adapter, repo):
    live = adapter(repo)
    await live.say("a rare quokka")
    assert await live.heard() == ["a rare quokka"]
    assert [(summary.id, summary.message_count) for summary in repo.list()] == [(adapter.id, 1)]
    (summary,), (entry,) = repo.list(order="message"), repo.durable(adapter.id).transcript()
    assert (summary.preview, summary.last_message_at) == ("a rare quokka", entry.timestamp)
    assert [(entry.role, entry.content) for entry in repo.durable(adapter.id).transcript()] == [
        ("user", "a rare quokka")
    ]
    assert {hit.session_id for hit in repo.search("quokka")} == {adapter.id}
    repo.delete(adapter.id)
    assert await live.heard() == []
    await live.say("again")
    assert await live.heard() == ["again"]


@on_asyncio
async def test_an_adapter_carries_on_after_another_writer_empties_its_session(adapter, repo, path):
    live = adapter(path)
    await live.say("a")
    assert await live.heard() == ["a"]
    repo.durable(adapter.id).pop()
    await live.say("b")
    assert await live.heard() == ["b"]


@on_asyncio
async def test_the_policy_covers_messages_titles_and_state(adapter, path):
    with tlstore.open(path, policy=tlstore.PersistencePolicy(redact_secrets=True)) as repo:
        await adapter(repo).say(f"my key is {SECRET}")
        assert (await adapter(repo).heard())[0].startswith("my key is ")
    assert b"my key is" in on_disk(path)
    assert SECRET[-20:].encode() not in on_disk(path)


@on_asyncio
async def test_a_scrub_covers_everything_that_an_adapter_stored(adapter, path):
    with tlstore.open(path) as repo:
        live = adapter(repo)
        await live.say("the word is quokka")
        assert await live.heard() == ["the word is quokka"]
        repo.scrub("quokka")
        assert "quokka" not in (await live.heard())[0]
        await live.say("more")
        assert repo.check() == []
    assert b"quokka" not in on_disk(path)


@on_asyncio
async def test_a_conversation_carries_on_in_the_store_that_it_was_exported_to(adapter, repo, tmp_path):
    for text in "ab":
        await adapter(repo).say(text)
    export(repo, tmp_path / "all.jsonl")
    with tlstore.open(tmp_path / "other.db") as other:
        await adapter(other).say("unrelated")
        other.delete(adapter.id)
        import_paths(other, tmp_path / "all.jsonl")
        assert other.load(adapter.id).metadata == repo.load(adapter.id).metadata
        await adapter(other).say("c")
        assert await adapter(other).heard() == ["a", "b", "c"]


@on_asyncio
async def test_adapters_respect_leases_and_fences(adapter, repo):
    await adapter(repo).say("a")
    with repo.acquire(adapter.id, "old") as old:
        with pytest.raises(tlstore.SessionBusy):
            await adapter(repo).say("unleased")
        with repo.acquire(adapter.id, "new", force=True) as new:
            for call in (adapter(old).say("fenced"), adapter(old).heard()):
                with pytest.raises(tlstore.Fenced):
                    await call
            await adapter(new).say("b")
    assert await adapter(repo).heard() == ["a", "b"]


@on_asyncio
async def test_opening_and_reading_do_not_wait_for_the_write_lock(adapter, repo, path):
    await adapter(repo).say("a")
    with write_lock_held(repo):
        write = asyncio.ensure_future(adapter(path).say("b"))
        await asyncio.sleep(0.02)
        assert (await adapter(path).heard(), write.done()) == (["a"], False)
    await write
    assert await adapter(path).heard() == ["a", "b"]


@needs_symlinks
def test_every_path_to_a_file_shares_one_repository(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    shared = resolve(path)
    os.symlink(path, "link.db")
    assert all(resolve(name) is shared for name in (str(path), path.name, f"./{path.name}", "link.db"))
    assert resolve("other.db") is not shared


def test_a_closed_repository_is_not_shared(path):
    resolve(path).close()
    assert resolve(path).list() == []


@removes_open_files
@pytest.mark.parametrize("pattern", ["store.db", "store.db*"])
@on_asyncio
async def test_a_file_that_is_deleted_and_made_anew_starts_empty(path, pattern):
    await OpenAI(path).say("old")
    assert await OpenAI(path).heard() == ["old"]
    for file in list(path.parent.glob(pattern)):
        file.unlink()
    await OpenAI(path).say("new")
    assert await OpenAI(path).heard() == ["new"]
    with tlstore.open(path) as repo:
        assert [entry.content for entry in repo.durable("chat").transcript()] == ["new"]


def test_files_that_no_adapter_uses_do_not_all_stay_open(tmp_path):
    for number in range(40):
        TLStoreSession("chat", tmp_path / f"{number}.db")
    open_files = descriptors_under(tmp_path)
    assert 0 < sum(str(file) in open_files for file in tmp_path.glob("*.db")) <= 16


FORKING = """
import asyncio, os, sys
from tlstore.adapters.interface import Backend, sharing

async def say(text):
    backend = Backend(sys.argv[1])
    entries = backend.encode_all([{"role": "user", "content": text}])
    await backend.awrite(lambda store: store.open("chat").append(entries))

asyncio.run(say("before"))
sharing._lock.acquire()  # As another thread may have it.
if os.fork() == 0:
    import signal; signal.alarm(60)
    asyncio.run(say("child"))
    sys.exit()
sharing._lock.release()
assert os.wait()[1] == 0
asyncio.run(say("after"))
if os.fork() == 0:  # This leaves the parent with a WAL and no connection.
    os._exit(0)
os.wait()
"""


@needs_fork
def test_a_shared_repository_crosses_a_fork_and_is_one_file_after_exit(path):
    child = python(FORKING, path)
    assert child.returncode == 0, child.stderr
    with tlstore.open(shutil.copy(path, path.with_name("copy.db"))) as repo:
        assert [entry.content for entry in repo.durable("chat").transcript()] == ["before", "child", "after"]


@pytest.mark.parametrize(
    ("module", "framework", "extra"),
    [
        ("openai_agents", "agents", "openai-agents"),
        ("claude_agent", "claude_agent_sdk", "claude-agent"),
        ("adk", "google.adk", "adk"),
        ("pydantic_ai", "pydantic_ai", "pydantic-ai"),
    ],
)
def test_a_missing_framework_gives_the_install_command(module, framework, extra):
    child = python(f"import sys; sys.modules[{framework!r}] = None; import tlstore.adapters.{module}")
    assert child.stderr.splitlines()[-1].startswith("ImportError: ")
    assert f'pip install "tlstore[{extra}]"' in child.stderr.splitlines()[-1]


def test_importing_tlstore_loads_no_framework():
    child = python("import sys, tlstore, tlstore.aio, tlstore.adapters.interface.sharing; print(*sys.modules)")
    loaded = set(child.stdout.split())
    assert "tlstore.adapters.interface.sharing" in loaded
    assert not loaded & {"agents", "claude_agent_sdk", "google.adk", "langgraph", "pydantic", "anyio"}
