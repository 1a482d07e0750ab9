"""A size-bounded cache of committed state. Readers check each entry against the stored revision."""

from collections import OrderedDict
from typing import Any

from tlstore._owned_lock import OwnedLock

# The revision that created the session, its uuid, and which of its views this is.
Key = tuple[int, str, str]

_ENTRY_BYTES = 500


class Cache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._entries: OrderedDict[Key, tuple[Any, int]] = OrderedDict()
        self._lock = OwnedLock()

    def __contains__(self, key: Key) -> bool:
        return key in self._entries

    def get(self, key: Key) -> Any:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Key, value: object, size: int) -> None:
        size += _ENTRY_BYTES
        with self._lock:
            self.size -= self._entries.pop(key, (None, 0))[1]
            if size <= self.capacity:
                self._entries[key] = value, size
                self.size += size
            while self.size > self.capacity:
                self.size -= self._entries.popitem(last=False)[1][1]

    def discard(self, key: Key) -> None:
        with self._lock:
            self.size -= self._entries.pop(key, (None, 0))[1]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.size = 0

    def after_fork(self) -> None:
        self._lock = OwnedLock()
        self.size = sum(size for _, size in self._entries.values())
