import asyncio
import random
import threading
import time
from contextvars import ContextVar
from types import SimpleNamespace

import pytest
from agents import Agent, Runner, SessionSettings, SQLiteSession, function_tool
from agents.extensions.memory.encrypt_session import EncryptedSession
from agents.memory import OpenAIResponsesCompactionSession, Session
from agents.testing import ScriptedModel, assistant_message, function_call
from cryptography.fernet import Fernet, InvalidToken

import tlstore
from tests.adapters.running import call_in_new_process, cancel_while_waiting, on_asyncio, result_in_new_process
from tests.killing import KILLED, die
from tlstore.adapters.openai_agents import TLStoreSession
from tlstore.aio import dispatch
from tlstore.storage.tables import messages
from tlstore.storage.tables.editor import Editor

COMPACTED = [{"role": "user", "content": "kept"}, {"type": "compaction", "encrypted_content": "gist"}]


def said(*texts):
    return [{"role": "user", "content": text} for text in texts]


def everything(repo, id):
    return [(message.to_dict(), message.archived) for message in repo.durable(id).messages()]


def compacting(session, during=None, **options):
    async def compact(**request):
        if during is not None:
            await during()
        return SimpleNamespace(output=[dict(item) for item in COMPACTED], usage=None)

    client = SimpleNamespace(responses=SimpleNamespace(compact=compact))
    return OpenAIResponsesCompactionSession(
        session.session_id, session, client=client, compaction_mode="input", **options
    )


async def compact_after_a_run(session, during=None):
    wrapper = compacting(session, during, should_trigger_compaction=lambda _: True)
    await Runner.run(Agent(name="a", model=ScriptedModel([[assistant_message("reply")]])), "ask", session=wrapper)


def random_item(rng):
    call = f"call_{rng.randrange(3)}"
    return rng.choice(
        [
            {"role": "user", "content": rng.choice(["same", "nul\0", "\ud800", "漢字", "x" * 9000])},
            {"id": "repeated", "type": "message", "role": "assistant", "content": []},
            {"type": "function_call", "call_id": call, "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": call, "output": ""},
            {"z": 2**70, "a": [1.0, True, None]},
        ]
    )


@pytest.mark.parametrize("seed", range(6))
@on_asyncio
async def test_random_operations_match_sqlite_session(path, seed):
    rng = random.Random(seed)
    settings = {id: SessionSettings(limit=limit) for id, limit in (("a", None), ("a/b", 3))}
    theirs = {id: SQLiteSession(id, session_settings=settings[id]) for id in settings}
    for _ in range(200):
        id = rng.choice(list(settings))
        items = [random_item(rng) for _ in range(rng.randrange(5))]
        limit, window, start = rng.choice([None, None, -1, 0, 1, 4, 999]), rng.randrange(1, 8), rng.randrange(4)
        (action,) = rng.choices(["add", "get", "pop", "clear", "compact"], [10, 6, 4, 1, 2])
        results = []
        for session in (theirs[id], TLStoreSession(id, path, settings[id])):
            if action == "add":
                result = await session.add_items(items)
            elif action == "pop":
                result = await session.pop_item()
            elif action == "clear":
                result = await session.clear_session()
            elif action == "compact":
                snapshot = await session._get_compaction_snapshot(window)
                result = snapshot.items, snapshot.complete, await snapshot.replace_suffix(start, items)
            else:
                result = await session.get_items(999)
            results.append(repr((result, await session.get_items(limit))))
        assert results[0] == results[1]
    for session in theirs.values():
        session.close()


@function_tool
def weather(city: str) -> str:
    return f"drizzle in {city}"


async def first_run(session):
    model = ScriptedModel([[function_call("weather", {"city": "Oslo"}, call_id="c1")], [assistant_message("Wet.")]])
    await Runner.run(Agent(name="a", model=model, tools=[weather]), "Weather?", session=session)


async def second_run(session):
    model = ScriptedModel([[assistant_message("Yes.")]])
    await Runner.run(Agent(name="a", model=model, tools=[weather]), "Umbrella?", session=session)
    return model.calls[0].input


async def resume(path):
    return await second_run(TLStoreSession("chat", path))


@on_asyncio
async def test_a_run_with_a_tool_call_resumes_in_a_new_process(repo, path):
    session, reference = TLStoreSession("chat", repo), SQLiteSession("chat")
    assert isinstance(session, Session)
    await first_run(session)
    await first_run(reference)
    assert result_in_new_process(resume, path) == await second_run(reference)
    assert await session.get_items() == await reference.get_items()
    reference.close()
    transcript = repo.durable("chat").transcript()
    assert [entry.role for entry in transcript] == ["user", "assistant", "tool", "assistant", "user", "assistant"]
    assert transcript[2].content == "drizzle in Oslo"


@on_asyncio
async def test_only_adding_creates_the_session(repo):
    session = TLStoreSession("chat", repo)
    assert await session.get_items() == []
    assert await session.pop_item() is None
    await session.clear_session()
    await session.add_items([])
    assert repo.list() == []


@on_asyncio
async def test_a_negative_limit_gives_every_item_as_in_sqlite_session(repo):
    for session in (SQLiteSession("chat"), TLStoreSession("chat", repo)):
        await session.add_items(said("a"))
        assert await session.get_items(-1) == await session.get_items(-5) == said("a")


@on_asyncio
async def test_changing_returned_items_changes_nothing_stored(repo):
    session = TLStoreSession("chat", repo)
    await session.add_items(said("a", "b"))
    for limit in (None, 1):
        (await session.get_items(limit))[-1]["content"] = "changed"
    assert await session.get_items() == said("a", "b")


@on_asyncio
async def test_the_cached_history_is_what_is_on_the_disk(path):
    policy, thought = tlstore.PersistencePolicy(keep_reasoning=False), {"type": "reasoning", "summary": []}
    with tlstore.open(path, policy=policy) as repo, tlstore.open(path, cache_bytes=0) as other:
        session, items = TLStoreSession("chat", repo), [*said("a"), thought, *said("b"), thought]
        for step in range(4):
            await asyncio.gather(session.add_items(items), session.add_items([thought]), session.add_items(items))
            items[0]["content"] += "!"
            if step == 2:
                other.durable("chat").append(said("foreign"))
                await session.add_items(said("c"))
            await session.pop_item()
            assert await session.get_items() == other.durable("chat").read_messages(repair=False)
        assert len(await session.get_items()) == 14


@on_asyncio
async def test_a_batch_with_one_bad_item_stores_nothing(repo):
    session = TLStoreSession("chat", repo)
    with pytest.raises(tlstore.InvalidInput, match=r"messages\[1\]"):
        await session.add_items([*said("a"), {"content": b"bytes"}])
    assert await session.get_items() == []


@on_asyncio
async def test_concurrent_batches_stay_whole_and_in_call_order(path):
    batches = [said(f"{n}a", f"{n}b") for n in range(64)]
    await asyncio.gather(*(TLStoreSession("chat", path).add_items(batch) for batch in batches))
    assert await TLStoreSession("chat", path).get_items() == [item for batch in batches for item in batch]


@on_asyncio
async def test_a_cancelled_write_settles_before_the_cancellation_is_raised(repo):
    session = TLStoreSession("chat", repo)
    assert (await cancel_while_waiting(repo, session.add_items(said("a", "b")))).cancelled()
    assert repo.durable("chat").read_messages() == said("a", "b")
    assert (await cancel_while_waiting(repo, session.pop_item())).cancelled()
    assert repo.durable("chat").read_messages() == said("a")


@on_asyncio
async def test_a_cancellation_wins_over_the_failure_of_its_write(repo):
    repo.create("chat")
    with repo.acquire("chat", "other"):
        assert (await cancel_while_waiting(repo, TLStoreSession("chat", repo).add_items(said("a")))).cancelled()


@on_asyncio
async def test_compaction_archives_the_originals_and_rewind_restores_them(repo):
    session = TLStoreSession("chat", repo)
    await session.add_items(said("a", "b"))
    await compacting(session).run_compaction({"force": True})
    assert await session.get_items() == COMPACTED
    assert everything(repo, "chat") == [(item, True) for item in said("a", "b")] + [(item, False) for item in COMPACTED]
    assert repo.load("chat").context_epoch == 1
    repo.rewind("chat", before=repo.durable("chat").messages()[2].id)
    assert await session.get_items() == said("a", "b")


@on_asyncio
async def test_automatic_compaction_archives_the_run(repo):
    session = TLStoreSession("chat", repo)
    await compact_after_a_run(session)
    assert await session.get_items() == COMPACTED
    assert [archived for _, archived in everything(repo, "chat")] == [True, True, False, False]


@on_asyncio
async def test_automatic_compaction_yields_to_a_write_that_came_meanwhile(repo):
    session = TLStoreSession("chat", repo)
    await compact_after_a_run(session, during=lambda: TLStoreSession("chat", repo).add_items(said("meanwhile")))
    items = await session.get_items()
    assert (len(items), items[-1:]) == (3, said("meanwhile"))


@on_asyncio
async def test_clearing_removes_archived_items_and_keeps_the_title(repo):
    session = TLStoreSession("chat", repo)
    await session.add_items(said("a"))
    await compacting(session).run_compaction({"force": True})
    repo.rename("chat", "Trip")
    await session.clear_session()
    assert (everything(repo, "chat"), repo.load("chat").title) == ([], "Trip")


async def die_while_compacting(path, mode):
    append = Editor.append

    def die_before_the_output(editor, entries, *rest):
        if any(body in COMPACTED for _, body, _ in entries):
            die()
        return append(editor, entries, *rest)

    def die_after_archiving(*arguments):
        archive(*arguments)
        die()

    session = TLStoreSession("chat", path)
    if mode == "manual":
        Editor.append = die_before_the_output
        await compacting(session).run_compaction({"force": True})
    else:
        archive, Editor.archive = Editor.archive, die_after_archiving
        await compact_after_a_run(session)


@pytest.mark.parametrize(("mode", "length"), [("manual", 20), ("automatic", 22)])
@on_asyncio
async def test_a_kill_during_compaction_loses_nothing(repo, path, mode, length):
    session, history = TLStoreSession("chat", repo), said(*map(str, range(20)))
    await session.add_items(history)
    child = call_in_new_process(die_while_compacting, path, mode)
    assert child.returncode == KILLED, child.stderr
    items = await session.get_items()
    assert (items[:20], len(items)) == (history, length)


@on_asyncio
async def test_compaction_does_not_bypass_a_subclass(repo):
    class Stamping(TLStoreSession):
        async def add_items(self, items):
            await super().add_items([{**item, "stamp": 1} for item in items])

    session = Stamping("chat", repo)
    await session.add_items(said("a"))
    await compacting(session).run_compaction({"force": True})
    assert await session.get_items() == [{**item, "stamp": 1} for item in COMPACTED]


@on_asyncio
async def test_an_encrypted_session_leaves_no_plain_text(repo, path):
    session = EncryptedSession("chat", TLStoreSession("chat", repo), Fernet.generate_key().decode())
    await first_run(session)
    assert "drizzle in Oslo" in repr(await second_run(session))
    assert len(repo.durable("chat").transcript()) == 6
    assert not any(b"drizzle" in file.read_bytes() for file in path.parent.glob("store.db*"))


@on_asyncio
async def test_compaction_inside_encryption_archives_ciphertext(repo):
    session = EncryptedSession("chat", compacting(TLStoreSession("chat", repo)), "key")
    await session.add_items(said("a"))
    await session.run_compaction({"force": True})
    assert await session.get_items() == COMPACTED
    stored = [("payload" in body, archived) for body, archived in everything(repo, "chat")]
    assert stored == [(True, True), (True, False), (True, False)]


@on_asyncio
async def test_popping_with_the_wrong_key_destroys_nothing(repo):
    right, wrong = (EncryptedSession("chat", TLStoreSession("chat", repo), key) for key in ("right", "wrong"))
    await right.add_items(said("a"))
    with pytest.raises(InvalidToken):
        await wrong.pop_item()
    assert [await right.pop_item(), await right.pop_item()] == [*said("a"), None]


@on_asyncio
async def test_compaction_reclaims_expired_ciphertext_archived_or_not(repo):
    plain = TLStoreSession("chat", repo)
    session = EncryptedSession("chat", plain, "key", ttl=600)
    token = session.cipher.encrypt_at_time(b"{}", int(time.time()) - 1000).decode()
    expired = [{**session._wrap({}), "payload": token}]
    await plain.add_items(expired)
    await plain._atomic_replace_items(expired)
    await session.add_items(said("kept", "replaced"))
    assert await (await session._get_compaction_snapshot(1)).replace_suffix(0, said("gist"))
    assert await session.get_items() == said("kept", "gist")
    assert [archived for _, archived in everything(repo, "chat")] == [False, True, False]


@on_asyncio
async def test_popping_an_open_call_ends_its_question(repo):
    session = TLStoreSession("chat", repo)
    await session.add_items([*said("go"), {"type": "function_call", "call_id": "c", "name": "rm", "arguments": "{}"}])
    repo.questions.ask("chat", "q", "May I?", call_id="c")
    await session.pop_item()
    assert not repo.load("chat").questions


@pytest.mark.parametrize("length", [0, 5, 100, 3000])
@pytest.mark.parametrize("limit", [None, 0, 3, 50])
@on_asyncio
async def test_a_first_read_gives_the_same_items_whichever_connection_serves_it(path, length, limit):
    items = said(*map(str, range(length)))
    with tlstore.open(path) as writer, tlstore.open(path) as reader:
        await TLStoreSession("s", writer).add_items(items)
        session = TLStoreSession("s", reader)
        for _ in range(2):
            assert await session.get_items(limit) == (items if limit is None else items[max(0, len(items) - limit) :])
            items = [*items[:-1], *said("again")]
            await TLStoreSession("s", writer).pop_item()
            await TLStoreSession("s", writer).add_items(items[-1:])


@pytest.mark.parametrize(
    ("count", "size", "on_loop", "connects"),
    [(5, 10, True, False), (100, 10, False, False), (1, 100_000, False, False), (1, 2_000_000, False, True)],
)
@on_asyncio
async def test_only_a_short_first_read_uses_the_loop_or_the_writer(repo, monkeypatch, count, size, on_loop, connects):
    session, items, threads, between = TLStoreSession("s", repo), said(*["x" * size] * count), set(), messages.between
    await session.add_items(items)

    def watched(*arguments, **options):
        threads.add(threading.get_ident())
        return between(*arguments, **options)

    monkeypatch.setattr(messages, "between", watched)
    assert await session.get_items() == items
    assert (threads == {threading.get_ident()}, repo._access.database.has_reader) == (on_loop, connects)


@on_asyncio
async def test_closing_a_file_after_each_request_piles_up_no_threads(path, monkeypatch):
    monkeypatch.setattr(dispatch, "IDLE_SECONDS", 30)
    before = set(threading.enumerate())
    for number in range(30):
        session = TLStoreSession("s", path)
        await session.add_items(said(*"x" * 40))
        assert len(await session.get_items()) == 40 * (number + 1)
        session.close()
    assert len(set(threading.enumerate()) - before) < 10
    dispatch._spare_reads.pop().stop()


@on_asyncio
async def test_a_task_keeps_its_context_and_lets_others_run_between_writes_and_reads(repo):
    session, variable = TLStoreSession("s", repo), ContextVar("request")
    variable.set("mine")
    await session.add_items(said("a"))
    assert variable.get() == "mine"
    rival = asyncio.create_task(asyncio.sleep(0))
    for _ in range(3):
        await session.get_items()
    assert rival.done()
