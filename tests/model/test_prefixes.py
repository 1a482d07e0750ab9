"""The prefix finder agrees with a plain search."""

import string

from hypothesis import given
from hypothesis import strategies as st

from tlstore.model.redaction._prefixes import PrefixFinder
from tlstore.model.redaction.formats import FORMATS

LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
# Characters of each width, and some that fold to the same bits as "a" or "-".
NOISE = "aAbB-_\r!\x00\xe1\u0161\u212a\ud83d\U00010061"


def plain_search(groups, text):
    text = text.translate(LOWER)
    return [number for number, group in enumerate(groups) if any(prefix.lower() in text for prefix in group)]


@given(st.data(), st.lists(st.lists(st.text("aAbk-_", min_size=3, max_size=5), min_size=1, max_size=3), min_size=1))
def test_the_prefix_finder_agrees_with_a_plain_search(data, groups):
    prefixes = st.sampled_from([prefix for group in groups for prefix in group])
    pieces = st.sampled_from(NOISE) | prefixes | prefixes.map(str.swapcase) | prefixes.map(lambda whole: whole[:-1])
    text = "".join(data.draw(st.lists(pieces)))
    assert PrefixFinder(groups).groups_in(text) == plain_search(groups, text)


def test_every_credential_prefix_is_found_at_either_end_and_no_lookalike():
    groups = [form.prefixes for form in FORMATS]
    finder = PrefixFinder(groups)
    for prefix in (prefix for group in groups for prefix in group):
        lookalike = chr(ord(prefix[0]) + 256) + prefix[1:]
        for noise in ("", *NOISE):
            for text in (noise + prefix, prefix.upper() + noise, noise + prefix[:-1], lookalike + noise):
                assert finder.groups_in(text) == plain_search(groups, text), text
