"""Telling apart the tasks that share a thread."""

import contextlib
import sys


def current_task() -> object:
    """The asyncio or trio task that is running, or None. Neither library is imported for the answer."""
    if (asyncio := sys.modules.get("asyncio")) is not None:
        with contextlib.suppress(RuntimeError, AttributeError):  # No loop, or another thread is still importing it.
            if (task := asyncio.current_task()) is not None:
                return task
    if (trio := sys.modules.get("trio")) is not None:
        with contextlib.suppress(RuntimeError, AttributeError):
            return trio.lowlevel.current_task()
    return None
