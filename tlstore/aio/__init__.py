"""The same interface, awaited: `async with tlstore.aio.open(path) as repo`."""

from tlstore.aio.repository import Execution, SessionRepository, open
from tlstore.aio.sessions import DurableSession

__all__ = ["DurableSession", "Execution", "SessionRepository", "open"]
