"""A repository that redacts accepts what it returns, even if a writer with no policy stored it."""

import pytest

import tlstore
from tests.messages import user

URL = "postgres://app:hunter2secret@db/main"
KEY = "sk-ant-api03-" + "Zq8Xw3Lm5Rt7" * 8


@pytest.fixture
def private(store, path):
    with tlstore.open(path, policy=tlstore.PersistencePolicy(redact_secrets=True)) as repo:
        yield repo


@pytest.fixture(params=["store", "private"])
def writer(request):
    return request.getfixturevalue(request.param)


def test_loaded_tasks_and_the_loaded_queue_compare_equal(writer, private):
    writer.tasks.set("s", [URL], 1)
    writer.update("s", lambda session: session.metadata.update(pending_messages=[URL]))
    session = private.load("s")
    private.tasks.set("s", session.tasks, 1)
    assert not private.tasks.compare_and_set("s", 1, ["other"], [], 2)
    assert private.tasks.compare_and_set("s", 1, session.tasks, [], 2)
    assert private.persistence.clear_legacy_pending_messages("s", session.metadata["pending_messages"])


def test_a_retry_is_recognised(writer, private):
    def attempt(repo):
        return (
            repo.durable("s").commit_turn("t", iter([user(URL)])).entry_ids,
            repo.inbox.deliver("s", user(URL), message_id="m"),
            repo.loops.start("a", "op", {"steps": 1}, by="s", goal=URL),
        )

    assert attempt(writer) == attempt(private)
    assert [repo.questions.ask("s", "q", URL) for repo in (writer, private)] == [True, False]


def test_a_turn_adopts_a_loaded_message(writer, private):
    ids = writer.durable("s").append([user(URL)]).entry_ids
    assert private.durable("s").commit_turn("t", private.load("s").messages).entry_ids == ids


def test_a_listed_key_can_be_read_replaced_and_removed(writer, private):
    for namespace in ("replaced", "removed"):
        writer.state.set(namespace, KEY, 1)
    (key,) = private.state.items("removed")
    assert private.state.get("removed", key) == 1
    assert private.state.delete("removed", key)
    private.state.set("replaced", key, 2)
    assert (private.state.items("removed"), list(private.state.items("replaced").values())) == ({}, [2])

    for id in "ab":
        writer.update(id, lambda session: session.metadata.update({KEY: 1}))
    private.update("a", lambda session: session.metadata.clear())
    private.update("b", lambda session: session.metadata.update(dict.fromkeys(session.metadata, 2)))
    assert (private.load("a").metadata, list(private.load("b").metadata.values())) == ({}, [2])
