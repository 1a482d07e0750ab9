import os
import shutil
import signal
import struct
import sys
import threading
import time

import pytest

import tlstore
from tests.control.probes import race
from tests.killing import resume, suspend
from tests.storage.processes import descriptors_under
from tests.systems import is_private, needs_fork, needs_signals
from tlstore.storage.engine import system
from tlstore.storage.locks.writer_queue import WriterQueue

HOLDER = """
    import os, sys
    from tlstore.storage.locks.writer_queue import WriterQueue
    queue = WriterQueue(sys.argv[1])
    print(queue.acquire(60))
    if "fork" in sys.argv and os.fork() == 0:
        queue.abandon()
        queue.release()
        print("forked")
        sys.stdin.readline()
        print(queue.acquire(60))
    sys.stdin.readline()
"""


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "agent.db")


def until_waiting(path, count):
    """Returns once `count` tickets are waiting to be served."""
    while True:
        with open(path + "-lock", "rb") as file:
            last_ticket, served = struct.unpack("qq", file.read(16))
        time.sleep(0.01)  # A ticket is taken just before its byte is locked.
        if last_ticket - served >= count:
            return


def held(path):
    queue = WriterQueue(path)
    assert queue.acquire(10)
    return queue


def test_the_sidecar_is_private_and_made_on_first_use(path, tmp_path):
    queue = WriterQueue(path)
    queue.release()
    queue.close()
    assert os.listdir(tmp_path) == []
    system.create_private(path)
    assert queue.acquire(0)
    assert is_private(path + "-lock")


def test_a_failed_acquire_waits_out_its_time_and_frees_nothing(path):
    holder, other = held(path), WriterQueue(path)
    start = time.perf_counter()
    assert not other.acquire(0.05)
    assert time.perf_counter() - start >= 0.049
    other.release()
    assert not other.acquire(-1)
    holder.release()
    holder.release()
    assert other.acquire(0)


def test_close_releases_leaks_nothing_and_can_be_followed_by_acquire(path, tmp_path):
    threads = threading.active_count()
    first, second = held(path), WriterQueue(path)
    assert not second.acquire(0.01)
    first.close()
    assert second.acquire(float("inf"))
    second.close()
    assert first.acquire(0)
    del first
    assert descriptors_under(tmp_path) == []
    assert threading.active_count() == threads
    if sys.platform == "linux":
        with open("/proc/self/maps") as maps:
            assert path not in maps.read()


def test_waiters_are_served_in_order_of_arrival(path):
    holder, served = held(path), []

    def wait(number):
        queue = held(path)
        served.append(number)
        queue.close()

    # A waiter that a busy machine keeps off the processor is rightly passed over.
    for _ in range(5):
        served.clear()
        threads = [threading.Thread(target=wait, args=(number,)) for number in range(6)]
        for count, thread in enumerate(threads, 1):
            thread.start()
            until_waiting(path, count)
        holder.release()
        for thread in threads:
            thread.join()
        if served == list(range(6)):
            break
        assert holder.acquire(10)
    assert served == list(range(6))


def test_busy_processes_exclude_each_other_and_all_get_turns(path, spawn):
    source = """
        import os, sys, time
        from tlstore.storage.locks.writer_queue import WriterQueue
        queue = WriterQueue(sys.argv[1])
        log = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        for _ in range(100):
            assert queue.acquire(60)
            os.write(log, sys.argv[2].encode())
            time.sleep(0.0005)
            os.write(log, sys.argv[2].encode())
            queue.release()
    """
    holder = held(path)
    writers = [spawn(source, path, name) for name in "abcd"]
    until_waiting(path, 4)
    holder.release()
    assert [writer.wait() for writer in writers] == [0] * 4
    with open(path) as file:
        log = file.read()
    assert len(log) == 800
    assert log[::2] == log[1::2]
    assert set(log[:200]) == set("abcd")


def test_of_four_busy_writers_none_makes_under_half_the_commits_of_another(path, spawn):
    source = """
        commits = 0
        while True:
            with repo.transaction():
                made = repo.state.get("count", "all") or {}
                if len(made) == 4 and sum(made.values()) >= 300:
                    break
                # The count starts once all four have arrived.
                commits += len(made) == 4
                repo.state.set("count", "all", made | {me: commits})
                time.sleep(0.005)
        print(commits)
    """
    tlstore.open(path).close()
    commits = [int(line) for line in race(spawn, path, source)]
    assert sum(commits) == 300 and min(commits) >= max(commits) / 2


def test_the_sidecar_can_be_copied_while_the_lock_is_held(path):
    holder = held(path)
    assert os.path.getsize(shutil.copy(path + "-lock", path + ".copy")) == os.path.getsize(path + "-lock")
    assert not WriterQueue(path).acquire(0)
    holder.close()


def test_a_writer_that_goes_idle_during_its_turn_keeps_nothing(path):
    busy = held(path)
    for _ in range(3):
        busy.release()
        assert busy.acquire(0)
    busy.release()
    assert WriterQueue(path).acquire(10)


def test_a_stopped_holder_makes_others_time_out_without_spinning(path, spawn):
    holder = spawn(HOLDER, path)
    assert holder.stdout.readline() == "True\n"
    suspend(holder)
    start = time.thread_time()
    assert not WriterQueue(path).acquire(0.5)
    assert time.thread_time() - start < 0.1


@needs_signals
def test_ctrl_c_ends_a_wait_and_gives_up_the_place(path, spawn):
    source = """
        import signal, sys
        from tlstore.storage.locks.writer_queue import WriterQueue
        signal.signal(signal.SIGINT, signal.default_int_handler)
        queue = WriterQueue(sys.argv[1])
        try:
            queue.acquire(3600)
        except KeyboardInterrupt:
            queue.release()
            print("interrupted")
        sys.stdin.readline()
    """
    holder, waiter = held(path), spawn(source, path)
    until_waiting(path, 1)
    waiter.send_signal(signal.SIGINT)
    assert waiter.stdout.readline() == "interrupted\n"
    assert not WriterQueue(path).acquire(0)
    holder.release()
    assert WriterQueue(path).acquire(0)


@needs_signals
def test_a_signal_handler_may_close_the_queue_during_a_wait(path):
    holder, waiter = held(path), WriterQueue(path)

    def interrupt():
        until_waiting(path, 1)
        os.kill(os.getpid(), signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, lambda *_: waiter.close())
    try:
        threading.Thread(target=interrupt).start()
        assert not waiter.acquire(3600)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    holder.close()
    assert waiter.acquire(0)


def test_stopped_waiters_are_passed_over_once_and_served_when_they_resume(path, spawn):
    holder = held(path)
    waiters = [spawn(HOLDER, path) for _ in range(2)]
    until_waiting(path, 2)
    for waiter in waiters:
        suspend(waiter)
    holder.release()
    assert holder.acquire(10)
    for _ in range(20):
        holder.close()
        assert WriterQueue(path).acquire(0)
    for waiter in waiters:
        resume(waiter)
        assert waiter.communicate("\n")[0] == "True\n"


def test_a_killed_waiter_leaves_the_line(path, spawn):
    holder, waiter = held(path), spawn(HOLDER, path)
    until_waiting(path, 1)
    waiter.kill()
    waiter.wait()
    holder.release()
    assert WriterQueue(path).acquire(0)


@needs_fork
def test_a_forked_child_neither_frees_nor_keeps_its_parents_lock(path, spawn):
    parent = spawn(HOLDER, path, "fork")
    assert [parent.stdout.readline() for _ in range(2)] == ["True\n", "forked\n"]
    queue = WriterQueue(path)
    assert not queue.acquire(0)
    parent.kill()
    parent.wait()
    assert queue.acquire(0)
    queue.release()
    print(file=parent.stdin, flush=True)
    assert parent.stdout.readline() == "True\n"


@pytest.mark.parametrize("byte", [b"\xff", b"\x7f", b"\x80", b"\x35"])
def test_a_damaged_sidecar_still_admits_one_at_a_time(path, byte):
    held(path).close()
    with open(path + "-lock", "r+b") as file:
        file.write(byte * os.path.getsize(file.name))
    first, second = held(path), WriterQueue(path)
    assert not second.acquire(0.01)
    first.release()
    assert second.acquire(10)


def test_another_programs_file_is_refused_untouched(path, tmp_path):
    sidecar = tmp_path / "agent.db-lock"
    sidecar.write_text("pid 4242")
    with pytest.raises(FileExistsError, match="Another program"):
        WriterQueue(path).acquire(0)
    assert sidecar.read_text() == "pid 4242"
    assert descriptors_under(tmp_path) == []


def test_a_writer_queue_in_a_missing_directory_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"agent\.db-lock"):
        WriterQueue(str(tmp_path / "missing" / "agent.db")).acquire(0)
