"""Child processes that call a function. Forked ones start at once and inherit a test's monkeypatches."""

import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

CAN_FORK = hasattr(os, "fork")


def _outcome(function, arguments):
    try:
        return True, function(*arguments)
    except BaseException:
        return False, traceback.format_exc()


class _Child:
    """Calls a function in a child process. Leaving the `with` block kills the child if it is still there."""

    def result(self, timeout=120 if CAN_FORK else 600):
        """What the function returned. Fails if it raised, and with `EOFError` if its process died."""
        try:
            assert self.has_ended(timeout), "the child is stuck"
            returned, value = self._read()
        finally:
            self.kill()
        if not returned:
            raise ChildProcessError(value)
        return value

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class _Forked(_Child):
    def __init__(self, function, *arguments):
        self._pipe, writing = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                outcome = _outcome(function, arguments)
                with open(writing, "wb") as pipe:
                    pickle.dump(outcome, pipe)
            finally:
                os._exit(0)
        os.close(writing)

    def has_ended(self, timeout=0):
        return bool(select.select([self._pipe], [], [], timeout)[0])

    def _read(self):
        with open(self._pipe, "rb", closefd=False) as pipe:
            return pickle.load(pipe)

    def kill(self):
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            os.close(self._pipe)
            self.pid = 0


class _Spawned(_Child):
    def __init__(self, function, *arguments):
        import cloudpickle

        call = cloudpickle.dumps((function, arguments))
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._files = Path(self._folder.name, "call"), Path(self._folder.name, "outcome")
        self._files[0].write_bytes(call)
        self._files[1].touch()
        self._process = subprocess.Popen([sys.executable, "-m", __name__, *self._files], cwd=Path(__file__).parents[2])
        self.pid = self._process.pid

    def has_ended(self, timeout=0):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        return self._process.returncode is not None

    def _read(self):
        return pickle.loads(self._files[1].read_bytes())

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()


Child = _Forked if CAN_FORK else _Spawned


@contextlib.contextmanager
def children(function, count):
    """Run `function(number)` in each of several children."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Child(function, number)) for number in range(count)]


def wait_until(condition, timeout=60 if CAN_FORK else 600):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.001)


if __name__ == "__main__":
    call, outcome = map(Path, sys.argv[1:])
    outcome.write_bytes(pickle.dumps(_outcome(*pickle.loads(call.read_bytes()))))
    os._exit(0)
