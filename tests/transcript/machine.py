"""Stale snapshots on two repositories of one file, driven against an in-memory oracle.

To add rules, subclass `SnapshotMachine`. `self.repos` are the repositories, `self.stored[id]` is what each of `IDS`
should hold, and `self.held` are the snapshots. Make every message with `self.body()`, and tell the oracle of one
that is stored by other means with `self.stored[id].add(body)`.
"""

import contextlib
import itertools
import json
import tempfile
from copy import deepcopy
from dataclasses import dataclass

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import tlstore
from tests.transcript.oracle import Base, Stored, View, replay

IDS = ("main", "other")

ids = st.sampled_from(("main", "main", "main", "other"))
sides = st.integers(0, 1)
slots = st.integers(0, 2)
places = st.integers(0, 30)
keys = st.sampled_from("abc")
values = st.recursive(st.sampled_from([None, True, 1, 1.0, "x", [1]]), lambda inner: st.dictionaries(keys, inner))
scalars = st.sampled_from(
    [
        *(("title", title) for title in (None, "A", "B")),
        *(("pinned", pinned) for pinned in (False, True)),
        *(("model", model) for model in (None, "m1", "m2")),
        *(("status", status) for status in ("idle", "running", "error")),
    ]
)
steps = st.tuples(st.sampled_from(["append", "edit", "remove", "key", "title", "turn"]), places, st.booleans())
moves = st.tuples(
    st.sampled_from(["insert", "crowd", "append", "edit", "remove", "copy", "archive"]), st.integers(0, 4)
)


@dataclass
class Held:
    session: tlstore.Session
    base: Base


class Abandon(Exception):
    pass


def pick(items, place):
    return items[place % len(items)]


def number_of(item):
    return (item.to_dict() if isinstance(item, tlstore.Message) else item)["n"]


class SnapshotMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        self.path = f"{self.stack.enter_context(tempfile.TemporaryDirectory())}/store.db"
        self.repos = [self.stack.enter_context(tlstore.open(self.path, durability="process")) for _ in range(2)]
        self.numbers = itertools.count(1)
        self.stored = {}
        for id in IDS:
            self.repos[0].create(id)
            self.stored[id] = Stored(next(self.numbers))
            self.commit_turn(0, id, 3)
        self.held = [self.snapshot(slot % 2, "main") for slot in range(3)]

    def teardown(self):
        self.stack.close()

    def body(self):
        n = next(self.numbers)
        # Some bodies are large enough to be stored apart from their rows.
        return {"role": "user", "content": "long " * 900 if n % 11 == 0 else f"text {n}", "n": n}

    def snapshot(self, side, id):
        return Held(self.repos[side].load(id), self.stored[id].base())

    def message_id(self, id, n):
        return next(message.id for message in self.repos[0].load(id).messages if number_of(message) == n)

    def check_snapshot(self, held, view=None):
        assert View.of(held.session) == (view or held.base.view)
        archived = {number_of(item) for item in held.session.messages if getattr(item, "archived", False)}
        assert archived == held.base.archived.keys() & View.of(held.session).messages.keys()

    # Changing a snapshot

    @rule(slot=slots, side=sides, id=ids)
    def load(self, slot, side, id):
        self.held[slot] = self.snapshot(side, id)

    @rule(slot=slots, wrapped=st.booleans())
    def add_message(self, slot, wrapped):
        self.held[slot].session.messages.append(tlstore.Message(self.body()) if wrapped else self.body())

    @rule(slot=slots, place=places, count=st.sampled_from([1, 1, 2, 70]))
    def insert_messages(self, slot, place, count):
        messages = self.held[slot].session.messages
        place %= len(messages) + 1
        messages[place:place] = [self.body() for _ in range(count if len(messages) < 40 else 1)]

    @rule(slot=slots, side=sides, place=places, ascending=st.booleans())
    def insert_repeatedly_at_one_spot(self, slot, side, place, ascending):
        for step in range(8):
            self.insert_messages(slot, place + step * ascending, 1)
            self.save(slot, side, False)

    @rule(slot=slots, place=places)
    def edit_message(self, slot, place):
        if messages := self.held[slot].session.messages:
            old, text = pick(messages, place), f"edit {self.body()['content']} {next(self.numbers)}"
            new = old.replace(content=text) if isinstance(old, tlstore.Message) else old | {"content": text}
            messages[place % len(messages)] = new

    @rule(slot=slots, place=places)
    def remove_message(self, slot, place):
        if messages := self.held[slot].session.messages:
            del messages[place % len(messages)]

    @rule(slot=slots, side=sides, count=st.integers(1, 4))
    def trim_and_checkpoint(self, slot, side, count):
        del self.held[slot].session.messages[:count]
        self.save(slot, side, True)

    @rule(slot=slots, path=st.lists(keys, min_size=1, max_size=3), value=values | st.just(...))
    def change_metadata(self, slot, path, value):
        node = self.held[slot].session.metadata
        for key in path[:-1]:
            if not isinstance(node.get(key), dict):
                node[key] = {}
            node = node[key]
        if value is ...:
            node.pop(path[-1], None)
        else:
            node[path[-1]] = deepcopy(value)

    @rule(slot=slots, change=scalars)
    def change_scalar(self, slot, change):
        setattr(self.held[slot].session, *change)

    @rule(slot=slots, source=slots, as_json=st.booleans())
    def copy(self, slot, source, as_json):
        session = self.held[source].session
        twin = tlstore.Session.from_dict(json.loads(json.dumps(session.to_dict()))) if as_json else session.copy()
        assert View.of(twin) == View.of(session)
        self.held[slot] = Held(twin, self.held[source].base)

    # Writing a snapshot

    @rule(slot=slots, side=sides, keep=st.booleans())
    def save(self, slot, side, keep):
        held, repo = self.held[slot], self.repos[side]
        stored, ours = self.stored[held.session.id], View.of(held.session)
        write = repo.checkpoint if keep else repo.save
        if refusal := stored.refusal(held.base, ours):
            with pytest.raises(refusal):
                write(held.session)
            self.check_snapshot(held, ours)
            self.load(slot, side, held.session.id)
        else:
            write(held.session)
            held.base = stored.save(held.base, ours, keep)
            self.check_snapshot(held)

    @rule(
        ours=st.lists(moves, min_size=1, max_size=4), theirs=st.lists(moves, min_size=1, max_size=4), keep=st.booleans()
    )
    def race(self, ours, theirs, keep):
        """Two snapshots of one base change neighbouring messages."""
        self.load(0, 0, "main")
        self.load(1, 1, "main")
        for slot, chosen in enumerate((theirs, ours)):
            for action, place in chosen:
                match action:
                    case "insert":
                        self.insert_messages(slot, place, 1)
                    case "crowd":
                        self.insert_messages(slot, place, 70)
                    case "copy":
                        self.copy(slot, slot, True)
                        self.copy(2, slot, False)
                    case "archive":
                        self.archive(slot, slot, place)
                    case _:
                        self.step(action, slot, slot, place)
        for slot in (2, 0, 1):
            self.save(slot, slot % 2, keep)

    @rule(slot=slots, side=sides, steps=st.lists(steps, min_size=1, max_size=4), commit=st.booleans())
    def transact(self, slot, side, steps, commit):
        held, repo = self.held[slot], self.repos[side]
        session, id = held.session, held.session.id
        stored, base, seen = self.stored[id], held.base, None
        if base.lifetime != stored.lifetime or base.rewinds != stored.rewinds:
            return
        before = deepcopy(stored)
        with contextlib.suppress(Abandon), repo.transaction():
            for action, place, keep in steps:
                self.step(action, slot, side, place)
                now = View.of(session)
                (repo.checkpoint if keep else repo.save)(session)
                base, seen = stored.save(base, now if seen is None else replay(seen, base.view, now), keep), now
                assert View.of(session) == now
                self.check_reads(repo, id)
            self.step(steps[0][0], slot, side, steps[-1][1])
            now = View.of(session)
            if not commit:
                raise Abandon
        if commit:
            held.base = base
            self.check_snapshot(held, replay(seen, base.view, now))
        else:
            self.stored[id] = before
            self.check_snapshot(held, now)

    def step(self, action, slot, side, place):
        session = self.held[slot].session
        match action:
            case "append":
                self.add_message(slot, False)
            case "edit":
                self.edit_message(slot, place)
            case "remove":
                self.remove_message(slot, place)
            case "key":
                session.metadata["a"] = next(self.numbers)
            case "title":
                session.title = f"title {next(self.numbers)}"
            case "turn":
                self.commit_turn(side, session.id, 1)

    @rule(slot=slots, side=sides, place=places)
    def archive(self, slot, side, place):
        held = self.held[slot]
        session, base = held.session, held.base
        stored, ours, staged = self.stored[session.id], View.of(session), session.copy()
        candidates = [item for item in staged.messages if not item.archived and number_of(item) in base.view.messages]
        if not candidates:
            return
        through, summary = pick(candidates, place), self.body()
        staged.archive(through=through.id, summary=summary)
        if refusal := stored.refusal(base, ours) or (stored.has_changed_a_message_of(base) and tlstore.Conflict):
            with pytest.raises(refusal):
                self.repos[side].checkpoint_retrieval_window(session, staged)
            self.check_snapshot(held, ours)
            return
        self.repos[side].checkpoint_retrieval_window(session, staged)
        forgotten = stored.save(base, ours, True).forgotten
        numbers = list(stored.view.messages)
        end = numbers.index(number_of(through)) + 1
        for n in numbers[:end]:
            if n in forgotten or n in ours.messages:
                stored.archived.setdefault(n, summary["n"])
        stored.add(summary, numbers[end] if end < len(numbers) else None)
        stored.events[summary["n"]] = number_of(through)
        held.base = stored.base(forgotten)
        self.check_snapshot(held)
        self.check_snapshot(Held(staged, held.base))

    # Writing without a snapshot

    @rule(side=sides, id=ids, count=st.integers(1, 3))
    def commit_turn(self, side, id, count):
        turn_id, bodies = f"turn {next(self.numbers)}", [self.body() for _ in range(count)]
        assert self.repos[side].durable(id).commit_turn(turn_id, bodies).newly_committed
        self.stored[id].turns[turn_id] = bodies
        for body in bodies:
            self.stored[id].add(body)

    @rule(side=sides, id=ids, place=places)
    def retry_turn(self, side, id, place):
        stored, chat = self.stored[id], self.repos[side].durable(id)
        if not stored.turns:
            return
        turn_id, bodies = pick(list(stored.turns.items()), place)
        with pytest.raises(tlstore.TurnConflict):
            chat.commit_turn(turn_id, bodies if turn_id in stored.rewound_turns else [self.body()])
        if turn_id not in stored.rewound_turns:
            assert not chat.commit_turn(turn_id, bodies).newly_committed
            remaining = [stored.view.messages[body["n"]] for body in bodies if body["n"] in stored.view.messages]
            assert chat.get_turn(turn_id).messages == remaining

    @rule(side=sides, id=ids)
    def append(self, side, id):
        self.repos[side].durable(id).append([body := self.body()])
        self.stored[id].add(body)

    @rule(side=sides, id=ids)
    def pop(self, side, id):
        last = next(reversed(self.stored[id].active()), None)
        assert self.repos[side].durable(id).pop() == last
        if last is not None:
            self.stored[id].remove(last["n"])

    @rule(side=sides, id=ids, title=st.sampled_from("AC"))
    def rename(self, side, id, title):
        self.repos[side].rename(id, title)
        self.stored[id].view.scalars["title"] = title
        self.stored[id].title_by_person = True

    @rule(side=sides, id=ids, place=places)
    def rewind(self, side, id, place):
        stored = self.stored[id]
        if stored.view.messages:
            n = pick(list(stored.view.messages)[::-1], place)
            count = self.repos[side].rewind(id, before=self.message_id(id, n))
            gone = stored.cut(n)
            assert count == len(gone)
            stored.rewound_turns |= stored.turns_touching(gone)
            stored.rewinds += 1

    @rule(side=sides, place=st.none() | places)
    def fork(self, side, place):
        fork, before, gone = deepcopy(self.stored["main"]), None, set()
        if place is not None and fork.view.messages:
            n = pick(list(fork.view.messages), place)
            before, gone = self.message_id("main", n), fork.cut(n)
        whole = fork.turns_touching(fork.view.messages) - fork.turns_touching(gone)
        fork.turns = {id: bodies for id, bodies in fork.turns.items() if id in whole}
        fork.view.scalars |= {"pinned": False, "status": "idle"}
        fork.lifetime = next(self.numbers)
        self.repos[side].delete("other")
        assert View.of(self.repos[side].fork("main", "other", before=before)) == fork.view
        self.stored["other"] = fork

    @rule(side=sides, id=st.sampled_from(("other", "other", "main")))
    def recreate(self, side, id):
        self.repos[side].delete(id)
        self.repos[1 - side].create(id)
        self.stored[id] = Stored(next(self.numbers))

    # Reading

    def check_reads(self, repo, id):
        stored, chat = self.stored[id], repo.durable(id)
        self.check_snapshot(Held(repo.load(id), stored.base()))
        assert chat.read_messages(repair=False) == stored.active()
        assert chat.read_messages(2, repair=False) == stored.active()[-2:]

    @rule(id=ids)
    def read_through_a_lagging_cache(self, id):
        self.check_reads(self.repos[1], id)

    @invariant()
    def the_store_matches_the_oracle(self):
        summaries = {summary.id: summary for summary in self.repos[1].list()}
        for id, stored in self.stored.items():
            self.check_reads(self.repos[0], id)
            self.check_snapshot(Held(self.repos[1].load(id, cached=False), stored.base()))
            counts = summaries[id].message_count, summaries[id].archived_count
            assert counts == (len(stored.view.messages), len(stored.archived))
