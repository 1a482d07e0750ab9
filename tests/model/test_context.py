"""Windows, token budgets and conversion to chat."""

import asyncio

import pytest

import tlstore
from tests.messages import call, result
from tests.model.histories import Anthropic, Bedrock, Chat, Responses, each_dialect, real_histories
from tests.model.test_repair import ASK, FOUND, RESULT, SAY, SEARCH, USE, VALID, assistant, user
from tlstore import aio
from tlstore.model.context import estimate_tokens

SYSTEM = {"role": "system", "content": "Be brief"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
COMPACTION = {"type": "compaction", "encrypted_content": "SEALED"}
d = Chat()


@pytest.fixture
def stored(repo):
    def store(history):
        chat = repo.durable(f"s{len(repo.list(limit=200))}")
        chat.append(history)
        return chat

    return store


def one(body):
    return 1


def group(id):
    return [*d.calls(id), *d.results(id)]


def test_a_budget_keeps_the_instructions_and_the_newest_whole_exchanges(stored):
    exchanges = [[d.user(id), *group(id), d.say(id)] for id in "abc"]
    chat = stored([SYSTEM, *exchanges[0], *exchanges[1], *exchanges[2]])
    assert chat.read_messages(max_tokens=8, count_tokens=one) == [SYSTEM, *exchanges[2]]
    assert chat.read_messages(max_tokens=9, count_tokens=one) == [SYSTEM, *exchanges[1], *exchanges[2]]
    assert chat.read_messages(2, max_tokens=99, count_tokens=one) == [SYSTEM, *exchanges[2]]


def test_a_long_exchange_keeps_its_prompt_its_first_group_and_its_newest(stored):
    chat = stored([SYSTEM, ASK, SAY, d.user("go"), *(body for id in "abcde" for body in group(id))])
    start = [SYSTEM, d.user("go"), *group("a")]
    assert chat.read_messages(max_tokens=9, count_tokens=one) == [*start, *group("d"), *group("e")]
    assert chat.read_messages(max_tokens=6, count_tokens=one) == [*start, *group("e")]
    with pytest.raises(tlstore.InvalidInput, match="'s0' needs 6 tokens") as refusal:
        chat.read_messages(max_tokens=5, count_tokens=one)
    assert refusal.value.needed == 6


def test_a_budget_counts_late_results_that_have_their_call(stored):
    chat = stored([ASK, *VALID["async and late"]])
    for budget in range(3, 9):
        assert len(chat.read_messages(max_tokens=budget, count_tokens=one)) <= budget


def test_a_budget_counts_little_more_than_it_returns_and_hands_out_copies(stored):
    chat, counted = stored([ASK, SAY] * 1000), []
    chat.read_messages()
    read = chat.read_messages(max_tokens=10, count_tokens=lambda body: counted.append(body.clear()) or 1)
    assert read == [ASK, SAY] * 5
    assert len(counted) <= 12


def test_a_budget_counts_messages_that_repair_joins_as_one(stored):
    d = Bedrock()
    chat = stored([d.user("a"), d.user("b"), d.user("c"), d.say("d"), d.user("e"), d.user("f")])
    assert chat.read_messages(max_tokens=3, count_tokens=lambda body: 1) == chat.read_messages()


REPORT = "word " * 30_000
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": REPORT}}


@pytest.mark.parametrize(
    "history",
    [
        [Anthropic().user([DOCUMENT])],
        [
            Anthropic().user(
                [{**DOCUMENT, "source": {"type": "content", "content": [{"type": "text", "text": REPORT}]}}]
            )
        ],
        [*Anthropic().calls("a"), *Anthropic().results("a", text=[DOCUMENT])],
        [{"role": "user", "content": [{"document": {"name": "report", "source": {"text": REPORT}}}]}],
    ],
    ids=["text", "blocks", "in a result", "Bedrock"],
)
def test_a_plain_text_document_is_counted_and_converted_as_text(stored, history):
    chat = stored(history)
    with pytest.raises(tlstore.InvalidInput) as refusal:
        chat.read_messages(max_tokens=10_000)
    assert refusal.value.needed > len(REPORT) / 3
    assert REPORT in chat.read_messages(dialect="chat")[-1]["content"]


def test_a_budget_holds_on_real_histories(stored, real_data):
    for history in real_histories(real_data)[::6]:
        chat = stored(history)
        for dialect in (None, "chat"):
            try:
                read = chat.read_messages(max_tokens=4000, dialect=dialect)
            except tlstore.InvalidInput as refusal:
                assert refusal.needed > 4000
            except tlstore.Unsupported:
                assert any(body.get("type") == "compaction" for body in history)
            else:
                assert sum(map(estimate_tokens, read)) <= 4000


def test_the_estimate_counts_bytes_messages_and_attachments():
    assert estimate_tokens(d.user("é" * 15)) == 14
    assert estimate_tokens(user({**RESULT, "content": [IMAGE]}, IMAGE)) == 3204


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_tokens": -1},
        {"max_tokens": 9, "repair": False},
        {"max_tokens": 9, "count_tokens": lambda body: None},
        {"count_tokens": one},
        {"dialect": "gemini"},
    ],
)
def test_wrong_reading_arguments_are_refused(repo, stored, arguments):
    for reader in (stored([ASK]), repo.load("s0")):
        with pytest.raises(tlstore.InvalidInput, match=list(arguments)[-1]):
            reader.read_messages(**arguments)


def test_an_awaited_read_takes_a_budget_and_a_dialect(stored):
    chat = stored([ASK, SAY, ASK, assistant(USE), user(RESULT)])
    chat.read_messages()
    read = asyncio.run(aio.DurableSession(chat).read_messages(max_tokens=4, count_tokens=one, dialect="chat"))
    assert read == [ASK, *group("a")]


@pytest.mark.parametrize("window", [{"limit": 2}, {"max_tokens": 3, "count_tokens": one}])
def test_a_window_keeps_the_providers_compaction(stored, window):
    kept = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "earlier"}]}
    assert stored([kept, COMPACTION, ASK, SAY, ASK, SAY]).read_messages(**window) == [COMPACTION, ASK, SAY]
    summary = {"type": "compaction", "content": "so far"}
    chat = stored([assistant(summary, USE), user(RESULT), SAY, ASK, SAY])
    assert chat.read_messages(**window) == [assistant(summary), ASK, SAY]


def test_a_results_images_follow_all_the_results_in_a_user_message(stored):
    results = [{**RESULT, "content": [IMAGE]}, {**RESULT, "tool_use_id": "b", "is_error": True}]
    read = stored([*Anthropic().calls("a", "b"), user(*results)]).read_messages(dialect="chat")
    assert [body["role"] for body in read] == ["assistant", "tool", "tool", "user"]
    assert read[2]["content"] == "Error: rain"
    assert read[3]["content"][1] == {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def test_documents_and_hosted_calls_become_notes(stored):
    history = [
        user({**IMAGE, "type": "document", "title": "Plan"}),
        assistant({**SEARCH, "input": {"q": "tides"}}, FOUND),
    ]
    read = stored(history).read_messages(dialect="chat")
    assert read == [d.user("[document: Plan]"), d.say("[called web_search: tides]")]


def test_missing_call_ids_are_distinct_and_the_same_on_each_read(stored):
    call = {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {}}}] * 2}
    answers = {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {"output": n}}} for n in "12"]}
    chat = stored([call, answers])
    first = chat.read_messages(dialect="chat")
    chat.append([call, answers])
    read = chat.read_messages(dialect="chat")
    ids = chat_call_ids(read)
    assert read[:3] == first
    assert len(set(ids)) == 4
    assert chat_results(read) == list(zip(ids, "1212", strict=True))


def chat_call_ids(history):
    return [call["id"] for body in history for call in body.get("tool_calls", ())]


def chat_results(history):
    return [(body["tool_call_id"], body["content"]) for body in history if body["role"] == "tool"]


@each_dialect
@pytest.mark.parametrize("options", [{}, {"repair": False}, {"max_tokens": 9999}], ids=["whole", "raw", "budget"])
def test_conversion_replaces_reused_and_long_call_ids_and_an_append_changes_none(stored, d, options):
    ids, chat, before = ["a", "x" * 40, "x" * 41, "x" * 42], stored([d.user("hi")]), []
    for turn in "123":
        chat.append([*d.calls(*ids), *d.results(*ids, text=turn)])
        read = chat.read_messages(dialect="chat", **options)
        assert read[: len(before)] == before
        before = read
    sent = chat_call_ids(read)
    assert (sent[:2], len(set(sent)), max(map(len, sent))) == (ids[:2], 12, 40)
    assert chat_results(read) == list(zip(sent, "111122223333", strict=True))


def test_conversion_separates_two_calls_with_one_id_in_a_response(stored):
    (first,), (second,) = (call("a", arguments=text)["tool_calls"] for text in ('{"n": 1}', '{"n": 2}'))
    history = [{"role": "assistant", "tool_calls": [first, second]}, result("a", "one"), result("a", "two")]
    chat = stored(history)
    read = chat.read_messages(dialect="chat")
    one, two = chat_call_ids(read)
    assert one != two and chat_results(read) == [(one, "one"), (two, "two")]
    assert chat.read_messages() == history


def test_unrepaired_conversion_gives_a_result_the_id_of_the_nearest_call(stored):
    history = [call("a"), ASK, call("a"), result("a", "2"), call("a"), result("a", "3")]
    read = stored(history).read_messages(dialect="chat", repair=False)
    _, second, third = sent = chat_call_ids(read)
    assert len(set(sent)) == 3 and chat_results(read) == [(second, "2"), (third, "3")]


def test_a_held_call_keeps_the_id_by_which_it_will_be_answered(repo, stored):
    chat = stored([ASK, call("a"), result("a"), call("a")])
    repo.questions.ask(chat.id, "q", "Go on?", call_id="a")
    assert chat.read_messages(dialect="chat") == [ASK, call("a"), result("a"), call("a")]


def test_late_and_further_results_survive_conversion(stored):
    history = [assistant(USE), user({**RESULT, "status": "running"}), SAY, user({**RESULT, "content": "final"})]
    assert "final" in stored(history).read_messages(dialect="chat")[-1]["content"][0]["text"]
    read = stored(VALID["async and late"]).read_messages(dialect="chat")
    assert [body for body in read if body["role"] == "tool"] == d.results("a", "b")


@pytest.mark.parametrize("body", [COMPACTION, {"note": "x"}, assistant({"type": "novel"})])
def test_what_has_no_chat_form_is_refused_only_if_it_is_read(stored, body):
    chat = stored([ASK, SAY, body, *Responses().calls("a"), *Responses().results("a"), ASK, SAY])
    with pytest.raises(tlstore.Unsupported, match=r"'s0'.*cannot be converted"):
        chat.read_messages(dialect="chat")
    assert chat.read_messages(max_tokens=5, count_tokens=one, dialect="chat") == [ASK, SAY]
