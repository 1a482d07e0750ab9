import gc

import pytest

from tests.messages import user
from tests.transfer.samples import claude_line, jsonl
from tlstore.transfer.foreign import storing, tree


def claude_code(count):
    return [claude_line(f"m{n}", n, user(f"Prompt {n}"), parentUuid=f"m{n - 1}") for n in range(count)]


def codex(count):
    items = ({"type": "response_item", "payload": user(f"Prompt {number}")} for number in range(count))
    return [{"type": "session_meta", "payload": {"id": "s1"}}, *items]


def collectors_work():
    """The references that a full collection follows. Newer Pythons track every dict, so those are left out."""
    gc.collect()
    return len(gc.get_referents(*(each for each in gc.get_objects() if type(each) is not dict)))


@pytest.mark.parametrize("program", [claude_code, codex])
def test_the_garbage_collector_has_no_more_to_walk_under_the_lock_for_a_long_file(load, monkeypatch, program):
    raw, work, run = jsonl(program(5000)), [], storing._Import.run
    monkeypatch.setattr(storing._Import, "run", lambda self: (work.append(collectors_work()), run(self)))
    load(jsonl([user("Load the modules")]))
    before = collectors_work()
    assert load(raw).messages == 5000
    assert work[0] - before < 4000


def test_freeing_a_long_line_does_not_overflow_the_stack():
    long = tree.Tree(None, None, "test", "long")
    for number in range(500_000):
        long.leaf = long.add(tree.Node(str(number), long.leaf, None))
    first_child = long.nodes["1"]
    del long
    assert first_child.parent is None
