"""A short run of the churn that `make stress` takes to a million operations."""

import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_many_operations_leak_no_memory_descriptors_or_threads(request):
    command = [sys.executable, "-m", "tests.robustness.churn", "20000"]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
