"""The app that `make check-frozen` freezes. `use DB MODULE...` uses the library, and anything else is a command."""

import asyncio
import importlib
import sys

import tlstore
import tlstore.adapters.interface
import tlstore.cli


async def use_awaited(path):
    async with tlstore.aio.open(path) as repo:
        assert len(await repo.search("walrus")) == 1


def use(path, *modules):
    repo = tlstore.open(path)
    repo.durable("chat").commit_turn("first", [{"role": "user", "content": "walrus"}])
    asyncio.run(use_awaited(path))
    repo.backup(path + ".backup")
    tlstore.restore(path + ".backup", path + ".restored")
    for module in modules:
        importlib.import_module(module)
    print(f"imported {len(modules)} modules")
    return repo, repo.acquire("chat", "run")


if __name__ == "__main__":
    if sys.argv[1:2] == ["use"]:
        left_open_at_exit = use(*sys.argv[2:])
    else:
        tlstore.cli.main()
