"""The native loops over text agree with plain Python. They are tested here, where AddressSanitizer runs."""

import re

from hypothesis import given
from hypothesis import strategies as st

from tlstore.model.dialects._words import has_base64_run, is_plain_ascii
from tlstore.model.redaction import redact, redact_text, text, trees
from tlstore.search._scan import distinct_pieces, filter_of, may_hold
from tlstore.search.punctuation import bits_of

texts = st.text("abAZ09_+/-.,@[`{ \n\t\r\0\x1f\x7f\xe9\u0161\U00010061", max_size=60)
FRAGMENTS = (
    *("password", "passengers", "--token", "api_key", "name", "value", "ghp_", "gh", "p_", "Bearer ", "=", ": ", " "),
    *("\x1b[31m", "\\u001b[0m", "\\x1B[K", "Zq8vK2mP9xL4nR7tW1yB5cD3fG6hJ0sA4uE2", "and so on " * 7),
)
strings = st.lists(st.sampled_from(FRAGMENTS), max_size=5).map("".join)
json_trees = st.recursive(strings, lambda inner: st.lists(inner) | st.dictionaries(strings, inner), max_leaves=5)


@given(texts, st.integers(1, 6))
def test_runs_and_plain_text_are_recognised(value, length):
    assert has_base64_run(value, length) == bool(re.search(rf"(?a)[\w+/-]{{{length}}}", value))
    assert is_plain_ascii(value) == bool(re.fullmatch("[ -~\n\t]*", value))


@given(st.lists(texts).map(" ".join))
def test_pieces_and_marks_are_all_found(value):
    pieces = set(re.findall("[A-Za-z0-9\x80-\U0010ffff]+", value))
    plain = set(filter(str.isascii, pieces))
    assert distinct_pieces(value.encode()) == (plain, pieces - plain)
    marks = sum(2 << number for number, mark in enumerate('.,:"-_?!(){}[]/$*#@=;&%+<>`\\|~^') if mark in value)
    assert bits_of(value) == marks + (not value.isascii())


def test_pieces_that_share_a_slot_or_an_ending_are_told_apart():
    words = [f"{number:x}" for number in range(50_000, 0, -1)]
    assert distinct_pieces(" ".join(words * 2).encode()) == (set(words), set())


@given(st.lists(st.integers(0, 2**32 - 1)), st.integers(0, 2**32 - 1), st.integers(1, 40))
def test_a_filter_has_the_bits_that_stored_indexes_have(hashes, other, size):
    def bits(hashed):
        return {hashed % (size * 8), (hashed * 0x9E3779B1 >> 24) % (size * 8)}

    expected, made = set().union(*map(bits, hashes)), filter_of(hashes, size)
    assert made == sum(1 << bit for bit in expected).to_bytes(size, "little")
    assert may_hold(made, [*hashes, other]) == (bits(other) <= expected)


@given(strings, json_trees)
def test_the_quick_test_for_credentials_misses_none(string, tree):
    assert redact_text(string) == text.redact_start(string, len(string), "")
    assert redact(tree) == trees._redacted(tree)
