"""Saving a snapshot in three phases: capture it before the lock, apply it under the lock, publish it on commit."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from tlstore._fastmerge import diff, merge, same
from tlstore.errors import Conflict, InvalidInput, SessionDeleted
from tlstore.model.control import GUARDED, METADATA, STAGED_TASKS, Fields
from tlstore.model.header import Header
from tlstore.model.limits import check_flag, check_id
from tlstore.model.merge import (
    SCALARS,
    Content,
    LostEdit,
    Pending,
    State,
    lost_metadata,
    merge_scalars,
    replay,
    scalars_of,
)
from tlstore.model.session import Session
from tlstore.model.transcript import Transcript
from tlstore.results import SaveResult
from tlstore.scheduling import holds
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, sessions
from tlstore.transaction.access import Access, run_callback
from tlstore.transaction.session import SessionTx
from tlstore.transcript import snapshots
from tlstore.transcript.merging import TranscriptMerge


def check_snapshot(snapshot: object) -> Session:
    if not isinstance(snapshot, Session):
        raise InvalidInput(f"expected a Session, not {type(snapshot).__name__}; get one from load")
    return snapshot


class Save:
    """One write of one snapshot. With `keep` it removes no message, and without `messages` it ignores them.

    Constructing it captures the snapshot as `seen`, on its stored `base`. In a transaction, call `begin`, `apply`
    and `publish`. A caller may refuse the save before `apply`, and add its own changes before `publish`.
    """

    def __init__(self, access: Access, snapshot: Session, *, keep: bool = True, messages: bool = True) -> None:
        self._access, self._snapshot = access, check_snapshot(snapshot)
        self._keep, self._messages, self._through_port = keep, messages, snapshot._through_port
        self._capture()

    def _capture(self) -> None:
        snapshot = self._snapshot
        if snapshot._consumed:
            raise InvalidInput("the snapshot holds a staged consumed mark; commit it with checkpoint_manual_archive_*")
        self._pending, base = snapshot._pending, snapshot._base
        self._origin = base.header
        self.seen = content = snapshot._capture(messages=self._messages)
        if self._pending is not None:
            # An earlier save in this transaction has not been published yet.
            base, now = self._pending.result(), snapshot._capture()
            if self._messages:
                earlier = self._pending.seen.messages()
                diff(earlier, len(earlier), now.messages())  # raises if they were reordered
            content = replay(self._pending.seen, base.content(), now)
        elif not base.header.revision:
            base = State(Header(), {}, Transcript.of([], 0, 0))
            if not self._messages:
                self.seen = content._replace(log=base.transcript.log)
        self.base, self._content = base, content
        ours = content if self._messages else base.content()
        self._merge = TranscriptMerge(self._access.policy, base.transcript, ours, self._keep)
        old = base.fields.get(METADATA, {})
        self._encoded = {
            key: self._access.encode_under(key, value, f"metadata[{key!r}]")
            for key, value in (() if content.metadata is old else content.metadata.items())
            if key not in old or not same(old[key], value)
        }

    def begin(self, tx: Tx, *, will_edit: bool = False) -> SessionTx:
        """Find or create the session, and read what others have changed in its transcript since the base.

        Pass `will_edit` if the caller changes messages too, so that a snapshot loaded without any gets them.
        """
        if self._snapshot._pending is not self._pending or self._snapshot._base.header is not self._origin:
            self._capture()
        self._session, self._lost = self._open(tx), list[LostEdit]()
        self._merges = self._messages and bool(self.base.transcript.loaded or self._merge or will_edit)
        if self._merges:
            self._merge.begin(self._session, self._lost)
        return self._session

    def require_base_intact(self) -> None:
        """Raise `Conflict` if another writer has edited, archived or removed a message of the base."""
        if (message := self._merge.changed_by_others()) is not None:
            raise Conflict(
                f"message {message.id!r} of session {self._origin.id!r} changed while the rewrite was staged; "
                "load the session and stage it again"
            )

    def was_changed_by_others(self, position: int) -> bool:
        return position in self._merge.theirs

    def apply(self, first: frozenset[str] = frozenset()) -> None:
        """Merge into the store. New messages with the ids `first` go ahead of what others appended meanwhile."""
        if self._merges:
            self._merge.apply(first)
        self._fields = self._merge_fields(self._merge_scalars())
        self._fields_revision = self._session.header.control
        if STAGED_TASKS in self.base.fields:
            self._store_staged_tasks()

    def publish(self, *followers: tuple[Session, Content]) -> SaveResult:
        """Bring the snapshot up to date when the transaction commits, and so each follower from what it held."""
        session, state = self._session, None
        tx, header = session.tx, snapshots.remembered(session)
        current = fields.load(tx, header, self._fields, self._fields_revision)

        def result() -> State:
            nonlocal state
            state = state or State(header, current, self._transcript_at(header))
            return state

        seen = self.seen
        if not self._messages and self._pending is not None:
            seen = self._pending.seen._replace(scalars=seen.scalars, metadata=seen.metadata)
        for snapshot, held in ((self._snapshot, seen), *followers):
            _publish_on_commit(tx, snapshot, Pending(held, result))
        return SaveResult(header.revision, header.head, self._lost)

    def write(self, tx: Tx) -> SaveResult:
        """A save with nothing added."""
        self.begin(tx)
        self.apply()
        return self.publish()

    def _open(self, tx: Tx) -> SessionTx:
        known = self.base.header if self.base.header.revision else self._origin
        if known.revision:
            session = SessionTx.get(self._access, tx, known)
            head, stored = self.base.transcript.head, session.header
            if (
                known.void
                or head > stored.head
                or known.control > stored.control
                or tx.is_undone(max(head, known.control))
            ):
                raise Conflict(
                    f"this snapshot of {known.id!r} holds changes that were rolled back, by a failure or a restore, "
                    "or that this store never had; load it again"
                )
            return session
        if (found := SessionTx.find(self._access, tx, known.id)) is not None:
            if found.header.uuid != known.uuid:
                raise Conflict(f"session {known.id!r} already exists; load it and change that snapshot")
            return found
        if sessions.was_deleted(tx, known):
            raise SessionDeleted(f"session {known.id!r} was saved from a copy and deleted; create it again")
        return SessionTx.create(self._access, tx, known.id, uuid=known.uuid)

    def _merge_scalars(self) -> dict[str, Any]:
        """The header's columns that change."""
        old, ours = scalars_of(self.base.header), self._content.scalars
        if ours == old:
            return {}
        session = self._session
        stored, by_runtime = scalars_of(session.header), self._through_port or session.lease is not None
        ours = tuple(self._access.filtered_text(value) if isinstance(value, str) else value for value in ours)
        merged = merge_scalars(
            old, ours, stored, self._lost, keep_title=by_runtime and bool(session.header.title_by_person)
        )
        columns = {name: new for name, new, was in zip(SCALARS, merged, stored, strict=True) if new != was}
        if "title" in columns:
            columns["title_by_person"] = columns["title"] is not None and not by_runtime
        if "status" in columns:
            session.check_lease(only_if_held=True)
        return columns

    def _merge_fields(self, columns: dict[str, Any]) -> Fields:
        """Write the columns and the merged metadata, and return the fields as the snapshot should hold them."""
        base, ours, access, session = self.base, self._content.metadata, self._access, self._session
        current = fields.load(session.tx, session.header, base.fields, base.header.control)
        old, stored = base.fields.get(METADATA, {}), current.get(METADATA, {})
        merged = stored
        if ours is not old:
            merged, conflicts = merge(old, ours, stored)
            self._lost += lost_metadata(conflicts)
        if columns or merged is not stored:
            session.update(**columns)
        if merged is stored:
            return current
        for key in stored.keys() - merged.keys():
            # A writer with no policy may have stored the key unmasked.
            for name in {key, access.filtered_key(key)}:
                fields.remove(session.tx, session.header, METADATA, name)
        changed = {}
        for key, value in merged.items():
            if key not in stored or value is not stored[key]:
                raw = self._encoded[key] if value is ours[key] else access.encode_under(key, value, "metadata")
                changed[access.filtered_key(key)] = raw
                if key not in changed:
                    fields.remove(session.tx, session.header, METADATA, key)
        session.put_metadata(changed)
        return current | {METADATA: merged}

    def _store_staged_tasks(self) -> None:
        """Store tasks that the port's default set in memory, for a persister that hands snapshots to a repository."""
        staged, session = self.base.fields[GUARDED], self._session
        if staged["task_version"] > session.field(GUARDED, "task_version", 0):
            session.set_field(GUARDED, "tasks", self._access.filtered(staged["tasks"]))
            session.set_field(GUARDED, "task_version", staged["task_version"])

    def _transcript_at(self, header: Header) -> Transcript:
        """The snapshot's new base. It is worked out after the lock is released."""
        if self._merges:
            return self._merge.result(header.head, header.last_position)
        transcript = self.base.transcript
        if not transcript.loaded:
            return snapshots.unloaded(header)
        return transcript if transcript.head else transcript._replace(head=header.born)


def _publish_on_commit(tx: Tx, snapshot: Session, pending: Pending) -> None:
    def publish() -> None:
        # A later save in the same transaction has taken this one's result in.
        if snapshot._pending is pending:
            snapshot._publish(pending.seen, pending.result())
            snapshot._pending = None

    earlier, snapshot._pending = snapshot._pending, pending
    tx.on_rollback.append(lambda: setattr(snapshot, "_pending", earlier))
    tx.on_commit.append(publish)


def save(access: Access, snapshot: Session, strict: bool) -> SaveResult:
    job = Save(access, snapshot, keep=False)

    def body(tx: Tx) -> SaveResult:
        header, base = job.begin(tx).header, job.base
        if (
            strict
            and base.header.revision
            and (header.head, header.control) != (base.transcript.head, base.header.control)
        ):
            raise Conflict(f"session {header.id!r} has changed since this snapshot; load it again, or drop `strict`")
        job.apply()
        return job.publish()

    return access.write(body)


def checkpoint(access: Access, snapshot: Session, *, messages: bool = True) -> SaveResult:
    return access.write(Save(access, snapshot, messages=messages).write)


def finalize(access: Access, snapshot: Session) -> SaveResult:
    job = Save(access, snapshot)

    def body(tx: Tx) -> SaveResult:
        session = job.begin(tx)
        session.check_lease()
        job.apply()
        holds.settle_status(tx, session.header, None if session.lease is None else session.lease.work)
        return job.publish()

    return access.write(body)


def update(access: Access, id: str, mutate: Callable[[Session], object], touch: bool) -> Session | None:
    def body(tx: Tx) -> Session | None:
        if (session := SessionTx.find(access, tx, id)) is None:
            return None
        snapshot = snapshots.snapshot(session)
        run_callback(lambda: mutate(snapshot), "mutate")
        job = Save(access, snapshot, keep=False)
        header = job.begin(tx).header
        with nullcontext() if check_flag(touch, "touch") else sessions.keeping_age(tx, header):
            job.apply()
        job.publish()
        return snapshot

    if not callable(mutate):
        raise InvalidInput(f"mutate must be a function of the session, not {type(mutate).__name__}")
    # Loading first leaves only the latest changes to be read under the lock.
    return None if snapshots.load(access, check_id(id)) is None else access.write(body, shared=False)
