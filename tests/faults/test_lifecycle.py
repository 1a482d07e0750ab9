"""A repository that is forked, closed or collected while it is in use."""

import gc
import itertools
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tlstore
from tests.faults.children import Child, wait_until
from tests.messages import contents, user
from tests.storage.processes import descriptors_under
from tests.systems import needs_fork, removes_open_files
from tlstore.storage.engine import lifecycle
from tlstore.storage.engine.identity import FileIdentity
from tlstore.storage.engine.lifecycle import Connections
from tlstore.storage.locks import guard


def texts_in(path):
    with tlstore.open(path) as repo:
        return contents(repo.durable("chat").read_messages())


def fork_amid_threads(path, forks):
    """Returns the texts that were acknowledged, on either side."""
    stop, written = threading.Event(), []

    def write():
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            chat.append([user(f"parent {number}")])
            written.append(f"parent {number}")

    def read():
        while not stop.wait(0.0005):
            chat.read_messages(limit=2)

    def in_child(number):
        chat.append([user(f"child {number}")])
        assert f"child {number}" in contents(chat.read_messages())
        if number % 2:
            repo.close()
        return f"child {number}"

    with tlstore.open(path) as repo, ThreadPoolExecutor(3) as executor:
        chat = repo.durable("chat")
        threads = [executor.submit(task) for task in (write, read, read)]
        try:
            wait_until(lambda: written)
            written += [Child(in_child, number).result() for number in range(forks)]
        finally:
            stop.set()
        for thread in threads:
            thread.result()
    return written


@needs_fork
def test_forking_while_threads_write_and_read_loses_no_commit(path):
    assert sorted(fork_amid_threads(path, 20)) == sorted(texts_in(path))


def parent_closes_first(path):
    repo, closed = tlstore.open(path), path.with_name("closed")
    chat = repo.durable("chat")

    def in_child():
        chat.append([user("early")])
        wait_until(closed.exists)
        chat.append([user("late")])

    with Child(in_child) as child:
        wait_until(chat.read_messages)
        repo.close()
        closed.touch()
        child.result()
    return texts_in(path)


@needs_fork
def test_a_child_keeps_its_commits_when_the_parent_closes_first(path):
    assert parent_closes_first(path) == ["early", "late"]


@needs_fork
def test_without_closing_connections_at_a_fork_a_commit_is_lost(path, monkeypatch):
    disconnect = Connections._disconnect
    monkeypatch.setattr(
        Connections, "_disconnect", lambda self, checkpoint: self.closed and disconnect(self, checkpoint)
    )
    # The guard is a second line of defence: it would make the child's writes fail.
    monkeypatch.setattr(guard, "protect", lambda _: None)
    monkeypatch.setattr(FileIdentity, "moved", lambda _: None)  # And this is a third.
    assert parent_closes_first(path) == ["early"]


@needs_fork
def test_a_file_replaced_after_a_fork_is_not_read_from_the_old_cache(repo, path):
    repo.durable("chat").append([user("old")])
    assert contents(repo.load("chat").messages) == ["old"]
    Child(time.time).result()
    for file in path.parent.iterdir():
        file.unlink()
    with tlstore.open(path) as new:
        new.durable("chat").append([user("new")])
    assert contents(repo.load("chat").messages) == ["new"]


def refuses(repo):
    for use in (repo.list, lambda: repo.create("new"), lambda: tlstore.open(repo.path)):
        with pytest.raises(tlstore.StorageError, match="forked"):
            use()
    repo.close()
    gc.collect()
    return True


@needs_fork
def test_a_child_forked_inside_a_transaction_is_refused_and_harms_nothing(repo, path):
    with repo.transaction():
        repo.durable("chat").append([user("one")])
        assert Child(refuses, repo).result()
        repo.durable("chat").append([user("two")])
    assert texts_in(path) == ["one", "two"]


@needs_fork
def test_a_child_that_leaves_its_parents_transaction_neither_commits_nor_undoes_it(repo, path):
    chat, parent = repo.durable("chat"), os.getpid()
    try:
        with repo.transaction(), repo.transaction():
            chat.append([user("one")])
            if pid := os.fork():
                status = os.waitpid(pid, 0)[1]
    except tlstore.StorageError:
        if os.getpid() != parent:
            os._exit(0)
        raise
    finally:
        if os.getpid() != parent:
            os._exit(1)
    assert status == 0
    assert texts_in(path) == ["one"]


@needs_fork
def test_a_fork_gives_up_on_another_threads_long_transaction(repo, path, monkeypatch):
    monkeypatch.setattr(lifecycle, "_CALLS_WAIT", 0.05)
    inside, forked = threading.Event(), threading.Event()

    def hold():
        with repo.transaction():
            repo.durable("chat").append([user("one")])
            inside.set()
            forked.wait()

    with ThreadPoolExecutor(1) as executor:
        held = executor.submit(hold)
        inside.wait()
        try:
            assert Child(refuses, repo).result()
        finally:
            forked.set()
        held.result()
        executor.submit(repo.durable("chat").append, [user("two")]).result()
    assert texts_in(path) == ["one", "two"]


@needs_fork
def test_a_child_forked_while_a_thread_first_searches_can_search(path, spawn):
    source = """
        import os, signal, sys, threading, time, tlstore

        class Slow:
            def find_spec(self, name, *_):
                if name == "tlstore.search.windows":
                    importing.set()
                    time.sleep(0.3)

        repo, importing = tlstore.open(sys.argv[1]), threading.Event()
        sys.meta_path.insert(0, Slow())
        threading.Thread(target=repo.search, args=["word"]).start()
        assert importing.wait(30)
        if not os.fork():
            signal.alarm(20)
            os._exit(len(repo.search("word")))
        sys.exit(os.wait()[1] != 0)
    """
    assert spawn(source, path).wait() == 0


@needs_fork
def test_a_store_in_memory_is_shared_by_threads_and_copied_by_a_fork():
    with tlstore.open(":memory:") as repo, ThreadPoolExecutor(4) as executor:
        chat = repo.durable("chat")

        def write_and_count(number):
            chat.append([user(str(number))])
            return len(chat.read_messages())

        assert max(executor.map(write_and_count, range(100))) == 100
        assert Child(write_and_count, 100).result() == 101
        assert len(chat.read_messages()) == 100


@pytest.mark.parametrize("attempt", range(5))
def test_closing_amid_threads_keeps_their_commits_and_leaves_nothing_open(path, attempt):
    repo, written = tlstore.open(path), []
    chat = repo.durable("chat")

    def use(thread):
        with pytest.raises(tlstore.InvalidInput, match="is closed"):
            for number in itertools.count():
                if thread % 2:
                    chat.append([user(f"{thread} {number}")])
                    written.append(f"{thread} {number}")
                repo.load("chat", cached=False)

    with ThreadPoolExecutor(6) as executor:
        threads = executor.map(use, range(6))
        try:
            wait_until(lambda: len(written) > 3 * attempt)
        finally:
            repo.close()
        assert descriptors_under(path.parent) == []
        list(threads)
    assert sorted(texts_in(path)) == sorted(written)


@pytest.mark.parametrize("ending", ["close", "collect", pytest.param("fork and close", marks=needs_fork)])
def test_once_a_repository_has_ended_its_file_alone_is_the_whole_store(path, ending):
    repo = tlstore.open(path)
    repo.durable("chat").append([user("one")])
    if "fork" in ending:
        Child(time.time).result()
    if "close" in ending:
        repo.close()
    del repo
    gc.collect()
    assert descriptors_under(path.parent) == []
    assert texts_in(shutil.copy(path, path.with_name("copy.db"))) == ["one"]


@removes_open_files
def test_a_repository_closes_after_its_folder_is_removed(tmp_path):
    (folder := tmp_path / "gone").mkdir()
    tlstore.open(folder / "store.db").close()
    repo = tlstore.open(folder / "store.db")
    shutil.rmtree(folder)
    repo.close()
    assert descriptors_under(folder) == []


def test_closing_inside_a_transaction_is_refused(repo):
    with repo.transaction():
        repo.create("chat")
        with pytest.raises(tlstore.InvalidInput, match="inside its own transaction"):
            repo.close()
    assert repo.load("chat")
