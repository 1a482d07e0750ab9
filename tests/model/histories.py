"""Messages in each dialect, real transcripts, and strategies for shapes that are nearly messages."""

import json

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

seeded = settings(
    derandomize=True, max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


class Chat:
    def user(self, text):
        return {"role": "user", "content": text}

    def say(self, text):
        return {"role": "assistant", "content": text}

    def calls(self, *ids):
        function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
        calls = [{"id": id, "type": "function", "function": function} for id in ids]
        return [{"role": "assistant", "content": None, "tool_calls": calls}]

    def results(self, *ids, text="rain"):
        return [{"role": "tool", "tool_call_id": id, "content": text} for id in ids]


class Responses(Chat):
    def calls(self, *ids):
        call = {"type": "function_call", "name": "weather", "arguments": '{"city": "Oslo"}'}
        return [{**call, "call_id": id} for id in ids]

    def results(self, *ids, text="rain"):
        return [{"type": "function_call_output", "call_id": id, "output": text} for id in ids]


class Anthropic(Chat):
    def calls(self, *ids):
        call = {"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}
        return [{"role": "assistant", "content": [{**call, "id": id} for id in ids]}]

    def results(self, *ids, text="rain"):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": text} for id in ids]
        return [{"role": "user", "content": blocks}]


class Gemini:
    call_key, result_key = "functionCall", "functionResponse"

    def user(self, text):
        return {"role": "user", "parts": [{"text": text}]}

    def say(self, text):
        return {"role": "model", "parts": [{"text": text}]}

    def calls(self, *ids):
        parts = [{self.call_key: {"id": id, "name": "weather", "args": {"city": "Oslo"}}} for id in ids]
        return [{"role": "model", "parts": parts}]

    def results(self, *ids, text="rain"):
        parts = [{self.result_key: {"id": id, "name": "weather", "response": {"output": text}}} for id in ids]
        return [{"role": "user", "parts": parts}]


class GeminiSnake(Gemini):
    call_key, result_key = "function_call", "function_response"


class Bedrock:
    def user(self, text):
        return {"role": "user", "content": [{"text": text}]}

    def say(self, text):
        return {"role": "assistant", "content": [{"text": text}]}

    def calls(self, *ids):
        blocks = [{"toolUse": {"toolUseId": id, "name": "weather", "input": {"city": "Oslo"}}} for id in ids]
        return [{"role": "assistant", "content": blocks}]

    def results(self, *ids, text="rain"):
        blocks = [{"toolResult": {"toolUseId": id, "content": [{"text": text}]}} for id in ids]
        return [{"role": "user", "content": blocks}]


class LangChain:
    def user(self, text):
        return {"type": "human", "content": text, "additional_kwargs": {}}

    def say(self, text):
        return {"type": "ai", "content": text}

    def calls(self, *ids):
        calls = [{"type": "tool_call", "id": id, "name": "weather", "args": {"city": "Oslo"}} for id in ids]
        return [{"type": "ai", "content": "", "tool_calls": calls}]

    def results(self, *ids, text="rain"):
        return [{"type": "tool", "tool_call_id": id, "content": text} for id in ids]


class Interactions:
    def user(self, text):
        return {"type": "user_input", "content": [{"type": "text", "text": text}]}

    def say(self, text):
        return {"type": "model_output", "content": [{"type": "text", "text": text}] if text else []}

    def calls(self, *ids):
        return [{"type": "function_call", "id": id, "name": "weather", "arguments": {"city": "Oslo"}} for id in ids]

    def results(self, *ids, text="rain"):
        return [{"type": "function_result", "call_id": id, "result": text} for id in ids]


class PydanticAI:
    def user(self, text):
        return {"kind": "request", "parts": [{"part_kind": "user-prompt", "content": text}]}

    def say(self, text):
        return {"kind": "response", "parts": [{"part_kind": "text", "content": text}]}

    def calls(self, *ids):
        call = {"part_kind": "tool-call", "tool_name": "weather", "args": {"city": "Oslo"}}
        return [{"kind": "response", "parts": [{**call, "tool_call_id": id} for id in ids]}]

    def results(self, *ids, text="rain"):
        result = {"part_kind": "tool-return", "tool_name": "weather", "content": text}
        return [{"kind": "request", "parts": [{**result, "tool_call_id": id} for id in ids]}]


DIALECTS = [
    Chat(), Responses(), Anthropic(), Gemini(), GeminiSnake(), Bedrock(), LangChain(), Interactions(), PydanticAI(),
]  # fmt: skip
each_dialect = pytest.mark.parametrize("d", DIALECTS, ids=lambda d: type(d).__name__)

REASONING_ITEM = {
    "type": "reasoning",
    "id": "rs_1",
    "summary": [{"type": "summary_text", "text": "ponder"}],
    "encrypted_content": "SEALED",
}
THINKING = {"type": "thinking", "thinking": "ponder", "signature": "SEALED"}


def as_sent(history):
    """A history as its provider must get it: Bedrock takes no two messages of one role in a row."""
    sent = []
    for body in history:
        if sent and is_bedrock(sent[-1]) and is_bedrock(body) and sent[-1]["role"] == body["role"]:
            sent[-1] = {**body, "content": sent[-1]["content"] + body["content"]}
        else:
            sent.append(body)
    return sent


def is_bedrock(body):
    return isinstance(body.get("content"), list) and all("type" not in block for block in body["content"])


def lines(folder, pattern):
    """The JSON lines of each real file that matches."""
    return [[json.loads(line) for line in path.read_bytes().splitlines() if line] for path in folder.glob(pattern)]


def real_histories(folder):
    histories = [chat["messages"] for chat in lines(folder, "chats.jsonl")[0]]
    histories += [json.loads(path.read_bytes())["items"] for path in folder.glob("provider/*")]
    histories += [[e["payload"] for e in file if e["type"] == "response_item"] for file in lines(folder, "codex/*")]
    return histories + [[e["message"] for e in file if "message" in e] for file in lines(folder, "claude-code/*")]


_KEYS = """role type content parts tool_calls function_call function id call_id tool_call_id tool_use_id name
    text functionCall functionResponse function_response response output arguments input message
    author thought signature data status reasoning summary additional_kwargs artifact
    execution password toolUse toolResult toolUseId source caller async result invalid_tool_calls images
    kind part_kind tool_name outcome media_type audio""".split()  # noqa: SIM905
_WORDS = """user assistant tool model function system ai human tool_use tool_result text thinking reasoning
    message function_call function_call_output shell_call shell_call_output computer_call_output mcp_call
    web_search_tool_result progress error a b
    server_tool_use program program_output compaction item_reference running
    request response tool-call tool-return retry-prompt system-prompt speech binary""".split()  # noqa: SIM905
_scalars = st.sampled_from([*_WORDS, None, True, 0, 5, float("nan"), "", "\ud800", "{", '{"a": 1}'])
trees = st.recursive(
    _scalars | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(_KEYS), inner, max_size=4),
    max_leaves=8,
)


def samples(d):
    bodies = [
        d.user("hi"),
        d.say("ok"),
        d.say(""),
        REASONING_ITEM,
        {"role": "assistant", "content": [THINKING]},
    ]
    for ids in ("a", "b", "ab", "ba", "aa", "abc"):
        bodies += d.calls(*ids) + d.results(*ids)
    (result,) = d.results("a")
    for key, text in (("content", {"type": "text", "text": "and"}), ("parts", d.user("and").get("parts", [None])[0])):
        if isinstance(result.get(key), list):
            bodies += [{**result, key: [text, *result[key]]}, {**result, key: [*result[key], text]}]
    return bodies


def _damage(node, random, odd):
    """A copy with one place, at any depth, replaced by `odd`."""
    if not isinstance(node, dict | list) or not node:
        return odd
    node = node.copy()
    key = random.choice([*node, random.choice(_KEYS)] if isinstance(node, dict) else range(len(node)))
    child = node.get(key) if isinstance(node, dict) else node[key]
    node[key] = _damage(child, random, odd) if random.random() < 0.7 else odd
    return node


_valid = st.sampled_from([body for d in DIALECTS for body in samples(d)])
_wrapped = st.one_of(
    _valid,
    _valid.map(lambda body: {"type": "user", "message": body}),
    _valid.map(lambda body: {"author": "agent", "content": body}),
    _valid.map(lambda body: {**body, "role": None, "type": "tool"}),
)
odd_bodies = st.one_of(
    _valid,
    st.builds(_damage, _wrapped, st.randoms(use_true_random=False), trees),
    st.dictionaries(st.sampled_from(_KEYS), trees, max_size=5),
)
