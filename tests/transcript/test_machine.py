"""Set TLSTORE_EXAMPLES for a longer run."""

import os

from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from tests.transcript.machine import SnapshotMachine


def test_stale_snapshots_agree_with_the_oracle():
    examples = int(os.environ.get("TLSTORE_EXAMPLES", 25))
    run_state_machine_as_test(SnapshotMachine, settings=settings(max_examples=examples, stateful_step_count=30))
