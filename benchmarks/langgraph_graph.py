"""An unmodified `add_messages` graph, whose replies are scripted."""

from langchain_core.messages import convert_to_messages
from langgraph.graph import END, START, MessagesState, StateGraph


def _reply(state, config):
    return {"messages": config["configurable"]["reply"]}


def build(saver, nodes=1):
    """The last node replies, and each one before it adds a note."""
    notes = [(f"step {number}", lambda _: {"messages": [("ai", "Working on it")]}) for number in range(1, nodes)]
    steps = [*notes, ("agent", _reply)]
    graph = StateGraph(MessagesState).add_sequence(steps)
    graph.add_edge(START, steps[0][0])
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
