"""Listing, watching, rewinding and forking."""

import pytest

from tests.messages import assistant, call, contents, user
from tlstore import Conflict, InvalidInput, NotFound, TurnConflict


def ids_of(items):
    return [item.id for item in items]


@pytest.mark.parametrize("count", [7, 600])
def test_list_filters_and_pages_newest_change_first(repo, count):
    ids = [f"a:{n}" for n in range(count)]
    with repo.transaction():
        repo.create("root")
        for id in ids:
            repo.create(id, parent_id="root")
        repo.create("a;")
    repo.update("a:0", lambda session: (setattr(session, "pinned", True), session.messages.append(user("Hi"))))
    children = ["a:0", *ids[:0:-1]]
    for filters, expected in [
        ({}, ["a:0", "a;", *children[1:], "root"]),
        ({"prefix": "a:"}, children),
        ({"parent_id": "root"}, children),
        ({"parent_id": None}, ["a;", "root"]),
        ({"pinned": True}, ["a:0"]),
        ({"pinned": False, "prefix": "a", "parent_id": "root"}, children[1:]),
    ]:
        found = []
        while page := repo.list(**filters, cursor=found[-1] if found else None, limit=count // 3):
            found += page
        assert ids_of(found) == expected
    assert (repo.list()[0].message_count, repo.list()[0].pinned) == (1, True)


def test_watch_yields_changes_and_deletions_from_another_process_and_resumes(repo, chat, elsewhere):
    feed, filtered = repo.watch(timeout=0), repo.watch(id="s", timeout=0)
    elsewhere("repo.create('a')", "repo.delete('s')", "repo.create('s')", "repo.rename('a', 'T')")
    changes = list(feed)
    assert [(change.id, change.deleted) for change in changes] == [("s", True), ("s", False), ("a", False)]
    assert changes[0].uuid == chat.uuid != changes[1].uuid
    assert list(filtered) == changes[:2]
    assert list(repo.watch(changes[0].revision, timeout=0)) == changes[1:]
    with pytest.raises(InvalidInput):
        repo.watch(id="")


def test_watch_waits_for_a_change(path, repo, spawn):
    feed = repo.watch(timeout=60)
    spawn("import sys, tlstore; tlstore.open(sys.argv[1]).create('late')", path)
    assert next(feed).id == "late"


def test_watch_misses_nothing_of_a_long_backlog(repo):
    with repo.transaction():
        ids = [repo.create(str(n)).id for n in range(450)]
    assert ids_of(repo.watch(0, timeout=0)) == ids


def test_rewind_removes_later_messages_with_their_turns_questions_and_waits(repo, chat):
    chat.commit_turn("kept", [user("a")])
    repo.questions.ask("s", "earlier", {})
    removed = chat.commit_turn("removed", [user("b"), call("c")])
    repo.questions.ask("s", "later", {}, call_id="c")
    repo.create("child", parent_id="s")
    repo.children.wait("s", ["child"])
    stale = chat.session()
    assert repo.rewind("s", before=removed.entry_ids[0]) == 2
    session = chat.session()
    assert (ids_of(session.questions), session.child_wait, session.context_epoch) == (["earlier"], None, 1)
    assert not chat.commit_turn("kept", [user("a")]).newly_committed and chat.get_turn("removed") is None
    with pytest.raises(TurnConflict, match="rewind"):
        chat.commit_turn("removed", [user("b"), call("c")])
    stale.messages.append(assistant("late"))
    with pytest.raises(Conflict, match="rewound"):
        repo.checkpoint(stale)
    with pytest.raises(NotFound):
        repo.rewind("s", before=removed.entry_ids[0])
    assert chat.read_messages() == [user("a")]


def test_rewind_ends_a_turn_whose_messages_a_checkpoint_stored(repo, chat):
    turn = repo.update("s", lambda session: session.messages.append(user("a"))).messages
    chat.commit_turn("t", turn)
    repo.rewind("s", before=turn[0].id)
    with pytest.raises(TurnConflict, match="rewind"):
        chat.commit_turn("t", turn)


def test_rewinding_into_an_archive_whose_summary_is_gone_unarchives_the_rest(repo, chat):
    ids = chat.append([user("a"), user("b")]).entry_ids
    base = chat.session()
    staged = base.copy()
    staged.archive(through=ids[1], summary="short")
    repo.checkpoint_retrieval_window(base, staged)
    chat.pop()
    repo.rewind("s", before=ids[1])
    assert chat.read_messages() == [user("a")]


def test_a_fork_has_the_history_before_a_message_and_is_independent(repo):
    repo.create("s", model="m", metadata={"k": 1})
    chat = repo.durable("s")
    first, second = (chat.commit_turn(text, [user(text)]).entry_ids[0] for text in "ab")
    fork = repo.fork("s", "fork", before=second)
    assert (ids_of(fork.messages), fork.model, fork.metadata, fork.parent_id) == ([first], "m", {"k": 1}, None)
    assert [repo.durable("fork").commit_turn(text, [user(text)]).newly_committed for text in "ab"] == [False, True]
    fork.messages[0] = fork.messages[0].replace(content="A")
    repo.save(fork)
    assert (contents(fork.messages), contents(chat.read_messages())) == (["A", "b"], ["a", "b"])
    with pytest.raises(Conflict, match="'fork' already exists"):
        repo.fork("s", "fork")


def test_a_call_on_a_missing_session_names_it(repo):
    for use in (
        lambda: repo.rename("missing", "T"),
        lambda: repo.fork("missing", "new"),
        lambda: repo.rewind("missing", before="m"),
        lambda: repo.durable("missing", create=False),
    ):
        with pytest.raises(NotFound, match="'missing'"):
            use()
    assert repo.list() == []
