"""`TLStoreSaver`: LangGraph's checkpointer interface, with one transaction for each call on a thread."""

import builtins
import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, Self, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import _Transcript, _TranscriptRef

from tlstore.adapters import stores
from tlstore.adapters.langgraph import pruning, transcripts
from tlstore.adapters.langgraph.frames import CHECKPOINTS, THREAD, Frames, key_of, split_key
from tlstore.adapters.langgraph.pool import Pool
from tlstore.adapters.langgraph.thread import Thread, config_of
from tlstore.errors import Conflict, InvalidInput
from tlstore.model.header import Header
from tlstore.model.limits import check_id
from tlstore.model.message import encode_messages
from tlstore.model.session import new_header
from tlstore.scheduling import leases
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import messages, records, sessions

T = TypeVar("T")


def _session_id(thread_id: object) -> str:
    if thread_id is None:
        raise InvalidInput('the config names no thread; pass {"configurable": {"thread_id": ...}}')
    return check_id(str(thread_id), "thread id")


def _address(config: RunnableConfig) -> tuple[str, str, str | None]:
    """The thread, namespace and checkpoint that a config names."""
    given = config.get("configurable", {})
    id = given.get("checkpoint_id")
    return _session_id(given.get("thread_id")), given.get("checkpoint_ns") or "", str(id) if id else None


def _several(ids: Sequence[str], what: str) -> Sequence[str]:
    if isinstance(ids, str):
        raise InvalidInput(f"{what} must be a list of ids, not one string")
    return ids


class TLStoreSaver(BaseCheckpointSaver[str]):
    """A checkpointer, sync and async, that keeps each thread as the session with the thread's id.

    `store` is a path, an open repository of either kind, or a run. With any `serde` but LangGraph's own, every
    value is stored only as that serializer's bytes, and the session has no readable transcript. A write raises
    `SessionBusy` while another run holds the thread's lease, and a call that fails stores nothing.
    """

    def __init__(self, store: stores.Store, *, serde: SerializerProtocol | None = None) -> None:
        super().__init__(serde=serde)
        self._sessions = stores.resolve(store)
        self._access = self._sessions._access

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """The store stays open, since others may share it."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        """The store stays open, since others may share it."""

    def _thread(self, tx: Tx, header: Header) -> Thread:
        return Thread(self._access, Pool(self._access, Frames(tx, header), self.serde))

    def _read(self, thread_id: str, read: Callable[[Thread], T]) -> T | None:
        def body(tx: Tx) -> T | None:
            if (header := sessions.find(tx, thread_id)) is None:
                return None
            thread = self._thread(tx, header)
            result = read(thread)
            thread.pool.remember()
            return result

        return self._access.read(body)

    def _writable(self, tx: Tx, thread_id: str) -> Header:
        header = sessions.find(tx, thread_id) or sessions.insert(tx, new_header(thread_id))
        leases.guard_transcript(self._access, tx, header)
        return header

    def _write(self, thread_id: str, change: Callable[[Thread], None]) -> None:
        def body(tx: Tx) -> None:
            header = self._writable(tx, thread_id)
            thread, revision = self._thread(tx, header), header.revision
            change(thread)
            if header.revision == revision:
                sessions.touch(tx, header)
            thread.pool.flush()

        self._access.write(body)

    def _thread_ids(self) -> builtins.list[str]:
        return self._access.read(lambda tx: records.holders(tx, THREAD))

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """A private copy of the checkpoint that the config names, or else of the thread's latest."""
        thread_id, ns, id = _address(config)
        return self._read(thread_id, lambda thread: thread.get(ns, id))

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Checkpoints, newest first. Each is read when it is asked for, so the store stays free in between."""
        given = (config or {}).get("configurable", {})
        ns, only = given.get("checkpoint_ns"), given.get("checkpoint_id")
        below = (before or {}).get("configurable", {}).get("checkpoint_id") or None
        limit = None if limit is None else max(limit, 0)

        def keys(thread: Thread) -> builtins.list[str]:
            if ns is None:
                return thread.frames.keys(CHECKPOINTS)
            if only:
                return [key_of(ns, only)]
            return thread.frames.keys(CHECKPOINTS, key_of(ns, ""), below, -1 if filter or limit is None else limit)

        found = [
            (id, thread_id, space)
            for thread_id in (self._thread_ids() if config is None else [_address(config)[0]])
            for space, id in map(split_key, self._read(thread_id, keys) or ())
            if (not only or id == only) and (below is None or id < below)
        ]
        loaded = (
            self._read(thread_id, partial(Thread.get, ns=space, id=id, wanted=filter))
            for id, thread_id, space in sorted(found, reverse=True)
        )
        yield from islice((checkpoint for checkpoint in loaded if checkpoint is not None), limit)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """Store a checkpoint. Of its messages and large values, only those that are new take space."""
        thread_id, ns, parent = _address(config)
        metadata = get_checkpoint_metadata(config, metadata)
        self._write(thread_id, lambda thread: thread.put(ns, parent, checkpoint, metadata, set(new_versions)))
        return config_of(thread_id, ns, checkpoint["id"])

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """Store a task's writes, which may come before their checkpoint. A repeated write keeps its first value."""
        thread_id, ns, id = _address(config)
        checkpoint_id = check_id(id, "checkpoint id")
        self._write(thread_id, lambda thread: thread.put_writes(ns, checkpoint_id, task_id, task_path, writes))

    def get_transcript(self, *, config: RunnableConfig, ref: _TranscriptRef) -> _Transcript:
        """A `TranscriptChannel`'s entries. Raises `ValueError` if they are not all stored."""
        thread_id, ns, _ = _address(config)
        found = self._read(thread_id, lambda thread: transcripts.read(thread.pool, ns, ref))
        return found or transcripts.read(None, ns, ref)

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """What each `DeltaChannel` replays, which pruning never changes."""
        thread_id, ns, id = _address(config)
        found = self._read(thread_id, lambda thread: thread.delta_history(ns, id, channels))
        return found or {channel: DeltaChannelHistory(writes=[]) for channel in channels}

    def delete_thread(self, thread_id: str) -> None:
        """Delete the thread's session, as `delete` on the repository does."""
        self._sessions.delete(_session_id(thread_id))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Delete the checkpoints of these runs from every thread. The remaining ones keep their values."""
        wanted = set(map(str, _several(run_ids, "run_ids")))
        for thread_id in self._thread_ids() if wanted else ():
            self._remove(thread_id, lambda thread: pruning.of_runs(thread, wanted))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Keep only the latest checkpoint of each namespace, with its values; or with "delete", delete the threads."""
        if strategy not in ("keep_latest", "delete"):
            raise InvalidInput(f'the strategy must be "keep_latest" or "delete", not {strategy!r}')
        for thread_id in [*map(_session_id, _several(thread_ids, "thread_ids"))]:
            if strategy == "delete":
                self.delete_thread(thread_id)
            else:
                self._remove(thread_id, pruning.superseded)

    def _remove(self, thread_id: str, choose: Callable[[Thread], set[str]]) -> None:
        if self._read(thread_id, choose):
            with self._sessions.transaction():
                if doomed := self._read(thread_id, choose):
                    self._write(thread_id, lambda thread: pruning.remove(thread, doomed))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Copy a thread with its whole history. Raises `Conflict` if the target already is a thread."""
        source_id, target_id = _session_id(source_thread_id), _session_id(target_thread_id)

        def body(tx: Tx) -> None:
            source = sessions.find(tx, source_id)
            if source is None or not Frames(tx, source).keys(THREAD):
                return
            target = self._writable(tx, target_id)
            if Frames(tx, target).keys(THREAD) or target.message_count:
                raise Conflict(f"thread {target_id!r} already has a history; delete it first, or copy to a new id")
            Frames(tx, source).copy_to(target)
            editor = leases.edit(self._access, tx, target)
            editor.append(encode_messages(messages.between(tx, source), None))
            leases.finish_edit(editor)

        self._access.write(body)

    def get_next_version(self, current: str | int | float | None, channel: None) -> str:
        """A greater version, with a random end so that forks differ. It keeps the width of another saver's."""
        count = str(current or 0).partition(".")[0]
        return f"{int(count) + 1:0{max(len(count), 9)}}.{os.urandom(4).hex()}"

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await stores.dispatcher(self._sessions).read(lambda: self.get_tuple(config))

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        found = self.list(config, filter=filter, before=before, limit=limit)
        while (checkpoint := await stores.dispatcher(self._sessions).read(lambda: next(found, None))) is not None:
            yield checkpoint

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await stores.dispatcher(self._sessions).write(
            lambda: self.put(config, checkpoint, metadata, new_versions)
        )

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await stores.dispatcher(self._sessions).write(lambda: self.put_writes(config, writes, task_id, task_path))

    async def aget_transcript(self, *, config: RunnableConfig, ref: _TranscriptRef) -> _Transcript:
        return await stores.dispatcher(self._sessions).read(lambda: self.get_transcript(config=config, ref=ref))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await stores.dispatcher(self._sessions).read(
            lambda: self.get_delta_channel_history(config=config, channels=channels)
        )

    async def adelete_thread(self, thread_id: str) -> None:
        await stores.dispatcher(self._sessions).long(lambda: self.delete_thread(thread_id))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await stores.dispatcher(self._sessions).long(lambda: self.delete_for_runs(run_ids))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await stores.dispatcher(self._sessions).long(lambda: self.prune(thread_ids, strategy=strategy))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await stores.dispatcher(self._sessions).write(lambda: self.copy_thread(source_thread_id, target_thread_id))
