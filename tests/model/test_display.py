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
