"""What a window needs besides the messages' text."""

import pytest

import tlstore
from tests.messages import assistant, call, result, user
from tests.model.histories import REASONING_ITEM, THINKING

KEY = "ghp_" + "a1B2c3D4e5F6" * 3


def test_a_summary_is_the_sessions_row_of_the_list(repo, chat):
    chat.append([user("Hi")])
    repo.rename("s", "Greeting")
    with repo.acquire("s", "run"):
        assert [chat.summary()] == repo.list()
    repo.delete("s")
    repo.create("s")
    with pytest.raises(tlstore.SessionDeleted):
        chat.summary()


def test_failed_turns_are_listed_only_if_no_entry_shows_them(chat):
    chat.finalize_turn("z", [], outcome=tlstore.TurnOutcome.ERROR)
    chat.finalize_turn("shown", [user("Hi")], outcome=tlstore.TurnOutcome.ERROR)
    chat.commit_turn("fine", [])
    chat.finalize_turn("a", [], outcome=tlstore.TurnOutcome.CANCELLED)
    assert list(chat.empty_failures().items()) == [("z", "error"), ("a", "cancelled")]


def test_an_entry_has_its_readable_reasoning_masked(chat):
    chat.append([REASONING_ITEM, {"role": "assistant", "content": [THINKING | {"thinking": KEY}]}, assistant("Hi")])
    assert [entry.reasoning for entry in chat.transcript()] == ["ponder", "[REDACTED]", ""]
    assert chat.transcript(reveal=True)[1].reasoning == KEY


def test_only_an_entry_with_nothing_to_show_has_a_placeholder(chat):
    chat.append([{"type": "web_search_call", "id": "w"}, {"key": KEY}, user("Hi"), call("c"), result("c", "")])
    assert [one.placeholder for one in chat.transcript()] == ["[web_search_call]", '{"key": "[REDACTED]"}', "", "", ""]


def test_an_archives_summary_is_marked(repo, chat):
    ids = chat.append([user("a"), assistant("b"), user("c")]).entry_ids
    base = chat.session()
    staged = base.copy()
    staged.archive(ids[1], "Earlier")
    repo.checkpoint_retrieval_window(base, staged)
    assert [entry.is_summary for entry in chat.transcript()] == [False, False, True, False]


def test_mask_takes_text_and_json():
    assert tlstore.mask(f"\x1b[31mkey\x1b[0m {KEY}") == "key [REDACTED]"
    assert tlstore.mask({"a": [KEY, 1, None]}) == {"a": ["[REDACTED]", 1, None]}


def test_a_half_written_credential_is_hidden():
    for end in range(9, len(KEY) + 1):
        assert tlstore.mask(f"Use {KEY[:end]}", partial=True) == "Use …"
    assert tlstore.mask(f"Use {KEY} for it, or g", partial=True) == "Use [REDACTED] for it, or g"
