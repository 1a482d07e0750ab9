"""Random operations give the same results, errors and stored state as `InMemoryConversationStore`."""

import copy
import dataclasses
import itertools
import random
import uuid
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from pydantic_ai import Conversation, DeferredToolRequests, ToolCallPart, conversation_store
from pydantic_ai.conversation_store import ConversationEntry, InMemoryConversationStore
from pydantic_ai.exceptions import UserError

import tlstore
from tests.adapters.pydantic_ai.conversations import ask, rich, say
from tests.adapters.running import on_asyncio
from tlstore.adapters.pydantic_ai import TLStoreConversationStore

IDS = ["a", "b/c", "b%2Fc", "é", ""]
SCOPES = [None, None, None, "ann", 'ann"', "null", ""]
METADATA = [None, {}, {"model": "x"}, {"tags": [1, None], "n": {"m": 1.5}}]
MESSAGES = [*rich("text"), *(make(str(n)) for n in range(4) for make in (ask, say))]
START = datetime(2026, 1, 1, tzinfo=UTC)


class Side:
    """A store with its own dice, ids and clock, so that two sides that agree go on making the same calls."""

    def __init__(self, stores, seed):
        self.stores, self.rng, self.ticks = itertools.cycle(stores), random.Random(seed), itertools.count()
        self.held, self.entry_ids = [], []
        for store in stores:
            store.write_record = partial(self.write_dated, store.write_record)

    def write_dated(self, write_record, record, **options):
        """The clock goes back as well as forward."""
        at = START + timedelta(seconds=self.rng.randint(0, 50), microseconds=next(self.ticks))
        return write_record(dataclasses.replace(record, updated_at=at), **options)

    def uuid7(self):
        return uuid.UUID(int=7 << 76 | next(self.ticks))

    async def step(self):
        self.store, rng = next(self.stores), self.rng
        operation = rng.choice([*[self.save] * 5, *[self.branch] * 3, self.fork, self.fork, self.other, self.write])
        try:
            return operation.__name__, await operation(rng.choice(IDS))
        except (UserError, KeyError) as error:
            return operation.__name__, type(error), str(error)

    def messages(self):
        return copy.deepcopy(self.rng.choices(MESSAGES, k=self.rng.randint(0, 3)))

    def point(self):
        if self.entry_ids and self.rng.random() < 0.6:
            return {"from_entry": self.rng.choice(self.entry_ids[-25:])}
        return {"at": self.rng.randint(0, 5)}

    async def save(self, id):
        rng = self.rng
        if self.held and rng.random() < 0.15:
            conversation = rng.choice(self.held)
        else:
            conversation = await self.store.load(id, limit=rng.choice([None, None, 0, 2]))
            self.held.append(conversation := conversation or Conversation(conversation_id=id))
        if rng.random() < 0.3:
            del conversation.messages[rng.randint(0, len(conversation.messages)) :]
        conversation.messages += self.messages()
        conversation.usage.requests += 1
        waiting = DeferredToolRequests(approvals=[ToolCallPart("book", {"n": rng.random()}, "c1")])
        conversation.deferred_tool_requests = rng.choice([None, waiting])
        entries = await self.store.save(conversation, scope=rng.choice(SCOPES))
        self.entry_ids += [entry.id for entry in entries]
        return entries

    async def branch(self, id):
        record, point = await self.store.read_record(id), self.point()
        if record and record.branches and self.rng.random() < 0.5:
            point = {"from_entry": self.rng.choice(record.branches)}
        revision = record.revision if record and self.rng.random() < 0.9 else "stale"
        return await self.store.branch(id, **point, expected_revision=revision)

    async def fork(self, id):
        point, scope = self.rng.choice([{}, self.point()]), self.rng.choice(SCOPES)
        return await self.store.fork(
            id, **point, new_conversation_id=self.rng.choice(IDS), scope=scope, source_scope=None
        )

    async def other(self, id):
        rng = self.rng
        if rng.random() < 0.5:
            return await self.store.delete(id, scope=rng.choice(SCOPES))
        titles = [None, "", "One"]
        changes = {"title": rng.choice(titles), "metadata": rng.choice(METADATA), "expected_title": rng.choice(titles)}
        return await self.store.update(id, **{key: value for key, value in changes.items() if rng.random() < 0.6})

    async def write(self, id):
        """A copy of another record, branches and all, with an entry under an id of the caller's own."""
        source, target = await self.store.read_record(self.rng.choice(IDS)), await self.store.read_record(id)
        if source is None:
            return
        entry = ConversationEntry(id=f"own {next(self.ticks)}", parent_id=source.head_id, message=MESSAGES[-1])
        self.entry_ids.append(entry.id)
        head = self.rng.choice([entry.id, entry.id, "missing", str(self.uuid7())])
        record = dataclasses.replace(source, conversation_id=id, head_id=head, revision=entry.id)
        if target is None or target == source:
            await self.store.write_record(record, new_entries=[entry], expected_revision=target and target.revision)

    async def state(self):
        store, scope, limit = next(self.stores), self.rng.choice(SCOPES), self.rng.choice([None, 0, 2])
        records = await store.list_conversations()
        lines = [await store.read_history(tip) for record in records for tip in (record.head_id, *record.branches)]
        found = []
        for id in self.rng.sample(self.entry_ids, min(3, len(self.entry_ids))):
            try:
                found.append((await store.read_entry(id), await store.read_history(id, limit=limit)))
            except KeyError:
                found.append(None)
        return records, lines, found, await store.list_conversations(scope=scope, limit=limit)


@pytest.mark.parametrize("seed", range(4))
@on_asyncio
async def test_random_operations_agree_with_the_store_in_memory(repo, path, monkeypatch, seed):
    with tlstore.open(path) as other:
        ours = [TLStoreConversationStore(each) for each in (repo, repo, other)]
        sides = Side([InMemoryConversationStore()], seed), Side(ours, seed)
        succeeded = set()
        for _ in range(120):
            seen = []
            for side in sides:
                monkeypatch.setattr(conversation_store, "uuid7", side.uuid7)
                seen.append((await side.step(), await side.state()))
            assert seen[1] == seen[0]
            succeeded |= {seen[0][0][0]} if len(seen[0][0]) == 2 else set()
    assert succeeded >= {"save", "branch", "other", "write"}
    assert repo.check() == []
