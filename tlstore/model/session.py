"""`Session`: a mutable snapshot that remembers the stored state it came from."""

import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tlstore._fastmerge import Log, bodies, copy_tree, diff, merge, patch, same, swap, unwrapped
from tlstore._owned_lock import OwnedLock
from tlstore.errors import InvalidInput
from tlstore.model import control, copies, readonly
from tlstore.model.control import CONSUMED, GUARDED, METADATA
from tlstore.model.entries import ToolCall
from tlstore.model.header import STATUSES, Status, new_header
from tlstore.model.limits import ID_BYTES, check_dict, check_id, check_list, check_text, shown
from tlstore.model.merge import (
    SCALARS,
    Content,
    LostEdit,
    Pending,
    State,
    captured_metadata,
    carry_messages,
    checked_metadata,
    lost_metadata,
    merge_scalars,
    message_conflicts,
    replay_messages,
    rewound,
    scalars_of,
)
from tlstore.model.message import Body, Message, MessageLike, Target, TokenCounter
from tlstore.model.readonly import Stored, guarded
from tlstore.model.transcript import Transcript, positional_ids

if TYPE_CHECKING:
    from tlstore.model.archiving import ArchiveRequest


class Session:
    """A private snapshot of one session.

    Assign `messages`, `metadata`, `title`, `pinned`, `model` and `status`, then save it: only what you changed
    is written. The other fields are read-only. `Session(id)` makes one that the first save creates.
    """

    __slots__ = (
        "_base",
        "_consumed",
        "_lock",
        "_messages",
        "_metadata",
        "_pending",
        "_recent_reads",
        "_through_port",
        "model",
        "pinned",
        "status",
        "title",
    )

    title: str | None
    pinned: bool
    model: str | None
    status: Status

    id: Stored[str] = Stored()
    uuid: Stored[str] = Stored()
    parent_id: Stored[str | None] = Stored()
    root_id: Stored[str] = Stored()
    created_at: Stored[float] = Stored()
    updated_at: Stored[float] = Stored()
    revision: Stored[int] = Stored()
    head: Stored[int] = Stored(lambda state: state.transcript.head)
    title_version: Stored[int] = Stored()
    metadata_version: Stored[int] = Stored()
    context_epoch: Stored[int] = Stored()

    tasks: Stored[list[Any]] = Stored(guarded("tasks", default=[]), "repo.tasks.set")
    task_version: Stored[int] = Stored(guarded("task_version", default=0), "repo.tasks.set")
    permission: Stored[control.Posture | None] = Stored(
        guarded("permission", control.Posture), "repo.permissions.set_mode"
    )
    child_wait: Stored[control.ChildWait | None] = Stored(
        guarded("child_wait", control.ChildWait), "repo.children.wait"
    )
    questions: Stored[list[control.Question]] = Stored(readonly.questions, "repo.questions.ask")
    loop: Stored[control.Loop | None] = Stored(guarded("loop", control.Loop), "repo.loops.start")
    archives: Stored[list[control.ArchiveEvent]] = Stored(readonly.archives, "repo.checkpoint_retrieval_window")

    def __init__(
        self,
        id: str,
        *,
        model: str | None = None,
        metadata: dict[str, Any] | None = None,
        messages: Iterable[MessageLike] = (),
    ) -> None:
        self._reset(State(new_header(check_id(id)), {}, Transcript.of([], 0, 0)))
        self.model, self.messages = model, messages
        self.metadata = {} if metadata is None else checked_metadata(metadata)

    @classmethod
    def _of(cls, state: State) -> "Session":
        session = cls.__new__(cls)
        session._reset(state)
        return session

    def _reset(self, state: State) -> None:
        self._base = state
        # A save may publish from another thread. Contents paired with the wrong base would look like removals.
        self._lock = OwnedLock()
        self.title, self.pinned, self.model, self.status = scalars_of(state.header)
        # Both are copied from the base on first use, so a write that ignores them never pays for them.
        self._messages: list[Any] | None = None
        self._metadata: dict[str, Any] | None = None
        self._consumed: dict[str, str] = {}
        self._pending: Pending | None = None
        self._recent_reads = copies.recent_for(state.header.uuid)
        # Set while the port saves it: a title that it changes then counts as generated.
        self._through_port = False

    @property
    def messages(self) -> list[Any]:
        """Every `Message`, archived ones too. Dicts and SDK objects put here become messages when saved."""
        if self._messages is None:
            with self._lock:
                if self._messages is None:
                    self._messages = self._base.transcript.messages()
        return self._messages

    @messages.setter
    def messages(self, messages: Iterable[MessageLike]) -> None:
        if messages is not self.messages:
            items = check_list(messages, "messages")
            copies.refuse_as_replacement(self.id, self._recent_reads, self._base.transcript.log, items)
            self._messages = items

    @property
    def metadata(self) -> dict[str, Any]:
        """The host's own JSON values, merged key by key."""
        if self._metadata is None:
            with self._lock:
                if self._metadata is None:
                    self._metadata = copy_tree(self._base.fields.get(METADATA, {}))
        return self._metadata

    @metadata.setter
    def metadata(self, metadata: dict[str, Any]) -> None:
        self._metadata = metadata if type(metadata) is dict else dict(check_dict(metadata, "metadata"))

    def read_messages(
        self,
        limit: int | None = None,
        *,
        repair: bool = True,
        max_tokens: int | None = None,
        count_tokens: TokenCounter | None = None,
        dialect: Target | None = None,
    ) -> list[Body]:
        """This snapshot's active messages as fresh dicts, ready for the provider but not for `messages`.

        The arguments are those of `DurableSession.read_messages`.
        """
        from tlstore.model import context

        request = context.Request(limit, repair, max_tokens, count_tokens, dialect)
        active = context.of_snapshot(self._capture().messages(), request, self._held_calls(), self.id)
        return copies.remember(self.uuid, copy_tree(active))

    def open_calls(self) -> list[ToolCall]:
        """The tool calls at the end of the transcript that have no result yet."""
        from tlstore.model.repair import open_calls

        calls = open_calls(bodies(self._capture().messages()))
        return [call._replace(arguments=copy_tree(call.arguments)) for call in calls]

    def copy(self) -> "Session":
        """An independent snapshot with the same base and the same unsaved changes."""
        with self._lock:
            content, twin, pending = self._capture(), Session._of(self._base), self._pending
            twin._messages = None if self._messages is None else content.messages()
        twin.title, twin.pinned, twin.model, twin.status = content.scalars
        twin._metadata = copy_tree(content.metadata)
        if pending is not None:
            twin._publish(pending.seen, pending.result())
        twin._consumed = dict(self._consumed)
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> "Session":
        return self.copy()

    def __getstate__(self) -> dict[str, Any]:
        # A copy has given its new messages their ids, and holds nothing of an open transaction.
        twin = self.copy()
        return {name: getattr(twin, name) for name in Session.__slots__ if name not in ("_lock", "_recent_reads")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._reset(state["_base"])
        for name, value in state.items():
            setattr(self, name, value)
        stored = state["_base"].transcript
        if isinstance(stored.log, list):  # as 0.1.0 pickled it
            self._base = self._base._replace(transcript=stored._replace(log=Log(stored.log[: stored.length])))

    def to_dict(self) -> dict[str, Any]:
        """The snapshot as JSON values, with enough of its base for `from_dict` to restore unsaved changes."""
        from tlstore.model import serial

        return serial.dump(self, self._capture(), self._consumed)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Session":
        """Restore a snapshot from `to_dict`. Raises `InvalidInput`, or `Unsupported` if a newer tlstore wrote it."""
        from tlstore.model import serial

        base, attributes = serial.parse(data)
        session = Session(data["id"]) if base is None else Session._of(base)
        for name, value in attributes.items():
            setattr(session, name, value)
        session.mark_saved()
        return session

    def archive(self, through: str, summary: str | MessageLike | None = None) -> None:
        """Stage an archive of the messages up to one id, for `checkpoint_retrieval_window`.

        System messages stay. The range ends earlier if it would split a call group or cover an open one.
        Raises `NotFound` for an unknown id, and `InvalidInput` if nothing can be archived.
        """
        from tlstore.model import archiving

        self.messages[:] = archiving.archive(self._capture().messages(), through, summary, self._held_calls())

    def archive_requests(self) -> list[str]:
        """The ids of the successful `archive_context` calls that are not marked consumed."""
        return [request.call_id for request in self._open_archive_requests()]

    def consume_archive_request(self, call_id: str) -> None:
        """Stage the consumed mark of an `archive_context` call. Raises `NotFound` if it has no result."""
        from tlstore.model import archiving

        latest = archiving.archive_request(self._capture().messages(), call_id)
        # Providers reuse call ids, so an earlier request with this one may be the one that is still open.
        requests = [request for request in self._open_archive_requests() if request.call_id == call_id]
        self._consumed[(requests[-1] if requests else latest).key] = call_id

    def reject_archive_request(self, call_id: str, reason: str) -> None:
        """Stage turning the result of an `archive_context` call into an error, and its consumed mark."""
        from tlstore.model import archiving

        self.messages[:] = archiving.reject(self._capture().messages(), call_id, check_text(reason, "the reason"))
        self._consumed[archiving.archive_request(self.messages, call_id).key] = call_id

    def merge(self, latest: "Session", *, keep_stored: bool = False) -> list[LostEdit]:
        """Redo this snapshot's changes on top of a later one, in memory, by the rules of `save`.

        This is for custom persisters. A person's title stays, and with `keep_stored` so does every message of
        `latest`. Returns the edits that lost. Raises `InvalidInput` for reordered messages, and `Conflict` for new
        ones after a rewind.
        """
        old, mine, new = self._base.content(), self._capture(), latest._capture()
        before, current = old.messages(), mine.messages()
        _, _, inserted, appended = diff(before, len(before), current)
        if (inserted or appended) and self.revision and latest._base.header.rewound > self.head:
            raise rewound(latest._base.header)
        if keep_stored:
            held = {message.id for message in current}
            before = [message for message in before if message.id in held]
        metadata, conflicts = merge(old.metadata, mine.metadata, new.metadata)
        lost = message_conflicts(before, new.messages(), current) + lost_metadata(conflicts)
        by_person = bool(latest._base.header.title_by_person)
        scalars = merge_scalars(old.scalars, mine.scalars, new.scalars, lost, keep_title=by_person)
        self.title, self.pinned, self.model, self.status = scalars
        patch(self.metadata, mine.metadata, metadata)
        self.messages[:] = replay_messages(before, new.messages(), current, ours_win=False)
        base = latest._base if latest.revision else latest._settled(new)
        if self.task_version > latest.task_version:
            tasks = {key: self._base.fields[GUARDED][key] for key in ("tasks", "task_version")}
            base = base._replace(fields=base.fields | {GUARDED: base.fields.get(GUARDED, {}) | tasks})
        self._base = base
        return lost

    def mark_saved(self, *, title_by_person: bool | None = None) -> None:
        """Make the present contents the base, after a custom persister has written them.

        `title_by_person` records whether a person chose the title, which `to_dict` keeps and `merge` respects.
        A snapshot that came from a repository is left alone: only a repository's save moves its base.
        """
        if not self.revision:
            self._base = self._settled(self._capture())
            if title_by_person is not None:
                self._base.header.title_by_person = int(title_by_person)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Session):
            return NotImplemented
        mine, theirs = self._capture(), other._capture()
        return (
            (self.uuid, self.revision, mine.scalars) == (other.uuid, other.revision, theirs.scalars)
            and same(mine.metadata, theirs.metadata)
            and mine.messages() == theirs.messages()
        )

    def __repr__(self) -> str:
        count = self._base.transcript.length if self._messages is None else len(self._messages)
        return f"<Session {self.id!r} revision={self.revision} messages={count} status={self.status}>"

    def _open_archive_requests(self) -> "list[ArchiveRequest]":
        from tlstore.model import archiving

        consumed = self._base.fields.get(CONSUMED, {}) | self._consumed
        requests = archiving.archive_requests(self._capture().messages())
        return [request for request in requests if not request.failed and request.key not in consumed]

    def _held_calls(self) -> frozenset[str]:
        return control.held_calls(self._base.fields, time.time())

    def _settled(self, content: Content) -> State:
        header = self._base.header.copy()
        header.title, header.pinned, header.model, header.status = content.scalars
        fields = self._base.fields | {METADATA: content.metadata}
        return State(header, fields, Transcript.of(content.messages(), 0, 0))

    def _capture(self, *, messages: bool = True) -> Content:
        """Check the merged fields and freeze them. New dicts become messages, and so get their ids, here."""
        with self._lock:
            base = self._base
            scalars = title, pinned, model, status = self.title, self.pinned, self.model, self.status
            if title is not None and title is not base.header.title:
                check_text(title, "the title")
            if model is not None and model is not base.header.model:
                check_text(model, "the model", ID_BYTES)
            if type(pinned) is not bool:
                raise InvalidInput(f"pinned must be True or False, not {shown(pinned)}")
            if status not in STATUSES:
                raise InvalidInput(f"status must be one of {', '.join(STATUSES)}, not {shown(status)}")
            metadata = base.fields.get(METADATA, {})
            if self._metadata is not None:
                metadata = captured_metadata(metadata, self._metadata)
            log, live = base.transcript.log, self._messages
            return Content(scalars, metadata, log if live is None or not messages else self._frozen(live))

    def _frozen(self, live: list[Any]) -> Log:
        base = self._base.transcript
        log, fresh = base.log.capture(live)
        if places := [(start, chunk, index) for start, chunk in fresh for index in unwrapped(chunk)]:
            copies.refuse_as_replacement(self.id, self._recent_reads, base.log, log)
            now, ids = time.time(), positional_ids(base.last_position, len(places))
            for (start, chunk, index), id in zip(places, ids, strict=True):
                message = Message._wrap(chunk[index], f"messages[{start + index}]", id, now)
                swap(live, start + index, [chunk[index]], [message])
                chunk[index] = message
        return log

    def _publish(self, seen: Content, state: State) -> None:
        """Move to a committed state, keeping whatever was edited since `seen` was captured."""
        with self._lock:
            for name, before, after in zip(SCALARS, seen.scalars, scalars_of(state.header), strict=True):
                if after != before and getattr(self, name) == before:
                    setattr(self, name, after)
            if self._metadata is not None and (metadata := state.fields.get(METADATA, {})) is not seen.metadata:
                patch(self._metadata, seen.metadata, metadata)
            if self._messages is not None:
                carry_messages(self._messages, seen, state.transcript)
            self._base, self._consumed = state, {}
