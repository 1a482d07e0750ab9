"""A lease is lost to death or a stall, and to nothing else."""

import contextlib
import gc
import shutil
import sqlite3
import stat
import threading
import time

import pytest

import tlstore
from tests.control.probes import hear, program, run_until_killed, tell, woken
from tests.messages import user
from tests.systems import WINDOWS, is_private
from tlstore.scheduling import clock

TTL = 0.9


def assert_leased(repo, id="s"):
    """Every call that asks whether a session is leased says so."""
    stats = repo.stats()
    assert (stats.leased_sessions, stats.ready_sessions) == (1, 0)
    assert [each.id for each in repo.list() if each.run_id] == [id]
    assert [(each.id, each.state) for each in repo.queue.list()] == [(id, "running")]
    assert repo.acquire_next("peer") is None
    assert id in repo.prune(keep_last=0, dry_run=True).skipped
    for call in (
        lambda: repo.acquire(id, "peer"),
        lambda: repo.delete(id),
        lambda: repo.durable(id).append([user("x")]),
    ):
        with pytest.raises(tlstore.SessionBusy):
            call()


def assert_free(repo, id="s"):
    stats = repo.stats()
    assert (stats.leased_sessions, stats.ready_sessions) == (0, 1)
    assert [each.id for each in repo.list() if each.run_id] == []
    assert [(each.id, each.state) for each in repo.queue.list()] == [(id, "ready")]
    assert id in repo.prune(keep_last=0, dry_run=True).ids
    assert repo.check() == []
    assert woken(repo) == id


@pytest.fixture
def holder(store, path, spawn):
    """Another process, whose run holds "s" until it is told to write."""
    store.durable("s").append([user("a word")])
    source = f"""
        with repo.acquire("s", "healthy", ttl={TTL}) as run:
            print("holding")
            input()
            print(run.durable("s").append([user("done")]).newly_committed)
    """
    child = spawn(program(source), path)
    assert hear(child) == "holding"
    return child


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_a_write_lock_held_past_the_ttl_fences_no_live_run(store, path, holder, ending):
    with contextlib.suppress(KeyError), store.transaction():
        time.sleep(TTL * 1.5)
        assert_leased(store)
        with tlstore.open(path, readonly=True) as reader:
            assert reader.stats().leased_sessions == 1
        if ending == "rollback":
            raise KeyError
    assert_leased(store)
    assert "s" in store.scrub("word").residue
    tell(holder)
    assert hear(holder) == "True"
    assert holder.wait(30) == 0
    assert list(path.parent.glob("*-alive-*")) == []


def test_a_lock_holder_that_is_killed_past_the_ttl_fences_no_live_run(store, path, spawn, holder):
    source = f"""
        import sqlite3
        connection = sqlite3.connect(sys.argv[1], timeout=30)
        connection.execute("BEGIN IMMEDIATE")
        time.sleep({TTL * 1.5})
        print("dying")
        die()
    """
    assert hear(spawn(program(source), path)) == "dying"
    assert_leased(store)
    tell(holder)
    assert hear(holder) == "True"


@pytest.mark.parametrize("place", ["file", "memory"])
def test_a_lease_taken_inside_a_long_transaction_outlives_it(path, place):
    with tlstore.open(path if place == "file" else ":memory:", timeout=0.05) as repo:
        repo.create("s")
        with repo.transaction():
            run = repo.acquire("s", "run", ttl=TTL)
            time.sleep(TTL * 1.5)
            assert repo.acquire_next("peer") is None
        assert not run.interrupted


def test_a_run_that_dies_behind_a_long_lock_is_taken_over_and_leaves_no_file(store, path, holder):
    path.chmod(0o640)
    with store.transaction():
        time.sleep(TTL * 1.5)
        (heartbeat,) = path.parent.glob("*-alive-*")
        assert is_private(heartbeat) if WINDOWS else stat.S_IMODE(heartbeat.stat().st_mode) == 0o640
        holder.kill()
    with store.acquire_next("heir", wait=30) as run:
        assert (run.id, run.attempt, heartbeat.exists()) == ("s", 2, False)


@pytest.mark.parametrize("step", [-86400, 86400])
def test_a_step_of_the_wall_clock_or_a_suspend_fences_no_live_run(store, monkeypatch, step):
    with store.acquire("s", "healthy", ttl=600) as run:
        real = time.time
        monkeypatch.setattr(time, "time", lambda: real() + step)
        assert_leased(store)
        assert not run.interrupted


@pytest.mark.parametrize("step", [-86400, 86400])
def test_a_dead_runs_session_is_free_after_the_ttl_whatever_the_wall_clock_did(store, path, spawn, monkeypatch, step):
    source = f"""
        real = time.time
        time.time = lambda: real() + {step}
        run = repo.acquire("s", "doomed", ttl=600)
        die()
    """
    run_until_killed(spawn, path, source)
    assert_leased(store)
    awake = clock.awake
    monkeypatch.setattr(clock, "awake", lambda: awake() + 600)
    assert_free(store)


@pytest.mark.parametrize("boot_is_named", [False, True])
@pytest.mark.parametrize("uptime", [10, 5000, 5300, 90000])
def test_a_lease_from_before_a_reboot_lasts_no_longer_than_its_ttl(
    store, monkeypatch, skip_ahead, boot_is_named, uptime
):
    monkeypatch.setattr(clock, "awake", lambda: 5000)
    store.acquire("s", "doomed", ttl=600)
    monkeypatch.setattr(clock, "awake", lambda: uptime)
    if boot_is_named:
        monkeypatch.setattr(clock, "identity", lambda: "the next boot")
    skip_ahead(600)
    assert_free(store)


def test_a_process_with_another_clock_goes_by_the_wall_clock(store, monkeypatch):
    with store.acquire("s", "in a container", ttl=600):
        monkeypatch.setattr(clock, "awake", lambda: 1)
        monkeypatch.setattr(clock, "identity", lambda: "another time namespace")
        assert_leased(store)


@pytest.mark.parametrize("copy", ["backup", "files"])
def test_a_lease_in_a_copy_expires_while_the_original_is_renewed(store, path, tmp_path, holder, copy):
    target = tmp_path / "copy.db"
    if copy == "backup":
        store.backup(target)
    else:
        with store.transaction():
            for suffix in ("", "-wal"):
                shutil.copyfile(f"{path}{suffix}", f"{target}{suffix}")
    time.sleep(TTL)
    with tlstore.open(target) as restored:
        assert_free(restored)
    assert_leased(store)


def test_one_thread_renews_every_lease_in_one_commit(repo, path):
    others = set(threading.enumerate())
    with repo.transaction():
        runs = [repo.acquire(repo.create(f"s{n}").id, "run", ttl=TTL + n % 2 / 10) for n in range(40)]
    assert len(set(threading.enumerate()) - others) == 1
    with contextlib.closing(sqlite3.connect(path)) as connection:
        seen = [connection.execute("SELECT awake FROM lease_holders").fetchall()]
        while len(seen) < 3:
            time.sleep(0.01)
            if (stamps := connection.execute("SELECT awake FROM lease_holders").fetchall()) != seen[-1]:
                seen.append(stamps)
    assert [len({stamps[n] for stamps in seen}) for n in (0, 1)] == [3, 3]
    assert repo.stats().leased_sessions == len(runs)


def test_a_dropped_run_expires_while_its_repository_renews_others(store):
    with store.acquire("a", "kept", ttl=TTL) as kept:
        for _ in range(2):
            dropped = store.acquire("s", "dropped", ttl=TTL)
            time.sleep(TTL / 2)  # It is renewed first.
            del dropped
            gc.collect()
            with store.acquire_next("heir", wait=30) as heir:
                assert (heir.id, kept.interrupted, store.check()) == ("s", False, [])
