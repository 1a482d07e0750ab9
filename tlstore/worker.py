"""`Worker`: a ready-made loop that runs a handler on each ready session."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from tlstore.errors import InvalidInput
from tlstore.model.header import DEFAULT_QUEUE
from tlstore.model.limits import check_count, check_seconds, shown
from tlstore.repository import SessionRepository
from tlstore.scheduling import leases

if TYPE_CHECKING:
    from tlstore import aio
    from tlstore.aio.serving import Service


def _check_handler(handler: Callable[[Any], object]) -> None:
    """A handler that can never run would otherwise get every session parked."""
    import inspect

    if not callable(handler):
        raise InvalidInput(f"handler must be a function that takes a run, not {shown(handler)}")
    if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
        raise InvalidInput("handler must not yield: calling a generator function runs none of its code")
    try:
        inspect.signature(handler, follow_wrapped=False).bind(None)
    except TypeError as error:
        raise InvalidInput(f"handler must take one argument, the run: {error}") from None
    except ValueError:  # A function written in C may have no signature.
        pass


class Worker:
    """Calls `handler(run)` for each ready session of `queues`, up to `concurrency` at once.

    `store` is a path or an open repository, which is left open. A plain handler runs in a thread and gets an
    `Execution`; an async one runs in a task and gets an `aio.Execution`. A session is parked after `max_attempts`
    runs in a row that raised, killed the process, or neither stored anything nor read the input that woke them.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | SessionRepository | aio.SessionRepository,
        handler: Callable[[Any], object],
        queues: Iterable[str] = (DEFAULT_QUEUE,),
        concurrency: int = 1,
        max_attempts: int = 10,
        ttl: float = 15.0,
        grace: float = 30.0,
    ) -> None:
        blocking = getattr(store, "sync", store)
        if not isinstance(blocking, str | os.PathLike | SessionRepository):
            raise InvalidInput(f"store must be a path or an open repository, not {shown(store)}")
        _check_handler(handler)
        self._store, self._handler = blocking, handler
        terms = leases.check_queue_terms("worker", ttl, queues)
        self._terms = terms._replace(max_attempts=check_count(max_attempts, "max_attempts", 1))
        self._concurrency, self._grace = check_count(concurrency, "concurrency", 1), check_seconds(grace, "grace")
        self._service: Service | None = None
        self._stopped = False

    def run(self) -> None:
        """Serve until stopped.

        On the main thread, SIGTERM and Ctrl-C call `stop`. A second one ends the grace, and a third has its usual
        effect, for a handler that will not end.
        """
        import asyncio
        import signal
        import threading

        if asyncio._get_running_loop() is not None:
            raise InvalidInput("run() would block this thread's event loop; use `await worker.serve()`")
        received = []

        def restore_signals() -> None:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

        def on_signal(number: int, _: object) -> None:
            received.append(number)
            self._stop(0.0 if len(received) > 1 else self._grace)
            if len(received) > 1:
                restore_signals()

        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
        earlier = {number: signal.signal(number, on_signal) for number in numbers}
        try:
            asyncio.run(self.serve())
        finally:
            restore_signals()

    async def serve(self) -> None:
        """Serve on the running loop until stopped. Cancelling it hands all work back at once."""
        from tlstore.aio.serving import Service

        if self._service is not None:
            raise InvalidInput("this worker is already serving; raise its concurrency, or make another")
        terms = self._terms._replace(run_id=f"worker-{os.getpid()}")
        service = self._service = Service(self._handler, terms, self._concurrency)
        try:
            if not self._stopped:
                await service.serve(self._store)
        finally:
            self._service = None

    def stop(self) -> None:
        """Take no more work, for good. It returns at once, and may be called from any thread or a handler.

        Runs get `grace` seconds to finish. Then async handlers are cancelled, plain ones are fenced, and their
        work is handed back.
        """
        self._stop(self._grace)

    def _stop(self, grace: float) -> None:
        self._stopped = True
        if (service := self._service) is not None:
            service.stop(grace)
