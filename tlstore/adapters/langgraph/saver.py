"""`TLStoreSaver`: LangGraph's checkpointer interface, with one transaction for each call on a thread."""

import builtins
import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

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
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.serde.types import _Transcript, _TranscriptRef

from tlstore.adapters.interface import (
    Backend,
    Done,
    Message,
    Store,
    StoredSession,
    StoreTx,
    check_id,
    encode_message,
    no_connection,
    one_store,
    shared_body,
)
from tlstore.adapters.langgraph import pruning, transcripts
from tlstore.adapters.langgraph.encoding import Encoder, EntryCache
from tlstore.adapters.langgraph.filtering import filtered, filtered_record
from tlstore.adapters.langgraph.frames import CHECKPOINTS, THREAD, Frames, key_of, split_key
from tlstore.adapters.langgraph.pool import InternPool, cache_of
from tlstore.adapters.langgraph.thread import NewCheckpoint, Thread, config_of
from tlstore.adapters.langgraph.values import encode
from tlstore.errors import Conflict, InvalidInput

P = ParamSpec("P")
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

    `conn`, or `store`, is a path, a repository of either kind, or a run. With any `serde` but LangGraph's own, every
    value is stored only as that serializer's bytes, and the session has no readable transcript. A write raises
    `SessionBusy` while another run holds the thread's lease, and a call that fails stores nothing.
    """

    conn = cursor = lock = property(no_connection)
    is_setup, _closes_on_exit = True, False

    def __init__(
        self, conn: Store | None = None, *, serde: SerializerProtocol | None = None, store: Store | None = None
    ) -> None:
        super().__init__(serde=serde)
        self.jsonplus_serde = JsonPlusSerializer()  # Subclasses of LangGraph's savers use it.
        self._backend = Backend(one_store(conn=conn, store=store), framework="langgraph")

    @classmethod
    def from_conn_string(cls, conn_string: str) -> Self:
        """A saver for `with` or `async with`, which closes it."""
        saver = cls(conn_string)
        saver._closes_on_exit = True
        return saver

    def setup(self) -> Done:
        """The store was made ready when it was opened. This may be awaited or not."""
        return Done()

    def close(self) -> Done:
        """Close a file that was given by name, unless another adapter still uses it. This may be awaited or not."""
        self._backend.close()
        return Done()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._closes_on_exit:
            self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        if self._closes_on_exit:
            await self._backend.aclose()

    def _thread(self, session: StoredSession) -> Thread:
        # Compiling a graph may copy the saver with another serializer, so the encoder is not kept.
        return Thread(InternPool(self._backend, Frames(session), Encoder(self.serde, self._backend.policy)))

    def _encoder(self, thread_id: str) -> tuple[Encoder, EntryCache]:
        """What a write needs to serialize its values, and to skip those that the thread is known to have."""
        encoder = Encoder(self.serde, self._backend.policy)
        return encoder, cache_of(self._backend, encoder, thread_id)

    def _read(self, thread_id: str, read: Callable[[Thread], T]) -> T | None:
        def body(store: StoreTx) -> T | None:
            if (session := store.find(thread_id)) is None:
                return None
            result = read(thread := self._thread(session))
            thread.pool.remember()
            return result

        return self._backend.read(body)

    def _change(self, thread_id: str, change: Callable[[Thread], T], store: StoreTx) -> T:
        result = change(thread := self._thread(store.open(thread_id)))
        thread.pool.flush()
        return result

    def _thread_ids(self) -> builtins.list[str]:
        return self._backend.read(lambda store: store.ids_with_records(THREAD))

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
        return self._backend.write(self._prepare_put(config, checkpoint, metadata, new_versions))

    def _prepare_put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata, versions: ChannelVersions
    ) -> Callable[[StoreTx], RunnableConfig]:
        thread_id, ns, parent = _address(config)
        encoder, cache = self._encoder(thread_id)
        new = NewCheckpoint(encoder, cache, checkpoint, get_checkpoint_metadata(config, metadata))

        def put(thread: Thread) -> RunnableConfig:
            thread.put(ns, parent, new, set(versions))
            return config_of(thread_id, ns, new.id)

        return partial(self._change, thread_id, put)

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """Store a task's writes, which may come before their checkpoint. A repeated write keeps its first value."""
        self._backend.write(self._prepare_put_writes(config, writes, task_id, task_path))

    def _prepare_put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
    ) -> Callable[[StoreTx], None]:
        thread_id, ns, id = _address(config)
        checkpoint_id, (encoder, cache) = check_id(id, "checkpoint id"), self._encoder(thread_id)
        drafts = [(channel, encode(encoder, cache, value, channel)) for channel, value in writes]
        return partial(
            self._change,
            thread_id,
            lambda thread: thread.put_writes(ns, checkpoint_id, task_id, task_path, enumerate(drafts)),
        )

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
        _several(channels, "channels")
        found = self._read(thread_id, lambda thread: thread.delta_history(ns, id, channels))
        return found or {channel: DeltaChannelHistory(writes=[]) for channel in channels}

    def delete_thread(self, thread_id: str) -> None:
        """Delete the thread's session, as `delete` on the repository does."""
        self._backend.delete(_session_id(thread_id))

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
        def body(store: StoreTx) -> None:
            if doomed := self._read(thread_id, choose):
                self._change(thread_id, partial(pruning.remove, doomed=doomed), store)

        if self._read(thread_id, choose):
            self._backend.write(body)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Copy a thread with its whole history. Raises `Conflict` if the target already is a thread."""
        source_id, target_id = _session_id(source_thread_id), _session_id(target_thread_id)

        policy = self._backend.policy

        def body(store: StoreTx) -> None:
            source = store.find(source_id)
            if source is None or not Frames(source).keys(THREAD):
                return
            target = store.open(target_id)
            if Frames(target).keys(THREAD) or target.messages():
                raise Conflict(f"thread {target_id!r} already has a history; delete it first, or copy to a new id")
            Frames(source).copy_to(target, lambda raw: filtered_record(raw, policy, self.serde) if policy else raw)
            # The saver's own filter keeps every message that a checkpoint counts on.
            rows = [
                Message(filtered(shared_body(row), policy), id=row.id) if policy else row for row in source.messages()
            ]
            target.append([encode_message(row, "message", None) for row in rows])

        self._backend.write(body)

    def get_next_version(self, current: str | int | float | None, channel: None) -> str:
        """A greater version, with a random end so that forks differ. It keeps the width of another saver's."""
        count = str(current or 0).partition(".")[0]
        return f"{int(count) + 1:0{max(len(count), 9)}}.{os.urandom(4).hex()}"

    def _blocking(self, method: Callable[Concatenate["TLStoreSaver", P], T]) -> Callable[P, T]:
        """The method that an awaited call runs. A subclass's is left out if it has an awaited form of its own."""
        kind, name = type(self), method.__name__
        overrides_both = getattr(kind, f"a{name}") is not getattr(TLStoreSaver, f"a{name}")
        return partial(method, self) if overrides_both else getattr(self, name)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await self._backend.run_reads(lambda: self._blocking(TLStoreSaver.get_tuple)(config))

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        found = self._blocking(TLStoreSaver.list)(config, filter=filter, before=before, limit=limit)
        while (checkpoint := await self._backend.run_reads(lambda: next(found, None))) is not None:
            yield checkpoint

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        if type(self).put is not TLStoreSaver.put:
            return await self._backend.run_writes(
                partial(self._blocking(TLStoreSaver.put), config, checkpoint, metadata, new_versions)
            )
        return await self._backend.awrite_prepared(
            partial(self._prepare_put, config, checkpoint, metadata, new_versions)
        )

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        if type(self).put_writes is not TLStoreSaver.put_writes:
            return await self._backend.run_writes(
                partial(self._blocking(TLStoreSaver.put_writes), config, writes, task_id, task_path)
            )
        return await self._backend.awrite_prepared(
            partial(self._prepare_put_writes, config, writes, task_id, task_path)
        )

    async def aget_transcript(self, *, config: RunnableConfig, ref: _TranscriptRef) -> _Transcript:
        return await self._backend.run_reads(lambda: self.get_transcript(config=config, ref=ref))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await self._backend.run_reads(
            lambda: self._blocking(TLStoreSaver.get_delta_channel_history)(config=config, channels=channels)
        )

    async def adelete_thread(self, thread_id: str) -> None:
        await self._backend.run_writes(lambda: self._blocking(TLStoreSaver.delete_thread)(thread_id))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await self._backend.run_writes(lambda: self.delete_for_runs(run_ids))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await self._backend.run_writes(lambda: self.prune(thread_ids, strategy=strategy))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await self._backend.awrite(lambda _: self.copy_thread(source_thread_id, target_thread_id))
