"""What people are shown of a message."""

from tlstore.model.display import parts_of
from tlstore.search.text import phrases, snippet


def test_an_event_without_content_shows_only_its_masked_state():
    def shown(**actions):
        return [part.text for part in parts_of({"author": "agent", "invocation_id": "e-1", "actions": actions})]

    assert shown(state_delta={"city": "Oslo", "password": "hunter22"}) == [
        'state: {"city": "Oslo", "password": "[REDACTED]"}'
    ]
    assert shown(state_delta={}) == ["[event]"]


def test_a_snippet_is_placed_at_the_word_with_its_punctuation():
    text = f"plan c {'and so on ' * 50}use C++ here"
    assert "C++" in snippet(text, phrases("c++"))
    assert snippet(text, phrases("plan?")).startswith("plan c")


def test_a_gemini_image_and_an_adk_summary_are_shown():
    image = {"role": "user", "parts": [{"inline_data": {"mime_type": "image/png", "data": "AAAA"}}]}
    compaction = {"compacted_content": {"role": "model", "parts": [{"text": "walruses"}]}}
    summary = {"author": "user", "invocation_id": "e-1", "actions": {"compaction": compaction}}
    assert [part.text for body in (image, summary) for part in parts_of(body)] == ["[image]", "walruses"]


def test_parallel_results_are_an_entry_each_and_share_a_page(repo):
    results = [{"type": "tool_result", "tool_use_id": id, "content": id, "is_error": id == "b"} for id in "ab"]
    chat = repo.durable("s")
    chat.append([{"role": "user", "content": [*results, {"type": "text", "text": "stop"}]}, {"role": "user"}])
    page = chat.transcript(limit=1)
    assert [(entry.role, entry.tool_call_id, entry.content, entry.is_error) for entry in page] == [
        ("tool", "a", "a", False),
        ("tool", "b", "b", True),
        ("user", None, "stop", False),
    ]
    (following,) = chat.transcript(page[-1].entry_id)
    assert chat.transcript(following.entry_id, reverse=True) == page[::-1]
