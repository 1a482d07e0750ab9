"""An embedded store for LLM-agent sessions that is right under races and crashes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tlstore import operations
from tlstore.durable import Capabilities, DurableSession
from tlstore.errors import (
    Conflict,
    Error,
    Fenced,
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
from tlstore.execution import Execution
from tlstore.model.control import ArchiveEvent, ChildWait, Loop, PermissionSeed, Posture, Question
from tlstore.model.dialects import ToolCall
from tlstore.model.history import TranscriptEntry
from tlstore.model.merge import LostEdit
from tlstore.model.message import Message
from tlstore.model.policy import PersistencePolicy
from tlstore.model.session import Session
from tlstore.operations.turns import Turn, TurnCommit, TurnOutcome
from tlstore.port import RuntimeSessionPersistence
from tlstore.repository import SessionRepository, open

__version__ = "0.1.0"

__all__ = [
    "ArchiveEvent",
    "BootstrapProof",
    "Capabilities",
    "Change",
    "ChildWait",
    "Conflict",
    "Deletion",
    "DurableSession",
    "Error",
    "Execution",
    "Fenced",
    "InvalidInput",
    "Loop",
    "LoopCommand",
    "LoopOutcome",
    "LostEdit",
    "Message",
    "NotFound",
    "OutcomeUnknown",
    "PendingInput",
    "PermissionSeed",
    "PersistencePolicy",
    "Posture",
    "Problem",
    "Question",
    "Receipt",
    "RuntimeSessionPersistence",
    "SaveResult",
    "Scrubbed",
    "SearchHit",
    "Session",
    "SessionBusy",
    "SessionDeleted",
    "SessionRepository",
    "SessionSummary",
    "Stats",
    "StorageError",
    "Timeout",
    "ToolCall",
    "TranscriptEntry",
    "Turn",
    "TurnCommit",
    "TurnConflict",
    "TurnOutcome",
    "Unsupported",
    "open",
]

if TYPE_CHECKING:
    from tlstore import aio as aio
    from tlstore.operations.inbox import PendingInput, Receipt
    from tlstore.operations.listing import Change, SessionSummary
    from tlstore.operations.loops import LoopCommand, LoopOutcome
    from tlstore.operations.results import Deletion, Problem, Scrubbed, SearchHit, Stats
    from tlstore.operations.saving import SaveResult
    from tlstore.operations.startup import BootstrapProof
else:
    _LAZY = {
        "inbox": ("PendingInput", "Receipt"),
        "listing": ("Change", "SessionSummary"),
        "loops": ("LoopCommand", "LoopOutcome"),
        "results": ("Deletion", "Problem", "Scrubbed", "SearchHit", "Stats"),
        "saving": ("SaveResult",),
        "startup": ("BootstrapProof",),
    }

    def __getattr__(name: str) -> Any:
        # These load on first use. asyncio alone takes longer to import than the rest of tlstore.
        if name == "aio":
            return import_module("tlstore.aio")
        for subject, names in _LAZY.items():
            if name in names:
                return getattr(getattr(operations, subject), name)
        raise AttributeError(f"module 'tlstore' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "aio"})
