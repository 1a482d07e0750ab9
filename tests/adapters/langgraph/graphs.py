"""Graphs and helpers for the LangGraph tests."""

from typing import Annotated, TypedDict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.channels import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, tools_condition


def _add_all(state, writes):
    for write in writes:
        state = add_messages(state or [], write)
    return state


class DeltaState(TypedDict):
    messages: Annotated[list, DeltaChannel(_add_all, snapshot_frequency=7)]


class TranscriptState(TypedDict):
    messages: Annotated[list, TranscriptChannel]


STATES = {"add_messages": MessagesState, "delta": DeltaState, "transcript": TranscriptState}


def echo(state):
    last = state["messages"][-1]
    return {"messages": [AIMessage(f"echo {last.content}", id=f"re-{last.id}")]}


def chat(saver, state=MessagesState, node=echo):
    graph = StateGraph(state)
    graph.add_node("reply", node, input_schema=state)
    graph.add_edge(START, "reply")
    return graph.compile(checkpointer=saver)


def on(thread_id="t", **more):
    return {"configurable": {"thread_id": thread_id, **more}}


def say(graph, text, config=None, **options):
    return graph.invoke({"messages": [HumanMessage(text, id=text)]}, config or on(), **options)["messages"]


def texts(graph, config=None):
    return [message.content for message in graph.get_state(config or on()).values.get("messages", [])]


def shown(repo, thread_id="t"):
    return [entry.content for entry in repo.durable(thread_id, create=False).transcript(limit=10_000)]


def file_bytes(path):
    return b"".join(file.read_bytes() for file in path.parent.glob(f"{path.name}*") if file.is_file())


def encrypting(key=b"k" * 32):
    return EncryptedSerializer.from_pycryptodome_aes(key=key)


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class Calculator(BaseChatModel):
    """Asks the tool for the number of messages plus 40, then reports what it said."""

    @property
    def _llm_type(self):
        return "scripted"

    def _generate(self, messages, stop=None, run_manager=None, **options):
        if isinstance(messages[-1], ToolMessage):
            reply = AIMessage(f"It is {messages[-1].content}")
        else:
            reply = AIMessage("", tool_calls=[{"name": "add", "args": {"a": len(messages), "b": 40}, "id": "call"}])
        return ChatResult(generations=[ChatGeneration(message=reply)])


def agent(saver, **options):
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [Calculator().invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([add]))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    graph.add_edge("tools", "model")
    return graph.compile(checkpointer=saver, **options)
