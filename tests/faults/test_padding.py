"""A short WAL is padded with zeros, so that most commits do not change its size."""

import os
import random

import apsw
import pytest

import tlstore
from tests.faults.disk import Platter
from tests.faults.test_failed_writes import crash_copy
from tests.messages import user
from tlstore.storage.engine import wal


def commit(chat, number):
    chat.commit_turn(f"turn-{number}", [user(f"{number} " + "x" * 1000)])


def is_padding(event):
    return event.kind == "write" and event.name.endswith("-wal") and not any(event.data)


def wal_sizes(path, commits, **options):
    with tlstore.open(path, **options) as repo:
        chat, sizes = repo.durable("chat"), []
        for number in range(commits):
            commit(chat, number)
            sizes.append(os.path.getsize(f"{path}-wal"))
    return sizes


def test_few_commits_grow_the_wal(path):
    sizes = wal_sizes(path, 150)
    assert len(set(sizes)) < 30
    assert max(sizes) == wal.PADDED_BYTES


@pytest.mark.parametrize(("commits", "durability"), [(5, "full"), (50, "process")])
def test_nothing_is_padded_where_it_would_not_pay(path, commits, durability):
    assert len(set(wal_sizes(path, commits, durability=durability))) == commits


@pytest.mark.parametrize("error", [apsw.FullError, apsw.IOError])
def test_a_commit_lands_though_its_padding_fails(disk, tmp_path, error):
    refused = []

    def fault(event):
        if is_padding(event):
            refused.append(event)
            raise error("injected")

    with tlstore.open(tmp_path / "store.db") as repo:
        chat, disk.fault = repo.durable("chat"), fault
        for number in range(20):
            commit(chat, number)
        assert refused
        with tlstore.open(crash_copy(repo.path)) as recovered:
            assert len(recovered.durable("chat").read_messages()) == 20


def test_padding_spares_the_frames_of_another_writer_and_of_its_own_transaction(path):
    with tlstore.open(path) as first, tlstore.open(path) as second:
        first._access.database._writer.tx.rows("PRAGMA cache_size = 10")
        for number in range(12):
            first.durable("a").append([user("x" * 3000)] * 20)
            commit(second.durable("b"), number)
        with tlstore.open(crash_copy(first.path)) as recovered:
            assert [len(recovered.durable(id).read_messages()) for id in "ab"] == [240, 12]
            assert recovered.check() == []


def test_a_power_cut_during_padding_keeps_every_earlier_commit(disk, tmp_path, tmp_path_factory):
    platter, image, done = Platter(), tmp_path_factory.mktemp("image"), 0
    with tlstore.open(tmp_path / "store.db") as repo:
        chat = repo.durable("chat")
        while not any(map(is_padding, disk.events)):
            assert done < 50
            before = len(disk.events)
            commit(chat, done)
            done += 1
        events = disk.events[:]
    assert [event.kind for event in events[before:]].count("sync") == 1
    for event in events[:-1]:
        platter.apply(event)
    for seed in range(10):
        platter.cut_power(image, random.Random(seed))
        with tlstore.open(image / "store.db") as recovered:
            assert len(recovered.durable("chat").read_messages()) in (done - 1, done)
            assert recovered.check() == []
