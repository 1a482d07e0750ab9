"""What each provider accepts, judged without tlstore: by its SDK's types, and by its rules for calls and results."""

import json
import random
import typing
from collections.abc import Iterator
from functools import cache
from itertools import pairwise

import pytest

from tests.model import histories

pydantic = pytest.importorskip("pydantic")
anthropic = pytest.importorskip("anthropic.types.beta")
botocore_session = pytest.importorskip("botocore.session")
botocore_validate = pytest.importorskip("botocore.validate")
genai = pytest.importorskip("google.genai.types")
interactions = pytest.importorskip("google.genai.interactions")
langchain = pytest.importorskip("langchain_core.messages")
openai_chat = pytest.importorskip("openai.types.chat")
openai_responses = pytest.importorskip("openai.types.responses")
pydantic_ai = pytest.importorskip("pydantic_ai.messages")
typing_extensions = pytest.importorskip("typing_extensions")

PNG = "iVBORw0KGgo+/w=="
DATA_URL = f"data:image/png;base64,{PNG}"


def members(union):
    """The types in a union, however it is wrapped."""
    origin = typing.get_origin(union)
    if origin in (typing.Annotated, typing_extensions.Required, typing_extensions.NotRequired):
        return members(typing.get_args(union)[0])
    if origin is typing.Union or type(union).__name__ == "UnionType":
        return [member for argument in typing.get_args(union) for member in members(argument)]
    return members(union.__value__) if hasattr(union, "__value__") else [union]


def labels(member):
    """The values of a type's `type` field."""
    if hasattr(member, "model_fields"):
        hint = member.model_fields["type"].annotation
    else:
        hint = typing_extensions.get_type_hints(member).get("type")
    return [label for literal in members(hint) for label in typing.get_args(literal)]


@cache
def _candidates(union, label):
    found = [member for member in members(union) if not hasattr(member, "model_fields")]
    found = [member for member in found if label is None or label in labels(member)]
    strict = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(list[typing.Union[tuple(found)]], config=strict)  # noqa: UP007


def _consume(value):
    """Pydantic checks an `Iterable` field only as it is read."""
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | Iterator) else ():
        _consume(item)


def check_type(union, body):
    _consume(_candidates(union, body.get("type")).validate_python([body]))


@cache
def bedrock_shape(name):
    return botocore_session.get_session().get_service_model("bedrock-runtime").shape_for(name)


class Provider:
    """Adds to a dialect's samples. `events` gives a body's side, and the kind and id of each block."""

    splits_responses = False  # one response may be several bodies
    one_result_message = False

    def system(self):
        return []

    def response(self, rng, ids, text):
        """One response: perhaps reasoning, then text, then calls."""
        (body,) = self.calls(*ids) if ids else [self.say(text)]
        key = "parts" if "parts" in body else "content"
        blocks = (self.say(text)[key] if ids and rng.random() < 0.5 else []) + body[key]
        return [{**body, key: [self.thought] * (rng.random() < 0.5) + blocks}]

    def check(self, history):
        waiting, seen, previous = [], set(), None
        for body in history:
            self.check_type(body)
            is_model, events = self.events(body)
            results = [id for kind, id in events if kind == "result"]
            assert events or not is_model, f"an empty response: {body}"
            assert is_model or previous != "reasoning", f"reasoning with nothing after it, before {body}"
            assert all(kind == "result" for kind, _ in events[: len(results)]), f"results do not lead in {body}"
            for id in results:
                assert id in waiting, f"a result without its call: {body}"
                waiting.remove(id)
            continues = is_model and self.splits_responses and previous != "result"
            is_partial = results and len(results) == len(events) and not self.one_result_message
            assert not waiting or continues or is_partial, f"{waiting} unanswered at {body}"
            for id in (id for kind, id in events if kind == "call"):
                assert id not in seen, f"call {id} twice"
                seen.add(id)
                waiting.append(id)
            previous = events[-1][0] if events else None
        assert not waiting
        assert previous != "reasoning"


class Chat(Provider, histories.Chat):
    def system(self):
        return [{"role": "system", "content": "Be brief"}]

    def picture(self, text):
        return self.user([{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": DATA_URL}}])

    def response(self, rng, ids, text):
        return [{**self.calls(*ids)[0], "content": rng.choice([None, text])} if ids else self.say(text)]

    def check_type(self, body):
        check_type(openai_chat.ChatCompletionMessageParam, body)
        assert body.get("tool_calls") != []
        assert all(isinstance(json.loads(call["function"]["arguments"]), dict) for call in body.get("tool_calls", ()))

    def events(self, body):
        if body["role"] == "tool":
            return False, [("result", body["tool_call_id"])]
        calls = [("call", call["id"]) for call in body.get("tool_calls", ())]
        return body["role"] == "assistant", [("text", None)] * bool(body["content"]) + calls


class Responses(Provider, histories.Responses):
    splits_responses = True
    system = Chat.system

    def picture(self, text):
        image = {"type": "input_image", "image_url": DATA_URL, "detail": "auto"}
        return self.user([{"type": "input_text", "text": text}, image])

    def response(self, rng, ids, text):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        said = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content}
        items = [histories.REASONING_ITEM] * (rng.random() < 0.5) + [said] * (not ids or rng.random() < 0.5)
        return items + [{**call, "id": f"fc_{call['call_id']}"} for call in self.calls(*ids)]

    def check_type(self, body):
        # The API takes an output message without its id, though the SDK's type requires one.
        is_output = body.get("type") == "message" and body["role"] == "assistant"
        check_type(openai_responses.ResponseInputItemParam, {"id": "msg_1", **body} if is_output else body)

    def events(self, body):
        kind = {"function_call": "call", "function_call_output": "result"}.get(body.get("type"), body.get("type"))
        return body.get("role") == "assistant" or kind in ("call", "reasoning"), [(kind, body.get("call_id"))]


class Anthropic(Provider, histories.Anthropic):
    splits_responses = True
    thought = histories.THINKING

    def say(self, text):
        return {"role": "assistant", "content": [{"type": "text", "text": text}]}

    def picture(self, text):
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
        return self.user([{"type": "text", "text": text}, image])

    def response(self, rng, ids, text):
        (body,) = super().response(rng, ids, text)
        if rng.random() < 0.3:
            search = {
                "type": "server_tool_use",
                "id": f"srv_{rng.random()}",
                "name": "web_search",
                "input": {"query": "q"},
            }
            found = {"type": "web_search_tool_result", "tool_use_id": search["id"], "content": []}
            body = {**body, "content": [search, found, *body["content"]]}
        # Streaming clients store each block as a message.
        return [{**body, "content": [block]} for block in body["content"]] if rng.random() < 0.4 else [body]

    def check_type(self, body):
        assert body.keys() == {"role", "content"}
        for block in body["content"] if isinstance(body["content"], list) else ():
            if isinstance(block.get("content"), dict):  # which pydantic would take for the union's `Iterable`
                check_type(anthropic.BetaWebSearchToolRequestErrorParam, block["content"])
                block = {**block, "content": []}
            check_type(anthropic.BetaContentBlockParam, block)
            assert block["type"] != "text" or block["text"].strip()
            assert not {"status", "is_error"} <= block.keys()

    def events(self, body):
        kinds = {"tool_use": "call", "tool_result": "result", "thinking": "reasoning"}
        blocks = body["content"] if isinstance(body["content"], list) else [{"type": "text"}]
        events = [(kinds.get(block["type"]), block.get("id") or block.get("tool_use_id")) for block in blocks]
        return body["role"] == "assistant", events

    def check(self, history):
        super().check(history)
        running = set()
        for body in history:
            assert not (running and body["role"] == "user"), f"server calls {running} have no result"
            for block in body["content"] if isinstance(body["content"], list) else ():
                if block["type"] == "server_tool_use":
                    running.add(block["id"])
                elif block["type"] == "web_search_tool_result":
                    running.remove(block["tool_use_id"])


class Gemini(Provider, histories.Gemini):
    one_result_message = True
    thought: typing.ClassVar = {"text": "ponder", "thought": True, "thoughtSignature": "U0VBTEVE"}

    def picture(self, text):
        data = PNG.replace("+", "-").replace("/", "_")
        return {"role": "user", "parts": [{"text": text}, {"inlineData": {"mimeType": "image/png", "data": data}}]}

    def check_type(self, body):
        assert genai.Content.model_validate_json(json.dumps(body)).parts

    def events(self, body):
        parts = genai.Content.model_validate_json(json.dumps(body)).parts
        links = [
            ("call", part.function_call) if part.function_call else ("result", part.function_response) for part in parts
        ]
        return body["role"] == "model", [(kind, link.id) if link else (None, None) for kind, link in links]


class GeminiSnake(Gemini):
    call_key, result_key = "function_call", "function_response"


class Bedrock(Provider, histories.Bedrock):
    one_result_message = True
    thought: typing.ClassVar = {"reasoningContent": {"reasoningText": {"text": "ponder", "signature": "SEALED"}}}

    def picture(self, text):
        return {"role": "user", "content": [{"text": text}, {"image": {"format": "png", "source": {"bytes": PNG}}}]}

    def check_type(self, body):
        botocore_validate.validate_parameters(body, bedrock_shape("Message"))
        assert all(block.get("text", "x").strip() for block in body["content"])

    def events(self, body):
        kinds = {"toolUse": "call", "toolResult": "result", "reasoningContent": "reasoning"}
        pairs = [pair for block in body["content"] for pair in block.items()]
        events = [(kinds.get(key), inner["toolUseId"] if key.startswith("tool") else None) for key, inner in pairs]
        return body["role"] == "assistant", events

    def check(self, history):
        super().check(history)
        assert all(one["role"] != other["role"] for one, other in pairwise(history)), "roles do not alternate"


class LangChain(Provider, histories.LangChain):
    def system(self):
        return [{"type": "system", "content": "Be brief"}]

    def picture(self, text):
        return self.user([{"type": "text", "text": text}, {"type": "image", "base64": PNG, "mime_type": "image/png"}])

    def response(self, rng, ids, text):
        thought = [{"type": "reasoning", "reasoning": "ponder"}, {"type": "text", "text": text}]
        return [{**(self.calls(*ids)[0] if ids else self.say("")), "content": rng.choice([text, thought])}]

    def check_type(self, body):
        langchain.messages_from_dict([{"type": body["type"], "data": body}])

    def events(self, body):
        if body["type"] == "tool":
            return False, [("result", body["tool_call_id"])]
        calls = [("call", call["id"]) for call in body.get("tool_calls", ())]
        return body["type"] == "ai", [("text", None)] * bool(body["content"]) + calls


class Interactions(Provider, histories.Interactions):
    splits_responses = True

    def picture(self, text):
        image = {"type": "image", "mime_type": "image/png", "data": PNG}
        return {"type": "user_input", "content": [{"type": "text", "text": text}, image]}

    def response(self, rng, ids, text):
        thought = {"type": "thought", "signature": "U0VBTEVE", "summary": [{"type": "text", "text": "ponder"}]}
        return [thought] * (rng.random() < 0.5) + (self.calls(*ids) if ids else [self.say(text)])

    def check_type(self, body):
        pydantic_steps().validate_python(body)

    def events(self, body):
        kind = {"function_call": "call", "function_result": "result"}.get(body["type"])
        return body["type"] not in ("user_input", "function_result"), [(kind, body.get("call_id") or body.get("id"))]


@cache
def pydantic_steps():
    known = [member for member in members(interactions.Step) if "Unknown" not in member.__name__]
    return pydantic.TypeAdapter(typing.Union[tuple(known)])  # noqa: UP007


class PydanticAI(Provider, histories.PydanticAI):
    splits_responses = True
    thought: typing.ClassVar = {"part_kind": "thinking", "content": "ponder", "signature": "SEALED"}

    def system(self):
        return [{"kind": "request", "parts": [{"part_kind": "system-prompt", "content": "Be brief"}]}]

    def picture(self, text):
        data = PNG.replace("+", "-").replace("/", "_")
        return self.user([text, {"kind": "binary", "media_type": "image/png", "data": data}])

    def response(self, rng, ids, text):
        (body,) = super().response(rng, ids, text)
        item_ids = {"text": "msg_1", "tool-call": "fc_1", "thinking": "rs_1"}
        origin = {"provider_name": "openai"}
        return [{**body, "parts": [{**part, "id": item_ids[part["part_kind"]], **origin} for part in body["parts"]]}]

    def check_type(self, body):
        assert "role" not in body
        pydantic_ai.ModelMessagesTypeAdapter.validate_python([body])

    def events(self, body):
        kinds = {"tool-call": "call", "tool-return": "result"}
        events = [(kinds.get(part["part_kind"]), part.get("tool_call_id")) for part in body["parts"]]
        return body["kind"] == "response", events


class Wrapped:
    """A provider's messages inside a framework's envelopes."""

    def __init__(self, name, inner, key, wrap, bookkeeping=None):
        self.name, self.inner, self.key, self.wrap, self.bookkeeping = name, inner, key, wrap, bookkeeping

    def check(self, history):
        self.inner.check([body[self.key] for body in history if body != self.bookkeeping])


PROVIDERS = [
    Chat(), Responses(), Anthropic(), Gemini(), GeminiSnake(), Bedrock(), LangChain(), Interactions(), PydanticAI(),
    Wrapped(
        "Claude", Anthropic(), "message", lambda body: {"type": body["role"], "message": body},
        {"type": "progress", "uuid": "u", "data": {"type": "hook_progress"}},
    ),
    Wrapped(
        "ADK", GeminiSnake(), "content", lambda body: {"author": "agent", "invocation_id": "e-1", "content": body},
        {"author": "agent", "invocation_id": "e-1", "actions": {"state_delta": {"step": 1}}},
    ),
    Wrapped("LangChainDict", LangChain(), "data", lambda body: {"type": body["type"], "data": body}),
]  # fmt: skip
each_provider = pytest.mark.parametrize("provider", PROVIDERS, ids=lambda p: getattr(p, "name", type(p).__name__))


def generate(provider, seed):
    """A valid history. Prompt n says "ask-n", and the result of call `cn` says "real-cn"."""
    rng, d = random.Random(seed), getattr(provider, "inner", provider)
    history, count = d.system(), 0
    for exchange in range(rng.randint(2, 4)):
        history.append(rng.choice([d.user, d.user, d.picture])(f"ask-{exchange}"))
        for _ in range(rng.randint(0, 4)):
            ids = [f"c{count + n}" for n in range(rng.randint(1, 3))]
            count += len(ids)
            history += d.response(rng, ids, f"before-{count}")
            if rng.random() < 0.3:
                rng.shuffle(ids)
            results = [d.results(id, text=f"real-{id}.")[0] for id in ids]
            if results[0].get("role") == "user" or results[0].get("kind") == "request":
                key = "parts" if "parts" in results[0] else "content"
                results = [{**results[0], key: [body[key][0] for body in results]}]
            history += results
        history += d.response(rng, [], f"answer-{exchange}")
    if provider is d:
        return history
    extra = [provider.bookkeeping] * (provider.bookkeeping is not None)
    return [entry for body in history for entry in [provider.wrap(body), *extra * (rng.random() < 0.2)]]
