"""A sidebar can show what each framework's session is about."""

import operator
from typing import Annotated, TypedDict

import pytest
from google.adk.events import Event, EventActions
from google.genai.types import Content, Part, Transcription
from langchain_core.messages import AIMessage, ToolMessage

from tests.adapters.langgraph.graphs import STATES, chat, on, say, shown
from tests.adapters.running import on_asyncio, python
from tests.adapters.test_repository_calls import ALLOWED
from tlstore.adapters.adk import TLStoreSessionService
from tlstore.adapters.claude_agent import TLStoreSessionStore
from tlstore.adapters.langgraph import TLStoreSaver


def preview(repo):
    (summary,) = repo.list()
    return summary.preview


@on_asyncio
async def test_ls_shows_the_last_words_of_every_adapter(repo, path):
    for adapter in ALLOWED:
        await adapter(repo).say("first")
        await adapter(repo).say(f"Hi {adapter.__name__}")
    listing = python("from tlstore.cli import main; main()", "ls", path).stdout
    assert [adapter for adapter in ALLOWED if f"Hi {adapter.__name__}" not in listing] == []


@pytest.mark.parametrize("state", STATES.values(), ids=STATES)
def test_a_thread_that_ends_in_a_tool_call_shows_the_question(repo, state):
    call = AIMessage("", id="a", tool_calls=[{"name": "f", "args": {}, "id": "c"}])
    reply = {"messages": [call, ToolMessage("42", id="t", tool_call_id="c")]}
    say(chat(TLStoreSaver(repo), state, lambda _: reply), "why?")
    assert preview(repo) == "why?"


class Added(TypedDict):
    messages: Annotated[list, operator.add]


@pytest.mark.parametrize("question", [("user", "again"), ["human", "again"], "again"])
def test_a_thread_without_add_messages_shows_its_pairs_and_strings(repo, question):
    graph = chat(TLStoreSaver(repo), Added, lambda _: {"messages": [("ai", "quokka"), 7]})
    for _ in range(2):
        graph.invoke({"messages": [question]}, on())
    assert (preview(repo), shown(repo)) == ("quokka", ["again", "quokka"] * 2)
    repo.scrub("quokka")
    stored = question if type(question) is str else list(question)
    assert graph.get_state(on()).values["messages"] == [stored, ["ai", "[REDACTED]"], 7] * 2
    assert preview(repo) == "[REDACTED]"


@on_asyncio
async def test_what_claude_code_writes_in_the_users_name_is_no_preview(repo):
    texts = ["<b>Why</b> bold?", "Caveat", "<command-name>/exit</command-name>", "<local-command-stdout>Bye"]
    entries = [
        {"type": "user", "uuid": text, "isMeta": text == "Caveat", "message": {"role": "user", "content": text}}
        for text in texts
    ]
    await TLStoreSessionStore(repo).append({"project_key": "p", "session_id": "s"}, entries)
    assert preview(repo) == texts[0]


@on_asyncio
async def test_an_adk_session_shows_what_was_spoken_and_no_thought(repo):
    service = TLStoreSessionService(repo)
    events = [
        Event(author="user", input_transcription=Transcription(text="spoken")),
        Event(author="agent", content=Content(role="model", parts=[Part(text="hm", thought=True)])),
        Event(author="agent", actions=EventActions(state_delta={"a": "b"})),
    ]
    await service.append_events(await service.create_session(app_name="a", user_id="u"), events)
    assert preview(repo) == "spoken"
