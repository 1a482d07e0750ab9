import asyncio
import subprocess
import sys
from pathlib import Path

import tlstore
from tests.typing import usage


def test_a_typed_program_passes_strict_checking(tmp_path):
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    checked = subprocess.run([*command, usage.__file__], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_the_typed_program_runs(path):
    usage.use(str(path))
    asyncio.run(usage.use_async(str(path)))
    with tlstore.open(path) as repo:
        assert [(each.title, each.status) for each in repo.list()] == [("Hello", "idle"), (None, "completed")]
