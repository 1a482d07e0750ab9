"""An archive request is consumed once, and only if it succeeded."""

import pytest

import tlstore
from tests.control.probes import rows
from tests.messages import call, result, user

REQUEST = [call("c", "archive_context"), result("c")]


def consume(repo, base):
    staged = base.copy()
    staged.consume_archive_request("c")
    repo.checkpoint_manual_archive_consumption(base, staged)


def reject(repo, base):
    staged = base.copy()
    staged.reject_archive_request("c", "Too soon")
    repo.checkpoint_manual_archive_rejection(base, staged)


def archive(repo, base):
    staged = base.copy()
    staged.consume_archive_request("c")
    staged.archive(through=base.messages[0].id)
    repo.checkpoint_retrieval_window(base, staged)


@pytest.mark.parametrize("reloaded", [False, True])
@pytest.mark.parametrize("second", [consume, reject, archive])
def test_a_consumed_request_cannot_be_used_again(repo, chat, path, second, reloaded):
    chat.append([user("Hi"), *REQUEST])
    stale = chat.session()
    consume(repo, chat.session())
    before = rows(path)
    with pytest.raises(tlstore.Conflict, match="already been consumed"):
        second(repo, chat.session() if reloaded else stale)
    assert rows(path) == before


@pytest.mark.parametrize("use", [consume, archive])
def test_a_failed_request_is_neither_listed_nor_consumed(repo, chat, use):
    asked = {"type": "tool_use", "id": "c", "name": "archive_context", "input": {}}
    failed = {"type": "tool_result", "tool_use_id": "c", "content": "No", "is_error": True}
    chat.append([user("Hi"), {"role": "assistant", "content": [asked]}, user([failed])])
    assert chat.session().archive_requests() == []
    with pytest.raises(tlstore.InvalidInput, match="did not succeed"):
        use(repo, chat.session())


def test_requests_that_share_a_call_id_are_each_consumed_once(repo, chat):
    chat.append(REQUEST * 2)
    for left in (["c"], []):
        consume(repo, chat.session())
        assert chat.session().archive_requests() == left
