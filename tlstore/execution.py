"""`Execution`: a run that owns one session."""

from __future__ import annotations

from collections.abc import Callable
from types import TracebackType
from typing import Self, TypeVar

from tlstore._fastmerge import copy_tree
from tlstore.control import startup
from tlstore.control.startup import BootstrapProof
from tlstore.errors import Conflict, Error, InvalidInput
from tlstore.model.control import ChildWait, wait_in
from tlstore.model.limits import check_seconds
from tlstore.model.session import Session
from tlstore.operations import Operations
from tlstore.results import Receipt, SaveResult
from tlstore.scheduling import leases
from tlstore.scheduling.leases import Lease
from tlstore.scheduling.queue import RELEASED_AS_FAILED, Ending, Outcome
from tlstore.transaction.access import Access

T = TypeVar("T")


class Execution(Operations):
    """The session operations under a lease. Each one, loads included, raises `Fenced` once the lease is lost.

    `id` is the session's. `attempt` counts the runs that took work since one ended cleanly, and this one. The
    lease renews itself until the `with` block ends. If the block raises after taking work, the work is retried with
    backoff. Cancellation and Ctrl-C hand it back.
    """

    def __init__(self, access: Access, lease: Lease) -> None:
        super().__init__(Access(access.database, access.policy, lease))
        start = lease.fence.start
        self.id: str = start.id
        self.run_id: str = start.run_id or ""
        self.epoch: int = start.epoch
        self.attempt: int = start.attempt
        self._lease = lease
        self._receipt: Receipt | None = None

    @property
    def inherited_child_wait(self) -> ChildWait | None:
        """The wait that was stored when this run began."""
        return wait_in(copy_tree(self._lease.work.holds))

    @property
    def interrupted(self) -> bool:
        """Whether to stop: `interrupt` was called for this run, or it has lost the session."""
        try:
            return bool(self._access.database.read(self._lease.fence.check).interrupted)
        except Conflict:
            return True

    @property
    def inbox_receipt(self) -> Receipt | None:
        """The one input that this run may admit, if it is restricted."""
        return self._receipt

    def restrict_inbox(self, receipt: Receipt) -> None:
        """Admit only this delivery from now on. Raises `Conflict` if the run is restricted to another."""
        startup.restrict_inbox(self._access, self._lease, receipt)
        self._receipt = receipt

    def save_startup(self, session: Session, expected: Session) -> SaveResult:
        """Checkpoint, unless `metadata_version`, the permission or the questions differ from `expected`'s.

        Raises `Conflict` if they do.
        """
        return startup.save_startup(self._access, self._lease, session, expected)

    def checkpoint_live_bootstrap(self, session: Session) -> BootstrapProof:
        """Checkpoint, and return a one-shot proof that no input is pending. Raises `Conflict` if some is."""
        return startup.checkpoint_bootstrap(self._access, self._lease, session)

    def confirm_live_bootstrap(self, proof: BootstrapProof, publish: Callable[[], T]) -> T:
        """Use up the proof, call `publish` under the write lock, and return its result.

        Raises `Conflict` without calling it if the owner or the transcript has changed, or anything has been
        delivered since, even if it was cancelled.
        """
        return startup.confirm_bootstrap(self._access, self._lease, proof, publish)

    def release(self, *, failed: bool = False, retry_after: float | None = None) -> None:
        """Give the lease up. It does nothing if the lease is already lost, or in a forked child.

        `failed` counts as raising does. `retry_after` hands the work back for that many seconds, and is no attempt.
        """
        if retry_after is None:
            self._end(Ending(Outcome.FAILED, RELEASED_AS_FAILED) if failed else leases.DONE)
        elif failed:
            raise InvalidInput(f"session {self.id!r}: a run fails or is handed back; pass failed or retry_after")
        else:
            self._end(Ending(Outcome.HANDED_BACK, retry_after=check_seconds(retry_after, "retry_after")))

    def _end(self, ending: Ending) -> None:
        if self._lease.fence.is_ours():
            self._lease.release(ending)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        try:
            if isinstance(error, Exception | SystemExit):
                self._end(leases.failure(error))
            else:
                self._end(leases.DONE if error is None else leases.INTERRUPTED)
        except Error:
            # The block's own error is the one to report. The lease will expire.
            if error is None:
                raise

    def __repr__(self) -> str:
        return f"<Execution {self.run_id!r} of {self.id!r} epoch={self.epoch}>"
