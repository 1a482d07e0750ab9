"""What every dialect promises, on generated histories, judged by its provider's SDK and pairing rules."""

import json
import re

import pytest

import tlstore
from tests.model.histories import as_sent
from tests.model.providers import DATA_URL, Bedrock, Chat, Gemini, each_provider, generate
from tlstore.model.context import estimate_tokens

pytestmark = each_provider


def found(pattern, history):
    return re.findall(pattern, json.dumps(history))


def real(history):
    return found(r"real-(c\d+)\.", history)


def assert_results_kept(read, stored):
    """Each call that was read has its real result, if one was stored."""
    calls = set(found(r'"(c\d+)"', read))
    assert sorted(real(read)) == sorted(id for id in real(stored) if id in calls)


@pytest.fixture
def sessions(provider):
    with tlstore.open(":memory:") as repo:
        pairs = [(repo.durable(f"s{seed}"), generate(provider, seed)) for seed in range(4)]
        for chat, history in pairs:
            chat.append(history)
        yield repo, pairs


def test_a_valid_history_comes_back_equal(provider):
    with tlstore.open(":memory:") as repo:
        for seed in range(20):
            provider.check(history := generate(provider, seed))
            repo.durable(str(seed)).append(history)
            assert repo.durable(str(seed)).read_messages() == history


def test_a_history_cut_at_any_point_is_accepted_and_keeps_its_results(provider, sessions):
    repo, pairs = sessions
    for chat, history in pairs[:3]:
        session = repo.load(chat.id)
        prompt = next(body for body in history if "ask-" in json.dumps(body))
        for cut in range(len(history)):
            for stored in (history[:cut], [*history[:cut], prompt], [prompt, *history[cut:]]):
                session.messages = stored
                provider.check(read := session.read_messages())
                assert_results_kept(read, stored)
                Chat().check(converted := session.read_messages(dialect="chat"))
                assert real(converted) == real(read)


def test_a_prompt_stored_at_any_point_loses_no_result(provider, sessions):
    repo, ((chat, history), *_) = sessions
    session, prompt = repo.load(chat.id), next(body for body in history if "ask-" in json.dumps(body))
    for at in range(len(history)):
        session.messages = [*history[:at], prompt, *history[at:]]
        provider.check(read := session.read_messages())
        assert sorted(real(read)) == sorted(real(history))
        assert "is unknown" not in json.dumps(read)


def test_a_window_is_accepted_and_keeps_its_results(provider, sessions):
    repo, pairs = sessions
    for chat, history in pairs[:3]:
        for limit in range(1, len(history) + 1):
            provider.check(read := chat.read_messages(limit))
            assert read[-limit:] == history[-limit:]
            assert_results_kept(read, history)
            assert repo.load(chat.id).read_messages(limit) == read


@pytest.mark.parametrize("dialect", [None, "chat"])
def test_a_budget_holds_and_what_it_keeps_is_accepted(provider, sessions, dialect):
    repo, pairs = sessions
    for chat, history in pairs[:3]:
        whole = chat.read_messages(dialect=dialect)
        total, longest = sum(map(estimate_tokens, whole)), 0
        with pytest.raises(tlstore.InvalidInput) as refusal:
            chat.read_messages(max_tokens=1, dialect=dialect)
        needed = refusal.value.needed
        with pytest.raises(tlstore.InvalidInput, match=f"needs {needed:,}"):
            chat.read_messages(max_tokens=needed - 1, dialect=dialect)
        for budget in sorted({*range(needed, min(needed + 200, total), 17), *range(needed, total, 400), total}):
            read = chat.read_messages(max_tokens=budget, dialect=dialect)
            (Chat() if dialect else provider).check(read)
            assert sum(map(estimate_tokens, read)) <= budget
            assert_results_kept(read, history)
            assert found(r"(?:ask|answer)-\d|Be brief", read)[-2:] == found(r"(?:ask|answer)-\d", history)[-2:]
            assert found("Be brief", read) == found("Be brief", history)
            assert repo.load(chat.id).read_messages(max_tokens=budget, dialect=dialect) == read
            assert len(read) >= longest
            longest = len(read)
        assert read == whole


@pytest.mark.parametrize("summary", ["so far", None])
def test_an_archive_at_any_point_is_accepted_and_keeps_later_results(provider, sessions, summary):
    repo, pairs = sessions
    for chat, history in pairs[:3]:
        base = repo.load(chat.id)
        for message in base.messages[2:]:
            staged = base.copy()
            staged.archive(through=message.id, summary=summary)
            provider.check(read := staged.read_messages())
            if isinstance(provider, Bedrock | Gemini):
                assert [body["role"] for body in read[:1]] in ([], ["user"])
            assert read == as_sent(staged.read_messages(repair=False))
            assert_results_kept(read, history)


@pytest.mark.parametrize("setting", ["keep_reasoning", "keep_tool_output"])
def test_a_filtered_history_is_accepted_and_has_lost_only_what_was_asked(provider, setting):
    with tlstore.open(":memory:", policy=tlstore.PersistencePolicy(redact_secrets=True, **{setting: False})) as repo:
        for seed in range(6):
            chat, history = repo.durable(str(seed)), generate(provider, seed)
            chat.append(history)
            provider.check(read := chat.read_messages())
            assert "is unknown" not in json.dumps(read)
            stored = chat.read_messages(repair=False)
            assert real(stored) == (real(history) if setting == "keep_reasoning" else [])
            thoughts = r'ponder|"(?:fc|msg)_'
            assert found(thoughts, stored) == ([] if setting == "keep_reasoning" else found(thoughts, history))


def test_conversion_to_chat_carries_text_images_calls_and_results(provider, sessions):
    for chat, history in sessions[1]:
        Chat().check(read := chat.read_messages(dialect="chat"))
        words = r"(?:ask|answer|before|real)-\w+"
        assert found(words, read) == found(words, history)
        assert len(found(re.escape(DATA_URL), read)) == len(found("iVBOR", history))
        assert all(body["content"] == f"real-{body['tool_call_id']}." for body in read if body["role"] == "tool")
        assert not found("ponder|SEALED|U0VBTEVE", read)


def test_open_calls_and_the_transcript_see_each_call_and_result(provider, sessions):
    repo, pairs = sessions
    for chat, history in pairs:
        entries = chat.transcript()
        results = [(entry.tool_call_id, entry.content) for entry in entries if entry.role == "tool"]
        assert results == [(id, f"real-{id}.") for id in real(history)]
        assert {call.id for entry in entries for call in entry.tool_calls} == set(real(history))
        session = repo.load(chat.id)
        for cut, body in enumerate(history):
            if real(body):
                session.messages = history[:cut]
                assert set(real(body)) <= {call.id for call in session.open_calls()}
