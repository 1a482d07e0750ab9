"""Running async tests, calling a test module's function in a new process, and holding the write lock."""

import asyncio
import contextlib
import functools
import json
import subprocess
import sys
import threading
from pathlib import Path

ROOT = Path(__file__).parents[2]


def on_asyncio(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


def python(source, *arguments):
    command = [sys.executable, "-c", source, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)


def call_in_new_process(function, *arguments):
    """Runs an async function with string arguments, and returns the finished process."""
    module = ".".join(Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("").parts)
    call = f"asyncio.run(module.{function.__name__}(*sys.argv[1:]))"
    return python(f"import asyncio, json, sys, {module} as module; print(json.dumps({call}))", *arguments)


def result_in_new_process(function, *arguments):
    child = call_in_new_process(function, *arguments)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


@contextlib.contextmanager
def write_lock_held(repo):
    """Another thread holds the write lock until the block ends, or sets the event that it is given."""
    held, release = threading.Event(), threading.Event()

    def hold():
        with repo.transaction():
            held.set()
            release.wait(60)

    thread = threading.Thread(target=hold)
    thread.start()
    held.wait()
    try:
        yield release
    finally:
        release.set()
        thread.join()


async def cancel_while_waiting(repo, write):
    """Cancels a write, twice, while it waits for the lock. Returns its task once that has ended."""
    with write_lock_held(repo):
        task = asyncio.ensure_future(write)
        for _ in range(2):
            await asyncio.sleep(0.01)
            task.cancel()
        await asyncio.sleep(0.01)
        assert not task.done()
    await asyncio.wait([task])
    return task
