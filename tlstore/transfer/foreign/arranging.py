"""Giving a session the shape of a `Tree`: its present line as the transcript, its compactions and its other lines.

Only what differs is written. A stored message is moved as it is, with its notes, so a scrub or an edit holds.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from tlstore.errors import Conflict
from tlstore.model.control import ARCHIVES, ArchiveEvent
from tlstore.model.message import Encoded, Message, encode_message, shared_body
from tlstore.model.transcript import position_in
from tlstore.storage.tables import fields, messages, set_aside
from tlstore.storage.tables.keys import MAX_POSITION
from tlstore.transaction import rewinding
from tlstore.transaction.session import SessionTx
from tlstore.transcript.branches import as_rewind
from tlstore.transfer.foreign.tree import Node, Tree
from tlstore.transfer.spool import BATCH_BYTES, CHUNK_BYTES, ITEM_OVERHEAD

# Each step yields about how many bytes it wrote.
Steps = Iterator[int]


class Marks(NamedTuple):
    """A line's archive events, the highest number that it uses, and by id the numbers that its messages have."""

    events: set_aside.Archives
    last_number: int
    archived: dict[str, int]
    summaries: dict[str, int]


def batches(nodes: Sequence[Node]) -> Iterator[tuple[Sequence[Node], int]]:
    """Runs of messages that are small enough to hold in memory, each with about how many bytes it writes."""
    start = size = 0
    for end, node in enumerate(nodes, 1):
        size += ITEM_OVERHEAD + (node.saved.size if node.saved else 0)
        if size > CHUNK_BYTES:
            yield nodes[start:end], size
            start, size = end, 0
    if size:
        yield nodes[start:], size


def _id(node: Node | None) -> str | None:
    return None if node is None else node.id


class Arrangement:
    """The difference between a tree and the stored session, if there is one.

    Set `session` in each transaction that takes some `steps`, and commit only while `can_commit`.
    """

    session: SessionTx

    def __init__(self, tree: Tree, stored: SessionTx | None) -> None:
        self._tree = tree
        self._transcript = {} if stored is None else messages.outline(stored.tx, stored.header)
        self._stored_lines = {} if stored is None else set_aside.outline(stored.tx, stored.header)
        self._aside = {id: line for line, ids in self._stored_lines.items() for id in ids}
        gone = set() if stored is None else messages.tombstones(stored.tx, stored.header)
        present, *self._others = tree.lines(gone - self._aside.keys() - self._transcript.keys())
        # The garbage collector passes over a tuple or a dict of such items, but would walk a list or a set.
        self.present = tuple(present)
        # What `steps` looks at of the present line.
        self._to_visit = self.present
        self._wanted = {node.id: None for line in (present, *self._others) for node in line} if stored else {}
        self._staying, self._forks = self._in_order() if self._transcript else {}, self._find_forks()
        staying = (node for node in reversed(self.present) if node.id in self._staying)
        self._last_staying = next(staying) if self._staying else None
        self._leaving = [id for id in self._transcript if id in self._wanted and id not in self._staying]
        # Messages that have left one place and not yet reached the next.
        self._moving: dict[str, Message] = {}
        # The number of each archive event, by the first message after it.
        self._events: dict[str | None, int] = {}
        self.has_new = not stored or any(id not in self._transcript and id not in self._aside for id in self._wanted)
        self.added = 0

    @property
    def can_commit(self) -> bool:
        return not self._moving

    def _in_order(self) -> dict[str, None]:
        """The messages of the present line that are in the transcript as they should be."""
        places, last, found = {id: place for place, id in enumerate(self._transcript)}, -1, dict[str, None]()
        for node in self.present:
            if places.get(node.id, -1) > last and self._transcript[node.id] == node.summary:
                last = places[node.id]
                found[node.id] = None
        return found

    def require_no_loss(self, *, is_whole: bool) -> None:
        """Raise `Conflict` if the transcript has messages of its own, unless they were added to a `whole` import
        and the source has only grown."""
        if not (own := [id for id in self._transcript if id not in self._tree.nodes]):
            return
        new = [node for node in self.present if node.id not in self._staying]
        has_only_grown = not self._leaving and not any(node.compacts or node.id in self._aside for node in new)
        if not has_only_grown or self._tree.partial or not (is_whole or all(map(position_in, own))):
            raise Conflict(
                f"the store's copy has messages that this file lacks, such as {own[0]!r}, and was kept; "
                "delete that copy to import this one"
            )

    def hand_over_present(self) -> Marks:
        """Leave the present line of a new session to the caller, who stores it with these marks before any `steps`."""
        marked, has_compacted = [node for node in self.present if node.compacts or node.summary], False
        for node in marked:
            if node.compacts or not has_compacted:
                self._events[node.id] = len(self._events) + 1
            has_compacted = has_compacted or node.compacts
        archived, events = self._archives_of(self.present) if has_compacted else ({}, [])
        self._to_visit = tuple([node for node in self.present if node.compacts or node in self._forks])
        self._staying = {node.id: None for node in self._to_visit}
        self.added = len(self.present)
        return Marks(events, len(self._events), archived, self._summary_marks(marked, None))

    def steps(self) -> Steps:
        yield from self._undo_archives()
        stored = fields.items(self.session.tx, self.session.header, ARCHIVES).values()
        self._events = {event.summary_id: event.number for event in (ArchiveEvent(**each) for each in stored)}
        self._events.pop(None, None)
        forks = self._forks
        last_staying = self._last_staying
        waiting, at_end, window = list[Node](), last_staying is None, None
        # Undone turns leave the transcript before what replaced them enters it.
        yield from self._set_aside(forks.get(None, []))
        for count, node in enumerate(self._to_visit, 1):
            if is_round := not count % 1000:
                yield 100 * ITEM_OVERHEAD
            if node.id not in self._staying:
                waiting.append(node)
            if is_round or node.compacts or node in forks or (waiting and node.id in self._staying):
                yield from self._place(waiting, window, at_end)
                waiting = []
                if node.compacts:
                    window = node
                    yield from self._archive(node.parent, node)
                yield from self._set_aside(forks.get(node, []))
            at_end = at_end or node is last_staying
        yield from self._place(waiting, window, at_end)
        if (leaf := self._tree.leaf) is not None and leaf.saved is None and leaf.compacts:
            yield from self._archive(leaf.parent, None)

    def _find_forks(self) -> dict[Node | None, list[list[Node]]]:
        """The other lines, by the message of the present line that they descend from."""
        forks: dict[Node | None, list[list[Node]]] = {}
        roots: dict[Node | None, Node | None] = {}
        for line in self._others:
            root = roots.get(line[0].parent, line[0].parent)
            roots |= dict.fromkeys(line, root)
            forks.setdefault(root, []).append(line)
        return forks

    def _position(self, id: str | None) -> int:
        return 0 if id is None else messages.position_of(self.session.tx, self.session.header, id)[0] or 0

    def _number(self, first: Node | None) -> int:
        """The number of the archive event that comes just before a message, or at the end."""
        if _id(first) not in self._events:
            self.session.update(context_epoch=self.session.header.context_epoch + 1)
            self._events[_id(first)] = self.session.header.context_epoch
        return self._events[_id(first)]

    def _event(self, last: Node, first: Node | None) -> ArchiveEvent:
        dated = (first or last).saved
        return ArchiveEvent(self._number(first), last.id, _id(first), self._tree.dated(dated.at if dated else None))

    def _undo_archives(self) -> Steps:
        if self._leaving:
            cut = self._position(self._leaving[0])
            events = rewinding.archives_ending_from(self.session.tx, self.session.header, cut)
            while events:
                self.session.update(context_epoch=self.session.header.context_epoch + 1)
                with self.session.edit() as edit:
                    rewinding.unarchive_some(edit, events)
                yield BATCH_BYTES // 4

    def _archive(self, last: Node | None, first: Node | None) -> Steps:
        """Archive what is still active before `first`, which follows `last`."""
        if last is None:
            return
        end = MAX_POSITION if first is None else self._position(first.id)
        while messages.between(self.session.tx, self.session.header, before=end, limit=1, active=True):
            event = self._event(last, first)
            self.session.set_field(ARCHIVES, str(event.number), event._asdict())
            with self.session.edit() as edit:
                moved = edit.archive_before(end, event.number, rewinding.STEP)
            yield moved * 4 * ITEM_OVERHEAD

    def _summary_marks(self, nodes: Sequence[Node], window: Node | None) -> dict[str, int]:
        marks = {}
        for node in nodes:
            window = node if node.compacts else window
            if node.summary:
                marks[node.id] = self._number(window or node)
        return marks

    def _place(self, nodes: list[Node], window: Node | None, at_end: bool) -> Steps:
        """Put a run of messages into the transcript. Only the last may compact, and `window` last did."""
        for batch, size in batches(nodes):
            entries = self._fetch(batch, {}, self._summary_marks(batch, window))
            if not at_end:
                self.session.update(context_epoch=self.session.header.context_epoch + 1)
            with self.session.edit() as edit:
                if at_end:
                    edit.append(entries)
                else:
                    edit.insert(self._position(_id(batch[0].parent)) + 1, entries, reattach=False)
            yield size

    def _set_aside(self, lines: list[list[Node]]) -> Steps:
        for line in lines:
            after, stored = _id(line[0].parent), self._aside.get(line[0].id)
            if stored and stored.after == after and self._stored_lines[stored] == [node.id for node in line]:
                continue
            archived, events = self._archives_of(line)
            marks, number = self._summary_marks(line, None), 0
            for batch, size in batches(line):
                moved = [entry.message for entry in self._fetch(batch, archived, marks) if entry.message]
                self.session.update(branched=1)
                with self.session.edit() as edit:
                    edit.leave_tombstones([node.id for node in batch])
                    number = set_aside.add(edit.tx, edit.header, after, moved, events, number)
                after, events = None, []
                yield 2 * size

    def _archives_of(self, line: Sequence[Node]) -> tuple[dict[str, int], set_aside.Archives]:
        """The event that covers each message of a line, and the events for a switch to it to redo."""
        marks: dict[str, int] = {}
        events: set_aside.Archives = []
        own = set(line)
        for node in line:
            if node.compacts and node.parent is not None:
                event, earlier = self._event(node.parent, node), []
                above: Node | None = node.parent
                while above is not None:
                    if above in own:
                        marks[above.id] = event.number
                    else:
                        earlier.append(above.id)
                    above = None if above.compacts else above.parent
                events.append((event._asdict(), earlier[::-1]))
        return marks, events

    def _fetch(self, nodes: Sequence[Node], archived: dict[str, int], summaries: dict[str, int]) -> list[Encoded]:
        """Messages with these marks, taken from wherever they are stored, or else from the file."""
        tree = self._tree
        if leaving := [node.id for node in nodes if node.id in self._transcript]:
            as_rewind(self.session, lambda: self._take_from_transcript(leaving))
        rows = []
        for node in nodes:
            assert node.saved is not None
            if node.id in self._aside:
                self._take_line(self._aside[node.id])
            if (stored := self._moving.pop(node.id, None)) is None:
                raw, at = tree.bodies.read(node.saved), tree.dated(node.saved.at)
                self.added += 1
            else:
                raw, at = encode_message(stored, "message", None).raw, stored.created_at
            rows.append((0, raw, summaries.get(node.id, 0), archived.get(node.id, 0), 0, node.id, at, None))
        found = messages.from_rows(self.session.header, rows)
        return [Encoded(message, shared_body(message), row[1]) for message, row in zip(found, rows, strict=True)]

    def _take_from_transcript(self, ids: list[str]) -> None:
        tx, header = self.session.tx, self.session.header
        taken = [message for id in ids if (message := messages.find(tx, header, id))]
        with self.session.edit() as edit:
            for message in taken:
                if not messages.is_sound(tx, header, message.position):
                    raise Conflict(f"its stored message {message.id!r} is damaged; run `tlstore check`")
                edit.take_out(message)
                self._moving[message.id] = message
        rewinding.clear_holds(tx, header, MAX_POSITION, rewinding.calls_in(header, taken))

    def _take_line(self, line: set_aside.Line) -> None:
        """Take a stored line apart. What the tree does not have of it stays aside, after the same message."""
        tx, header, after = self.session.tx, self.session.header, line.after
        set_aside.require_sound(tx, header, line)
        taken = set_aside.between(tx, header, line)
        set_aside.remove(tx, header, line)
        for is_wanted, group in groupby(taken, lambda message: message.id in self._wanted):
            run = list(group)
            if is_wanted:
                self._moving |= {message.id: message for message in run}
            else:
                set_aside.add(tx, header, after, run, [])
            after = run[-1].id
        for message in taken:
            del self._aside[message.id]
