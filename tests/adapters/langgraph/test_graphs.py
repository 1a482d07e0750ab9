"""Real graphs over the saver."""

import asyncio
import operator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

import tlstore
import tlstore.aio
from tests.adapters.langgraph.graphs import STATES, agent, chat, echo, encrypting, on, say, shown, texts
from tlstore.adapters.langgraph import TLStoreSaver


def test_an_agent_stopped_before_its_tool_resumes_in_a_new_process(repo, path, spawn):
    graph = agent(TLStoreSaver(repo), interrupt_before=["tools"])
    say(graph, "first")
    source = """
        import sys
        from tests.adapters.langgraph.graphs import agent, on, say
        from tlstore.adapters.langgraph import TLStoreSaver
        graph = agent(TLStoreSaver(sys.argv[1]))
        graph.invoke(None, on())
        print(say(graph, "second")[-1].content)
    """
    assert spawn(source, path).stdout.read() == "It is 45\n"
    assert texts(graph) == shown(repo) == ["first", "", "41", "It is 41", "second", "", "45", "It is 45"]
    entries = repo.durable("t").transcript()
    assert [entry.role for entry in entries[:4]] == ["user", "assistant", "tool", "assistant"]
    assert (entries[1].tool_calls[0].name, entries[2].tool_call_id) == ("add", "call")


def ask_twice(state):
    return {"messages": [AIMessage(f"{interrupt('who?')} {interrupt('where?')}")]}


@pytest.mark.parametrize("state", STATES.values(), ids=STATES)
def test_interrupts_resume_with_their_answers(repo, state):
    graph = chat(TLStoreSaver(repo), state, ask_twice)
    say(graph, "go")
    assert graph.get_state(on()).interrupts[0].value == "who?"
    assert graph.invoke(Command(resume="Ann"), on())["__interrupt__"][0].value == "where?"
    chat(TLStoreSaver(repo), state, ask_twice).invoke(Command(resume="here"), on())
    assert texts(graph) == shown(repo) == ["go", "Ann here"]


@pytest.mark.parametrize("state", STATES.values(), ids=STATES)
def test_time_travel_keeps_both_branches_and_shows_the_latest(repo, state):
    graph = chat(TLStoreSaver(repo), state)
    say(graph, "a")
    fork = graph.get_state(on()).config
    say(graph, "b")
    abandoned = graph.get_state(on()).config
    say(graph, "c", fork)
    assert texts(graph) == shown(repo) == ["a", "echo a", "c", "echo c"]
    assert texts(graph, abandoned) == ["a", "echo a", "b", "echo b"]


def test_a_subgraph_resumes_from_its_own_checkpoint(repo):
    inner = StateGraph(MessagesState).add_sequence([echo, ask_twice]).add_edge(START, "echo").compile()
    graph = chat(TLStoreSaver(repo), node=inner)
    say(graph, "go")
    (task,) = graph.get_state(on(), subgraphs=True).tasks
    assert [message.content for message in task.state.values["messages"]] == ["go", "echo go"]
    assert shown(repo) == ["go"]
    graph.invoke(Command(resume="x"), on())
    graph.invoke(Command(resume="y"), on())
    assert texts(graph) == shown(repo) == ["go", "echo go", "x y"]
    assert [summary.id for summary in repo.list()] == ["t"]


def test_parallel_tasks_keep_the_writes_of_those_that_finished(repo):
    class State(TypedDict):
        done: Annotated[list, operator.add]

    calls = []

    def work(number):
        calls.append(number)
        return {"done": [interrupt("?") if number == 3 else number]}

    builder = StateGraph(State).add_node("work", work)
    builder.add_conditional_edges(START, lambda state: [Send("work", number) for number in range(8)])
    graph = builder.compile(checkpointer=TLStoreSaver(repo))
    graph.invoke({"done": []}, on())
    assert graph.invoke(Command(resume=3), on())["done"] == list(range(8))
    assert sorted(calls) == sorted([*range(8), 3])


@pytest.mark.parametrize("serde", [None, encrypting()], ids=["plain", "encrypted"])
@pytest.mark.parametrize("state", STATES.values(), ids=STATES)
def test_prune_and_copy_keep_the_whole_conversation(repo, state, serde):
    saver = TLStoreSaver(repo, serde=serde)
    graph = chat(saver, state)
    for turn in range(20):
        expected = [message.content for message in say(graph, f"q{turn}")]
        if turn % 6 == 0:
            saver.prune(["t"])
            assert len(list(saver.list(on()))) == 1
            assert texts(graph) == expected
    assert len(expected) == 40
    saver.copy_thread("t", "copy")
    assert len(list(saver.list(on("copy")))) == len(list(saver.list(on()))) == 4
    saver.delete_thread("t")
    say(graph, "more", on("copy"))
    assert texts(graph, on("copy")) == [*expected, "more", "echo more"]
    assert shown(repo, "copy") == ([] if serde else texts(graph, on("copy")))


@pytest.mark.parametrize("state", STATES.values(), ids=STATES)
def test_deleting_a_run_leaves_the_values_of_the_others(repo, state):
    saver = TLStoreSaver(repo)
    graph = chat(saver, state)
    for text in "abc":
        say(graph, text, {**on(), "metadata": {"run_id": text}})
    saver.delete_for_runs(["a", "c"])
    assert {checkpoint.metadata["run_id"] for checkpoint in saver.list(on())} == {"b"}
    assert texts(graph) == shown(repo) == ["a", "echo a", "b", "echo b"]
    assert len(say(graph, "c")) == 6


def test_overlapping_runs_on_a_transcript_each_keep_their_messages(repo):
    saver = TLStoreSaver(repo)
    graph = chat(saver, STATES["transcript"])
    say(graph, "a")

    def overlapped(state):
        say(graph, "inner")
        return echo(state)

    slow = chat(saver, STATES["transcript"], overlapped)
    say(slow, "outer", durability="sync")
    assert texts(graph) == shown(repo) == ["a", "echo a", "outer", "echo outer"]
    assert "echo inner" in {m.content for past in graph.get_state_history(on()) for m in past.values["messages"]}


@pytest.mark.parametrize("state", STATES.values(), ids=STATES)
def test_concurrent_async_threads_over_an_async_repository(path, state):
    async def converse(graph, thread_id):
        for text in "abc":
            await graph.ainvoke({"messages": [HumanMessage(thread_id + text)]}, on(thread_id))
        history = [past async for past in graph.aget_state_history(on(thread_id))]
        return len(history), [message.content for message in history[0].values["messages"][::2]]

    async def main():
        async with tlstore.aio.open(path) as repo:
            graph = chat(TLStoreSaver(repo), state)
            return await asyncio.gather(*(converse(graph, id) for id in "vwxyz"))

    assert asyncio.run(main()) == [(9, [id + text for text in "abc"]) for id in "vwxyz"]


def test_racing_runs_and_prunes_on_one_thread_never_mix_up_messages(repo, path):
    def converse(saver, name):
        graph = chat(saver)
        for turn in range(12):
            say(graph, f"{name}{turn}")
            if turn % 5 == 4:
                saver.prune(["t"])
            for message in graph.get_state(on()).values.get("messages", []):
                assert message.content == message.id.replace("re-", "echo ")

    with tlstore.open(path) as other, ThreadPoolExecutor(4) as threads:
        list(threads.map(converse, map(TLStoreSaver, [repo, repo, other, other]), "abcd"))
    assert texts(chat(TLStoreSaver(repo))) == shown(repo) != []


def test_the_saver_accepts_a_path_as_its_store(path):
    with TLStoreSaver(str(path)) as saver:
        say(chat(saver), "a", on(7))
    assert texts(chat(TLStoreSaver(path)), on(7)) == ["a", "echo a"]


def test_a_run_writes_its_thread_alone_until_it_is_fenced(repo):
    outsider = chat(TLStoreSaver(repo))
    say(outsider, "a")
    with repo.acquire("t", "run") as run:
        graph = chat(TLStoreSaver(run))
        say(graph, "b")
        with pytest.raises(tlstore.SessionBusy):
            say(outsider, "c")
        with pytest.raises(tlstore.SessionBusy):
            outsider.checkpointer.prune(["t"])
    with pytest.raises(tlstore.Fenced):
        say(graph, "d")
    assert texts(outsider) == ["a", "echo a", "b", "echo b"]


def test_a_missing_framework_gives_the_install_command(spawn):
    source = """
        import sys
        sys.modules["langgraph"] = sys.modules["langchain_core"] = None
        import tlstore
        try:
            import tlstore.adapters.langgraph
        except ImportError as error:
            print(error)
    """
    assert "tlstore[langgraph]" in spawn(source).stdout.read()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda saver: saver.get_tuple({"configurable": {}}), tlstore.InvalidInput, "thread_id"),
        (lambda saver: saver.prune("t"), tlstore.InvalidInput, "list of ids"),
        (lambda saver: saver.prune(["t"], strategy="oldest"), tlstore.InvalidInput, "keep_latest"),
        (lambda saver: saver.put_writes(on(), [("a", 1)], "task"), tlstore.InvalidInput, "checkpoint id"),
        (lambda saver: saver.copy_thread("t", "t"), tlstore.Conflict, "already has a history"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(repo, call, error, words):
    saver = TLStoreSaver(repo)
    say(chat(saver), "a")
    before = list(saver.list(None))
    with pytest.raises(error, match=words):
        call(saver)
    assert list(saver.list(None)) == before
