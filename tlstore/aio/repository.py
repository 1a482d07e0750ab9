"""`open`, the repository and its runs, awaited."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Coroutine, Generator
from functools import partial, wraps
from types import TracebackType
from typing import Any, Generic, ParamSpec, Self, TypeVar

from tlstore import execution, repository
from tlstore.aio.operations import Operations
from tlstore.aio.wrapper import awaited
from tlstore.errors import Conflict, Error, SessionBusy
from tlstore.model.control import ChildWait
from tlstore.results import Receipt
from tlstore.scheduling import leases
from tlstore.scheduling.leases import Lease

P = ParamSpec("P")
C = TypeVar("C", "Execution", "SessionRepository")
_Run = execution.Execution
_Repository = repository.SessionRepository


class _Entered(Generic[C], Coroutine[Any, Any, C]):
    """The result of a call that can be awaited, or used directly in `async with`."""

    def __init__(self, opening: Coroutine[Any, Any, C]) -> None:
        self._opening: Coroutine[Any, Any, C] = opening

    def __await__(self) -> Generator[Any, None, C]:
        return self._opening.__await__()

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    async def __aenter__(self) -> C:
        self._opened: C = await self._opening
        return self._opened

    async def __aexit__(self, *outcome: Any) -> None:
        await self._opened.__aexit__(*outcome)


class Execution(Operations[_Run]):
    """`tlstore.Execution`, awaited. Use it in `async with`."""

    def __init__(self, sync: _Run) -> None:
        super().__init__(sync)
        self.id, self.run_id, self.epoch, self.attempt = sync.id, sync.run_id, sync.epoch, sync.attempt
        self.inherited_child_wait: ChildWait | None = sync.inherited_child_wait
        self._was_interrupted = self._is_refreshing = False

    @property
    def interrupted(self) -> bool:
        """Whether to stop. It never waits: while a store in memory is locked, it gives the last value seen."""
        try:
            header = self._sync._access.database.read_unless_locked(self._sync._lease.fence.check)
        except Conflict:
            self._was_interrupted = True
            return True
        if header is not None:
            self._was_interrupted = bool(header.interrupted)
        elif not self._is_refreshing:
            self._is_refreshing = True
            self._dispatcher.read(self._refresh_interrupted)
        return self._was_interrupted

    def _refresh_interrupted(self) -> None:
        """Wait for the lock in a thread, so that a store that is always busy cannot hide an interrupt."""
        with contextlib.suppress(Error):
            self._was_interrupted = self._sync.interrupted or self._was_interrupted
        self._is_refreshing = False

    @property
    def inbox_receipt(self) -> Receipt | None:
        """The one input that this run may admit, if it is restricted."""
        return self._sync.inbox_receipt

    restrict_inbox = awaited(_Run.restrict_inbox, "read")
    save_startup = awaited(_Run.save_startup, "encode_then_write")
    checkpoint_live_bootstrap = awaited(_Run.checkpoint_live_bootstrap, "encode_then_write")
    confirm_live_bootstrap = awaited(_Run.confirm_live_bootstrap)
    release = awaited(_Run.release)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await asyncio.shield(self._dispatcher.write(partial(self._sync.__exit__, kind, error, trace)))


class SessionRepository(Operations[_Repository]):
    """`tlstore.SessionRepository`, awaited. Writes that are waiting together share one commit."""

    @property
    def path(self) -> str:
        """The real path of the database file, or `":memory:"`."""
        return self._sync.path

    def acquire(
        self, id: str, run_id: str, *, ttl: float = 15.0, wait: float = 0.0, force: bool = False
    ) -> _Entered[Execution]:
        """Take a session's lease: `async with repo.acquire(...) as run`. Raises `NotFound` or `SessionBusy`."""

        async def take() -> Execution:
            attempt = partial(leases.try_acquire, self._sync._access.database, id, run_id, ttl, force)
            for pause in leases.pauses(wait):
                await asyncio.sleep(pause)
                taken = await self._dispatcher.write(attempt, self._give_back)
                if not isinstance(taken, SessionBusy):
                    return Execution(_Run(self._sync._access, taken))
                refusal = taken
            raise refusal

        return _Entered(take())

    async def acquire_next(self, run_id: str, *, ttl: float = 15.0, wait: float = 0.0) -> Execution | None:
        """Take the lease of the session that has been ready longest, or return None after `wait` seconds."""
        access = self._sync._access
        leases.check_terms(run_id, ttl)
        for pause in leases.pauses(wait):
            await asyncio.sleep(pause)
            if await self._dispatcher.read(partial(leases.any_ready, access.database)):
                attempt = partial(leases.try_acquire_next, access.database, run_id, ttl)
                if (lease := await self._dispatcher.write(attempt, self._give_back)) is not None:
                    return Execution(_Run(access, lease))
        return None

    prune = awaited(_Repository.prune, "long")
    erase = awaited(_Repository.erase, "long")
    scrub = awaited(_Repository.scrub, "long")
    backup = awaited(_Repository.backup, "long")
    check = awaited(_Repository.check, "long")
    stats = awaited(_Repository.stats, "read")

    def _give_back(self, taken: Lease | SessionBusy | None) -> None:
        """Release a lease that was taken for a caller who has been cancelled."""
        if isinstance(taken, Lease):
            release = self._dispatcher.write(partial(taken.release, failed=True))
            release.add_done_callback(asyncio.Future.exception)

    async def close(self) -> None:
        """Let the writes already made finish, and close the file."""
        await asyncio.shield(asyncio.ensure_future(self._close()))

    async def _close(self) -> None:
        dispatcher = self._dispatcher
        try:
            await dispatcher.drain()
        finally:
            await dispatcher.long(self._sync.close)
            dispatcher.stop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _opening(open_sync: Callable[P, _Repository]) -> Callable[P, _Entered[SessionRepository]]:
    @wraps(open_sync, assigned=("__name__", "__doc__"))
    def open(*args: P.args, **kwargs: P.kwargs) -> _Entered[SessionRepository]:
        async def opened() -> SessionRepository:
            return SessionRepository(await asyncio.to_thread(open_sync, *args, **kwargs))

        return _Entered(opened())

    return open


open = _opening(repository.open)


async def restore(
    backup: str | os.PathLike[str], path: str | os.PathLike[str], *, allow_network_mount: bool = False
) -> str | None:
    """`tlstore.restore`, in a thread."""
    return await asyncio.to_thread(repository.restore, backup, path, allow_network_mount=allow_network_mount)
