"""Giving each call its result."""

from collections import deque
from collections.abc import Collection
from typing import Literal

from tlstore.model.dialects.base import Block, as_json
from tlstore.model.dialects.parsing import Parsed
from tlstore.model.repair.cleaning import Excerpt

# "nothing" is left out, or is a framework's own record.
Kind = Literal["other", "speech", "reasoning", "nothing", "calls", "results"]


def classify(parsed: Parsed | None) -> tuple[Kind, list[Block]]:
    """What a body is to pairing, with its calls or results. One without an id cannot be paired, and is left alone."""
    if parsed is None or parsed.is_bookkeeping():
        return "nothing", []
    wanted = "call" if parsed.role == "assistant" else "result"
    if links := [block for block in parsed.blocks if block.kind == wanted and block.id is not None]:
        return "calls" if wanted == "call" else "results", links
    if parsed.role != "assistant":
        return "speech" if parsed.of("reference") else "other", []
    is_thought = parsed.blocks and all(block.kind == "reasoning" for block in parsed.blocks)
    return "reasoning" if is_thought else "speech", []


class Group:
    def __init__(self, first: Parsed, start: int) -> None:
        self.first = first  # its first body of calls
        self.start = start  # where that is, or the reasoning that led to it
        self.end = start  # its last body, which may be a displaced result
        self.calls: list[Call] = []
        self.call_bodies: list[int] = []
        self.result_bodies: list[int] = []  # those that are where they belong
        self.broken = False


class Call:
    def __init__(self, block: Block, position: int, group: Group) -> None:
        self.block, self.position, self.group = block, position, group
        self.result: tuple[Parsed, Block] | None = None  # the one that must follow it
        self.is_answered = False
        self.turn = float("inf")  # orders calls as their results came


class Pairing:
    """One pass over an excerpt, which finds the groups and marks those whose results are out of place."""

    def __init__(self, excerpt: Excerpt) -> None:
        self.excerpt = excerpt
        self.kinds: dict[int, Kind] = {}
        self.groups: list[Group] = []
        # For a body of results: the group that it follows and answers, and those that must follow their call.
        self.answers: dict[int, tuple[Group | None, list[Block]]] = {}
        self._open: Group | None = None  # the last group, if nothing has come between it and the end
        self._is_responding = False  # more calls may join it
        self._after_hidden_call = False  # the response has something that may be a call
        self._index: dict[tuple[str, str | None], tuple[Group, deque[Call]]] = {}  # the latest group with a key
        self._running: dict[str | None, Call] = {}  # calls that take further results, wherever those are
        self._turns = 0
        thought, previous = None, "other"
        for position, parsed in excerpt.messages.items():
            if position - 1 not in self.kinds:
                self._open, self._after_hidden_call, thought, previous = None, False, None, "other"
            kind, links = classify(parsed)
            self.kinds[position] = kind
            if parsed is None or kind == "nothing":
                continue
            if kind != "results":
                self._note_unknown(parsed, continues=kind != "other" and previous != "results")
            if kind == "calls":
                self._add_calls(position, parsed, links, position if thought is None else thought)
            elif kind == "results":
                self._add_results(position, parsed, links)
            elif kind == "other" or not self._is_responding:
                self._open = None
            if kind in ("calls", "results", "other"):
                thought = None
            elif kind == "reasoning" and thought is None:
                thought = position
            previous = kind
        if len(excerpt.bodies) - 1 not in self.kinds:
            self._open = None

    def _note_unknown(self, parsed: Parsed, continues: bool) -> None:
        """What is not understood may be the other half of a pair, so neither half is taken to be missing."""
        hidden = [block.node for block in parsed.blocks if block.kind in ("unknown", "reference")]
        self._after_hidden_call = (bool(hidden) and parsed.role != "user") or (continues and self._after_hidden_call)
        if hidden and self._open and parsed.role != "assistant":
            text = as_json(hidden)
            for call in self._open.calls:
                call.is_answered |= as_json(call.block.id) in text

    def _add_calls(self, position: int, parsed: Parsed, blocks: list[Block], start: int) -> None:
        group = self._open
        if group is None or group.first.dialect is not parsed.dialect or not self._is_responding:
            group = self._open = Group(parsed, start)
            self.groups.append(group)
        self._is_responding = parsed.dialect.spans_messages
        group.call_bodies.append(position)
        group.end = position
        for block in blocks:
            group.calls.append(call := Call(block, position, group))
            for key in ("name", block.name), ("no id" if block.by_name else "id", block.id), ("any", None):
                if key not in self._index or self._index[key][0] is not group:
                    self._index[key] = group, deque()
                self._index[key][1].append(call)

    def _add_results(self, position: int, parsed: Parsed, blocks: list[Block]) -> None:
        bound, placed = [], 0
        for block in blocks:
            call = self._find_call(block)
            is_first = call is not None
            if (call := call or self._running.pop(block.id, None)) is None:
                if not self._after_hidden_call and (block.id or not block.by_name):
                    bound.append(block)
                continue
            call.is_answered, call.group.end = True, position
            if block.open_ended or call.block.open_ended:
                self._running[block.id] = call
            if is_first and (not call.block.open_ended or call.group is self._open):
                bound.append(block)
                self._turns = call.turn = self._turns + 1
                call.result = parsed, block
                placed += call.group is self._open
                call.group.broken |= call.group is not self._open
        group = self._open if placed else None
        if bound:
            self.answers[position] = group, bound
        self._is_responding = False
        if group is not None:
            group.result_bodies.append(position)
            is_behind = parsed.dialect.results_lead and parsed.blocks[len(blocks) - 1] is not blocks[-1]
            group.broken |= placed < len(bound) or is_behind
        if len(parsed.blocks) > len(blocks):
            self._open = None

    def _find_call(self, result: Block) -> Call | None:
        """The first unanswered call with this id in the nearest group that has the id at all, or else with its name.

        A second result for an answered call is not handed to an older call: it would report a false outcome.
        """
        nameless = self._unanswered("no id", result.name)
        if not result.by_name:
            return self._unanswered("id", result.id) or nameless
        if not result.name:  # it says nothing of its call, so only its place does
            return call if (call := self._unanswered("any", None)) and call.group is self._open else None
        named = self._unanswered("name", result.name)
        return nameless if named is None or (nameless and nameless.group is named.group) else named

    def _unanswered(self, by: str, value: str | None) -> Call | None:
        _, calls = self._index.get((by, value), (None, None))
        while calls and calls[0].is_answered:
            calls.popleft()
        return calls[0] if calls else None

    def held_calls(self, held: Collection[str]) -> list[Call]:
        """The latest call with each of these ids, if it has no result."""
        latest = {call.block.id: call for group in self.groups for call in group.calls if call.block.id in held}
        return [call for call in latest.values() if not call.is_answered]

    def open_calls(self) -> list[Call]:
        return [call for call in self._open.calls if not call.is_answered] if self._open else []
