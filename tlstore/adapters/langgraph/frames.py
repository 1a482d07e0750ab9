"""A thread's records: where they are, and their bytes.

A record is a length, a compressed JSON outline, and the serializer's output for the user's values. The outline holds
only ids, names and numbers.
"""

import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tlstore.adapters.interface import MESSAGE_BYTES, StoredSession, check_key, decode_json, encode_json
from tlstore.errors import InvalidInput, StorageError

THREAD, CHECKPOINTS, WRITES, POOL, TRANSCRIPTS = "lg.h", "lg.c", "lg.w", "lg.p", "lg.t"
# Deleted checkpoints that a DeltaChannel still replays.
ANCESTORS = "lg.a"
# The checkpoints that an import has taken, each with a fingerprint of its writes.
IMPORTED = "lg.i"
SPACES = THREAD, CHECKPOINTS, WRITES, POOL, TRANSCRIPTS, ANCESTORS

# What a serializer returns: a type name and bytes.
Blob = tuple[str, bytes]
# The type names of the values that LangGraph's serializer does not encode.
RAW_KINDS = "null", "bytes", "bytearray"

# Outlines are mostly these words. The text is part of the format, and never changes.
_WORDS = (
    b'"head""fork""ids""numbers""next""shown""latest""nonce""generation""message""~__pregel_pull, "__interrupt__"'
    b'{"parent":null,"values":{"__start__":["dict",["blob",0]"messages":["messages",["metadata":["blob","fields":'
    b'{"v":4,"ts":"+00:00","channel_versions":{"__start__":"0000000","branch:to:"versions_seen":{"__input__":{},'
    b'"updated_channels":["messages"]["null",0],["msgpack",'
)


class Frame(NamedTuple):
    outline: Any
    blobs: list[Blob]


def key_of(*parts: str) -> str:
    """A key that sorts by its last part. With an empty last part, it is the prefix of those that share the rest."""
    return check_key("".join([f"{len(part)}:{part}" for part in parts[:-1]]) + parts[-1])


def split_key(key: str) -> tuple[str, str]:
    """The first part of a key, and the rest."""
    size, _, rest = key.partition(":")
    return rest[: int(size)], rest[int(size) :]


def pack(frame: Frame) -> bytes:
    packer = zlib.compressobj(wbits=-12, memLevel=4, zdict=_WORDS)
    sizes = [[kind, len(data)] for kind, data in frame.blobs]
    outline = packer.compress(encode_json([frame.outline, sizes], "checkpoint", MESSAGE_BYTES)) + packer.flush()
    raw = b"\0".join([len(outline).to_bytes(4) + outline, *(data for _, data in frame.blobs)])
    if len(raw) > MESSAGE_BYTES:
        raise InvalidInput(f"a value in the graph's state is larger than {MESSAGE_BYTES:,} bytes; keep it in a file")
    return raw


def unpack(raw: bytes) -> Frame:
    """Raises `ValueError` if the bytes are not a record."""
    end = 4 + int.from_bytes(raw[:4])
    try:
        outline, sizes = decode_json(zlib.decompressobj(-12, _WORDS).decompress(raw[4:end], MESSAGE_BYTES))
    except zlib.error as error:
        raise ValueError(error) from None
    blobs = []
    for kind, size in sizes:
        blobs.append((kind, raw[end + 1 : end + 1 + size]))
        end += 1 + size
    return Frame(outline, blobs)


class Frames:
    """One session's records, inside one transaction."""

    def __init__(self, session: StoredSession) -> None:
        self.session, self._records = session, session.records

    def get(self, space: str, key: str) -> Frame | None:
        raw = self._records.get(space, key)
        return None if raw is None else self._unpack(raw)

    def scan(self, space: str, prefix: str = "") -> dict[str, Frame]:
        rows = self._records.scan(space, prefix)
        return {key: self._unpack(raw) for key, raw in rows}

    def keys(self, space: str, prefix: str = "", before: str | None = None, limit: int = -1) -> list[str]:
        """Keys in falling order."""
        return self._records.last_keys(space, prefix, before, limit)

    def put(self, space: str, key: str, frame: Frame) -> None:
        self._records.put(space, [(key, pack(frame))])

    def remove(self, space: str, keys: Iterable[str]) -> None:
        self._records.remove(space, keys)

    def copy_to(self, target: StoredSession, convert: Callable[[bytes], bytes]) -> None:
        for space in SPACES:
            cursor = None
            while page := self._records.scan(space, cursor=cursor, limit=256):
                target.records.put(space, [(key, convert(raw)) for key, raw in page])
                cursor = page[-1][0]

    def damaged(self, cause: str) -> StorageError:
        return StorageError(f"thread {self.session.id!r} is damaged ({cause}); restore a backup, or delete it")

    def _unpack(self, raw: bytes) -> Frame:
        try:
            return unpack(raw)
        except ValueError as error:
            raise self.damaged(str(error)) from None
