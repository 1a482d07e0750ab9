"""Killed processes and power cuts."""

import random
import shutil
import time

import apsw
import pytest

import tlstore
from tests.faults.disk import Disk, Platter
from tests.messages import contents, user
from tests.stress import kills, power
from tests.systems import patches_children
from tlstore.storage.engine import groups
from tlstore.storage.engine.wal import Wal
from tlstore.storage.tables.editor import Editor


def test_killed_writers_lose_repeat_and_split_nothing(tmp_path):
    faults, entries, counts = kills.run(tmp_path, 40, seed=1)
    assert faults == []
    assert counts["kills inside an operation"] > 10
    assert counts["kills inside several threads' writes"] > 0
    assert sum(entry.event == "acknowledged" for entry in entries) > 50


@patches_children
def test_without_transactions_kills_leave_partial_writes(tmp_path, monkeypatch):
    append = Editor.append

    def commit_early(editor, *arguments):
        ids = append(editor, *arguments)
        if editor.header.id.startswith(("chat", "debit")):
            editor.finish()
            editor.tx.rows("COMMIT; BEGIN IMMEDIATE" + "".join(f"; SAVEPOINT s{n}" for n in range(editor.tx.depth)))
            time.sleep(0.005)
        return ids

    monkeypatch.setattr(Editor, "append", commit_early)

    def faults(seed):
        (folder := tmp_path / str(seed)).mkdir()
        return kills.run(folder, 16, seed)[0]

    # Only a kill that meets the one writer with the lock does harm, so it can take a few rounds.
    assert any(fault.startswith(("repeated", "partial")) for seed in range(20) for fault in faults(seed))


def power_cut_faults(tmp_path, **options):
    (live := tmp_path / "live").mkdir()
    (image := tmp_path / "image").mkdir()
    log = power.record(live, 30, seed=1, **options)
    cuts = power.moments(log)
    assert len(cuts) > 30
    return power.cut(image, log, cuts, seed=1)


def test_a_power_cut_at_any_sync_keeps_every_acknowledged_write(tmp_path):
    assert power_cut_faults(tmp_path) == []


def test_without_syncs_a_power_cut_loses_writes_but_splits_none(tmp_path):
    faults = power_cut_faults(tmp_path, durability="process")
    assert any(fault.startswith("lost") for fault in faults)
    assert all(fault.startswith(("lost", "refused or deleted")) for fault in faults)


def test_without_waiting_for_its_shared_commit_a_write_is_lost(tmp_path, monkeypatch):
    run_in, report = groups.Groups._run_in, groups._BlockingJob.report

    def report_early(self, tx, job):
        run_in(self, tx, job)
        if isinstance(job, groups._BlockingJob):
            report([job])
            time.sleep(0.05)

    monkeypatch.setattr(groups.Groups, "_run_in", report_early)
    monkeypatch.setattr(groups._BlockingJob, "report", staticmethod(lambda jobs: None))
    assert any(fault.startswith("lost") for fault in power_cut_faults(tmp_path))


def test_a_power_cut_while_the_file_is_created_leaves_one_that_opens(tmp_path, disk):
    tlstore.open(tmp_path / "store.db").close()
    (image := tmp_path / "image").mkdir()
    platter, chance = Platter(), random.Random(1)
    for event in disk.events:
        for _ in range(12 if event.kind == "sync" else 0):
            platter.cut_power(image, chance)
            with tlstore.open(image / "store.db", durability="process") as repo:
                assert repo.create("chat") == repo.load("chat")
        platter.apply(event)


def retry_then_cut_power(tmp_path):
    """A commit fails at its sync and its process ends; the next one retries it, and then the power goes."""
    for name in ("first", "second", "image"):
        (tmp_path / name).mkdir()
    with Disk(tmp_path / "first") as disk, tlstore.open(tmp_path / "first/store.db") as repo:
        chat = repo.durable("chat")

        def fail_sync(event):
            if event.kind == "sync":
                raise apsw.IOError("injected")

        disk.fault = fail_sync
        with pytest.raises(tlstore.OutcomeUnknown):
            chat.commit_turn("turn", [user("hello")])
        disk.fault, events = None, disk.events[:]
        for name in ("store.db", "store.db-wal"):
            shutil.copy(tmp_path / "first" / name, tmp_path / "second")
    with Disk(tmp_path / "second") as disk, tlstore.open(tmp_path / "second/store.db") as repo:
        assert not repo.durable("chat").commit_turn("turn", [user("hello")]).newly_committed
        events += disk.events
    platter, chance, found = Platter(), random.Random(1), []
    for event in events:
        platter.apply(event)
    for _ in range(8):
        platter.cut_power(tmp_path / "image", chance)
        with tlstore.open(tmp_path / "image/store.db", durability="process") as repo:
            found.append(contents(repo.durable("chat").read_messages()))
    return found


def test_a_retry_that_finds_an_unsynced_commit_makes_it_durable(tmp_path):
    assert retry_then_cut_power(tmp_path) == [["hello"]] * 8


def test_without_the_sync_at_open_an_acknowledged_retry_is_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(Wal, "_checkpoint_recovered", lambda _: True)
    monkeypatch.setattr(Wal, "catch_up", lambda _: None)
    assert [] in retry_then_cut_power(tmp_path)
