"""A small store with every kind of data in it, and what it reads back as."""

import asyncio
import json
from pathlib import Path

import tlstore
from tests.messages import assistant, call, result, system, user

FOLDER = Path(__file__).parent
CLAUDE_KEY = {"project_key": "project", "session_id": "session"}
ADK_KEY = {"app_name": "app", "user_id": "user", "session_id": "session"}
THREAD = {"configurable": {"thread_id": "thread"}}


def write_history(repo):
    repo.create("chat", model="model-1", metadata={"nested": {"n": 2**64 + 1}, "odd \ud83d": [float("inf")]})
    chat = repo.durable("chat")
    chat.commit_turn("t1", [system("Be brief."), user("first"), call("c1", "archive_context"), result("c1")])
    chat.commit_turn("t2", [user("项目 \0 \ud83d"), assistant("long " * 1000)])
    chat.finalize_turn("t3", [user("to be removed"), user("to be edited")], outcome=tlstore.TurnOutcome.ERROR)
    chat.abort_turn("t4", "stopped")
    chat.append_draft("t5", "half a sent")
    chat.append([tlstore.Message(user("a rare zebra"), id="own-id")])
    session = chat.session()
    del session.messages[6]
    session.messages[6] = session.messages[6].replace(content="edited")
    session.messages.insert(5, user("inserted"))
    session.title, session.pinned = "A title", True
    repo.save(session)
    staged = session.copy()
    staged.consume_archive_request("c1")
    repo.checkpoint_manual_archive_consumption(session, staged)
    staged.archive(through=staged.messages[3].id, summary="So far.")
    repo.checkpoint_retrieval_window(session, staged)
    repo.fork("chat", "fork")
    repo.durable("deleted").delete()
    tree = repo.durable("tree")
    reply = tree.commit_turn("t1", [user("Hi"), assistant("set aside")]).entry_ids[1]
    tree.annotate(reply, {"rating": -1})
    repo.branch("tree", before=reply)


def write_control_plane(repo):
    repo.create("child", parent_id="chat")
    repo.create("finished", parent_id="chat")
    repo.children.finish("finished", "completed", user("report"))
    repo.children.wait("chat", ["child"])
    repo.tasks.set("chat", [{"do": "this"}], 3)
    repo.permissions.set_mode("chat", "ask")
    for name in ("pending", "answered", "claimed"):
        repo.questions.ask("chat", name, {"text": "sure?"})
    for name in ("answered", "claimed"):
        repo.questions.answer("chat", name, "yes")
    repo.questions.claim("chat", "claimed")
    repo.usage.append("chat", {"input_tokens": 7}, key="request-1")
    repo.state.set("app", "theme", "dark")
    repo.records.put("chat", "space", {"key": b"\x00\xff"})
    repo.inbox.deliver("child", user("go"), message_id="input-1")
    with repo.acquire("child", "worker") as run:
        run.inbox.admit(run.load("child"))
        repo.loops.start("child", "op-1", {"steps": 3}, by="chat")
        run.loops.checkpoint(run.load("child"), *run.loops.claim())
    repo.acquire("fork", "never released", ttl=0.001)


def frameworks(repo):
    from langgraph.graph import START, MessagesState, StateGraph

    from tlstore.adapters import adk, claude_agent, langgraph, openai_agents

    graph = (
        StateGraph(MessagesState).add_node("reply", lambda _: {"messages": [("ai", "hello")]}).add_edge(START, "reply")
    )
    return (
        openai_agents.TLStoreSession("openai", repo),
        graph.compile(langgraph.TLStoreSaver(repo)),
        claude_agent.TLStoreSessionStore(repo),
        adk.TLStoreSessionService(repo),
    )


async def write_frameworks(repo):
    from google.adk.events import Event, EventActions

    openai, graph, claude, adk = frameworks(repo)
    await openai.add_items([user("hi")])
    for text in ("one", "two"):
        await graph.ainvoke({"messages": [("user", text)]}, THREAD)
    for key in (CLAUDE_KEY, CLAUDE_KEY | {"subpath": "subagents/a"}):
        await claude.append(key, [{"type": "user", "uuid": "u1", "message": user("hi")}])
    actions = EventActions(state_delta={"step": 1, "user:name": "n", "app:mode": "m"})
    await adk.append_event(await adk.create_session(**ADK_KEY), Event(author="user", actions=actions))
    await write_conversation(conversations(repo))


def conversations(repo):
    from tlstore.adapters.pydantic_ai import TLStoreConversationStore

    return TLStoreConversationStore(repo)


async def write_conversation(store):
    """One with a branch, which waits on an approval."""
    from tests.adapters.pydantic_ai.conversations import turn

    await turn(store, "talk", "weather Oslo")
    await turn(store, "talk", "book Oslo")
    record = await store.update("talk", title="Oslo", metadata={"team": "red"})
    await store.branch("talk", at=4, expected_revision=record.revision)
    await turn(store, "talk", "instead")


async def read_conversations(store):
    """Each record, with the entries of each of its lines."""
    found = []
    for listed in await store.list_conversations():
        # After its record has been read, an entry that damage hides can be told from one that never existed.
        if (record := await store.read_record(listed.conversation_id)) is None:
            continue
        lines = [await store.read_history(tip) for tip in (record.head_id, *record.branches)]
        # Named fields only, since each release of the framework adds more.
        entries = [[[each.id, [part.part_kind for part in each.message.parts]] for each in line] for line in lines]
        waiting = {tip: [call.args for call in each.approvals] for tip, each in _paused_branches(record).items()}
        found.append([record.conversation_id, record.revision, record.title, record.metadata, entries, waiting])
    return found


def _paused_branches(record):
    return getattr(record, "branch_deferred_tool_requests", {})  # which 2.81 lacks


async def read_frameworks(repo):
    openai, graph, claude, adk = frameworks(repo)
    session = await adk.get_session(**ADK_KEY)
    found = {
        "openai": await openai.get_items(),
        "langgraph": [
            [m.content for m in state.values.get("messages", [])] for state in graph.get_state_history(THREAD)
        ],
        "claude": [await claude.load(CLAUDE_KEY), await claude.list_subkeys(CLAUDE_KEY)],
        "adk": [session.state, [event.id for event in session.events]],
    }
    # Format 1 had no Pydantic AI store.
    return found | ({"pydantic-ai": talks} if (talks := await read_conversations(conversations(repo))) else {})


def contents(repo):
    """All that the public calls say of a store, as JSON values."""
    sessions = {summary.id: repo.load(summary.id).to_dict() for summary in repo.list()}
    for id, session in sessions.items():
        del session["base"], session["version"]
        session["inbox"] = [[item.receipt, item.message.to_dict()] for item in repo.inbox.pending(id)]
        session["usage"] = repo.usage.records(id)
    chat = repo.durable("chat")
    found = {
        "sessions": sessions,
        "turns": [[chat.get_turn(f"t{n}"), chat.committed_turn_entry_ids(f"t{n}")] for n in range(1, 6)],
        "drafts": chat.drafts(),
        "context": chat.read_messages(),
        "children": repo.children.outcomes("chat"),
        "loop": repo.loops.outcome("child", "op-1"),
        "state": repo.state.items("app"),
        "records": [[key, value.hex()] for key, value in repo.records.scan("chat", "space")],
        "changes": list(repo.watch(0, timeout=0)),
        "search": [[hit.session_id, hit.entry_id] for hit in sorted(repo.search("zebra"))],
        "frameworks": asyncio.run(read_frameworks(repo)),
    }
    return json.loads(json.dumps(found))


def write(path):
    with tlstore.open(path) as repo:
        write_history(repo)
        write_control_plane(repo)
        asyncio.run(write_frameworks(repo))
    with tlstore.open(path, require_lease=True) as repo:
        return contents(repo)
