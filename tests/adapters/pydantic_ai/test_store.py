"""The store with a real agent, and beside the class that it replaces."""

import asyncio
import inspect
import sqlite3

import pytest
import trio
from pydantic_ai import Conversation
from pydantic_ai import messages as m
from pydantic_ai.conversation_store import ConversationConflict, ConversationEntry, ConversationRecord
from pydantic_ai_harness.conversation_store import SqliteConversationStore
from pydantic_ai_harness.media import SqliteMediaStore

import tlstore
from tests.adapters.pydantic_ai.conversations import agent, approve, ask, rich, say, start, texts, turn
from tests.adapters.running import cancel_while_waiting, on_asyncio, result_in_new_process
from tests.systems import needs_trio
from tlstore.adapters.pydantic_ai import TLStoreConversationStore


async def approve_elsewhere(path):
    return await approve(TLStoreConversationStore(path), "chat")


@on_asyncio
async def test_an_agent_uses_tools_pauses_and_resumes_in_another_process(store, path):
    assert await turn(store, "chat", "weather Oslo") == "seen 3"
    assert (await turn(store, "chat", "book Oslo")).approvals[0].args == {"city": "Oslo"}
    assert result_in_new_process(approve_elsewhere, path) == "seen 7"
    conversation = await store.load("chat")
    assert texts(conversation)[-2:] == ["booked Oslo", "seen 7"]
    assert (conversation.usage.requests, conversation.deferred_tool_requests) == (4, None)


@on_asyncio
async def test_a_run_comes_back_equal_and_saving_it_again_adds_nothing(store):
    result = await agent().run("weather Oslo", conversation=Conversation(conversation_id="chat", messages=rich("é\0")))
    await store.save(result)
    loaded = await store.load("chat")
    assert loaded.messages == result.conversation.messages
    assert (
        await store.save(Conversation(conversation_id="chat", messages=loaded.messages, revision=loaded.revision)) == []
    )
    assert (await store.read_record("chat")).branches == []


@on_asyncio
async def test_changing_what_was_saved_or_loaded_changes_nothing_stored(store):
    await store.save(given := Conversation(conversation_id="chat", messages=rich("a")))
    await store.update("chat", metadata={"tags": ["a"]})
    for conversation in (given, await store.load("chat")):
        conversation.messages[2].parts[0].content[0]["sky"] = "changed"
        conversation.messages[2].parts[0].metadata["raw"] = "changed"
    (await store.list_conversations())[0].metadata["tags"].append("b")
    part = (await store.load("chat")).messages[2].parts[0]
    assert (part.content[0], part.metadata) == ({"sky": "a"}, {"raw": "a"})
    assert (await store.list_conversations())[0].metadata == {"tags": ["a"]}


@on_asyncio
async def test_of_racing_saves_one_wins_and_the_others_leave_nothing(store, repo, path):
    await start(store, "chat", "a")
    with tlstore.open(path) as other:
        stores = [store, TLStoreConversationStore(other)] * 4
        copies = [await each.load("chat") for each in stores]
        for number, copy in enumerate(copies):
            copy.messages.append(say(str(number)))
        saves = [each.save(copy) for each, copy in zip(stores, copies, strict=True)]
        outcomes = await asyncio.gather(*saves, return_exceptions=True)
    (winner,) = [number for number, outcome in enumerate(outcomes) if not isinstance(outcome, ConversationConflict)]
    assert texts(await store.load("chat")) == ["a", str(winner)]
    assert repo.durable("pydantic-ai/chat").branches() == []


@on_asyncio
async def test_a_cancelled_write_lands_whole_before_the_cancellation_is_raised(store, repo):
    entry = ConversationEntry(parent_id=None, message=ask("a"))
    record = ConversationRecord(conversation_id="chat", head_id=entry.id, title="Title", metadata={})
    task = await cancel_while_waiting(repo, store.write_record(record, new_entries=[entry], expected_revision=None))
    assert task.cancelled()
    assert (await store.read_record("chat"), await store.read_entry(entry.id)) == (record, entry)


@on_asyncio
async def test_a_fork_of_a_conversation_deleted_meanwhile_conflicts(store, repo):
    (entry,) = await start(store, "chat", "a")
    await store.delete("chat")
    with pytest.raises(ConversationConflict):
        await store.write_record(ConversationRecord(conversation_id="fork", head_id=entry.id), expected_revision=None)
    assert repo.list() == []


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@on_asyncio
async def test_bad_input_is_refused_and_stores_nothing(store):
    await start(store, "chat", "a")
    before = await store.read_record("chat")
    conversation = await store.load("chat")
    conversation.messages += [say("fine"), m.ModelResponse([m.TextPart(7)])]
    calls = {
        "could not load": store.save(conversation),
        "scope must be": store.save(Conversation(conversation_id="other"), scope=7),
        "metadata must be": store.update("chat", metadata=["a"]),
        "are tlstore's": store.update("chat", metadata={"__scope__": "bob"}),
        "the title": store.update("chat", title="x" * 5000, metadata={"a": 1}),
        "longer than": store.load("x" * 2000),
    }
    for message, call in calls.items():
        with pytest.raises(tlstore.InvalidInput, match=message):
            await call
    assert await store.list_conversations() == [before]


@needs_trio
def test_it_works_under_trio(store):
    async def main():
        await start(store, "chat", "a", "b")
        await store.fork("chat", at=1, new_conversation_id="fork")
        await store.update("fork", title="Fork")
        await store.delete("chat")
        return texts(await store.load("fork")), [record.title for record in await store.list_conversations()]

    assert trio.run(main) == (["a"], ["Fork"])


def parameters(function):
    return {each.name: (each.kind, each.default) for each in inspect.signature(function).parameters.values()}


def test_it_has_every_public_method_and_argument_of_the_class_that_it_replaces():
    names = [name for name in dir(SqliteConversationStore) if not name.startswith("_")]
    assert {"load", "fork", "write_details"} <= set(names)
    for name in ("__init__", *names):
        theirs, ours = getattr(SqliteConversationStore, name), getattr(TLStoreConversationStore, name)
        assert parameters(theirs).items() <= parameters(ours).items(), name
        assert inspect.iscoroutinefunction(theirs) == inspect.iscoroutinefunction(ours), name


@pytest.mark.parametrize("kind", [SqliteConversationStore, TLStoreConversationStore])
@on_asyncio
async def test_each_constructor_form_works_or_is_refused_alike(kind, tmp_path):
    forms = [
        {"database": tmp_path / "a.db"},
        {"database": str(tmp_path / "new" / "folder" / "b.db")},
        {"database": tmp_path / "c.db", "media_store": None},
        {"database": tmp_path / "d.db", "media_store": "auto", "media_threshold_bytes": 1},
    ]
    for form in forms:
        await kind(**form).save(Conversation(conversation_id="chat", messages=(messages := rich("a"))))
        assert (await kind(**form).load("chat")).messages[0] == messages[0]
    for form in ({}, {"database": tmp_path / "e.db", "connection": object()}):
        with pytest.raises(ValueError, match="one of"):
            kind(**form)


def test_a_connection_or_a_media_store_is_refused_with_the_alternative(path):
    connection = sqlite3.connect(":memory:")
    with pytest.raises(tlstore.Unsupported, match="pass the path"):
        TLStoreConversationStore(connection=connection)
    connection.close()
    with pytest.raises(tlstore.Unsupported, match="leave out media_store"):
        TLStoreConversationStore(database=path, media_store=SqliteMediaStore(database=path))


@on_asyncio
async def test_a_subclass_sees_every_read_and_write(repo):
    calls = []

    class Logged(TLStoreConversationStore):
        async def read_history(self, head_id, *, limit=None):
            calls.append("read")
            return await super().read_history(head_id, limit=limit)

        async def write_record(self, record, **options):
            calls.append("write")
            await super().write_record(record, **options)

    for prompt in "ab":
        await turn(Logged(repo), "chat", prompt)
    assert calls == ["write", "read", "write"]


@on_asyncio
async def test_a_conversation_is_copied_from_the_harness_as_the_manual_says(store, tmp_path):
    await turn(old := SqliteConversationStore(database=tmp_path / "old.db"), "chat", "book Oslo")
    conversation = await old.load("chat")
    conversation.revision = conversation.new_message_index = None
    await store.save(conversation)
    assert await approve(store, "chat") == await approve(old, "chat") == "seen 3"
