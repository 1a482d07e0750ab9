from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.model.histories import (
    DIALECTS,
    REASONING_ITEM,
    THINKING,
    Anthropic,
    Bedrock,
    Chat,
    Gemini,
    LangChain,
    Responses,
    as_sent,
    each_dialect,
    odd_bodies,
    real_histories,
    samples,
    seeded,
)
from tlstore.model.dialects import role, tool_calls, tool_results
from tlstore.model.dialects._scan import Scanner
from tlstore.model.repair import open_calls, repair, safe_cut


def results(history):
    return [(r.call_id, "?" if "unknown" in r.text else r.text) for body in history for r in tool_results(body)]


def assert_paired(history):
    waiting = []
    for body in history:
        for result in tool_results(body):
            waiting.remove(result.call_id)
        assert not waiting or role(body) in ("assistant", "tool")
        waiting += [call.id for call in tool_calls(body)]
    assert not waiting


@each_dialect
def test_well_formed_history_comes_back_as_the_same_objects(d):
    last = "d" if isinstance(d, Anthropic | Bedrock) else "a"  # the others may use an id again
    history = [d.user("hi"), *d.calls(*"abc"), *d.results(*"cab", text=""), *d.calls(last), *d.results(last)]
    repaired = repair(history)
    assert repaired is not history
    assert list(map(id, repaired)) == list(map(id, history))


@each_dialect
def test_missing_result_is_reported_as_unknown(d):
    repaired = repair([*d.calls("a", "b"), *d.results("b"), d.user("well?")])
    assert results(repaired) == [("a", "?"), ("b", "rain")]
    assert repaired == as_sent([*repair([*d.calls("a", "b"), *d.results("b")]), d.user("well?")])
    assert len(repaired) == len(as_sent([*d.calls("a", "b"), *d.results("a", "b"), d.user("well?")]))


@each_dialect
def test_displaced_result_moves_beside_its_call(d):
    repaired = repair([*d.calls("a"), d.user("well?"), d.say("wait"), *d.results("a")])
    assert repaired == as_sent([*d.calls("a"), *d.results("a"), d.user("well?"), d.say("wait")])


@each_dialect
def test_lone_results_and_empty_answers_are_left_out(d):
    history = [*d.results("a"), d.user("hi"), d.say(""), *d.calls("a"), *d.results("a"), *d.results("a")]
    assert repair(history) == [d.user("hi"), *d.calls("a"), *d.results("a")]


@each_dialect
def test_reused_id_pairs_with_the_nearest_call(d):
    history = [*d.calls("a"), d.user("again"), *d.calls("a"), *d.results("a"), *d.results("a")]
    first, second = (call.id for body in repair(history) for call in tool_calls(body))
    assert results(repair(history)) == [(first, "?"), (second, "rain")]
    assert (first, second == "a") == ("a", not isinstance(d, Anthropic | Bedrock))


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("d", [Anthropic(), Bedrock()], ids=["Anthropic", "Bedrock"])
def test_a_reused_call_id_is_renamed_with_its_result_and_stays_so_after_an_append(d, wrapped):
    long, history, before = "x" * 64, [d.user("hi")], []
    for turn in "123":
        history += [*d.calls("a", long), *d.results("a", long, text=turn)]
        repaired = repair([{"type": body["role"], "message": body} for body in history] if wrapped else history)
        assert repaired[: len(before)] == before
        before = repaired
    ids = [call.id for body in repaired for call in tool_calls(body)]
    assert (ids[:2], len(set(ids)), max(map(len, ids))) == (["a", long], 6, 64)
    assert results(repaired) == list(zip(ids, "112233", strict=True))


def test_two_different_calls_with_one_id_in_a_response_each_keep_their_result():
    calls = assistant(USE, {**USE, "input": {"city": "Rome"}})
    repaired = repair([calls, user(RESULT, {**RESULT, "content": "sun"})])
    oslo, rome = (call.id for call in tool_calls(repaired[0]))
    assert oslo != rome
    assert results(repaired) == [(oslo, "rain"), (rome, "sun")]


def test_bedrock_messages_of_one_role_in_a_row_are_joined():
    d = Bedrock()
    history = [d.user("a"), d.say(""), d.user("b"), d.user("c"), d.say("d"), d.say("e"), d.user("f")]
    texts = [[block["text"] for block in body["content"]] for body in repair(history)]
    assert texts == [["a", "b", "c"], ["d", "e"], ["f"]]


@each_dialect
def test_only_the_latest_call_with_a_held_id_stays_open(d):
    repaired = repair([*d.calls("a"), d.user("again"), *d.calls("a", "b")], held={"a"})
    assert results(repaired) == [("a", "?"), ("b", "?")]
    assert [call.id for call in open_calls(repaired)] == ["a"]


def test_anthropic_results_come_first_in_one_message():
    d, text = Anthropic(), {"type": "text", "text": "hurry"}
    a, b = d.results("a", "b")[0]["content"]
    history = [*d.calls("a", "b"), {"role": "user", "content": [text, a]}, *d.results("b")]
    assert repair(history)[1:] == [{"role": "user", "content": [a, b, text]}]


def test_a_run_of_call_messages_stays_a_run_only_where_the_provider_allows():
    d = Anthropic()
    history = [*d.calls("a"), *d.calls("b"), *d.results("a"), *d.results("b")]
    assert repair(history) == history
    d = Chat()
    history = [*d.calls("a"), *d.calls("b"), *d.results("a", "b")]
    assert repair(history) == [*d.calls("a"), *d.results("a"), *d.calls("b"), *d.results("b")]


@pytest.mark.parametrize(("call_id", "result_id"), [({}, {}), ({"id": "1"}, {}), ({}, {"id": "1"})])
def test_gemini_pairs_by_name_when_an_id_is_missing(call_id, result_id):
    calls = {
        "role": "model",
        "parts": [{"functionCall": {"name": "f", **call_id}}, {"functionCall": {"name": "g"}}],
    }
    answer = {"functionResponse": {"name": "f", "response": {}, **result_id}}
    first, second = repair([calls, {"role": "user", "parts": [answer]}])[1]["parts"]
    assert first is answer
    assert second["functionResponse"].keys() == {"name", "response"}


def test_gemini_result_without_an_id_prefers_a_call_without_one():
    calls = {
        "role": "model",
        "parts": [{"functionCall": {"name": "f", "id": "1"}}, {"functionCall": {"name": "f"}}],
    }
    history = [calls, {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {}}}]}]
    assert [call.id for call in open_calls(history)] == ["1"]


def test_legacy_function_call_is_closed_by_name():
    call = {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": "{}"}}
    closed = repair([call])
    assert (closed[1]["role"], closed[1]["name"]) == ("function", "f")
    assert repair(closed) == closed


@pytest.mark.parametrize("kind", ["function", "custom_tool", "computer", "shell", "apply_patch", "tool_search"])
def test_responses_calls_are_closed_with_an_item_that_the_sdk_accepts(kind):
    items = pytest.importorskip("openai.types.responses")
    pydantic = pytest.importorskip("pydantic")
    _, output = repair([{"type": f"{kind}_call", "call_id": "a", "execution": "client"}])
    assert pydantic.TypeAdapter(items.ResponseInputItem).validate_python(output).call_id == "a"
    assert tool_results(output)[0].is_error


def test_repair_leaves_hosted_calls_and_unknown_bodies_alone():
    history = [
        REASONING_ITEM,
        {"type": "message", "role": "assistant", "content": []},
        {"type": "web_search_call", "id": "w"},
        {"role": "assistant", "content": [{"type": "server_tool_use", "id": "s"}]},
        {"role": "assistant", "content": None, "refusal": "no"},
        {"role": "assistant", "text": "another format"},
        {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "no_id"}}]},
        {"role": "tool", "content": "no id"},
        {},
    ]
    assert repair(history) == history


@each_dialect
def test_calls_are_open_until_answered_or_left_behind(d):
    history = [d.user("hi"), *d.calls("a", "b"), *d.results("a")]
    assert [call.id for call in open_calls(history)] == ["b"]
    for following in (d.results("b"), [d.user("never mind")], [d.say("done")]):
        assert open_calls(history + following) == []


@each_dialect
def test_cut_never_parts_a_call_from_its_displaced_result(d):
    history = [d.user("hi"), *d.calls("a"), d.user("well?"), *d.results("a"), d.say("wet")]
    assert [safe_cut(history, cut) for cut in range(-1, 7)] == [0, 0, 1, 1, 1, 4, 5, 5]


@each_dialect
def test_cut_stops_before_an_open_or_held_call_but_passes_an_abandoned_one(d):
    history = [d.user("hi"), *d.calls("a"), d.user("never mind")]
    assert (safe_cut(history[:2], 2), safe_cut(history, 3, {"a"}), safe_cut(history, 3)) == (1, 1, 3)


def test_cut_keeps_reasoning_with_what_it_led_to():
    d = Responses()
    history = [d.user("hi"), REASONING_ITEM, d.say("on it"), *d.calls("a"), *d.results("a")]
    history += [REASONING_ITEM, d.say("wet")]
    assert [safe_cut(history, cut) for cut in range(8)] == [0, 1, 1, 1, 1, 5, 5, 7]


@each_dialect
def test_a_huge_group_answered_backwards_is_paired(d):
    ids = [str(n) for n in range(20_000)]
    history = [*d.calls(*ids), d.user("well?"), *d.results(*reversed(ids))]
    assert results(repair(history)) == [(id, "rain") for id in ids]


def test_real_histories_are_paired_and_lose_no_result(real_data):
    untouched = 0
    for history in real_histories(real_data):
        repaired = repair(history)
        assert_paired(repaired)
        assert repair(repaired) == repaired
        assert sorted(r for r in results(repaired) if r[1] != "?") == sorted(r for r in results(history) if r[1] != "?")
        untouched += repaired == history
    assert untouched > 120


shuffled = st.one_of([st.lists(st.sampled_from(samples(d)), max_size=12) for d in DIALECTS])


@seeded
@given(shuffled)
def test_any_order_of_messages_ends_up_paired(history):
    repaired = repair(history)
    assert_paired(repaired)
    assert open_calls(repaired) == []
    for cut in range(len(repaired) + 1):
        assert_paired(repaired[safe_cut(repaired, cut) :])


@seeded
@given(shuffled | st.lists(odd_bodies, max_size=6), st.sets(st.sampled_from("ab")))
def test_repair_is_idempotent_and_changes_no_input(history, held):
    before = repr(history)
    repaired = repair(history, held)
    assert repair(repaired, held) == repaired
    cut = safe_cut(history, len(history) - 1, held)
    assert safe_cut(history, cut, held) == cut
    assert not open_calls(repaired) or safe_cut(repaired, len(repaired)) < len(repaired)
    assert repr(history) == before


@seeded
@given(shuffled | st.lists(odd_bodies, max_size=6), st.sets(st.sampled_from("ab")), st.integers(0, 12))
def test_skipping_plain_messages_changes_no_answer(history, held, cut):
    quick = repair(history, held), safe_cut(history, cut, held)
    with mock.patch("tlstore.model.repair._SCANNER", Scanner([])):
        assert (repair(history, held), safe_cut(history, cut, held)) == quick


def user(*content):
    return {"role": "user", "content": list(content)}


def assistant(*content):
    return {"role": "assistant", "content": list(content)}


def gemini_result(output, **fields):
    return {
        "role": "user",
        "parts": [{"functionResponse": {"id": "a", "name": "weather", "response": output, **fields}}],
    }


ASK, SAY = Chat().user("well?"), Chat().say("wait")
WORDS, BLANK = {"type": "text", "text": "wet"}, {"type": "text", "text": " "}
USE, RESULT = Anthropic().calls("a")[0]["content"][0], Anthropic().results("a")[0]["content"][0]
SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
PROGRAM = {"type": "program", "id": "p", "call_id": "p1", "code": "x", "fingerprint": "f"}
SHELL = {"type": "shell_call", "call_id": "a", "status": "in_progress", "caller": {"caller_id": "p1"}}
ASYNC = {**Responses().calls("a")[0], "async": True}
LONG_RUNNING = {"author": "agent", "long_running_tool_ids": ["a"], "content": Gemini().calls("a")[0]}
ADK_RESULTS = [{"author": "agent", "content": gemini_result({"step": step})} for step in (1, 2)]
OLLAMA = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "weather", "arguments": {}}}]}

VALID = {
    "running, then completed": [assistant(USE), user({**RESULT, "status": "running"}), SAY, ASK, user(RESULT)],
    "willContinue": [*Gemini().calls("a"), gemini_result({}, willContinue=True), Gemini().say("x"), gemini_result({})],
    "long-running in ADK": [LONG_RUNNING, ADK_RESULTS[0], ASK, ADK_RESULTS[1]],
    "async and pending": [ASYNC, SAY, ASK],
    "async and late": [ASYNC, SAY, ASK, *Responses().calls("b"), *Responses().results("b"), *Responses().results("a")],
    "a program's running shell": [PROGRAM, SHELL],
    "a paused server tool": [ASK, assistant(SEARCH)],
    "a server tool around a client's": [assistant(SEARCH, USE), user(RESULT), assistant(FOUND, WORDS), ASK],
    "an empty result": [assistant(USE), user({**RESULT, "content": "", "is_error": False})],
    "LangChain's empty list of calls": [{**LangChain().say("wet"), "tool_calls": []}],
    "named by tool": [*Chat().calls("a"), {"role": "tool", "tool_name": "weather", "content": "rain"}],
    "no ids": [OLLAMA, {"role": "tool", "tool_name": "weather", "content": "rain"}],
    "no ids or names": [OLLAMA, {"role": "tool", "content": "rain"}],
    "a referenced call": [REASONING_ITEM, {"type": "item_reference", "id": "fc_1"}, *Responses().results("a", "b")],
    "a call in another dialect": [*LangChain().calls("a"), *Chat().results("a")],
    "a call that is not understood": [assistant({"type": "tool-call", "toolCallId": "a"}), *Chat().results("a")],
    "a result that is not understood": [*Chat().calls("a"), {"role": "toolResult", "toolCallId": "a"}],
}


@pytest.mark.parametrize("name", VALID)
def test_an_unusual_but_valid_history_is_left_alone(name):
    assert repair(VALID[name]) == VALID[name]


UNAVAILABLE = {**FOUND, "content": {"type": "web_search_tool_result_error", "error_code": "unavailable"}}
REFUSED = {
    "blank text": ([assistant(BLANK, USE), user(RESULT, BLANK)], [assistant(USE), user(RESULT)]),
    "blank text in a result": (
        [assistant(USE), user({**RESULT, "content": [BLANK, WORDS]})],
        [assistant(USE), user({**RESULT, "content": [WORDS]})],
    ),
    "blank text in Bedrock": ([user({"text": ""}, {"text": "hi"})], [user({"text": "hi"})]),
    "an empty list of calls": ([ASK, {**SAY, "tool_calls": []}, ASK], [ASK, SAY, ASK]),
    "an empty list of calls beside blocks": ([{**assistant(WORDS), "tool_calls": []}], [assistant(WORDS)]),
    **{
        f"an error that says {content!r}": (
            [assistant(USE), user({**RESULT, "is_error": True, "content": content})],
            [assistant(USE), user({**RESULT, "is_error": True, "content": "The tool failed with no output."})],
        )
        for content in ("", None, [], [BLANK])
    },
    "a lone reasoning item": ([ASK, REASONING_ITEM, ASK, REASONING_ITEM], [ASK, ASK]),
    "thinking at the end": ([assistant(WORDS, THINKING), ASK], [assistant(WORDS), ASK]),
    "a server call left behind": ([assistant(SEARCH), ASK], [assistant(SEARCH, UNAVAILABLE), ASK]),
    "a server call parted": (
        [assistant(SEARCH), ASK, assistant(FOUND, WORDS)],
        [assistant(SEARCH, FOUND), ASK, assistant(WORDS)],
    ),
    "a server result alone": ([ASK, assistant(FOUND, WORDS)], [ASK, assistant(WORDS)]),
    "a program with no output": ([ASK, REASONING_ITEM, PROGRAM, ASK], [ASK, ASK]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_provider_refuses_is_mended(name):
    stored, expected = REFUSED[name]
    assert repair(stored) == expected


@each_dialect
def test_a_call_stored_twice_comes_back_once_with_its_real_result(d):
    assert repair([*d.calls("a"), *d.calls("a"), *d.results("a")]) == [*d.calls("a"), *d.results("a")]


def test_arguments_that_were_cut_off_are_emptied_only_if_the_call_has_no_result():
    call = {**Responses().calls("a")[0], "arguments": '{"city": "Os'}
    assert repair([call])[0] == {**call, "arguments": "{}"}
    assert repair([call, *Responses().results("a")])[0] is call
    chat = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{"}}]}
    assert tool_calls(repair([chat])[0])[0].arguments == "{}"
    free_text = {"type": "custom_tool_call", "call_id": "a", "name": "f", "input": "{"}
    assert repair([free_text])[0] == free_text


@pytest.mark.parametrize("name", ["running, then completed", "async and late", "a server tool around a client's"])
def test_cut_never_parts_a_call_from_a_later_result(name):
    history = VALID[name]
    assert {safe_cut(history, cut) for cut in range(len(history) - (history[-1] is ASK))} == {0}
