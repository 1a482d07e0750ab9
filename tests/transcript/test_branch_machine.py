"""Branches, notes and streams on two repositories of one file, against a plain tree in memory."""

import contextlib
import itertools
import tempfile
from dataclasses import dataclass, field

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import tlstore
from tests.transcript.machine import pick
from tlstore import transfer

places = st.integers(0, 40)
sides = st.integers(0, 1)


@dataclass(eq=False)
class Node:
    """`next` is the child that this line last went on to."""

    id: str | None
    body: dict | None = None
    parent: "Node | None" = None
    order: int = 0
    next: "Node | None" = None
    children: list = field(default_factory=list)
    notes: dict = field(default_factory=dict)
    covers: list = field(default_factory=list)  # for a summary, the messages that it archived

    def below(self):
        return [node for child in self.children for node in (child, *child.below())]

    def line(self):
        return [] if self.next is None else [self.next, *self.next.line()]

    def above(self):
        return [] if self.parent is None else [*self.parent.above(), self]


class BranchMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        self.folder = self.stack.enter_context(tempfile.TemporaryDirectory())
        self.repos = [self.stack.enter_context(tlstore.open(f"{self.folder}/a.db", durability="process")) for _ in "ab"]
        self.chats = [repo.durable("s") for repo in self.repos]
        self.root, self.numbers = Node(None), itertools.count()
        self.turns, self.drafts, self.aborted = {}, {}, set()
        self.commit(0, 3)
        self.commit(1, 2)
        self.reload()

    def teardown(self):
        with self.stack:
            repo = self.repos[0]
            assert repo.check() == []
            transfer.export(repo, file := f"{self.folder}/export.jsonl")
            with tlstore.open(":memory:") as copy:
                assert transfer.import_paths(copy, file).problems == 0
                self.compare(copy.durable("s"))
                assert copy.check() == []
                assert transfer.import_paths(copy, file).problems == 0

    def body(self):
        number = next(self.numbers)
        return {"role": ("user", "assistant")[number % 2], "content": f"word{number}"}

    def end(self):
        return [self.root, *self.root.line()][-1]

    def attach(self, parent, id, body):
        node = parent.next = Node(id, body, parent, next(self.numbers))
        parent.children.append(node)
        return node

    def archived(self):
        return {covered for node in self.root.line() for covered in node.covers}

    def cut(self, node):
        """What a rewind or a change of line does besides."""
        self.stale, node.next = True, None

    def abort_drafts(self):
        self.aborted |= self.drafts.keys()
        self.drafts = {}

    @rule(side=sides, count=st.integers(1, 3))
    def commit(self, side, count):
        turn_id, bodies = f"t{next(self.numbers)}", [self.body() for _ in range(count)]
        ids = self.chats[side].commit_turn(turn_id, bodies).entry_ids
        self.turns[turn_id] = bodies, [self.attach(self.end(), *pair) for pair in zip(ids, bodies, strict=True)]

    @precondition(lambda self: self.turns)
    @rule(side=sides, place=places)
    def retry(self, side, place):
        turn_id = pick(sorted(self.turns), place)
        bodies, nodes = self.turns[turn_id]
        if bodies is None:
            with pytest.raises(tlstore.TurnConflict):
                self.chats[side].commit_turn(turn_id, [self.body()])
            return
        assert self.chats[side].commit_turn(turn_id, bodies)[:2] == ([node.id for node in nodes], False)
        assert self.chats[side].get_turn(turn_id).messages == [n.body for n in nodes if n in self.root.below()]

    @precondition(lambda self: self.root.line())
    @rule(side=sides, place=places, leased=st.booleans())
    def branch(self, side, place, leased):
        node = pick(self.root.line(), place)
        with self.repos[side].acquire("s", "run") if leased else contextlib.nullcontext(self.repos[side]) as writer:
            if leased:
                with pytest.raises(tlstore.SessionBusy):
                    self.repos[1 - side].branch("s", before=node.id)
            assert writer.branch("s", before=node.id) == 1 + len(node.line())
        self.cut(node.parent)
        self.abort_drafts()

    @precondition(lambda self: self.root.below())
    @rule(side=sides, place=places)
    def switch(self, side, place):
        node = pick(self.root.below(), place)
        self.repos[side].switch("s", to=node.id)
        if node not in self.root.line():
            for each in node.above():
                each.parent.next = each
            self.stale = True
            self.abort_drafts()

    @precondition(lambda self: self.root.below())
    @rule(side=sides, place=places)
    def rewind(self, side, place):
        node = pick(self.root.below(), place)
        assert self.repos[side].rewind("s", before=node.id) == 1 + len(node.line())
        self.stale |= node in self.root.line()
        node.parent.children.remove(node)
        if node.parent.next is node:
            node.parent.next = None
        gone = {node, *node.below()}
        self.turns |= {id: (None, nodes) for id, (_, nodes) in self.turns.items() if gone & {*nodes}}

    @precondition(lambda self: self.root.line() and not self.archived())
    @rule(side=sides, place=places)
    def remove(self, side, place):
        node = pick(self.root.line(), place)
        self.repos[side].update("s", lambda session: session.messages.pop(self.root.line().index(node)))
        node.parent.children.remove(node)
        node.parent.children += node.children
        node.parent.next = node.next
        for child in node.children:
            child.parent = node.parent

    def insert_after(self, parent, id, body):
        node = Node(id, body, parent, next(self.numbers), parent.next, parent.children)
        parent.next, parent.children = node, [node]
        for child in node.children:
            child.parent = node
        return node

    @precondition(lambda self: self.root.line() and not any(node.covers for node in self.root.below()))
    @rule(side=sides, place=places)
    def insert(self, side, place):
        node, message = pick(self.root.line(), place), tlstore.Message(self.body())
        self.repos[side].update("s", lambda session: session.messages.insert(self.root.line().index(node), message))
        self.insert_after(node.parent, message.id, message.to_dict())

    @precondition(lambda self: self.root.line())
    @rule(side=sides, place=places)
    def archive(self, side, place):
        active = [node for node in self.root.line() if node not in self.archived()]
        through, summary = pick(active, place), tlstore.Message(self.body())
        base = self.repos[side].load("s")
        staged = base.copy()
        staged.archive(through.id, summary)
        self.repos[side].checkpoint_retrieval_window(base, staged)
        self.insert_after(through, summary.id, summary.to_dict()).covers = active[: active.index(through) + 1]

    @precondition(lambda self: self.root.below())
    @rule(side=sides, place=places, values=st.dictionaries(st.sampled_from("ab"), st.none() | st.integers(0, 2)))
    def annotate(self, side, place, values):
        node = pick(self.root.below(), place)
        node.notes = {key: value for key, value in (node.notes | values).items() if value is not None}
        assert self.chats[side].annotate(node.id, values) == node.notes

    @rule(side=sides, name=st.sampled_from("xyz"), chunks=st.lists(st.sampled_from(["a", "b c"]), max_size=3))
    def stream(self, side, name, chunks):
        with (
            pytest.raises(tlstore.TurnConflict) if name in self.aborted else contextlib.nullcontext(),
            self.chats[side].stream(name) as stream,
        ):
            for chunk in chunks:
                stream.write(chunk)
            self.drafts[name] = "".join(chunks)

    @rule()
    def reload(self):
        self.snapshot, self.stale = self.repos[1].load("s"), False

    @rule()
    def save_the_held_snapshot(self):
        message = tlstore.Message(self.body())
        self.snapshot.messages.append(message)
        if self.stale:
            with pytest.raises(tlstore.Conflict):
                self.repos[1].save(self.snapshot)
            self.reload()
        else:
            self.repos[1].save(self.snapshot)
            self.attach(self.end(), message.id, message.to_dict())
            assert [each.id for each in self.snapshot.messages] == [node.id for node in self.root.line()]

    @precondition(lambda self: self.root.below())
    @rule(side=sides, place=places)
    def fork(self, side, place):
        node, repo = pick(self.root.below(), place), self.repos[side]
        kept, name = node.above()[:-1], f"fork{next(self.numbers)}"
        covered = {each for summary in kept for each in summary.covers}
        copy = repo.fork("s", name, before=node.id)
        assert [(m.id, m.archived) for m in copy.messages] == [(each.id, each in covered) for each in kept]
        entries = repo.durable(name).transcript()
        assert [(entry.notes, entry.alternatives) for entry in entries] == [(each.notes, []) for each in kept]
        whole = {id for id, (bodies, nodes) in self.turns.items() if bodies and all(n in kept for n in nodes)}
        assert whole <= {id for id in self.turns if repo.durable(name).get_turn(id)}

    @precondition(lambda self: self.root.below())
    @rule(side=sides, place=places, limit=st.integers(1, 4))
    def page_a_line(self, side, place, limit):
        node, chat = pick(self.root.below(), place), self.chats[side]
        line = [*node.above(), *node.line()]
        for reverse in (False, True):
            seen = []
            while page := chat.transcript(seen[-1].entry_id if seen else None, limit, reverse=reverse, line=node.id):
                seen += page
            assert self.shown(seen[::-1] if reverse else seen) == self.expected(line)
            assert {e.entry_id for e in seen if e.archived} == {each.id for one in line for each in one.covers}
        ids, page = [each.id for each in line], [e.entry_id for e in chat.transcript(limit=limit, around=node.id)]
        start = max(0, min(ids.index(node.id) - limit // 2, len(ids) - limit))
        assert page == ids[start : start + limit]

    def shown(self, entries):
        return [(entry.entry_id, entry.content, entry.notes, entry.alternatives) for entry in entries]

    def expected(self, line):
        def alternatives(node):
            siblings = sorted(node.parent.children, key=lambda each: each.order)
            return [each.id for each in siblings] if len(siblings) > 1 else []

        return [(node.id, node.body["content"], node.notes, alternatives(node)) for node in line]

    def compare(self, chat):
        line, archived = self.root.line(), self.archived()
        assert self.shown(chat.transcript()) == self.expected(line)
        assert chat.read_messages() == [node.body for node in line if node not in archived]
        assert [(m.id, m.archived) for m in chat.session().messages] == [(n.id, n in archived) for n in line]
        starts = [node for node in self.root.below() if node.parent.next is not node]
        assert {each[:3] for each in chat.branches()} == {(n.id, n.parent.id, 1 + len(n.line())) for n in starts}
        assert chat.drafts() == self.drafts

    @invariant()
    def both_repositories_show_the_tree(self):
        for chat in self.chats:
            self.compare(chat)


TestBranchesAgreeWithATree = BranchMachine.TestCase
TestBranchesAgreeWithATree.settings = settings(max_examples=25, stateful_step_count=40)
