"""Forked child processes, which start at once and inherit a test's monkeypatches."""

import contextlib
import os
import pickle
import select
import signal
import time
import traceback


class Child:
    """Calls a function in a child process. Leaving the `with` block kills the child if it is still there."""

    def __init__(self, function, *arguments):
        self._pipe, writing = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                try:
                    outcome = True, function(*arguments)
                except BaseException:
                    outcome = False, traceback.format_exc()
                with open(writing, "wb") as pipe:
                    pickle.dump(outcome, pipe)
            finally:
                os._exit(0)
        os.close(writing)

    def has_ended(self, timeout=0):
        return bool(select.select([self._pipe], [], [], timeout)[0])

    def result(self, timeout=120):
        """What the function returned. Fails if it raised."""
        try:
            assert self.has_ended(timeout), "the child is stuck"
            with open(self._pipe, "rb", closefd=False) as pipe:
                returned, value = pickle.load(pipe)
        finally:
            self.kill()
        if not returned:
            raise ChildProcessError(value)
        return value

    def kill(self):
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            os.close(self._pipe)
            self.pid = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


@contextlib.contextmanager
def children(function, count):
    """Run `function(number)` in each of several children."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Child(function, number)) for number in range(count)]


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.001)
