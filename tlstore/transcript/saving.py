"""Saving a snapshot: capture it, merge it under the lock, and publish the result after the commit."""

from collections.abc import Callable
from typing import Any

from tlstore._fastmerge import diff, merge, same
from tlstore.control import tasks
from tlstore.errors import Conflict, InvalidInput, SessionDeleted
from tlstore.model.control import METADATA
from tlstore.model.header import Header
from tlstore.model.limits import check_id
from tlstore.model.merge import SCALARS, Content, LostEdit, State, lost_metadata, merge_scalars, replay, scalars_of
from tlstore.model.session import Pending, Session, new_header
from tlstore.model.transcript import Transcript
from tlstore.results import SaveResult
from tlstore.scheduling import queue
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, sessions
from tlstore.transaction.access import Access, live_header, run_callback
from tlstore.transcript import snapshots
from tlstore.transcript.merging import TranscriptMerge


def check_session(session: object) -> Session:
    if not isinstance(session, Session):
        raise InvalidInput(f"expected a Session, not {type(session).__name__}; get one from load")
    return session


Step = Callable[[Tx, Header], object]


class Save:
    """One write of one snapshot. With `keep` it removes no message, and without `messages` it ignores them."""

    def __init__(self, access: Access, session: Session, *, keep: bool, messages: bool = True) -> None:
        self._access, self._session = access, check_session(session)
        self._keep, self._messages = keep, messages
        # Other snapshots that the result is published to, each with what it held.
        self.followers: list[tuple[Session, Content]] = []
        self._capture()

    def _capture(self) -> None:
        session = self._session
        if session._consumed:
            raise InvalidInput("the snapshot holds a staged consumed mark; commit it with checkpoint_manual_archive_*")
        self._pending, base = session._pending, session._base
        self._origin = base.header
        self.seen = content = session._capture(messages=self._messages)
        if self._pending is not None:
            # An earlier save in this transaction has not been published yet.
            base, now = self._pending.result(), session._capture()
            if self._messages:
                earlier = self._pending.seen.messages()
                diff(earlier, len(earlier), now.messages())  # raises if they were reordered
            content = replay(self._pending.seen, base.content(), now)
        elif not base.header.revision:
            base = State(Header(), {}, Transcript([], 0, 0, 0))
            if not self._messages:
                self.seen = content._replace(log=[], length=0)
        self.base, self._content = base, content
        ours = content if self._messages else base.content()
        self.transcript = TranscriptMerge(self._access, base.transcript, ours, self._keep)
        old = base.fields.get(METADATA, {})
        self._encoded = {
            key: self._access.encode_under(key, value, f"metadata[{key!r}]")
            for key, value in (() if content.metadata is old else content.metadata.items())
            if key not in old or not same(old[key], value)
        }

    def run(self, before: Step | None = None, after: Step | None = None) -> SaveResult:
        """Merge in one transaction. `before` may refuse the save, and `after` may add to it."""

        def body(tx: Tx) -> SaveResult:
            if self._session._pending is not self._pending or self._session._base.header is not self._origin:
                self._capture()
            header, lost = self._header(tx), list[LostEdit]()
            merges = self._messages and bool(self.base.transcript.loaded or self.transcript or after)
            if merges:
                self.transcript.begin(tx, header, lost)
            if before is not None:
                before(tx, header)
            if merges:
                self.transcript.apply()
            known, known_revision = self._merge_control(tx, header, lost), header.control
            tasks.store_staged(self._access, tx, header, self.base.fields)
            if after is not None:
                after(tx, header)
            self.transcript.finish()
            self._finish(tx, header, fields.load(tx, header, known, known_revision), merges)
            return SaveResult(header.revision, header.head, lost)

        return self._access.write(body)

    def _header(self, tx: Tx) -> Header:
        known = self.base.header if self.base.header.revision else self._origin
        if not known.revision:
            header = sessions.find(tx, known.id)
            if header is not None and header.uuid != known.uuid:
                raise Conflict(f"session {known.id!r} already exists; load it and change that snapshot")
            if header is None:
                if sessions.was_deleted(tx, known):
                    raise SessionDeleted(f"session {known.id!r} was saved from a copy and deleted; create it again")
                header = new_header(known.id)
                header.uuid = known.uuid
                header = sessions.insert(tx, header)
            return header
        header = live_header(tx, known)
        if known.void or self.base.transcript.head > header.head or known.control > header.control:
            raise Conflict(
                f"this snapshot of {known.id!r} holds changes that were rolled back or that this store never had; "
                "load it again"
            )
        return header

    def _merge_control(self, tx: Tx, header: Header, lost: list[LostEdit]) -> dict[str, dict[str, Any]]:
        """Merge the scalars and the metadata, and return the session's fields as the snapshot should hold them."""
        base, content, access = self.base, self._content, self._access
        current = fields.load(tx, header, base.fields, base.header.control)
        columns = self._merge_scalars(header, lost)
        old, stored = base.fields.get(METADATA, {}), current.get(METADATA, {})
        merged = stored
        if content.metadata is not old:
            merged, conflicts = merge(old, content.metadata, stored)
            lost += lost_metadata(conflicts)
        if columns or merged is not stored:
            sessions.touch_control(tx, header, **columns)
        if merged is stored:
            return current
        for key in stored.keys() - merged.keys():
            fields.remove(tx, header, METADATA, access.filtered_key(key))
        for key, value in merged.items():
            if key not in stored or value is not stored[key]:
                raw = (
                    self._encoded[key]
                    if value is content.metadata[key]
                    else access.encode_under(key, value, "metadata")
                )
                fields.put_encoded(tx, header, METADATA, access.filtered_key(key), raw)
        snapshots.check_metadata_size(tx, header)
        return current | {METADATA: merged}

    def _merge_scalars(self, header: Header, lost: list[LostEdit]) -> dict[str, Any]:
        old, ours = scalars_of(self.base.header), self._content.scalars
        if ours == old:
            return {}
        stored = scalars_of(header)
        ours = tuple(self._access.filtered_text(value) if isinstance(value, str) else value for value in ours)
        merged = merge_scalars(old, ours, stored, lost)
        columns = {name: new for name, new, was in zip(SCALARS, merged, stored, strict=True) if new != was}
        if columns.keys() - {"status"}:
            columns["metadata_version"] = header.metadata_version + 1
        if "title" in columns:
            columns |= {
                "title_version": header.title_version + 1,
                "title_by_person": columns["title"] is not None,
            }
        return columns

    def _finish(self, tx: Tx, header: Header, current: dict[str, dict[str, Any]], merged: bool) -> None:
        kept = snapshots.remembered(tx, header)
        state: State | None = None

        def result() -> State:
            nonlocal state
            if state is None:
                transcript = self.base.transcript
                if merged:
                    transcript = self.transcript.result(kept.head, kept.last_position)
                elif not transcript.loaded:
                    transcript = snapshots.unloaded(kept)
                elif not transcript.head:
                    transcript = transcript._replace(head=kept.born)
                state = State(kept, current, transcript)
            return state

        seen = self.seen
        if not self._messages and self._pending is not None:
            seen = self._pending.seen._replace(scalars=seen.scalars, metadata=seen.metadata)
        for session, held in [(self._session, seen), *self.followers]:
            _publish_on_commit(tx, session, Pending(held, result))


def _publish_on_commit(tx: Tx, session: Session, pending: Pending) -> None:
    def publish() -> None:
        # A later save in the same transaction has taken this one's result in.
        if session._pending is pending:
            session._publish(pending.seen, pending.result())
            session._pending = None

    earlier, session._pending = session._pending, pending
    tx.on_rollback.append(lambda: setattr(session, "_pending", earlier))
    tx.on_commit.append(publish)


def save(access: Access, session: Session, strict: bool) -> SaveResult:
    job = Save(access, session, keep=False)

    def require_unchanged(tx: Tx, header: Header) -> None:
        base = job.base
        if base.header.revision and (header.head, header.control) != (
            base.transcript.head,
            base.header.control,
        ):
            raise Conflict(f"session {header.id!r} has changed since this snapshot; load it again, or drop `strict`")

    return job.run(before=require_unchanged if strict else None)


def finalize(access: Access, session: Session) -> SaveResult:
    def settle(tx: Tx, header: Header) -> None:
        job.transcript.finish()
        queue.settle_status(tx, header, access.fence_on(header))

    job = Save(access, session, keep=True)
    return job.run(after=settle)


def update(access: Access, id: str, mutate: Callable[[Session], object]) -> Session | None:
    def body(tx: Tx) -> Session | None:
        header = sessions.find(tx, id)
        if header is None:
            return None
        session = snapshots.snapshot(access, tx, header)
        run_callback(lambda: mutate(session), "mutate")
        Save(access, session, keep=False).run()
        return session

    if not callable(mutate):
        raise InvalidInput(f"mutate must be a function of the session, not {type(mutate).__name__}")
    # Loading first leaves only the latest changes to be read under the lock.
    return None if snapshots.load(access, check_id(id)) is None else access.write(body)
