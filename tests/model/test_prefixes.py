"""The prefix finder agrees with a plain search."""

import string

from hypothesis import given
from hypothesis import strategies as st

from tlstore.model.redaction._prefixes import PrefixFinder
from tlstore.model.redaction.rule import LONGEST_PREFIX
from tlstore.model.redaction.text import all_prefixes

LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
# Characters of each width, and some that fold to the same bits as "a" or "-".
NOISE = "aAbB-_\r!\x00\xe1\u0161\u212a\ud83d\U00010061"


def plain_search(prefixes, text, start):
    text = text.translate(LOWER)
    for at in range(start, len(text)):
        if found := [number for number, prefix in enumerate(prefixes) if text.startswith(prefix.lower(), at)]:
            return at, found
    return None


@given(st.data(), st.lists(st.text("aAbk-_", min_size=3, max_size=5), min_size=1))
def test_the_prefix_finder_agrees_with_a_plain_search(data, listed):
    prefixes = st.sampled_from(listed)
    pieces = st.sampled_from(NOISE) | prefixes | prefixes.map(str.swapcase) | prefixes.map(lambda whole: whole[:-1])
    text, finder = "".join(data.draw(st.lists(pieces))), PrefixFinder(listed)
    for start in range(len(text) + 2):
        assert finder.find(text, start) == plain_search(listed, text, start)


def test_every_credential_prefix_is_found_at_either_end_and_no_lookalike():
    for prefix in {prefix for prefix, _ in all_prefixes()}:
        assert 3 <= len(prefix) <= LONGEST_PREFIX
        finder, lookalike = PrefixFinder([prefix]), chr(ord(prefix[0]) + 256) + prefix[1:]
        for noise in ("", *NOISE):
            for text in (noise + prefix, prefix.upper() + noise, noise + prefix[:-1], lookalike + noise):
                assert finder.find(text, 0) == plain_search([prefix], text, 0), text
