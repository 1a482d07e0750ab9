"""What calls return. These types are always imported, whichever modules make them."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from tlstore.model.control import Loop
from tlstore.model.entries import TurnOutcome as TurnOutcome
from tlstore.model.header import Status
from tlstore.model.merge import LostEdit
from tlstore.model.message import Body, Message
from tlstore.model.policy import PersistencePolicy

LoopStatus = Literal["pending", "applied", "rejected"]
# Called with the work done and the work in all.
Progress = Callable[[int, int], object]


class Branch(NamedTuple):
    """A line that is set aside. It starts at `entry_id`, which follows `after` or else starts the session."""

    entry_id: str
    after: str | None
    message_count: int
    created_at: float
    preview: str | None


class TurnCommit(NamedTuple):
    """The ids of the messages stored, whether this call stored them, and the session's head once they were."""

    entry_ids: list[str]
    newly_committed: bool
    head: int


class Turn(NamedTuple):
    """A finished turn, with those of its messages that are still stored."""

    outcome: TurnOutcome
    messages: list[Body]


class SaveResult(NamedTuple):
    """The session's counters after a save, and the edits that lost to another writer's or overrode them."""

    revision: int
    head: int
    conflicts: list[LostEdit]


class SessionSummary(NamedTuple):
    """A session without its messages. `message_count` includes the archived ones.

    `preview` is the masked start of the last text that a person or the assistant wrote. `metadata` has those of
    `list`'s `metadata_keys` that the session has.
    """

    id: str
    uuid: str
    title: str | None
    message_count: int
    archived_count: int
    status: Status
    pinned: bool
    model: str | None
    parent_id: str | None
    root_id: str
    created_at: float
    updated_at: float
    revision: int
    head: int
    run_id: str | None
    last_message_at: float = 0.0
    preview: str | None = None
    metadata: dict[str, Any] = {}  # noqa: RUF012

    def __hash__(self) -> int:
        return hash((self.uuid, self.revision))

    @property
    def cursor(self) -> int:
        """Pass this to `list` for the sessions after this one."""
        return self.revision


class Change(NamedTuple):
    """A session has changed or been deleted. Pass `revision` to `watch` to resume after it."""

    revision: int
    id: str
    uuid: str
    head: int
    deleted: bool


class Receipt(NamedTuple):
    """Proof of one delivery. The message keeps `message_id` in the transcript."""

    session_id: str
    message_id: str
    sequence: int
    delivered_at: float


class PendingInput(NamedTuple):
    """Input that has not been admitted yet."""

    receipt: Receipt
    message: Message
    wake: bool
    at: float | None = None  # the time before which it is not admitted


QueueState = Literal["running", "ready", "waiting", "parked"]


class QueueEntry(NamedTuple):
    """A session that is not idle. `error` is the reason that it is parked, or else how its last run failed."""

    id: str
    queue: str
    priority: int
    state: QueueState
    since: float
    due_at: float | None  # when a waiting session becomes ready
    attempt: int  # the runs since one ended cleanly, a running one included
    run_id: str | None
    error: str | None


class LoopCommand(NamedTuple):
    """A command that a run has claimed, to pass to `checkpoint`."""

    operation_id: str
    action: Literal["start", "update", "stop"]
    bounds: dict[str, float]
    goal: Any
    expected_revision: int | None


class LoopOutcome(NamedTuple):
    """What became of a command. Once applied or rejected it never changes."""

    operation_id: str
    status: LoopStatus
    reason: str | None
    loop: Loop | None


class Capabilities(NamedTuple):
    """What this handle's store guarantees, as it was opened."""

    format_version: int
    writable: bool
    survives_process_crash: bool
    survives_power_loss: bool
    fenced: bool
    policy: PersistencePolicy
    lease_required: bool


class _HitFields(NamedTuple):
    session_id: str
    entry_id: str
    snippet: str
    role: str | None
    title: str | None
    timestamp: float


class SearchHit(_HitFields):
    """A message that matches. `snippet` is one line of plain text; it and `title` have credentials masked."""

    # For use as a cursor: the ids of the search's hits so far, and how many of them end with this one.
    _given: tuple[list[tuple[str, str]], int] | None = None


class Deletion(NamedTuple):
    """The deleted sessions, and those `skipped` for a lease or a timer. It is false if none was deleted.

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
