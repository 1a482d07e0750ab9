"""The same interface, awaited: `async with tlstore.aio.open(path) as repo`.

`watch` takes `async for`, and `acquire`, `acquire_next` and `stream` take `async with`. `atomically` stands in for
`transaction`, and `.sync` is the blocking object.
"""

from tlstore.aio.operations import DurableSession, Stream
from tlstore.aio.repository import Execution, SessionRepository, open, restore

__all__ = ["DurableSession", "Execution", "SessionRepository", "Stream", "open", "restore"]
