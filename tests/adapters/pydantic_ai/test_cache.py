"""Decoded entries and records are cached. No caller shares them, and every change to the store shows."""

import contextlib
import dataclasses
import sqlite3
from datetime import datetime, timedelta

import pytest
from pydantic_ai import Conversation, DeferredToolRequests, ToolCallPart
from pydantic_ai.conversation_store import ConversationConflict
from pydantic_ai.messages import ModelMessagesTypeAdapter

import tlstore
from tests.adapters.pydantic_ai.conversations import ask, rich, say, start, texts
from tests.adapters.running import on_asyncio
from tests.maintenance.files import KEY, sql
from tlstore.adapters.pydantic_ai import TLStoreConversationStore
from tlstore.adapters.pydantic_ai._copy import copy_objects

ID = "pydantic-ai/chat"


@pytest.fixture
def other(path, repo):
    """A store with a cache of its own, as another process has."""
    with tlstore.open(path) as opened:
        yield TLStoreConversationStore(opened)


def mutable_objects(value):
    if isinstance(value, str | bytes | int | float | datetime | timedelta | None):
        return set()
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [vars(value)]
    return set().union(() if isinstance(value, tuple) else [id(value)], *map(mutable_objects, inside))


async def extend(store, *messages):
    conversation = await store.load("chat")
    conversation.messages += messages
    await store.save(conversation)


@on_asyncio
async def test_reads_equal_those_of_a_new_process_and_share_no_object(store, other):
    given = Conversation(conversation_id="chat", messages=rich("a"))
    given.deferred_tool_requests = DeferredToolRequests(approvals=[ToolCallPart("book", {"n": [1]}, "c1")])
    saved = await store.save(given)
    reads = [
        [await each.load_entries("chat"), await each.read_record("chat"), await each.list_conversations()]
        for each in (store, store, other, other)
    ]
    assert all(read == reads[2] for read in reads)
    # Equality ignores some fields, such as a file's media type.
    assert len({ModelMessagesTypeAdapter.dump_json([entry.message for entry in read[0]]) for read in reads}) == 1
    owned = [mutable_objects(each) for each in ([saved, given.deferred_tool_requests], *reads)]
    assert len(set().union(*owned)) == sum(map(len, owned))


@on_asyncio
async def test_a_load_decodes_only_what_others_have_added(store, other, monkeypatch):
    await start(store, "chat", *"abcd")
    await extend(other, ask("e"))
    decoded, validate = [], ModelMessagesTypeAdapter.validate_python
    monkeypatch.setattr(ModelMessagesTypeAdapter, "validate_python", lambda new: decoded.extend(new) or validate(new))
    await extend(store, say("f"))
    entries = await store.load_entries("chat")
    assert len(decoded) == 2
    assert entries == await other.load_entries("chat") and entries[-2:] == await store.load_entries("chat", limit=2)


@on_asyncio
async def test_a_scrub_and_a_rewind_by_another_process_show(store, other, path):
    entries = await start(store, "chat", "Bob", "b", "c")
    with tlstore.open(path) as elsewhere:
        elsewhere.scrub("Bob")
        assert texts(await store.load("chat")) == ["[REDACTED]", "b", "c"]
        elsewhere.rewind(ID, before=entries[1].id)
    await extend(other, say("x"), ask("y"), say("z"))
    assert texts(await store.load("chat")) == ["[REDACTED]", "x", "y", "z"]


@on_asyncio
async def test_what_a_restore_has_undone_is_not_loaded(store, other, path):
    await start(store, "chat", "a")
    with contextlib.closing(sqlite3.connect(path)) as live, contextlib.closing(sqlite3.connect(":memory:")) as backup:
        live.backup(backup)
        await extend(store, say("undone"))
        backup.backup(live)
    await extend(other, say("b"), ask("c"))
    assert texts(await store.load("chat")) == ["a", "b", "c"]


@on_asyncio
async def test_a_save_that_fails_after_its_append_leaves_nothing_cached(store):
    (first,) = await start(store, "chat", "a")
    record, entry = await store.read_record("chat"), dataclasses.replace(first, id="new", parent_id=first.id)
    changed = dataclasses.replace(record, head_id="new", branches=["missing"])
    with pytest.raises(ConversationConflict):
        await store.write_record(changed, new_entries=[entry], expected_revision=record.revision)
    await extend(store, say("b"))
    assert texts(await store.load("chat")) == ["a", "b"]


@on_asyncio
async def test_a_load_after_a_save_has_what_the_policy_left(path):
    with tlstore.open(path, policy=tlstore.PersistencePolicy(redact_secrets=True)) as repo:
        await start(store := TLStoreConversationStore(repo), "chat", f"use {KEY}")
        assert KEY not in texts(await store.load("chat"))[0]


@on_asyncio
async def test_a_message_that_does_not_load_is_named(store, other, path):
    _, entry = await start(store, "chat", "a", "b")
    sql(path, """UPDATE messages SET body = replace(body, '"part_kind":"text"', '"part_kind":"tuxt"')""")
    with pytest.raises(tlstore.StorageError, match=entry.id):
        await other.load("chat")


@on_asyncio
async def test_a_head_that_damage_has_hidden_is_a_storage_error(store, other, path):
    _, entry = await start(store, "chat", "a", "b")
    sql(path, f"DELETE FROM message_ids WHERE id = '{entry.id}'")
    with pytest.raises(tlstore.StorageError, match=entry.id):
        await other.load("chat")


def test_objects_of_other_kinds_and_cycles_are_copied_too():
    @dataclasses.dataclass(slots=True)
    class Slotted:
        items: list

    cycle = []
    cycle.append(cycle)
    given = [Slotted([1]), {2}, ([3],)]
    copied = copy_objects(given)
    assert copied == given
    assert copied[0].items is not given[0].items and copied[1] is not given[1] and copied[2][0] is not given[2][0]
    assert copy_objects(cycle)[0] is not cycle


@on_asyncio
async def test_a_first_listing_equals_the_records_read_one_by_one(store, other, repo):
    details = [{}, {"metadata": {}}, {"title": "\ud800 rain", "metadata": {"b": [1], "a": None}}]
    for number in range(9):
        await store.save(
            Conversation(conversation_id=f"c/{number}", messages=rich("a")), scope=number % 2 * "u" or None
        )
        await store.update(f"c/{number}", **details[number % 3])
    await store.branch("c/3", at=1, expected_revision=(await store.read_record("c/3")).revision)
    repo.rewind("pydantic-ai/c%2F4", before=(await store.load_entries("c/4"))[-1].id)
    listed = await other.list_conversations()
    assert listed == [await store.read_record(record.conversation_id) for record in listed]
    assert len(listed) == 9
    assert [list(record.metadata) for record in listed if record.metadata] == [["b", "a"]] * 3


@on_asyncio
async def test_a_first_listing_refuses_a_damaged_record(store, other, path):
    await store.save(Conversation(conversation_id="chat", messages=rich("a")))
    sql(path, "UPDATE records SET checksum = checksum + 1 WHERE space = 'pai.record'")
    with pytest.raises(tlstore.StorageError, match="damaged"):
        await other.list_conversations()
