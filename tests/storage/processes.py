"""Child processes for the tests of locks."""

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
            text=True,
            cwd=Path(tlstore.__file__).parent.parent,
        )
        children.append(child)
        return child

    yield start
    for child in children:
        with child:
            child.kill()


def descriptors_under(directory):
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return [link for link in links if link.startswith(f"{directory}/")]
