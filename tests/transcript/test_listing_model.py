"""Seeded random operations, after each of which `list` and `count` must agree with a plain model in memory."""

import copy
import random
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest

import tlstore
from tests.messages import assistant, call, system, user
from tlstore import Message, transfer
from tlstore.storage.tables import selection, sessions

VALUES = ["a", "b", 1, 1.0, True, None, ["a", "b"], ["b", 1], [], {"a": 1}, ["a"] * 70, "secret0"]
TITLES = {None: None, "Café": "cafe", "CAFETERIA": "cafeteria", "Tea": "tea"}


class Entry(NamedTuple):
    id: str
    at: float
    text: str | None  # what a preview may show


@dataclass
class Chat:
    entries: list[Entry] = field(default_factory=list)
    metadata: dict = field(default_factory=dict)
    title: str | None = None
    status: str = "idle"
    archived: bool = False
    other_line: list[Entry] | None = None  # the transcript before the last branch, while nothing has changed it


def holds(stored, wanted):
    return any(type(v) is type(wanted) and v == wanted for v in (stored if type(stored) is list else [stored]))


class World:
    def __init__(self, repo, rng):
        self.repo, self.rng, self.chats, self.count = repo, rng, {}, 0

    def name(self):
        self.count += 1
        return f"{self.rng.choice('xy')}{self.count}"

    def message(self):
        """Its time is one of a few, so that sessions tie and a later message is often older."""
        id, kind = self.name(), self.rng.choice([user, assistant, system, call])
        text = f"{id} secret{self.rng.randrange(3)}"
        body = kind(id if kind is call else text)
        message = Message._wrap(body, "message", id, float(self.rng.randrange(4)))
        return message, Entry(id, message.created_at, text if kind in (user, assistant) else None)

    def create(self, *_):
        id, metadata = self.name(), {key: self.rng.choice(VALUES) for key in self.rng.sample("klm", 2)}
        self.repo.create(id, metadata=metadata)
        self.chats[id] = Chat(metadata=metadata)

    def append(self, id, chat):
        messages, entries = zip(*(self.message() for _ in range(self.rng.randint(1, 3))), strict=True)
        self.repo.durable(id).append(list(messages))
        chat.entries += entries

    def describe(self, id, chat):
        key, chat.title = self.rng.choice("klm"), self.rng.choice(list(TITLES))
        chat.status, chat.metadata[key] = self.rng.choice(["idle", "completed"]), self.rng.choice(VALUES)
        chat.metadata.pop(self.rng.choice("klm"), None)
        session = self.repo.load(id)
        session.title, session.status, session.metadata = chat.title, chat.status, copy.deepcopy(chat.metadata)
        self.repo.save(session)

    def save(self, id, chat):
        if chat.archived:
            return
        session, (message, entry) = self.repo.load(id), self.message()
        at, kind = self.rng.randint(0, len(chat.entries)), self.rng.choice(["insert", "edit", "remove"])
        if kind == "insert" or at == len(chat.entries):
            session.messages.insert(at, message)
            chat.entries.insert(at, entry)
        elif kind == "edit":
            session.messages[at] = session.messages[at].replace(content=entry.id)
            shown = session.messages[at].role != "system"
            chat.entries[at] = chat.entries[at]._replace(text=entry.id if shown else None)
        else:
            del session.messages[at], chat.entries[at]
        self.repo.save(session)
        chat.other_line = None

    def pop(self, id, chat):
        if chat.entries and not chat.archived:
            self.repo.durable(id).pop()
            chat.entries, chat.other_line = chat.entries[:-1], None

    def rewind(self, id, chat):
        if chat.entries:
            at = self.rng.randrange(len(chat.entries))
            self.repo.rewind(id, before=chat.entries[at].id)
            chat.entries, chat.other_line = chat.entries[:at], None

    def branch(self, id, chat):
        if chat.entries:
            at = self.rng.randrange(len(chat.entries))
            self.repo.branch(id, before=chat.entries[at].id)
            chat.entries, chat.other_line = chat.entries[:at], chat.entries

    def switch(self, id, chat):
        if chat.other_line:
            self.repo.switch(id, to=chat.other_line[-1].id)
            chat.entries, chat.other_line = chat.other_line, None

    def archive(self, id, chat):
        if not chat.archived:
            last, summary = Message(user("covered")), Message(user("a summary"))
            self.repo.durable(id).append([last])
            base, staged = self.repo.load(id), self.repo.load(id)
            staged.archive(last.id, summary)
            self.repo.checkpoint_retrieval_window(base, staged)
            added = [Entry(last.id, last.created_at, "covered"), Entry(summary.id, summary.created_at, None)]
            chat.entries = [*chat.entries, *added]
            chat.archived, chat.other_line = True, None

    def fork(self, id, chat):
        new_id, at = self.name(), self.rng.randint(0, len(chat.entries))
        self.repo.fork(id, new_id, before=chat.entries[at].id if at < len(chat.entries) else None)
        self.chats[new_id] = Chat(chat.entries[:at], copy.deepcopy(chat.metadata), chat.title, archived=chat.archived)

    def scrub(self, id, chat):
        secret = f"secret{self.rng.randrange(3)}"
        self.repo.scrub(secret, id=id)
        for line in (chat.entries, chat.other_line or []):
            line[:] = [one._replace(text=one.text and one.text.replace(secret, "[REDACTED]")) for one in line]
        chat.metadata = {key: "[REDACTED]" if value == secret else value for key, value in chat.metadata.items()}

    def delete(self, id, _):
        if len(self.chats) > 8:
            self.repo.delete(id)
            del self.chats[id]

    def step(self):
        operations = [self.create, self.describe, self.save, self.pop, self.rewind, self.branch, self.archive]
        operations += [self.fork, self.scrub, self.delete, self.save, self.describe] + [self.append, self.switch] * 4
        id = self.rng.choice(sorted(self.chats))
        self.rng.choice(operations)(id, self.chats[id])

    def compare(self, repo):
        rng, everything = self.rng, repo.list(limit=10_000, metadata_keys=[*"klm"])
        assert sorted(one.id for one in everything) == sorted(self.chats)
        for one in everything:
            chat = self.chats[one.id]
            assert one.last_message_at == (chat.entries[-1].at if chat.entries else one.created_at)
            assert one.preview == next((entry.text for entry in reversed(chat.entries) if entry.text), None)
            assert one.metadata == chat.metadata
        where = {key: rng.choice([*VALUES[:6], "[REDACTED]"]) for key in rng.sample("klm", rng.randrange(3))}
        prefix, status = rng.choice(["", "", "x"]), rng.choice([None, None, None, "idle"])
        title, order = rng.choice([None, None, None, "afe"]), rng.choice(["change", "updated", "message", "message"])
        expected = [
            one
            for one in everything
            if one.id.startswith(prefix)
            and status in (None, (chat := self.chats[one.id]).status)
            and (title is None or title in (TITLES[chat.title] or ""))
            and all(holds(chat.metadata.get(key), wanted) for key, wanted in where.items())
        ]
        column = {"change": "revision", "updated": "updated_at", "message": "last_message_at"}[order]
        expected.sort(key=lambda one: (getattr(one, column), one.id), reverse=True)
        filters, found, size = (
            {"where": where, "prefix": prefix, "status": status, "title": title},
            [],
            rng.randint(1, 4),
        )
        while page := repo.list(**filters, order=order, cursor=found[-1] if found else None, limit=size):
            found += page
            assert len(page) == size or len(found) == len(expected)
        assert [one.id for one in found] == [one.id for one in expected]
        assert repo.count(**filters) == len(expected)


@pytest.mark.parametrize("seed", range(4))
def test_listings_agree_with_a_model_after_every_kind_of_change(seed, path, tmp_path, monkeypatch):
    # Small limits bring a small store through every plan, and move its sessions in and out of the order index.
    monkeypatch.setattr(selection, "_FIRST_BUDGET", [1, 2, 4, 512][seed])
    monkeypatch.setattr(sessions, "_RECENT", 8)
    with tlstore.open(path, durability="process") as repo, tlstore.open(path) as other:
        world = World(repo, random.Random(seed))
        for _ in range(6):
            world.create()
        for _ in range(250):
            world.step()
            world.compare(world.rng.choice([repo, other]))
        assert repo.check() == []
        transfer.export(repo, tmp_path / "all.jsonl")
    with tlstore.open(tmp_path / "imported.db", durability="process") as imported:
        transfer.import_paths(imported, tmp_path / "all.jsonl")
    assert transfer.recover(path, tmp_path / "recovered.db").lost == []
    for name in ("imported.db", "recovered.db"):
        with tlstore.open(tmp_path / name) as rebuilt:
            for _ in range(10):
                world.compare(rebuilt)
            assert rebuilt.check() == []
