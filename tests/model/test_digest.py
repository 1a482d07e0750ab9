"""Digests are stored, and imports derive ids from them, so they must stay those of the standard library's JSON."""

import hashlib
import json
from random import Random

import pytest

from tlstore.errors import InvalidInput
from tlstore.model.codec import digest

SCALARS = [None, True, False, 0, -1, 1 << 70, 0.1, -0.0, 1e16, 1e-7, float("nan"), float("inf"), float("-inf")]


def reference(tree):
    return hashlib.sha256(json.dumps(tree, sort_keys=True).encode()).digest()[:16]


def text(random):
    highest = random.choice([0x7F, 0xFF, 0xFFFF, 0x10FFFF])
    count = random.choice([0, 1, 5, 255, 256, 257, 700])
    return "".join(chr(random.randint(0, highest)) if random.random() < 0.2 else "a" for _ in range(count))


def tree(random, depth):
    size = range(random.randint(0, 4))
    match random.randrange(4 if depth else 2):
        case 0:
            return random.choice(SCALARS)
        case 1:
            return text(random)
        case 2:
            return [tree(random, depth - 1) for _ in size]
    return {text(random): tree(random, depth - 1) for _ in size}


@pytest.mark.parametrize("end", [0x80, 0x100, 0x10000, 0x110000])
def test_every_character_has_the_same_digest_as_in_the_standard_library(end):
    characters = "".join(map(chr, range(end)))
    assert digest(characters) == reference(characters)


def test_random_values_have_the_same_digest_as_in_the_standard_library():
    random = Random(1)
    for value in [SCALARS, (1, "tuple"), *(tree(random, 4) for _ in range(300))]:
        assert digest(value) == reference(value)


def test_a_value_that_contains_itself_is_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(InvalidInput, match="nested too deeply"):
        digest(cycle)
