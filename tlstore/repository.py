"""`open` and `SessionRepository`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Literal, Self

from tlstore.errors import InvalidInput, SessionBusy
from tlstore.model.header import DEFAULT_QUEUE
from tlstore.model.limits import check_count, check_id, check_seconds
from tlstore.model.policy import PersistencePolicy, tighten
from tlstore.model.where import Where
from tlstore.operations import Operations
from tlstore.results import Deletion, Problem, Progress, Scrubbed, Stats
from tlstore.scheduling import leases
from tlstore.storage.engine.connection import Options, Tx
from tlstore.storage.engine.database import Database
from tlstore.storage.engine.opening import resolve
from tlstore.transaction.access import Access
from tlstore.transcript import streams

if TYPE_CHECKING:
    from tlstore.execution import Execution


def _checked(progress: Progress | None) -> Progress | None:
    if progress is not None and not callable(progress):
        raise InvalidInput(f"progress must be a function of (done, total), not {type(progress).__name__}")
    return progress


def _diagnose(id: str | None, tx: Tx) -> str | None:
    from tlstore.maintenance.check import diagnose

    return diagnose(id, tx)


class SessionRepository(Operations):
    """An open store. Share it between threads; it may also cross `os.fork()`."""

    @property
    def path(self) -> str:
        """The real path of the database file, or `":memory:"`."""
        return self._access.database.path

    def acquire(self, id: str, run_id: str, *, ttl: float = 15.0, wait: float = 0.0, force: bool = False) -> Execution:
        """Take a session's lease, waiting up to `wait` seconds for it. Use the result in a `with` block.

        Others may take the session `ttl` seconds after this process stops renewing. `force` fences a live holder.
        Raises `NotFound`, or `SessionBusy` naming the holder.
        """
        from tlstore.execution import Execution
        from tlstore.scheduling import polling

        database, refusals = self._access.database, list[SessionBusy]()
        attempt = partial(leases.try_acquire, database, check_id(id), leases.check_terms(run_id, ttl), force, refusals)
        if (lease := polling.wait_for(database, leases.Free(id), attempt, check_seconds(wait, "wait"))) is None:
            raise refusals[0]
        return Execution(self._access, lease)

    def acquire_next(
        self, run_id: str, *, queues: Iterable[str] = (DEFAULT_QUEUE,), ttl: float = 15.0, wait: float = 0.0
    ) -> Execution | None:
        """Take the lease of the first ready session in `queues`, or return None after `wait` seconds.

        The highest priority goes first, and then the earliest arrival. Ready means waking input, an unclaimed
        answer, a satisfied or overdue wait, a timer, or a lease that expired; and neither backing off nor parked.
        """
        from tlstore.execution import Execution
        from tlstore.scheduling import polling

        database, terms = self._access.database, leases.check_queue_terms(run_id, ttl, queues)
        attempt = partial(leases.try_acquire_next, database, terms)
        lease = polling.wait_for(database, leases.Ready(terms.queues), attempt, check_seconds(wait, "wait"))
        return None if lease is None else Execution(self._access, lease)

    def prune(
        self,
        *,
        older_than: float | timedelta | None = None,
        keep_last: int | None = None,
        prefix: str | None = None,
        include_pinned: bool = False,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> Deletion:
        """Delete, as `delete` does, each root session and its descendants if they meet every criterion given.

        A family counts by its newest member: its `updated_at` must be `older_than` seconds ago, and not among
        the `keep_last` newest whose root's id has the `prefix`. One with a pinned member is neither deleted nor
        counted, and one with a lease, a timer or delayed input is `skipped`. Raises
        `InvalidInput` without a criterion.
        """
        from tlstore.maintenance.prune import prune

        return prune(self._access, older_than, keep_last, prefix, include_pinned, dry_run, _checked(progress))

    def erase(self, owner: str | None = None, *, where: Where | None = None, dry_run: bool = False) -> Deletion:
        """Remove everything of an `owner`, or else the sessions whose metadata matches `where`, names included.

        An owner has each session and state namespace whose name is `owner` or starts with `owner + "/"`. Descendants
        and pinned sessions go too, and runs are fenced. In the change feed the ids become `""`, for earlier deletions
        too. The rest of the store is then read, and `residue` names what still refers to them. Each family goes
        whole, and a repeat finishes an erase that was cut short. Raises `InvalidInput` unless given one selector.
        """
        from tlstore.maintenance.erase import erase

        return erase(self._access, owner, where, dry_run)

    def scrub(
        self, text: str | None = None, *, id: str | None = None, dry_run: bool = False, progress: Progress | None = None
    ) -> Scrubbed:
        """Mask every stored credential, or else the exact `text`, in one session or the whole store.

        The old text leaves the files as in `delete`, and each changed session's `context_epoch` advances. Media, ids,
        numbers, leased sessions and a format's own fields are not changed, and signed reasoning that has the text is
        dropped. `residue` names what may still hold the text. Raises `NotFound`.
        """
        from tlstore.maintenance.scrub import scrub

        return scrub(self._access, text, id, dry_run, _checked(progress))

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Write one consistent copy of the store to a new file with mode 0600, while others go on writing.

        The file appears whole or not at all. Raises `Conflict` if it exists, `NotFound` if its directory does not,
        and `StorageError` if the store is damaged.
        """
        from tlstore.maintenance.backup import backup

        backup(self._access, path)

    def check(self, *, rebuild_index: bool = False, progress: Progress | None = None) -> list[Problem]:
        """Read the whole store and return what is wrong with it, while others go on writing.

        It changes nothing, except that `rebuild_index` first builds the search index anew.
        """
        from tlstore.maintenance.check import check

        return check(self._access, rebuild_index, _checked(progress))

    def update_search_index(self) -> None:
        """Do now the indexing that the next `search` would, as an app can on a thread when it starts.

        A read-only repository keeps an index of its own, in a temporary file that has no name, until it is
        closed. Raises `InvalidInput` inside a transaction, `Timeout`, or `StorageError`.
        """
        from tlstore.search.query import update_index

        update_index(self._access)

    def stats(self) -> Stats:
        """Counts and sizes, without reading any message."""
        from tlstore.maintenance.stats import measure

        return measure(self._access)

    def close(self) -> None:
        """Wait for a write in progress, and close the file. Later calls raise `InvalidInput`.

        First, streams store their text, runs hand their work back, and removed text leaves the search index and WAL.
        """
        from tlstore.maintenance import leftovers

        database = self._access.database
        try:
            database.groups.drain()  # A run's queued writes need its lease.
            streams.finish_all(database)
            leases.hand_back_all(database)
            leftovers.remove_before_close(database)
        finally:
            database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<SessionRepository {self.path!r}>"


def open(
    path: str | os.PathLike[str],
    *,
    policy: PersistencePolicy | None = None,
    durability: Literal["full", "process"] = "full",
    timeout: float = 30.0,
    cache_bytes: int = 256 << 20,
    readonly: bool = False,
    require_lease: bool | None = None,
    allow_network_mount: bool = False,
) -> SessionRepository:
    """Open a store, creating the file with mode 0600 if it is missing. `":memory:"` keeps one in memory.

    `policy` filters every write. `durability="full"` survives power loss, and `"process"` only a crash of the
    process. `timeout` is the seconds that a write waits for the lock. `require_lease` is recorded in the file,
    and None leaves it as it is.

    Raises `Unsupported`, leaving the file untouched, if it is another program's, has a newer format or is on a
    network mount; `NotFound` if its directory is missing, or with `readonly` the file.
    """
    if durability not in ("full", "process"):
        raise InvalidInput(f"durability must be 'full' or 'process', not {durability!r:.60}")
    if require_lease not in (None, True, False):
        raise InvalidInput(f"require_lease must be True, False or None, not {require_lease!r:.60}")
    policy = tighten(policy, None)
    options = Options(
        resolve(path, readonly, allow_network_mount), durability, check_seconds(timeout, "timeout"), readonly
    )
    repository = SessionRepository(Access(Database(options, check_count(cache_bytes, "cache_bytes")), policy))
    repository._access.database.diagnose = _diagnose
    if require_lease is not None:
        try:
            leases.set_required(repository._access.database, require_lease)
        except BaseException:
            repository.close()
            raise
    return repository


def restore(
    backup: str | os.PathLike[str], path: str | os.PathLike[str], *, allow_network_mount: bool = False
) -> str | None:
    """Check a backup, then make it the store at `path`, whole or not at all, whatever files a crash left there.

    Returns the name under which the replaced store is kept beside it, or None if there was none. Snapshots and heads
    from before no longer apply. Raises `Conflict` if the store is open, and `StorageError` if the backup is damaged.
    """
    from tlstore.maintenance.restore import restore

    return restore(backup, path, allow_network_mount)
