"""Shape a stored history into one that a provider accepts, in linear time.

A *group* is the calls of one model response, followed by their results.
"""

from collections.abc import Collection, Iterable

from tlstore.model.dialects._scan import Scanner
from tlstore.model.dialects.base import Node
from tlstore.model.dialects.parsing import DIALECTS, parse
from tlstore.model.entries import ToolCall
from tlstore.model.repair.cleaning import Excerpt
from tlstore.model.repair.pairing import Pairing, classify
from tlstore.model.repair.rebuilding import changes
from tlstore.model.repair.whole_request import with_alternating_roles, with_unique_ids

_TABLES = DIALECTS[::-1]
_SCANNER = Scanner(
    [dialect.shapes for dialect in _TABLES], [at for at, dialect in enumerate(_TABLES) if dialect.unique_call_ids]
)
_ALTERNATING = sum(dialect.alternates_roles << at for at, dialect in enumerate(_TABLES))
# No one response goes on for this many messages after a call, so the conversation has left such a call behind.
_LONGEST_TALK = 128


def _pair(bodies: list[Node], positions: list[int], held: Collection[str], *, cut: int | None = None) -> Pairing:
    """Pair what the scanner does not vouch for. What it skipped counts only after a call that is still waiting."""
    while True:
        excerpt = Excerpt(bodies, positions)
        if cut is None:  # reasoning at the end may yet be followed, so it is no place to cut
            excerpt.drop_lone_reasoning()
        pairing = Pairing(excerpt)
        spans = [(group.start, group.end) for group in pairing.groups if group.broken]
        spans += [(call.group.start, len(bodies)) for call in pairing.held_calls(held)]
        wider, reach = set(excerpt.messages), 0
        for start, end in sorted(spans):
            wider.update(range(max(start, reach), end))
            reach = max(reach, end)
        if len(wider) == len(excerpt.messages):
            return pairing
        positions = sorted(wider)


def repair(bodies: list[Node], held: Collection[str] = ()) -> list[Node]:
    """A new list in which every call is followed by its result, and every result follows its call.

    A displaced result moves, and a missing one is reported as unknown unless its id is in `held`. Results without a
    call are left out, as is what `cleaning` finds. The rules of `whole_request` come last. Unchanged
    bodies are the same objects.
    """
    positions, call_ids, tables = _SCANNER.scan(bodies)
    pairing = _pair(bodies, positions, held)
    history, done = list[Node](), 0
    for position, replacement in sorted(changes(pairing, pairing.held_calls(held)).items()):
        history += bodies[done:position]
        history += replacement
        done = position + 1
    history += bodies[done:] if done else bodies
    irregular = set(positions)
    for group in pairing.groups:
        if group.first.dialect.unique_call_ids:
            call_ids += [call.block.id or "" for call in group.calls if call.position in irregular]
    if len(set(call_ids)) < len(call_ids):
        history = with_unique_ids(history)
    if tables & _ALTERNATING or any(parsed.dialect.alternates_roles for _, parsed in pairing.excerpt.kept()):
        history = with_alternating_roles(history)
    return history


def last_group(newest_first: Iterable[Node]) -> list[Node]:
    """The end of a history that decides which calls are open, oldest first. Takes no more bodies than that."""
    tail, called, talk = [], False, 0
    for body in newest_first:
        kind = classify(parse(body))[0]
        talk = 0 if kind in ("calls", "results") else talk + 1
        if kind == "other" or (called and kind == "results") or talk > _LONGEST_TALK:
            break
        called |= kind == "calls"
        tail.append(body)
    return tail[::-1]


def open_calls(bodies: list[Node]) -> list[ToolCall]:
    """The last group's calls without a result, unless the conversation has moved on. Reads only the tail."""
    tail = last_group(reversed(bodies))
    blocks = [call.block for call in Pairing(Excerpt(tail, range(len(tail)))).open_calls()]
    return [ToolCall(block.id or "", block.name, block.value) for block in blocks]


def safe_cut(bodies: list[Node], cut: int, held: Collection[str] = ()) -> int:
    """The largest n <= cut such that `bodies[:n]` splits no group and has no open or held call.

    A call that the conversation left behind without a result does not block the cut.
    """
    n = max(0, min(cut, len(bodies)))
    pairing = _pair(bodies, _SCANNER.scan(bodies, n - 1)[0], held, cut=n)
    n = min([n, *(call.group.start for call in pairing.held_calls(held) + pairing.open_calls())])
    spans = sorted([(group.start, group.end) for group in pairing.groups] + pairing.excerpt.hosted_spans)
    while True:
        while pairing.kinds.get(n - 1) == "reasoning" and pairing.kinds.get(n) != "other":
            n -= 1
        if not spans:
            return n
        start, end = spans.pop()
        if start < n <= end:
            n = start
