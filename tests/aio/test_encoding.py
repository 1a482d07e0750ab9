"""Writes that share a commit encode their input before the write lock is taken."""

import asyncio
import sqlite3

import tlstore


def lock_is_free(path):
    connection = sqlite3.connect(path, timeout=0)
    try:
        connection.execute("BEGIN IMMEDIATE")
    except sqlite3.OperationalError:
        return False
    finally:
        connection.close()
    return True


def test_grouped_turns_are_encoded_while_the_lock_is_free(path):
    seen = []

    class Reply:
        def model_dump(self, **_):
            seen.append(lock_is_free(path))
            return {"role": "assistant", "content": "Hi"}

    async def main():
        async with tlstore.aio.open(path) as repo:
            chat = await repo.durable("s")
            await asyncio.gather(*(chat.commit_turn(f"t{n}", [Reply()]) for n in range(20)))
            assert len(await chat.read_messages()) == 20

    asyncio.run(main())
    assert seen == [True] * 20


def test_a_write_that_cannot_be_encoded_leaves_its_group_alone(path):
    async def main():
        async with tlstore.aio.open(path) as repo:
            chat = await repo.durable("s")
            writes = [chat.append([{"role": "user", "content": {1} if n == 5 else str(n)}]) for n in range(10)]
            outcomes = await asyncio.gather(*writes, return_exceptions=True)
            assert [n for n, outcome in enumerate(outcomes) if isinstance(outcome, tlstore.InvalidInput)] == [5]
            assert [message["content"] for message in await chat.read_messages()] == list("012346789")

    asyncio.run(main())
