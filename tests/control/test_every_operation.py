"""What holds for the whole control plane: argument checks, the policy, and leaving the transcript unread."""

import math

import pytest

import tlstore
from tests.control.probes import rows
from tests.messages import user
from tests.systems import readable
from tlstore import PermissionSeed

NOT_IDS = [None, "", 7, b"s", ["s"], "x" * 1025]
NOT_JSON = [object(), {1: 2}, [b"bytes"]]
NOT_COUNTS = [-1, "1", 1.0, True, 2**63]
NOT_MOMENTS = ["soon", math.nan, True, [1], -(10**400), -1e300]
NOT_SECONDS = [-1, "1", None, math.nan]
NOT_LISTS = [None, "task", {"a": 1}, [object()]]
NOT_MESSAGES = ["text", [user("Hi")], {"content": object()}]
NOT_SEEDS = [None, "ask", {}, {"mode": "ask"}, PermissionSeed("ask", ""), PermissionSeed("ask", None, object())]
NOT_BOUNDS = [[1], {"steps": -1}, {"steps": "1"}, {"steps": math.inf}, {1: 1}]
ID, OPTIONAL_ID = ("a", NOT_IDS), NOT_IDS[1:]

# Each argument's good value, and its bad ones.
CALLS = {
    "tasks.set": {"id": ID, "tasks": ([1], NOT_LISTS), "version": (1, NOT_COUNTS)},
    "tasks.compare_and_set": {
        "id": ID,
        "expected_version": (0, NOT_COUNTS),
        "expected": ([], NOT_LISTS),
        "tasks": ([1], NOT_LISTS),
        "version": (1, [*NOT_COUNTS, 0]),
        "shared_id": ("s", OPTIONAL_ID),
    },
    "permissions.set_mode": {
        "id": ID,
        "mode": ("ask", NOT_IDS),
        "effective_mode": ("ask", OPTIONAL_ID),
        "policy_revision": (1, [[1], 1.5, object()]),
    },
    "permissions.record_activation": {
        "id": ID,
        "expected_revision": (None, NOT_COUNTS),
        "seed": (PermissionSeed("ask"), NOT_SEEDS),
    },
    "questions.ask": {
        "id": ID,
        "question_id": ("new", NOT_IDS),
        "payload": ("Why?", NOT_JSON),
        "call_id": ("c", OPTIONAL_ID),
        "deadline": (None, NOT_MOMENTS),
    },
    "questions.answer": {
        "id": ID,
        "question_id": ("q", NOT_IDS),
        "answer": ("yes", [*NOT_JSON, None]),
        "by": ("s", OPTIONAL_ID),
    },
    "questions.claim": {"id": ID, "question_id": ("q", NOT_IDS)},
    "questions.cancel": {"id": ID, "question_id": ("q", NOT_IDS)},
    "questions.pending": {"id": ("a", OPTIONAL_ID)},
    "children.wait": {
        "parent_id": ("s", NOT_IDS),
        "child_ids": (["a"], [None, "a", {"a": 1}, [], [7], ["s"]]),
        "policy": ("all", [None, "some", ["all"]]),
        "deadline": (None, NOT_MOMENTS),
        "call_id": ("c", [*OPTIONAL_ID, 0]),
    },
    "children.finish": {
        "child_id": ("a", [*NOT_IDS, "s"]),
        "status": ("error", [None, "running", ["error"]]),
        "message": (user("Done"), NOT_MESSAGES),
    },
    "children.outcomes": {"parent_id": ID},
    "children.cancel_wait": {"parent_id": ID},
    "inbox.deliver": {"id": ID, "message": (user("Hi"), NOT_MESSAGES), "message_id": ("new", OPTIONAL_ID)},
    "inbox.cancel": {"id": ID, "message_id": ("m", [*NOT_IDS, tlstore.Receipt("b", "m", 1, 0.0)])},
    "inbox.pending": {"id": ID},
    "loops.start": {
        "id": ID,
        "operation_id": ("op", NOT_IDS),
        "bounds": ({"steps": 1}, [*NOT_BOUNDS, {}, None]),
        "by": ("s", []),
        "goal": (None, NOT_JSON),
        "epoch": (None, NOT_COUNTS),
    },
    "loops.update": {
        "id": ID,
        "operation_id": ("op", NOT_IDS),
        "expected_revision": (1, NOT_COUNTS),
        "bounds": ({}, NOT_BOUNDS),
        "by": ("s", []),
    },
    "loops.stop": {"id": ID, "operation_id": ("op", NOT_IDS), "by": ("s", [])},
    "loops.epoch": {"id": ID},
    "usage.append": {"id": ID, "record": ({}, [*NOT_JSON, None, "{", "[1]", "{}\n{}"]), "key": ("k", OPTIONAL_ID)},
    "usage.records": {"id": ID},
    "usage.totals": {"id": ("a", OPTIONAL_ID), "by": ("model", ["week", 1])},
    "state.set": {"namespace": ("n", NOT_IDS), "key": ("k", [None, 7]), "value": (1, NOT_JSON)},
    "state.get": {"namespace": ("n", NOT_IDS), "key": ("k", [None, 7])},
    "state.delete": {"namespace": ("n", NOT_IDS), "key": ("k", [None, 7])},
    "state.items": {"namespace": ("n", NOT_IDS)},
    "records.put": {"id": ID, "space": ("x", NOT_IDS), "items": ({"k": b"v"}, [None, "k", [("k", b"v")], {"k": "v"}])},
    "records.get": {"id": ID, "space": ("x", NOT_IDS), "keys": (["k"], NOT_LISTS)},
    "records.delete": {"id": ID, "space": ("x", NOT_IDS), "keys": (["k"], NOT_LISTS)},
    "interrupt": {"id": ID},
    "acquire": {"id": ID, "run_id": ("run", NOT_IDS), "ttl": (9, [*NOT_SECONDS, 0]), "wait": (0, NOT_SECONDS)},
    "acquire_next": {"run_id": ("run", NOT_IDS), "ttl": (9, [*NOT_SECONDS, 0]), "wait": (0, NOT_SECONDS)},
}
SESSION_ARGUMENTS = {"id", "parent_id", "child_id", "shared_id"}


@pytest.fixture
def store(store):
    for id in "sa":
        store.durable(id).append([user("Hi")])
    store.questions.ask("a", "q", "May I?")
    store.inbox.deliver("a", user("Hi"), message_id="m")
    return store


def invoke(repo, name, **replaced):
    group, _, method = name.rpartition(".")
    arguments = {argument: good for argument, (good, _) in CALLS[name].items()} | replaced
    return getattr(getattr(repo, group) if group else repo, method)(**arguments)


@pytest.mark.parametrize("name", CALLS)
def test_a_bad_argument_gets_a_named_error_and_writes_nothing(store, path, name):
    before = rows(path)
    for argument, (_, bad_values) in CALLS[name].items():
        for bad in bad_values:
            with pytest.raises(tlstore.InvalidInput):
                invoke(store, name, **{argument: bad})
                pytest.fail(f"{argument}={bad!r:.40} was accepted")
    for argument in CALLS[name].keys() & {*SESSION_ARGUMENTS}:
        with pytest.raises(tlstore.NotFound, match="missing"):
            invoke(store, name, **{argument: "missing"})
    assert rows(path) == before
    invoke(store, name)


def test_an_operation_on_something_never_stored_raises_not_found(store):
    for attempt in (
        lambda: store.questions.answer("a", "missing", "yes"),
        lambda: store.questions.claim("a", "missing"),
        lambda: store.inbox.cancel("a", "missing"),
        lambda: store.loops.outcome("a", "missing"),
        lambda: store.children.wait("s", ["missing"]),
    ):
        with pytest.raises(tlstore.NotFound, match="missing"):
            attempt()


@pytest.fixture
def unreadable(store, path, monkeypatch):
    """A second repository, with an empty cache, in which fetching any message fails the test."""
    with tlstore.open(path) as repo:
        monkeypatch.setattr("tlstore.storage.tables.messages._decode", lambda *_: pytest.fail("it read the transcript"))
        yield repo


@pytest.mark.parametrize("name", CALLS)
def test_a_control_operation_reads_no_transcript(unreadable, name):
    invoke(unreadable, name)
    with pytest.raises(pytest.fail.Exception):
        unreadable.load("a")


def test_a_run_that_changes_no_messages_reads_none(unreadable):
    with unreadable.acquire("s", "run") as run:
        session = run.load_control_plane("s")
        session.metadata["pending_messages"] = [1]
        run.save_control_plane(session)
        run.save_startup(session, session.copy())
        run.permissions.seed_activation(session, PermissionSeed("ask"))
        run.confirm_live_bootstrap(run.checkpoint_live_bootstrap(session), lambda: None)
        assert run.inbox.admit(session) == []
        assert run.persistence.clear_legacy_pending_messages("s", [1])
        run.finalize(session)


KEY, OTHER_KEY = (f"sk-ant-api03-{letters * 8}" for letters in ("Zq8Xw3Lm5Rt7", "Bn4Vc6Hj9Kd2"))


@pytest.mark.parametrize("redact", [True, False])
def test_with_redaction_no_control_plane_value_brings_a_credential_to_the_disk(path, redact):
    text = f"use {KEY} for the task-list"
    with tlstore.open(path, policy=tlstore.PersistencePolicy(redact_secrets=redact)) as repo:
        repo.create("s")
        repo.create("a", parent_id="s")
        repo.tasks.set("s", [text], 1)
        assert repo.tasks.compare_and_set("s", 1, [text], [text, text], 2)
        repo.permissions.seed_activation(repo.load("s"), PermissionSeed("ask", None, {"env": text}))
        repo.questions.ask("s", "q", {"command": text})
        assert repo.questions.ask("s", "q", {"command": text}) is False
        repo.questions.answer("s", "q", text)
        receipt = repo.inbox.deliver("s", user(text), message_id="m")
        assert repo.inbox.deliver("s", user(text), message_id="m") == receipt
        repo.children.finish("a", "completed", user(text))
        repo.inbox.admit(repo.load("s"))
        repo.usage.append("s", {"note": text, "model": text, "max_tokens": 5})
        repo.usage.append("s", f'{{"note": "{text}"}}')
        repo.state.set("user", "note", text)
        repo.state.set("quota", KEY, 1)
        repo.state.set("quota", OTHER_KEY, 2)
        repo.update("s", lambda session: session.metadata.update(pending_messages=[text]))
        assert repo.persistence.clear_legacy_pending_messages("s", [text])
        with repo.acquire("a", "run") as run:
            repo.loops.start("a", "op", {"max_tokens": 5}, by="s", goal=text)
            assert run.loops.checkpoint(run.load("a"), *run.loops.claim()).loop.bounds == {"max_tokens": 5}
        assert [repo.state.get("quota", key) for key in (KEY, OTHER_KEY)] == [1, 2]
        assert repo.usage.totals() == {"max_tokens": 5}
        assert repo.load("s").tasks[0].endswith("for the task-list")
        stored = b"".join(file.read_bytes() for file in readable(path.parent.iterdir()))
    assert (KEY.encode() in stored) is not redact
