"""One suite for the sync and the async interface."""

import asyncio
import inspect

import pytest

import tlstore
from tests.aio.blocking import Blocking
from tests.messages import assistant, call, contents, result, system, user
from tlstore import aio


@pytest.fixture(params=["sync", "async"])
def open_store(request, path):
    with asyncio.Runner() as runner:
        yield lambda **options: (tlstore if request.param == "sync" else Blocking(aio, runner)).open(path, **options)


@pytest.fixture
def store(open_store):
    with open_store() as opened:
        opened.create("chat")
        yield opened


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_async_interface_has_every_name_and_signature(repo):
    repo.create("chat")
    face = aio.SessionRepository(repo)
    with repo.acquire("chat", "run") as run:
        pairs = [
            (repo, face),
            (run, aio.Execution(run)),
            (repo.durable("chat"), aio.DurableSession(repo.durable("chat"))),
        ]
        spaces = ["tasks", "permissions", "questions", "children", "inbox", "loops", "usage", "state", "records"]
        pairs += [(getattr(repo, name), getattr(face, name)) for name in [*spaces, "persistence"]]
        for sync, awaited in pairs:
            assert public(sync) - {"transaction"} == public(awaited) - {"atomically", "sync"}
            for name in public(sync) - {"transaction"}:
                if inspect.ismethod(method := getattr(sync, name)):
                    ours, theirs = (inspect.signature(m).parameters for m in (method, getattr(awaited, name)))
                    assert [(p.name, p.kind, p.default) for p in ours.values()] == [
                        (p.name, p.kind, p.default) for p in theirs.values()
                    ], name


def test_a_turn_is_stored_once(store):
    chat = store.durable("chat")
    first = chat.commit_turn("t", [user("a"), assistant("b")])
    assert chat.commit_turn("t", [user("a"), assistant("b")]) == first._replace(newly_committed=False)
    with pytest.raises(tlstore.TurnConflict):
        chat.finalize_turn("t", [user("a"), assistant("b")], outcome=tlstore.TurnOutcome.ERROR)
    assert chat.get_turn("t") == (tlstore.TurnOutcome.SUCCESS, [user("a"), assistant("b")])
    assert chat.committed_turn_entry_ids("t") == [entry.entry_id for entry in chat.transcript()] == first.entry_ids


def test_drafts_end_with_their_turn(store):
    chat = store.durable("chat")
    chat.append_draft("t", "Hel")
    chat.append_draft("t", "lo")
    assert chat.drafts() == {"t": "Hello"}
    chat.abort_turn("t", "stopped")
    assert chat.drafts() == {}


def test_reads_are_repaired_and_follow_every_write(store):
    chat = store.durable("chat")
    chat.append([user("a"), call("c")])
    assert chat.read_messages()[-1]["tool_call_id"] == "c"
    assert chat.read_messages(repair=False) == [user("a"), call("c")]
    assert chat.pop() == call("c")
    chat.read_messages()[0]["content"] = "changed by the caller"
    assert chat.read_messages() == chat.session().read_messages() == [user("a")]


def test_bad_input_names_its_path_and_writes_nothing(store):
    chat = store.durable("chat")
    with pytest.raises(tlstore.InvalidInput, match=r"messages\[1\]\['content'\]"):
        chat.append([user("a"), user(object())])
    assert chat.messages() == []


def test_a_stale_save_merges(store):
    stale = store.load("chat")
    store.rename("chat", "Trip")
    store.durable("chat").append([user("theirs")])
    store.update("chat", lambda session: session.metadata.update(a=1))
    stale.messages.append(user("ours"))
    stale.metadata["b"] = 2
    with pytest.raises(tlstore.Conflict):
        store.save(stale, strict=True)
    assert store.save(stale).conflicts == []
    assert (stale.title, stale.metadata, contents(stale.messages)) == ("Trip", {"a": 1, "b": 2}, ["theirs", "ours"])
    assert stale == store.load("chat", cached=False)


def test_a_checkpoint_and_a_control_plane_save_remove_nothing(store):
    store.durable("chat").append([user("a"), user("b")])
    session, control = store.load_or_create("chat"), store.load_control_plane("chat")
    del session.messages[0]
    store.checkpoint(session)
    control.pinned = True
    store.save_control_plane(control)
    assert [(summary.message_count, summary.pinned) for summary in store.list()] == [(2, True)]


def test_calls_grouped_in_a_transaction_fail_together(store):
    def work(repo):
        repo.rename("chat", "half")
        repo.create("chat")

    with pytest.raises(tlstore.Conflict):
        if isinstance(store, Blocking):
            store.atomically(work)
        else:
            with store.transaction():
                work(store)
    assert store.load("chat").title is None


def test_staged_rewrites_rewind_and_fork_work_sync_and_async(store):
    chat = store.durable("chat")
    requests = [call("d", "archive_context"), result("d"), call("c", "archive_context"), result("c")]
    chat.append([system("old"), user("a"), *requests, user("b")])
    base = chat.session()
    staged = base.copy()
    staged.messages[0] = staged.messages[0].replace(content="new")
    store.checkpoint_prompt_rewrite(base, staged)
    staged.consume_archive_request("d")
    store.checkpoint_manual_archive_consumption(base, staged)
    staged.reject_archive_request("c", "too soon")
    store.checkpoint_manual_archive_rejection(base, staged)
    staged.archive(through=staged.messages[5].id, summary="so far")
    store.checkpoint_retrieval_window(base, staged)
    assert (contents(chat.read_messages()), base.context_epoch) == (["new", "so far", "b"], 3)
    assert contents(store.fork("chat", "copy").read_messages()) == ["new", "so far", "b"]
    assert store.rewind("chat", before=base.archives[0].summary_id) == 2
    assert chat.transcript()[-1].is_error


def test_tasks_permissions_usage_state_and_records_work_sync_and_async(store):
    store.tasks.set("chat", ["a"], 1)
    assert [store.tasks.compare_and_set("chat", 1, ["a"], ["b"], 2) for _ in range(2)] == [True, False]
    posture = store.permissions.set_mode("chat", "ask", effective_mode="deny")
    store.permissions.record_activation("chat", posture.revision, tlstore.PermissionSeed("ask", "deny", "vm"))
    session = store.persistence.load_runtime_session("chat")
    assert (session.tasks, session.permission[1:3]) == (["b"], ("deny", "vm"))
    store.usage.append("chat", '{"tokens": 2}')
    store.usage.append("chat", {"tokens": 3})
    assert store.usage.totals("chat")["tokens"] == 5
    store.state.set("app", "theme", None)
    assert store.state.items("app") == {"theme": None}
    store.records.put("chat", "space", {"k": b"v"})
    assert store.records.scan("chat", "space") == [("k", b"v")]


def test_a_worker_takes_input_asks_and_resumes(store):
    assert store.acquire_next("w", wait=0.03) is None
    store.inbox.deliver("chat", user("go"))
    with store.acquire_next("w") as run:
        session = run.load(run.id)
        assert contents(run.inbox.admit(session)) == ["go"]
        session.status = "suspended"
        run.questions.ask("chat", "q", "sure?")
        run.finalize(session)
    assert store.questions.answer("chat", "q", "yes")
    with store.acquire_next("w") as run:
        assert [run.questions.claim("chat", "q") for _ in range(2)] == ["yes", None]
    assert store.acquire_next("w") is None


def test_a_parent_steers_its_child_and_wakes_when_it_finishes(store):
    store.create("child", parent_id="chat")
    assert store.children.wait("chat", ["child"])
    with store.acquire("child", "w") as run:
        store.loops.start("child", "op", {"steps": 3}, by="chat")
        assert run.loops.checkpoint(run.load("child"), *run.loops.claim()).status == "applied"
        run.children.finish("child", "completed", user("done"))
    with store.acquire_next("w") as run:
        assert (run.id, contents(run.inbox.admit(run.load("chat")))) == ("chat", ["done"])


def test_a_lease_excludes_others_until_it_is_forced(store):
    with store.acquire("chat", "first") as run:
        with pytest.raises(tlstore.SessionBusy, match="first"):
            store.acquire("chat", "second", wait=0.03)
        with pytest.raises(tlstore.SessionBusy):
            store.durable("chat").append([user("a")])
        assert not run.interrupted
        assert store.interrupt("chat") and run.interrupted
        assert run.confirm_live_bootstrap(run.checkpoint_live_bootstrap(run.load("chat")), lambda: 7) == 7
        with store.acquire("chat", "second", force=True), pytest.raises(tlstore.Fenced):
            run.load("chat")


def test_search_watch_and_maintenance_work_sync_and_async(store, open_store, tmp_path):
    changes = store.watch(timeout=0)
    chat = store.durable("chat")
    (entry_id,) = chat.append([user("the canary sings")]).entry_ids
    assert [hit.entry_id for hit in store.search("CANARY")] == [entry_id]
    store.backup(tmp_path / "copy.db")
    store.scrub("canary")
    assert (store.search("canary"), store.check()) == ([], [])
    assert store.prune(prefix="ch", dry_run=True).ids == chat.delete().ids == ["chat"]
    assert [(change.id, change.deleted) for change in changes] == [("chat", True)]
    with pytest.raises(tlstore.SessionDeleted):
        chat.read_messages()
    with tlstore.open(tmp_path / "copy.db") as copy:
        assert copy.durable("chat").read_messages() == [user("the canary sings")]


def test_readonly_and_closed_stores_refuse(store, open_store):
    with open_store(readonly=True) as reader:
        assert reader.load("chat").id == "chat"
        with pytest.raises(tlstore.Unsupported):
            reader.rename("chat", "x")
    with pytest.raises(tlstore.InvalidInput, match="closed"):
        reader.load("chat")
