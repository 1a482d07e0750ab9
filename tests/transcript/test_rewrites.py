"""Staged rewrites."""

import pytest

from tests.messages import assistant, call, contents, result, system, user
from tlstore import Conflict, InvalidInput, NotFound, Session


@pytest.fixture
def base(chat):
    chat.append([system("rules"), user("a"), call("c", "archive_context"), result("c"), assistant("b")])
    return chat.session()


def archived(base, index, summary=None):
    staged = base.copy()
    staged.archive(through=staged.messages[index].id, summary=summary)
    return staged


def test_a_message_that_arrives_during_an_archive_follows_the_summary(repo, chat, base, elsewhere):
    base.messages.append(user("unsaved"))
    staged = archived(base, -1, user("summary"))
    elsewhere("repo.durable('s').append([{'role': 'user', 'content': 'late'}])")
    repo.checkpoint_retrieval_window(base, staged)
    assert contents(chat.read_messages()) == ["rules", "summary", "late"]
    assert base == staged == repo.load("s") and base.context_epoch == 1
    assert [entry.content for entry in chat.transcript() if entry.archived][-2:] == ["b", "unsaved"]
    assert [hit.session_id for hit in repo.search("unsaved")] == ["s"]


def test_archiving_twice_leaves_each_message_active_or_under_one_event(repo, chat, base):
    repo.checkpoint_retrieval_window(base, archived(base, 3, "first"))
    base.messages.append(user("c"))
    repo.checkpoint_retrieval_window(base, archived(base, -2, user("second")))
    assert contents(chat.read_messages(1)) == contents(chat.read_messages()) == ["rules", "second", "c"]
    first, second = base.archives
    repo.rewind("s", before=second.summary_id)
    assert [message.id for message in chat.messages(archived=False)][1] == first.summary_id
    repo.rewind("s", before=first.summary_id)
    assert chat.read_messages() == [system("rules"), user("a"), call("c", "archive_context"), result("c")]
    assert repo.load("s").archives == []


def test_unsaved_messages_are_archived_after_a_base_that_has_moved(repo, chat, base):
    base.messages.append(user("unsaved"))
    staged = archived(base, -1, user("summary"))
    repo.update("s", lambda theirs: theirs.messages.__setitem__(slice(0), [system("-") for _ in range(500)]))
    repo.checkpoint_retrieval_window(base, staged)
    assert contents(base.messages)[-3:] == ["b", "unsaved", "summary"]


def test_an_archive_never_splits_a_call_group_or_covers_an_open_one(repo, chat, base):
    assert [message.archived for message in archived(base, 2).messages] == [False, True, False, False, False]
    base.messages.append(call("open"))
    repo.checkpoint_retrieval_window(base, archived(base, -1))
    assert chat.read_messages(repair=False) == [system("rules"), call("open")]
    with pytest.raises(InvalidInput, match="can be archived"):
        archived(base, -1)
    with pytest.raises(NotFound):
        base.copy().archive(through="unknown")


def rewrite_prompt(staged):
    staged.messages[0] = staged.messages[0].replace(content="new rules")


STAGINGS = {
    "checkpoint_retrieval_window": lambda staged: staged.archive(through=staged.messages[1].id, summary="short"),
    "checkpoint_prompt_rewrite": rewrite_prompt,
    "checkpoint_manual_archive_rejection": lambda staged: staged.reject_archive_request("c", "too early"),
    "checkpoint_manual_archive_consumption": lambda staged: staged.consume_archive_request("c"),
}
TRESPASSES = [
    lambda staged: staged.messages.__setitem__(1, staged.messages[1].replace(content="other")),
    lambda staged: staged.messages.__setitem__(0, staged.messages[0].replace(name="other")),
    lambda staged: staged.messages.append(user("extra")),
    lambda staged: staged.messages.pop(),
    lambda staged: staged.metadata.update(k=1),
    lambda staged: setattr(staged, "title", "T"),
]


def stage(base, method):
    staged = base.copy()
    STAGINGS[method](staged)
    return staged


@pytest.mark.parametrize("restored", [False, True])
@pytest.mark.parametrize("method", STAGINGS)
def test_a_rewrite_commits_with_unsaved_and_foreign_messages(repo, chat, base, method, restored):
    base.messages.append(user("unsaved"))
    staged = stage(base, method)
    if restored:
        staged = Session.from_dict(staged.to_dict())
    expected = staged.read_messages()
    chat.append([user("late")])
    getattr(repo, method)(base, staged)
    assert chat.read_messages() == [*expected[:-1], user("late"), user("unsaved")]
    assert base == staged == repo.load("s")
    assert base.context_epoch == (0 if method.endswith("consumption") else 1)
    assert repo.load("s").archive_requests() == ([] if "manual" in method else ["c"])
    assert any(entry.is_error and "too early" in entry.content for entry in chat.transcript()) == ("reject" in method)


@pytest.mark.parametrize("method", STAGINGS)
def test_a_rewrite_refuses_changes_other_than_its_own_kind(repo, base, method):
    for trespass in TRESPASSES + [
        change for name, change in STAGINGS.items() if name != method and "manual" not in name
    ]:
        staged = stage(base, method)
        trespass(staged)
        with pytest.raises(InvalidInput, match="session 's'"):
            getattr(repo, method)(base, staged)
    assert repo.load("s") == base


@pytest.mark.parametrize("change", [TRESPASSES[0], TRESPASSES[3]])
@pytest.mark.parametrize("method", STAGINGS)
def test_a_rewrite_of_a_changed_base_changes_nothing(repo, base, method, change):
    base.messages.append(user("unsaved"))
    staged = stage(base, method)
    stored, before = repo.update("s", change), (base.to_dict(), staged.to_dict())
    with pytest.raises(Conflict, match="stage it again"):
        getattr(repo, method)(base, staged)
    assert repo.load("s") == stored and (base.to_dict(), staged.to_dict()) == before


@pytest.mark.parametrize("method", ["checkpoint_retrieval_window", "checkpoint_manual_archive_consumption"])
def test_a_plain_save_of_a_staged_copy_names_the_call_to_make(repo, base, method):
    with pytest.raises(InvalidInput, match=method[:20]):
        repo.save(stage(base, method))


def test_rewinding_and_forking_past_archives_keep_counts_caches_and_large_bodies_right(repo, other, chat):
    large = "x" * 100_000
    ids = chat.append([user(large), user("b"), user(large), user("d"), user("e")]).entry_ids
    for through in (ids[0], ids[3]):
        base = chat.session()
        staged = base.copy()
        staged.archive(through, "summary")
        repo.checkpoint_retrieval_window(base, staged)
    watcher, stale = other.durable("s"), other.load("s")
    assert contents(watcher.read_messages()) == ["summary", "e"]
    fork = repo.fork("s", "fork", before=ids[2])
    assert repo.rewind("s", before=ids[2]) == 4
    other.save(stale)
    assert stale.messages == fork.messages == other.load("s").messages
    assert contents(watcher.read_messages()) == ["summary", "b"]
    assert {(each.message_count, each.archived_count) for each in repo.list()} == {(3, 1)} and repo.check() == []
    for id in ("s", "fork"):
        repo.rewind(id, before=ids[0])
    assert repo.stats().blobs == 0 and repo.check() == []
