"""What the maintenance calls return. The calls themselves are loaded on first use."""

from collections.abc import Callable
from typing import NamedTuple

# Called with the work done and the work in all.
Progress = Callable[[int, int], object]


class SearchHit(NamedTuple):
    """A message that matches. `snippet` is one line of plain text; it and `title` have credentials masked."""

    session_id: str
    entry_id: str
    snippet: str
    role: str | None
    title: str | None
    timestamp: float


class Deletion(NamedTuple):
    """The deleted sessions, and those `skipped` for a lease. It is false if none was deleted.

    `residue` is None if their text has left the files, and otherwise says what is left.
    """

    ids: list[str]
    message_count: int
    skipped: list[str]
    residue: str | None

    def __bool__(self) -> bool:
        return bool(self.ids)


class Scrubbed(NamedTuple):
    """The sessions changed, how many stored values were masked, and what is left, if anything."""

    ids: list[str]
    values: int
    residue: str | None


class Problem(NamedTuple):
    """A broken invariant. `session_id` is None if it belongs to no one session."""

    kind: str
    session_id: str | None
    detail: str


class Stats(NamedTuple):
    """`messages` includes the archived ones. `free_bytes` is the part of the file that holds nothing."""

    sessions: int
    messages: int
    archived_messages: int
    blobs: int
    leased_sessions: int
    ready_sessions: int
    pending_inputs: int
    revision: int
    file_bytes: int
    free_bytes: int
    wal_bytes: int
    cache_bytes: int
    cache_capacity: int
    search_indexed: bool
    format: int
