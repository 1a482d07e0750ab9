"""Blocking writers on several threads that share a commit."""

import asyncio
import contextlib
import contextvars
import gc
import itertools
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import apsw
import pytest

import tlstore
from tests.adapters.running import write_lock_held
from tests.faults.children import Child, wait_until
from tests.faults.operations import in_one_commit, queued
from tests.faults.test_full_disk import HUGE, page_limit
from tests.faults.test_interrupts import interrupted
from tests.messages import contents, user
from tests.systems import needs_fork, needs_signals
from tlstore.adapters.interface import Backend
from tlstore.maintenance import erase
from tlstore.transaction import rewinding


@pytest.fixture
def chat(repo):
    return repo.durable("chat")


def appending(chat, text):
    return lambda: chat.append([user(text)])


def syncs(disk):
    return [event.kind for event in disk.events].count("sync")


def test_threads_and_tasks_share_one_sync_and_one_that_fails_leaves_the_others_alone(disk, repo, chat):
    def fail(store):
        store.open("undone")
        raise KeyError("mine")

    def awaited():
        return asyncio.run(tlstore.aio.DurableSession(chat).append([user("two")]))

    disk.events.clear()
    calls = appending(chat, "one"), lambda: Backend(repo).write(fail), awaited, appending(chat, "three")
    outcomes = in_one_commit(repo, *calls)
    assert [type(outcome).__name__ for outcome in outcomes] == ["TurnCommit", "KeyError", "TurnCommit", "TurnCommit"]
    assert (contents(chat.read_messages()), repo.load("undone"), syncs(disk)) == (["one", "two", "three"], None, 1)


def test_no_write_and_no_refusal_returns_before_the_sync(disk, repo):
    returned, early = [], []

    def create():
        try:
            repo.create("new")
        finally:
            returned.append(True)

    disk.fault = lambda event: event.kind == "sync" and (time.sleep(0.1), early.append(len(returned)))
    outcomes = in_one_commit(repo, create, create)
    disk.fault = None
    assert (set(early), outcomes[0], type(outcomes[1])) == ({0}, None, tlstore.Conflict)


def test_a_failed_sync_is_reported_to_every_writer(disk, repo, chat):
    def fault(event):
        if event.kind == "sync":
            raise apsw.IOError("injected")

    disk.fault = fault
    outcomes = in_one_commit(repo, appending(chat, "one"), appending(chat, "two"))
    disk.fault = None
    assert [type(outcome) for outcome in outcomes] == [tlstore.OutcomeUnknown] * 2
    assert outcomes[0] is not outcomes[1]
    assert chat.read_messages() == []


def test_a_write_that_fills_the_disk_leaves_the_others_alone(repo, chat):
    session = repo.load("chat")
    session.messages.append(user("saved"))
    with page_limit(repo):
        calls = (
            appending(chat, "one"),
            lambda: repo.save(session),
            lambda: chat.append([HUGE]),
            appending(chat, "after"),
        )
        outcomes = in_one_commit(repo, *calls)
    assert [type(each).__name__ for each in outcomes] == ["TurnCommit", "SaveResult", "StorageError", "TurnCommit"]
    assert sorted(contents(chat.read_messages())) == ["after", "one", "saved"]
    assert (contents(session.messages).count("saved"), repo.check()) == (1, [])


def test_a_write_that_meets_a_damaged_page_leaves_the_others_alone(path):
    with tlstore.open(path) as repo:
        repo.create("chat")
        repo.state.set("app", "key", 1)
    with contextlib.closing(apsw.Connection(str(path))) as raw:
        ((page, size),) = raw.execute(
            "SELECT rootpage, page_size FROM sqlite_schema, pragma_page_size WHERE name = 'state'"
        )
    with path.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)
    with tlstore.open(path) as repo:
        chat = repo.durable("chat")
        calls = appending(chat, "one"), lambda: repo.state.set("app", "key", 2), appending(chat, "two")
        outcomes = in_one_commit(repo, *calls)
        assert [isinstance(outcome, tlstore.StorageError) for outcome in outcomes] == [False, True, False]
        assert sorted(contents(chat.read_messages())) == ["one", "two"]


def test_a_stream_keeps_its_text_when_another_write_fills_the_disk(repo, chat):
    with page_limit(repo), chat.stream("turn") as stream, ThreadPoolExecutor(1) as pool:
        with repo.transaction():
            stream.write("kept")
            wait_until(lambda: queued(repo))
            huge = pool.submit(chat.append, [HUGE])
            wait_until(lambda: queued(repo) > 1)
        assert type(huge.exception()) is tlstore.StorageError
    assert chat.drafts() == {"turn": "kept"}


def test_erase_skips_nothing_when_another_write_fills_the_disk(repo, chat, monkeypatch):
    repo.create("ada/trip")
    in_batches = erase.in_batches

    def beside_a_huge_write(*given):
        with page_limit(repo), ThreadPoolExecutor(2) as pool:
            with repo.transaction():
                batches = pool.submit(list, in_batches(*given))
                time.sleep(0.2)
                pool.submit(chat.append, [HUGE])
                time.sleep(0.2)
            return batches.result()

    monkeypatch.setattr(erase, "in_batches", beside_a_huge_write)
    assert (repo.erase("ada").ids, repo.load("ada/trip")) == (["ada/trip"], None)


def test_a_commit_hook_that_fails_is_reported_only_to_its_own_writer(repo, chat):
    session = repo.load("chat")
    session.messages.append(user("saved"))
    outcomes = in_one_commit(
        repo, lambda: repo._access.write(lambda tx: tx.on_commit.append(lambda: 1 / 0)), lambda: repo.save(session)
    )
    assert [type(outcome) for outcome in outcomes] == [ZeroDivisionError, tlstore.SaveResult]
    assert session == repo.load("chat")


def test_a_lone_writer_stays_on_its_own_thread_also_after_a_group(repo, chat):
    def writing_thread():
        return Backend(repo).write(lambda _: threading.current_thread())

    assert writing_thread() is threading.current_thread()
    in_one_commit(repo, appending(chat, "one"), appending(chat, "two"))
    wait_until(lambda: writing_thread() is threading.current_thread(), 5)


def test_a_callback_runs_on_its_callers_thread(repo, chat):
    threads = []
    with repo.acquire("chat", "run") as run:
        proof = run.checkpoint_live_bootstrap(run.load("chat"))
        for call in (
            lambda: run.confirm_live_bootstrap(proof, lambda: threads.append(threading.current_thread())),
            lambda: repo.update("chat", lambda _: threads.append(threading.current_thread())),
        ):
            with write_lock_held(repo) as leave:
                threading.Timer(0.1, leave.set).start()
                call()
    assert threads == [threading.current_thread()] * 2


def test_an_adapters_body_sees_its_callers_context(repo):
    tenant = contextvars.ContextVar("tenant")

    def write(name):
        tenant.set(name)
        return Backend(repo).write(lambda _: tenant.get())

    assert in_one_commit(repo, lambda: write("a"), lambda: write("b")) == ["a", "b"]


def test_a_long_rewind_is_finished_by_its_own_thread(repo, chat, monkeypatch):
    ids = chat.append([user(str(number)) for number in range(2 * rewinding.STEP)]).entry_ids
    threads, finish = [], rewinding.finish
    monkeypatch.setattr(rewinding, "finish", lambda *given: (threads.append(threading.get_ident()), finish(*given)))

    def rewind():
        repo.rewind("chat", before=ids[1])
        return threading.get_ident()

    assert threads == in_one_commit(repo, rewind, lambda: repo.create("other"))[:1]
    assert contents(chat.read_messages()) == ["0"]


def test_a_thread_does_not_wait_for_an_awaited_write_that_is_slow_outside_the_lock(repo, chat):
    with ThreadPoolExecutor(1) as pool:

        class Reply:
            def model_dump(self, **_):
                pool.submit(appending(chat, "first")).result(10)
                return user("second")

        asyncio.run(tlstore.aio.DurableSession(chat).append([Reply()]))
    assert contents(chat.read_messages()) == ["first", "second"]


@pytest.mark.parametrize("holder", ["thread", "repository"])
def test_a_write_that_has_timed_out_never_lands(path, holder):
    with tlstore.open(path, timeout=0.3) as repo, tlstore.open(path) as other, ThreadPoolExecutor(4) as pool:
        chat = repo.durable("chat")
        with write_lock_held(repo if holder == "thread" else other):
            errors = [write.exception() for write in [pool.submit(appending(chat, "late")) for _ in range(4)]]
        assert [type(error) for error in errors] == [tlstore.Timeout] * 4
        in_one_commit(repo, appending(chat, "next"))
        assert contents(chat.read_messages()) == ["next"]


@needs_signals
def test_ctrl_c_ends_the_wait_and_withdraws_the_write(repo, chat):
    def press():
        wait_until(lambda: queued(repo))
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with write_lock_held(repo):
            threading.Thread(target=press).start()
            with pytest.raises(KeyboardInterrupt):
                chat.append([user("withdrawn")])
    finally:
        signal.signal(signal.SIGINT, earlier)
    chat.append([user("next")])
    assert contents(chat.read_messages()) == ["next"]


def test_ctrl_c_anywhere_in_a_shared_write_leaves_it_settled_and_the_others_alone(path):
    with tlstore.open(path, durability="process") as repo, ThreadPoolExecutor(2) as pool:
        other, landed = repo.durable("other"), set()
        for point in itertools.count():
            session = repo.create(f"chat {point}")
            session.messages.append(user("one"))
            with write_lock_held(repo) as leave:
                beside = pool.submit(appending(other, str(point)))
                wait_until(lambda: queued(repo))
                opener = pool.submit(lambda: (wait_until(lambda: queued(repo) > 1 or leave.is_set()), leave.set()))
                error = interrupted(lambda session=session: repo.save(session), point)
                stored = repo.load(session.id)
            opener.result()
            assert beside.result().newly_committed
            assert repo.load(session.id) == stored
            landed.add(len(stored.messages))
            repo.save(session)
            assert contents(repo.load(session.id).messages) == ["one"]
            if error is None:
                break
        assert (landed, len(other.read_messages()), repo.check()) == ({0, 1}, point + 1, [])


def test_close_waits_for_the_writes_that_are_queued(path):
    repo = tlstore.open(path)
    chat = repo.durable("chat")
    in_one_commit(repo, appending(chat, "one"), appending(chat, "two"), repo.close)
    with tlstore.open(path) as reopened:
        assert contents(reopened.durable("chat").read_messages()) == ["one", "two"]


def test_close_lets_a_runs_queued_writes_land_before_it_ends_the_run(path):
    repo = tlstore.open(path)
    repo.create("chat")
    run = repo.acquire("chat", "run")
    chat, busy, leave = tlstore.aio.DurableSession(run.durable("chat")), threading.Event(), threading.Event()
    with ThreadPoolExecutor(3) as pool:
        pool.submit(asyncio.run, tlstore.aio.SessionRepository(repo).atomically(lambda _: (busy.set(), leave.wait(60))))
        busy.wait(60)
        write = pool.submit(asyncio.run, chat.append([user("queued")]))
        wait_until(lambda: queued(repo))
        pool.submit(repo.close)
        time.sleep(0.3)
        leave.set()
    assert write.result().newly_committed


@needs_fork
def test_a_forked_child_shares_commits_of_its_own_and_repeats_none_of_its_parents(repo, chat):
    stop, written = threading.Event(), itertools.count()

    def write():
        while not stop.is_set():
            chat.append([user(f"parent {next(written)}")])

    def child(number):
        return in_one_commit(repo, appending(chat, f"a {number}"), appending(chat, f"b {number}"))

    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write) for _ in range(4)]
        try:
            for number in range(5):
                assert all(outcome.newly_committed for outcome in Child(child, number).result())
        finally:
            stop.set()
    assert [writer.exception() for writer in writers] == [None] * 4
    stored = contents(chat.read_messages())
    assert len(stored) == len(set(stored)) == next(written) + 10


def test_a_write_goes_alone_if_no_thread_can_start(repo, chat, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    with write_lock_held(repo) as leave, monkeypatch.context() as patch:
        threading.Timer(0.1, leave.set).start()
        patch.setattr(threading.Thread, "start", refuse)
        chat.append([user("once")])
    asyncio.run(tlstore.aio.DurableSession(chat).append([user("next")]))
    assert contents(chat.read_messages()) == ["once", "next"]


def test_the_idle_thread_keeps_no_repository_alive(path):
    repo = tlstore.open(path)
    in_one_commit(repo, appending(repo.durable("chat"), "one"))
    database = weakref.ref(repo._access.database)
    del repo
    wait_until(lambda: (gc.collect(), database() is None)[1], 1.5)
