"""The tables of LangGraph's `SqliteSaver`. Keys come from the indexes, and each row is then read alone."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tlstore.storage.foreign.source import Source, names

_KEY = "thread_id", "checkpoint_ns", "checkpoint_id"


class WriteKey(NamedTuple):
    task_id: Any
    idx: Any
    rowid: int


class Step(NamedTuple):
    """The rows of one checkpoint. `rowid` is None if only its writes were stored."""

    ns: Any
    id: Any
    rowid: int | None
    writes: list[WriteKey]


class CheckpointRow(NamedTuple):
    parent_id: Any
    type: Any
    data: bytes
    metadata: bytes


class WriteRow(NamedTuple):
    task_path: Any
    channel: Any
    type: Any
    data: bytes


def recognises(source: Source) -> bool:
    return source.has("checkpoints", *_KEY, "checkpoint", "metadata") and source.has("writes", *_KEY, "idx", "value")


def memories(source: Source) -> bool:
    """Whether the file also has items of a `SqliteStore`."""
    return source.has("store", "prefix", "key", "value") and any(source.rows("SELECT 1 FROM store LIMIT 1"))


def thread_ids(source: Source) -> Iterator[Any]:
    both = "SELECT thread_id FROM checkpoints UNION SELECT thread_id FROM writes ORDER BY 1"
    for (id,) in source.keys(f"SELECT {names('thread_id')} FROM ({both})"):
        yield id


def steps(source: Source, thread_id: Any) -> list[Step]:
    """A thread's checkpoints in every namespace, oldest first."""
    checkpoints = f"SELECT {names(*_KEY[1:])}, rowid FROM checkpoints WHERE thread_id = ?"
    writes = f"SELECT {names(*_KEY[1:], 'task_id')}, idx, rowid FROM writes WHERE thread_id = ? ORDER BY task_id, idx"
    found = {(ns, id): Step(ns, id, rowid, []) for ns, id, rowid in source.keys(checkpoints, thread_id)}
    for ns, id, *key in source.keys(writes, thread_id):
        found.setdefault((ns, id), Step(ns, id, None, [])).writes.append(WriteKey(*key))
    return sorted(found.values(), key=lambda step: str(step.id))


def checkpoint(source: Source, rowid: int) -> CheckpointRow:
    columns = "parent_checkpoint_id, type, ifnull(CAST(checkpoint AS BLOB), x''), CAST(ifnull(metadata, '{}') AS BLOB)"
    return CheckpointRow(*source.row("checkpoints", columns, rowid))


def write(source: Source, rowid: int) -> WriteRow:
    task_path = "task_path" if source.has("writes", "task_path") else "''"
    return WriteRow(*source.row("writes", f"{task_path}, channel, type, ifnull(CAST(value AS BLOB), x'')", rowid))
