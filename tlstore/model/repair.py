"""Shape a stored history into one that a provider accepts, in linear time.

A *group* is the calls of one model response, followed by their results.
"""

from collections import deque
from collections.abc import Collection, Iterable
from typing import Literal

from tlstore.model.dialects._scan import Scanner
from tlstore.model.dialects.base import Block, Dialect, Node, ToolCall, replaced
from tlstore.model.dialects.parsing import DIALECTS, Parsed, parse

_Kind = Literal["other", "speech", "reasoning", "empty", "calls", "results"]
_SCANNER = Scanner(dialect.shapes for dialect in reversed(DIALECTS))
_UNKNOWN_OUTCOME = (
    "The outcome of this tool call is unknown: no result was recorded. It may or may not have taken effect."
)
# No one response goes on for this many messages after a call, so the conversation has left such a call behind.
_LONGEST_TALK = 128


def _classify(parsed: Parsed) -> tuple[_Kind, list[Block]]:
    """What a body is to repair, with its calls or results. One without an id cannot be paired, and is left alone."""
    if parsed.message is not parsed.body or not parsed.dialect.shapes:
        return "other", []
    wanted = "call" if parsed.role == "assistant" else "result"
    if links := [block for block in parsed.blocks if block.kind == wanted and block.id is not None]:
        return "calls" if wanted == "call" else "results", links
    if parsed.role != "assistant":
        return "other", []
    if any(block.value if block.kind == "text" else block.kind != "reasoning" for block in parsed.blocks):
        return "speech", []
    return "empty" if parsed.is_empty() else "reasoning", []


class _Group:
    def __init__(self, dialect: Dialect, start: int) -> None:
        self.dialect = dialect
        self.start = start  # its first body, or the reasoning that led to it
        self.end = start  # its last body, which may be a displaced result
        self.calls: list[_Call] = []
        self.call_bodies: list[int] = []
        self.result_bodies: list[int] = []  # those that are where they belong
        self.broken = False


class _Call:
    def __init__(self, block: Block, group: _Group) -> None:
        self.block, self.group = block, group
        self.result: tuple[Dialect, Block] | None = None
        self.turn = float("inf")  # orders calls as their results came


class _Pairing:
    """One pass over some positions of a history, which gives each call its result."""

    def __init__(self, bodies: list[Node], positions: Iterable[int]) -> None:
        self.bodies = bodies
        self.parsed: dict[int, Parsed] = {}
        self.kinds: dict[int, _Kind] = {}
        self.homes: dict[int, _Group | None] = {}  # for a body of results, the group that it follows and answers
        self.groups: list[_Group] = []
        self.open: _Group | None = None  # the last group, if nothing has come between it and the end
        self._index: dict[tuple[str, str | None], tuple[_Group, deque[_Call]]] = {}  # the latest group with a key
        self._turns = 0
        thought = None
        for position in positions:
            if position - 1 not in self.kinds:
                self.open = thought = None
            parsed = self.parsed[position] = parse(bodies[position])
            kind, links = _classify(parsed)
            if kind == "empty" and position and parsed.dialect.needs_empty(bodies[position - 1], parsed.message):
                kind = "speech"
            self.kinds[position] = kind
            if kind == "calls":
                self._add_calls(position, links, position if thought is None else thought)
            elif kind == "results":
                self._add_results(position, links)
            elif kind == "other" or (kind != "empty" and not self._is_responding()):
                self.open = None
            if kind in ("calls", "results", "other"):
                thought = None
            elif kind == "reasoning" and thought is None:
                thought = position
        if len(bodies) - 1 not in self.kinds:
            self.open = None

    def _is_responding(self) -> bool:
        return self.open is not None and self.open.dialect.spans_messages and not self.open.result_bodies

    def _add_calls(self, position: int, blocks: list[Block], start: int) -> None:
        dialect, group = self.parsed[position].dialect, self.open
        if group is None or group.dialect is not dialect or not self._is_responding():
            group = self.open = _Group(dialect, start)
            self.groups.append(group)
        group.call_bodies.append(position)
        group.end = position
        for block in blocks:
            group.calls.append(call := _Call(block, group))
            for key in ("name", block.name), ("no id" if block.by_name else "id", block.id):
                if key not in self._index or self._index[key][0] is not group:
                    self._index[key] = group, deque()
                self._index[key][1].append(call)

    def _add_results(self, position: int, blocks: list[Block]) -> None:
        parsed, placed = self.parsed[position], 0
        for block in blocks:
            if call := self._find_call(block):
                self._turns = call.turn = self._turns + 1
                call.result, call.group.end = (parsed.dialect, block), position
                placed += call.group is self.open
                call.group.broken |= call.group is not self.open
        group = self.homes[position] = self.open if placed else None
        if group is not None:
            group.result_bodies.append(position)
            is_behind = parsed.dialect.results_lead and parsed.blocks[len(blocks) - 1] is not blocks[-1]
            group.broken |= placed < len(blocks) or is_behind
        if len(parsed.blocks) > len(blocks):
            self.open = None

    def _find_call(self, result: Block) -> _Call | None:
        """The first unanswered call with this id in the nearest group that has the id at all, or else with its name.

        A second result for an answered call is not handed to an older call: it would report a false outcome.
        """
        nameless = self._unanswered("no id", result.name)
        if not result.by_name:
            return self._unanswered("id", result.id) or nameless
        named = self._unanswered("name", result.name)
        return nameless if named is None or (nameless and nameless.group is named.group) else named

    def _unanswered(self, by: str, value: str | None) -> _Call | None:
        _, calls = self._index.get((by, value), (None, None))
        while calls and calls[0].result is not None:
            calls.popleft()
        return calls[0] if calls else None

    def held_calls(self, held: Collection[str]) -> list[_Call]:
        """The latest call with each of these ids, if it has no result."""
        latest = {call.block.id: call for group in self.groups for call in group.calls if call.block.id in held}
        return [call for call in latest.values() if call.result is None]

    def open_calls(self) -> list[_Call]:
        return [call for call in self.open.calls if call.result is None] if self.open else []

    def remainder(self, position: int) -> list[Node]:
        """A body of results without them, unless it holds nothing else."""
        parsed = self.parsed[position]
        results = _classify(parsed)[1]
        if len(results) == len(parsed.blocks):
            return []
        return [replaced(parsed.message, {id(block.node): None for block in results})]

    def rebuilt_results(self, group: _Group, held: list[_Call]) -> list[Node]:
        """A group's results in the order of its calls, followed by the other content of their first message."""
        calls, dialect = group.calls, group.dialect
        by_name = any(call.result and call.result[1].id != call.block.id for call in calls)
        if by_name and len({call.block.name for call in calls}) < len(calls):
            calls = sorted(calls, key=lambda call: call.turn)  # another order could pair them otherwise
        results = [
            (call.result[0], call.result[1].node)
            if call.result
            else (dialect, dialect.with_output(dialect.result_for(call.block), _UNKNOWN_OUTCOME, True))
            for call in calls
            if call.result or call not in held
        ]
        carrier = self.parsed[group.result_bodies[0]] if group.result_bodies else None
        messages: list[Node] = []
        lists: dict[Dialect, list[Node]] = {}
        for owner, node in results:
            (messages if owner.results_field is None else lists.setdefault(owner, [])).append(node)
        for owner in sorted(lists, key=lambda owner: carrier is not None and owner is carrier.dialect):
            key, message = owner.results_field or "", {"role": "user"}
            if carrier is not None and owner is carrier.dialect:
                message = carrier.message
                lists[owner] += [node for rest in self.remainder(group.result_bodies[0]) for node in rest[key]]
            messages.append({**message, key: lists[owner]})
        return messages

    def changes(self, held: list[_Call]) -> dict[int, list[Node]]:
        """What replaces each body that does not stay as it is."""
        changes: dict[int, list[Node]] = {position: [] for position, kind in self.kinds.items() if kind == "empty"}
        for group in self.groups:
            is_split = group.dialect.results_together and 1 < len(group.result_bodies) != len(group.call_bodies)
            group.broken |= is_split or any(call.result is None and call not in held for call in group.calls)
        for position, home in self.homes.items():
            if home is None or home.broken:
                changes[position] = self.remainder(position)
        for group in self.groups:
            if group.broken and group.result_bodies:
                changes[group.result_bodies[0]] = self.rebuilt_results(group, held)
            elif group.broken:
                last = group.call_bodies[-1]
                changes[last] = [self.bodies[last], *self.rebuilt_results(group, held)]
        return changes


def _pair(bodies: list[Node], held: Collection[str], wanted: int = -1) -> _Pairing:
    """Pair what the scanner does not vouch for. What it skipped counts only after a call that is still waiting."""
    positions = _SCANNER.irregular(bodies, wanted)
    while True:
        pairing = _Pairing(bodies, positions)
        spans = [(group.start, group.end) for group in pairing.groups if group.broken]
        spans += [(call.group.start, len(bodies)) for call in pairing.held_calls(held)]
        wider, reach = set(positions), 0
        for start, end in sorted(spans):
            wider.update(range(max(start, reach), end))
            reach = max(reach, end)
        if len(wider) == len(positions):
            return pairing
        positions = sorted(wider)


def repair(bodies: list[Node], held: Collection[str] = ()) -> list[Node]:
    """A new list in which every call is followed by its result, and every result follows its call.

    A displaced result moves, a missing one is reported as unknown unless its id is in `held`, and results
    without a call and empty assistant messages are left out. Unchanged bodies are the same objects.
    """
    pairing = _pair(bodies, held)
    history, done = list[Node](), 0
    for position, replacement in sorted(pairing.changes(pairing.held_calls(held)).items()):
        history += bodies[done:position] + replacement
        done = position + 1
    return history + bodies[done:] if done else bodies.copy()


def last_group(newest_first: Iterable[Node]) -> list[Node]:
    """The end of a history that decides which calls are open, oldest first. Takes no more bodies than that."""
    tail, called, talk = [], False, 0
    for body in newest_first:
        kind = _classify(parse(body))[0]
        talk = 0 if kind in ("calls", "results") else talk + 1
        if kind == "other" or (called and kind == "results") or talk > _LONGEST_TALK:
            break
        called |= kind == "calls"
        tail.append(body)
    return tail[::-1]


def open_calls(bodies: list[Node]) -> list[ToolCall]:
    """The last group's calls without a result, unless the conversation has moved on. Reads only the tail."""
    tail = last_group(reversed(bodies))
    blocks = [call.block for call in _Pairing(tail, range(len(tail))).open_calls()]
    return [ToolCall(block.id or "", block.name, block.value) for block in blocks]


def safe_cut(bodies: list[Node], cut: int, held: Collection[str] = ()) -> int:
    """The largest n <= cut such that `bodies[:n]` splits no group and has no open or held call.

    A call that the conversation left behind without a result does not block the cut.
    """
    n = max(0, min(cut, len(bodies)))
    pairing = _pair(bodies, held, n - 1)
    n = min([n, *(call.group.start for call in pairing.held_calls(held) + pairing.open_calls())])
    groups = pairing.groups.copy()
    while True:
        while pairing.kinds.get(n - 1) == "reasoning" and pairing.kinds.get(n) != "other":
            n -= 1
        if not groups:
            return n
        group = groups.pop()
        if group.start < n <= group.end:
            n = group.start
