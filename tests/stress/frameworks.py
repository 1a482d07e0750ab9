"""The adapters' part of the load. Each writes an operation's marks in one call, and reads a target back."""

import contextlib

from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.events import Event, EventActions
from google.genai.types import Content, Part
from langgraph.checkpoint.base import empty_checkpoint
from pydantic_ai import Conversation
from pydantic_ai.conversation_store import ConversationConflict

from tests.adapters.pydantic_ai.conversations import ask, say
from tests.messages import user
from tests.stress.workload import Refused
from tlstore.adapters.adk import TLStoreSessionService
from tlstore.adapters.claude_agent import TLStoreSessionStore
from tlstore.adapters.langgraph import TLStoreSaver
from tlstore.adapters.openai_agents import TLStoreSession
from tlstore.adapters.pydantic_ai import TLStoreConversationStore


class OpenAI:
    async def write(self, repo, target, token, texts):
        await TLStoreSession(f"openai {target}", repo).add_items([user(text) for text in texts])

    async def read(self, repo, target):
        return await TLStoreSession(f"openai {target}", repo).get_items()


class Claude:
    async def write(self, repo, target, token, texts):
        entries = [{"type": "note", "uuid": f"{token} {part}", "text": text} for part, text in enumerate(texts)]
        await TLStoreSessionStore(repo).append({"project_key": "stress", "session_id": target}, entries)

    async def read(self, repo, target):
        return await TLStoreSessionStore(repo).load({"project_key": "stress", "session_id": target})


class Adk:
    async def write(self, repo, target, token, texts):
        service, key = TLStoreSessionService(repo), {"app_name": "stress", "user_id": "u", "session_id": target}
        with contextlib.suppress(AlreadyExistsError):
            await service.create_session(**key)
        session = await service.get_session(**key)
        event = Event(
            author="user",
            content=Content(parts=[Part(text=texts[0])]),
            actions=EventActions(state_delta={token: texts[1]}),
        )
        try:
            await service.append_event(session, event)
        except StaleSessionError:
            raise Refused from None

    async def read(self, repo, target):
        session = await TLStoreSessionService(repo).get_session(app_name="stress", user_id="u", session_id=target)
        return session and [[event.content.parts[0].text for event in session.events], session.state]


class LangGraph:
    async def write(self, repo, target, token, texts):
        saver = TLStoreSaver(repo)
        versions = dict.fromkeys(["left", "right"], saver.get_next_version(None, None))
        checkpoint = empty_checkpoint() | {
            "channel_values": dict(zip(versions, texts, strict=True)),
            "channel_versions": versions,
        }
        await saver.aput({"configurable": {"thread_id": target, "checkpoint_ns": ""}}, checkpoint, {}, versions)

    async def read(self, repo, target):
        saved = TLStoreSaver(repo).alist({"configurable": {"thread_id": target}})
        return [each.checkpoint["channel_values"] async for each in saved]


class PydanticAI:
    """About half of the saves replace the last message, so the marks are read from every branch."""

    async def write(self, repo, target, token, texts):
        store = TLStoreConversationStore(repo)
        conversation = await store.load(target, limit=2) or Conversation(conversation_id=target)
        if sum(token.encode()) % 2 and conversation.messages:
            conversation.messages.pop()
        conversation.messages += [ask(texts[0]), say(texts[1])]
        try:
            await store.save(conversation)
        except ConversationConflict:
            raise Refused from None

    async def read(self, repo, target):
        store = TLStoreConversationStore(repo)
        if (record := await store.read_record(target)) is None:
            return None
        lines = [await store.read_history(tip) for tip in (record.head_id, *record.branches)]
        return list({entry.id: entry.message.parts[0].content for line in lines for entry in line}.values())


ADAPTERS = {"openai": OpenAI(), "claude": Claude(), "adk": Adk(), "langgraph": LangGraph(), "pydantic": PydanticAI()}
