"""The fixed-size part of a session's stored state."""

import os
import time
from collections.abc import Mapping
from typing import Any, Literal, get_args

import msgspec

Status = Literal["idle", "running", "suspended", "completed", "error", "cancelled"]
STATUSES: tuple[Status, ...] = get_args(Status)
DEFAULT_QUEUE = "default"


class Header(msgspec.Struct, eq=False, gc=False):
    """One row of the `sessions` table. The defaults are those of a new session."""

    sid: int = 0
    id: str = ""
    uuid: str = ""
    parent_id: str | None = None
    root_id: str = ""
    created_at: float = 0.0
    updated_at: float = 0.0
    last_message_at: float = 0.0  # when the transcript's last message was made, or else the session
    recent: int = 0  # the revision since which it is kept out of `sessions_by_message`, or 0
    born: int = 0  # the revision that created this lifetime
    revision: int = 0
    head: int = 0
    control: int = 0  # the revision of the last change to a field that snapshots hold, messages aside
    rewound: int = 0  # the revision of the last rewind
    context_epoch: int = 0
    last_position: int = 0
    message_count: int = 0
    archived_count: int = 0
    title: str | None = None
    title_by_person: int = 0
    title_version: int = 0
    metadata_version: int = 0
    pinned: int = 0
    model: str | None = None
    status: Status = "idle"
    holds: int = 0  # questions and waits that the result of a tool call would clear
    drafting: int = 0  # whether any draft may exist
    delivered: int = 0  # the sequence number of the last inbox item
    woken_at: float | None = None  # a wake-up that no unread input or answer stands for
    ready_at: float | None = None  # since when work has waited for a run
    due_at: float | None = None  # when a waiting session becomes ready
    epoch: int = 0
    run_id: str | None = None
    attempt: int = 0
    interrupted: int = 0
    holder: int | None = None  # the row of `lease_holders` that says when the run was last alive
    branched: int = 0  # whether any message may be set aside
    rewinding: int = 0  # the position that a rewind has yet to cut the transcript at
    queue: str = DEFAULT_QUEUE
    priority: int = 0
    parked: int = 0
    error: str | None = None  # why it is parked, or else how its last run failed
    timer_at: float | None = None
    retry_at: float | None = None  # the end of a backoff or a hand-back
    queued_at: float | None = None  # since when it has been running, waiting or parked
    alone: int = 0  # whether its run, or the one that died, had a worker's process to itself
    framework: str | None = None  # whose adapter keeps it, if that limits the repository's calls

    # Not stored: set on a snapshot's copy when the transaction that it was read in rolls back.
    void: bool = False

    def update(self, columns: Mapping[str, Any]) -> None:
        for name, value in columns.items():
            setattr(self, name, value)

    def copy(self) -> "Header":
        return msgspec.structs.replace(self)

    def row(self) -> tuple[Any, ...]:
        """The values of `COLUMNS`."""
        return msgspec.structs.astuple(self)[:-1]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickled by name, so that a snapshot outlives a new column."""
        return Header, (), msgspec.structs.asdict(self)

    __setstate__ = update


# A snapshot that 0.1.0 pickled calls this, which a struct does not have.
Header.__new__ = staticmethod(lambda cls: cls())  # type: ignore[method-assign]

COLUMNS = Header.__struct_fields__[:-1]


def new_header(id: str, parent: Header | None = None) -> Header:
    """The header of a session that has never been stored."""
    header, digits = Header(), os.urandom(16).hex()
    header.id = header.root_id = id
    # A version 4 UUID. The `uuid` module is slow to import.
    header.uuid = f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:]}"
    header.created_at = header.updated_at = time.time()
    if parent is not None:
        header.parent_id, header.root_id = parent.id, parent.root_id
        header.queue, header.priority = parent.queue, parent.priority
    return header
