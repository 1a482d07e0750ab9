"""The app that `make check-frozen` freezes. `use DB MODULE...` uses the library, and anything else is a command."""

import asyncio
import importlib
import subprocess
import sys
import urllib.request

import tlstore
import tlstore.cli


def never_called():
    """PyInstaller freezes an adapter when the app's source imports it."""
    from tlstore.adapters import adk, claude_agent, langgraph, openai_agents, pydantic_ai  # noqa: F401


def load(module):
    """False for a module whose framework was not frozen. A missing module of tlstore's own raises."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        missing = error.__cause__ if isinstance(error.__cause__, ImportError) else error
        if (missing.name or "tlstore").startswith("tlstore"):
            raise
        return False
    return True


def view(path):
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
    with subprocess.Popen([sys.executable, "ui", path, "--no-open"], stdout=subprocess.PIPE, text=True) as viewer:
        try:
            url = viewer.stdout.readline().strip()
            assert b"walrus" in browser.open(url, timeout=120).read()
            assert browser.open(url + "static/style.css", timeout=120).read()
        finally:
            viewer.kill()


async def use_awaited(path):
    async with tlstore.aio.open(path) as repo:
        assert len(await repo.search("walrus")) == 1


def use(path, *modules):
    repo = tlstore.open(path)
    repo.durable("chat").commit_turn("first", [{"role": "user", "content": "walrus"}])
    asyncio.run(use_awaited(path))
    repo.backup(path + ".backup")
    tlstore.restore(path + ".backup", path + ".restored")
    view(path)
    lacking = [module for module in modules if not load(module)]
    print(f"imported {len(modules) - len(lacking)} modules; without their framework: {' '.join(lacking) or 'none'}")
    return repo, repo.acquire("chat", "run")


if __name__ == "__main__":
    if sys.argv[1:2] == ["use"]:
        left_open_at_exit = use(*sys.argv[2:])
    else:
        tlstore.cli.main()
