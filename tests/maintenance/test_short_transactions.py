"""A large delete, fork, rewind or import takes many short transactions, and still appears all at once."""

import io
import itertools
import pickle
import random
import shutil

import pytest

import tlstore
from tests.faults.disk import Disk, Platter
from tests.maintenance.files import stored_bytes
from tests.messages import assistant, call, contents, result, user
from tests.sql import traced
from tests.transfer.programs import SESSION, ClaudeCode
from tests.transfer.samples import jsonl
from tlstore import transfer
from tlstore.storage.engine.writer import Writer
from tlstore.storage.tables import detached, messages
from tlstore.transaction import rewinding, staging
from tlstore.transcript import forking
from tlstore.transfer.native import load

SECRET = "sk-" + "Zq7x" * 10


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    for module in (rewinding, forking):
        monkeypatch.setattr(module, "STEP", 7)
    monkeypatch.setattr(load, "_STEP_BYTES", 9000)
    monkeypatch.setattr(messages, "BATCH_ROWS", 9)
    ticks = itertools.count(0, detached._SWEEP_SECONDS / 2.5)
    monkeypatch.setattr(detached, "monotonic", lambda: next(ticks))


def fill(repo, id="big"):
    repo.create(id, metadata={"k": SECRET})
    chat = repo.durable(id)
    for n in range(12):
        text = f"zqword{n} {SECRET} " + "long " * 900 * (n % 4 == 0)
        chat.commit_turn(f"t{n}", [user(text), call(f"c{n}"), result(f"c{n}"), assistant(f"reply {n}")])
        repo.usage.append(id, {"n": n})
    base = repo.load(id)
    staged = base.copy()
    staged.archive(base.messages[31].id, "summary")
    repo.checkpoint_retrieval_window(base, staged)
    return [message.id for message in chat.messages()]


def view(repo):
    """All that a reader can tell of a store."""
    found = {}
    for summary in repo.list():
        chat = repo.durable(summary.id)
        turns = [chat.get_turn(f"t{n}") for n in range(12)]
        stored = [(message.id, message.archived, message.to_dict()) for message in chat.messages()]
        found[summary.id] = summary.message_count, stored, turns, chat.read_messages(), chat.session().metadata
    return found


def export_of(repo):
    transfer.export(repo, out := io.BytesIO())
    return out.getvalue()


@pytest.fixture(params=["delete", "fork", "fork-before", "rewind", "import", "import-more"])
def case(request, path, tmp_path):
    """An operation on the store at `path`, and the views before and after it."""
    name, file = request.param, tmp_path / "export.jsonl"
    with tlstore.open(path, durability="process") as repo, tlstore.open(":memory:") as source:
        ids = fill(source if name.startswith("import") else repo)
        if name == "import-more":
            file.write_bytes(export_of(source))
            transfer.import_paths(repo, file)
            source.durable("big").commit_turn("more", [user("more")])
        file.write_bytes(export_of(source))
        before = view(repo)

    def operation(repo):
        if name.startswith("import"):
            assert transfer.import_paths(repo, file).problems == 0
        elif name.startswith("fork"):
            repo.fork("big", "copy", before=ids[22] if name == "fork-before" else None)
        else:
            repo.delete("big") if name == "delete" else repo.rewind("big", before=ids[6])

    with tlstore.open(shutil.copy(path, tmp_path / "whole.db")) as repo:
        with repo.transaction():
            operation(repo)
        after = view(repo)
    assert after != before
    return operation, before, after


@pytest.fixture
def at_each_commit(monkeypatch):
    """Sets a function to call after each commit, once the lock is free. Its own commits do not count."""

    def install(hook):
        end, commit, state = Writer.end, Writer.commit, {"committed": False, "inside": False}

        def committing(self):
            commit(self)
            state["committed"] = not state["inside"]

        def ending(self):
            later, self.afterwards[:] = self.afterwards[:], ()
            end(self)
            if state["committed"]:
                state.update(committed=False, inside=True)
                try:
                    hook()
                finally:
                    state["inside"] = False
            for work in later:
                work()

        monkeypatch.setattr(Writer, "commit", committing)
        monkeypatch.setattr(Writer, "end", ending)

    return install


def test_a_crash_after_any_transaction_leaves_all_or_nothing(case, path, tmp_path, at_each_commit, monkeypatch):
    operation, before, after = case
    images = []

    def crash_image():
        images.append(tmp_path / f"image{len(images)}.db")
        for suffix in ("", "-wal"):
            shutil.copy(f"{path}{suffix}", f"{images[-1]}{suffix}")

    with tlstore.open(path) as repo:
        at_each_commit(crash_image)
        operation(repo)
        assert view(repo) == after
        taken, images = images, []
    monkeypatch.undo()
    monkeypatch.setattr(detached, "_ABANDONED_SECONDS", 0)
    assert len(taken) >= 3
    for image in taken:
        with tlstore.open(image, durability="process") as repo:
            assert repo.check() == []
            assert view(repo) in (before, after)
            assert repo.check() == []
            for summary in repo.list():
                assert repo.delete(summary.id).residue is None
            assert repo.delete("absent").residue is None
            assert b"zqword" not in stored_bytes(image)


def test_a_power_cut_leaves_all_or_nothing(case, path, tmp_path):
    operation, before, after = case
    platter, chance, seen = Platter(), random.Random(1), []
    with Disk(tmp_path) as disk:
        disk.log("write", str(path), 0, path.read_bytes())
        disk.log("sync", str(path))
        with tlstore.open(path) as repo:
            operation(repo)
            acknowledged = len(disk.events)
    for index, event in enumerate(disk.events[: acknowledged + 1]):
        if index > 1 and (event.kind == "sync" or index == acknowledged):
            (folder := tmp_path / f"cut{index}").mkdir()
            platter.cut_power(folder, chance)
            with tlstore.open(folder / path.name, durability="process") as repo:
                seen.append(view(repo))
                assert repo.check() == []
        platter.apply(event)
    assert all(each in (before, after) for each in seen)
    assert seen[-1] == after


def test_another_repository_sees_all_or_nothing_between_transactions(case, path, at_each_commit):
    operation, before, after = case
    seen = []
    with tlstore.open(path) as repo, tlstore.open(path) as other:
        view(other)
        at_each_commit(lambda: seen.append(view(other)))
        operation(repo)
        assert view(repo) == view(other) == after
        assert repo.check() == []
    assert seen
    assert all(each in (before, after) for each in seen)


@pytest.mark.parametrize("change", ["append", "edit", "edit every time", "scrub", "delete"])
def test_a_fork_is_of_one_moment_whatever_happens_to_its_source(repo, path, at_each_commit, change):
    fill(repo)
    start, numbers = contents(repo.load("big").messages), itertools.count()

    def edit(session):
        for index in (0, -1):
            session.messages[index] = session.messages[index].replace(content=f"edit {session.revision}")

    def disturb():
        if next(numbers) != 1 and change != "edit every time":
            return
        if change == "append":
            other.durable("big").append([user("late")])
        elif change == "scrub":
            assert other.scrub("zqword").residue is None
            assert b"zqword" not in stored_bytes(path)
        elif change == "delete":
            assert other.delete("big").residue is None
            assert b"zqword" not in stored_bytes(path)
        else:
            other.update("big", edit)

    with tlstore.open(path) as other:
        at_each_commit(disturb)
        if change == "delete":
            with pytest.raises(tlstore.NotFound):
                repo.fork("big", "copy")
        else:
            copied = contents(repo.fork("big", "copy").messages)
            if change == "edit every time":
                assert copied[0] == copied[-1]
            else:
                assert copied == (start if change == "append" else contents(repo.load("big").messages))
        assert repo.check() == []


@pytest.fixture
def begin_rewind(monkeypatch):
    """Takes a rewind's first step, as a process does that then dies or waits for the lock."""
    monkeypatch.setattr(rewinding, "_finish_if_possible", lambda *_: None)
    return lambda repo, id, keep: repo.rewind(id, before=repo.durable(id).messages()[keep].id)


def test_a_fork_that_holds_the_lock_finishes_its_sources_rewind(repo, begin_rewind, monkeypatch):
    monkeypatch.setattr(staging, "_ATTEMPTS", 0)
    ids = fill(repo)
    begin_rewind(repo, "big", 20)
    assert [message.id for message in repo.fork("big", "copy").messages] == ids[:20]
    assert repo.check() == []


def test_a_fork_starts_again_if_its_last_step_finds_its_source_being_rewound(repo, path, begin_rewind, at_each_commit):
    ids = fill(repo)
    repo.branch("big", before=ids[40])
    repo.durable("big").append([user(str(number)) for number in range(20)])

    def rewind_once_all_is_copied():
        if next(commits) == 6:
            begin_rewind(repo, "big", 41)

    with tlstore.open(path, policy=tlstore.PersistencePolicy(redact_secrets=True)) as strict:
        commits = itertools.count()
        at_each_commit(rewind_once_all_is_copied)
        assert [message.id for message in strict.fork("big", "copy", before=ids[44]).messages] == ids[:44]
    assert (len(repo.load("big").messages), repo.check()) == (41, [])


def test_an_import_is_whole_if_a_session_with_the_same_usage_is_being_rewound(repo, tmp_path, begin_rewind):
    source = ClaudeCode()
    for _ in range(10):
        source.turn()
    (file := tmp_path / "session.jsonl").write_bytes(jsonl(source.lines))
    transfer.import_paths(repo, file)
    begin_rewind(repo, SESSION, 2)
    file.write_bytes(jsonl([line | {"sessionId": "fork"} for line in source.lines]))
    assert transfer.import_paths(repo, file).problems == 0
    assert repo.durable("fork").read_messages(repair=False) == source.context


def test_a_fork_reads_a_turn_that_spans_its_steps_once(repo):
    def statements(length):
        ids = repo.durable(id := str(length)).commit_turn("turn", [user("x")] * length).entry_ids
        with traced() as trace:
            repo.fork(id, f"{id} whole")
        repo.fork(id, f"{id} cut", before=ids[-1])
        assert repo.durable(f"{id} whole").committed_turn_entry_ids("turn") == ids
        assert repo.durable(f"{id} cut").get_turn("turn") is None
        return len(trace.statements)

    assert statements(400) < 5 * statements(100)


@pytest.mark.parametrize("as_turn", [True, False])
@pytest.mark.parametrize("before", [5, 6, 7])
def test_a_fork_keeps_a_regenerated_turn_wherever_its_steps_end(repo, before, as_turn):
    chat = repo.durable("chat")
    chat.append([user("earlier")] * before)
    repo.branch("chat", before=chat.commit_turn("first", [user("question"), assistant("old")]).entry_ids[1])
    reply = chat.commit_turn("again", [assistant("new")]) if as_turn else chat.append([assistant("new")])
    repo.fork("chat", "copy")
    repo.fork("chat", "unanswered", before=reply.entry_ids[0])
    assert repo.durable("unanswered").get_turn("first") is None
    assert repo.durable("copy").get_turn("first") is not None
    assert repo.check() == []


def test_a_rewind_through_many_archives_takes_work_in_proportion(repo, monkeypatch):
    monkeypatch.setattr(rewinding, "STEP", 50)

    def work(archives):
        chat, ticks = repo.durable(id := str(archives)), []
        for _ in range(archives):
            through = chat.append([user("x")] * 6).entry_ids[-2]
            staged = (base := repo.load(id)).copy()
            staged.archive(through, "summary")
            repo.checkpoint_retrieval_window(base, staged)
        cut = repo.load(id).messages[3 * archives].id
        repo._access.write(lambda tx: tx.connection.set_progress_handler(lambda: bool(ticks.append(1)), 1))
        repo.rewind(id, before=cut)
        done = len(ticks)
        assert (chat.summary().message_count, repo.check()) == (3 * archives, [])
        return done

    assert work(80) < 5 * work(20)


def test_a_fork_in_steps_applies_the_policy_and_recognises_retries(repo, path):
    ids = fill(repo)
    with tlstore.open(path, policy=tlstore.PersistencePolicy(redact_secrets=True)) as strict:
        copy = strict.fork("big", "copy", before=ids[22])
        assert SECRET not in repr([copy.metadata, copy.read_messages()])
        assert [n for n in range(12) if strict.durable("copy").get_turn(f"t{n}")] == [0, 1, 2, 3, 4]
        assert not any(message.archived for message in copy.messages)
    assert repo.check() == []


def test_a_large_fork_reads_its_messages_only_when_they_are_used(repo, monkeypatch):
    monkeypatch.setattr(forking, "_EAGER_MESSAGES", 10)
    ids = fill(repo)
    cached = repo.stats().cache_bytes
    copy = repo.fork("big", "copy")
    assert (copy.id, copy.title) == ("copy", None)
    assert repo.stats().cache_bytes - cached < 2000
    repo.rename("copy", "Mine")
    copy.messages.append(user("more"))
    assert repo.save(copy).conflicts == []
    assert [message.id for message in repo.load("copy").messages[:-1]] == ids
    assert copy.title == "Mine"
    assert pickle.loads(pickle.dumps(repo.fork("big", "again"))) == repo.load("again")


def test_a_read_only_repository_says_how_to_finish_a_rewind_that_a_crash_cut_short(path, monkeypatch):
    monkeypatch.setattr(rewinding, "_STALLED_SECONDS", 0.05)
    with monkeypatch.context() as crash, tlstore.open(path) as repo:
        ids = fill(repo)
        crash.setattr(rewinding, "finish", lambda *_: None)
        assert repo.rewind("big", before=ids[2]) == len(ids) - 2
    with tlstore.open(path, readonly=True) as reader:
        with pytest.raises(tlstore.Timeout, match="open the store for writing"):
            reader.load("big")
        with tlstore.open(path) as repo:
            assert len(repo.load("big").messages) == 2
        assert len(reader.load("big").messages) == 2
