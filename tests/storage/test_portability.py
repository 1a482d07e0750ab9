"""What can be told on Linux about the other systems."""

import os

import pytest

WITHOUT_UNIX = """
    import asyncio, ctypes, importlib, multiprocessing.connection, os, pkgutil, signal, subprocess, sys, tempfile, time
    from types import SimpleNamespace
    # The dependencies come first: their builds for this system are entitled to it.
    import apsw, click, msgspec, rich.console, rich.progress

    for name in ("fcntl", "resource", "pwd", "grp", "termios", "tty", "pty", "posix", "syslog"):
        sys.modules[name] = None
    for name in (
        "fork register_at_fork getuid geteuid getgid fchmod fchown chown fdatasync pread pwrite uname statvfs "
        "getpgid killpg setsid posix_fallocate O_CLOEXEC O_NOFOLLOW O_DIRECTORY O_NONBLOCK"
    ).split():
        vars(os).pop(name, None)
    for name in "SIGPIPE SIGKILL SIGSTOP SIGHUP SIGALRM alarm setitimer pthread_sigmask".split():
        vars(signal).pop(name, None)
    asyncio.new_event_loop().close()  # Python 3.14 would otherwise choose Windows' loop, on first use.
    sys.platform = "win32"

    def unbiased_interrupt_time(pointer):
        pointer._obj.value = time.monotonic_ns() // 100

    ctypes.windll = SimpleNamespace(kernel32=SimpleNamespace(QueryUnbiasedInterruptTime=unbiased_interrupt_time))

    sys.modules["tlstore.storage.engine.windows"] = SimpleNamespace(
        create_private=lambda path: open(path, "x").close(), copy_access=lambda *_: None, flush=lambda _: None
    )

    import tlstore, tlstore.aio, tlstore.cli

    for package in ("langgraph", "pydantic_ai"):
        sys.modules[f"tlstore.adapters.{package}"] = None
    others = "adapters.", "transfer.foreign.adk", "transfer.foreign.langgraph", "ui.", "_pyinstaller.", "__main__"
    others = tuple(f"tlstore.{name}" for name in others)  # These import libraries that would see through this.
    for module in pkgutil.walk_packages(tlstore.__path__, "tlstore."):
        if not module.name.startswith(others):
            importlib.import_module(module.name)

    path = sys.argv[1]

    async def use():
        async with tlstore.aio.open(path) as repo:
            chat = await repo.durable("a")
            async with repo.acquire("a", "run") as run:
                await (await run.durable("a")).commit_turn("t", [{"role": "user", "content": "walrus"}])
                assert await repo.acquire_next("worker", wait=0.05) is None
            assert len(await chat.read_messages()) == len(await repo.search("walrus")) == 1

    asyncio.run(use())
    for command, *rest in (
        ["ls"], ["show", "a"], ["stats"], ["backup", path + ".copy"], ["export", "-o", path + ".jsonl"],
        ["scrub", "--yes"], ["rm", "a", "--yes"], ["import", path + ".jsonl"], ["check"],
    ):
        sys.argv[1:] = command, path, *rest
        try:
            tlstore.cli.main()
        except SystemExit as end:
            assert not end.code, command
    print("finished")
"""


@pytest.mark.skipif(os.name == "nt", reason="imitates Windows")
def test_the_package_works_without_what_only_unix_has(path, spawn):
    assert spawn(WITHOUT_UNIX, path).stdout.read().endswith("finished\n")
