"""A commit's WAL frames are written together, and its mark last."""

import itertools

import apsw
import pytest

import tlstore
from tests.faults.test_failed_writes import crash_copy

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
