"""The clock that leases run on. Every process of a machine shares it, nobody can set it, and it stops in a suspend."""

import sys
import time
from contextlib import suppress
from functools import cache

if sys.platform == "win32":
    import ctypes

    def awake() -> float:
        """Seconds that the machine has been awake. On Windows, `time.monotonic` counts sleep too."""
        ticks = ctypes.c_ulonglong()
        ctypes.windll.kernel32.QueryUnbiasedInterruptTime(ctypes.byref(ticks))
        return ticks.value / 1e7

else:

    def awake() -> float:
        """Seconds that the machine has been awake."""
        return time.monotonic()


@cache
def identity() -> str:
    """Readings of `awake` are comparable if this is equal. It names Linux's boot and time namespace, else nothing."""
    words = []
    for path in ("/proc/sys/kernel/random/boot_id", "/proc/self/timens_offsets"):
        with suppress(OSError), open(path) as file:
            words += file.read().split()[:3]
    return " ".join(words)
