"""What a caller holds of a snapshot: copies of its messages, and parts of its metadata."""

import asyncio
import copy

import pytest

import tlstore
from tests.messages import call, contents, user

READS = {
    "snapshot": lambda session, chat: session.read_messages(),
    "another snapshot": lambda session, chat: session.copy().read_messages(repair=False),
    "handle": lambda session, chat: chat.read_messages(),
    "newest": lambda session, chat: session.read_messages()[1:],
    "oldest": lambda session, chat: session.read_messages()[:-1],
}


@pytest.fixture
def session(chat):
    chat.append([user("a"), user("b")])
    return chat.session()


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("save", ["save", "checkpoint"])
def test_read_messages_cannot_take_the_place_of_the_messages(repo, chat, session, read, save):
    history = [*READS[read](session, chat), user("c")]
    with pytest.raises(tlstore.InvalidInput, match="copies without ids"):
        session.messages = history
    assert contents(session.messages) == ["a", "b"]
    session.messages[:] = history
    with pytest.raises(tlstore.InvalidInput, match="copies without ids"):
        getattr(repo, save)(session)
    assert contents(chat.read_messages()) == ["a", "b"]


def test_an_awaited_read_cannot_take_the_place_of_the_messages(path, session):
    async def main():
        async with tlstore.aio.open(path) as store:
            chat = await store.durable("s")
            await store.rename("s", "It opens the writer, which serves cached reads")
            for _ in range(2):
                with pytest.raises(tlstore.InvalidInput):
                    session.messages = await chat.read_messages()

    asyncio.run(main())


@pytest.mark.parametrize(
    ("change", "saved", "checkpointed"),
    [
        (lambda messages: messages[1:], "b", "ab"),
        (lambda messages: [], "", "ab"),
        (lambda messages: [user("a"), user("b"), user("c")], "abc", "ababc"),
        (lambda messages: [messages[1], messages[0].to_dict()], "ba", "aba"),
    ],
    ids=["trim", "clear", "replace with equal content", "move"],
)
def test_trimming_clearing_and_replacing_work_after_a_read(repo, session, change, saved, checkpointed):
    for save, expected in [(repo.save, saved), (repo.checkpoint, checkpointed)]:
        fork = repo.fork("s", save.__name__)
        fork.read_messages()
        fork.messages = change(fork.messages)
        save(fork)
        assert "".join(contents(repo.load(fork.id).messages)) == expected


def test_a_repaired_result_can_be_stored_and_a_history_given_to_another_session(repo, chat, session):
    session.messages.append(call("c"))
    repo.save(session)
    history = session.read_messages()
    session.messages = [*session.messages[1:], history[-1]]
    repo.save(session)
    assert chat.read_messages(repair=False) == history[1:]
    other = repo.fork("s", "other")
    other.messages = history
    repo.save(other)
    assert other.read_messages() == history


@pytest.mark.parametrize("merge", ["save", "in memory"])
def test_held_lists_and_their_unchanged_items_stay_live_through_a_merge(repo, session, merge):
    item = {"done": False}
    todo = [item]
    session.metadata["plan"] = {"todo": todo}
    repo.save(session)
    for change in (lambda theirs: theirs.append("last"), lambda theirs: theirs.insert(0, "first")):
        latest = repo.update("s", lambda theirs, change=change: change(theirs.metadata["plan"]["todo"]))
        repo.save(session) if merge == "save" else session.merge(latest)
    todo.append("mine")
    item["done"] = True
    assert repo.save(session).conflicts == []
    assert repo.load("s").metadata == {"plan": {"todo": ["first", {"done": True}, "last", "mine"]}}


@pytest.mark.parametrize(("empty", "changed"), [([], [1]), ({}, {"k": 1})])
def test_a_merge_into_a_value_held_under_two_keys_changes_one(repo, session, empty, changed):
    session.metadata.update(dict.fromkeys("ab", copy.copy(empty)))
    repo.save(session)
    repo.update("s", lambda theirs: theirs.metadata.update(a=changed))
    for _ in range(2):
        repo.save(session)
    assert repo.load("s").metadata == {"a": changed, "b": empty}
