"""A mixed load in which every operation leaves numbered marks that can be counted afterwards."""

import asyncio
import random
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import tlstore
from tests.faults.operations import in_one_commit
from tests.messages import assistant, user
from tests.stress.ledger import PARTS, Entry, mark
from tlstore import Message
from tlstore.adapters.interface import Backend

_WEIGHTS = {
    "turn": 8,
    "save": 4,
    "update": 2,
    "rewrite": 2,
    "run": 3,
    "deliver": 3,
    "transfer": 2,
    "group": 1,
    "threads": 2,
    "crowd": 1,
    "family": 1,
    "regenerate": 2,
    "stream": 1,
    "delete": 1,
}
# These have an id that makes a repeat harmless, so a dead worker's successor runs them again.
RETRIED = ("turn", "deliver", "transfer", "group", "delete", "claude")
# Workers move on to new sessions after this many operations, which keeps the cost of a load level.
_ERA = 150


class Worker:
    """Runs operations on sessions that it shares with the others, and reports each before and after."""

    def __init__(self, repo, name, seed, report, adapters=None):
        self.repo, self.name, self.report, self.adapters = repo, name, report, adapters or {}
        self.random = random.Random(f"{seed} {name}")
        self.weights = _WEIGHTS | dict.fromkeys(self.adapters, 1)
        self.loop = asyncio.new_event_loop()
        self.count, self.snapshots, self.families = 0, {}, deque()

    def step(self, progress=0):
        self.count += 1
        (kind,) = self.random.choices(list(self.weights), list(self.weights.values()))
        target = f"{progress // _ERA}.{self.random.randrange(2)}"
        if kind == "delete":
            kind, target = ("delete", self.families.popleft()) if self.families else ("family", target)
        entry = Entry("began", f"{self.name}.{self.count}", kind, target)
        {"threads": self.perform_on_threads, "crowd": self.perform_in_a_crowd}.get(kind, self.perform)(entry)

    def perform_on_threads(self, entry):
        """Operations that share a commit, of which one is refused. Each thread reports its own."""
        entries = self.split(entry, ["turn", "turn", "undone", "deliver"])
        for error in filter(None, in_one_commit(self.repo, *(partial(self.perform, each) for each in entries))):
            raise error

    def perform_in_a_crowd(self, entry):
        """Threads that nothing holds back, so that groups form and give way to lone writers as they do in use."""
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self.perform, self.split(entry, ["turn", "turn", "undone", "deliver", "transfer"] * 2)))

    def split(self, entry, kinds):
        for id in (f"chat {entry.target}", f"job {entry.target}"):
            self.repo.durable(id)
        kinds = self.random.sample(kinds, k=len(kinds))
        return [entry._replace(token=f"{entry.token}.{number}", kind=kind) for number, kind in enumerate(kinds)]

    def perform(self, entry):
        self.report(entry)
        _, token, kind, target, _ = entry
        # The size depends only on the token, so that a retry sends the same text. Some are stored by hash.
        sizes = random.Random(token).choices([10, 600, 9000], [12, 6, 1], k=PARTS[kind])
        texts = [mark(token, part, size) for part, size in enumerate(sizes)]
        start = time.perf_counter()
        try:
            if kind in self.adapters:
                self.loop.run_until_complete(self.adapters[kind].write(self.repo, target, token, texts))
            else:
                getattr(self, kind)(token, target, texts)
            event = "acknowledged"
        except Refused:
            event = "refused"
        self.report(entry._replace(event=event, seconds=time.perf_counter() - start))

    def close(self):
        self.loop.close()
        self.repo.close()

    def turn(self, token, target, texts):
        self.repo.durable(f"chat {target}").commit_turn(token, _exchange(texts))

    def undone(self, token, target, texts):
        """A write that fails after it has changed rows."""

        def body(store):
            store.open(f"chat {target}").append(backend.encode_all(_exchange(texts)))
            raise Refused

        (backend := Backend(self.repo)).write(body)

    def save(self, token, target, texts):
        """From a snapshot that has been stale since this worker last saved it."""
        id = f"document {target}"
        session = self.snapshots.get(id) or self.repo.load_or_create(id)
        self.snapshots[id] = session
        session.messages += _exchange(texts[:2])
        session.metadata[token] = texts[2]
        self.random.choice([self.repo.save, self.repo.checkpoint])(session)

    def update(self, token, target, texts):
        def count(session):
            session.messages.append(user(texts[0]))
            session.metadata["count"] = session.metadata.get("count", 0) + 1

        self.repo.durable(f"counter {target}")
        self.repo.update(f"counter {target}", count)

    def rewrite(self, token, target, texts):
        base = self.repo.load_or_create(f"document {target}")
        base.messages += _exchange(texts[:2])
        staged = base.copy()
        staged.archive(staged.messages[-1].id, user(texts[2]))
        try:
            self.repo.checkpoint_retrieval_window(base, staged)
        except tlstore.Conflict:
            raise Refused from None

    def run(self, token, target, texts):
        id = f"job {target}"
        self.repo.durable(id)
        try:
            with self.repo.acquire(id, token, ttl=0.2, force=self.random.random() < 0.3) as run:
                session = run.load(id)
                run.inbox.admit(session)
                session.messages += [message | {"epoch": run.epoch} for message in _exchange(texts)]
                run.checkpoint(session)
        except (tlstore.SessionBusy, tlstore.Fenced):
            raise Refused from None

    def deliver(self, token, target, texts):
        self.repo.durable(f"job {target}")
        self.repo.inbox.deliver(f"job {target}", user(texts[0]), message_id=token)

    def transfer(self, token, target, texts):
        with self.repo.transaction():
            for side, text in zip(("debit", "credit"), texts, strict=True):
                self.repo.durable(f"{side} {target}").append([Message(user(text), id=token)])

    def group(self, token, target, texts):
        """An awaited turn, sharing its commit with other writes."""

        async def write():
            repo = tlstore.aio.SessionRepository(self.repo)
            chat = await repo.durable(f"chat {target}")
            renames = [repo.rename(chat.id, f"title {token} {number}") for number in range(2)]
            await asyncio.gather(renames[0], chat.commit_turn(token, _exchange(texts)), renames[1])

        self.loop.run_until_complete(write())

    def regenerate(self, token, target, texts):
        """A reply, its alternative and a note, and then perhaps a switch to any other line."""
        chat = self.repo.durable(f"tree {target}")
        with self.repo.transaction():
            old = chat.commit_turn(token, _exchange(texts[:2])).entry_ids[1]
            self.repo.branch(chat.id, before=old)
            chat.commit_turn(f"{token} again", [assistant(texts[2])])
            chat.annotate(old, {"note": texts[3]})
        self.repo.switch(chat.id, to=self.random.choice([old, *(line.entry_id for line in chat.branches())]))

    def stream(self, token, target, texts):
        """The mark is whole only once every chunk is stored, in order."""
        with self.repo.durable(f"draft {target}").stream(token) as stream:
            for start in range(0, len(texts[0]), 7):
                stream.write(texts[0][start : start + 7])

    def family(self, token, target, texts):
        with self.repo.transaction():
            self.repo.durable(f"parent {token}").append([user(texts[0])])
            self.repo.create(f"child {token}", parent_id=f"parent {token}", metadata={"note": texts[1]})
        self.families.append(token)

    def delete(self, token, target, texts):
        self.repo.delete(f"parent {target}")


class Refused(Exception):
    """The store turned an operation down, so none of it may be there."""


def _exchange(texts):
    return [(assistant if index % 2 else user)(text) for index, text in enumerate(texts)]
