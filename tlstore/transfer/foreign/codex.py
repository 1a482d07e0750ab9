"""Codex rollouts. A thread can have several files, and a fork's file can continue another thread's."""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from tlstore.errors import InvalidInput
from tlstore.model.codec import digest
from tlstore.model.dialects.base import field
from tlstore.model.limits import check_id
from tlstore.model.untracked import Untracked
from tlstore.transfer._lines import Lines
from tlstore.transfer.foreign._fields import moment, text_in
from tlstore.transfer.foreign.codex_history import History
from tlstore.transfer.foreign.storing import FORKED_FROM, store
from tlstore.transfer.foreign.tree import Bodies, Node, Tree, spent
from tlstore.transfer.job import Job
from tlstore.transfer.scanning import open_lines, parse_object

_Entries = Iterable[tuple[int, dict[str, Any] | InvalidInput]]


def recognises(entry: dict[str, Any]) -> bool:
    kinds = ("session_meta", "response_item", "event_msg", "turn_context")
    return entry.get("type") in kinds and isinstance(entry.get("payload"), dict)


class _Rollout(NamedTuple):
    """`line` is that of its `session_meta`. It continues the rollout `base`, from before the ordinal `base_end`."""

    path: str
    line: int
    id: str
    thread: str
    started_at: float
    base: str | None
    base_end: int


class _State(Untracked):
    """Where a replay stood after the line with an ordinal. `total` is the thread's running usage."""

    ordinal: int
    tip: Node | None = None
    prompt: str = ""
    total: object = None


def _entries(lines: Lines, first: int = 0) -> _Entries:
    for piece in lines:
        if lines.number >= first:
            try:
                yield lines.number, parse_object(lines.whole(piece))
            except InvalidInput as error:
                yield lines.number, error


def _describe(path: str, line: int, entry: dict[str, Any]) -> _Rollout:
    if entry["type"] != "session_meta":
        raise InvalidInput(f"no session_meta line before line {line} says which session this Codex rollout belongs to")
    meta = entry["payload"]
    thread, base = check_id(text_in(meta, "id") or ""), meta.get("history_base")
    # The file of a reverted thread is named THREAD_ROLLOUT, and others refer to it by the second id.
    id = os.path.basename(path).partition(f"{thread}_")[2].partition(".")[0] or thread
    if id == thread == text_in(base, "thread_id"):
        id = path
    end, started_at = field(base, "end_ordinal_exclusive"), moment(meta.get("timestamp") or entry.get("timestamp"))
    if base is not None and not (text_in(base, "thread_id") and type(end) is int):
        raise InvalidInput(f"line {line}: history_base needs a thread_id and an end_ordinal_exclusive")
    return _Rollout(path, line, id, thread, started_at or 0.0, text_in(base, "thread_id"), end or 0)


class Rollouts:
    """The rollouts of one import. Each file is noted as it is found, and read with its thread by `finish`."""

    def __init__(self, job: Job, advance: Callable[[int], object]) -> None:
        self.job, self.advance = job, advance
        self.by_id: dict[str, _Rollout] = {}
        self.paths: set[str] = set()
        self._threads: dict[str, list[_Rollout]] = {}

    def add(self, entry: dict[str, Any], lines: Lines) -> None:
        """Note the file being read, given its first entry. A pipe cannot wait, and is read now."""
        rollout = _describe(self.job.path, lines.number, entry)
        if rollout.path != "-" and os.path.isfile(rollout.path):
            self.by_id[rollout.id] = rollout
            self.paths.add(rollout.path)
            self._threads.setdefault(rollout.thread, []).append(rollout)
        else:
            with Bodies(self.job.access) as bodies:
                thread = _Thread(self, bodies, rollout.thread)
                thread.read(rollout, chain([(rollout.line, entry)], _entries(lines)))
                thread.store(rollout)

    def finish(self) -> None:
        """Import the threads, oldest first, so that a fork comes after the thread that spent what they share."""
        for rollouts in self._threads.values():
            rollouts.sort(key=lambda each: (each.started_at, each.base is not None))
        for rollouts in sorted(self._threads.values(), key=lambda each: each[0].started_at):
            with Bodies(self.job.access) as bodies:
                thread = _Thread(self, bodies, rollouts[0].thread)
                for rollout in rollouts:
                    thread.read(rollout)
                thread.store(rollouts[0])


class _Thread:
    """Each `response_item` is a message. The events that repeat them for the screen are left out."""

    def __init__(self, rollouts: Rollouts, bodies: Bodies, id: str) -> None:
        self._rollouts, self._job = rollouts, rollouts.job
        self._tree = Tree(self._job.access, bodies, "codex", id)
        self._history = History(self._tree)
        # Of each rollout, the ordinal that it was read up to if not to its end, and its states.
        self._replayed: dict[_Rollout, tuple[int | None, list[_State]]] = {}
        self._latest: tuple[float, bool, int] | None = None
        self._total: object = None
        self._last_info: object = None
        self._started_at: float | None = None

    def read(self, rollout: _Rollout, entries: _Entries | None = None) -> None:
        """Replay one of the thread's own rollouts, after those that it continues. The newest has the present line."""
        lineage: dict[_Rollout, int | None] = {rollout: None}
        while (last := next(reversed(lineage))).base is not None:
            base = self._rollouts.by_id.get(last.base)
            if base is None or base in lineage:
                self._tree.partial = True
                reason = f"its earlier history is in the Codex rollout {last.base!r}; import both files in one command"
                self._job.leave_out(rollout.line, reason, path=rollout.path)
                break
            lineage[base] = None if base.thread == self._tree.id else last.base_end
            if base in self._replayed and self._replayed[base][0] is None:
                break
        states: list[_State] = []
        for each, end in reversed(lineage.items()):
            if each not in self._replayed or self._replayed[each][0] != end:
                count = bisect_left(states, each.base_end, key=lambda state: state.ordinal)
                start = states[count - 1] if count else _State(-1)
                source = entries if entries is not None and each is rollout else self._reread(each)
                self._replayed[each] = end, self._replay(each, source, start, end)
            states = self._replayed[each][1]
        newness = rollout.started_at, rollout.base is not None, len(states)
        if self._latest is None or newness >= self._latest:
            self._latest, self._tree.leaf = newness, states[-1].tip

    def _reread(self, rollout: _Rollout) -> Iterator[tuple[int, dict[str, Any] | InvalidInput]]:
        advance = self._rollouts.advance if rollout.thread == self._tree.id else lambda _: None
        try:
            with open_lines(rollout.path, advance) as lines:
                yield from _entries(lines, rollout.line)
        except InvalidInput as error:
            yield 0, error

    def _replay(self, rollout: _Rollout, entries: _Entries, start: _State, end: int | None) -> list[_State]:
        """Returns the state after each line that changed it. Lines of another thread are reported with that thread."""
        history, is_own, states = self._history, end is None, [_State(-1, start.tip, start.prompt, start.total)]
        history.start(start.tip, start.prompt)
        self._last_info = None
        self._job.path, self._total, ordinal = rollout.path, start.total, rollout.base_end - 1
        for line, entry in entries:
            ordinal = given if type(given := isinstance(entry, dict) and entry.get("ordinal")) is int else ordinal + 1
            if end is not None and ordinal >= end:
                break
            try:
                if isinstance(entry, InvalidInput):
                    raise entry
                if entry.get("type") == "session_meta" and self._is_another_rollout(entry):
                    self._job.leave_out(line, "another rollout starts here, and was not read; give each its own file")
                    break
                if not self._feed(entry, is_own) and is_own:
                    self._job.leave_out(line, f"{entry['type']:.40} entry", harmless=True)
            except InvalidInput as error:
                if is_own:
                    self._job.leave_out(line or None, error)
            if history.tip is not states[-1].tip or self._total is not states[-1].total:
                states.append(_State(ordinal, history.tip, history.prompt, self._total))
        if end is not None and ordinal < end - 1:
            self._job.leave_out(None, f"it ends before the history that {self._tree.id!r} inherits does")
        return states

    def _is_another_rollout(self, entry: dict[str, Any]) -> bool:
        """A fork repeats the `session_meta` of its parent, but only ahead of its messages or having named it."""
        if self._started_at is None or FORKED_FROM in self._tree.metadata:
            return False
        return self._history.tip is not None and text_in(entry.get("payload"), "id") != self._tree.id

    def _feed(self, entry: dict[str, Any], is_own: bool) -> bool:
        """Returns False for bookkeeping."""
        kind, payload, timestamp = text_in(entry, "type"), entry.get("payload"), text_in(entry, "timestamp")
        if kind is None or not isinstance(payload, dict):
            raise InvalidInput("not a Codex entry: it needs a type and a payload")
        if kind == "response_item" and payload.get("type") != "ghost_snapshot":
            self._history.add(timestamp, payload)
        elif kind == "compacted":
            self._history.compact(timestamp, payload)
        elif kind == "turn_context":
            self._tree.used(text_in(payload, "model"))
        elif kind == "session_meta":
            if is_own:
                self._meet(payload, moment(payload.get("timestamp")) or moment(timestamp))
        elif payload.get("type") == "thread_rolled_back":
            if type(count := payload.get("num_turns")) is not int:
                raise InvalidInput("the rollback does not say how many turns it undid")
            self._history.roll_back(count)
            self._tree.saw(moment(timestamp))
        elif isinstance(info := payload.get("info"), dict) and isinstance(info.get("last_token_usage"), dict):
            self._count(info, moment(timestamp), is_own)
        elif kind == "inter_agent_communication":
            raise InvalidInput("a message from another agent, in a form that is not imported")
        else:
            return False
        return True

    def _meet(self, meta: dict[str, Any], at: float | None) -> None:
        tree = self._tree
        if (id := text_in(meta, "id")) != tree.id:
            tree.note(FORKED_FROM, id)
            return
        self._started_at = self._started_at or at or 0.0
        tree.saw(at)
        tree.note("cwd", text_in(meta, "cwd"))
        tree.note("instructions", text_in(meta.get("base_instructions"), "text") or text_in(meta, "instructions"))
        tree.note(FORKED_FROM, text_in(meta, "forked_from_id"))

    def _count(self, info: dict[str, Any], at: float | None, is_own: bool) -> None:
        """The event is repeated while nothing is spent, with the same total. It also carries estimates of size."""
        tree, last, total = self._tree, info["last_token_usage"], info.get("total_token_usage", info)
        is_estimate = last.get("input_tokens") == last.get("output_tokens") == 0
        if is_own and info != self._last_info:
            self._last_info = info
            key = digest(info).hex()
            tree.not_spent[key] = None  # As 0.1.0 counted it.
            if total != self._total and not is_estimate:
                model = tree.models[-1] if tree.models else None
                tree.usage.setdefault(key + self._history.prompt[:16], spent(tree.access, model, last, at))
        self._total = total

    def store(self, first: _Rollout) -> None:
        self._job.path, tree = first.path, self._tree
        tree.started_at = self._started_at or tree.started_at
        tree.not_spent = {key: None for key in tree.not_spent if key not in tree.usage}
        del self._replayed, self._history  # Freed before the write lock is taken.
        store(self._job, tree, first.line)
