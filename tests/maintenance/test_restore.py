import asyncio
import contextlib
import gzip
import itertools
import json
import os
import shutil
import sqlite3
from pathlib import Path

import pytest

import tlstore
from tests.faults.children import Child
from tests.format.sample import FOLDER
from tests.killing import die
from tests.messages import contents, user
from tests.systems import WINDOWS
from tlstore import cli, transfer
from tlstore.storage.engine import system


def history(path, **options):
    with tlstore.open(path, **options) as repo:
        assert repo.check() == []
        return contents(repo.durable("s").read_messages())


@pytest.fixture
def backup(tmp_path_factory):
    return tmp_path_factory.mktemp("backups") / "backup.db"


@pytest.fixture
def crashed(path, backup, spawn):
    """A store whose last commit is only in its WAL, and a backup from before that commit."""
    source = """
        import os, sys, tlstore
        repo = tlstore.open(sys.argv[1])
        repo.durable("s").append([{"role": "user", "content": "old"}])
        repo.backup(sys.argv[2])
        repo.durable("s").append([{"role": "user", "content": "new"}])
        repo.state.set("app", "large", "x" * 20000)
        os._exit(0)
    """
    assert spawn(source, path, backup).wait() == 0
    return path


def test_restore_replaces_a_crashed_store_and_keeps_it(crashed, backup):
    crashed.chmod(0o640)
    before = backup.read_bytes()
    kept = tlstore.restore(backup, crashed)
    assert {file.name for file in crashed.parent.iterdir()} == {
        Path(name).name for name in (crashed, f"{crashed}-lock", kept, f"{kept}-wal")
    }
    assert (history(crashed), history(kept)) == (["old"], ["old", "new"])
    assert WINDOWS or crashed.stat().st_mode & 0o777 == 0o640
    assert (os.listdir(backup.parent), backup.read_bytes()) == ([backup.name], before)


WRECKS = {
    "missing": Path.unlink,
    "emptied": lambda path: path.write_bytes(b""),
    "overwritten": lambda path: path.write_bytes(b"junk" * 5000),
    "journal": lambda path: Path(f"{path}-journal").write_bytes(b"junk" * 5000),
}


@pytest.mark.parametrize("wreck", WRECKS)
def test_restore_works_whatever_is_left(crashed, backup, wreck):
    WRECKS[wreck](crashed)
    asyncio.run(tlstore.aio.restore(backup, crashed))
    assert history(crashed) == ["old"]


def test_a_kill_at_each_step_of_a_restore_leaves_one_store_whole(crashed, backup, tmp_path_factory):
    def restore(path, number):
        steps = itertools.count()

        def counted(call):
            return lambda *given: die() if next(steps) == number else call(*given)

        os.replace, os.unlink, system.sync = map(counted, (os.replace, os.unlink, system.sync))
        tlstore.restore(backup, path)

    seen = set()
    for number in itertools.count():
        path = shutil.copytree(crashed.parent, tmp_path_factory.mktemp("kill") / "copy") / crashed.name
        with Child(restore, path, number) as child, contextlib.suppress(EOFError):
            child.result()
            break
        found = history(path, readonly=True)
        assert history(path, durability="process") == found
        if found == ["old"]:
            (kept,) = (file for file in path.parent.glob("*.replaced-*") if not file.name.endswith("-wal"))
            assert history(kept, readonly=True) == ["old", "new"]
        seen.add(tuple(found))
    assert seen == {("old",), ("old", "new")}


@pytest.mark.parametrize("readonly", [False, True])
def test_restore_refuses_a_store_that_is_open(crashed, backup, spawn, readonly):
    source = f"import sys, tlstore; repo = tlstore.open(sys.argv[1], readonly={readonly}); print(); input()"
    with tlstore.open(crashed, readonly=readonly), pytest.raises(tlstore.Conflict, match="is open"):
        tlstore.restore(backup, crashed)
    spawn(source, crashed).stdout.readline()
    with pytest.raises(tlstore.Conflict, match="is open"):
        tlstore.restore(backup, crashed)
    assert history(crashed) == ["old", "new"]


def test_neither_restore_nor_export_replaces_the_wal_of_a_store(crashed, backup):
    with pytest.raises(tlstore.InvalidInput, match="name the store itself"):
        tlstore.restore(backup, f"{crashed}-wal")
    with tlstore.open(backup, readonly=True) as other, pytest.raises(tlstore.InvalidInput, match="export to another"):
        transfer.export(other, f"{crashed}-wal")
    assert history(crashed) == ["old", "new"]


def test_erase_and_scrub_name_the_copy_that_a_restore_kept(crashed, backup):
    kept = tlstore.restore(backup, crashed)
    with tlstore.open(crashed) as repo:
        assert kept in repo.scrub("zqabsent").residue
        assert f"{kept}-wal" in repo.erase("nobody").residue
        os.remove(kept)
        os.remove(f"{kept}-wal")
        assert repo.scrub("zqabsent").residue is repo.erase("nobody").residue is None


def test_restore_says_that_an_empty_backup_is_useless(crashed, backup):
    backup.write_bytes(b"")
    with pytest.raises(tlstore.Unsupported, match="use another backup"):
        tlstore.restore(backup, crashed)


def test_restore_refuses_a_bad_backup_and_changes_nothing(crashed, backup):
    before = {file: file.read_bytes() for file in crashed.parent.iterdir()}
    with contextlib.closing(sqlite3.connect(backup)) as connection, connection:
        connection.execute("DELETE FROM messages")
    backup.with_name("notes").write_text("notes\n" * 500)
    for source, error in [
        (backup, tlstore.StorageError),
        (backup.with_name("notes"), tlstore.Unsupported),
        (backup.with_name("absent"), tlstore.NotFound),
        (crashed, tlstore.InvalidInput),
        (":memory:", tlstore.InvalidInput),
    ]:
        with pytest.raises(error):
            tlstore.restore(source, crashed)
    assert {file: file.read_bytes() for file in crashed.parent.iterdir()} == before


def test_the_command_restores_a_backup_of_0_1_0(path, backup, capsys):
    backup.write_bytes(gzip.decompress((FOLDER / "format-1.backup.gz").read_bytes()))
    assert cli.run(["restore", str(backup), str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"path": str(path), "replaced": None}
    expected = json.loads((FOLDER / "format-1.json").read_text(encoding="utf-8"))
    with tlstore.open(path) as repo:
        assert [summary.id for summary in repo.list()] == list(expected["sessions"])
        assert repo.durable("chat").read_messages() == expected["context"]


@pytest.mark.parametrize("readonly", [False, True])
@pytest.mark.parametrize("made_by", ["tlstore", "0.1.0"])
def test_open_refuses_a_backup_that_was_copied_over_a_crashed_store(crashed, backup, made_by, readonly):
    old = gzip.decompress((FOLDER / "format-1.backup.gz").read_bytes())
    crashed.write_bytes(copied := backup.read_bytes() if made_by == "tlstore" else old)
    with pytest.raises(tlstore.Conflict, match="belongs to the store that it replaced"):
        tlstore.open(crashed, readonly=readonly)
    assert crashed.read_bytes() == copied


@pytest.mark.parametrize("made_by", ["tlstore", "0.1.0"])
def test_a_backup_that_became_a_store_and_crashed_keeps_its_own_wal(crashed, backup, spawn, made_by):
    if made_by == "0.1.0":
        backup.write_bytes(gzip.decompress((FOLDER / "format-1.backup.gz").read_bytes()))
    source = "import os, sys, tlstore; repo = tlstore.open(sys.argv[1], durability='process'); "
    assert spawn(source + "repo.state.set('app', 'key', 'x' * 20000); os._exit(0)", backup).wait() == 0
    with tlstore.open(backup) as repo:
        assert repo.state.get("app", "key") == "x" * 20000


def test_snapshots_and_heads_from_before_a_restore_do_not_apply(path, backup):
    with tlstore.open(path) as repo:
        repo.durable("s").append([user("old")])
        snapshots = [repo.load("s")]
        repo.backup(backup)
        repo.durable("s").append([user("undone")])
        snapshots.append(repo.load("s"))
    tlstore.restore(backup, path)
    with tlstore.open(path) as repo:
        for _ in range(3):
            for snapshot in snapshots:
                with pytest.raises(tlstore.Conflict):
                    repo.save(snapshot)
                with pytest.raises(tlstore.Conflict):
                    repo.durable("s").append([user("late")], expected_head=snapshot.head)
            fresh = repo.load("s")
            fresh.messages.append(user("more"))
            repo.save(fresh)
    assert history(path) == ["old", "more", "more", "more"]


@pytest.mark.parametrize("made_by", ["tlstore", "sqlite"])
@pytest.mark.parametrize("writer", ["same", "other"])
def test_an_open_repository_notices_a_restore_by_sqlite(repo, other, chat, path, backup, spawn, made_by, writer):
    def copy(source, target):
        code = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).backup(sqlite3.connect(sys.argv[2]))"
        assert spawn(code, source, target).wait() == 0

    chat.append([user("old")])
    repo.backup(backup) if made_by == "tlstore" else copy(path, backup)
    snapshot = repo.load("s")
    snapshot.messages.append(user("undone"))
    snapshot.metadata["undone"] = True
    repo.save(snapshot)
    late = repo.durable("late")
    chat.read_messages(), repo.load("s")
    copy(backup, path)
    for text in ("a", "b", "c"):
        fresh = (repo if writer == "same" else other).load("s")
        fresh.messages.append(user(text))
        fresh.metadata[text] = True
        (repo if writer == "same" else other).save(fresh)
    assert contents(chat.read_messages()) == [m.text for m in repo.load("s").messages] == ["old", "a", "b", "c"]
    assert list(repo.load("s").metadata) == ["a", "b", "c"]
    with pytest.raises(tlstore.Conflict, match="restore"):
        repo.save(snapshot)
    with pytest.raises(tlstore.SessionDeleted):
        late.append([user("late")])
    assert repo.check() == []


def test_building_the_search_index_is_not_taken_for_a_restore(repo, other, chat):
    chat.append([user("word")])
    repo.search("word")
    repo.check(rebuild_index=True)
    before = other.stats().revision
    other.create("next")
    assert other.stats().revision == before + 1
