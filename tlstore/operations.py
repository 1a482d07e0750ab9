"""`Operations`: the operations that a repository and a run share."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from importlib import import_module
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal

from tlstore.durable import DurableSession
from tlstore.model.header import Status
from tlstore.model.session import Session
from tlstore.model.where import Where
from tlstore.results import Change, Deletion, SaveResult, SearchHit, SessionSummary
from tlstore.scheduling import leases
from tlstore.transaction.access import Handle
from tlstore.transcript import saving, snapshots

if TYPE_CHECKING:
    from tlstore.control.children import Children
    from tlstore.control.inbox import Inbox
    from tlstore.control.loops import Loops
    from tlstore.control.permissions import Permissions
    from tlstore.control.questions import Questions
    from tlstore.control.queue import Queue
    from tlstore.control.records import Records
    from tlstore.control.state import SharedState
    from tlstore.control.tasks import Tasks
    from tlstore.control.usage import Usage
    from tlstore.port import StorePersistence


class _LazyHandle:
    """An attribute whose module is imported, and whose handle is made, when it is first read.

    `cached_property` would do so under a lock, which a fork could leave held.
    """

    def __init__(self, module: str, cls: str) -> None:
        self._module, self._cls = module, cls

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Handle | None, owner: type) -> Any:
        if instance is None:
            return self
        handle = getattr(import_module(f"tlstore.{self._module}"), self._cls)(instance._access)
        return vars(instance).setdefault(self._name, handle)


def _lazy(module: str, cls: str) -> Any:
    return _LazyHandle(module, cls)


class Operations(Handle):
    """The calls that a repository and a run share. Each is one transaction, and may be made from any thread.

    A write raises `Timeout` if the lock stays taken, and `StorageError` if the disk fails. A change to a
    transcript raises `SessionBusy` while another run holds its lease. Saving a snapshot of a deleted session
    raises `SessionDeleted`.
    """

    children: Children = _lazy("control.children", "Children")
    inbox: Inbox = _lazy("control.inbox", "Inbox")
    loops: Loops = _lazy("control.loops", "Loops")
    permissions: Permissions = _lazy("control.permissions", "Permissions")
    questions: Questions = _lazy("control.questions", "Questions")
    queue: Queue = _lazy("control.queue", "Queue")
    records: Records = _lazy("control.records", "Records")
    state: SharedState = _lazy("control.state", "SharedState")
    tasks: Tasks = _lazy("control.tasks", "Tasks")
    usage: Usage = _lazy("control.usage", "Usage")
    persistence: StorePersistence = _lazy("port", "StorePersistence")

    def transaction(self) -> contextlib.AbstractContextManager[None]:
        """Commit every call that this thread makes inside the block together, or none of them.

        The block holds the write lock, so keep it short. Snapshots are updated when the outermost block commits.
        Do not await in it: a write by another task on this thread raises `InvalidInput`.
        """
        lease = self._access.lease
        return self._access.database.block(None if lease is None else lease.fence.check)

    def durable(self, id: str, *, create: bool = True) -> DurableSession:
        """A handle for writing a session turn by turn. Without `create`, a missing one raises `NotFound`."""
        return DurableSession(self._access, snapshots.lifetime(self._access, id, create))

    def load(self, id: str, *, cached: bool = True) -> Session | None:
        """A private snapshot of the latest state, or None. The cache is checked against the store every time."""
        return snapshots.load(self._access, id, use_cache=cached)

    def load_control_plane(self, id: str) -> Session | None:
        """A snapshot without the messages, or None. No save of it can remove any."""
        return snapshots.load(self._access, id, messages=False)

    def create(
        self,
        id: str,
        *,
        model: str | None = None,
        parent_id: str | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> Session:
        """Create a session. Raises `Conflict` if the id exists, and `NotFound` if the parent does not."""
        return snapshots.create(self._access, id, model, parent_id, metadata, exist_ok=False)

    def load_or_create(
        self,
        id: str,
        *,
        model: str | None = None,
        parent_id: str | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> Session:
        """Load a session, or atomically create it with these values."""
        return snapshots.create(self._access, id, model, parent_id, metadata, exist_ok=True)

    def save(self, session: Session, *, strict: bool = False) -> SaveResult:
        """Merge the snapshot's changes with everyone else's, and bring it up to date in place.

        Where both changed the same thing, the store wins the title, pin, status and messages and the caller wins
        the rest; the result lists each. With `strict`, any other change since the load raises `Conflict`.
        Reordering messages raises `InvalidInput`, and adding some after a rewind raises `Conflict`. Through
        the session's run a person's title stays, and only that run may change the status.
        """
        return saving.save(self._access, session, strict)

    def checkpoint(self, session: Session) -> SaveResult:
        """`save`, except that messages trimmed from the snapshot stay stored, and are not loaded into it again."""
        return saving.checkpoint(self._access, session)

    def finalize(self, session: Session) -> SaveResult:
        """A run's last checkpoint, which settles the status against the store.

        `running` becomes `suspended` if a wait or question remains, and `completed` if not. `suspended` with none
        left becomes `idle`, and so does `completed` while waking input is unread. Raises `SessionBusy` where a
        write to the transcript would.
        """
        return saving.finalize(self._access, session)

    def save_control_plane(self, session: Session) -> SaveResult:
        """`save` of everything but the messages, which it neither reads nor writes."""
        return saving.checkpoint(self._access, session, messages=False)

    def update(self, id: str, mutate: Callable[[Session], object], *, touch: bool = True) -> Session | None:
        """Call `mutate` once on the latest state, under the write lock, and save it. Returns None if absent.

        If `mutate` raises, nothing is written. `touch=False` leaves `updated_at` as it is, for a migration.
        """
        return saving.update(self._access, id, mutate, touch)

    def rename(self, id: str, title: str | None, *, generated: bool = False) -> bool:
        """Set the title. A generated one never replaces a person's, and then returns False. Raises `NotFound`."""
        return self._access.write_session(id, lambda session: session.rename(title, generated=generated))

    def checkpoint_retrieval_window(self, base: Session, staged: Session) -> SaveResult:
        """Commit `staged.archive(...)`, where `staged` is a copy of `base`, and update both.

        As in every staged rewrite, the unsaved changes of `base` commit too and others' new messages are kept.
        Any other difference raises `InvalidInput`. If a message of `base` has changed in the store it raises
        `Conflict`, and nothing changes.
        """
        from tlstore.transcript import rewrites

        return rewrites.retrieval_window(self._access, base, staged)

    def checkpoint_prompt_rewrite(self, base: Session, staged: Session) -> SaveResult:
        """Commit a staged change to the content of system or developer messages."""
        from tlstore.transcript import rewrites

        return rewrites.prompt_rewrite(self._access, base, staged)

    def checkpoint_manual_archive_rejection(self, base: Session, staged: Session) -> SaveResult:
        """Commit one `staged.reject_archive_request(call_id, reason)`."""
        from tlstore.transcript import rewrites

        return rewrites.manual_archive_rejection(self._access, base, staged)

    def checkpoint_manual_archive_consumption(self, base: Session, staged: Session) -> SaveResult:
        """Commit one `staged.consume_archive_request(call_id)`, so that a restart does not repeat the request.

        Raises `InvalidInput` if the request failed, and `Conflict` if it has been consumed or rejected.
        """
        from tlstore.transcript import rewrites

        return rewrites.manual_archive_consumption(self._access, base, staged)

    def interrupt(self, id: str) -> bool:
        """Set `interrupted` on the session's present run and no later one. Returns whether it has a run."""
        return self._access.write_session(id, lambda session: leases.interrupt(session.tx, session.header))

    def list(
        self,
        *,
        prefix: str | None = None,
        parent_id: str | EllipsisType | None = ...,
        pinned: bool | None = None,
        where: Where | None = None,
        status: Status | None = None,
        title: str | None = None,
        order: Literal["change", "updated", "message"] = "change",
        metadata_keys: Iterable[str] | None = None,
        cursor: int | SessionSummary | None = None,
        limit: int = 50,
    ) -> builtins.list[SessionSummary]:
        """Summaries of the sessions that pass every filter, newest first. Pass the last as `cursor` for the next page.

        `parent_id=None` lists only roots. Each metadata key in `where` must equal its value or be a list that holds
        it, and None matches a key that is absent or null. `title` is a part of the title, in any case or accent.
        `order="change"` goes by revision, which maintenance advances too, `"updated"` by `updated_at`, and
        `"message"` by `last_message_at`. Raises `InvalidInput`.
        """
        from tlstore.transcript import listing

        chosen = listing.selection_of(
            self._access, prefix=prefix, parent_id=parent_id, pinned=pinned, status=status, title=title, where=where
        )
        return listing.summaries(self._access, chosen, order, cursor, limit, metadata_keys)

    def count(
        self,
        *,
        prefix: str | None = None,
        parent_id: str | EllipsisType | None = ...,
        pinned: bool | None = None,
        where: Where | None = None,
        status: Status | None = None,
        title: str | None = None,
    ) -> int:
        """How many sessions `list` would give for these filters."""
        from tlstore.transcript import listing

        chosen = listing.selection_of(
            self._access, prefix=prefix, parent_id=parent_id, pinned=pinned, status=status, title=title, where=where
        )
        return listing.count(self._access, chosen)

    def watch(
        self, after: int | None = None, *, id: str | None = None, timeout: float | None = None
    ) -> Iterator[Change]:
        """Yield changes and deletions from any process, after a revision or from now.

        Changes to one session that come in quick succession may arrive as one. It ends after `timeout` seconds
        without a change, and may be abandoned at any point.
        """
        from tlstore.transcript.feed import Feed

        return iter(Feed(self._access, after, id, timeout))

    def rewind(self, id: str, *, before: str) -> int:
        """Remove one message and all later ones, with their questions and waits, and return how many.

        What a removed summary covered is unarchived, and a retry of a removed turn conflicts. The lines that fork
        after the message go too, but not its alternatives. It may itself be set aside. Raises `NotFound`.
        """
        from tlstore.transcript import branches

        return branches.rewind(self._access, id, before)

    def branch(self, id: str, *, before: str) -> int:
        """Set one message and all later ones aside, and return how many. What is appended next is an alternative to it.

        It counts as a `rewind` for snapshots, questions and waits, and aborts any turn that has a draft. Raises
        `NotFound`, or `Conflict` if the message is already set aside.
        """
        from tlstore.transcript import branches

        return self._access.write_session(id, lambda session: branches.branch(session, before))

    def switch(self, id: str, *, to: str) -> None:
        """Make the line through a message the transcript, down to where it last ended, and set aside what it replaces.

        It counts as `branch` does, unless the message is in the transcript already. Raises `NotFound`.
        """
        from tlstore.transcript import branches

        self._access.write_session(id, lambda session: branches.switch(session, to))

    def fork(self, id: str, new_id: str, *, before: str | None = None) -> Session:
        """Create an independent session with this one's title, model, metadata, and history before a message.

        The policy filters the copy, and large bodies are shared. Past 10,000 messages, the snapshot reads them when
        it is first used. Raises `NotFound`, or `Conflict` if `new_id` exists.
        """
        from tlstore.transcript import forking

        return forking.fork(self._access, id, new_id, before)

    def search(
        self,
        query: str,
        *,
        id: str | None = None,
        prefix: str | None = None,
        where: Where | None = None,
        role: str | None = None,
        since: float | datetime | None = None,
        until: float | datetime | None = None,
        partial: bool = False,
        set_aside: bool = False,
        per_session: int | None = None,
        cursor: SearchHit | None = None,
        limit: int = 20,
    ) -> builtins.list[SearchHit]:
        """The messages that have every word of the query and pass every filter, best first, archived ones included.

        Words are literal, punctuation included, in any case or accent; quotes around one and a sentence's marks
        after it only rank. With `partial`, the last may be the start of a word. `prefix` and `where` choose sessions
        as in `list`, and times run from `since` up to but not including `until`. `set_aside` adds other branches.
        For the next page, pass the last hit as `cursor`; `per_session` is the most from one session on all pages.

        A message is found as soon as its write has returned, and credentials never are. The first search builds the
        index. If the index cannot be written or is damaged, the search reads what it lacks instead. A read-only
        repository that has had to read much keeps a private index from its next search on. Raises `InvalidInput`,
        or `NotFound` for an unknown `id`.
        """
        from tlstore.search.filters import check_filters
        from tlstore.search.query import find

        filters = check_filters(self._access, id=id, prefix=prefix, where=where, role=role, since=since, until=until)
        return find(
            self._access,
            query,
            filters,
            partial=partial,
            set_aside=set_aside,
            per_session=per_session,
            cursor=cursor,
            limit=limit,
        )

    def delete(self, id: str, *, dry_run: bool = False) -> Deletion:
        """Delete a session with its descendants. An unknown id deletes nothing.

        Their text leaves the file, the WAL and the index, or `residue` says what is left. Their ids stay in the
        change feed. Raises `SessionBusy` if any of them is leased to another run.
        """
        from tlstore.maintenance.delete import delete

        return delete(self._access, id, dry_run)
