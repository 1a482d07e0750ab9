"""A store with a session of every dialect and adapter, and what must hold of it after any scrub.

`python -m tests.maintenance.every_format [COUNT]` scrubs each string of one to three characters that the store has,
or a sample of them.
"""

import asyncio
import base64
import dataclasses
import datetime
import enum
import json
import operator
import os
import random
import shutil
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Annotated

import agents
import claude_agent_sdk as claude
import pydantic
from agents.testing import ScriptedModel, assistant_message, function_call
from google.adk.events import Event, EventActions
from google.genai import types
from langchain_core.messages import HumanMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt
from pydantic_ai import Conversation

import tlstore
from tests.adapters import test_adk as adk
from tests.adapters.langgraph import graphs
from tests.adapters.pydantic_ai import conversations
from tests.maintenance.files import sql
from tests.model.histories import DIALECTS, REASONING_ITEM, THINKING, as_sent
from tlstore.adapters.adk import TLStoreSessionService
from tlstore.adapters.claude_agent import TLStoreSessionStore
from tlstore.adapters.langgraph import TLStoreSaver
from tlstore.adapters.openai_agents import TLStoreSession
from tlstore.adapters.pydantic_ai import TLStoreConversationStore
from tlstore.model import dialects

TEXT = 'Bob the human said "hi"\n1 é'
IMAGE = b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(40)
BASE64 = base64.b64encode(IMAGE).decode()
URL = f"data:image/png;base64,{BASE64}"
ANTHROPIC_IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}
MEDIA = {
    "Chat": [
        {"type": "image_url", "image_url": {"url": URL, "detail": "auto"}},
        {"type": "image_url", "image_url": {"url": "https://example.com/man.png"}},
        {"type": "input_audio", "input_audio": {"data": BASE64, "format": "wav"}},
    ],
    "Responses": [{"type": "input_image", "image_url": URL, "detail": "low"}, {"type": "input_file", "file_data": URL}],
    "Anthropic": [ANTHROPIC_IMAGE],
    "Gemini": [{"inlineData": {"mimeType": "image/png", "data": BASE64}}],
    "GeminiSnake": [{"file_data": {"mime_type": "image/png", "file_uri": "gs://bucket/man.png"}}],
    "Bedrock": [{"image": {"format": "png", "source": {"bytes": BASE64}}}],
    "LangChain": [{"type": "image", "base64": BASE64, "mime_type": "image/png"}],
    "Interactions": [{"type": "image", "data": BASE64, "mime_type": "image/png"}],
    "PydanticAI": [{"part_kind": "user-prompt", "content": [{"kind": "binary", "data": BASE64, "media_type": "a/b"}]}],
}
CLAUDE_FOLDER = "/home/bob"
CLAUDE_KEY = {"project_key": claude.project_key_for_directory(CLAUDE_FOLDER), "session_id": str(uuid.UUID(int=10))}


class Mood(enum.Enum):
    CALM = "calm"


@dataclasses.dataclass
class Visit:
    city: str
    mood: Mood
    at: datetime.datetime


class Address(pydantic.BaseModel):
    street: str


class Person(pydantic.BaseModel):
    name: str
    address: Address


class Rich(MessagesState):
    person: Person
    visit: Visit
    photo: bytes
    tags: set
    notes: Annotated[list, operator.add]


def rich_graph(saver):
    """It fans out, and each branch waits for an answer."""

    def ask(job):
        return {"notes": [job["topic"] + interrupt(TEXT)]}

    def finish(state):
        return {"notes": [state["person"].address.street + state["visit"].city + state["visit"].mood.value]}

    graph = StateGraph(Rich).add_node(ask).add_node(finish).add_node("other", lambda state: {})
    graph.add_conditional_edges(START, lambda state: [Send("ask", {"topic": TEXT * size}) for size in (1, 20)])
    return graph.add_edge(START, "other").add_edge(["ask", "other"], "finish").compile(checkpointer=saver)


def histories():
    for dialect in DIALECTS:
        name = type(dialect).__name__
        media = {**dialect.user(""), "parts" if "parts" in dialect.user("") else "content": MEDIA[name]}
        history = [media, dialect.user(TEXT), *dialect.calls("call_a1"), *dialect.results("call_a1", text=TEXT)]
        thought = {"Responses": [REASONING_ITEM], "Anthropic": [{"role": "assistant", "content": [THINKING]}]}
        yield name, [*history, *thought.get(name, []), dialect.say(TEXT)]


def claude_entries():
    contents = [TEXT, [THINKING], [{"type": "tool_use", "id": "t1", "name": "Read", "input": {"path": TEXT}}]]
    contents += [[{"type": "tool_result", "tool_use_id": "t1", "content": [ANTHROPIC_IMAGE]}], TEXT]
    for n, (role, content) in enumerate(
        zip(["user", "assistant", "assistant", "user", "assistant"], contents, strict=True)
    ):
        ids = {"uuid": str(uuid.UUID(int=n + 1)), "parentUuid": str(uuid.UUID(int=n)) if n else None}
        about = {"sessionId": CLAUDE_KEY["session_id"], "timestamp": "2026-01-02T03:04:05.000Z", "cwd": CLAUDE_FOLDER}
        yield {"type": role, **ids, **about, "isSidechain": False, "message": {"role": role, "content": content}}


@agents.function_tool
def weather(city: str) -> str:
    return TEXT


async def openai_turn(repo, *steps):
    model = ScriptedModel([*steps, [assistant_message(TEXT)]])
    agent, session = agents.Agent(name="a", model=model, tools=[weather]), TLStoreSession("openai", repo)
    await agents.Runner.run(agent, TEXT, session=session, run_config=agents.RunConfig(tracing_disabled=True))
    return model.calls[0].input


async def fill(path):
    with tlstore.open(path) as repo:
        for name, history in histories():
            repo.durable(name).commit_turn("turn", history)
        await TLStoreSession("openai", repo).add_items([{"role": "user", "content": MEDIA["Responses"]}])
        await openai_turn(repo, [function_call("weather", {"city": TEXT, "days": 1.5e10}, call_id="c1")])
        await TLStoreSessionStore(repo).append(CLAUDE_KEY, list(claude_entries()))

        service = TLStoreSessionService(repo)
        session = await service.create_session(**adk.KEY)
        await adk.ask(service, TEXT)
        content = types.Content(role="user", parts=[types.Part.from_bytes(data=IMAGE, mime_type="image/png")])
        actions = EventActions(state_delta={"user:Bob": TEXT, "app:n": 1})
        event = Event(author="user", content=content, actions=actions, finish_reason=types.FinishReason.STOP)
        session = await service.get_session(**adk.KEY)
        await service.append_event(session, event)

        store = TLStoreConversationStore(repo)
        await store.save(Conversation(conversation_id="rich", messages=conversations.rich(TEXT)), scope="ann")
        await store.update("rich", title=TEXT, metadata={"Bob": TEXT})
        for _ in range(2):
            await conversations.turn(store, "paused", f"book {TEXT}")
            await store.branch("paused", at=0, expected_revision=(await store.read_record("paused")).revision)
        await conversations.turn(store, "paused", f"book {TEXT}")

        saver = TLStoreSaver(repo)
        for name, state in graphs.STATES.items():
            graph = graphs.chat(saver, state)
            graph.invoke({"messages": [HumanMessage(MEDIA["Chat"], id="m1")]}, graphs.on(name))
            graph.invoke({"messages": [HumanMessage(TEXT, id="m2")]}, graphs.on(name))
        graphs.agent(saver, interrupt_before=["tools"]).invoke({"messages": [("user", TEXT)]}, graphs.on("agent"))
        state = {
            "person": Person(name=TEXT, address=Address(street=TEXT)),
            "visit": Visit(TEXT, Mood.CALM, datetime.datetime(2026, 1, 2, tzinfo=datetime.UTC)),
        }
        rich_graph(saver).invoke({**state, "photo": IMAGE, "tags": {TEXT}}, graphs.on("rich"))


def short_strings(path):
    """Every string of one to three characters in the stored values."""
    columns = "body FROM history", "key || value FROM fields", "key || value FROM state", "value FROM records"
    found = set()
    for column in columns:
        value, _, table = column.partition(" FROM ")
        for (raw,) in sql(path, f"SELECT CAST({value} AS BLOB) FROM {table}"):
            for run in (raw or b"").decode(errors="replace").split("\ufffd"):
                found.update(run[at : at + size] for size in (1, 2, 3) for at in range(len(run)))
    return sorted(text for text in found if text.isprintable())


def outline(history):
    """The roles of a history, and how its calls and results pair. Arguments in a string must parse."""
    calls = [call for body in history for call in dialects.tool_calls(body)]
    encoded = [call.arguments for call in calls if isinstance(call.arguments, str) and call.arguments.startswith("{")]
    assert all(isinstance(json.loads(arguments), dict) for arguments in encoded)
    roles = [dialects.role(body) for body in history if body.get("type") != "reasoning"]
    return roles, [call[:2] for call in calls], [r.call_id for body in history for r in dialects.tool_results(body)]


def check_dialects(repo, text):
    for name, history in histories():
        stored = repo.durable(name).read_messages()
        assert repo.durable(name).read_messages(repair=False)[0] == history[0]
        assert outline(stored) == outline(as_sent(history))
        assert text not in dialects.text(stored[-1]).replace("[REDACTED]", "\0")
        if "Gemini" in name:
            assert all(types.Content.model_validate_json(json.dumps(body)).parts for body in stored)


async def check_sdks(repo):
    sent = await openai_turn(repo)
    assert sent[0]["content"] == MEDIA["Responses"]
    assert outline(sent) == (["user", "user", "assistant", "tool", "assistant", "user"], [("c1", "weather")], ["c1"])

    store = TLStoreSessionStore(repo)
    (info,) = await claude.list_sessions_from_store(store, CLAUDE_FOLDER)
    assert info.created_at == 1767323045000
    said = await claude.get_session_messages_from_store(store, CLAUDE_KEY["session_id"], CLAUDE_FOLDER)
    assert outline([entry.message for entry in said]) == outline([entry["message"] for entry in claude_entries()])
    assert said[3].message["content"][0]["content"] == [ANTHROPIC_IMAGE]
    await store.append(CLAUDE_KEY, [{"type": "custom-title", "customTitle": "next"}])

    service = TLStoreSessionService(repo)
    session = await service.get_session(**adk.KEY)
    assert session.events[1].content.parts[0].thought_signature == adk.SIGNATURE
    assert session.events[-1].content.parts[0].inline_data.data == IMAGE
    assert session.events[-1].actions.state_delta.keys() <= session.state.keys()
    assert [content["role"] for content in await adk.ask(service, "more")] == ["user", "model"] * 2 + ["user"] * 2


async def check_conversations(repo):
    store = TLStoreConversationStore(repo)
    (record,) = await store.list_conversations(scope="ann")
    assert len(record.metadata) == 1
    messages = (await store.load("rich")).messages
    for stored, given in zip(messages, conversations.rich(TEXT), strict=True):
        assert kinds_of_part(stored) == kinds_of_part(given)
    assert messages[0].parts[1].content[1:4] == conversations.rich(TEXT)[0].parts[1].content[1:4]
    assert messages[2].parts[0].content[1:] == conversations.rich(TEXT)[2].parts[0].content[1:]
    assert (await conversations.turn(store, "rich", "more")).startswith("seen")
    assert len((await store.read_record("paused")).branches) == 2
    assert await conversations.approve(store, "paused") == "seen 3"


def kinds_of_part(message):
    return [type(part) for part in message.parts if part.part_kind != "thinking"]


def check_graphs(repo):
    saver = TLStoreSaver(repo)
    for name, state in graphs.STATES.items():
        said = graphs.say(graphs.chat(saver, state), "more", graphs.on(name))
        assert [message.id for message in said] == ["m1", "re-m1", "m2", "re-m2", "more", "re-more"]
        assert said[0].content == MEDIA["Chat"]
    agent = graphs.agent(saver)
    first = list(agent.get_state_history(graphs.on("agent")))[-1]
    for config in (graphs.on("agent"), first.config):
        assert [message.type for message in agent.invoke(None, config)["messages"]] == ["human", "ai", "tool", "ai"]
    graph = rich_graph(saver)
    answers = {question.id: "yes" for question in graph.get_state(graphs.on("rich")).interrupts}
    state = graph.invoke(Command(resume=answers), graphs.on("rich"))
    assert (len(state["notes"]), state["photo"], state["visit"].at.year, len(state["tags"])) == (3, IMAGE, 2026, 1)


def scrub_and_check(original, copy, text):
    shutil.copy(original, copy)
    with tlstore.open(copy) as repo:
        assert "unreadable" not in (repo.scrub(text).residue or "")
        assert repo.check() == []
        check_dialects(repo, text)
        check_graphs(repo)
        asyncio.run(check_sdks(repo))
        asyncio.run(check_conversations(repo))


if __name__ == "__main__":
    os.environ.update(LANGSMITH_TRACING="false", OTEL_SDK_DISABLED="true")
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(fill(original := Path(folder, "original.db")))
        texts = short_strings(original)
        random.Random(0).shuffle(texts)
        texts = sorted(texts, key=len)[: int(sys.argv[1]) if sys.argv[1:] else None]
        for text in texts:
            try:
                scrub_and_check(original, Path(folder, "copy.db"), text)
            except Exception as error:
                error.add_note(f"after scrub({text!r})")
                raise
    print(f"every session ran after each of {len(texts):,} scrubs")
