"""One contract for `RuntimeSessionPersistence`, and what each implementation adds to it."""

import json

import pytest

import tlstore
from tests.control.probes import race
from tests.messages import assistant, contents, user
from tlstore import PermissionSeed, RuntimeSessionPersistence, Session


class JsonPersister(RuntimeSessionPersistence):
    """Keeps each session as one JSON document."""

    def __init__(self):
        self.documents = {}

    def load_runtime_session(self, session_id):
        document = self.documents.get(session_id)
        return None if document is None else Session.from_dict(json.loads(document))

    def save_runtime_session(self, session):
        if (stored := self.load_runtime_session(session.id)) is not None:
            session.merge(stored)
        self.documents[session.id] = json.dumps(session.to_dict())
        session.mark_saved()


class ForwardingPersister(RuntimeSessionPersistence):
    """Hands whole sessions to a repository."""

    def __init__(self, repo):
        self.repo = repo

    def load_runtime_session(self, session_id):
        return self.repo.load(session_id)

    def save_runtime_session(self, session):
        self.repo.save(session)


ATOMIC, CUSTOM = ["repository", "run"], ["json", "forwarding"]
atomic = pytest.mark.parametrize("port", ATOMIC, indirect=True)
custom = pytest.mark.parametrize("port", CUSTOM, indirect=True)


@pytest.fixture(params=ATOMIC + CUSTOM)
def port(request, repo):
    """A persister that holds the session "s"."""
    port = {"json": JsonPersister(), "forwarding": ForwardingPersister(repo)}.get(request.param, repo.persistence)
    port.save_runtime_session(Session("s", model="m", metadata={"k": 1}, messages=[user("Hi"), assistant("Hello")]))
    if request.param == "run":
        with repo.acquire("s", "run") as run:
            yield run.persistence
    else:
        yield port


def load(port):
    return port.load_runtime_session("s")


def meanwhile(port, change):
    theirs = load(port)
    change(theirs)
    port.save_runtime_session(theirs)


def test_a_saved_session_loads_as_a_private_snapshot(port):
    assert isinstance(port, RuntimeSessionPersistence)
    load(port).messages.clear()
    session = load(port)
    assert (session.model, session.metadata, contents(session.messages)) == ("m", {"k": 1}, ["Hi", "Hello"])


def test_a_missing_session_is_none_or_false(port):
    assert port.load_runtime_session("missing") is None
    assert port.load_runtime_control_plane("missing") is None
    assert port.update_task_list_control_plane("missing", [], 1) is False
    assert port.clear_legacy_pending_messages("missing", []) is False


@pytest.mark.parametrize("save", ["save_runtime_session", "checkpoint_runtime_session", "save_runtime_control_plane"])
def test_a_stale_save_never_clobbers_a_persons_edits(port, save):
    stale = load(port)
    meanwhile(port, lambda theirs: (setattr(theirs, "title", "Mine"), setattr(theirs, "pinned", True)))
    meanwhile(port, lambda theirs: theirs.metadata.update(theirs=1))
    stale.title, stale.metadata["ours"] = "Generated", 2
    getattr(port, save)(stale)
    for session in (stale, load(port)):
        assert (session.title, session.pinned, session.metadata) == ("Mine", True, {"k": 1, "theirs": 1, "ours": 2})


def test_a_checkpoint_keeps_appended_and_trimmed_messages_and_can_be_retried(port):
    session = load(port)
    meanwhile(port, lambda theirs: theirs.messages.append(user("theirs")))
    del session.messages[0]
    session.messages.append(assistant("ours"))
    for save in (port.checkpoint_runtime_session, port.checkpoint_runtime_session, port.save_runtime_session):
        save(session)
        assert contents(load(port).messages) == ["Hi", "Hello", "theirs", "ours"]


def test_a_removed_message_stays_removed(port):
    stale = load(port)
    meanwhile(port, lambda theirs: theirs.messages.pop(0))
    port.checkpoint_runtime_session(stale)
    assert contents(load(port).messages) == ["Hello"]


def test_the_control_plane_pair_loses_no_messages(port):
    session = port.load_runtime_control_plane("s")
    meanwhile(port, lambda theirs: theirs.messages.append(user("theirs")))
    session.status = "running"
    port.save_runtime_control_plane(session)
    assert (load(port).status, contents(load(port).messages)) == ("running", ["Hi", "Hello", "theirs"])


def test_a_task_update_changes_only_the_tasks_and_survives_a_stale_save(port):
    stale = load(port)
    assert [port.update_task_list_control_plane("s", ["plan"], 2) for _ in range(2)] == [True, True]
    with pytest.raises(tlstore.Conflict):
        port.update_task_list_control_plane("s", ["older"], 1)
    port.save_runtime_session(stale)
    session = load(port)
    assert (session.tasks, session.task_version) == (["plan"], 2)
    assert (session.metadata, contents(session.messages)) == ({"k": 1}, ["Hi", "Hello"])


def test_the_legacy_queue_is_cleared_only_if_it_is_unchanged(port):
    meanwhile(port, lambda theirs: theirs.metadata.update(pending_messages=[1, 2]))
    cleared = [port.clear_legacy_pending_messages("s", expected) for expected in ([1], [True, 2], [1, 2], [1, 2])]
    assert cleared == [False, False, True, False]
    assert (load(port).metadata, contents(load(port).messages)) == ({"k": 1}, ["Hi", "Hello"])


def test_the_port_refuses_bad_arguments(port):
    with pytest.raises(tlstore.InvalidInput):
        port.clear_legacy_pending_messages("s", None)
    for tasks, version in [("plan", 1), ([object()], 1), ([], "1")]:
        with pytest.raises(tlstore.InvalidInput):
            port.update_task_list_control_plane("s", tasks, version)
    assert load(port).task_version == 0


@custom
def test_the_defaults_fail_closed_on_permissions_and_keep_no_usage_log(port):
    session = load(port)
    with pytest.raises(tlstore.Unsupported, match="implement seed_runtime_activation"):
        port.seed_runtime_activation(session, PermissionSeed("bypass"))
    with pytest.raises(tlstore.Unsupported, match="implement record_permission_posture_activation"):
        port.record_permission_posture_activation("s", None, PermissionSeed("bypass"))
    port.append_token_usage_record("s", '{"input": 1}')
    assert port.load_runtime_control_plane("s") == load(port) == session


def test_a_custom_port_needs_only_its_save_method():
    saved = []

    class WriteOnly(RuntimeSessionPersistence):
        def save_runtime_session(self, session):
            saved.append(session.id)

    assert RuntimeSessionPersistence.__abstractmethods__ == {"save_runtime_session"}
    port = WriteOnly()
    port.checkpoint_runtime_session(Session("checkpoint"))
    port.save_runtime_control_plane(Session("control"))
    assert (port.load_runtime_session("s"), port.update_task_list_control_plane("s", [], 1)) == (None, False)
    assert saved == ["checkpoint", "control"]


@atomic
def test_the_built_in_port_seeds_and_compares_postures(port):
    session = load(port)
    port.seed_runtime_activation(session, PermissionSeed("ask"))
    seed, revision = PermissionSeed("ask", executor_mapping="vm"), session.permission.revision
    recorded = port.record_permission_posture_activation("s", revision, seed)
    assert (recorded.permission.executor_mapping, recorded) == ("vm", load(port))
    with pytest.raises(tlstore.Conflict):
        port.record_permission_posture_activation("s", revision, seed)
    assert port.record_permission_posture_activation("missing", None, seed) is None


@atomic
def test_the_built_in_port_logs_usage_and_leaves_messages_out_of_the_control_plane(port, repo):
    port.append_token_usage_record("s", '{"input": 1}')
    assert repo.usage.records("s") == [{"input": 1}]
    assert port.load_runtime_control_plane("s").messages == []


def test_the_built_in_port_is_atomic_across_processes(repo, path, spawn):
    repo.create("s", metadata={"pending_messages": [1]})
    source = """
        session = repo.persistence.load_runtime_session("s")
        session.messages.append(user(me))
        repo.persistence.checkpoint_runtime_session(session)
        print(repo.persistence.clear_legacy_pending_messages("s", [1]))
    """
    assert sorted(race(spawn, path, source)) == ["False", "False", "False", "True"]
    assert sorted(contents(repo.load("s").messages)) == ["0", "1", "2", "3"]


SAVES = ["checkpoint_runtime_session", "save_runtime_control_plane", "save_finalized_runtime_session"]


def rename_as_a_person(port, repo, title):
    if isinstance(port, JsonPersister):
        session = load(port)
        session.title = title
        session.mark_saved(title_by_person=True)
        port.documents["s"] = json.dumps(session.to_dict())
    else:
        repo.rename("s", title)


@pytest.mark.parametrize("save", ["save_runtime_session", *SAVES])
def test_the_port_replaces_a_generated_title_and_never_a_persons(port, repo, save):
    if isinstance(port, ForwardingPersister):
        port.save_runtime_session = repo.persistence.save_runtime_session if save not in SAVES else repo.save
    session = load(port)
    for title in ("First guess", "Second guess"):
        session.title = title
        getattr(port, save)(session)
        assert load(port).title == title
    rename_as_a_person(port, repo, "Mine")
    for title in ("Second guess", "Third guess", None):
        session.title = title
        getattr(port, save)(session)
        assert session.title == load(port).title == "Mine"


def test_a_runs_save_reports_losing_to_a_persons_title_and_the_repositorys_replaces_it(store):
    store.rename("s", "Mine")
    with store.acquire("s", "run") as run:
        session = run.load("s")
        session.title = "Generated"
        assert run.checkpoint(session).conflicts == [tlstore.LostEdit(("title",), kept="Mine", lost="Generated")]
        store.persistence.save_runtime_session(session)
        session.title = "Also mine"
        store.save(session)
    assert store.load("s").title == "Also mine"


@pytest.mark.parametrize(("status", "settled"), [("running", "completed"), ("suspended", "idle"), ("error", "error")])
def test_the_final_save_settles_the_status_and_removes_no_message(port, status, settled):
    session = load(port)
    session.status, session.messages = status, session.messages[1:]
    port.save_finalized_runtime_session(session)
    stored = port.load_runtime_admission_snapshot("s")
    assert (session.status, stored.status, contents(stored.messages)) == (settled, settled, ["Hi", "Hello"])
    assert port.load_runtime_admission_snapshot("missing") is None


@pytest.mark.parametrize("port", ["repository", "forwarding"], indirect=True)
def test_the_final_save_sees_a_wait_armed_or_ended_since_the_load(port, repo):
    repo.create("child", parent_id="s")
    session = load(port)
    repo.children.wait("s", ["child"])
    session.status = "running"
    port.save_finalized_runtime_session(session)
    assert load(port).status == "suspended"
    repo.children.cancel_wait("s")
    port.save_finalized_runtime_session(session)
    assert load(port).status == "idle"


def test_the_admission_snapshot_leaves_the_cache_empty(store, other):
    store.durable("s").append([user("Hi")])
    assert contents(other.persistence.load_runtime_admission_snapshot("s").messages) == ["Hi"]
    assert other.stats().cache_bytes == 0
