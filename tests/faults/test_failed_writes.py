"""A failure at each write and each sync of each kind of operation."""

import contextlib
import itertools
import os
import shutil

import apsw
import pytest

import tlstore
from tests.faults.operations import EXAMPLES, contents_of, view
from tlstore.storage.engine.connection import Tx
from tlstore.storage.engine.writer import Writer

# A small commit is three steps: its frames, its mark and its sync.
FAILURES = [(apsw.IOError, False), (apsw.FullError, True), (apsw.IOError, True)]


def crash_copy(path):
    """The files as a process that died now would leave them."""
    copy = f"{path}.recovered"
    for suffix in ("", "-wal"):
        if os.path.exists(f"{path}{suffix}"):
            shutil.copy(f"{path}{suffix}", copy + suffix)
    return copy


def assert_up_to_date(repo, snapshots):
    for session in snapshots:
        assert contents_of(session) == contents_of(repo.load(session.id, cached=False))


def fail_at_each_step(example, prepared, disk):
    """Returns the kinds of step that were failed, and how many failed commits had landed after all."""
    with tlstore.open(prepared()) as repo:
        before = view(repo)
        example(repo)[0](repo)
        after = view(repo)
    assert after != before

    kinds, landed = set(), 0
    attempts = ((number, False) for number in itertools.count())
    while True:
        number, crash = next(attempts)
        with contextlib.ExitStack() as stack:
            repo = stack.enter_context(tlstore.open(prepared()))
            assert view(repo) == before
            write, snapshots = example(repo)
            held = [(contents_of(session), session.revision) for session in snapshots]
            error, lasting = FAILURES[number % len(FAILURES)]
            failed = disk.fail(number, error, lasting=lasting)
            try:
                outcome = write(repo)
            except tlstore.StorageError as raised:
                outcome = raised
            disk.fault = None
            if not failed:
                return kinds, landed
            kinds.add(failed[0].kind)
            if not isinstance(outcome, tlstore.StorageError):
                # Only the erasing that follows a delete's commit may fail quietly, and the result says so.
                assert outcome.residue
                assert view(repo) == after
                continue

            assert repo.path in str(outcome)
            assert isinstance(outcome, tlstore.OutcomeUnknown) or "disk is full" in str(outcome)
            assert view(repo) == before
            assert [(contents_of(session), session.revision) for session in snapshots] == held
            refusals = ()
            if crash:
                repo = stack.enter_context(tlstore.open(crash_copy(repo.path)))
                assert view(repo) in (before, after)
                if view(repo) == after:
                    assert isinstance(outcome, tlstore.OutcomeUnknown)
                    landed, refusals = landed + 1, (tlstore.Conflict, tlstore.NotFound)
            elif failed[0].kind == "sync":
                attempts = itertools.chain([(number, True)], attempts)
            with contextlib.suppress(*refusals):
                write(repo)
                assert_up_to_date(repo, snapshots)
            assert view(repo) == after
            assert repo.check() == []


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_failed_operation_changes_nothing_and_its_retry_lands_once(name, prepared, disk):
    kinds, landed = fail_at_each_step(EXAMPLES[name], prepared, disk)
    assert kinds == {"write", "sync"}
    assert landed


def test_without_the_committed_check_the_cache_keeps_rolled_back_rows(prepared, disk, monkeypatch):
    monkeypatch.setattr(Tx, "is_committed", lambda *_: True)

    def example(_):
        def write(repo):
            with repo.transaction():
                # Each attempt writes other text, under the same revision.
                repo.durable("chat").append([{"role": "user", "content": "retried" if disk.fault is None else "lost"}])
                repo.load("chat")

        return write, []

    with pytest.raises(AssertionError):
        fail_at_each_step(example, prepared, disk)


def test_without_waiting_for_the_commit_a_failed_save_is_published(prepared, disk, monkeypatch):
    commit = Writer.commit

    def publish_first(writer):
        for hook in writer.current().on_commit:
            hook()
        commit(writer)

    monkeypatch.setattr(Writer, "commit", publish_first)
    with pytest.raises(AssertionError):
        fail_at_each_step(EXAMPLES["save"], prepared, disk)


def test_without_forgetting_headers_a_rollback_leaves_stale_ones(prepared, disk, monkeypatch):
    load = Tx.load_store_state

    def keep_headers(tx):
        headers = dict(tx.headers)
        load(tx)
        tx.headers.update(headers)

    monkeypatch.setattr(Tx, "load_store_state", keep_headers)
    with pytest.raises(AssertionError):
        fail_at_each_step(EXAMPLES["rename"], prepared, disk)
