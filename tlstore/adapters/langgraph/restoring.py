"""Storing checkpoints that another saver has serialized.

Of the classes that a value names, only LangChain's messages and two of LangGraph's are built. Any other object stays as
its bytes, and so does a value that is not msgpack, such as a pickle or ciphertext. The user's own saver loads those.
"""

from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any, NamedTuple, cast

import ormsgpack
from langgraph.checkpoint.serde import jsonplus
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.types import Send

from tlstore.adapters.interface import Backend, PersistencePolicy, StoredSession, check_id
from tlstore.adapters.langgraph import bodies
from tlstore.adapters.langgraph.encoding import Encoder, EntryCache
from tlstore.adapters.langgraph.frames import CHECKPOINTS, IMPORTED, RAW_KINDS, Blob, Frame, Frames, key_of, split_key
from tlstore.adapters.langgraph.pool import InternPool, cache_of
from tlstore.adapters.langgraph.thread import NewCheckpoint, Thread
from tlstore.adapters.langgraph.values import Draft, encode, inline
from tlstore.errors import InvalidInput

_OPENED = "msgpack", *RAW_KINDS
_MAPPINGS = "channel_values", "channel_versions", "versions_seen"


class _InertEncoder(Encoder):
    """Encodes as the saver does with LangGraph's own serializer, but builds no class that the data names."""

    def __init__(self, policy: PersistencePolicy | None) -> None:
        super().__init__(jsonplus.JsonPlusSerializer(__unpack_ext_hook__=self._object), policy)
        self.readable, self.reloader = True, self.serde
        # Every checkpoint repeats the messages of the one before.
        self._messages: dict[bytes, Any] = {}

    def _object(self, code: int, data: bytes) -> Any:
        if code == jsonplus.EXT_PYDANTIC_V2 and (message := self._messages.get(data)) is not None:
            return message
        if code == jsonplus.EXT_DELTA_SNAPSHOT:
            return _DeltaSnapshot(self.serde.loads_typed(("msgpack", data)))
        if code in (jsonplus.EXT_PYDANTIC_V2, jsonplus.EXT_CONSTRUCTOR_POS_ARGS):
            module, name, arguments, *_ = self.serde.loads_typed(("msgpack", data))
            if (module, name) == ("langgraph.types", "Send") and len(arguments) == 2:
                return Send(*arguments)
            cls = bodies.class_of(arguments) if type(arguments) is dict else dict
            if cls is not dict and (cls.__module__, cls.__name__) == (module, name):
                return self._messages.setdefault(data, cast(Any, cls).model_construct(**arguments))
        return ormsgpack.Ext(code, data)


class NewWrite(NamedTuple):
    task: str
    path: str
    place: int
    channel: str
    draft: Draft


class Prepared(NamedTuple):
    """A checkpoint that is ready for the lock. `time` is its `ts`, if it could be opened."""

    time: object
    store: Callable[[Thread], None]


class Restorer:
    """Serializes one thread's rows before the lock is taken. Bad rows raise `InvalidInput`."""

    def __init__(self, backend: Backend, thread_id: str) -> None:
        self._backend, self._encoder = backend, _InertEncoder(backend.policy)
        self._thread_id = thread_id

    def _cache(self) -> EntryCache:
        return cache_of(self._backend, self._encoder, self._thread_id)

    def _loads(self, blob: Blob) -> Any:
        try:
            return self._encoder.serde.loads_typed(blob)
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidInput(f"its value is not valid msgpack ({error})") from None

    def _verbatim(self, blob: Blob) -> Draft:
        kind = check_id(blob[0], "serialization type")
        if self._backend.policy is not None:
            raise InvalidInput(f"this store's policy cannot look inside a value stored as {kind!r:.40}")
        return inline(blob)

    def value(self, channel: str, blob: Blob) -> Draft:
        """The value of a pending write."""
        if blob[0] not in _OPENED:
            return self._verbatim(blob)
        return encode(self._encoder, self._cache(), self._loads(blob), channel)

    def checkpoint(self, ns: str, id: str, parent: str | None, blob: Blob, metadata: Any) -> Prepared:
        if blob[0] not in _OPENED:
            return Prepared(None, self._whole(key_of(ns, id), parent, blob, metadata))
        given = self._loads(blob)
        shaped = type(given) is dict and all(type(given.get(key)) is dict for key in _MAPPINGS)
        if not shaped or given.get("id") != id or not all(type(name) is str for name in given["channel_values"]):
            raise InvalidInput(f"its value is not the checkpoint {id!r}")
        new = NewCheckpoint(self._encoder, self._cache(), given, metadata)
        return Prepared(given.get("ts"), lambda thread: thread.put(ns, parent, new, set()))

    def _whole(self, key: str, parent: str | None, blob: Blob, metadata: Any) -> Callable[[Thread], None]:
        drafts = {"fields": self._verbatim(blob), "metadata": encode(self._encoder, self._cache(), metadata)}

        def store(thread: Thread) -> None:
            blobs: list[Blob] = []
            nodes = {name: draft(thread.pool, blobs) for name, draft in drafts.items()}
            thread.frames.put(CHECKPOINTS, key, Frame({"parent": parent, "values": {}, "whole": True, **nodes}, blobs))

        return store

    def thread(self, session: StoredSession) -> Thread:
        """End the transaction with its pool's `flush`."""
        return Thread(InternPool(self._backend, Frames(session), self._encoder))


def put_writes(thread: Thread, ns: str, id: str, writes: Iterable[NewWrite]) -> None:
    for (task, path), run in groupby(writes, lambda write: write[:2]):
        thread.put_writes(ns, id, task, path, [(write.place, (write.channel, write.draft)) for write in run])


def checkpoints(session: StoredSession) -> set[tuple[str, str]]:
    """The namespace and id of each checkpoint."""
    return set(map(split_key, Frames(session).keys(CHECKPOINTS)))


def fingerprints(session: StoredSession) -> dict[tuple[str, str], int | None]:
    """What `note_imported` was given, by namespace and id."""
    return {split_key(key): frame.outline for key, frame in Frames(session).scan(IMPORTED).items()}


def note_imported(thread: Thread, ns: str, id: str, fingerprint: int | None) -> None:
    thread.frames.put(IMPORTED, key_of(ns, id), Frame(fingerprint, []))
