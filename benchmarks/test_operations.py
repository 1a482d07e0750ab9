"""Every public operation, sync and async, on a session of 100,000 messages and one of 100."""

import itertools
import subprocess
import sys

import pytest

import tlstore
from benchmarks.timing import names
from tlstore import aio

HELLO = {"role": "user", "content": "hello"}
SIZES = (100_000, 100)
NAME = names("name-")


class Subject:
    """One session. `face`, `chat` and `run` are the interface under test; `repo` is sync, for preparing."""

    def __init__(self, repo, awaited):
        self.repo, self.awaited = repo, awaited
        self.face = aio.SessionRepository(repo) if awaited else repo
        self.handle = repo.durable("chat")
        self.chat = aio.DurableSession(self.handle) if awaited else self.handle
        self.name, self.number = NAME, itertools.count(repo.load("chat").task_version + 1).__next__
        self.session = repo.load("chat")
        self.middle = self.session.messages[len(self.session.messages) // 2].id
        self.held = self.run = None

    def lease(self):
        self.held = self.held or self.repo.acquire("chat", "bench")
        self.run = aio.Execution(self.held) if self.awaited and self.run is None else self.run or self.held

    def new_lease(self):
        self.release()
        self.held = self.run = None
        self.lease()

    def release(self):
        self.repo.acquire("chat", "bench", force=True).release()

    def changed(self):
        self.session.metadata["step"] = self.number()
        return self.session

    def grown(self):
        self.session.messages.append(HELLO)
        return self.session

    def edited(self):
        self.session.messages[1] = self.session.messages[1].replace(content=self.name())
        return self.session

    def turn(self):
        self.handle.commit_turn(name := self.name(), [HELLO])
        return name

    def question(self, answered=False):
        for question in self.repo.questions.pending("chat"):
            self.repo.questions.cancel("chat", question.id)
        self.repo.questions.ask("chat", name := self.name(), "go on?")
        if answered:
            self.repo.questions.answer("chat", name, True)
        return name

    def child(self):
        return self.repo.create(self.name(), parent_id="chat").id

    def drained(self):
        for pending in self.repo.inbox.pending("chat"):
            self.repo.inbox.cancel("chat", pending.receipt)

    def delivery(self):
        self.drained()
        return self.repo.inbox.deliver("chat", HELLO)

    def staged(self, archive):
        self.repo.checkpoint(self.grown())
        staged = self.session.copy()
        if archive:
            staged.archive(through=next(m.id for m in staged.messages if m.role == "user" and not m.archived))
        else:
            staged.messages[0] = staged.messages[0].replace(content=self.name())
        return self.session, staged

    def command(self):
        self.lease()
        self.repo.loops.start("chat", self.name(), {"steps": 5}, by="parent")
        return self.held.loops.claim()[0]

    def proof(self):
        self.lease()
        return self.held.checkpoint_live_bootstrap(self.session)

    def posture(self):
        return self.repo.permissions.set_mode("chat", "ask", policy_revision=self.number()).revision


# The timed call gets the subject, and what the second function, which is not timed, returns.
OPERATIONS = {
    "durable": (lambda s, _: s.face.durable("chat"), None),
    "commit_turn": (lambda s, _: s.chat.commit_turn(s.name(), [HELLO]), None),
    "commit_turn, retried": (lambda s, name: s.chat.commit_turn(name, [HELLO]), Subject.turn),
    "abort_turn": (lambda s, _: s.chat.abort_turn(s.name(), "stop"), None),
    "get_turn": (lambda s, name: s.chat.get_turn(name), Subject.turn),
    "append": (lambda s, _: s.chat.append([HELLO]), None),
    "pop": (lambda s, _: s.chat.pop(), Subject.turn),
    "append_draft": (lambda s, _: s.chat.append_draft("streaming", "token "), None),
    "drafts": (lambda s, _: s.chat.drafts(), None),
    "read_messages(20)": (lambda s, _: s.chat.read_messages(20), None),
    "transcript page": (lambda s, _: s.chat.transcript(s.middle, 20), None),
    "load": (lambda s, _: s.face.load("chat"), None),
    "load_control_plane": (lambda s, _: s.face.load_control_plane("chat"), None),
    "create": (lambda s, _: s.face.create(s.name()), None),
    "save, one new message": (lambda s, session: s.face.save(session), Subject.grown),
    "save, one edit": (lambda s, session: s.face.save(session), Subject.edited),
    "save_control_plane": (lambda s, session: s.face.save_control_plane(session), Subject.changed),
    "finalize": (lambda s, session: s.face.finalize(session), Subject.grown),
    "update": (lambda s, _: s.face.update("chat", lambda session: session.metadata.update(n=s.number())), None),
    "rename": (lambda s, _: s.face.rename("chat", s.name()), None),
    "checkpoint_prompt_rewrite": (lambda s, pair: s.face.checkpoint_prompt_rewrite(*pair), lambda s: s.staged(False)),
    "checkpoint_retrieval_window": (lambda s, p: s.face.checkpoint_retrieval_window(*p), lambda s: s.staged(True)),
    "rewind": (lambda s, id: s.face.rewind("chat", before=id), lambda s: s.handle.append([HELLO]).entry_ids[0]),
    "tasks.set": (lambda s, _: s.face.tasks.set("chat", ["a"], s.number()), None),
    "tasks.compare_and_set": (
        lambda s, old: s.face.tasks.compare_and_set("chat", old.task_version, old.tasks, ["b"], s.number()),
        lambda s: s.repo.load_control_plane("chat"),
    ),
    "permissions.set_mode": (lambda s, _: s.face.permissions.set_mode("chat", s.name()), None),
    "permissions.seed_activation": (
        lambda s, _: s.face.permissions.seed_activation(s.session, {"requested_mode": "ask"}),
        None,
    ),
    "permissions.record_activation": (
        lambda s, revision: s.face.permissions.record_activation("chat", revision, {"requested_mode": "ask"}),
        Subject.posture,
    ),
    "questions.ask": (lambda s, _: s.face.questions.ask("chat", s.name(), "go on?"), Subject.question),
    "questions.pending": (lambda s, _: s.face.questions.pending("chat"), Subject.question),
    "questions.cancel": (lambda s, name: s.face.questions.cancel("chat", name), Subject.question),
    "questions.answer": (lambda s, name: s.face.questions.answer("chat", name, True), Subject.question),
    "questions.claim": (lambda s, name: s.face.questions.claim("chat", name), lambda s: s.question(answered=True)),
    "children.wait": (lambda s, child: s.face.children.wait("chat", [child]), Subject.child),
    "children.finish": (lambda s, child: s.face.children.finish(child, "completed", HELLO), Subject.child),
    "children.outcomes": (lambda s, _: s.face.children.outcomes("chat"), None),
    "children.cancel_wait": (
        lambda s, _: s.face.children.cancel_wait("chat"),
        lambda s: s.repo.children.wait("chat", [s.child()]),
    ),
    "inbox.deliver": (lambda s, _: s.face.inbox.deliver("chat", HELLO), Subject.drained),
    "inbox.pending": (lambda s, _: s.face.inbox.pending("chat"), Subject.delivery),
    "inbox.cancel": (lambda s, receipt: s.face.inbox.cancel("chat", receipt), Subject.delivery),
    "inbox.admit": (lambda s, _: s.face.inbox.admit(s.session), Subject.delivery),
    "loops.start": (lambda s, _: s.face.loops.start("chat", s.name(), {"steps": 5}, by="parent"), Subject.lease),
    "loops.update": (lambda s, _: s.face.loops.update("chat", s.name(), 1, {"steps": 4}, by="parent"), Subject.lease),
    "loops.stop": (lambda s, _: s.face.loops.stop("chat", s.name(), by="parent"), Subject.lease),
    "loops.epoch": (lambda s, _: s.face.loops.epoch("chat"), Subject.lease),
    "loops.claim": (lambda s, _: s.run.loops.claim(), Subject.command),
    "loops.outcome": (lambda s, command: s.face.loops.outcome("chat", command.operation_id), Subject.command),
    "loops.checkpoint": (lambda s, command: s.run.loops.checkpoint(s.session, command), Subject.command),
    "usage.append": (lambda s, _: s.face.usage.append("chat", {"input_tokens": 10}), None),
    "usage.records": (lambda s, _: s.face.usage.records("chat"), None),
    "usage.totals": (lambda s, _: s.face.usage.totals("chat"), None),
    "state.set": (lambda s, _: s.face.state.set("app", "key", s.number()), None),
    "state.get": (lambda s, _: s.face.state.get("app", "key"), None),
    "state.items": (lambda s, _: s.face.state.items("app"), None),
    "state.delete": (lambda s, _: s.face.state.delete("app", "key"), lambda s: s.repo.state.set("app", "key", 1)),
    "acquire": (lambda s, _: s.face.acquire("chat", "bench"), Subject.release),
    "acquire_next": (lambda s, _: s.face.acquire_next("bench"), lambda s: (s.release(), s.delivery())),
    "interrupt": (lambda s, _: s.face.interrupt("chat"), lambda s: s.repo.acquire("chat", "bench", force=True)),
    "release": (lambda s, _: s.run.release(), Subject.new_lease),
    "restrict_inbox": (lambda s, receipt: s.run.restrict_inbox(receipt), lambda s: s.new_lease() or s.delivery()),
    "save_startup": (lambda s, _: s.run.save_startup(s.changed(), s.session), Subject.lease),
    "checkpoint_live_bootstrap": (lambda s, _: s.run.checkpoint_live_bootstrap(s.session), Subject.lease),
    "confirm_live_bootstrap": (lambda s, proof: s.run.confirm_live_bootstrap(proof, list), Subject.proof),
    "list": (lambda s, _: s.face.list(limit=2), None),
    "search": (lambda s, _: s.face.search("zyzzogeton"), None),
    "delete, a small session": (lambda s, child: s.face.delete(child), Subject.child),
    "stats": (lambda s, _: s.face.stats(), None),
}

# These read or copy a whole session, so they are expected to grow with it.
BULK = {
    "read_messages": (lambda s, _: s.chat.read_messages(), None),
    "load, uncached": (lambda s, _: s.face.load("chat", cached=False), None),
    "check": (lambda s, _: s.face.check(), None),
    "scrub": (lambda s, _: s.face.scrub("zyzzogeton"), None),
    "backup": (lambda s, _: s.face.backup(f"{s.repo.path}.{s.name()}"), None),
    "fork": (lambda s, _: s.face.fork("chat", f"fork-{s.name()}"), None),
    "prune": (lambda s, _: s.face.prune(prefix="fork-"), lambda s: s.repo.fork("chat", f"fork-{s.name()}")),
}

COMMANDS = ["ls", "show chat", "search zyzzogeton", "usage", "stats", "check", "export chat"]


@pytest.fixture(scope="module")
def repos(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("operations")
    opened = [tlstore.open(folder / f"{size}.db") for size in SIZES]
    for repo, size in zip(opened, SIZES, strict=True):
        repo.create("parent")
        repo.create("chat", parent_id="parent")
        repo.durable("chat").append([{"role": "system", "content": "Be brief."}])
        corpus.fill(repo.durable("chat"), size).append([HELLO])
    yield opened
    for repo in opened:
        repo.close()
    for file in folder.iterdir():
        file.unlink()


@pytest.mark.parametrize("command", COMMANDS)
def test_command_line(race, record, block, repos, command):
    name, *rest = command.split()

    def contender(repo):
        line = [sys.executable, "-m", "tlstore", name, repo.path, *rest]
        repo.search("hello")
        return block(lambda: subprocess.run(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=False))

    table = "The command line: at 100,000 messages, at 100, and the ratio"
    record(f"tlstore {command}", *race(*map(contender, repos), rounds=2), table=table, ceiling=True)


@pytest.mark.parametrize("interface", ["sync", "async"])
@pytest.mark.parametrize("name", OPERATIONS | BULK)
def test_operation(race, record, block, repos, name, interface):
    call, prepare = (OPERATIONS | BULK)[name]
    subjects = [Subject(repo, interface == "async") for repo in repos]
    calls, rounds = (1, 1) if name in BULK else (5, 5)
    contenders = [block(lambda x, s=s: call(s, x), calls, lambda s=s: prepare and prepare(s)) for s in subjects]
    times = race(*contenders, rounds=rounds)
    for subject in subjects:
        subject.release()
        subject.drained()
        subject.repo.children.cancel_wait("chat")
    table = f"Operations, {interface}: at 100,000 messages, at 100, and the ratio"
    record(name, *times, table=table, ceiling=True)
