"""From the `parentUuid` links of Claude Code's entries to the lines of a conversation."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tlstore.model.untracked import Untracked
from tlstore.transfer.foreign.tree import Node, Saved, Tree


class Entry(Untracked):
    """A line that has a uuid. `response` is the id that all the lines of one assistant message share."""

    id: str
    parent: str | None
    compacts: bool = False
    is_message: bool = False
    saved: Saved | None = None
    summary: bool = False
    may_title: bool = False
    response: str | None = None
    calls: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()


@dataclass(slots=True)
class Preserved:
    """The messages that a compaction keeps after its `anchor`: those listed, or else those from `head` to `tail`."""

    boundary: str
    anchor: str | None
    listed: list[str]
    head: str | None
    tail: str | None


Entries = dict[str, Entry]


def ancestors(entries: Entries, id: str | None) -> Iterator[Entry]:
    """An entry and those before it, nearest first."""
    seen = set()
    while id is not None and (entry := entries.get(id)) is not None and entry not in seen:
        seen.add(entry)
        yield entry
        id = entry.parent


def relink(entries: Entries, compactions: list[Preserved]) -> None:
    """Move the messages that each compaction preserved to after its summary, as Claude Code does on resume."""
    children: dict[str | None, list[Entry]] = {}
    for entry in entries.values() if compactions else ():
        children.setdefault(entry.parent, []).append(entry)
    for each in compactions:
        kept = dict.fromkeys(each.listed or _segment(entries, each))
        if not kept or each.anchor in kept or not all(id in entries for id in (*kept, each.anchor, each.boundary)):
            continue
        boundary = entries[each.boundary]
        if (first := entries[next(iter(kept))]).parent != each.anchor:
            boundary.parent = first.parent
        previous = each.anchor
        for id in kept:
            entries[id].parent, previous = previous, id
        for child in children.get(each.anchor, ()):
            if child.id not in kept and child.parent == each.anchor:
                child.parent = previous


def _segment(entries: Entries, preserved: Preserved) -> list[str]:
    ids = []
    for entry in ancestors(entries, preserved.tail):
        ids.append(entry.id)
        if entry.id == preserved.head:
            return ids[::-1]
    return []


def _by_time(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: (entry.saved and entry.saved.at) or 0.0)


class _Responses:
    """Each result of parallel calls follows its own call, so a walk along the links misses some of both."""

    def __init__(self, entries: Entries, tree: Tree) -> None:
        self._placed = tree.nodes
        self._members: dict[str, list[Entry]] = {}
        self._results: dict[str | None, list[Entry]] = {}
        self._answers: dict[str, list[Entry]] = {}
        for entry in entries.values():
            if entry.response is not None:
                self._members.setdefault(entry.response, []).append(entry)
            elif entry.answers:
                self._results.setdefault(entry.parent, []).append(entry)
                for call in entry.answers:
                    self._answers.setdefault(call, []).append(entry)

    def completed(self, chain: list[Entry]) -> Iterator[Entry]:
        """A chain, with what it missed of each response after that response's last line in it."""
        last = {entry.response: entry for entry in chain}
        seen, answered = set(chain), {call for entry in chain for call in entry.answers}

        def missed(found: Iterable[Entry]) -> list[Entry]:
            new = [entry for entry in found if entry not in seen and entry.id not in self._placed]
            seen.update(new)
            answered.update(call for entry in new for call in entry.answers)
            return new

        for entry in chain:
            yield entry
            if entry.response is not None and last[entry.response] is entry:
                members = self._members[entry.response]
                if len(members) == 1 and (
                    answered.issuperset(entry.calls) and len(self._results.get(entry.id, ())) < 2
                ):
                    continue
                results = missed(result for member in members for result in self._results.get(member.id, ()))
                for call in (call for member in members for call in member.calls if call not in answered):
                    results += missed(self._answers.get(call, [])[:1])
                if (siblings := missed(members)) or results:
                    yield from _by_time(siblings) + _by_time(results)


def fill(tree: Tree, entries: Entries) -> None:
    """Add every message to a tree. The present line ends in the last message that no other follows."""
    messages = [entry for entry in reversed(entries.values()) if entry.is_message]
    followed = {entry.parent for entry in messages}
    for above in [entry.id for entry in entries.values() if not entry.is_message and entry.id in followed]:
        while (parent := entries[above].parent) in entries and parent not in followed:
            followed.add(above := parent)
    ends = [entry for entry in messages if entry.id not in followed]
    responses = None
    # Only a cycle leaves a message that is followed and yet on no line.
    for end in ends + messages:
        if len(tree.nodes) == len(entries):
            break
        if end.id in tree.nodes:
            continue
        chain, node = [], None
        for entry in ancestors(entries, end.id):
            if (node := tree.nodes.get(entry.id)) is not None:
                break
            chain.append(entry)
        line: Iterable[Entry] = reversed(chain)
        if sum(entry.is_message for entry in chain) < len(messages):
            responses = responses or _Responses(entries, tree)
            line = responses.completed(chain[::-1])
        for entry in line:
            node = tree.add(Node(entry.id, node, entry.saved, entry.compacts, entry.summary, entry.may_title))
        tree.leaf = tree.leaf or node
