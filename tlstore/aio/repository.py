"""`open`, the repository and its runs, awaited."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Coroutine, Generator, Iterable
from functools import partial, wraps
from types import TracebackType
from typing import Any, Generic, ParamSpec, Self, TypeVar

from tlstore import execution, repository
from tlstore.aio import waiting
from tlstore.aio.operations import Operations
from tlstore.aio.wrapper import awaited
from tlstore.errors import Conflict, Error
from tlstore.model.control import ChildWait
from tlstore.model.header import DEFAULT_QUEUE
from tlstore.model.limits import check_id, check_seconds
from tlstore.results import Receipt
from tlstore.scheduling import leases

P = ParamSpec("P")
C = TypeVar("C", bound="Execution | SessionRepository | None")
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
        if self._opened is not None:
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
    confirm_live_bootstrap = awaited(_Run.confirm_live_bootstrap, "write_once")
    release = awaited(_Run.release, "write_once")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await asyncio.shield(self._dispatcher.write_once(partial(self._sync.__exit__, kind, error, trace)))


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
            access, terms = self._sync._access, leases.check_terms(run_id, ttl)
            lease = await waiting.acquire(access.database, check_id(id), terms, force, check_seconds(wait, "wait"))
            return Execution(_Run(access, lease))

        return _Entered(take())

    def acquire_next(
        self, run_id: str, *, queues: Iterable[str] = (DEFAULT_QUEUE,), ttl: float = 15.0, wait: float = 0.0
    ) -> _Entered[Execution | None]:
        """Take the lease of the first ready session in `queues`, or give None after `wait` seconds.

        Await it, or use it as `async with repo.acquire_next(...) as run`.
        """

        async def take() -> Execution | None:
            access, terms = self._sync._access, leases.check_queue_terms(run_id, ttl, queues)
            take_next = partial(leases.take_next, access.database, terms)
            lease = await waiting.take_when_ready(access.database, terms.queues, take_next, check_seconds(wait, "wait"))
            return None if lease is None else Execution(_Run(access, lease))

        return _Entered(take())

    prune = awaited(_Repository.prune, "long")
    erase = awaited(_Repository.erase, "long")
    scrub = awaited(_Repository.scrub, "long")
    backup = awaited(_Repository.backup, "long")
    check = awaited(_Repository.check, "long")
    update_search_index = awaited(_Repository.update_search_index, "long")
    stats = awaited(_Repository.stats, "read")

    async def close(self) -> None:
        """Let the writes already made finish, hand back the work of open runs, and close the file."""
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
