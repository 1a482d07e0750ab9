import os
import signal
import sys
import threading
import time

import pytest

from tests.storage.processes import descriptors_under
from tlstore.storage.locks.writer_queue import WriterQueue

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the queue admits everyone")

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
    """Returns once `count` tickets are locked, besides the holder's byte."""
    inode = f":{os.stat(path + '-lock').st_ino} "
    while True:
        with open("/proc/locks") as locks:
            if len({line.split()[-2] for line in locks if inode in line} - {"0"}) >= count:
                return
        time.sleep(0.002)


def held(path):
    queue = WriterQueue(path)
    assert queue.acquire(10)
    return queue


def test_the_sidecar_is_private_and_made_on_first_use(path, tmp_path):
    queue = WriterQueue(path)
    queue.release()
    queue.close()
    assert os.listdir(tmp_path) == []
    assert queue.acquire(0)
    assert os.stat(path + "-lock").st_mode & 0o777 == 0o600


def test_a_failed_acquire_waits_out_its_time_and_frees_nothing(path):
    holder, other = held(path), WriterQueue(path)
    start = time.monotonic()
    assert not other.acquire(0.05)
    assert time.monotonic() - start >= 0.049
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
    holder.send_signal(signal.SIGSTOP)
    start = time.thread_time()
    assert not WriterQueue(path).acquire(0.5)
    assert time.thread_time() - start < 0.1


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
        waiter.send_signal(signal.SIGSTOP)
        os.waitpid(waiter.pid, os.WUNTRACED)
    holder.release()
    assert holder.acquire(10)
    for _ in range(20):
        holder.close()
        assert WriterQueue(path).acquire(0)
    for waiter in waiters:
        waiter.send_signal(signal.SIGCONT)
        assert waiter.communicate("\n")[0] == "True\n"


def test_a_killed_waiter_leaves_the_line(path, spawn):
    holder, waiter = held(path), spawn(HOLDER, path)
    until_waiting(path, 1)
    waiter.kill()
    waiter.wait()
    holder.release()
    assert WriterQueue(path).acquire(0)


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
