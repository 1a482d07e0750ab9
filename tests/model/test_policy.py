import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.model.histories import (
    REASONING_ITEM,
    THINKING,
    Anthropic,
    GeminiSnake,
    each_dialect,
    odd_bodies,
    real_histories,
    seeded,
)
from tlstore.errors import InvalidInput
from tlstore.model import dialects
from tlstore.model.dialects.parsing import parse
from tlstore.model.dialects.views import reasoning_in
from tlstore.model.policy import OMITTED_OUTPUT, PersistencePolicy, filter_message, tighten
from tlstore.model.repair import repair

NO_REASONING = PersistencePolicy(keep_reasoning=False)
NO_OUTPUT = PersistencePolicy(keep_tool_output=False)
STRICT = PersistencePolicy(True, False, False)


def test_a_second_policy_can_only_tighten():
    assert tighten(NO_REASONING, PersistencePolicy(True, True, False)) == STRICT
    assert tighten(STRICT, PersistencePolicy()) == tighten(None, STRICT) == STRICT
    assert tighten(PersistencePolicy(), None) is tighten(None, None) is None


@pytest.mark.parametrize("wrong", [{}, (True, True, True), False, PersistencePolicy(keep_reasoning="no")])
def test_a_wrong_policy_is_refused(wrong):
    with pytest.raises(InvalidInput, match="policy"):
        tighten(None, wrong)


@each_dialect
def test_dropped_output_keeps_calls_paired_and_errors_marked(d):
    outputs = [dialects.with_error_result(body, "b", "rain") for body in d.results("a", "b")]
    history = [filter_message(body, NO_OUTPUT) for body in d.calls("a", "b") + outputs]
    assert "rain" not in json.dumps(history)
    assert repair(history) == history
    assert [r.is_error for body in history for r in dialects.tool_results(body)] == [False, True]


@pytest.mark.parametrize(
    "body",
    [
        {"type": "mcp_call", "output": "rain"},
        {"type": "file_search_call", "results": [{"text": "rain"}]},
        {"type": "shell_call_output", "call_id": "a", "output": [{"stdout": "rain"}]},
        {"role": "tool", "content": "rain"},
        {"role": "assistant", "content": [{"type": "web_fetch_tool_result", "content": {"text": "rain"}}]},
        {"role": "model", "parts": [{"codeExecutionResult": {"output": "rain"}}]},
        {"type": "user", "message": Anthropic().results("a")[0], "toolUseResult": {"stdout": "rain"}},
        {"type": "progress", "data": {"message": {"type": "user", "message": Anthropic().results("a")[0]}}},
    ],
)
def test_dropped_tool_output_goes_from_every_field_that_holds_it(body):
    assert "rain" not in json.dumps(filter_message(body, NO_OUTPUT))


def test_reasoning_goes_and_the_answer_stays():
    text = {"type": "text", "text": "wet"}
    said = {"role": "assistant", "content": [text]}
    assert filter_message({**said, "content": [THINKING, text]}, NO_REASONING) == said
    assert filter_message({**said, "reasoning_content": "ponder"}, NO_REASONING) == said
    assert filter_message(said, STRICT) is said
    assert filter_message(REASONING_ITEM, NO_REASONING) is None
    assert filter_message({**said, "content": [THINKING]}, NO_REASONING) is None


def test_a_claude_entry_stays_because_others_link_to_it():
    entry = {"type": "assistant", "uuid": "u", "message": {"role": "assistant", "content": [THINKING]}}
    assert filter_message(entry, NO_REASONING) == {**entry, "message": {"role": "assistant", "content": []}}


def test_filtered_langchain_messages_are_still_valid():
    messages = pytest.importorskip("langchain_core.messages")
    body = messages.ToolMessage("rain", tool_call_id="a", artifact=["rain"], status="error").model_dump()
    result = messages.ToolMessage(**filter_message(body, STRICT))
    assert result == messages.ToolMessage(OMITTED_OUTPUT, tool_call_id="a", status="error")
    body = messages.AIMessage([THINKING, "wet"], additional_kwargs={"reasoning_content": "x"}).model_dump()
    assert messages.AIMessage(**filter_message(body, STRICT)) == messages.AIMessage(["wet"])


def test_filtered_adk_events_are_still_valid():
    event = pytest.importorskip("google.adk.events").Event

    def filtered(content):
        body = event(author="agent", content=content).model_dump(mode="json")
        return event.model_validate(filter_message(body, STRICT))

    (response,) = filtered(GeminiSnake().results("a")[0]).get_function_responses()
    assert (response.id, response.response) == ("a", {"output": OMITTED_OUTPUT})
    thought = {"role": "model", "parts": [{"text": "ponder", "thought": True}, {"text": "wet"}]}
    assert [part.text for part in filtered(thought).content.parts] == ["wet"]


def test_real_histories_stay_well_formed_under_the_strictest_policy(real_data):
    for history in real_histories(real_data):
        filtered = [kept for body in repair(history) if (kept := filter_message(body, STRICT))]
        assert repair(filtered) == filtered
        assert not any(reasoning_in(parse(body)) for body in filtered)
        assert all(r.text.endswith(OMITTED_OUTPUT) for body in filtered for r in dialects.tool_results(body))


@seeded
@given(odd_bodies, st.builds(PersistencePolicy, st.booleans(), st.booleans(), st.booleans()))
def test_filtering_is_idempotent_and_changes_no_input(body, policy):
    before = repr(body)
    try:
        kept = filter_message(body, policy)
    except InvalidInput:
        assert parse(body).of("unknown")
    else:
        assert kept is None or filter_message(kept, policy) is kept
    assert repr(body) == before


@pytest.mark.parametrize(
    "body",
    [
        {"role": "model", "parts": [{"toolResponse": {"id": "1", "response": {"page": "rain"}}}]},
        {"type": "video_read_call_output", "call_id": "v", "execution": "server", "output": "rain"},
        {"type": "multi_agent_call_output", "call_id": "v", "output": [{"type": "output_text", "text": "rain"}]},
        {"type": "mcp_call", "error": {"type": "mcp_tool_execution_error", "content": "rain"}},
        {"type": "url_context_result", "call_id": "1", "result": [{"url": "rain"}], "signature": "rain"},
        {"type": "ai", "content": [{"type": "mcp_call", "output": "rain"}]},
    ],
)
def test_output_of_newer_hosted_tools_is_dropped(body):
    assert "rain" not in json.dumps(filter_message(body, NO_OUTPUT))


def test_a_failed_anthropic_result_has_one_flag_after_an_edit():
    block = {"type": "tool_result", "tool_use_id": "a", "content": "rain", "status": "failed"}
    (kept,) = filter_message({"role": "user", "content": [block]}, NO_OUTPUT)["content"]
    assert kept == {**block, "content": OMITTED_OUTPUT}


SECRET = "postgres://app:hunter2secret@db/main"


@pytest.mark.parametrize(
    "block",
    [
        {"type": "compaction", "content": SECRET, "signature": "SEALED"},
        {"reasoningContent": {"reasoningText": {"text": SECRET, "signature": "SEALED"}}},
    ],
)
def test_redaction_edits_no_signed_block(block):
    body = {"role": "assistant", "content": [block]}
    assert filter_message(body, PersistencePolicy(redact_secrets=True)) is body


@pytest.mark.parametrize(
    "body",
    [
        {"role": "toolResult", "content": "rain"},
        {"role": "assistant", "content": [{"type": "novel", "output": "rain"}]},
        {"type": "novel_call_output", "output": "rain"},
        {"type": "assistant", "uuid": "u", "message": {"role": "assistant", "content": [{"type": "novel"}]}},
    ],
)
@pytest.mark.parametrize("policy", [NO_OUTPUT, NO_REASONING])
def test_a_policy_refuses_a_body_that_it_cannot_filter(repo, body, policy):
    chat = repo.durable("s")
    with pytest.raises(InvalidInput, match=r"messages\[1\]: the policy.*does not understand") as refusal:
        chat.commit_turn("t", [{"role": "user", "content": "hi"}, body], policy=policy)
    assert "rain" not in str(refusal.value)
    assert chat.read_messages() == []
    chat.commit_turn("t", [body], policy=PersistencePolicy(redact_secrets=True))
    assert chat.read_messages() == [body]


@pytest.mark.parametrize(
    "body",
    [
        {"type": "summary", "summary": "Trip", "leafUuid": "u"},
        {"type": "system", "subtype": "compact_boundary", "content": "Compacted", "uuid": "u"},
        {"type": "some-future-entry", "sessionId": "s"},
        {"author": "agent", "invocation_id": "e-1", "actions": {"state_delta": {"step": 1}}},
        {"type": "remove", "id": "m1", "content": ""},
    ],
)
def test_a_frameworks_bookkeeping_passes_the_strictest_policy(body):
    assert filter_message(body, STRICT) is body
