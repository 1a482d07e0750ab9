import subprocess
import sys
from pathlib import Path

import pytest

import tlstore
from tests.faults.children import CAN_FORK
from tests.messages import user
from tests.stress.ledger import Entry, audit, mark


def test_a_small_run_finds_no_fault():
    command = [sys.executable, "-m", "tests.stress", "--kills", "30", "--images", "60", "--seed", "7"]
    command += ["--removals", "1"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("faults: 0\n")
    assert all(
        f"\n{kind} " in done.stdout for kind in ("turn", "save", "run", *["openai", "langgraph", "pydantic"] * CAN_FORK)
    )


@pytest.mark.parametrize(
    ("event", "parts", "fault"),
    [
        ("acknowledged", [], "lost"),
        ("began", [0], "partial"),
        ("acknowledged", [0, 1, 1], "repeated"),
        ("refused", [0, 1], "refused"),
        (None, [0, 1], "never written"),
    ],
)
def test_the_audit_reports_each_kind_of_fault(event, parts, fault):
    with tlstore.open(":memory:") as repo:
        repo.durable("debit 0").append([user(mark("a.1", part, 5)) for part in parts])
        (found,) = audit(repo, [Entry(event, "a.1", "transfer", "0")] if event else [])
    assert found.startswith(fault)
