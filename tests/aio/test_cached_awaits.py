"""An awaited read that the cache can answer runs on the loop, and keeps every guarantee of one that does not."""

import asyncio

import pytest

import tlstore
from tests.messages import call, contents, user
from tlstore import aio
from tlstore.aio.dispatch import Dispatcher


@pytest.fixture
def warmed(path, monkeypatch):
    """Runs `scenario(store, chat)` once reads of the session "s" have stopped going to a thread."""

    async def main(scenario, leased):
        async with aio.open(path) as store:
            await store.create("s")
            run = await store.acquire("s", "run") if leased else None
            chat = await (run or store).durable("s")
            await chat.append([user("first")])
            await chat.read_messages()
            with monkeypatch.context() as patch:
                patch.setattr(Dispatcher, "read", None)
                assert contents(await chat.read_messages()) == ["first"]
            await scenario(store, chat)

    return lambda scenario, leased=False: asyncio.run(main(scenario, leased))


def test_a_cached_await_sees_what_another_process_wrote(warmed, elsewhere):
    async def scenario(store, chat):
        elsewhere("repo.durable('s').append([{'role': 'user', 'content': 'second'}])")
        assert contents(await chat.read_messages()) == ["first", "second"]
        elsewhere("s = repo.load('s'); s.messages[0] = s.messages[0].replace(content='edited'); repo.save(s)")
        (await chat.read_messages())[0]["content"] = "the caller's own copy"
        assert contents(await chat.read_messages()) == ["edited", "second"]

    warmed(scenario)


def test_a_cached_await_follows_a_question_that_holds_a_call_open(warmed, other):
    async def scenario(store, chat):
        await chat.append([call("c")])
        assert len(await chat.read_messages()) == 3
        other.questions.ask("s", "q", "May I?", call_id="c")
        assert len(await chat.read_messages()) == 2

    warmed(scenario)


def test_a_cached_await_honours_the_fence(warmed, elsewhere):
    async def scenario(store, chat):
        elsewhere("repo.acquire('s', 'rival', force=True).release()")
        with pytest.raises(tlstore.Fenced):
            await chat.read_messages()

    warmed(scenario, leased=True)


@pytest.mark.parametrize("then", ["pass", "repo.create('s')"])
def test_a_cached_await_notices_a_deletion(warmed, elsewhere, then):
    async def scenario(store, chat):
        elsewhere("repo.delete('s')", then)
        with pytest.raises(tlstore.SessionDeleted):
            await chat.read_messages()

    warmed(scenario)


def test_a_cached_await_refuses_a_closed_store(warmed):
    async def scenario(store, chat):
        await store.close()
        with pytest.raises(tlstore.Error, match="closed"):
            await chat.read_messages()

    warmed(scenario)


def test_a_task_that_polls_lets_others_run(warmed):
    async def scenario(store, chat):
        for _ in range(3):
            rival = asyncio.create_task(asyncio.sleep(0))
            for _ in range(3):
                await chat.read_messages()
            assert rival.done()

    warmed(scenario)


def test_a_long_history_is_read_whole_off_the_loop_even_when_cached(warmed, monkeypatch):
    texts, threads, read = [str(number) for number in range(25_000)], [], Dispatcher.read

    async def scenario(store, chat):
        await chat.append([user(text) for text in texts])
        assert contents((await store.load("s")).messages) == ["first", *texts]
        await chat.read_messages()
        monkeypatch.setattr(Dispatcher, "read", lambda *given: (threads.append(True), read(*given))[1])
        assert (contents(await chat.read_messages(2)), threads) == (texts[-2:], [])
        assert (contents(await chat.read_messages()), threads) == (["first", *texts], [True])

    warmed(scenario)
