"""The native diff and merge against their plain Python reference."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.transcript import reference
from tlstore import InvalidInput, Message, _fastmerge

keys = st.sampled_from("abc")
leaves = st.sampled_from([None, True, False, 0, 1, 1.0, 0.0, -0.0, float("nan"), 2**70, "", "1", [], [1], [True]])
trees = st.recursive(leaves, lambda inner: st.dictionaries(keys, inner), max_leaves=6)
dicts = st.dictionaries(keys, trees)
actions = st.sampled_from(["insert", "edit", "remove", "rebuild"] * 3 + ["repeat"])


@given(trees, trees)
def test_native_same_agrees_with_the_reference(a, b):
    assert _fastmerge.same(a, b) == reference.same(a, b)
    assert _fastmerge.same(a, copy.deepcopy(a))


@given(dicts, dicts, dicts, st.booleans())
def test_native_merge_agrees_with_the_reference_and_changes_no_argument(base, ours, theirs, related):
    if related:
        ours, theirs = base | ours, base | theirs
    before = repr((base, ours, theirs))
    (merged, conflicts), (expected, lost) = _fastmerge.merge(base, ours, theirs), reference.merge(base, ours, theirs)
    assert reference.same(merged, expected) and list(merged) == list(expected)
    assert repr(conflicts) == repr(lost) and repr((base, ours, theirs)) == before


@given(dicts, dicts)
def test_a_change_on_one_side_survives(base, changed):
    for merged, conflicts in (_fastmerge.merge(base, changed, base), _fastmerge.merge(base, base, changed)):
        assert reference.same(merged, changed) and not conflicts
    live = copy.deepcopy(base)
    _fastmerge.patch(live, base, changed)
    assert reference.same(live, changed)


@given(st.integers(0, 8), st.lists(st.tuples(actions, st.integers(0, 20)), max_size=6))
def test_native_diff_agrees_with_the_reference(count, steps):
    log = [Message({"n": n}, id=str(n))._with(position=64 * (n + 1)) for n in range(10)]
    current = log[:count]
    for action, place in steps:
        if action == "insert" or not current:
            current.insert(place % (len(current) + 1), Message({}))
            continue
        index = place % len(current)
        if action == "remove":
            del current[index]
        elif action == "repeat":
            current.insert(place // 3, current[index])
        else:
            current[index] = current[index].replace(x=1) if action == "edit" else Message({}, id=current[index].id)
    try:
        expected = reference.diff(log, count, current)
    except InvalidInput:
        with pytest.raises(InvalidInput):
            _fastmerge.diff(log, count, current)
    else:
        assert _fastmerge.diff(log, count, current) == expected
