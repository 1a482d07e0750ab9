"""A repository call on a framework's session either reaches the framework, or is refused and changes nothing."""

import contextlib
import sqlite3

import pytest
from langchain_core.messages import HumanMessage

import tlstore
from tests.adapters.langgraph.graphs import chat, on, shown, texts
from tests.adapters.running import on_asyncio
from tests.adapters.test_stores import ADK, Claude, OpenAI
from tlstore.adapters.interface import Backend
from tlstore.adapters.langgraph import TLStoreSaver
from tlstore.transfer import export, import_paths

NEW = {"role": "user", "content": "new"}


class LangGraph:
    id = "thread"

    def __init__(self, store):
        self.graph = chat(TLStoreSaver(store), node=lambda state: {})

    async def say(self, text):
        await self.graph.ainvoke({"messages": [HumanMessage(text)]}, on(self.id))

    async def heard(self):
        return texts(self.graph, on(self.id))


def entry(repo, id, index):
    return repo.durable(id).messages()[index].id


def archive(repo, id):
    base = repo.load(id)
    staged = base.copy()
    staged.archive(through=base.messages[1].id, summary="new")
    repo.checkpoint_retrieval_window(base, staged)


def admit(repo, id):
    repo.inbox.deliver(id, NEW)
    repo.inbox.admit(repo.load(id))


def switch(repo, id):
    last = entry(repo, id, 2)
    repo.branch(id, before=entry(repo, id, 1))
    repo.switch(id, to=last)


def saved(change):
    return lambda repo, id: repo.update(id, lambda session: change(session.messages))


# Each call, and what a framework that allows it then sees in place of a, b, c.
CALLS = {
    "append": (lambda repo, id: repo.durable(id).append([NEW]), "a b c new"),
    "commit_turn": (lambda repo, id: repo.durable(id).commit_turn("turn", [NEW]), "a b c new"),
    "insert": (saved(lambda messages: messages.insert(1, NEW)), "a new b c"),
    "admit": (admit, "a b c new"),
    "edit": (saved(lambda messages: messages.__setitem__(1, messages[1].replace(content="new"))), "a new c"),
    "remove": (saved(lambda messages: messages.__delitem__(1)), "a c"),
    "pop": (lambda repo, id: repo.durable(id).pop(), "a b"),
    "rewind": (lambda repo, id: repo.rewind(id, before=entry(repo, id, 1)), "a"),
    "archive": (archive, "new c"),
    "branch": (lambda repo, id: repo.branch(id, before=entry(repo, id, 1)), "a"),
    "switch": (switch, "a b c"),
    "fork": (lambda repo, id: repo.fork(id, f"{id}2"), "a b c"),
    "fork a part": (lambda repo, id: repo.fork(id, f"{id}2", before=entry(repo, id, 1)), "a b c"),
    "rename": (lambda repo, id: repo.rename(id, "title"), "a b c"),
    "metadata": (lambda repo, id: repo.update(id, lambda session: session.metadata.update(folder="f")), "a b c"),
    "annotate": (lambda repo, id: repo.durable(id).annotate(entry(repo, id, 0), {"rating": 1}), "a b c"),
}
ALWAYS = {"pop", "rewind", "rename", "metadata", "annotate"}
ALLOWED = {
    OpenAI: set(CALLS),
    Claude: ALWAYS | {"branch", "switch"},
    ADK: ALWAYS | {"fork"},
    LangGraph: ALWAYS | {"append", "commit_turn", "insert", "edit", "remove"},
}


async def started(adapter, repo):
    live = adapter(repo)
    for text in "abc":
        await live.say(text)
    assert await live.heard() == ["a", "b", "c"]
    return live


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("adapter", ALLOWED)
@on_asyncio
async def test_a_call_does_the_right_thing_or_is_refused(adapter, name, repo):
    live, (call, expected) = await started(adapter, repo), CALLS[name]
    if name in ALLOWED[adapter]:
        call(repo, adapter.id)
    else:
        with pytest.raises(tlstore.Unsupported, match=f"session '{adapter.id}' belongs to"):
            call(repo, adapter.id)
        assert (shown(repo, adapter.id), repo.count()) == (["a", "b", "c"], 1)
        assert len(repo.inbox.pending(adapter.id)) == (name == "admit")
        expected = "a b c"
    if adapter is LangGraph and name in ("append", "commit_turn", "insert"):
        expected = "a b c"  # They are notes for people.
    await live.say("d")
    assert await live.heard() == [*expected.split(), "d"]
    assert repo.check() == []


@on_asyncio
async def test_a_fork_of_an_adk_session_has_its_events_and_state_and_is_guarded_too(repo):
    live = await started(ADK, repo)
    repo.fork(ADK.id, "adk/app/u/copy")
    original = await live.service.get_session(**live.key)
    copy = await live.service.get_session(**live.key | {"session_id": "copy"})
    assert (copy.events, copy.state) == (original.events, original.state)
    with pytest.raises(tlstore.Unsupported):
        archive(repo, "adk/app/u/copy")


@pytest.mark.parametrize("adapter", [Claude, LangGraph])
@on_asyncio
async def test_a_session_that_was_created_first_is_guarded_from_the_adapters_first_write(adapter, repo):
    repo.create(adapter.id)
    with repo.acquire(adapter.id, "run") as run:
        await started(adapter, run)
        with pytest.raises(tlstore.Unsupported):
            archive(run, adapter.id)


def test_the_id_alone_guards_nothing(repo):
    for id in (ADK.id, Claude.id):
        repo.durable(id).append([NEW] * 3)
        archive(repo, id)
        assert len(repo.durable(id).read_messages()) == 2


@pytest.mark.parametrize("marked", [True, False], ids=["marked", "as in format 1"])
@pytest.mark.parametrize("adapter", [Claude, ADK, LangGraph])
@on_asyncio
async def test_the_guard_comes_through_an_export(adapter, marked, path, tmp_path):
    with tlstore.open(path) as repo:
        await started(adapter, repo)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("UPDATE sessions SET framework = iif(?, framework, NULL)", [marked])
    with tlstore.open(path) as repo, tlstore.open(tmp_path / "other.db") as other:
        export(repo, tmp_path / "all.jsonl")
        assert [import_paths(other, tmp_path / "all.jsonl").problems for _ in range(2)] == [0, 0]
        with pytest.raises(tlstore.Unsupported):
            archive(other, adapter.id)


@on_asyncio
async def test_one_adapter_cannot_write_to_the_session_of_another(repo):
    live, intruder = await started(LangGraph, repo), OpenAI(repo)
    intruder.session.session_id = LangGraph.id
    for call in (intruder.say("x"), intruder.session.pop_item(), intruder.session.clear_session()):
        with pytest.raises(tlstore.Conflict, match="belongs to LangGraph"):
            await call
    assert await live.heard() == ["a", "b", "c"]


def test_an_outside_framework_that_names_itself_is_guarded_from_every_change(repo):
    backend = Backend(repo, framework="mine")
    backend.write(
        lambda store: store.open("s").append(backend.encode_all([{**NEW, "content": text} for text in "abc"]))
    )
    for name in CALLS.keys() - {"rename", "metadata", "annotate"}:
        with pytest.raises(tlstore.Unsupported, match="'mine'"):
            CALLS[name][0](repo, "s")
    repo.scrub("new")
    assert repo.delete("s").ids == ["s"]
