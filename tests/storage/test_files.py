"""The files that tlstore makes are private and durable, and never take the place of a store's own."""

import contextlib
import errno
import os
import shutil

import pytest

import tlstore
from tests.messages import contents, user
from tests.storage.processes import descriptors_under
from tests.systems import WINDOWS, is_private
from tlstore import transfer
from tlstore.storage.engine import system

COPIES = {"backup": lambda repo, name: repo.backup(name), "export": lambda repo, name: transfer.export(repo, name)}


def test_a_store_its_side_files_and_its_copies_are_private(repo, chat, path):
    chat.append([user("secret")])
    for name, copy in COPIES.items():
        copy(repo, path.with_name(name))
    repo.close()
    tlstore.restore(path.with_name("backup"), path)
    with tlstore.open(path):
        assert [file.name for file in path.parent.iterdir() if not is_private(file)] == []
        assert len(os.listdir(path.parent)) == 7
    (ordinary := path.with_name("ordinary")).touch()
    assert not is_private(ordinary)


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_is_synced_before_it_gets_its_name_and_the_name_afterwards(repo, chat, tmp_path, monkeypatch, kind):
    chat.append([user("hello")])
    target, synced, sync = tmp_path / "copy", [], system.sync

    def record(path):
        assert path not in descriptors_under(tmp_path)  # Nothing is left in a buffer.
        synced.append(("folder" if os.path.isdir(path) else os.path.getsize(path), target.exists()))
        sync(path)

    monkeypatch.setattr(system, "sync", record)
    COPIES[kind](repo, target)
    assert synced[-2:] == [(target.stat().st_size, False), ("folder", True)]


@pytest.mark.skipif(WINDOWS, reason="imitates macOS")
@pytest.mark.parametrize(("error", "calls"), [(0, ["full"]), (errno.ENOTSUP, ["full", "fsync"]), (errno.EIO, ["full"])])
def test_a_sync_empties_the_drives_cache_where_fsync_does_not(tmp_path, monkeypatch, error, calls):
    import fcntl

    def full_sync(descriptor, command):
        made.append({51: "full"}[command])
        if error:
            raise OSError(error, os.strerror(error))

    made = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda _: made.append("fsync"))
    with pytest.raises(OSError) if error == errno.EIO else contextlib.nullcontext():
        system.sync(str(tmp_path))
    assert made == calls


@pytest.mark.parametrize("kind", [*COPIES, "restore"])
@pytest.mark.parametrize("name", ["store.db-WAL", "store.db-Journal", "STORE.DB-WAL", "STORE.DB-JOURNAL"])
def test_a_side_files_name_is_refused_in_any_case(repo, chat, path, kind, name):
    if not path.with_name(name[:8]).exists():
        pytest.skip("this disk tells upper case from lower")
    chat.append([user("kept")])
    repo.backup(backup := path.with_name("backup"))
    with pytest.raises(tlstore.InvalidInput, match="store"):
        COPIES.get(kind, lambda _, target: tlstore.restore(backup, target))(repo, path.with_name(name))
    assert contents(chat.read_messages()) == ["kept"]


@pytest.mark.skipif(WINDOWS, reason="Windows needs no lock guard, and refuses to read locked bytes")
def test_an_app_that_copies_its_data_folder_keeps_every_turn(repo, chat, path, elsewhere, tmp_path_factory):
    def visit(name):
        elsewhere(f"repo.durable('s').commit_turn('{name}', [dict(role='user', content='{name}')])", "repo.close()")

    chat.commit_turn("a", [user("a")])
    shutil.copytree(path.parent, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
    visit("b")
    chat.commit_turn("c", [user("c")])
    visit("d")
    elsewhere("assert [m['content'] for m in repo.durable('s').read_messages()] == list('abcd')")
