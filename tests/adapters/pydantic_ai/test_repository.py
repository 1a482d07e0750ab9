"""Conversations through the repository: views, edits, removal, the policy and transfer."""

import pytest
from pydantic_ai import Conversation
from pydantic_ai.conversation_store import ConversationConflict

import tlstore
from tests.adapters.pydantic_ai.conversations import IMAGE, agent, approve, rich, say, start, texts, turn
from tests.adapters.running import on_asyncio
from tests.maintenance.files import KEY, stored_bytes
from tlstore.adapters.pydantic_ai import TLStoreConversationStore
from tlstore.model.display import parts_of
from tlstore.transfer import export, import_paths

ID = "pydantic-ai/chat"


@on_asyncio
async def test_a_conversation_is_shown_previewed_and_found(store, repo):
    await store.save(await agent("sleet").run("weather Oslo", conversation=Conversation(conversation_id="chat")))
    chat = repo.durable(ID)
    assert [(entry.role, entry.content, [call.name for call in entry.tool_calls]) for entry in chat.transcript()] == [
        ("user", "weather Oslo", []),
        ("assistant", "", ["weather"]),
        ("tool", "sleet", []),
        ("assistant", "seen 3", []),
    ]
    assert repo.list()[0].preview == "seen 3"
    ids = [entry.id for entry in await store.load_entries("chat")]
    assert [entry.entry_id for entry in chat.transcript()] == ids
    assert [len(repo.search(word)) for word in ("sleet", "Oslo", "brief", "part_kind", "complete")] == [1, 2, 1, 0, 0]


@on_asyncio
async def test_a_window_and_a_conversion_keep_the_system_prompt_of_the_first_request(store, repo):
    for prompt in ("one", "two"):
        await turn(store, "chat", prompt)
    chat, brief = repo.durable(ID), ("system", "Be brief")
    whole, window = (chat.read_messages(limit, dialect="chat") for limit in (None, 2))
    assert [(body["role"], body["content"]) for body in whole[:2]] == [brief, ("user", "one")]
    assert [(body["role"], body["content"]) for body in window] == [brief, ("user", "two"), ("assistant", "seen 3")]


@on_asyncio
async def test_files_are_attachments_and_their_bytes_are_not_searched(store, repo):
    entries = await store.save(Conversation(conversation_id="chat", messages=rich("a")))
    chat = repo.durable(ID)
    assert [[each.kind for each in entry.attachments] for entry in chat.transcript() if entry.attachments] == [
        ["image", "image", "document"],
        ["image", "image"],
        ["image"],
    ]
    assert chat.attachment(entries[0].id, 0) == chat.attachment(entries[2].id, 1) == IMAGE
    assert [entry.is_error for entry in chat.transcript() if entry.role == "tool"] == [False, True, False]
    assert [part.text for part in parts_of(chat.read_messages(repair=False)[4])] == ["[retry-feedback]"]
    assert not repo.search("iVBORw0KGgr7*") and not repo.search("SEALED")


@on_asyncio
async def test_the_title_and_metadata_are_the_sessions(store, repo):
    await start(store, "chat", "a", scope="ann")
    revision = (await store.update("chat", title="One", metadata={"old": 1})).revision
    await store.update("chat", metadata={"team": "red"})
    assert [(each.id, each.title) for each in repo.list(where={"team": "red", "__scope__": "ann"})] == [(ID, "One")]
    assert repo.list(where={"old": 1}) == [] and (await store.list_conversations())[0].title == "One"
    repo.rename(ID, "Two")
    (record,) = await store.list_conversations()
    assert (record.title, record.metadata, record.revision) == ("Two", {"team": "red"}, revision)


@on_asyncio
async def test_branch_and_switch_move_the_conversation_with_the_calls_that_it_waits_on(store, repo):
    await turn(store, "chat", "hello")
    await turn(store, "chat", "book Oslo")
    stale, entries = await store.load("chat"), await store.load_entries("chat")
    repo.branch(ID, before=entries[2].id)
    (record,) = await store.list_conversations()
    assert (record.head_id, record.branches, record.deferred_tool_requests) == (entries[1].id, [entries[3].id], None)
    stale.messages.append(say("late"))
    with pytest.raises(ConversationConflict):
        await store.save(stale)
    assert await turn(store, "chat", "instead") == "seen 3"
    other = (await store.read_record("chat")).head_id
    repo.switch(ID, to=entries[2].id)
    record = await store.read_record("chat")
    assert (record.head_id, record.branches) == (entries[3].id, [other])
    if hasattr(record, "branch_deferred_tool_requests"):  # which 2.81 lacks
        assert await approve(store, "chat") == "seen 5"
    revision = (await store.read_record("chat")).revision
    assert texts(await store.branch("chat", from_entry=other, expected_revision=revision))[2] == "instead"
    assert repo.check() == []


@on_asyncio
async def test_a_rewind_removes_entries_and_the_branches_that_rest_on_them(store, repo):
    a, b, c, d = await start(store, "chat", *"abcd")
    await store.fork("chat", new_conversation_id="fork")
    await store.branch("chat", at=2, expected_revision=(await store.read_record("chat")).revision)
    repo.rewind(ID, before=d.id)
    assert (await store.read_record("chat")).branches == [c.id]
    repo.rewind(ID, before=b.id)
    record = await store.read_record("chat")
    assert (record.head_id, record.branches) == (a.id, [])
    assert texts(await store.load("fork")) == list("abcd") and await store.read_entry(d.id) == d


@on_asyncio
async def test_edits_that_the_framework_could_not_follow_are_refused(store, repo):
    entries = await start(store, "chat", *"abcd")
    before, prompt = await store.load("chat"), {"role": "user", "content": "hi"}
    (archived := repo.load(ID)).archive(through=entries[1].id, summary="so far")
    edits = [
        lambda: repo.durable(ID).append([prompt]),
        lambda: repo.durable(ID).commit_turn("turn", [prompt]),
        lambda: repo.update(ID, lambda session: session.messages.pop(0)),
        lambda: repo.checkpoint_retrieval_window(repo.load(ID), archived),
        lambda: repo.fork(ID, "pydantic-ai/fork"),
    ]
    for edit in edits:
        with pytest.raises(tlstore.Unsupported, match="Pydantic AI"):
            edit()
    assert await store.load("chat") == before


REMOVALS = {
    "the store": lambda repo, store: store.delete("chat"),
    "delete": lambda repo, store: repo.delete(ID),
    "prune": lambda repo, store: repo.prune(keep_last=1),
    "erase": lambda repo, store: repo.erase(where={"__scope__": "zqowner"}),
}


@pytest.mark.parametrize("removal", REMOVALS)
@on_asyncio
async def test_removing_a_conversation_spares_only_what_a_fork_shares(store, repo, path, removal):
    entries = await start(store, "chat", "shared", "also", "zqprivate", scope="zqowner")
    await store.fork("chat", at=2, new_conversation_id="fork", scope="bob", source_scope=None)
    assert len(await store.list_conversations()) == 2
    outcome = REMOVALS[removal](repo, store)
    if removal == "the store":
        await outcome
    assert [record.conversation_id for record in await store.list_conversations()] == ["fork"]
    assert await store.load("chat") is None and await store.read_history(entries[1].id) == entries[:2]
    with pytest.raises(KeyError):
        await store.read_entry(entries[2].id)
    assert b"zqprivate" not in stored_bytes(path) and b"zqowner" not in stored_bytes(path)
    assert await turn(store, "fork", "more") == "seen 3"


@on_asyncio
async def test_each_fork_loads_its_own_copy(store, repo):
    await start(store, "chat", "Bob", "b")
    await store.fork("chat", new_conversation_id="fork")
    with repo.acquire(ID, "run"):
        assert "leased" in repo.scrub("Bob").residue
    assert [texts(await store.load(id))[0] for id in ("chat", "fork")] == ["Bob", "[REDACTED]"]


@on_asyncio
async def test_a_scrub_reaches_the_calls_that_a_listed_record_waits_on(store, repo, path):
    conversation = Conversation(conversation_id="chat")
    conversation.deferred_tool_requests = (await agent().run("book Zq7x")).output
    await store.save(conversation)
    for city in ("Zq7x", "[REDACTED]"):
        assert (await store.list_conversations())[0].deferred_tool_requests.approvals[0].args == {"city": city}
        assert repo.scrub("Zq7x").residue is None
    assert b"Zq7x" not in stored_bytes(path)


@pytest.mark.parametrize(("setting", "gone"), [("keep_reasoning", b"SEALED"), ("keep_tool_output", b'"sky"')])
@on_asyncio
async def test_a_policy_keeps_every_entry_and_the_agent_runs(path, setting, gone):
    with tlstore.open(path, policy=tlstore.PersistencePolicy(redact_secrets=True, **{setting: False})) as repo:
        store = TLStoreConversationStore(repo)
        entries = await store.save(Conversation(conversation_id="chat", messages=rich("a")))
        assert [entry.id for entry in await store.load_entries("chat")] == [entry.id for entry in entries]
        assert (await turn(store, "chat", f"book {KEY}")).approvals
        assert (await approve(store, "chat")).startswith("seen")
    assert gone not in stored_bytes(path) and KEY.encode() not in stored_bytes(path)


async def everything(store):
    records = await store.list_conversations(scope="ann")
    return records, [await store.read_history(tip) for each in records for tip in (each.head_id, *each.branches)]


@on_asyncio
async def test_branches_forks_and_revisions_survive_an_export(store, repo, tmp_path):
    await store.save(Conversation(conversation_id="chat", messages=rich("a")), scope="ann")
    await store.branch("chat", at=1, expected_revision=(await store.update("chat", title="T", metadata={})).revision)
    await turn(store, "chat", f"book {KEY}")
    await store.fork("chat", new_conversation_id="fork")
    export(repo, tmp_path / "all.jsonl")
    with tlstore.open(tmp_path / "other.db") as other:
        import_paths(other, tmp_path / "all.jsonl")
        moved = TLStoreConversationStore(other)
        assert await everything(moved) == await everything(store)
        assert await approve(moved, "fork") == await approve(store, "fork")
    with tlstore.open(tmp_path / "strict.db", policy=tlstore.PersistencePolicy(True, False, False)) as strict:
        import_paths(strict, tmp_path / "all.jsonl")
        assert (await approve(TLStoreConversationStore(strict), "chat")).startswith("seen")
    assert KEY.encode() not in stored_bytes(tmp_path / "strict.db")
