"""Damage copies of one store, and hold every public call to its promises: `python -m tests.stress.damage`."""

import argparse
import asyncio
import contextlib
import gc
import io
import json
import os
import random
import signal
import sys
import tempfile
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

import tlstore
import tlstore.aio
from tests.adapters.pydantic_ai.conversations import ask
from tests.faults.children import CAN_FORK
from tests.format import sample
from tests.maintenance.files import sql
from tests.messages import assistant, user
from tlstore import cli, transfer

PAGE = 4096
SECONDS = 15
KINDS = "bit", "bit", "structure", "structure", "zeroed", "cut"
ADAPTERS = "openai", "langgraph", "claude", "adk", "pydantic-ai"


def build(path):
    """A store with every table and adapter, b-trees of several pages, and a search index."""
    with tlstore.open(path, durability="process") as repo:
        sample.write_history(repo)
        sample.write_control_plane(repo)
        asyncio.run(sample.write_frameworks(repo))
        for turn in range(210):
            repo.durable("long").commit_turn(f"t{turn}", [user(f"ask {turn}"), assistant(f"reply {turn}")])
        for number in range(30):
            repo.durable(f"s{number}").append([user(f"word{number} " * 20)])
        repo.search("zebra")
        assert repo.check() == []


def damaged(raw, seed):
    """A description, and the file's bytes. `structure` aims at headers, keys and types, which are few of the bits."""
    chance, raw = random.Random(seed), bytearray(raw)
    kind, page = chance.choice(KINDS), chance.randrange(len(raw) // PAGE) * PAGE
    if kind == "zeroed":
        raw[page : page + PAGE] = bytes(PAGE)
        return f"page {page // PAGE + 1} zeroed", raw
    if kind == "cut":
        size = page + chance.choice([0, chance.randrange(PAGE)])
        return f"cut to {size} bytes", raw[:size]
    at = chance.choice([at for at in range(page, page + PAGE) if raw[at]] or [page])
    if kind == "structure" and raw[page] in (2, 5, 10, 13) and (cells := int.from_bytes(raw[page + 3 : page + 5])):
        pointer = page + (12 if raw[page] < 10 else 8) + 2 * chance.randrange(cells)
        cell = page + int.from_bytes(raw[pointer : pointer + 2])
        inside = cell + chance.randrange(chance.choice([8, 16, 44]))
        at = min(chance.choice([page + chance.randrange(12), pointer + 1, inside, inside, inside]), len(raw) - 1)
    raw[at] ^= 1 << (bit := chance.randrange(8))
    return f"bit {bit} of byte {at} flipped", raw


def transcripts(path, ids):
    """For each session that can be read, all that is stored of its messages."""
    found = {}
    with contextlib.suppress(tlstore.Error), tlstore.open(path, readonly=True) as repo:
        for id in ids or [summary.id for summary in repo.list(limit=1000)]:
            with contextlib.suppress(tlstore.Error):
                if (session := repo.load(id)) is not None:
                    found[id] = [
                        (m.position, m.id, m.created_at, m.turn_id, m._archived, m._summary, json.dumps(m.to_dict()))
                        for m in session.messages
                    ]
    return found


def command(*arguments):
    out = io.TextIOWrapper(io.BytesIO(), errors="replace")
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
        return cli.run([*map(str, arguments)])


def edit(repo, id):
    if (session := repo.load(id)) is not None and len(session.messages) > 3:
        session.messages[1] = session.messages[1].replace(content="changed")
        session.messages.insert(2, user("between"))
        del session.messages[-1]
        session.metadata["k"] = 1
        repo.save(session)
        repo.fork(id, id + "-fork", before=session.messages[3].id)
        repo.rewind(id, before=session.messages[-2].id)


def run_next(repo):
    if (run := repo.acquire_next("worker")) is not None:
        with run:
            if (session := run.load(run.id)) is not None:
                run.inbox.admit(session)
                run.loops.claim()
                run.finalize(session)


async def awaited(path):
    async with await tlstore.aio.open(path, durability="process") as repo:
        chat = await repo.durable("long")
        await asyncio.gather(chat.append([user("a")]), chat.append([user("b")]))
        for _ in range(2):
            await chat.read_messages()


async def adapters(repo, name):
    from google.adk.events import Event

    openai, graph, claude, adk = sample.frameworks(repo)
    if name == "openai":
        await openai.get_items()
        await openai.add_items([user("more")])
        await openai.pop_item()
    elif name == "langgraph":
        list(graph.get_state_history(sample.THREAD))
        graph.invoke({"messages": [("user", "more")]}, sample.THREAD)
        graph.checkpointer.copy_thread("thread", "copy")
        graph.checkpointer.prune(["thread"])
    elif name == "claude":
        await claude.load(sample.CLAUDE_KEY)
        await claude.list_session_summaries("project")
        await claude.list_subkeys(sample.CLAUDE_KEY)
        await claude.append(sample.CLAUDE_KEY, [{"type": "user", "uuid": "u2", "message": user("more")}])
    elif name == "pydantic-ai":
        await sample.read_conversations(store := sample.conversations(repo))
        if (talk := await store.load("talk")) is not None:
            talk.messages.append(ask("more"))
            await store.save(talk)
            await store.fork("talk", new_conversation_id="talk-fork")
            for tip in (await store.update("talk", title="Title")).branches:
                await store.branch("talk", from_entry=tip, expected_revision=talk.revision)
            await store.delete("talk-fork")
    else:
        await adk.list_sessions(app_name="app")
        if (session := await adk.get_session(**sample.ADK_KEY)) is not None:
            await adk.append_event(session, Event(author="user"))


def calls(repo):
    """Reads, then writes, then removals."""
    yield from (repo.stats, repo.list, repo.usage.totals, lambda: list(repo.watch(0, timeout=0)))
    yield from (partial(repo.list, where={"k": None}, order="message"), partial(repo.count, where={"k": 1}, title="t"))
    yield from (repo.questions.pending, partial(repo.usage.totals, by="day"))
    yield from (partial(repo.search, query) for query in ("zebra", "reply 7", "=>"))
    yield from (partial(repo.state.items, "app"), partial(repo.records.scan, "chat", "space"))
    yield from (partial(repo.children.outcomes, "chat"), partial(repo.loops.outcome, "child", "op-1"))
    for id in ("chat", "long", "child"):
        yield from (partial(call, id) for call in (repo.inbox.pending, repo.questions.pending, repo.usage.records))
        yield lambda id=id: (session := repo.load(id)) and session.to_dict()
        yield lambda id=id: [repo.durable(id).read_messages(limit) for limit in (5, None)]
        yield lambda id=id: (repo.durable(id).transcript(), repo.durable(id).drafts(), repo.durable(id).get_turn("t1"))
        yield lambda id=id: repo.durable(id).commit_turn("t2", [user("again")])
        yield lambda id=id: repo.durable(id).commit_turn("new", [user("new"), assistant("long " * 1000)])
        yield lambda id=id: repo.durable(id).pop()
        yield from (partial(edit, repo, id), partial(repo.rename, id, "Title"), partial(repo.tasks.set, id, [], 9))
        yield from (partial(repo.inbox.deliver, id, user("input")), partial(repo.usage.append, id, {"tokens": 1}))
    yield from (partial(repo.questions.answer, "chat", "pending", 1), partial(repo.questions.claim, "chat", "answered"))
    yield from (partial(repo.permissions.set_mode, "chat", "ask"), partial(repo.children.finish, "child", "completed"))
    yield from (partial(run_next, repo), lambda: asyncio.run(awaited(repo.path)))
    yield from (lambda name=name: asyncio.run(adapters(repo, name)) for name in ADAPTERS)
    yield from (partial(repo.search, "new"), partial(repo.scrub, "zebra"), partial(repo.delete, "chat"))
    yield from (partial(repo.prune, keep_last=34), partial(repo.check, rebuild_index=True))


def _copy_faults(what, copy, lost, original, intact):
    """What is wrong with a store that was made from a damaged one."""
    with tlstore.open(copy) as repo:
        if problems := repo.check():
            yield f"the result of {what} is unsound: {problems[0]}"
    saved = transcripts(copy, None)
    for id, rows in saved.items():
        if id in original and not set(rows) <= set(original[id]):
            yield f"{what} changed a message of {id!r}"
    for id in intact:
        # A bit that flips in a checksum cannot be told from one in its message.
        missing = [row for row in original[id] if row not in saved.get(id, ())] if saved.get(id) != original[id] else []
        if id not in saved or missing[1:] or any(f"{row[1]!r} does not match" not in str(lost) for row in missing):
            yield f"{what} lost part of {id!r}, which can be read"
    if not lost and saved != original:
        yield f"{what} lost something and named nothing"


def examine(folder, raw, original, counts):
    """Yields each broken promise."""
    path = folder / "store.db"
    path.write_bytes(raw)

    def attempt(call):
        try:
            return call()
        except tlstore.Error:
            return None

    seen = transcripts(path, original)
    intact = [id for id in seen if seen[id] == original[id]]
    counts["with a changed or unreadable message"] += seen != original
    if (recovered := attempt(partial(transfer.recover, path, folder / "new.db"))) is not None:
        counts["recovered"] += 1
        counts["recovered with every message"] += recovered.messages == sum(map(len, original.values()))
        yield from _copy_faults("recover", folder / "new.db", recovered.lost, original, intact)
    elif len(raw) > 2 * PAGE:
        yield "recover refused"
    if path.read_bytes() != raw:
        yield "recover changed the file"
    if raw:
        for words in (["ls"], ["show", "chat"], ["show", "long"], ["stats"], ["usage"], ["export", "chat"]):
            command(words[0], path, *words[1:])
    if not raw or (repo := attempt(partial(tlstore.open, path, durability="process", timeout=2))) is None:
        counts["refused by open"] += 1
        return
    with contextlib.suppress(tlstore.Error), repo:
        problems = attempt(repo.check)
        counts["reported by check"] += bool(problems)
        if problems is None or (not problems and seen != original):
            yield "check failed, or missed a changed message"
        if not problems and recovered is not None and recovered.lost:
            yield f"recover lost what check finds sound: {recovered.lost[0]}"
        attempt(partial(repo.backup, folder / "backup.db"))
        if (folder / "backup.db").exists():
            yield from _copy_faults("backup", folder / "backup.db", [], original, intact)
        if (exported := attempt(partial(transfer.export, repo, folder / "out.jsonl"))) is None:
            yield "export failed"
        else:
            with tlstore.open(folder / "imported.db", durability="process") as target:
                if (imported := transfer.import_paths(target, folder / "out.jsonl")).problems:
                    yield f"the export does not import: {imported.left_out[0]}"
            yield from _copy_faults("export", folder / "imported.db", exported.damaged, original, intact)
        for call in calls(repo):
            attempt(call)


def _in_child(raw, original):
    """Faults and counts. An exception that is not tlstore's, a hang and a crash are faults too."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        if not (pid := os.fork()):
            faults, counts = [], Counter()
            try:
                signal.signal(signal.SIGVTALRM, signal.default_int_handler)
                signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(10 * SECONDS)
                for fault in examine(Path(folder), raw, original, counts):
                    faults.append(fault)
            except BaseException:
                faults.append(traceback.format_exc(-6))
            finally:
                report.write_text(json.dumps([faults, counts]))
                os._exit(0)
        status = os.waitpid(pid, 0)[1]
        return json.loads(report.read_text()) if not status else ([f"the process ended with status {status}"], {})


def _in_this_process(raw, original):
    """Where there is no fork. An exception or a crash then ends the whole run."""
    with tempfile.TemporaryDirectory() as folder:
        return list(examine(Path(folder), raw, original, counts := Counter())), counts


def run(seeds, source=None):
    """Each fault with its seed, and counts of how the files fared. `source` is a store that `build` has made."""
    with tempfile.TemporaryDirectory() as folder:
        if source is None:
            build(source := Path(folder, "sound.db"))
        raw, original = Path(source).read_bytes(), transcripts(source, None)
        assert len(original) == sql(source, "SELECT count(*) FROM sessions")[0][0]
    faults, counts = [], Counter()
    for seed in seeds:
        how, changed = damaged(raw, seed)
        found, met = (_in_child if CAN_FORK else _in_this_process)(changed, original)
        faults += [f"seed {seed}, {how}: {fault}" for fault in found]
        counts.update(met, files=1)
    return faults, counts


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stress.damage", description=__doc__)
    parser.add_argument("files", type=int, nargs="?", default=2000)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first file")
    parser.add_argument("--keep", type=Path, help="keep the sound store here, whose ids and times a rerun needs")
    options = parser.parse_args()
    if options.keep and not options.keep.exists():
        build(options.keep)
    with tlstore.open(":memory:") as repo:
        sample.frameworks(repo)  # Imported once, and not in each child.
        sample.conversations(repo)
    gc.freeze()
    faults, counts = run(range(options.first, options.first + options.files), options.keep)
    print(*faults, *(f"{name}: {count:,}" for name, count in counts.items()), f"faults: {len(faults):,}", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
