"""Operations on a whole store of 50,000 messages, against release 0.1.0 in an environment of its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tlstore
from benchmarks import transcripts

RELEASE = "7f204c7"
PROJECT = Path(__file__).parent.parent
MESSAGES = 50_000


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


@pytest.fixture(scope="module")
def previous_python(request, tmp_path_factory):
    """Building takes a minute, so the environment is kept in pytest's cache."""
    try:
        source = run("git", "archive", "--format=tar.gz", "--prefix=tlstore/", RELEASE, cwd=PROJECT)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"0.1.0 is installed from commit {RELEASE}, and this copy has no git history with it")
    home = request.config.cache.mkdir(f"{RELEASE}-{sys.implementation.cache_tag}")
    python = home / ("Scripts" if os.name == "nt" else "bin") / "python"
    if not (home / "installed").exists():
        (archive := tmp_path_factory.mktemp("release") / "tlstore.tar.gz").write_bytes(source)
        run(sys.executable, "-m", "venv", "--clear", home)
        run(python, "-m", "pip", "install", "--quiet", archive, cwd=home, env=environment(home))
        (home / "installed").touch()
    return python


def environment(folder):
    """As users run Python: with cached bytecode and buffered output."""
    kept = {name: value for name, value in os.environ.items() if name == "PYTHONHOME" or not name.startswith("PYTHON")}
    return kept | {"PYTHONPYCACHEPREFIX": str(folder / "bytecode")}


@pytest.fixture(scope="module")
def releases(previous_python, tmp_path_factory, corpus):
    """For this release and then 0.1.0, a function that times an operation on a store of its own making."""
    root = tmp_path_factory.mktemp("releases")
    (root / "messages.json").write_text(json.dumps(corpus.messages(MESSAGES)))
    transcripts.write(root, corpus.messages(MESSAGES))

    def release(name, python, **variables):
        (folder := root / name).mkdir()
        env = environment(root) | variables

        def time(operation):
            return [float(run(python, PROJECT / "benchmarks" / "whole_store.py", operation, cwd=folder, env=env))]

        time("build")
        return time

    yield (
        release("ours", sys.executable, PYTHONPATH=str(Path(tlstore.__file__).parent.parent)),
        release("previous", previous_python),
    )
    shutil.rmtree(root)


@pytest.mark.parametrize(
    "name", ["first search", "check", "import", "import of Claude Code", "import of Codex", "tlstore show"]
)
def test_faster_than_the_previous_release(race, record, releases, name):
    times = race(*(lambda time=time: time(name) for time in releases), rounds=7)
    record(f"{name}, {MESSAGES:,} messages / 0.1.0", *times, must=1.5, goal=3)


@pytest.mark.parametrize("name", ["export", "fork", "backup", "scrub", "delete"])
def test_beside_the_previous_release(race, record, releases, name):
    times = race(*(lambda time=time: time(name) for time in releases), rounds=3)
    record(f"{name}, {MESSAGES:,} messages", *times, table="Beside 0.1.0: tlstore, that release, and the ratio")
