"""What each call does inside its transaction, a module a subject.

`operations.subject` imports that module on first use. Turns and reads load with the package, and a program
pays for the other subjects only if it calls them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tlstore.model.lazy import importing

__all__ = [
    "backup",
    "branching",
    "checking",
    "children",
    "inbox",
    "listing",
    "loops",
    "permissions",
    "questions",
    "records",
    "removal",
    "results",
    "rewrites",
    "saving",
    "scrubbing",
    "search",
    "startup",
    "state",
    "stats",
    "tasks",
    "usage",
]

if TYPE_CHECKING:
    from tlstore.operations import (
        backup,
        branching,
        checking,
        children,
        inbox,
        listing,
        loops,
        permissions,
        questions,
        records,
        removal,
        results,
        rewrites,
        saving,
        scrubbing,
        search,
        startup,
        state,
        stats,
        tasks,
        usage,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with importing:
            return import_module(f"{__name__}.{name}")
