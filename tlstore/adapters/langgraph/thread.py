"""One thread's checkpoints and pending writes, inside one transaction.

A checkpoint's outline is {"parent", "values": nodes by channel, "metadata": node, "fields": the rest}. A task's
writes are one record, of [task path, index, channel, node, number of blobs] each. An imported checkpoint that
could not be opened is "whole": its fields are all of it, values included.
"""

from collections.abc import Iterable, Iterator, Sequence, Set
from itertools import islice
from typing import Any, NamedTuple, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    PendingWrite,
)
from langgraph.checkpoint.serde.types import _TranscriptRef

from tlstore.adapters.langgraph import conversation, transcripts
from tlstore.adapters.langgraph.encoding import Encoder, EntryCache
from tlstore.adapters.langgraph.frames import ANCESTORS, CHECKPOINTS, WRITES, Blob, Frame, key_of
from tlstore.adapters.langgraph.pool import InternPool
from tlstore.adapters.langgraph.values import Draft, Node, decode, encode, encode_channel, references

# The fields of a checkpoint that hold nothing of the user's.
_BOOKKEEPING = {"v", "ts", "channel_versions", "versions_seen", "updated_channels"}


class Write(NamedTuple):
    """A stored pending write. Writes sort in the order that a graph applies them."""

    path: str
    task: str
    place: int
    channel: str
    node: Node
    blobs: list[Blob]


def _writes_in(frame: Frame, task: str) -> Iterator[Write]:
    blobs = iter(frame.blobs)
    for path, place, channel, node, count in frame.outline:
        yield Write(path, task, place, channel, node, list(islice(blobs, count)))


def config_of(thread_id: str, ns: str, id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": id}}


def nodes_of(checkpoint: Frame) -> list[Node]:
    outline = checkpoint.outline
    fields = [outline["fields"]] if type(outline["fields"]) is list else []
    return [*outline["values"].values(), outline["metadata"], *fields]


def _matches(metadata: Any, key: str, wanted: object) -> bool:
    """As in `SqliteSaver`, a dotted key is a path, a missing value is None, and a value such as a UUID is its text."""
    found = metadata
    for part in [key] if key in metadata else key.split("."):
        found = found.get(part) if isinstance(found, dict) else None
    is_json = wanted is None or isinstance(wanted, str | int | float | dict | list)
    return bool(found == wanted or (not is_json and found == str(wanted)))


class NewCheckpoint:
    """A checkpoint, serialized before the lock is taken."""

    def __init__(
        self, encoder: Encoder, cache: EntryCache, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> None:
        fields: dict[str, Any] = dict(checkpoint)
        self.id, values = fields.pop("id"), dict(fields.pop("channel_values"))
        self.transcripts = transcripts.writes_in(values)
        self.entries = {
            name: encoder.match(EntryCache(encoder.serde), [entry.value for entry in write.entries])
            for name, write in self.transcripts.items()
        }
        values.update(
            {name: _TranscriptRef(write.transcript_id, write.head) for name, write in self.transcripts.items()}
        )
        self._values = {name: encode_channel(encoder, cache, value, name) for name, value in values.items()}
        self._metadata = encode(encoder, cache, metadata)
        plain = encoder.readable and not any(fields[name] for name in fields.keys() - _BOOKKEEPING)
        self._fields = fields if plain else encode(encoder, cache, fields)

    def frame(self, pool: InternPool, parent: str | None) -> Frame:
        blobs: list[Blob] = []
        outline = {
            "parent": parent,
            "values": {name: draft(pool, blobs) for name, draft in self._values.items()},
            "metadata": self._metadata(pool, blobs),
            "fields": self._fields(pool, blobs) if callable(self._fields) else self._fields,
        }
        return Frame(outline, blobs)


class Thread:
    def __init__(self, pool: InternPool) -> None:
        self.pool, self.frames = pool, pool.frames

    def latest(self, ns: str) -> str | None:
        prefix = key_of(ns, "")
        return next((key[len(prefix) :] for key in self.frames.keys(CHECKPOINTS, prefix, limit=1)), None)

    def _find(self, ns: str, id: str | None) -> Frame | None:
        """A checkpoint, even one that is kept only as an ancestor."""
        if not id:
            return None
        return self.frames.get(CHECKPOINTS, key_of(ns, id)) or self.frames.get(ANCESTORS, key_of(ns, id))

    def writes(self, ns: str, id: str) -> list[Write]:
        prefix = key_of(ns, id, "")
        tasks = self.frames.scan(WRITES, prefix)
        found = [write for key, frame in tasks.items() for write in _writes_in(frame, key[len(prefix) :])]
        return sorted(found, key=lambda write: write[:3])

    def _pending(self, write: Write) -> PendingWrite:
        return write.task, write.channel, decode(self.pool, write.blobs, write.node)

    def metadata(self, checkpoint: Frame) -> CheckpointMetadata:
        return cast(CheckpointMetadata, decode(self.pool, checkpoint.blobs, checkpoint.outline["metadata"]))

    def fields(self, checkpoint: Frame) -> dict[str, Any]:
        fields = checkpoint.outline["fields"]
        return cast(dict[str, Any], fields if type(fields) is dict else decode(self.pool, checkpoint.blobs, fields))

    def channels(self, checkpoint: Frame) -> Set[str]:
        """The names of the channels that have a value."""
        values = (
            self.fields(checkpoint)["channel_values"] if "whole" in checkpoint.outline else checkpoint.outline["values"]
        )
        return cast(Set[str], values.keys())

    def _value(self, checkpoint: Frame, channel: str) -> Any:
        if "whole" in checkpoint.outline:
            return self.fields(checkpoint)["channel_values"][channel]
        return decode(self.pool, checkpoint.blobs, checkpoint.outline["values"][channel])

    def get(self, ns: str, id: str | None, wanted: dict[str, Any] | None = None) -> CheckpointTuple | None:
        """A checkpoint, or the latest, if its metadata has the wanted values."""
        id = id or self.latest(ns)
        if id is None or (frame := self.frames.get(CHECKPOINTS, key_of(ns, id))) is None:
            return None
        metadata = self.metadata(frame)
        if wanted and not all(_matches(metadata, key, value) for key, value in wanted.items()):
            return None
        values = {name: decode(self.pool, frame.blobs, node) for name, node in frame.outline["values"].items()}
        thread_id, parent = self.frames.session.id, frame.outline["parent"]
        return CheckpointTuple(
            config_of(thread_id, ns, id),
            cast(Checkpoint, {"channel_values": values, **self.fields(frame), "id": id}),
            metadata,
            config_of(thread_id, ns, parent) if parent else None,
            [self._pending(write) for write in self.writes(ns, id)],
        )

    def _catch_up(self, ns: str, id: str | None, child: str | None = None) -> None:
        """Load the entries that a write after this checkpoint is likely to repeat. A child's writes may precede it."""
        pool = self.pool
        if pool.is_behind:
            nodes = [write.node for owner in (id, child) if owner for write in self.writes(ns, owner)]
            if (frame := self._find(ns, id)) is not None:
                nodes += nodes_of(frame)
            pool.entries(pool.unfold({*pool.state["shown"], *(n for node in nodes for n in references(node))}))

    def put(self, ns: str, parent: str | None, checkpoint: NewCheckpoint, changed: set[str]) -> None:
        pool, id = self.pool, checkpoint.id
        self._catch_up(ns, parent, id)
        if writes := checkpoint.transcripts:
            if (stored := self._find(ns, id)) is not None:
                transcripts.check_replay(pool, ns, writes, stored.outline["values"])
            else:
                before = self._find(ns, parent)
                entries = {channel: checkpoint.entries[channel] for channel in changed & writes.keys()}
                transcripts.apply(pool, ns, writes, before.outline["values"] if before else {}, entries)
        frame = checkpoint.frame(pool, parent)
        if not ns and id >= pool.state["latest"]:
            self.show(id, frame)
        self.frames.put(CHECKPOINTS, key_of(ns, id), frame)

    def put_writes(
        self, ns: str, id: str, task: str, path: str, writes: Iterable[tuple[int, tuple[str, Draft]]]
    ) -> None:
        """Store a task's writes, each given as (index, (channel, value))."""
        self._catch_up(ns, id)
        key = key_of(ns, id, task)
        places = {write.place: write for write in _writes_in(self.frames.get(WRITES, key) or Frame([], []), task)}
        for index, (channel, draft) in writes:
            place = WRITES_IDX_MAP.get(channel, index)
            if place < 0 or place not in places:
                blobs: list[Blob] = []
                places[place] = Write(path, task, place, channel, draft(self.pool, blobs), blobs)
        outline = [[w.path, w.place, w.channel, w.node, len(w.blobs)] for w in places.values()]
        self.frames.put(WRITES, key, Frame(outline, [blob for write in places.values() for blob in write.blobs]))

    def ancestors(self, ns: str, checkpoint: Frame) -> Iterator[tuple[str, Frame]]:
        """The chain of parents, nearest first."""
        seen = set()
        while (id := checkpoint.outline["parent"]) not in seen and (parent := self._find(ns, id)) is not None:
            seen.add(id)
            yield id, parent
            checkpoint = parent

    def delta_history(self, ns: str, id: str | None, channels: Sequence[str]) -> dict[str, DeltaChannelHistory]:
        histories = {channel: DeltaChannelHistory(writes=[]) for channel in channels}
        target, unseeded = self._find(ns, id or self.latest(ns)), set(channels)
        for ancestor, frame in self.ancestors(ns, target) if target and unseeded else ():
            for write in reversed(self.writes(ns, ancestor)):
                if write.channel in unseeded:
                    histories[write.channel]["writes"].append(self._pending(write))
            for channel in unseeded & self.channels(frame):
                histories[channel]["seed"] = self._value(frame, channel)
                unseeded.remove(channel)
            if not unseeded:
                break
        for history in histories.values():
            history["writes"].reverse()
        return histories

    def show(self, id: str, checkpoint: Frame | None) -> None:
        """Make the conversation at a checkpoint of the root graph the session's transcript."""
        numbers = [] if checkpoint is None else self._conversation(checkpoint)
        conversation.show(self.pool, numbers)
        self.pool.state["latest"] = id

    def _conversation(self, checkpoint: Frame) -> list[int]:
        values = checkpoint.outline["values"]
        if "whole" in checkpoint.outline:
            return []
        if "messages" in values:
            return self._numbers(values["messages"])
        if self.pool.encoder.readable and "messages" in self.fields(checkpoint)["channel_versions"]:
            return self._replayed(checkpoint)
        lists = (self._numbers(node) for name, node in values.items() if name != "__start__" and node[0] != "entry")
        return next(filter(None, lists), [])

    def _numbers(self, node: Node) -> list[int]:
        if node[0] == "snapshot":
            return self._numbers(node[1])
        if node[0] == "transcript":
            stored = transcripts.load(self.pool, "", node[1])
            return stored.numbers[: node[2]] if stored else []
        return self.pool.unfold(node[1]) if node[0] in ("messages", "entry") else []

    def _replayed(self, checkpoint: Frame) -> list[int]:
        """The conversation in a DeltaChannel called `messages`."""
        pool, seed, steps = self.pool, [], []
        for id, frame in self.ancestors("", checkpoint):
            steps.append([n for w in self.writes("", id) if w.channel == "messages" for n in self._numbers(w.node)])
            if id == pool.state["latest"]:
                seed = pool.unfold(pool.state["shown"])
                break
            if "messages" in frame.outline["values"]:
                seed = self._numbers(frame.outline["values"]["messages"])
                break
        written = [number for step in reversed(steps) for number in step]
        return conversation.merged(pool, seed, written) if written else seed
