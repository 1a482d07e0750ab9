"""Importing the file of the OpenAI Agents SDK's `SQLiteSession`."""

import contextlib

import pytest
from agents import SQLiteSession

import tlstore
from tests.adapters.running import on_asyncio
from tests.transfer.databases import damage_page_with, run_sql
from tests.transfer.samples import problems, user
from tlstore.adapters.openai_agents import TLStoreSession
from tlstore.transfer import import_paths


@pytest.fixture
def old(tmp_path):
    return tmp_path / "old.db"


async def say(old, id, *texts, **tables):
    with contextlib.closing(SQLiteSession(id, old, **tables)) as session:
        await session.add_items([user(text) for text in texts])


async def resumed(repo, id):
    return [item["content"][:3] for item in await TLStoreSession(id, repo).get_items()]


@on_asyncio
async def test_a_number_names_the_same_session_after_the_switch(repo, old):
    await say(old, -100123, "a")
    import_paths(repo, old)
    await TLStoreSession(-100123, repo).add_items([user("b")])
    assert await resumed(repo, "-100123") == ["a", "b"]


@on_asyncio
async def test_a_damaged_page_costs_only_its_rows(repo, old):
    await say(old, "s", *(f"<{text}>" + "x" * 3000 for text in "abc"))
    await say(old, "t", "<d>")
    damage_page_with(old, b"<b>xxx")
    assert [row for row, _ in problems(import_paths(repo, old))] == [2]
    assert (await resumed(repo, "s"), await resumed(repo, "t")) == (["<a>", "<c>"], ["<d>"])


@on_asyncio
async def test_a_damaged_page_of_sessions_costs_no_message(repo, old):
    await say(old, "mine", "a")
    damage_page_with(old, b"mine2")
    ((row, reason),) = problems(import_paths(repo, old))
    assert (row, await resumed(repo, "mine")) == (1, ["a"]) and "start time" in reason


@on_asyncio
async def test_a_damaged_id_costs_only_its_session(repo, old):
    for id in "abc":
        await say(old, id, id)
    run_sql(old, "UPDATE agent_messages SET session_id = CAST(x'62ff' AS TEXT) WHERE id = 2")
    assert import_paths(repo, old).problems == 1
    assert await resumed(repo, "c") == ["c"]


@on_asyncio
async def test_a_mended_row_is_not_put_after_those_that_followed_it(repo, old):
    await say(old, "s", *"abc")
    ((sound,),) = run_sql(old, "SELECT message_data FROM agent_messages WHERE id = 2")
    for data, reason in [("{", "JSON"), ("{", "JSON"), (sound, "without row 2")]:
        run_sql(old, "UPDATE agent_messages SET message_data = ? WHERE id = 2", data)
        ((_, reported),) = problems(import_paths(repo, old))
        assert reason in reported and await resumed(repo, "s") == ["a", "c"]


@pytest.mark.parametrize("change", ["add_items", "pop_item", "clear_session"])
@on_asyncio
async def test_a_conversation_that_went_on_in_both_places_is_not_mixed(repo, old, change):
    await say(old, "s", "a", "b")
    import_paths(repo, old)
    await getattr(TLStoreSession("s", repo), change)(*[[user("new")]] * (change == "add_items"))
    kept = await resumed(repo, "s")
    assert problems(import_paths(repo, old)) == []
    await say(old, "s", "old")
    ((_, reason),) = problems(import_paths(repo, old))
    assert "has changed since it was imported" in reason and await resumed(repo, "s") == kept


@on_asyncio
async def test_a_row_that_the_policy_drops_does_not_stop_a_repeat(path, old):
    with contextlib.closing(SQLiteSession("s", old)) as session:
        await session.add_items([user("a"), {"type": "reasoning", "id": "rs_1", "summary": []}])
    with tlstore.open(path, policy=tlstore.PersistencePolicy(keep_reasoning=False)) as repo:
        for text in "cd":
            await say(old, "s", text)
            assert problems(import_paths(repo, old)) == []
        assert await resumed(repo, "s") == ["a", "c", "d"]


@on_asyncio
async def test_sessions_with_one_id_in_two_tables_are_not_joined(repo, old):
    await say(old, "s", "a")
    for id in "ts":
        await say(old, id, "b", sessions_table="support", messages_table="support_messages")
    for _ in range(2):
        ((_, reason),) = problems(import_paths(repo, old))
        assert "another table" in reason
        assert (await resumed(repo, "s"), await resumed(repo, "t")) == (["a"], ["b"])
