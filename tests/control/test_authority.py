"""Who may make each call: the tables in docs/concurrency.md and docs/bamboo-and-talos.md."""

import contextlib
import re
from operator import attrgetter
from pathlib import Path

import pytest

import tlstore
from tests.control.probes import rows
from tests.messages import call, result, system, user
from tlstore import PermissionSeed
from tlstore.transaction.access import Handle

MAPPING = PermissionSeed("ask", executor_mapping="vm")


def staged(method, stage):
    def commit(who):
        base = who.load("a")
        copy = base.copy()
        stage(copy)
        getattr(who, method)(base, copy)

    return commit


def saved(method, change):
    def save(who):
        session = who.load("a")
        change(session)
        attrgetter(method)(who)(session)

    return save


def add_message(session):
    session.messages.append(user("More"))


def set_status(session):
    session.status = "cancelled"


def set_the_rest(session):
    session.title, session.pinned, session.model, session.metadata["k"] = "Trip", True, "small", 1


def reword(session):
    session.messages[0] = session.messages[0].replace(content="New rules")


def saves(change, *more):
    methods = ("save", "checkpoint", "persistence.save_runtime_session", "persistence.checkpoint_runtime_session")
    calls = {method: saved(method, change) for method in methods + more} | {"update": lambda w: w.update("a", change)}
    return {f"{name}:{change.__name__}": each for name, each in calls.items()}


CONTROL_SAVES = ("save_control_plane", "persistence.save_runtime_control_plane")
STAGINGS = {
    "checkpoint_retrieval_window": lambda copy: copy.archive(through=copy.messages[1].id),
    "checkpoint_prompt_rewrite": reword,
    "checkpoint_manual_archive_rejection": lambda copy: copy.reject_archive_request("c", "No"),
    "checkpoint_manual_archive_consumption": lambda copy: copy.consume_archive_request("c"),
}
NEEDS_THE_LEASE = {
    **saves(add_message),
    **{method: staged(method, stage) for method, stage in STAGINGS.items()},
    "commit_turn": lambda who: who.durable("a").commit_turn("t", [user("More")]),
    "finalize_turn": lambda who: who.durable("a").finalize_turn("t", []),
    "append": lambda who: who.durable("a").append([user("More")]),
    "append_draft": lambda who: who.durable("a").append_draft("t", "Mo"),
    "pop": lambda who: who.durable("a").pop(),
    "rewind": lambda who: who.rewind("a", before=who.load("a").messages[-1].id),
    "branch": lambda who: who.branch("a", before=who.load("a").messages[-1].id),
    "stream": lambda who: who.durable("a").stream("t").__enter__().__exit__(None, None, None),
    "records.put": lambda who: who.records.put("a", "x", {"new": b"1"}),
    "records.delete": lambda who: who.records.delete("a", "x", ["k"]),
    "finalize": saved("finalize", set_the_rest),
    "persistence.save_finalized_runtime_session": saved("persistence.save_finalized_runtime_session", set_the_rest),
    "inbox.admit": lambda who: who.inbox.admit(who.load("a")),
    "questions.claim": lambda who: who.questions.claim("a", "answered"),
    "permissions.seed_activation": lambda who: who.permissions.seed_activation(who.load("a"), MAPPING),
    "permissions.record_activation": lambda who: who.permissions.record_activation("a", 1, MAPPING),
    "persistence.seed_runtime_activation": lambda who: who.persistence.seed_runtime_activation(who.load("a"), MAPPING),
    "persistence.record_permission_posture_activation": lambda who: (
        who.persistence.record_permission_posture_activation("a", 1, MAPPING)
    ),
}
NOT_DURING_A_RUN = {
    **saves(set_status, *CONTROL_SAVES),
    "questions.ask": lambda who: who.questions.ask("a", "new", "May I?"),
    "children.wait": lambda who: who.children.wait("a", ["grandchild"], "any"),
    "children.finish": lambda who: who.children.finish("a", "completed"),
    "delete": lambda who: who.delete("a"),
}
ANYONE = {
    **saves(set_the_rest, *CONTROL_SAVES),
    "rename": lambda who: who.rename("a", "Trip"),
    "annotate": lambda who: who.durable("a").annotate(who.load("a").messages[0].id, {"read": True}),
    "fork": lambda who: who.fork("a", "copy"),
    "create": lambda who: who.create("new", parent_id="a"),
    "load_or_create": lambda who: who.load_or_create("new", parent_id="a"),
    "abort_turn": lambda who: who.durable("a").abort_turn("t"),
    "inbox.deliver": lambda who: who.inbox.deliver("a", user("More")),
    "queue.assign": lambda who: who.queue.assign("a", priority=1),
    "queue.wake": lambda who: who.queue.wake("a"),
    "queue.park": lambda who: who.queue.park("a", "a reason"),
    "inbox.cancel": lambda who: who.inbox.cancel("a", "m"),
    "questions.answer": lambda who: who.questions.answer("a", "pending", "yes"),
    "questions.cancel": lambda who: who.questions.cancel("a", "pending"),
    "children.cancel_wait": lambda who: who.children.cancel_wait("a"),
    "tasks.set": lambda who: who.tasks.set("a", [1], 1),
    "tasks.compare_and_set": lambda who: who.tasks.compare_and_set("a", 0, [], [1], 1),
    "usage.append": lambda who: who.usage.append("a", {"n": 1}),
    "state.set": lambda who: who.state.set("app", "new", 1),
    "state.delete": lambda who: who.state.delete("app", "k"),
    "persistence.update_task_list_control_plane": lambda w: w.persistence.update_task_list_control_plane("a", [1], 1),
    "persistence.clear_legacy_pending_messages": lambda who: who.persistence.clear_legacy_pending_messages("a", [1]),
    "persistence.append_token_usage_record": lambda who: who.persistence.append_token_usage_record("a", "{}"),
    "interrupt": lambda who: who.interrupt("a") or who.rename("a", "It has no run"),
}
NOT_ITS_OWN_RUN = {
    "permissions.set_mode": lambda who: who.permissions.set_mode("a", "bypass"),
    "questions.answer:for_the_parent": lambda who: who.questions.answer("a", "to parent", "yes", by="s"),
    "loops.start": lambda who: who.loops.start("a", "op", {"steps": 1}, by="s"),
    "loops.update": lambda who: who.loops.update("a", "op", 1, {"steps": 1}, by="s"),
    "loops.stop": lambda who: who.loops.stop("a", "op", by="s"),
}
CALLS = NEEDS_THE_LEASE | NOT_DURING_A_RUN | ANYONE | NOT_ITS_OWN_RUN


@pytest.fixture
def store(store):
    """Each call has something to change in the session "a"."""
    store.create("grandchild", parent_id="a")
    store.durable("a").append([system("Rules"), user("Hi"), call("c", "archive_context"), result("c")])
    store.update("a", lambda session: session.metadata.update(pending_messages=[1]))
    store.permissions.set_mode("a", "ask")
    store.inbox.deliver("a", user("Unread"), message_id="m")
    store.records.put("a", "x", {"k": b"1"})
    store.state.set("app", "k", 1)
    store.children.wait("a", ["grandchild"])
    for id in ("pending", "answered", "to parent"):
        store.questions.ask("a", id, "May I?", to_parent=id == "to parent")
    store.questions.answer("a", "answered", "yes")
    return store


def check(path, name, who, refusal):
    before = rows(path)
    with pytest.raises(refusal) if refusal else contextlib.nullcontext():
        CALLS[name](who)
    assert (rows(path) == before) is bool(refusal)


@pytest.mark.parametrize("outsider", ["repository", "the parent's run"])
@pytest.mark.parametrize("name", CALLS)
def test_what_an_outsider_may_do_during_a_lease(store, path, name, outsider):
    with store.acquire("s", "parent", ttl=600) as parent, store.acquire("a", "holder", ttl=600) as run:
        refused = name in NEEDS_THE_LEASE | NOT_DURING_A_RUN
        check(path, name, store if outsider == "repository" else parent, tlstore.SessionBusy if refused else None)
        assert run.load("a") is not None


@pytest.mark.parametrize("name", CALLS)
def test_what_needs_a_lease_under_require_lease(store, path, name):
    tlstore.open(path, require_lease=True).close()
    check(path, name, store, tlstore.SessionBusy if name in NEEDS_THE_LEASE else None)


@pytest.mark.parametrize("name", CALLS)
def test_what_a_run_may_do_to_its_own_session(store, path, name):
    tlstore.open(path, require_lease=True).close()
    with store.acquire("a", "holder", ttl=600) as run:
        check(path, name, run, tlstore.Conflict if name in NOT_ITS_OWN_RUN else None)


def test_the_manuals_table_has_each_call_in_its_row():
    table = ""
    for name in ("concurrency.md", "bamboo-and-talos.md"):
        page = (Path(__file__).parents[2] / "docs" / name).read_text(encoding="utf-8")
        table += page.split("### Who may ")[1].split("\n#")[0]
    documented = {}
    for calls, verdicts in re.findall(r"^\| (.*?) \| (.*) \|$", table, re.MULTILINE):
        documented.setdefault(verdicts, set()).update(re.findall(r"`([\w.]+)`", calls))
    for calls, verdicts in [
        (NEEDS_THE_LEASE, "`SessionBusy` | `SessionBusy` | Yes"),
        (NOT_DURING_A_RUN, "`SessionBusy` | Yes | Yes"),
        (ANYONE, "Yes | Yes | Yes"),
        (NOT_ITS_OWN_RUN, "Yes | Yes | `Conflict`"),
    ]:
        assert {name for name in calls if ":" not in name and "persistence" not in name} <= documented[verdicts]


def test_every_call_of_the_control_plane_is_a_read_or_has_a_rule(store):
    reads = {"pending", "outcomes", "outcome", "epoch", "records", "totals", "get", "items", "scan", "list"}
    names = {
        f"{group}.{name}"
        for group in dir(store)
        if isinstance(handle := getattr(store, group), Handle)
        for name in dir(handle)
        if not name.startswith(("_", "load_")) and name not in reads
    }
    assert names - {name.partition(":")[0] for name in CALLS} == {"loops.claim", "loops.checkpoint"}


def test_only_the_sessions_run_claims_and_settles_loop_commands(store):
    with store.acquire("s", "parent") as parent, store.acquire("a", "holder") as run:
        store.loops.start("a", "op", {"steps": 1}, by="s")
        (command,) = run.loops.claim()
        assert parent.loops.claim() == []
        for attempt in (store.loops.claim, lambda: parent.loops.checkpoint(store.load("a"), command)):
            with pytest.raises(tlstore.Fenced):
                attempt()


def test_capabilities_say_whether_a_lease_is_required_now(chat, path):
    for required in (False, True, False):
        tlstore.open(path, require_lease=required).close()
        assert chat.capabilities().lease_required is required
