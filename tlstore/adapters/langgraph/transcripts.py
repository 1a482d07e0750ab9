"""What a `TranscriptChannel` stores, by the rules on LangGraph's `_TranscriptWrite`.

A transcript's record lists all its entries, those from before a fork too. Folding makes that short.
"""

from typing import Any, NamedTuple

from langgraph.checkpoint.base import TranscriptConflictError
from langgraph.checkpoint.serde.types import _Transcript, _TranscriptEntry, _TranscriptRef, _TranscriptWrite

from tlstore.adapters.langgraph.encoding import Matched
from tlstore.adapters.langgraph.frames import TRANSCRIPTS, Frame, key_of
from tlstore.adapters.langgraph.pool import InternPool
from tlstore.errors import InvalidInput


class TranscriptError(InvalidInput, ValueError):
    """A broken rule of transcripts, for which LangGraph expects a `ValueError`."""


class Stored(NamedTuple):
    """A transcript. `ids` has, by seq, the message ids that are not their value's own `id`."""

    fork: list[Any] | None
    numbers: list[int]
    ids: dict[str, str]

    def through(self, head: int) -> "Stored":
        return Stored(self.fork, self.numbers[:head], {seq: id for seq, id in self.ids.items() if int(seq) <= head})


def load(pool: InternPool, ns: str, id: str) -> Stored | None:
    frame = pool.frames.get(TRANSCRIPTS, key_of(ns, id))
    return None if frame is None else Stored(frame.outline[0], pool.unfold(frame.outline[1]), frame.outline[2])


def save(pool: InternPool, ns: str, id: str, stored: Stored) -> list[int]:
    """Store a transcript, and return its folded numbers."""
    folded = pool.fold(stored.numbers)
    pool.frames.put(TRANSCRIPTS, key_of(ns, id), Frame([stored.fork, folded, stored.ids], []))
    return folded


def read(pool: InternPool | None, ns: str, ref: _TranscriptRef) -> _Transcript:
    stored = (pool and load(pool, ns, ref.transcript_id)) or Stored(None, [], {})
    values = [] if pool is None else pool.values(stored.numbers[: ref.head])
    if len(values) != ref.head:
        raise TranscriptError(
            f"transcript {ref.transcript_id} has {len(values)} of the {ref.head} entries asked for; "
            "if its session was rewound, resume from an earlier checkpoint"
        )
    entries = [_TranscriptEntry(seq, stored.ids.get(str(seq)) or v.id, v) for seq, v in enumerate(values, 1)]
    shared = stored.fork[1] if stored.fork else 0
    return _Transcript(ref.transcript_id, entries, len(stored.numbers) > max(ref.head, shared))


def writes_in(values: dict[str, Any]) -> dict[str, _TranscriptWrite]:
    """The transcript writes among a checkpoint's values. A bare pointer is a write with no entries."""
    writes = {
        channel: _TranscriptWrite(value[0], value[1], value[1]) if isinstance(value, _TranscriptRef) else value
        for channel, value in values.items()
        if isinstance(value, _TranscriptWrite | _TranscriptRef)
    }
    for write in writes.values():
        if not all(isinstance(entry.message_id, str) and entry.message_id for entry in write.entries):
            raise _broken(write, "every entry needs a non-empty message_id")
    return writes


def _broken(write: _TranscriptWrite, rule: str) -> TranscriptError:
    return TranscriptError(f"transcript {write.transcript_id}: {rule}")


def check_replay(pool: InternPool, ns: str, writes: dict[str, _TranscriptWrite], nodes: dict[str, Any]) -> None:
    """Check that a repeated put agrees with the stored checkpoint, whose values are `nodes`."""
    for channel, write in writes.items():
        if nodes.get(channel) != ["transcript", write.transcript_id, write.head]:
            raise _broken(write, f"a repeated checkpoint cannot move the pointer of {channel!r}")
        stored = load(pool, ns, write.transcript_id)
        assert stored is not None
        own = read(pool, ns, _TranscriptRef(write.transcript_id, len(stored.numbers))).entries
        ids = {entry.seq: entry.message_id for entry in own[stored.fork[1] if stored.fork else 0 :]}
        if any(ids.get(entry.seq) != entry.message_id for entry in write.entries):
            raise TranscriptConflictError(f"transcript {write.transcript_id}: a repeated checkpoint has other entries")


def apply(
    pool: InternPool, ns: str, writes: dict[str, _TranscriptWrite], parent: dict[str, Any], changed: dict[str, Matched]
) -> None:
    """Check and store a new checkpoint's writes, given its parent's values and the entries of each changed channel."""
    heads = {node[1]: node[2] for name in writes if (node := parent.get(name)) and node[0] == "transcript"}
    starts: dict[str, Stored] = {}
    for channel, write in writes.items():
        if write.transcript_id in starts:
            raise _broken(write, "one put can write it only once")
        starts[write.transcript_id] = _start(pool, ns, write, heads, channel in changed)
    for channel, write in writes.items():
        fork, numbers, ids = starts[write.transcript_id]
        if channel in changed:
            added = pool.number_all(changed[channel], numbers)
            for entry, value in zip(write.entries, pool.values(added), strict=True):
                if getattr(value, "id", None) != entry.message_id:
                    ids[str(entry.seq)] = entry.message_id
            save(pool, ns, write.transcript_id, Stored(fork, numbers + added, ids))


def _start(pool: InternPool, ns: str, write: _TranscriptWrite, heads: dict[str, int], changed: bool) -> Stored:
    """The transcript that a valid write adds to."""
    if (write.parent_transcript_id is None) != (write.fork_seq is None):
        raise _broken(write, "give both parent_transcript_id and fork_seq, or neither")
    fork = None if write.fork_seq is None else [write.parent_transcript_id, write.fork_seq]
    stored = load(pool, ns, write.transcript_id)
    if stored is not None and fork not in (None, stored.fork):
        raise _broken(write, "it was not forked there")
    if not changed:
        if stored is None or write.entries or write.base != write.head or not 0 <= write.head <= len(stored.numbers):
            raise _broken(write, "a channel with no new version can only point at stored entries")
        return stored
    if stored is not None:
        base = heads.get(write.transcript_id)
    elif write.parent_transcript_id is None or write.fork_seq is None:
        base, stored = 0, Stored(None, [], {})
    else:
        base, source = write.fork_seq, load(pool, ns, write.parent_transcript_id)
        if source is None or not 0 <= base <= heads.get(write.parent_transcript_id, -1):
            raise _broken(write, "the parent checkpoint does not hold the entries that it forks from")
        stored = source.through(base)._replace(fork=fork)
    if write.base != base:
        raise _broken(write, f"its base is {write.base}, but the parent checkpoint leaves it at {base}")
    if write.head < write.base or [entry.seq for entry in write.entries] != [*range(write.base + 1, write.head + 1)]:
        raise _broken(write, f"its entries must run from {write.base + 1} to {write.head}")
    if write.entries and len(stored.numbers) > write.base:
        raise TranscriptConflictError(f"transcript {write.transcript_id} already has an entry {write.base + 1}")
    return stored
