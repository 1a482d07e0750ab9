"""Every item and block type of each SDK is handled or knowingly passed through. A new one fails here."""

import json

import pytest

import tlstore
from tests.model import providers
from tests.model.providers import labels, members
from tlstore.model.dialects.parsing import parse
from tlstore.model.policy import PersistencePolicy, filter_message
from tlstore.model.repair import repair

openai_beta = pytest.importorskip("openai.types.beta")
anthropic = pytest.importorskip("anthropic.types")


def labels_in(*unions):
    return {label for union in unions for member in members(union) for label in labels(member)}


def item(label):
    fields = {"type": label, "id": "x", "call_id": "a", "execution": "client", "content": []}
    return {**fields, "role": "user"} if label == "message" else fields


def step(label):
    fields = {"call_id": "a", "result": "rain"} if label.endswith("_result") else {"id": "a", "arguments": {}}
    return {"type": label, "content": "hi", **fields}


def block_in(**message):
    return lambda label: {**message, "content": [{"type": label, "content": "rain"}]}


GEMINI_FIELDS = providers.genai.Part.model_fields
GEMINI_DETAILS = {"media_resolution", "media_processing", "audio_transcription", "thought_signature"}
GEMINI_DETAILS |= {f"{of}_metadata" for of in ("video", "part", "speech", "document", "spreadsheet", "audio", "image")}


def pydantic_labels(union, key):
    return {getattr(member, key) for member in members(union) if member is not str}


def pydantic_part(kind):
    return lambda label: {"kind": kind, "parts": [{"part_kind": label, "content": "hi", "tool_name": "f"}]}


def pydantic_item(label):
    item = {"kind": label, "content": "hi", "media_type": None}
    return {"kind": "request", "parts": [{"part_kind": "user-prompt", "content": [item]}]}


# For each union: its types, a body that holds one, and the types that carry nothing for tlstore to act on.
UNIONS = {
    "Responses items": (
        labels_in(providers.openai_responses.ResponseInputItemParam, providers.openai_responses.ResponseOutputItem)
        | labels_in(openai_beta.BetaResponseInputItemParam),
        item,
        {"additional_tools", "agent_message", "compaction_trigger", "configuration_update", "current_time_reminder"}
        | {"mcp_approval_response", "reasoning_deadline"},
    ),
    "Responses content": (
        labels_in(providers.openai_responses.ResponseInputContentParam) | {"output_text", "refusal"},
        block_in(role="user"),
        set(),
    ),
    "chat content": (labels_in(providers.openai_chat.ChatCompletionContentPartParam), block_in(role="user"), set()),
    "Anthropic blocks": (
        labels_in(anthropic.ContentBlockParam, providers.anthropic.BetaContentBlockParam),
        block_in(role="assistant"),
        {"fallback", "mcp_tool_listing", "search_result", "tool_addition", "tool_removal"},
    ),
    "Gemini parts": (
        {*GEMINI_FIELDS, *(field.alias for field in GEMINI_FIELDS.values())},
        lambda key: {"role": "model", "parts": [{key: {"text": "hi", "thought": True}.get(key, {"name": "f"})}]},
        GEMINI_DETAILS | {GEMINI_FIELDS[name].alias for name in GEMINI_DETAILS},
    ),
    "Gemini steps": (labels_in(providers.interactions.StepParam), step, set()),
    "Gemini step content": (labels_in(providers.interactions.ContentParam), block_in(type="user_input"), set()),
    "Bedrock blocks": (
        {key for shape in ("ContentBlock", "ToolResultContentBlock") for key in providers.bedrock_shape(shape).members},
        lambda key: {"role": "assistant", "content": [{key: {"text": "hi"}}]},
        {"cachePoint", "searchResult", "toolAddition", "toolRemoval"},
    ),
    "LangChain messages": (
        labels_in(providers.langchain.AnyMessage),
        lambda label: {"type": label, "content": "hi", "role": "user" if label.lower().startswith("chat") else None},
        set(),
    ),
    "LangChain blocks": (
        # A "non_standard" block is unknown by definition.
        labels_in(providers.langchain.ContentBlock) - {"non_standard"},
        block_in(type="ai"),
        {"invalid_tool_call", "tool_call", "tool_call_chunk"},
    ),
    "Pydantic AI requests": (
        pydantic_labels(providers.pydantic_ai.ModelRequestPart, "part_kind"),
        pydantic_part("request"),
        {"capability", "retry-feedback", "instruction-baseline", "instruction-delta", "model-settings-delta"}
        | {"capability-load-delta", "tool-availability-delta"},
    ),
    "Pydantic AI responses": (
        pydantic_labels(providers.pydantic_ai.ModelResponsePart, "part_kind"),
        pydantic_part("response"),
        set(),
    ),
    "Pydantic AI content": (pydantic_labels(providers.pydantic_ai.UserContent, "kind"), pydantic_item, {"cache-point"}),
}


@pytest.mark.parametrize("union", UNIONS)
def test_each_sdk_type_is_handled_or_knowingly_passed_through(union):
    found, body_of, passed_through = UNIONS[union]
    kinds = {label: {block.kind for block in parse(body_of(label)).blocks} for label in found}
    assert len(kinds) > 3
    assert [label for label in found if "unknown" in kinds[label]] == []
    assert {label for label in found if "other" in kinds[label]} == passed_through
    assert parse(body_of("novel_call")).of("unknown")


@pytest.mark.parametrize("union", ["Responses items", "Anthropic blocks", "Gemini steps"])
def test_no_sdk_type_keeps_its_output_under_the_policy(union):
    found, body_of, _ = UNIONS[union]
    for label in found - {"search_result"}:
        if label.endswith(("_output", "_result")) and label != "model_output":
            body = body_of(label)
            if union == "Responses items":
                body[{"program_output": "result", "tool_search_output": "tools"}.get(label, "output")] = "rain"
            assert "rain" in json.dumps(body)
            assert "rain" not in json.dumps(filter_message(body, PersistencePolicy(keep_tool_output=False))), label


def test_each_call_that_a_client_runs_is_closed_with_an_item_that_the_sdk_accepts():
    calls = [body for body in map(item, UNIONS["Responses items"][0]) if parse(body).of("call")]
    assert len(calls) >= 9
    for call in calls:
        _, output = repair([call])
        if call["type"] == "local_shell_call":
            assert output.pop("call_id") == "a"  # the API wants it, though the SDK's type has only `id`
        providers.check_type(providers.openai_responses.ResponseInputItemParam, output)


def test_sdk_objects_keep_a_role_or_type_that_is_a_default():
    genai, langchain = providers.genai, providers.langchain
    objects = [
        genai.UserContent("q"),
        genai.ModelContent("a"),
        langchain.SystemMessage("s"),
        langchain.AIMessage("a"),
        langchain.ToolMessage("r", tool_call_id="a"),
    ]
    assert [tlstore.Message(each).role for each in objects] == ["user", "assistant", "system", "assistant", "tool"]


def test_a_default_is_kept_at_any_depth():
    class Chunk(providers.pydantic.BaseModel):
        type: str = "text"
        text: str
        cached: bool = False

    class Reply(providers.pydantic.BaseModel):
        role: str = "assistant"
        content: list[Chunk]

    stored = tlstore.Message(Reply(content=[Chunk(text="a")])).to_dict()
    assert stored == {"role": "assistant", "content": [{"type": "text", "text": "a"}]}


def test_a_gemini_part_is_stored_without_the_nulls_that_its_helpers_set():
    part = providers.genai.Part.from_bytes(data=b"abc", mime_type="image/png")
    assert tlstore.Message({"parts": [part]}).to_dict()["parts"] == [
        {"inlineData": {"data": "YWJj", "mimeType": "image/png"}}
    ]
