"""A list that moves to a private temporary file as it grows."""

import marshal
import tempfile
from collections.abc import Iterator
from itertools import chain
from typing import IO, Generic, Self, TypeVar

T = TypeVar("T")

BATCH_BYTES = 2 << 20
# So few items are objects at a time that the garbage collector seldom meets them.
CHUNK_BYTES = 128 << 10
# About what a small item costs beyond its own bytes.
ITEM_OVERHEAD = 400


class Spool(Generic[T]):
    """Holds values made of built-in types. Add them all, then iterate as often as needed."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._lengths: list[int] = []
        self._items: list[T] = []
        self._size = 0

    def add(self, item: T, size: int) -> None:
        if self._size > CHUNK_BYTES:
            if self._file is None:
                self._file = tempfile.SpooledTemporaryFile(BATCH_BYTES)  # noqa: SIM115
            self._lengths.append(self._file.write(marshal.dumps(self._items)))
            self._items, self._size = [], 0
        self._items.append(item)
        self._size += size + ITEM_OVERHEAD

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(self.chunks())

    def chunks(self) -> Iterator[list[T]]:
        offset = 0
        for length in self._lengths:
            assert self._file is not None
            self._file.seek(offset)
            offset += length
            yield marshal.loads(self._file.read(length))
        yield self._items

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
