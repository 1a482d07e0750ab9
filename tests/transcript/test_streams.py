"""Streaming a reply into a turn's draft."""

import asyncio
import threading

import apsw
import pytest

import tlstore
from tests.faults.children import wait_until
from tests.faults.disk import Disk
from tests.messages import assistant, user

KEY = "sk-ant-api03-" + "Zq7x" * 12


def test_another_repository_sees_the_text_before_the_block_ends(chat, other):
    with chat.stream("t") as stream:
        stream.write("Hel")
        stream.write("lo")
        wait_until(lambda: other.durable("s").drafts() == {"t": "Hello"})
        stream.write("!")
    assert chat.drafts() == {"t": "Hello!"}
    assert chat.get_turn("t") is None


def test_write_returns_while_another_writer_holds_the_lock(chat, other):
    with chat.stream("t") as stream, other.transaction():
        for number in range(1000):
            stream.write(f"{number} ")
    assert chat.drafts()["t"].split() == [str(number) for number in range(1000)]


def test_a_block_that_raises_keeps_its_text_and_a_retry_does_not_double_it(chat):
    with pytest.raises(KeyError), chat.stream("t") as stream:
        stream.write("first try")
        raise KeyError
    assert chat.drafts() == {"t": "first try"}
    with chat.stream("t") as stream:
        stream.write("second try")
    assert chat.drafts() == {"t": "second try"}


def test_committing_inside_the_block_leaves_no_draft(chat):
    with chat.stream("t") as stream:
        stream.write("Hello")
        chat.commit_turn("t", [assistant("Hello")])
    assert chat.drafts() == {}
    with pytest.raises(tlstore.TurnConflict), chat.stream("t"):
        pytest.fail("the turn has ended")


def write_raises(stream, kind):
    try:
        stream.write("x")
    except kind:
        return True
    return False


def test_write_conflicts_after_an_abort_here_or_elsewhere(chat, other):
    with chat.stream("here") as stream:
        chat.abort_turn("here")
        assert write_raises(stream, tlstore.TurnConflict)
    with chat.stream("elsewhere") as stream:
        other.durable("s").abort_turn("elsewhere")
        wait_until(lambda: write_raises(stream, tlstore.TurnConflict))
    assert chat.drafts() == {}


def test_a_branch_aborts_a_stream_that_has_no_text_yet(repo, chat):
    (id,) = chat.append([user("Hi")]).entry_ids
    with chat.stream("t"):
        repo.branch("s", before=id)
        with pytest.raises(tlstore.TurnConflict, match="aborted"):
            chat.commit_turn("t", [assistant("late")])


def test_a_lost_lease_raises_from_write_and_leaves_other_streams_alone(repo, chat):
    run = repo.acquire("s", "first")
    with repo.durable("next").stream("t") as neighbour:
        with pytest.raises(tlstore.Fenced), run.durable("s").stream("t") as stream:
            repo.acquire("s", "second", force=True).release()
            neighbour.write("kept")
            wait_until(lambda: write_raises(stream, tlstore.Fenced))
        neighbour.write(" whole")
    assert repo.durable("next").drafts() == {"t": "kept whole"}
    assert chat.drafts() == {"t": ""}


def test_text_that_a_failed_commit_lost_raises_from_the_exit(path, tmp_path):
    with Disk(tmp_path) as disk, tlstore.open(path) as repo:
        with pytest.raises(tlstore.StorageError), repo.durable("s").stream("t") as stream:
            failed = disk.fail(0, apsw.FullError)
            stream.write("lost")
            wait_until(lambda: failed)
        assert repo.durable("s").drafts() == {"t": ""}


def test_a_policy_masks_a_key_that_is_split_across_chunks(path):
    with tlstore.open(path, policy=tlstore.PersistencePolicy(redact_secrets=True)) as repo, tlstore.open(path) as plain:
        with repo.durable("s").stream("t") as stream:
            stream.write(f"use {KEY[:10]}")
            wait_until(lambda: plain.durable("s").drafts()["t"])
            stream.write(KEY[10:])
        assert plain.durable("s").drafts() == {"t": "use [REDACTED]"}


def test_misuse_of_a_stream_is_named(repo, chat):
    stream = chat.stream("t")
    with pytest.raises(tlstore.InvalidInput, match="inside its `with` block"):
        stream.write("early")
    with repo.transaction(), pytest.raises(tlstore.InvalidInput, match="inside a transaction"), stream:
        pass
    with stream, pytest.raises(tlstore.InvalidInput, match="must be a string"):
        stream.write(b"bytes")


def test_the_background_thread_ends_with_the_last_stream(chat):
    with chat.stream("t") as stream:
        stream.write("x")
    wait_until(lambda: all(thread.name != "tlstore-streams" for thread in threading.enumerate()))


def test_a_cancelled_task_keeps_what_it_streamed(path):
    async def main():
        async with tlstore.aio.open(path) as repo:
            chat, written = await repo.durable("s"), asyncio.Event()

            async def reply():
                async with chat.stream("t") as stream:
                    stream.write("so far")
                    written.set()
                    await asyncio.sleep(60)

            task = asyncio.create_task(reply())
            await written.wait()
            task.cancel()
            await asyncio.wait([task])
            assert await chat.drafts() == {"t": "so far"}

    asyncio.run(main())


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_retry_ends_the_stream_that_is_still_open(chat, other, elsewhere):
    retrying = other.durable("s") if elsewhere else chat
    first = chat.stream("t").__enter__()
    first.write("first try")
    with retrying.stream("t") as second:
        second.write("second")
        wait_until(lambda: write_raises(first, tlstore.TurnConflict))
        first.__exit__(None, None, None)
        second.write(" try")
        wait_until(lambda: chat.drafts() == {"t": "second try"})
        retrying.abort_turn("t")
        assert write_raises(second, tlstore.TurnConflict)


def test_a_stream_goes_on_after_a_scrub_of_its_draft(repo, chat):
    with chat.stream("t") as stream:
        stream.write(f"use {KEY} ")
        wait_until(lambda: chat.drafts()["t"])
        repo.scrub()
        stream.write("now")
    assert chat.drafts() == {"t": "use [REDACTED] now"}


@pytest.mark.parametrize("leased", [False, True])
def test_closing_the_repository_stores_what_a_stream_holds(path, leased):
    repo = tlstore.open(path, policy=tlstore.PersistencePolicy(redact_secrets=True))
    chat = repo.durable("s")
    with (repo.acquire("s", "run").durable("s") if leased else chat).stream("t") as stream:
        stream.write("ends in sk-")
        repo.close()
        with pytest.raises(tlstore.InvalidInput, match="closed"):
            stream.write("late")
    with tlstore.open(path) as reopened:
        assert reopened.durable("s").drafts() == {"t": "ends in sk-"}
