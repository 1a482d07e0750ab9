"""An unmodified `add_messages` graph with one node, whose reply is scripted."""

from langchain_core.messages import convert_to_messages
from langgraph.graph import END, START, MessagesState, StateGraph


def _reply(state, config):
    return {"messages": config["configurable"]["reply"]}


def build(saver):
    graph = StateGraph(MessagesState)
    graph.add_node("agent", _reply)
    graph.add_edge(START, "agent")
    graph.add_edge("agent", END)
    return graph.compile(checkpointer=saver)


def _arguments(thread_id, turn):
    question, *reply = convert_to_messages(turn)
    return {"messages": [question]}, {"configurable": {"thread_id": thread_id, "reply": reply}}


def run_turn(graph, thread_id, turn):
    """Run one turn of OpenAI chat dicts: the first is the input, and the node replies with the rest."""
    return graph.invoke(*_arguments(thread_id, turn))


async def arun_turn(graph, thread_id, turn):
    return await graph.ainvoke(*_arguments(thread_id, turn))
