import asyncio

import tlstore
from tests.maintenance.files import stored_bytes
from tests.messages import user


def test_every_maintenance_call_can_be_awaited(path, tmp_path):
    async def main():
        async with tlstore.aio.open(path, durability="process") as repo:
            for id in "abcd":
                await (await repo.durable(id)).append([user(f"walrus zq{id}canary")])
            assert len(await repo.search("walrus")) == 4
            await repo.backup(tmp_path / "copy.db")
            assert await repo.scrub("zqacanary") == (["a"], 1, None)
            assert await repo.delete("b") == (["b"], 1, [], None)
            assert await repo.prune(keep_last=2) == (["a"], 1, [], None)
            assert await repo.erase("c") == (["c"], 1, [], None)
            assert "transaction" in (await repo.atomically(lambda sync: sync.delete("d"))).residue
            assert b"canary" not in stored_bytes(path)
            assert (await repo.stats()).sessions == 0
            assert await repo.check(rebuild_index=True) == []

    asyncio.run(main())
    with tlstore.open(tmp_path / "copy.db") as copy:
        assert copy.stats().sessions == 4


def test_each_awaited_write_is_found_at_once_among_others(path):
    async def talk(repo, number):
        chat = await repo.durable(f"s{number}")
        for turn in range(5):
            (id,) = (await chat.append([user(f"word{number}x{turn}")])).entry_ids
            assert [hit.entry_id for hit in await repo.search(f"word{number}x{turn}")] == [id]
        await chat.delete()

    async def main():
        async with tlstore.aio.open(path, durability="process") as repo:
            await asyncio.gather(*(talk(repo, number) for number in range(8)))
            assert await repo.check() == []

    asyncio.run(main())
    assert b"word0x" not in stored_bytes(path)
