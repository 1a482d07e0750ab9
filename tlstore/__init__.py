"""An embedded store for LLM-agent sessions that is right under races and crashes."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from tlstore.durable import DurableSession
from tlstore.errors import (
    Conflict,
    Error,
    Fenced,
    InboxFull,
    InvalidInput,
    NotFound,
    OutcomeUnknown,
    SessionBusy,
    SessionDeleted,
    StorageError,
    Timeout,
    TurnConflict,
    Unsupported,
)
from tlstore.model.control import ArchiveEvent, ChildWait, Loop, PermissionSeed, Posture, Question
from tlstore.model.entries import Attachment, ToolCall, TranscriptEntry, mask
from tlstore.model.merge import LostEdit
from tlstore.model.message import Message
from tlstore.model.policy import PersistencePolicy
from tlstore.model.session import Session
from tlstore.repository import SessionRepository, open, restore
from tlstore.results import (
    Branch,
    Capabilities,
    Change,
    Deletion,
    LoopCommand,
    LoopOutcome,
    PendingInput,
    Problem,
    QueueEntry,
    Receipt,
    SaveResult,
    Scrubbed,
    SearchHit,
    SessionSummary,
    Stats,
    Turn,
    TurnCommit,
    TurnOutcome,
)
from tlstore.transcript.streams import Stream
from tlstore.worker import Worker

__version__ = "0.2.0"

__all__ = [
    "ArchiveEvent",
    "Attachment",
    "BootstrapProof",
    "Branch",
    "Capabilities",
    "Change",
    "ChildWait",
    "Children",
    "Conflict",
    "Deletion",
    "DurableSession",
    "Error",
    "Execution",
    "Fenced",
    "Inbox",
    "InboxFull",
    "InvalidInput",
    "Loop",
    "LoopCommand",
    "LoopOutcome",
    "Loops",
    "LostEdit",
    "Message",
    "NotFound",
    "OutcomeUnknown",
    "PendingInput",
    "PermissionSeed",
    "Permissions",
    "PersistencePolicy",
    "Posture",
    "Problem",
    "Question",
    "Questions",
    "Queue",
    "QueueEntry",
    "Receipt",
    "Records",
    "RuntimeSessionPersistence",
    "SaveResult",
    "Scrubbed",
    "SearchHit",
    "Session",
    "SessionBusy",
    "SessionDeleted",
    "SessionRepository",
    "SessionSummary",
    "SharedState",
    "Stats",
    "StorageError",
    "Stream",
    "Tasks",
    "Timeout",
    "ToolCall",
    "TranscriptEntry",
    "Turn",
    "TurnCommit",
    "TurnConflict",
    "TurnOutcome",
    "Unsupported",
    "Usage",
    "Worker",
    "mask",
    "open",
    "restore",
]


def _import_before_fork() -> None:
    import tlstore.deferred  # noqa: F401


if hasattr(os, "register_at_fork"):
    # Registered last, so it runs before the stores are locked for the fork.
    os.register_at_fork(before=_import_before_fork)

if TYPE_CHECKING:
    from tlstore import aio as aio
    from tlstore.control.children import Children
    from tlstore.control.inbox import Inbox
    from tlstore.control.loops import Loops
    from tlstore.control.permissions import Permissions
    from tlstore.control.questions import Questions
    from tlstore.control.queue import Queue
    from tlstore.control.records import Records
    from tlstore.control.startup import BootstrapProof
    from tlstore.control.state import SharedState
    from tlstore.control.tasks import Tasks
    from tlstore.control.usage import Usage
    from tlstore.execution import Execution
    from tlstore.port import RuntimeSessionPersistence
else:
    # Many programs never use these. `tlstore.aio` needs asyncio, which takes longer to load than the rest of tlstore.
    _LAZY = {
        "BootstrapProof": "tlstore.control.startup",
        "Children": "tlstore.control.children",
        "Execution": "tlstore.execution",
        "Inbox": "tlstore.control.inbox",
        "Loops": "tlstore.control.loops",
        "Permissions": "tlstore.control.permissions",
        "Questions": "tlstore.control.questions",
        "Queue": "tlstore.control.queue",
        "Records": "tlstore.control.records",
        "SharedState": "tlstore.control.state",
        "Tasks": "tlstore.control.tasks",
        "Usage": "tlstore.control.usage",
        "RuntimeSessionPersistence": "tlstore.port",
    }

    def __getattr__(name: str) -> object:
        if name == "aio":
            return import_module("tlstore.aio")
        if name not in _LAZY:
            raise AttributeError(f"module 'tlstore' has no attribute {name!r}")
        return globals().setdefault(name, getattr(import_module(_LAZY[name]), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
