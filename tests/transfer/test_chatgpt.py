import json
import tracemalloc

import pytest

from tests.messages import assistant, user
from tests.transfer.programs import SESSION, ChatGPT
from tests.transfer.samples import START, jsonl, problems
from tlstore import transfer


def regenerated():
    source = ChatGPT()
    source.node("system", {"content_type": "text", "parts": [""]})
    source.say("user", "Name a colour")
    prompt = source.current
    source.say("assistant", "Red")
    chosen, source.current = source.current, prompt
    source.say("assistant", "Blue")
    source.current = chosen
    return source


@pytest.mark.parametrize("layout", [lambda one: json.dumps([one], indent=2).encode(), lambda one: jsonl([one])])
def test_the_current_line_is_the_transcript_and_times_are_kept(load, target, layout):
    assert load(layout(regenerated().conversation() | {"default_model_slug": "m-1"})) == (1, 3, 0, 0, [])
    chat, session = target.durable(SESSION), target.load(SESSION)
    assert chat.read_messages() == [user("Name a colour"), assistant("Red")]
    assert [(one.preview, one.created_at) for one in chat.branches()] == [("Blue", START + 4)]
    assert [one.created_at - START for one in session.messages] == [2, 3]
    assert (session.title, session.model, session.created_at, session.updated_at) == ("A chat", "m-1", START, START + 4)


def test_each_kind_of_content_becomes_a_chat_message_that_needs_no_repair(load_files, target):
    source, image = ChatGPT(), {"content_type": "image_asset_pointer", "asset_pointer": "sediment://f1"}
    source.node("user", {"content_type": "user_editable_context", "user_instructions": "Be brief"})
    files = {"attachments": [{"name": "a.csv"}]}
    source.node("user", {"content_type": "multimodal_text", "parts": [image, "Plot it"]}, metadata=files)
    source.node("assistant", {"content_type": "code", "text": "plot()"}, recipient="python.run")
    source.node("tool", {"content_type": "execution_output", "text": "plotted"}, "python")
    source.node("tool", {"content_type": "tether_quote", "url": "example.com", "text": "quoted"}, "web")
    source.node("assistant", {"content_type": "reasoning_recap", "content": "Thought for 2s"})
    source.node("assistant", {"content_type": "multimodal_text", "parts": [{"text": "Spoken"}]})
    source.node("assistant", {"content_type": "new", "said": "kept"})
    assert problems(load_files(source.files())) == []
    history = target.durable(SESSION).read_messages(repair=False)
    assert target.durable(SESSION).read_messages(dialect="chat") == history
    assert [(one["role"], one["content"]) for one in history] == [
        ("system", "Be brief"),
        ("user", "[image: sediment://f1]\nPlot it\n[file: a.csv]"),
        ("assistant", None),
        ("tool", "plotted"),
        ("assistant", "example.com\nquoted"),
        ("assistant", "Spoken"),
        ("assistant", '{"content_type": "new", "said": "kept"}'),
    ]
    assert history[2]["tool_calls"][0]["function"] == {"name": "python_run", "arguments": '{"input": "plot()"}'}


@pytest.mark.parametrize(
    ("marked", "shown"),
    [
        ("Yes. \ue200cite\ue202turn0search1\ue201", "Yes. ([a.example](https://a.example))"),
        ("\ue203Yes.\ue204\ue200filecite\ue202turn0file0\ue202L1-L2\ue201", "Yes."),
        ('Try \ue200entity\ue202["city","Oslo","in Norway"]\ue201.', "Try Oslo."),
        ("\ue200entity\ue202Oslo\ue201", "Oslo"),
        ("See \ue200video\ue202The talk\ue202turn0search2\ue201", "See The talk"),
    ],
)
def test_markers_in_an_answer_become_what_chatgpt_shows(load_files, target, marked, shown):
    source = ChatGPT()
    cited = {"matched_text": "\ue200cite\ue202turn0search1\ue201", "alt": "([a.example](https://a.example))"}
    source.say("user", marked)
    source.node("assistant", {"content_type": "text", "parts": [marked]}, metadata={"content_references": [cited]})
    load_files(source.files())
    assert target.durable(SESSION).read_messages() == [user(marked), assistant(shown)]


def test_empty_thoughts_store_nothing(load_files):
    source = ChatGPT()
    source.node("assistant", {"content_type": "thoughts", "thoughts": [], "source_analysis_msg_id": "n0"})
    source.say("assistant", "Hi")
    assert load_files(source.files()).messages == 1


def test_thoughts_are_kept_as_reasoning(load_files, target):
    source = ChatGPT()
    source.node("assistant", {"content_type": "thoughts", "thoughts": [{"summary": "Plan", "content": "Look"}]})
    load_files(source.files())
    assert target.durable(SESSION).read_messages(repair=False) == [assistant("") | {"reasoning_content": "Plan\nLook"}]


@pytest.mark.parametrize(
    ("damage", "reason", "messages"),
    [
        (lambda one: one.update(current_node="gone"), "current_node", 3),
        (lambda one: one["mapping"]["n3"].update(parent="gone"), "follows one that is missing", 3),
        (lambda one: one["mapping"]["n4"].update(parent="n4"), "circle", 2),
        (lambda one: one["mapping"]["n3"].update(message=[]), "known role", 2),
    ],
)
def test_a_damaged_conversation_is_reported_and_the_rest_is_kept(load, damage, reason, messages):
    damage(conversation := regenerated().conversation())
    imported = load(json.dumps([conversation, regenerated().conversation() | {"id": "next"}]).encode())
    assert [reason in found for _, found in problems(imported)] == [True]
    assert imported[:2] == (2, messages + 3)


def test_memory_does_not_grow_with_the_export(target, tmp_path):
    source = ChatGPT()
    source.say("user", "word " * 40_000)
    (file := tmp_path / "conversations.json").write_text(
        json.dumps([source.conversation() | {"id": f"c{number}"} for number in range(150)])
    )
    tracemalloc.start()
    try:
        assert transfer.import_paths(target, file) == (150, 150, 0, 0, [])
        assert tracemalloc.get_traced_memory()[1] < file.stat().st_size / 3
    finally:
        tracemalloc.stop()
