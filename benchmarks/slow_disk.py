"""Running a function in a process whose syncs, and those of its children, take as long as on a laptop."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch


class SlowDisk:
    """Builds `slow_disk.c` in a folder. It slows every SQLite library alike, since it replaces the system calls."""

    def __init__(self, folder):
        library, state = folder / "slow_disk.so", folder / "state"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c"), "-ldl"], check=True)
        state.write_bytes(bytes(16))
        self._environment = {"LD_PRELOAD": str(library), "SLOW_DISK": str(state)}

    def run(self, function, *arguments):
        spawn = multiprocessing.get_context("spawn")
        with patch.dict(os.environ, self._environment), ProcessPoolExecutor(1, spawn) as process:
            return process.submit(function, *arguments).result()


def syncs():
    """How many syncs the disk has made. Call it inside `SlowDisk.run`."""
    return int.from_bytes(Path(os.environ["SLOW_DISK"]).read_bytes()[:8], sys.byteorder)
