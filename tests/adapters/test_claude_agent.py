import asyncio
import itertools
import json
import os
import random
import sys
from pathlib import Path

import anyio
import claude_agent_sdk as sdk
import pytest
from claude_agent_sdk.testing import run_session_store_conformance

import tlstore
from tests.adapters.running import on_asyncio, result_in_new_process, write_lock_held
from tests.systems import BACKENDS, needs_trio
from tlstore.adapters.claude_agent import TLStoreSessionStore

KEY = {"project_key": "p", "session_id": "s"}
ID = "claude/p/s"
SESSION = "11111111-1111-4111-8111-111111111111"

on_both_backends = pytest.mark.parametrize("backend", BACKENDS)


def prompt(uuid, text="hello", **fields):
    return {"type": "user", "uuid": uuid, "message": {"role": "user", "content": text}, **fields}


async def summary(store):
    (only,) = await store.list_session_summaries("p")
    return only["data"]


@on_both_backends
def test_the_conformance_suite_passes_with_every_optional_method(tmp_path, backend):
    for name in ("list_sessions", "list_session_summaries", "delete", "list_subkeys"):
        assert name in vars(TLStoreSessionStore)
    paths = (tmp_path / f"{number}.db" for number in itertools.count())
    anyio.run(run_session_store_conformance, lambda: TLStoreSessionStore(next(paths)), backend=backend)


def random_entry(rng, uuid):
    return rng.choice(
        [
            prompt(uuid, rng.choice(["hi", "漢字\0", "<command-name>/x</command-name>"]), cwd=rng.choice("ab")),
            {"type": "assistant", "uuid": uuid, "timestamp": f"2026-01-0{rng.randrange(1, 9)}T00:00:00Z"},
            {"type": "custom-title", "customTitle": rng.choice(["", "One", "Two"])},
            {"type": "ai-title", "aiTitle": rng.choice(["Three", "Four"])},
            {"type": "tag", "tag": rng.choice(["", "red"])},
        ]
    )


async def observe(store, key):
    main = {name: key[name] for name in KEY}
    summaries = await store.list_session_summaries(key["project_key"])
    return (
        await store.load(key),
        sorted(await store.list_subkeys(main)),
        sorted(entry["session_id"] for entry in await store.list_sessions(key["project_key"])),
        {entry["session_id"]: entry["data"] for entry in summaries},
    )


@pytest.mark.parametrize("seed", range(5))
@on_asyncio
async def test_random_operations_match_the_in_memory_store(repo, seed):
    rng, uuids = random.Random(seed), map(str, itertools.count())
    ours, theirs = TLStoreSessionStore(repo), sdk.InMemorySessionStore()
    for _ in range(120):
        key = {"project_key": rng.choice(["p", "pp"]), "session_id": rng.choice(["s", "s%"])}
        if rng.random() < 0.35:
            key["subpath"] = rng.choice(["subagents/a", "subagents/a/b"])
        entries = [random_entry(rng, next(uuids)) for _ in range(rng.randrange(1, 4))]
        delete = rng.random() < 0.12
        for store in (ours, theirs):
            await (store.delete(key) if delete else store.append(key, entries))
        assert await observe(ours, key) == await observe(theirs, key)


@on_asyncio
async def test_overlapping_batches_store_each_uuid_once(repo):
    store, marker = TLStoreSessionStore(repo), {"type": "mode"}
    a, b, c = prompt("a", gitBranch="old"), prompt("b", gitBranch="new"), prompt("é" * 2000)
    await store.append(KEY, [a, marker, b, b])
    await store.append(KEY, [a, marker, c])
    await asyncio.gather(*(store.append(KEY, [c, a]) for _ in range(5)))
    assert await store.load(KEY) == [a, marker, b, marker, c]
    assert (await summary(store))["git_branch"] == "new"


@on_both_backends
def test_waiting_appends_land_in_call_order_even_if_cancelled(repo, backend):
    store, entries = TLStoreSessionStore(repo), [prompt(str(number)) for number in range(30)]

    async def main():
        waiting = iter(entries)

        async def append_next():
            await store.append(KEY, [next(waiting)])

        async with anyio.create_task_group() as group:
            with write_lock_held(repo):
                for _ in entries:
                    group.start_soon(append_next)
                await anyio.wait_all_tasks_blocked()
                group.cancel_scope.cancel()
        await store.append(KEY, [prompt("last")])
        assert await store.load(KEY) == [*entries, prompt("last")]

    anyio.run(main, backend=backend)


@needs_trio
def test_errors_reach_the_caller_under_trio(repo):
    repo.create(ID)
    with repo.acquire(ID, "other"), pytest.raises(tlstore.SessionBusy):
        anyio.run(TLStoreSessionStore(repo).append, KEY, [prompt("a")], backend="trio")


@on_asyncio
async def test_a_run_on_a_transcript_writes_its_subagents_where_leases_are_required(path):
    subagent = {**KEY, "subpath": "subagents/a"}
    with tlstore.open(path, require_lease=True) as repo:
        repo.create(ID)
        with repo.acquire(ID, "run") as run:
            store = TLStoreSessionStore(run)
            await store.append(subagent, [prompt("a")])
            for writer, key in ((TLStoreSessionStore(repo), subagent), (store, {**subagent, "session_id": "other"})):
                with pytest.raises(tlstore.SessionBusy):
                    await writer.append(key, [prompt("b")])
            with repo.acquire(f"{ID}/subagents%2Fa", "rival"), pytest.raises(tlstore.SessionBusy):
                await store.append(subagent, [prompt("b")])
        with pytest.raises(tlstore.Fenced):
            await store.append(subagent, [prompt("b")])
        assert await TLStoreSessionStore(repo).load(subagent) == [prompt("a")]


@on_asyncio
async def test_different_claude_keys_never_share_a_session(repo):
    store, parts = TLStoreSessionStore(repo), ["a", "a/a", "/", "%2F", "%", "", "a\0", "漢"]
    keys = [{"project_key": p, "session_id": s} for p in parts for s in parts]
    keys += [{"project_key": "a", "session_id": s, "subpath": sub} for s in parts for sub in parts if sub]
    await asyncio.gather(*(store.append(key, [{"type": "x", "key": key}]) for key in keys))
    for key in keys:
        assert await store.load(key) == [{"type": "x", "key": key}]
    for part in parts:
        assert sorted(entry["session_id"] for entry in await store.list_sessions(part)) == sorted(parts)
        assert await store.list_subkeys({"project_key": "a", "session_id": part}) == [sub for sub in parts if sub]


@on_asyncio
async def test_the_title_comes_from_the_transcripts_best_title_entry(repo):
    store, titles = TLStoreSessionStore(repo), []
    for entry in (
        prompt("a", "First words"),
        {"type": "ai-title", "aiTitle": "Generated"},
        {"type": "custom-title", "customTitle": "Chosen"},
        {"type": "ai-title", "aiTitle": "Later"},
    ):
        await store.append(KEY, [entry])
        titles.append(repo.list()[0].title)
    assert titles == ["First words", "Generated", "Chosen", "Chosen"]
    repo.rename(ID, "Mine")
    await store.append(KEY, [prompt("b")])
    assert repo.list()[0].title == "Mine"


@on_asyncio
async def test_the_summary_forgets_what_a_rewind_removed(repo):
    store = TLStoreSessionStore(repo)
    await store.append(KEY, [prompt("a", gitBranch="kept"), prompt("b", gitBranch="removed")])
    repo.rewind(ID, before="b")
    assert (await summary(store))["git_branch"] == "kept"
    await store.append(KEY, [prompt("b", gitBranch="removed"), prompt("c")])
    assert (await summary(store))["git_branch"] == "kept"


async def run_scripted_cli(path, folder, resume=None):
    """One turn through the SDK. Returns the entries that the CLI was started with."""
    cli = Path(folder, "cli")
    cli.write_text(f"#!{sys.executable}\n{Path(__file__).with_name('scripted_cli.py').read_text()}")
    cli.chmod(0o700)
    env = {
        "CLAUDE_CONFIG_DIR": str(Path(folder, "config")),
        "PROJECT_KEY": sdk.project_key_for_directory(folder),
        # With a key, the SDK leaves the login of whoever runs the test alone.
        "ANTHROPIC_API_KEY": "unused",
    }
    store = TLStoreSessionStore(path)
    options = sdk.ClaudeAgentOptions(cli_path=cli, cwd=folder, env=env, session_store=store, resume=resume)
    (result,) = [message async for message in sdk.query(prompt="Weather?", options=options)]
    return json.loads(result.result)


@pytest.mark.skipif(os.name != "posix", reason="the scripted CLI needs a shebang")
@on_both_backends
def test_a_run_with_a_tool_call_resumes_in_a_new_process(repo, path, tmp_path, monkeypatch, backend):
    monkeypatch.setenv("CLAUDE_AGENT_SDK_SKIP_VERSION_CHECK", "1")
    store, folder = TLStoreSessionStore(repo), str(tmp_path)
    key = {"project_key": sdk.project_key_for_directory(folder), "session_id": SESSION}
    assert anyio.run(run_scripted_cli, path, folder, backend=backend) == {"main": [], "subagent": []}
    first = anyio.run(store.load, key)
    assert len(first) == 4
    assert result_in_new_process(run_scripted_cli, path, folder, SESSION) == {"main": first, "subagent": first[:1]}
    assert len(anyio.run(sdk.get_session_messages_from_store, store, SESSION, folder)) == 8
    assert [info.summary for info in anyio.run(sdk.list_sessions_from_store, store, folder)] == ["Weather?"]
    (main,) = repo.list(parent_id=None)
    transcript = repo.durable(main.id).transcript()
    assert [entry.role for entry in transcript[:4]] == ["user", "assistant", "tool", "assistant"]
    assert len(repo.delete(main.id).ids) == 2
