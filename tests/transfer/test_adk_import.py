"""Importing the files of ADK's `SqliteSessionService` and `DatabaseSessionService`."""

import contextlib
import random

import pytest
from google.adk.events import Event, EventActions
from google.adk.sessions import DatabaseSessionService
from google.adk.sessions.schemas import v0
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.genai.types import Blob, Content, FunctionCall, FunctionResponse, Part
from sqlalchemy import create_engine

import tlstore
from tests.adapters.langgraph.graphs import file_bytes, shown
from tests.adapters.running import on_asyncio, python
from tests.transfer.databases import damage_page_with, run_sql, stop_after
from tests.transfer.samples import problems
from tlstore.adapters.adk import TLStoreSessionService
from tlstore.transfer import import_paths

SECRET = "sk-ant-api03-" + "Zx9Qw8Er7Ty6Ui5Op4As3Df2Gh1Jk0Lm" * 2
KEY, ID = {"app_name": "app", "user_id": "u", "session_id": "s"}, "adk/app/u/s"
APPS, USERS = ("app", "a/ü%"), ("u", "%imported")
VALUES = [None, True, 1, 0.1, 2**70, "é", [1, {"a": None}], {}]
PARTS = [
    Part(text="hello"),
    Part(text="hm", thought=True, thought_signature=b"\0\xff\xfe"),
    Part(function_call=FunctionCall(id="c", name="f", args={"x": None})),
    Part(function_response=FunctionResponse(id="c", name="f", response={"ok": 1.5})),
    Part(inline_data=Blob(mime_type="image/png", data=b"\x89PNG")),
]


@pytest.fixture
def old(tmp_path):
    return tmp_path / "old.db"


@pytest.fixture(params=[SqliteSessionService, DatabaseSessionService])
def theirs(request, old):
    @contextlib.asynccontextmanager
    async def service():
        async with contextlib.AsyncExitStack() as stack:
            opened = request.param(f"sqlite+aiosqlite:///{old}")
            stack.push_async_callback(opened.close)
            yield opened

    return service


async def say(service, text, state=None, key=KEY, **fields):
    session = await service.get_session(**key) or await service.create_session(**key)
    content, actions = Content(role="user", parts=[Part(text=text)]), EventActions(state_delta=state or {})
    await service.append_event(session, Event(author="user", content=content, actions=actions, **fields))


async def play(service, rng, steps, clock, together=3):
    for step in range(steps):
        key = {"app_name": rng.choice(APPS), "user_id": rng.choice(USERS), "session_id": rng.choice(["s", "é/2"])}
        state = {rng.choice(["", "user:", "app:", "temp:"]) + rng.choice("ab"): rng.choice(VALUES) for _ in range(2)}
        if (session := await service.get_session(**key)) is None:
            session = await service.create_session(**key, state=state)
            if rng.random() < 0.3:
                continue
        for id in rng.sample(["é", "b", "a"], rng.randint(1, together)):  # at one instant
            content = Content(role="model", parts=rng.sample(PARTS, 2)) if rng.random() < 0.8 else None
            fields = {"id": f"{id}{clock + step}", "timestamp": clock + step + 0.25, "invocation_id": "i"}
            event = Event(author="agent", content=content, actions=EventActions(state_delta=dict(state)), **fields)
            await service.append_event(session, event)


async def everything(service, times=True):
    found = {(app, user): await service.get_user_state(app_name=app, user_id=user) for app in APPS for user in USERS}
    for app in APPS:
        for listed in (await service.list_sessions(app_name=app)).sessions:
            session = await service.get_session(app_name=app, user_id=listed.user_id, session_id=listed.id)
            updated = pytest.approx(session.last_update_time, abs=1e-3) if times else None
            found[app, listed.user_id, listed.id] = session.state, session.events, updated
    return found


@pytest.mark.parametrize("seed", range(3))
@on_asyncio
async def test_a_random_history_imports_equal_as_it_grows_and_resumes(repo, old, theirs, seed):
    rng, ours = random.Random(seed), TLStoreSessionService(repo)
    for round in range(3):
        async with theirs() as service:
            await play(service, rng, 6, 4e9 + 100 * round)
            expected = await everything(service)
        before = file_bytes(old)
        assert problems(import_paths(repo, old)) == []
        assert await everything(ours) == expected
        assert file_bytes(old) == before
    revisions = [summary.revision for summary in repo.list()]
    assert import_paths(repo, old)[:4] == (0, 0, len(revisions), 0)
    assert [summary.revision for summary in repo.list()] == revisions
    async with theirs() as service:
        for each in (service, ours):
            await play(each, random.Random(seed), 6, 5e9, together=1)
        assert await everything(ours, times=False) == await everything(service, times=False)
    assert repo.check() == []


@on_asyncio
async def test_the_original_times_are_kept(repo, old, theirs, skip_ahead):
    async with theirs() as service:
        created = (await service.create_session(**KEY)).last_update_time
        await say(service, "hi", timestamp=created + 5)
    skip_ahead(1000)
    assert import_paths(repo, old)[:4] == (1, 1, 0, 0)
    (summary,) = repo.list()
    times = summary.created_at - created, summary.updated_at - created, summary.last_message_at - created
    assert (times, summary.preview) == (pytest.approx((0, 5, 5), abs=1e-3), "hi")


@on_asyncio
async def test_an_id_with_blanks_around_it_stays_reachable(repo, old):
    key = KEY | {"session_id": " s "}
    async with DatabaseSessionService(f"sqlite+aiosqlite:///{old}") as service:
        await say(service, "padded", key=key)
        await say(service, "plain")
    import_paths(repo, old)
    ours = TLStoreSessionService(repo)
    await say(ours, "more", key=key)
    assert shown(repo, "adk/app/u/ s ") == ["padded", "more"]
    await ours.delete_session(**key)
    assert [summary.id for summary in repo.list()] == [ID]


@pytest.mark.parametrize("value", ["{", "[]", b"\xff", '{"author": 5}'])
@on_asyncio
async def test_a_damaged_event_is_reported_and_takes_its_place_once_it_is_mended(repo, old, theirs, value):
    async with theirs() as service:
        for text in "abc":
            await say(service, text)
    ((sound,),) = run_sql(old, "SELECT event_data FROM events WHERE rowid = 2")
    run_sql(old, "UPDATE events SET event_data = ? WHERE rowid = 2", value)
    for _ in range(2):
        ((row, reason),) = problems(import_paths(repo, old))
        assert row == 2 and "this row of events, for 'app/u/s'" in reason
    assert len((await TLStoreSessionService(repo).get_session(**KEY)).events) == 2
    run_sql(old, "UPDATE events SET event_data = ? WHERE rowid = 2", sound)
    assert (problems(import_paths(repo, old)), shown(repo, ID)) == ([], ["a", "b", "c"])


@pytest.mark.parametrize("table", ["sessions", "user_states", "app_states"])
@on_asyncio
async def test_damaged_state_is_reported_by_its_row(repo, old, theirs, table):
    async with theirs() as service:
        for app in APPS:
            await say(service, "hi", {"a": 1, "user:a": 1, "app:a": 1}, KEY | {"app_name": app})
    run_sql(old, f"UPDATE {table} SET state = '{{' WHERE rowid = 2")
    ((row, reason),) = problems(import_paths(repo, old))
    assert row == 2 and f"this row of {table}" in reason
    assert (await TLStoreSessionService(repo).get_session(**KEY)).state == {"a": 1, "user:a": 1, "app:a": 1}


@on_asyncio
async def test_a_damaged_page_costs_only_its_rows(repo, old, theirs):
    async with theirs() as service:
        for text in "abc":
            await say(service, f"<{text}>" + "x" * 3000)
    damage_page_with(old, b"<b>xxx")
    assert [row for row, _ in problems(import_paths(repo, old))] == [2]
    assert [text[:3] for text in shown(repo, ID)] == ["<a>", "<c>"]


@pytest.mark.parametrize("change", ["append", "rewind"])
@on_asyncio
async def test_what_has_changed_in_the_store_is_kept(repo, old, theirs, change):
    ours = TLStoreSessionService(repo)
    async with theirs() as service:
        await say(service, "a", {"user:here": 0, "user:there": 0, "user:both": 0})
        import_paths(repo, old)
        await say(ours, "b", {"user:here": 1, "user:both": 1}, KEY | {"session_id": "other"})
        await say(ours, "b") if change == "append" else repo.durable(ID).pop()
        kept = shown(repo, ID)
        assert problems(import_paths(repo, old)) == []
        await say(service, "c", {"user:there": 2, "user:both": 2})
    session, state = (reason for _, reason in problems(import_paths(repo, old)))
    assert "has changed since it was imported" in session and "other values for 'both'" in state
    assert shown(repo, ID) == kept
    assert await ours.get_user_state(app_name="app", user_id="u") == {"here": 1, "there": 2, "both": 1}


@on_asyncio
async def test_another_session_with_the_id_is_left_alone(repo, old, theirs):
    await say(TLStoreSessionService(repo), "mine")
    async with theirs() as service:
        await say(service, "theirs")
    assert "another session" in problems(import_paths(repo, old))[0][1]
    assert shown(repo, ID) == ["mine"]


@on_asyncio
async def test_the_policy_applies_and_an_erase_leaves_nothing_of_a_user(path, old, theirs):
    async with theirs() as service:
        await say(service, SECRET, {"key": SECRET, "user:key": SECRET}, KEY | {"user_id": "quokka"})
    with tlstore.open(path, policy=tlstore.PersistencePolicy(redact_secrets=True)) as repo:
        assert [import_paths(repo, old)[:4] for _ in range(2)] == [(1, 1, 0, 0), (0, 0, 1, 0)]
        assert b"quokka" in file_bytes(path) and SECRET[-20:].encode() not in file_bytes(path)
        repo.erase("adk/app/quokka")
    assert b"quokka" not in file_bytes(path)


@pytest.mark.parametrize("where", ["state", "event"])
@on_asyncio
async def test_a_scrub_leaves_no_fingerprint_to_guess_from_and_a_repeat_brings_nothing_back(repo, old, where):
    service, pin = SqliteSessionService(str(old)), {"user:pin": "pin-4711", "user:pin-4711": 1}
    if where == "state":
        await service.create_session(**KEY, state=pin)
    else:
        await say(service, "a", pin)
    await say(service, "b", {"user:city": "Oslo"}, KEY | {"user_id": "other"})
    import_paths(repo, old)
    if where == "event":
        for key in ("pin", "pin-4711"):
            repo.state.delete("adk/app/u", key)
    repo.scrub("pin-4711")
    assert repo.state.get("adk/app/u/%imported", "values") is None
    assert len(repo.state.get("adk/app/other/%imported", "values")) == 1
    ((_, reason),) = problems(import_paths(repo, old))
    assert "other values for 'pin'" in reason and repo.scrub("pin-4711", dry_run=True).values == 0


def test_the_schema_that_pickles_is_refused_with_the_way_out(repo, old):
    engine = create_engine(f"sqlite:///{old}")
    v0.Base.metadata.create_all(engine)
    engine.dispose()
    ((_, reason),) = problems(import_paths(repo, old))
    assert "adk migrate session" in reason


@on_asyncio
async def test_without_the_framework_the_import_names_the_extra(path, old):
    await say(SqliteSessionService(str(old)), "a")
    child = python(
        "import sys; sys.modules['google.adk'] = None; from tlstore.cli import main; main()", "import", path, old
    )
    assert child.returncode and "tlstore[adk]" in "".join((child.stdout + child.stderr).split())


@on_asyncio
async def test_a_long_session_is_stored_as_it_is_read_and_an_interrupted_import_is_finished(repo, old):
    service = SqliteSessionService(str(old))
    for number in range(6):
        await say(service, "x" * 900_000, {"number": number})
    with pytest.raises(KeyboardInterrupt):
        import_paths(repo, old, progress=stop_after(5_000_000))
    assert 0 < repo.list()[0].message_count < 6
    assert problems(import_paths(repo, old)) == []
    assert await everything(TLStoreSessionService(repo)) == await everything(service)
