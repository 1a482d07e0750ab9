import asyncio
import datetime
import itertools
import random

import pytest
from google.adk.agents import LlmAgent
from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event, EventActions
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner
from google.adk.sessions import BufferedSessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.genai.types import Content, FunctionCall, Part

import tlstore
from tests.adapters.running import cancel_while_waiting, on_asyncio, result_in_new_process
from tlstore.adapters.adk import TLStoreSessionService

KEY = {"app_name": "app", "user_id": "u", "session_id": "s"}
ID = "adk/app/u/s"
SIGNATURE = b"\xff\x00\xfe signed"


def event(text="hi", state=None, **fields):
    content = Content(role="user", parts=[Part(text=text)])
    return Event(author="user", content=content, actions=EventActions(state_delta=state or {}), **fields)


def texts(session):
    return [item.content.parts[0].text for item in session.events]


@pytest.fixture
def service(repo):
    return TLStoreSessionService(repo)


def random_state(rng):
    values = [None, 1, 0.1 + 0.2, "漢", {"a": 1}, {"b": [True]}, 2**70, datetime.date(2026, 1, 2)]
    scopes = ["", "app:", "user:", "temp:"]
    return {rng.choice(scopes) + rng.choice("xy"): rng.choice(values) for _ in range(rng.randrange(4))}


def dumped(result):
    if isinstance(result, list):
        return [dumped(item) for item in result]
    return result.model_dump() if hasattr(result, "model_dump") else result


async def random_step(rng, service, held, clock):
    """One operation, through one of two snapshots of a session, so that some are stale."""
    owner = {"app_name": rng.choice(["a", "a/b"]), "user_id": rng.choice(["u", "b/u"])}
    key, slot = {**owner, "session_id": rng.choice(["s", " s "])}, (*owner.values(), rng.randrange(2))
    (action,) = rng.choices(["create", "get", "append", "list", "delete", "user"], [3, 5, 9, 2, 0.5, 1])
    if action == "create":
        held[slot] = await service.create_session(**key, state=random_state(rng))
        return held[slot]
    if action == "get":
        config = GetSessionConfig(
            num_recent_events=rng.choice([None, None, 0, 2]), after_timestamp=rng.choice([None, None, clock - 30])
        )
        held[slot] = await service.get_session(**key, config=config)
        return held[slot]
    if action == "append" and held.get(slot):
        events = [
            event(str(n), random_state(rng), id=f"{clock}-{n}", timestamp=clock + n / 10, partial=rng.random() < 0.1)
            for n in range(rng.randrange(1, 4))
        ]
        if len(events) == 1:
            return [await service.append_event(held[slot], events[0]), held[slot]]
        return [await service.append_events(held[slot], events), held[slot]]
    if action == "list":
        return await service.list_sessions(app_name=owner["app_name"], user_id=rng.choice([None, "u"]))
    if action == "delete":
        return await service.delete_session(**key)
    return await service.get_user_state(**owner)


@pytest.mark.parametrize("seed", range(5))
@on_asyncio
async def test_random_operations_match_the_sqlite_service(service, monkeypatch, seed):
    reference = SqliteSessionService(":memory:")
    sides = [(side, random.Random(seed), {}) for side in (service, reference)]
    seen = set()
    for clock in range(1000, 1300):
        for name in ("google.adk.platform.time.get_time", "tlstore.adapters.adk.get_time"):
            monkeypatch.setattr(name, lambda now=float(clock): now)
        results = []
        for side, rng, held in sides:
            try:
                results.append(dumped(await random_step(rng, side, held, clock)))
            except (AlreadyExistsError, SessionNotFoundError, StaleSessionError) as error:
                results.append(type(error))
                seen.add(type(error))
        assert results[0] == results[1]
    await reference.close()
    assert StaleSessionError in seen


class ScriptedLlm(BaseLlm):
    """Calls the tool once, and after that answers."""

    model: str = "scripted"
    seen: list

    async def generate_content_async(self, llm_request, stream=False):
        self.seen[:] = llm_request.contents
        part = Part(text="Wet.")
        if len(self.seen) == 1:
            part = Part(function_call=FunctionCall(name="weather", args={"city": "Oslo"}), thought_signature=SIGNATURE)
        yield LlmResponse(content=Content(role="model", parts=[part]))


def weather(city: str, tool_context) -> dict:
    """The weather in a city."""
    tool_context.state.update({"city": city, "user:asked": True, "temp:scratch": 1})
    return {"sky": "drizzle"}


async def ask(service, text):
    """Runs a turn, and returns what the model was last sent."""
    model = ScriptedLlm(seen=[])
    runner = Runner(app_name="app", agent=LlmAgent(name="a", model=model, tools=[weather]), session_service=service)
    async for _ in runner.run_async(user_id="u", session_id="s", new_message=event(text).content):
        pass
    return [content.model_dump(mode="json", exclude_none=True) for content in model.seen]


async def resume(path):
    return await ask(TLStoreSessionService(path), "Umbrella?")


@on_asyncio
async def test_a_run_with_a_tool_call_resumes_in_a_new_process(service, repo, path):
    reference = SqliteSessionService(":memory:")
    for side in (service, reference):
        await side.create_session(**KEY)
        await ask(side, "Weather?")
    assert result_in_new_process(resume, path) == await ask(reference, "Umbrella?")
    await reference.close()
    session = await service.get_session(**KEY)
    assert session.state == {"city": "Oslo", "user:asked": True}
    assert session.events[1].content.parts[0].thought_signature == SIGNATURE
    roles = [entry.role for entry in repo.durable(ID).transcript()]
    assert roles == ["user", "assistant", "tool", "assistant", "user", "assistant"]


@on_asyncio
async def test_the_adk_service_works_behind_the_buffered_service(service):
    buffered = BufferedSessionService(service)
    await buffered.create_session(**KEY)
    await ask(buffered, "Weather?")
    await ask(buffered, "Umbrella?")
    await buffered.flush()
    assert len((await service.get_session(**KEY)).events) == 6


@pytest.mark.parametrize("through_json", [False, True])
@on_asyncio
async def test_a_backdated_event_neither_reorders_history_nor_admits_a_stale_writer(service, through_json):
    session = await service.create_session(**KEY)
    await service.append_event(session, event("first"))
    stale = Session.model_validate_json(session.model_dump_json()) if through_json else session.model_copy(deep=True)
    before = stale.model_dump()
    await service.append_event(session, event("backdated", timestamp=1.0))
    with pytest.raises(StaleSessionError):
        await service.append_event(stale, event("stale", {"x": 1, "app:x": 1, "temp:x": 1}))
    assert stale.model_dump() == before
    stored = await service.get_session(**KEY)
    assert (texts(stored), stored.state) == (["first", "backdated"], {})


@on_asyncio
async def test_a_current_session_that_has_been_through_json_can_append(service):
    session = await service.create_session(**KEY)
    for text in "ab":
        session = Session.model_validate_json(session.model_dump_json())
        await service.append_event(session, event(text))
    with pytest.raises(StaleSessionError):
        await service.append_event(Session(app_name="app", user_id="u", id="s"), event())
    assert texts(await service.get_session(**KEY)) == ["a", "b"]


@on_asyncio
async def test_of_racing_writers_exactly_one_wins(service):
    await service.create_session(**KEY)
    sessions = [await service.get_session(**KEY) for _ in range(8)]
    results = await asyncio.gather(*(service.append_event(s, event()) for s in sessions), return_exceptions=True)
    assert [type(result) for result in results] == [Event] + [StaleSessionError] * 7


@on_asyncio
async def test_concurrent_appends_through_one_session_object_all_land(service):
    session = await service.create_session(**KEY)
    await asyncio.gather(*(service.append_event(session, event(str(n))) for n in range(20)))
    assert texts(session) == texts(await service.get_session(**KEY)) == [str(n) for n in range(20)]


@on_asyncio
async def test_a_retry_stores_and_applies_nothing_again(service):
    session, first = await service.create_session(**KEY), event("a", {"n": 1, "temp:t": 1})
    await service.append_events(session, [first, first, event("b", {"n": 2})])
    await service.append_event(session, first)
    stored = await service.get_session(**KEY)
    assert (texts(stored), stored.state) == (["a", "b"], {"n": 2})
    assert (texts(session), session.state) == (["a", "b"], {"n": 2, "temp:t": 1})


@on_asyncio
async def test_a_retry_after_a_lost_reply_catches_the_session_up(service):
    session, landed = await service.create_session(**KEY), event("a", {"n": 1})
    await service.append_event(session.model_copy(deep=True), landed)
    await service.append_events(session, [landed, event("b")])
    assert session.model_dump() == (await service.get_session(**KEY)).model_dump()


@on_asyncio
async def test_a_retry_does_not_make_a_stale_session_current(service):
    session, landed = await service.create_session(**KEY), event("a")
    await service.append_events(session.model_copy(deep=True), [event("unseen"), landed])
    await service.append_event(session, landed)
    with pytest.raises(StaleSessionError):
        await service.append_event(session, event("b"))


@on_asyncio
async def test_another_event_under_a_stored_id_fails_its_whole_batch(service):
    session = await service.create_session(**KEY)
    await service.append_event(session, event("a", id="e"))
    with pytest.raises(AlreadyExistsError):
        await service.append_events(session, [event("b", {"user:x": 1}), event("c", id="e")])
    assert session.model_dump() == (await service.get_session(**KEY)).model_dump()
    assert (texts(session), session.state) == (["a"], {})


@on_asyncio
async def test_state_past_its_limit_undoes_the_event_and_leaves_the_session_usable(service):
    session = await service.create_session(**KEY, state={"a": "x" * (5 << 20)})
    with pytest.raises(tlstore.InvalidInput, match="limit"):
        await service.append_events(session, [event("no", {"app:x": 1}), event("no", {"b": "x" * (5 << 20)})])
    await service.append_event(session, event("yes"))
    stored = await service.get_session(**KEY)
    assert (texts(stored), list(stored.state)) == (["yes"], ["a"])


@on_asyncio
async def test_a_cancelled_append_leaves_the_session_in_step_with_the_store(service, repo):
    session = await service.create_session(**KEY)
    assert (await cancel_while_waiting(repo, service.append_event(session, event("a")))).cancelled()
    await service.append_event(session, event("b"))
    assert texts(session) == texts(await service.get_session(**KEY)) == ["a", "b"]


@on_asyncio
async def test_a_rename_does_not_make_a_session_stale_but_a_rewind_does(service, repo):
    session = await service.create_session(**KEY)
    repo.rename(ID, "Trip")
    await service.append_event(session, event(id="e"))
    repo.rewind(ID, before="e")
    with pytest.raises(StaleSessionError):
        await service.append_event(session, event())


@on_asyncio
async def test_a_session_from_a_deleted_lifetime_resurrects_nothing(service, repo):
    session = await service.create_session(**KEY, state={"x": 1, "user:y": 2})
    repo.delete(ID)
    with pytest.raises(SessionNotFoundError):
        await service.append_event(session, event())
    assert (await service.create_session(**KEY)).state == {"user:y": 2}
    with pytest.raises(StaleSessionError):
        await service.append_event(session, event())


@on_asyncio
async def test_different_adk_keys_never_share_a_session(service):
    parts = ["a", "a/a", "%2F", "/", ""]
    owners = list(itertools.product(parts, parts))
    for app, user in owners:
        state = {"app:k": app, "user:k": [app, user]}
        await service.create_session(app_name=app, user_id=user, session_id="a/a", state=state)
    for app, user in owners:
        (session,) = (await service.list_sessions(app_name=app, user_id=user)).sessions
        assert (session.app_name, session.user_id, session.id) == (app, user, "a/a")
        assert session.state == {"app:k": app, "user:k": [app, user]}


@on_asyncio
async def test_a_batch_does_not_bypass_a_subclass(repo):
    class Stamping(TLStoreSessionService):
        async def append_event(self, session, event):
            event.branch = "stamped"
            return await super().append_event(session, event)

    service = Stamping(repo)
    await service.append_events(await service.create_session(**KEY), [event(), event()])
    assert [item.branch for item in (await service.get_session(**KEY)).events] == ["stamped"] * 2
