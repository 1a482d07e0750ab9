"""What goes in comes back."""

import copy
import datetime
import enum
import pickle

import pytest

import tlstore
from tests.messages import assistant, user
from tlstore import InvalidInput, Message, Session

NEEDS_STDLIB_JSON = [
    *("\ud83d", "\ud83d\ude00", "😀", "a\0b", "\u2028", "\uffff0041"),
    *(float("nan"), float("inf"), float("-inf"), -0.0, 1.0, 1e22, 2**64 + 1, -(10**400), True, None),
    {"z": 1, "a": {"y": [], "b": {}}, "\udc00": 2},
    {"role": "model", "parts": [{"text": "", "thoughtSignature": "c2ln"}], "unknown": 1},
]


@pytest.mark.parametrize("value", NEEDS_STDLIB_JSON, ids=lambda value: ascii(value)[:20])
def test_a_value_comes_back_exactly(repo, other, chat, value):
    bodies = [{"v": value}, {"v": value, "large": "x" * 5000}]
    chat.commit_turn("t", bodies)
    repo.update("s", lambda session: session.metadata.update(v=value))
    session = other.load("s")
    assert ascii(other.durable("s").read_messages(repair=False)) == ascii(bodies)
    assert ascii([message.to_dict() for message in session.messages]) == ascii(bodies)
    assert ascii(session.metadata) == ascii({"v": value})
    assert not chat.commit_turn("t", bodies).newly_committed
    assert other.save(session).revision == repo.load("s").revision == session.revision


def test_a_lone_surrogate_in_a_title_key_or_query_breaks_nothing(repo, other):
    odd = "a\ud83d\0b"
    repo.create(odd, metadata={odd: odd}, model=odd)
    repo.rename(odd, odd)
    repo.durable(odd).commit_turn(odd, [Message(user(f"needle {odd}"), id=odd)])
    session = other.load(odd)
    assert (session.title, session.metadata, session.model) == (odd, {odd: odd}, odd)
    assert (session.messages[0].id, session.messages[0].turn_id) == (odd, odd)
    assert [summary.id for summary in other.list(prefix="a\ud83d")] == [odd]
    assert [hit.session_id for hit in other.search("needle \ud83d")] == [odd]
    assert other.durable(odd).read_messages() == [user("needle a\ufffd\0b")]


def test_awkward_ids_are_distinct_and_ordinary(repo):
    ids = ["a/b", "..", "../a", "%", "a%", "a_", "'", '"', "a", "A", "é", "e\u0301", "1", "01", "1.0", " a", "a\0"]
    for id in ids:
        repo.durable(id).commit_turn(id, [user(id)])
    assert [repo.durable(id).read_messages() for id in ids] == [[user(id)] for id in ids]
    assert [summary.id for summary in repo.list(prefix="a%")] == ["a%"]


@pytest.mark.parametrize("bad", [b"x", {1}, datetime.datetime(2020, 1, 1), {1: 2}, {10**5000: 1}], ids=lambda _: "bad")
def test_what_is_not_json_is_refused_with_its_path(repo, chat, bad):
    with pytest.raises(InvalidInput, match=r"messages\[0\]\['a'\]\[1\]"):
        chat.append([{"a": [0, bad]}])
    session = chat.session()
    session.metadata["a"] = [0, bad]
    session.messages.append(user("good"))
    with pytest.raises(InvalidInput, match=r"metadata\['a'\]\[1\]"):
        repo.save(session)
    assert chat.read_messages() == []


def test_tuples_and_subclasses_come_back_as_plain_values(repo, chat):
    role = enum.StrEnum("Role", ["user"]).user
    chat.append([{"role": role, "content": (1, (2,))}])
    assert ascii(chat.read_messages()) == ascii([user([1, [2]])])
    session = repo.update("s", lambda session: session.metadata.update(pair=(1, 2)))
    assert repo.save(session).revision == session.revision and session.metadata == {"pair": [1, 2]}


def nested(depth):
    value = {}
    for _ in range(depth - 1):
        value = {"a": value}
    return value


def test_each_limit_is_a_clear_error(repo, chat):
    chat.append([nested(200)])
    repo.create("x" * 1024, metadata={"a": "x" * (5 << 20)})
    for refused, cause in [
        (lambda: chat.append([nested(201)]), "200 levels"),
        (lambda: chat.append([user("x" * (64 << 20))]), "67,108,864"),
        (lambda: repo.create("é" * 513), "1024 bytes"),
        (lambda: repo.update("x" * 1024, lambda s: s.metadata.update(b="x" * (4 << 20))), "8,388,608"),
        (lambda: repo.rename("s", "x" * 4097), "4,096"),
        (lambda: repo.load(10**5000), "type int"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            refused()
    assert chat.read_messages() == [nested(200)] and list(repo.load("x" * 1024).metadata) == ["a"]


def test_a_message_is_immutable_and_shares_nothing():
    body = {"role": "user", "content": [{"type": "text", "text": "Hi"}], "id": "data"}
    message = Message(body)
    body["content"].clear()
    message.to_dict()["content"].clear()
    assert (message.role, message.text, message.archived, message.turn_id) == ("user", "Hi", False, None)
    edited = message.replace(content="Bye")
    assert (edited.id, edited.text, message.text) == (message.id, "Bye", "Hi") and message.id != "data"
    with pytest.raises(AttributeError):
        message.id = "other"
    assert Message({"n": 1}, id="m") != Message({"n": True}, id="m")
    assert Message({"n": float("nan")}, id="m") == Message({"n": float("nan")}, id="m")


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


def through_dict(session):
    return Session.from_dict(session.to_dict())


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, through_pickle])
def test_a_message_can_be_duplicated(chat, duplicate):
    chat.commit_turn("t", [user("\ud83d")])
    (message,) = chat.messages()
    twin = duplicate(message)
    assert type(twin) is Message and twin == message
    assert (twin.created_at, twin.turn_id) == (message.created_at, "t")


@pytest.mark.parametrize("duplicate", [Session.copy, copy.copy, copy.deepcopy, through_pickle, through_dict])
def test_a_duplicated_snapshot_keeps_its_base_and_its_unsaved_changes(repo, chat, duplicate):
    chat.append([user("a"), user("b")])
    session = chat.session()
    session.messages[:] = [session.messages[1].replace(content="B"), user("c")]
    session.metadata["k"] = [1]
    twin = duplicate(session)
    assert twin == session
    twin.metadata["k"].append(2)
    chat.append([user("theirs")])
    assert repo.save(session).conflicts == [] and session.metadata == {"k": [1]}
    repo.save(twin)
    assert chat.read_messages() == [user("B"), user("theirs"), user("c")]
    with repo.transaction():
        repo.save(session)
        assert duplicate(session).messages == session.messages


def test_openai_objects_are_stored_as_the_sdk_sends_them(chat):
    from openai._utils import transform
    from openai.types.chat import ChatCompletionMessage
    from openai.types.responses import ParsedResponseFunctionToolCall, ResponseOutputText

    function = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    parsed = ParsedResponseFunctionToolCall(
        type="function_call", call_id="c", name="f", arguments="{}", parsed_arguments={}
    )
    objects = [ChatCompletionMessage(role="assistant", tool_calls=[function], vendor_field=1), parsed]
    block = ResponseOutputText(type="output_text", text="Hi", annotations=[])
    chat.append([*objects, assistant([block])])
    stored = chat.read_messages(repair=False)
    assert stored == [*(transform(each, object) for each in objects), assistant([transform(block, object)])]
    assert stored[0]["vendor_field"] == 1 and "content" not in stored[0] and "parsed_arguments" not in stored[1]


def test_gemini_objects_keep_their_binary_signatures(repo, chat):
    from google.genai.types import Content, FunctionCall, Part

    part = Part(function_call=FunctionCall(name="f", args={"a": 1}), thought_signature=b"\xff\xfe\0")
    content = Content(role="model", parts=[part])
    repo.update("s", lambda session: session.messages.append(content))
    stored, closing = (Content.model_validate(body) for body in chat.read_messages())
    assert stored == content and closing.parts[0].function_response.name == "f"


def test_every_error_is_a_tlstore_error():
    errors = [value for value in vars(tlstore).values() if isinstance(value, type) and issubclass(value, Exception)]
    assert len(errors) >= 12 and all(issubclass(error, tlstore.Error) for error in errors)
