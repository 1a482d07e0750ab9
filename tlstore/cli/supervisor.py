"""Keeping a number of worker processes alive."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from tlstore.log import WARNING, log
from tlstore.worker import Worker

# A process starts at most this often in each slot, so that one which dies at once does not spin.
_RESTART_SPACING = 1.0
_TICK = 0.1
# Once its grace is over, a process ends itself after the first of these, and is killed after the second.
_EXIT_SECONDS, _KILL_SECONDS = 5.0, 10.0


def _work(make_worker: Callable[[], Worker], grace: float, lifeline: Connection, hurry: Sequence[Connection]) -> None:
    """It holds both ends of `hurry`, so that the supervisor's death does not end the grace."""
    worker = make_worker()

    def stop_at_end_of_file() -> None:
        with contextlib.suppress(EOFError, OSError):
            lifeline.recv_bytes()
        worker.stop()
        deadline = time.monotonic() + grace
        while time.monotonic() < deadline and not hurry[0].poll(_TICK):
            pass
        worker._stop(0)
        # The work has been handed back by then, but Python would wait for a handler's threads.
        time.sleep(_EXIT_SECONDS)
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)

    threading.Thread(target=stop_at_end_of_file, daemon=True).start()
    worker.run()


def supervise(make_worker: Callable[[], Worker], count: int, grace: float) -> None:
    """Run workers until SIGTERM or Ctrl-C. A second one ends the grace. `make_worker` is pickled.

    They are stopped by closing a pipe. Unlike a signal, that works on Windows, and when this process is killed.
    """
    context = multiprocessing.get_context("spawn")
    lifeline, held_end = context.Pipe(duplex=False)
    hurry = context.Pipe(duplex=False)
    received: list[int] = []
    numbers = signal.SIGINT, signal.SIGTERM
    earlier = {number: signal.signal(number, lambda got, _: received.append(got)) for number in numbers}
    running: dict[int, BaseProcess] = {}
    next_start = [0.0] * count
    try:
        while not received:
            for slot in range(count):
                if slot in running and (code := running[slot].exitcode) is not None:
                    log(WARNING, "worker process %d ended with code %d; starting another", running.pop(slot).pid, code)
                if slot not in running and time.monotonic() >= next_start[slot]:
                    process = context.Process(target=_work, args=(make_worker, grace, lifeline, hurry))
                    process.start()
                    running[slot], next_start[slot] = process, time.monotonic() + _RESTART_SPACING
            wait([process.sentinel for process in running.values()], _TICK)
    finally:
        held_end.close()
        deadline = time.monotonic() + grace + _KILL_SECONDS
        for child in running.values():
            while child.is_alive() and time.monotonic() < deadline:
                if len(received) > 1 and not hurry[0].poll():
                    hurry[1].send_bytes(b"")
                    deadline = min(deadline, time.monotonic() + _KILL_SECONDS)
                child.join(_TICK)
            child.kill()
            child.join()
        for number, handler in earlier.items():
            signal.signal(number, handler)
