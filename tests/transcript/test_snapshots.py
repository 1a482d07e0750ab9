"""Loading, merging and publishing snapshots."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.messages import contents, user
from tlstore import Conflict, InvalidInput, LostEdit, Message, NotFound, Session, SessionDeleted


@pytest.fixture
def session(chat):
    chat.append([user(text) for text in "abc"])
    return chat.session()


def text_of(source):
    return "".join(contents(source.read_messages(repair=False)))


def edit(session, index, text):
    session.messages[index] = session.messages[index].replace(content=text)


def test_a_rename_a_pin_and_an_append_survive_a_stale_save(repo, chat, session, elsewhere):
    elsewhere(
        "repo.rename('s', 'Trip')",
        "repo.update('s', lambda s: setattr(s, 'pinned', True))",
        "repo.durable('s').append([{'role': 'user', 'content': 'X'}])",
    )
    held = session.messages
    held.append(user("d"))
    assert repo.save(session) == (session.revision, session.head, [])
    assert session == repo.load("s", cached=False) and session.messages is held
    assert (session.title, session.pinned, text_of(session)) == ("Trip", True, "abcXd")


def test_a_generated_title_never_replaces_a_persons(repo, session):
    assert repo.rename("s", "Auto", generated=True) and repo.rename("s", "Auto 2", generated=True)
    repo.rename("s", "Mine")
    repo.fork("s", "fork")
    for id in ("s", "fork"):
        assert not repo.rename(id, "Late", generated=True)
        assert repo.load(id).title == "Mine"


def test_different_keys_and_removals_all_survive(repo, chat, session, elsewhere):
    session.metadata.update(nested={"old": 0}, gone=1)
    repo.save(session)
    elsewhere(
        "s = repo.load('s'); s.metadata['nested']['theirs'] = 1; s.metadata['top'] = 1",
        "del s.metadata['gone'], s.messages[1]; repo.save(s)",
    )
    nested = session.metadata["nested"]
    nested["ours"] = 2
    del nested["old"]
    assert repo.save(session).conflicts == []
    assert session.metadata == repo.load("s").metadata == {"nested": {"theirs": 1, "ours": 2}, "top": 1}
    assert text_of(chat) == text_of(session) == "ac" and session.metadata["nested"] is nested


def test_each_conflict_is_reported_with_its_losing_value(repo, session):
    theirs, ids = session.copy(), [message.id for message in session.messages]
    theirs.title, theirs.model, theirs.status, theirs.metadata = "T", "T", "error", {"k": "T"}
    session.title, session.model, session.status, session.metadata = "O", "O", "running", {"k": "O"}
    theirs.messages[:] = [message.replace(content="T") for message in theirs.messages[:2]]
    session.messages[:] = [message.replace(content="O") for message in session.messages[::2]]
    repo.save(theirs)
    assert sorted(repo.save(session).conflicts) == sorted(
        [
            LostEdit(("title",), "T", "O"),
            LostEdit(("status",), "error", "running"),
            LostEdit(("model",), "O", "T"),
            LostEdit(("metadata", "k"), "O", "T"),
            LostEdit(("messages", ids[0]), user("T"), user("O")),
            LostEdit(("messages", ids[1]), user("T"), ...),
            LostEdit(("messages", ids[2]), ..., user("O")),
        ]
    )
    assert session == repo.load("s") and text_of(session) == "TT"


def test_strict_refuses_any_foreign_change(repo, chat, session):
    for change in (lambda: repo.rename("s", "T"), chat.pop, lambda: repo.tasks.set("s", [1], 1)):
        session.metadata["k"] = session.revision
        repo.save(session, strict=True)
        change()
        with pytest.raises(Conflict, match="'s' has changed"):
            repo.save(session, strict=True)
        repo.save(session)


def test_reordering_or_repeating_messages_is_refused(repo, chat, session):
    a, b, c = session.messages
    new = Message(user("d"))
    for wrong in ([b, a, c], [a, b, c, a], [a, b, c, new, new]):
        session.messages = wrong
        with pytest.raises(InvalidInput, match="repeated or out of"):
            repo.save(session)
    session = chat.session()
    with repo.transaction():
        repo.save(session)
        session.messages.reverse()
        with pytest.raises(InvalidInput, match="repeated or out of"):
            repo.save(session)
    assert text_of(chat) == "abc"


def test_a_trimmed_checkpoint_leaves_the_history_whole(repo, chat, session):
    del session.messages[:2]
    session.messages.append(user("d"))
    repo.checkpoint(session)
    repo.update("s", lambda theirs: edit(theirs, 0, "A"))
    session.messages.append(user("e"))
    repo.save(session)
    assert (text_of(chat), text_of(session)) == ("Abcde", "cde")


def test_an_insertion_keeps_its_place_when_its_neighbour_is_removed_and_the_rest_move(repo, chat, session):
    theirs = chat.session()
    del theirs.messages[2]
    theirs.messages[:0] = [user("-") for _ in range(300)]
    repo.save(theirs)
    session.messages.insert(2, user("X"))
    repo.save(session)
    assert text_of(chat).lstrip("-") == "abX"


def test_an_insertion_goes_before_a_message_that_a_copy_has_saved(repo, chat, session):
    session.messages.append(user("e"))
    repo.save(session.copy())
    session.messages.insert(3, user("d"))
    repo.save(session)
    assert text_of(chat) == text_of(session) == "abcde"


def test_a_removal_can_be_undone(repo, chat, session):
    removed = session.messages.pop(1)
    repo.save(session)
    session.messages.insert(1, removed)
    repo.save(session)
    assert contents(chat.messages(removed.id)) == ["c"]
    edit(session, 1, "B")
    repo.save(session)
    assert text_of(chat) == "aBc"


def test_a_restored_edit_survives_a_move_of_its_message(repo, chat, session):
    edit(session, 1, "B")
    restored = Session.from_dict(Session.from_dict(session.to_dict()).to_dict())
    repo.update("s", lambda theirs: theirs.messages.__setitem__(slice(0), [user("-") for _ in range(300)]))
    assert repo.save(restored).conflicts == []
    assert text_of(chat).lstrip("-") == "aBc"


@pytest.mark.parametrize("recreate", [False, True])
def test_a_snapshot_of_a_deleted_lifetime_resurrects_nothing(repo, session, elsewhere, recreate):
    elsewhere("repo.delete('s')", "repo.create('s')" if recreate else "")
    for write in (repo.save, repo.checkpoint, repo.finalize, repo.save_control_plane):
        with pytest.raises(SessionDeleted, match="'s'"):
            write(session)
    now = repo.load("s")
    assert now.messages == [] and now.revision > session.revision and now.uuid != session.uuid if recreate else not now


def test_order_and_merges_ignore_the_clock(repo, chat, session, monkeypatch):
    for index, clock in enumerate([lambda: 5.0, itertools.count(1e6, -1000).__next__, lambda: 2e9, lambda: 0.0]):
        monkeypatch.setattr(time, "time", clock)
        chat.commit_turn(f"t{index}", [user("T")])
        session.messages.append(user(str(index)))
        session.title = str(index)
        assert repo.save(session).conflicts == []
        repo.create(f"new{index}")
    assert text_of(repo.load("s", cached=False)) == "abcT0T1T2T3"
    assert [summary.id for summary in repo.list()] == ["new3", "s", "new2", "new1", "new0"]


def test_order_and_merges_ignore_the_time_zone(repo, session, elsewhere, monkeypatch):
    monkeypatch.setenv("TZ", "XXX+12")
    elsewhere("repo.durable('s').append([{'role': 'user', 'content': 'X'}])")
    session.messages.append(user("d"))
    assert repo.save(session).conflicts == [] and text_of(session) == "abcXd"


def test_each_counter_moves_only_with_its_fields(repo, session):
    names = ("revision", "head", "title_version", "metadata_version", "context_epoch")
    for change, expected in [
        (lambda: None, set()),
        (lambda: session.metadata.update(k=1), {"revision"}),
        (lambda: setattr(session, "status", "running"), {"revision"}),
        (lambda: session.messages.pop(), {"revision", "head"}),
        (lambda: setattr(session, "pinned", True), {"revision", "metadata_version"}),
        (lambda: setattr(session, "model", "m"), {"revision", "metadata_version"}),
        (lambda: setattr(session, "title", "t"), {"revision", "metadata_version", "title_version"}),
    ]:
        before = session.copy()
        change()
        repo.save(session)
        assert {name for name in names if getattr(session, name) > getattr(before, name)} == expected


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *(("tasks", "tasks.set"), ("task_version", "tasks.set"), ("permission", "set_mode"), ("id", "the store")),
        *(("child_wait", "children.wait"), ("questions", "questions.ask"), ("loop", "loops.start")),
    ],
)
def test_assigning_a_guarded_field_names_the_call_to_make(session, name, way):
    with pytest.raises(InvalidInput, match=way):
        setattr(session, name, None)


def test_create_is_atomic_and_records_the_family(repo):
    assert repo.load("root") is None and repo.update("root", print) is None
    repo.create("root", model="m", metadata={"k": 1})
    assert repo.load_or_create("root", model="other").model == "m"
    repo.create("child", parent_id="root")
    grandchild = repo.create("grandchild", parent_id="child")
    assert (grandchild.parent_id, grandchild.root_id) == ("child", "root")
    with pytest.raises(Conflict, match=r"'root' already exists; use load_or_create"):
        repo.create("root")
    with pytest.raises(NotFound, match="'missing'"):
        repo.create("orphan", parent_id="missing")
    assert repo.load("orphan") is None


def test_a_new_session_is_created_by_its_first_save(repo):
    session = Session("new", model="m", metadata={"k": 1}, messages=[user("a")])
    retry = session.copy()
    repo.save(session)
    repo.save(retry)
    assert session == retry == repo.load("new") and text_of(session) == "a"
    with pytest.raises(Conflict, match="already exists"):
        repo.save(Session("new"))


def test_an_unsaved_copy_does_not_resurrect_its_session(repo):
    session = Session("new", messages=[user("a")])
    repo.save(session.copy())
    repo.delete("new")
    with pytest.raises(SessionDeleted):
        repo.save(session)


def test_saving_the_control_plane_of_a_new_session_keeps_its_messages_for_later(repo):
    session = Session.from_dict(Session("new", messages=[user("a")]).to_dict())
    repo.save_control_plane(session)
    assert (text_of(session), repo.load("new").messages) == ("a", [])
    repo.save(session, strict=True)
    assert text_of(repo.load("new")) == "a"


def test_a_control_plane_snapshot_removes_no_message(repo, chat, session):
    plane = repo.load_control_plane("s")
    assert plane.messages == []
    for number, write in enumerate((repo.save_control_plane, repo.save, repo.checkpoint, repo.finalize, repo.save)):
        plane.messages, plane.metadata["n"] = [], number
        write(plane)
    session.messages[:] = [user("unsaved")]
    repo.save_control_plane(session)
    assert (text_of(chat), text_of(session), session.metadata) == ("abc", "unsaved", {"n": 4})


@pytest.mark.parametrize(
    ("status", "prepare", "settled"),
    [
        ("suspended", lambda repo: None, "idle"),
        ("suspended", lambda repo: repo.questions.ask("s", "q", {}), "suspended"),
        ("completed", lambda repo: None, "completed"),
        ("completed", lambda repo: repo.inbox.deliver("s", user("more")), "idle"),
        ("completed", lambda repo: repo.inbox.deliver("s", user("note"), wake=False), "completed"),
    ],
)
def test_finalize_settles_the_status_against_the_store(repo, chat, session, status, prepare, settled):
    prepare(repo)
    session.status = status
    session.messages.clear()
    repo.finalize(session)
    assert (session.status, repo.load("s").status, text_of(chat)) == (settled, settled, "abc")


def test_a_failing_update_writes_nothing(repo, session):
    def mutate(latest):
        latest.title = "T"
        repo.create("side effect")
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        repo.update("s", mutate)
    assert repo.load("s") == session and repo.load("side effect") is None


def test_a_rolled_back_save_is_not_published_and_its_retry_keeps_the_ids(repo, other, chat, session):
    session.messages.append(user("d"))
    revision = session.revision
    with pytest.raises(KeyError), repo.transaction():
        repo.save(session)
        inside = repo.load("s")
        assert (text_of(chat), text_of(other.load("s"))) == ("abcd", "abc")
        raise KeyError
    assert (session.revision, text_of(chat)) == (revision, "abc")
    chat.append([user("X")])
    with pytest.raises(Conflict, match="rolled back"):
        repo.save(inside)
    repo.save(session)
    assert text_of(chat) == "abcXd" and session.messages[-1].id == inside.messages[-1].id


def test_edits_between_capture_and_publication_are_kept(repo, chat, session):
    chat.append([user("X")])
    repo.update("s", lambda theirs: theirs.metadata.update(theirs=1))
    with repo.transaction():
        session.messages.append(user("d"))
        session.title, session.metadata["k"] = "saved", 1
        repo.save(session)
        session.messages.append(user("e"))
        edit(session, 3, "D")
        del session.messages[0]
        session.title, session.metadata["k"] = "later", 2
    assert (text_of(chat), repo.load("s").title) == ("abcXd", "saved")
    assert (text_of(session), session.title, session.metadata) == ("bcXDe", "later", {"k": 2, "theirs": 1})
    assert repo.save(session).conflicts == [] and repo.load("s") == session


def test_threads_share_a_repository_and_a_snapshot(repo, chat, session):
    def work(name):
        own = repo.load("s")
        for n in range(15):
            own.messages.append(user(name))
            repo.checkpoint(own)
            session.messages.append(user(name.upper()))
            repo.save(session)
            repo.update("s", lambda latest: latest.metadata.update(count=latest.metadata.get("count", 0) + 1))
            assert text_of(chat).count(name) == n + 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, "wxyz"))
    repo.save(session)
    assert session == repo.load("s", cached=False) and session.metadata == {"count": 60}
    assert sorted(text_of(chat)) == sorted("abc" + "wxyzWXYZ" * 15)


def test_first_use_of_the_metadata_during_a_save_on_another_thread_removes_nothing(repo, session, monkeypatch):
    repo.update("s", lambda theirs: theirs.metadata.update(theirs=1))
    with ThreadPoolExecutor(1) as pool:

        def copy_during_a_save(tree):
            monkeypatch.undo()
            wait([pool.submit(repo.save, session)], timeout=0.2)
            return dict(tree)

        monkeypatch.setattr("tlstore.model.session.copy_tree", copy_during_a_save)
        session.metadata["ours"] = 1
    repo.save(session)
    assert repo.load("s").metadata == {"theirs": 1, "ours": 1}


def test_a_metadata_dict_that_held_a_tuple_can_still_be_changed_through_an_old_reference(repo, other):
    session = repo.create("s")
    view = session.metadata["view"] = {"size": (80, 24), "panes": [{"at": (0, 0)}]}
    panes = view["panes"]
    repo.save(session)
    other.update("s", lambda latest: latest.metadata["view"].update(size=[1, 1]))
    repo.save(session)
    view["theme"] = "dark"
    panes.append("second")
    repo.save(session)
    assert other.load("s").metadata == {"view": {"size": [1, 1], "panes": [{"at": [0, 0]}, "second"], "theme": "dark"}}


def test_a_merge_in_memory_reports_the_same_message_conflicts_as_a_save(repo, chat):
    chat.append([user(text) for text in ("both edit", "they remove", "we remove", "agreed", "ours", "theirs")])
    mine, theirs = chat.session(), chat.session()
    for session, side, edited, removed in ((mine, "mine", (0, 1, 4), 2), (theirs, "theirs", (0, 2, 5), 1)):
        for index in edited:
            session.messages[index] = session.messages[index].replace(content=side)
        session.messages[3] = session.messages[3].replace(content="same")
        del session.messages[removed]
        session.messages.append(Message(user(side), id="new"))
    repo.save(theirs)
    merged = mine.copy()
    lost, expected = merged.merge(theirs), repo.save(mine).conflicts
    assert len(lost) == 4 and sorted(lost) == sorted(expected) and merged.messages == mine.messages


def test_a_merge_in_memory_refuses_what_a_save_refuses(repo, chat):
    ids = chat.append([user("one"), user("two"), user("three")]).entry_ids
    reordered, stale = chat.session(), chat.session()
    reordered.messages.reverse()
    with pytest.raises(InvalidInput, match="order"):
        reordered.merge(chat.session())
    repo.rewind("s", before=ids[1])
    stale.messages.append(user("four"))
    with pytest.raises(Conflict, match="rewound"):
        stale.merge(chat.session())
    assert contents(stale.messages) == ["one", "two", "three", "four"]
