"""A commit's WAL frames are written together, and its mark last."""

import contextlib
import ctypes
import itertools
import random

import apsw
import pytest

import tlstore
from tests.faults.children import Child
from tests.faults.disk import Disk, Platter
from tests.faults.test_failed_writes import crash_copy
from tests.faults.test_full_disk import file_size_limit
from tests.systems import needs_limits
from tlstore.storage.engine import wal
from tlstore.storage.engine._frames import Committer
from tlstore.storage.engine.connection import private

FRAME_HEADER = 24


def turn(count, size):
    return [{"role": "user", "content": f"{number} " + "x" * size} for number in range(count)]


@pytest.mark.parametrize("durability", ["full", "process"])
def test_a_small_commit_makes_two_writes(disk, tmp_path, durability):
    with tlstore.open(tmp_path / "store.db", durability=durability) as repo:
        chat = repo.durable("chat")
        chat.commit_turn("first", turn(4, 100))
        disk.events.clear()
        chat.commit_turn("second", turn(4, 100))
        frames, mark = (event for event in disk.events if event.kind == "write")
        assert len(mark.data) == FRAME_HEADER
        assert frames.data[mark.offset - frames.offset :][:FRAME_HEADER] == bytes(FRAME_HEADER)


@pytest.mark.parametrize("count", [4, 100], ids=["one batch", "several"])
def test_a_full_disk_at_any_write_leaves_nothing_to_recover(disk, tmp_path, count):
    messages = turn(count, 2000)
    with tlstore.open(tmp_path / "store.db") as repo:
        chat = repo.durable("chat")
        for number in itertools.count():
            failed = disk.fail(number, apsw.FullError)
            with pytest.raises(tlstore.StorageError) as raised:
                chat.commit_turn("turn", messages)
            disk.fault = None
            if failed[0].kind == "sync":
                break
            assert "nothing was written" in str(raised.value)
            with tlstore.open(crash_copy(repo.path)) as recovered:
                assert recovered.durable("chat").read_messages() == []
        assert number >= (2 if count == 4 else 4)
        chat.commit_turn("turn", messages)
        with tlstore.open(crash_copy(repo.path)) as recovered:
            assert recovered.durable("chat").read_messages() == messages
            assert recovered.check() == []


def test_a_commit_that_rewrites_its_own_spilled_frames_is_recovered(tmp_path):
    with tlstore.open(tmp_path / "store.db") as repo:
        chat = repo.durable("chat")
        writer = repo._access.database._writer.tx
        writer.rows("PRAGMA cache_size = 10")
        with repo.transaction():
            chat.commit_turn("turn", turn(100, 2000))
            session = chat.session()
            session.messages[:] = [message.replace(content="y" * 2000) for message in session.messages]
            repo.save(session)
        with tlstore.open(crash_copy(repo.path)) as recovered:
            assert recovered.durable("chat").read_messages() == [{"role": "user", "content": "y" * 2000}] * 100
            assert recovered.check() == []


@needs_limits
@pytest.mark.parametrize("durability", ["full", "process"])
def test_a_write_that_the_system_cuts_short_fails_the_commit(path, durability):
    def scenario():
        with tlstore.open(path, durability=durability) as repo:
            chat, messages = repo.durable("chat"), turn(60, 2000)
            for size in itertools.count(path.with_name("store.db-wal").stat().st_size, 9001):
                with contextlib.suppress(tlstore.StorageError), file_size_limit(None, size):
                    chat.commit_turn("turn", messages)
                with tlstore.open(crash_copy(repo.path)) as recovered:
                    assert recovered.durable("chat").read_messages() == chat.read_messages()
                    assert recovered.check() == []
                if chat.read_messages():
                    break
            assert chat.read_messages() == messages
            assert size > 120_000

    Child(scenario).result()


@needs_limits
def test_a_commit_succeeds_although_its_checkpoint_finds_no_room(path):
    def scenario():
        wal.CHECKPOINT_PAGES = 10
        with tlstore.open(path) as repo, file_size_limit(None, size := path.stat().st_size):
            assert repo.durable("chat").commit_turn("second", turn(50, 2000)).newly_committed
            assert path.stat().st_size == size
            return repo.durable("chat").read_messages()

    with tlstore.open(path) as repo:
        repo.durable("chat").commit_turn("first", turn(200, 2000))
    assert Child(scenario).result() == turn(200, 2000) + turn(50, 2000)
    with tlstore.open(path) as repo:
        assert (len(repo.load("chat").messages), repo.check()) == (250, [])


@pytest.mark.parametrize("page_size", [512, 65536])
def test_a_store_with_another_page_size_is_recovered(path, page_size):
    tlstore.open(path).close()
    with private(str(path)) as tx:
        tx.rows(f"PRAGMA journal_mode = DELETE; PRAGMA page_size = {page_size}; VACUUM")
    with tlstore.open(path, durability="process") as repo:
        repo.durable("chat").commit_turn("turn", turn(200, 2000))
        with tlstore.open(crash_copy(repo.path)) as recovered:
            assert recovered._access.read(lambda tx: tx.value("PRAGMA page_size")) == page_size
            assert recovered.durable("chat").read_messages() == turn(200, 2000)


def test_a_power_cut_keeps_large_commits_across_checkpoints_and_restarts_of_the_wal(tmp_path, monkeypatch):
    monkeypatch.setattr(wal, "CHECKPOINT_PAGES", 100)
    (image := tmp_path / "image").mkdir()
    messages, platter, chance, acknowledged = turn(60, 2000), Platter(), random.Random(1), 0
    with Disk(tmp_path) as disk, tlstore.open(tmp_path / "store.db") as repo:
        repo._access.database._writer.tx.rows("PRAGMA cache_size = 30")
        for number in range(8):
            repo.durable("chat").commit_turn(str(number), messages)
            disk.events.append(None)
    assert sum(event is not None and event[:3] == ("write", "store.db-wal", 0) for event in disk.events) > 2
    for event in disk.events:
        acknowledged += event is None
        for _ in range(2 if event is None or event.kind == "sync" else 0):
            platter.cut_power(image, chance)
            with tlstore.open(image / "store.db", durability="process") as repo:
                assert repo.durable("chat").read_messages() in (messages * acknowledged, messages * (acknowledged + 1))
                assert repo.check() == []
        if event is not None:
            platter.apply(event)


@contextlib.contextmanager
def in_transaction(path):
    """A connection in WAL mode, inside a transaction."""
    path.touch()
    with private(str(path)) as tx:
        tx.rows("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; CREATE TABLE plain (a); BEGIN")
        yield tx


def test_a_commit_that_spills_and_reads_its_own_frames_is_whole_or_absent_whichever_write_fails(disk, path):
    """FTS5 writes its index as the commit begins."""
    chance, count = random.Random(1), "SELECT count(*) FROM words('common')"
    texts = [(" ".join(["common", *(chance.randbytes(5).hex() for _ in range(100))]),) for _ in range(40)]
    with in_transaction(path) as tx:
        tx.rows("CREATE VIRTUAL TABLE words USING fts5(text, content=''); COMMIT; PRAGMA cache_size = 5")
        committer = Committer(tx)
        for number in itertools.count():
            tx.run("BEGIN")
            tx.run_many("INSERT INTO words VALUES (?)", texts)
            failed = disk.fail(number, apsw.FullError)
            with contextlib.suppress(apsw.FullError):
                committer.commit()
            disk.fault = None
            assert tx.roll_back()
            with private(crash_copy(path)) as recovered:
                assert recovered.value(count) == tx.value(count) == (0 if failed else len(texts))
                assert recovered.value("PRAGMA integrity_check") == "ok"
            if not failed:
                break
    assert number > 2


def wal_method(tx, slot):
    """The WAL's `xRead` (slot 2) or `xWrite` (3) as a function of data and offset, to do what SQLite might."""
    file = ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))()
    tx.connection.file_control("main", apsw.SQLITE_FCNTL_JOURNAL_POINTER, ctypes.addressof(file))
    kind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64)
    return lambda data, offset: kind(file[0][slot])(file, data, len(data), offset)


@needs_limits
def test_a_held_write_that_fails_in_a_read_fails_the_commit_even_if_that_error_is_ignored(path):
    def scenario():
        def ignore_a_failed_read():
            write(bytes(4096), 1 << 20)
            read(ctypes.create_string_buffer(4), 0)
            return False

        with in_transaction(path) as tx, file_size_limit(None):
            read, write = wal_method(tx, 2), wal_method(tx, 3)
            tx.run("INSERT INTO plain VALUES (1)")
            tx.connection.set_commit_hook(ignore_a_failed_read)
            with pytest.raises(apsw.IOError):
                Committer(tx).commit()

    Child(scenario).result()


def test_a_header_and_page_in_one_write_are_never_held_back(disk, path):
    frame, last = b"f" * (FRAME_HEADER + 4096), []

    def write_a_frame():
        write(frame, 1 << 20)
        last.append(disk.events[-1].data)
        return False

    with in_transaction(path) as tx:
        write = wal_method(tx, 3)
        tx.run("INSERT INTO plain VALUES (1)")
        tx.connection.set_commit_hook(write_a_frame)
        Committer(tx).commit()
    assert last == [frame]
