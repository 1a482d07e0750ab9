"""The same interface, awaited: `async with tlstore.aio.open(path) as repo`."""

from tlstore.aio.operations import DurableSession, Stream
from tlstore.aio.repository import Execution, SessionRepository, open, restore

__all__ = ["DurableSession", "Execution", "SessionRepository", "Stream", "open", "restore"]
