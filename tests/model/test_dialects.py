import json

import pytest
from hypothesis import given

from tests.model.histories import REASONING_ITEM, THINKING, each_dialect, lines, odd_bodies, seeded
from tlstore import ToolCall
from tlstore.model import dialects
from tlstore.model.dialects.base import ToolResult
from tlstore.model.dialects.parsing import UNKNOWN, parse
from tlstore.model.dialects.views import reasoning_in


@each_dialect
def test_views_agree_across_dialects(d):
    history = [d.user("hi"), *d.calls("a"), *d.results("a"), d.say("wet")]
    assert [dialects.role(body) for body in history] == ["user", "assistant", "tool", "assistant"]
    assert [dialects.text(body) for body in history] == ["hi", "", "rain", "wet"]
    assert [dialects.searchable(body) for body in history] == ["hi", "weather\nOslo", "rain", "wet"]
    assert [dialects.is_user_turn(body) for body in history] == [True, False, False, False]
    assert [call[:2] for call in dialects.tool_calls(history[1])] == [("a", "weather")]
    assert dialects.tool_results(history[2]) == [ToolResult("a", "rain", False)]


@each_dialect
def test_marking_a_tool_result_as_an_error_changes_only_that_result(d):
    edited = [dialects.with_error_result(body, "b", "refused") for body in d.results("a", "b")]
    kept, failed = [result for body in edited for result in dialects.tool_results(body)]
    assert kept == ("a", "rain", False)
    assert failed.is_error
    assert failed.text.endswith("refused")


@each_dialect
def test_summary_is_in_the_dialect_of_its_neighbours(d):
    assert dialects.summary_message("so far", iter(d.calls("a"))) == d.user("so far")


@each_dialect
def test_without_content_hides_only_the_content(d):
    labels = {key: value for key, value in d.user("x").items() if key in ("role", "type", "kind", "additional_kwargs")}
    assert dialects.without_content({**d.user("x"), "name": "n"}) == {**labels, "name": "n"}


def test_each_kind_of_body_reports_its_role():
    mixed = [{"type": "tool_result", "tool_use_id": "a"}, {"type": "text", "text": "stop"}]
    assert dialects.role({"role": "user", "content": mixed}) == "user"
    assert not dialects.is_user_turn({"role": "user", "content": mixed})
    assert dialects.role({"role": "critic"}) == "critic"
    assert dialects.role({"role": 5}) is None
    assert dialects.role({"role": "function", "name": "f", "content": ""}) == "tool"
    assert dialects.role({"type": "web_search_call"}) == "assistant"
    assert [dialects.is_instruction({"role": r}) for r in ("system", "developer", "user")] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    "body",
    [
        REASONING_ITEM,
        {"role": "assistant", "content": [THINKING, {"type": "redacted_thinking", "data": "SEALED"}]},
        {"role": "assistant", "content": None, "reasoning_content": "ponder", "reasoning": "ponder"},
        {"role": "model", "parts": [{"text": "ponder", "thought": True, "thoughtSignature": "SEALED"}]},
        {"type": "ai", "content": "", "additional_kwargs": {"reasoning_content": "ponder"}},
    ],
)
def test_reasoning_is_searchable_but_is_not_text(body):
    assert (reasoning_in(parse(body)), dialects.searchable(body), dialects.text(body)) == (
        "ponder",
        "ponder",
        "",
    )


def test_media_is_not_searchable():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QUJD"}}
    for body in (
        {"role": "user", "content": [image, {"type": "text", "text": "look"}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": [image, "look"]}],
        },
        {
            "role": "user",
            "parts": [{"inlineData": {"mimeType": "image/png", "data": "QUJD"}}, {"text": "look"}],
        },
        {"role": "user", "content": "look data:image/png;base64,QUJD " + "QUJD" * 100},
    ):
        assert dialects.searchable(body) == "look"


def test_escaped_arguments_are_searchable_as_text():
    call = {
        "type": "function_call",
        "call_id": "a",
        "name": "f",
        "arguments": json.dumps({"q": "项目", "n": 42}),
    }
    assert dialects.searchable(call).split() == ["f", "项目", "42"]


def test_hosted_tools_are_searchable_but_need_no_answer():
    found = {"type": "web_search_result", "title": "Fjords", "encrypted_content": "SEALED"}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "norway"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]},
    ]
    body = {"role": "assistant", "content": blocks}
    assert sorted(dialects.searchable(body).split()) == ["Fjords", "norway", "web_search"]
    assert dialects.tool_calls(body) == []


def test_langchain_messages_are_understood():
    messages = pytest.importorskip("langchain_core.messages")
    call = messages.AIMessage("on it", tool_calls=[{"id": "a", "name": "f", "args": {"x": "y"}}]).model_dump()
    result = messages.ToolMessage("no", tool_call_id="a", status="error").model_dump()
    assert dialects.role(messages.HumanMessage("hi").model_dump()) == "user"
    assert (dialects.role(call), dialects.text(call)) == ("assistant", "on it")
    assert dialects.tool_calls(call) == [ToolCall("a", "f", {"x": "y"})]
    assert dialects.tool_results(result) == [ToolResult("a", "no", True)]


@each_dialect
def test_envelopes_read_like_the_message_inside(d):
    views = (dialects.role, dialects.text, dialects.tool_calls, dialects.tool_results, dialects.searchable)
    for body in [d.user("hi"), *d.calls("a"), *d.results("a")]:
        for envelope in ({"type": "user", "message": body}, {"author": "agent", "content": body}):
            assert [view(envelope) for view in views] == [view(body) for view in views]


def test_real_claude_results_each_name_a_real_call(real_data):
    entries = [entry for file in lines(real_data, "claude-code/*") for entry in file]
    calls = {call.id for entry in entries for call in dialects.tool_calls(entry)}
    results = {result.call_id for entry in entries for result in dialects.tool_results(entry)}
    assert len(results) > 100
    assert results <= calls


@seeded
@given(odd_bodies)
def test_malformed_bodies_neither_raise_nor_change(body):
    before = repr(body)
    assert isinstance(dialects.role(body), str | None)
    assert all(
        type(text) is str for text in (dialects.text(body), reasoning_in(parse(body)), dialects.searchable(body))
    )
    for record in dialects.tool_calls(body) + dialects.tool_results(body):
        assert [type(field) for field in record[:2]] == [str, str]
    assert not (dialects.is_user_turn(body) and dialects.is_instruction(body))
    assert dialects.with_error_result(body, "a", "refused") is not body
    assert dialects.is_user_turn(dialects.summary_message("so far", [body]))
    assert repr(body) == before


@pytest.mark.parametrize(
    "body",
    [
        {"kind": "message", "parts": [{"kind": "text", "text": "hi"}]},
        {"role": "user", "parts": [{"type": "text", "text": "hi"}]},
        {"role": "toolResult", "content": "hi"},
        {"role": "assistant", "text": "hi"},
    ],
)
def test_an_unknown_body_is_given_no_dialect(body):
    assert parse(body).dialect is UNKNOWN
