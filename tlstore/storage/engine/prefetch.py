"""Fetching a long read's next page on another thread, while this one decodes. SQLite needs no interpreter."""

import _thread
from collections.abc import Iterator
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import Generic, TypeVar

from tlstore._owned_lock import OwnedLock
from tlstore.storage.engine._cleanup import Block

T = TypeVar("T")

_PAGES_AHEAD = 2


def prefetched(pages: Iterator[T]) -> AbstractContextManager[Iterator[T]]:
    """The same pages. Their connection is in use until the block ends, and is free after that, however it ends."""
    prefetcher = _Prefetcher(pages)
    return Block(lambda: (prefetcher.start, prefetcher.stop, prefetcher.stop))


class _Prefetcher(Generic[T]):
    def __init__(self, pages: Iterator[T]) -> None:
        self._pages, self._fetching, self._stopped = pages, OwnedLock(), False
        self._wanted: SimpleQueue[None] = SimpleQueue()
        self._fetched: SimpleQueue[T | BaseException] = SimpleQueue()

    def start(self) -> Iterator[T]:
        for _ in range(_PAGES_AHEAD):
            self._wanted.put(None)
        try:
            # `Thread.start` waits in Python, where Ctrl-C can leave it unknown whether the thread runs.
            _thread.start_new_thread(self._fetch, ())
        except RuntimeError:  # An interpreter that is exiting refuses a thread.
            return self._pages
        return self._take()

    def stop(self) -> None:
        self._stopped = True
        self._wanted.put(None)
        with self._fetching:
            pass

    def _take(self) -> Iterator[T]:
        while not isinstance(page := self._fetched.get(), BaseException):
            self._wanted.put(None)
            yield page
        if not isinstance(page, StopIteration):
            raise page

    def _fetch(self) -> None:
        try:
            while True:
                self._wanted.get()
                with self._fetching:
                    if self._stopped:
                        return
                    self._fetched.put(next(self._pages))
        except BaseException as error:
            self._fetched.put(error)
