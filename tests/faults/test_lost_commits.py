"""A write is refused, or it lasts: shared threads, moved files, and retries of commits that nobody synced."""

import asyncio
import os
import random
import time

import anyio
import apsw
import pytest

import tlstore
from tests.faults.disk import Platter
from tests.messages import contents, user
from tests.systems import BACKENDS, removes_open_files
from tlstore.storage.engine.wal import Wal


def stored(path):
    with tlstore.open(path, durability="process") as repo:
        assert repo.check() == []
        return contents(repo.durable("s").read_messages())


@pytest.mark.parametrize("backend", BACKENDS)
def test_another_task_neither_joins_nor_sees_an_open_transaction(repo, chat, backend):
    async def owner(opened, tried):
        with repo.transaction():
            chat.append([user("first")])
            opened.set()
            await tried.wait()
            with repo.transaction():
                chat.append([user("second")])

    async def main():
        opened, tried = anyio.Event(), anyio.Event()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(owner, opened, tried)
            await opened.wait()
            with pytest.raises(tlstore.InvalidInput, match="another task"):
                chat.commit_turn("turn", [user("joined")])
            with pytest.raises(tlstore.InvalidInput, match="another task"), repo.transaction():
                pass
            assert chat.read_messages() == []
            tried.set()
        chat.commit_turn("turn", [user("third")])

    anyio.run(main, backend=backend)
    assert contents(chat.read_messages()) == ["first", "second", "third"]


def test_an_event_loop_that_runs_wholly_inside_a_transaction_is_part_of_it(repo, chat):
    async def write():
        with repo.transaction():
            chat.append([user("inner")])

    with repo.transaction():
        asyncio.run(write())
        chat.append([user("outer")])
    assert contents(chat.read_messages()) == ["inner", "outer"]


def test_a_file_with_two_names_opens_only_for_reading(path, tmp_path):
    with tlstore.open(path) as repo:
        repo.create("s")
    os.link(path, tmp_path / "second.db")
    for name in (path, tmp_path / "second.db"):
        with pytest.raises(tlstore.Unsupported, match="2 hard links"):
            tlstore.open(name)
    with tlstore.open(path, readonly=True) as reader:
        assert reader.load("s").id == "s"


@pytest.mark.parametrize("settled", [False, True], ids=["folder just changed", "folder long unchanged"])
@pytest.mark.parametrize("suffix", ["", "-wal", "-shm"])
@removes_open_files
def test_a_deleted_file_takes_no_commit(repo, chat, path, suffix, settled):
    time.sleep(0.05 * settled)
    chat.append([user("before")])
    os.unlink(f"{path}{suffix}")
    with pytest.raises(tlstore.StorageError, match="deleted, renamed or replaced"):
        chat.append([user("after")])
    repo.close()
    assert stored(path) == (["before"] if suffix else [])


@pytest.mark.parametrize("writes_again", [False, True])
@removes_open_files
def test_a_store_that_is_renamed_while_open_keeps_its_commits(repo, chat, path, tmp_path, writes_again):
    chat.append([user("before")])
    path.rename(tmp_path / "moved.db")
    if writes_again:
        with pytest.raises(tlstore.StorageError, match="renamed"):
            chat.append([user("after")])
    repo.close()
    assert stored(tmp_path / "moved.db") == ["before"]


@removes_open_files
def test_a_store_that_is_replaced_while_open_leaves_its_successor_alone(repo, chat, path, tmp_path):
    with tlstore.open(tmp_path / "new.db") as new:
        new.durable("s").append([user("new")])
    with pytest.raises(tlstore.StorageError, match="replaced"), repo.transaction():
        chat.append([user("old")])
        os.replace(tmp_path / "new.db", path)
    assert stored(path) == ["new"]


@removes_open_files
def test_a_new_store_at_the_path_of_a_deleted_one_shares_nothing_with_it(repo, chat, path, elsewhere):
    chat.append([user("old")])
    path.unlink()
    elsewhere("repo.durable('s').append([{'role': 'user', 'content': 'new'}])", "import os; os._exit(0)")
    repo.close()
    assert stored(path) == ["new"]


def after_power_loss(events, folder):
    """What several disks might hold. A `lost` event is a failed sync, after which the kernel forgets the writes."""
    platter, chance, found = Platter(), random.Random(1), []
    for event in events:
        if event.kind == "lost":
            platter.unsynced.pop(event.name, None)
        else:
            platter.apply(event)
    for _ in range(8):
        platter.cut_power(folder, chance)
        found.append(stored(folder / "store.db"))
    return found


def fail_one_sync(disk, write):
    def fault(event):
        if event.kind == "sync":
            disk.events.append(event._replace(kind="lost"))
            raise apsw.IOError("injected")

    disk.fault = fault
    with pytest.raises(tlstore.OutcomeUnknown):
        write()
    disk.fault = None


def retry_of_an_unsynced_commit(path, disk):
    with tlstore.open(path) as full, tlstore.open(path, durability="process") as quick:
        chat = full.durable("s")
        quick.durable("s").commit_turn("turn", [user("kept")])
        assert not chat.commit_turn("turn", [user("kept")]).newly_committed
        return disk.events[:]


def commit_after_a_failed_sync(path, disk):
    with tlstore.open(path) as full, tlstore.open(path, durability="process") as quick:
        chat = full.durable("s")
        quick.state.set("app", "unsynced", "x" * 20_000)
        fail_one_sync(disk, lambda: chat.commit_turn("turn", [user("kept")]))
        chat.commit_turn("turn", [user("kept")])
        return disk.events[:]


def retry_after_the_checkpoint_at_open_failed(path, disk):
    with tlstore.open(path, durability="process") as quick:
        quick.durable("s").commit_turn("turn", [user("kept")])
        failed = disk.fail(0, apsw.IOError)
        with tlstore.open(path) as full:
            assert [event.kind for event in failed] == ["sync"]
            disk.events.append(failed[0]._replace(kind="lost"))
            assert not full.durable("s").commit_turn("turn", [user("kept")]).newly_committed
            return disk.events[:]


UNSYNCED = [retry_of_an_unsynced_commit, commit_after_a_failed_sync, retry_after_the_checkpoint_at_open_failed]


@pytest.mark.parametrize("scenario", UNSYNCED)
def test_what_a_full_writer_acknowledges_survives_power_loss(scenario, path, disk, tmp_path_factory):
    assert after_power_loss(scenario(path, disk), tmp_path_factory.mktemp("image")) == [["kept"]] * 8


@pytest.mark.parametrize("scenario", UNSYNCED)
def test_without_syncing_what_others_wrote_it_is_lost(scenario, path, disk, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(Wal, "catch_up", lambda _: None)
    assert [] in after_power_loss(scenario(path, disk), tmp_path_factory.mktemp("image"))
