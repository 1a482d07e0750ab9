"""Errors raised while a transaction is being cleaned up, and the lock that the cleanup asks about."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from tlstore._owned_lock import OwnedLock
from tlstore.storage.engine._cleanup import complete


def test_a_cleanup_that_fails_the_same_way_twice_is_given_up_and_both_errors_are_reported():
    step = Mock(side_effect=[OSError("first"), OSError("second"), None])
    with pytest.raises(OSError, match="first") as raised:
        complete(step)
    assert step.call_count == 2
    assert raised.value.__notes__ == ["Cleaning up also raised OSError('second')"]


def test_a_cleanup_outlasts_repeated_interrupts_and_no_other_error_hides_them():
    step = Mock(side_effect=[OSError("first"), KeyboardInterrupt, KeyboardInterrupt, None])
    with pytest.raises(KeyboardInterrupt) as raised:
        complete(step)
    assert step.call_count == 4
    assert "OSError('first')" in raised.value.__notes__[0]


def test_failing_commit_hooks_are_all_reported_and_stop_neither_other_hooks_nor_other_threads(repo):
    hooks = [Mock(side_effect=OSError("one")), Mock(side_effect=OSError("two")), Mock()]
    with pytest.raises(OSError, match="one") as raised:
        repo._access.database.write(lambda tx: tx.on_commit.extend(hooks))
    assert "OSError('two')" in raised.value.__notes__[-1]
    hooks[-1].assert_called_once()
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(repo.create, "chat").result(10).id == "chat"


def test_an_owned_lock_is_reentrant_and_only_its_owner_can_release_it():
    lock = OwnedLock()
    with ThreadPoolExecutor(1) as thread:
        with lock:
            with lock:
                thread.submit(lock.release).result()
            assert lock.is_mine()
            assert not thread.submit(lambda: lock.is_mine() or lock.acquire(-1)).result()
        assert not lock.is_mine()
        assert thread.submit(lock.acquire, 0).result()


@pytest.mark.parametrize("depth", [0, 1])
def test_an_owned_lock_is_released_when_its_block_is_interrupted_before_it_begins(depth):
    lock = OwnedLock()
    for _ in range(depth):
        lock.acquire()
    end = lock.__exit__
    lock.__enter__()
    del end  # as Python 3.14 does
    assert lock.is_mine() == bool(depth)
    lock.release()
    assert not lock.is_mine()
