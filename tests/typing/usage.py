"""The API as a typed program uses it. Each `type: ignore` marks a misuse that the checker must keep reporting."""

from collections.abc import Iterator
from typing import Any, Literal, TypedDict, assert_type

import tlstore
import tlstore.aio
from tlstore import Message, SaveResult, Session, SessionSummary, TurnCommit, TurnOutcome


class UserMessage(TypedDict):
    role: Literal["user"]
    content: str


HELLO: UserMessage = {"role": "user", "content": "Hi"}


def pin(session: Session) -> None:
    session.pinned = True


def use(path: str) -> None:
    with tlstore.open(path, policy=tlstore.PersistencePolicy(redact_secrets=True)) as repo:
        chat = repo.durable("sync")
        commit = assert_type(chat.commit_turn("t1", [HELLO, Message({"role": "assistant"})]), TurnCommit)
        chat.finalize_turn("t2", [], outcome=TurnOutcome.ERROR, expected_head=commit.head)
        assert_type(chat.read_messages(limit=10), list[dict[str, Any]])
        assert_type(chat.transcript()[0].content, str)
        assert_type(repo.load("sync"), Session | None)

        session = chat.session()
        assert_type(session.revision, int)
        assert_type(session.parent_id, str | None)
        session.messages.append(HELLO)
        session.metadata["step"] = 1
        session.status = "running"
        with repo.transaction():
            assert_type(repo.checkpoint(session), SaveResult)
            repo.update("sync", pin)

        staged = session.copy()
        staged.archive(through=commit.entry_ids[0], summary="A greeting.")
        repo.checkpoint_retrieval_window(session, staged)
        assert_type(repo.list(pinned=True), list[SessionSummary])
        assert_type(repo.watch(timeout=0), Iterator[tlstore.Change])
        with repo.acquire("sync", "run") as run:
            run.finalize(session)


async def use_async(path: str) -> None:
    async with tlstore.aio.open(path) as repo:
        chat = await repo.durable("async")
        assert_type(await chat.commit_turn("t1", [HELLO]), TurnCommit)
        assert_type(await chat.read_messages(repair=False), list[dict[str, Any]])
        session = await chat.session()
        session.title = "Greeting"
        assert_type(await repo.save(session, strict=True), SaveResult)
        assert_type(await repo.atomically(lambda sync: sync.rename("async", "Hello")), bool)
        async for change in repo.watch(0, timeout=0):
            assert_type(change.revision, int)
        async with repo.acquire("async", "run") as run:
            assert_type(await run.load("async"), Session | None)


async def misuse(repo: tlstore.SessionRepository, awaited: tlstore.aio.SessionRepository, session: Session) -> None:
    session.status = "asleep"  # type: ignore[assignment]
    session.tasks = []  # type: ignore[assignment]
    repo.save(repo.load("missing"))  # type: ignore[arg-type]
    repo.durable("s").commit_turn("t", ["text"])  # type: ignore[list-item]
    await awaited.rename("s", 5)  # type: ignore[arg-type]
