"""Taking, renewing, ending and respecting leases."""

import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from tlstore.errors import Conflict, Error, InvalidInput, SessionBusy
from tlstore.model.codec import encode
from tlstore.model.control import is_overdue
from tlstore.model.header import Header
from tlstore.model.limits import check_id, check_seconds
from tlstore.scheduling import queue
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import inbox, sessions
from tlstore.storage.tables.editor import Editor
from tlstore.transaction.access import Access, Fence

# How often a waiting worker or watcher looks at the store.
POLL_SECONDS = 0.015


def is_leased(header: Header, now: float) -> bool:
    return header.run_id is not None and header.due_at is not None and header.due_at > now


def busy(header: Header) -> SessionBusy:
    return SessionBusy(
        f"session {header.id!r} is leased to run {header.run_id!r}; wait for it, or send input with inbox.deliver"
    )


def guard_transcript(access: Access, tx: Tx, header: Header) -> None:
    """Refuse a transcript write that the lease does not allow. One after expiry fences the old run."""
    if (header.run_id is None and not tx.require_lease) or access.fence_on(header) is not None:
        return
    if is_leased(header, tx.now):
        raise busy(header)
    if tx.require_lease:
        raise SessionBusy(f"this store requires a lease to write to session {header.id!r}; use repo.acquire")
    _advance(tx, header, run_id=None, due_at=None, woken_at=header.woken_at or header.due_at)
    queue.reschedule(tx, header)


def edit(access: Access, tx: Tx, header: Header) -> Editor:
    """Start changing a transcript. Every such change begins here and ends in `finish_edit`."""
    guard_transcript(access, tx, header)
    return Editor(tx, header)


def finish_edit(editor: Editor, **columns: Any) -> None:
    editor.finish(**columns)
    if editor.header.holds:
        queue.clear_answered_calls(editor.tx, editor.header, editor.stored)


def _advance(tx: Tx, header: Header, **columns: Any) -> None:
    """Start a new epoch, which fences the last run and rejects the commands bound to it."""
    for command in inbox.pending(tx, header, inbox.LOOP):
        inbox.settle(tx, header, command, "rejected", encode({"reason": "its run has ended", "loop": None}))
    sessions.update(tx, header, epoch=header.epoch + 1, interrupted=0, **columns)


class Lease(NamedTuple):
    """A lease just taken: the run's access, its fence, and how long each renewal lasts."""

    access: Access
    fence: Fence
    ttl: float


def check_terms(run_id: str, ttl: float) -> float:
    check_id(run_id, "run id")
    if not (seconds := check_seconds(ttl, "ttl")):
        raise InvalidInput("ttl must be more than zero seconds")
    return seconds


def _take(access: Access, tx: Tx, header: Header, run_id: str, ttl: float) -> Lease:
    # A run that is forced out hands over whatever work it had taken.
    was_ready = header.ready_at is not None or header.run_id is not None or is_overdue(header.due_at, tx.now)
    _advance(
        tx,
        header,
        run_id=run_id,
        due_at=tx.now + ttl,
        ready_at=None,
        woken_at=None,
        attempt=header.attempt + 1,
    )
    fence = Fence(header.copy(), queue.holds_of(tx, header), tx.now, was_ready)
    tx.on_rollback.append(lambda: setattr(fence, "released", True))
    return Lease(Access(access.database, access.policy, fence), fence, ttl)


def try_acquire(access: Access, id: str, run_id: str, ttl: float, force: bool) -> Lease | SessionBusy:
    """One attempt. A live lease is noticed without queueing for the write lock."""
    check_id(id)
    ttl = check_terms(run_id, ttl)
    seen = access.read(lambda tx: sessions.get(tx, id).copy())
    if not force and is_leased(seen, time.time()):
        return busy(seen)

    def body(tx: Tx) -> Lease | SessionBusy:
        header = sessions.get(tx, id)
        return busy(header) if not force and is_leased(header, tx.now) else _take(access, tx, header, run_id, ttl)

    return access.write(body)


def any_ready(access: Access) -> bool:
    return access.read(lambda tx: sessions.longest_ready(tx, time.time())) is not None


def try_acquire_next(access: Access, run_id: str, ttl: float) -> Lease | None:
    ttl = check_terms(run_id, ttl)

    def body(tx: Tx) -> Lease | None:
        id = sessions.longest_ready(tx, tx.now)
        return None if id is None else _take(access, tx, sessions.get(tx, id), run_id, ttl)

    return access.write(body) if any_ready(access) else None


def release(lease: Lease, failed: bool) -> None:
    """End a lease, unless it is lost already. A failed run that had taken work leaves the session ready."""
    fence = lease.fence

    def body(tx: Tx) -> None:
        try:
            header = fence.check(tx)
        except Conflict:
            return
        tx.on_commit.append(lambda: setattr(fence, "released", True))
        if failed:
            woken_at = header.woken_at or (tx.now if fence.was_ready or fence.took_work else None)
            _advance(tx, header, run_id=None, due_at=None, woken_at=woken_at)
            queue.reschedule(tx, header)
        else:
            queue.clear_spent(tx, header, fence.acquired_at, fence.holds)
            # A run that gave up on an abandoned call counts as an attempt, so the next one admits input past it.
            attempt = header.attempt if fence.stalled_at == header.head else 0
            _advance(tx, header, run_id=None, due_at=None, attempt=attempt)
            queue.reschedule_after_run(tx, header, fence)
        if header.ready_at is not None and header.ready_at <= fence.acquired_at:
            # It has had its turn. At the head of the queue, one session that always fails would starve the rest.
            sessions.update(tx, header, ready_at=tx.now)

    lease.access.database.write(body)


def interrupt(access: Access, id: str) -> bool:
    def body(tx: Tx) -> bool:
        header = sessions.get(tx, id)
        if header.run_id is not None and not header.interrupted:
            sessions.touch(tx, header, interrupted=1)
        return header.run_id is not None

    check_id(id)
    return access.write(body)


def keep_alive(lease: Lease) -> threading.Event:
    """Renew a lease in the background until the returned event is set, or nothing uses the run any more."""
    stop = threading.Event()
    arguments = weakref.ref(lease.access), lease.fence, lease.ttl, stop
    threading.Thread(target=_renew, args=arguments, name="tlstore-lease", daemon=True).start()
    return stop


def _renew(reference: "weakref.ref[Access]", fence: Fence, ttl: float, stop: threading.Event) -> None:
    while not stop.wait(min(ttl / 3, 3600)) and (access := reference()) is not None:
        try:
            access.database.write(lambda tx: sessions.update(tx, fence.check(tx), due_at=tx.now + ttl))
        except (Conflict, InvalidInput):
            return
        except Error:
            pass  # A busy lock or a full disk may pass, and expiry alone fences nobody.
        del access


def pauses(wait: float) -> Iterator[float]:
    """How long to sleep before each attempt of a call that may wait: not at all before the first."""
    deadline = time.monotonic() + check_seconds(wait, "wait")
    yield 0.0
    while (left := deadline - time.monotonic()) > 0:
        yield min(left, POLL_SECONDS)


def require_lease(access: Access, required: bool) -> None:
    if access.read(sessions.requires_lease) != required:
        access.write(lambda tx: sessions.set_require_lease(tx, required))
