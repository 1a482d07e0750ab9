"""Child processes for the tests of locks."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import tlstore


@pytest.fixture
def spawn():
    """Runs Python source with piped input and output, and kills what is left after the test."""
    children = []

    def start(source, *arguments):
        child = subprocess.Popen(
            [sys.executable, "-u", "-c", textwrap.dedent(source), *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            env={**os.environ, "PYTHONIOENCODING": "utf-8"},
            cwd=Path(tlstore.__file__).parent.parent,
        )
        children.append(child)
        return child

    yield start
    for child in children:
        with child:
            child.kill()


def descriptors_under(directory):
    """The files of a folder that this process has open."""
    if sys.platform == "linux":
        links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
        return [link for link in links if link.startswith(f"{directory}/")]
    return [str(file) for file in Path(directory).iterdir() if file.is_file() and _is_open(file)]


def _is_open(file):
    if os.name == "nt":
        import _winapi

        try:
            _winapi.CloseHandle(_winapi.CreateFile(str(file), _winapi.GENERIC_READ, 0, 0, _winapi.OPEN_EXISTING, 0, 0))
        except PermissionError:  # It cannot be opened without sharing.
            return True
        return False
    for fd in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(int(fd)), file.stat()):
                return True
    return False
