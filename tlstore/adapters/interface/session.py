"""A session as a framework sees it: an exact log of messages, with metadata and records."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from itertools import takewhile
from operator import attrgetter
from typing import Generic, Self, TypeVar, cast

from tlstore.adapters.interface.checks import Scope, check_entries, check_values
from tlstore.errors import Conflict, InvalidInput, NotFound
from tlstore.model.control import METADATA
from tlstore.model.frameworks import Action, name_of
from tlstore.model.header import Header
from tlstore.model.limits import check_count, check_id, check_key, check_list, check_moment
from tlstore.model.message import Body, Encoded, Message, shared_body
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, messages, sessions, set_aside
from tlstore.transaction import cached, rewinding
from tlstore.transaction.records import SessionRecords
from tlstore.transaction.session import Edit, SessionTx
from tlstore.transcript import branches, rewrites, tree

T = TypeVar("T")


class _Column(Generic[T]):
    """The header's column of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._read: Callable[[Header], T] = attrgetter(name)

    def __get__(self, session: SessionTx | None, owner: type | None = None) -> T:
        return cast(T, self) if session is None else self._read(session.header)


class StoredSession(SessionTx):
    """One session inside one transaction, from `StoreTx`. It raises `InvalidInput` once that has ended.

    A change to its messages or records raises `SessionBusy` while another run holds its lease.
    """

    id = _Column[str]()
    uuid = _Column[str]()
    created_at = _Column[float]()
    updated_at = _Column[float]()
    revision = _Column[int]()
    head = _Column[int]()
    context_epoch = _Column[int]()
    title = _Column[str | None]()
    framework = _Column[str | None]()

    def __init__(self, scope: Scope, header: Header) -> None:
        self._scope = scope
        self._unseen: set[str] = set()  # ids that `unseen` has looked up, so that an append need not
        super().__init__(scope.access, scope.reading(), header)

    @property
    def tx(self) -> Tx:
        return self._scope.tx or self._scope.reading(self.header.id)

    @tx.setter
    def tx(self, tx: Tx) -> None:
        """The scope holds it."""

    def check_lease(self, *, only_if_held: bool = False) -> None:
        # Every change to messages or records starts here.
        self._scope.writing(self.header.id)
        super().check_lease(only_if_held=only_if_held)
        if self.header.framework != self._scope.framework:
            self._claim()

    def _claim(self) -> None:
        """Mark the session as this adapter's, unless it is another's."""
        if (owner := self.header.framework) is not None:
            raise Conflict(f"session {self.id!r} belongs to {name_of(owner)}; use another id, or another store")
        sessions.update(self.tx, self.header, framework=self._scope.framework)

    def allow(self, action: Action) -> None:
        """An adapter may make any change to its own sessions, and `check_lease` keeps it from another's."""

    def edit(self) -> "_CheckedEdit":
        self.check_lease()
        return _CheckedEdit(self, self._unseen)

    def rename(self, title: str | None, *, generated: bool) -> bool:
        self._scope.writing(self.id)
        return super().rename(title, generated=generated)

    def set_metadata(self, values: Mapping[str, bytes]) -> None:
        self._scope.writing(self.id)
        check_values(values, self.id)
        super().set_metadata(values)

    def remove_metadata(self, keys: Iterable[str]) -> None:
        tx = self._scope.writing(self.id)
        if checked := [check_key(key) for key in check_list(keys, "keys")]:
            self.update()
        for key in checked:
            fields.remove(tx, self.header, METADATA, key)

    @property
    def length(self) -> int:
        """How many messages are active."""
        return self.header.message_count - self.header.archived_count

    @property
    def stamp(self) -> object:
        """A value that changes with the session's lifetime, its fields, or a scrub. Appends and records leave it."""
        return self.header.uuid, self.header.born, self.header.control

    @cached_property
    def records(self) -> SessionRecords:
        return SessionRecords(self)

    def backdate(self, updated_at: float) -> None:
        """Set `updated_at`, after the last change of an import."""
        sessions.update(self._scope.writing(self.id), self.header, updated_at=check_moment(updated_at, "updated_at"))

    def on_rollback(self, hook: Callable[[], object]) -> None:
        """Call a repeatable function if this transaction is a write and rolls back."""
        if self.tx.writing:
            self.tx.on_rollback.append(hook)

    def child(self, id: str) -> "StoredSession":
        """A child, created if it is absent. A lease on this session covers it, unless it has a run of its own."""
        found = SessionTx.open(
            self.access, self._scope.writing(self.id), check_id(id), self.header, framework=self._scope.framework
        )
        child = StoredSession(self._scope, found.header)
        covered = self.lease and child.header.parent_id == self.id and child.header.run_id is None
        return child.without_lease() if covered else child

    def children(self) -> list["StoredSession"]:
        """Its children, oldest first."""
        return [StoredSession(self._scope, sessions.get(self.tx, id)) for id in sessions.children(self.tx, self.id)]

    def bodies(self, limit: int | None = None) -> list[Body]:
        """The last `limit` active bodies. They belong to the cache: use `copy_tree` on any that leave."""
        limit = None if limit is None else check_count(limit, "limit")
        return cached.active_bodies(self.access.database.cache, self.tx, self.header, limit)

    def tail(self, limit: int) -> list[Message]:
        """The last active messages, oldest first."""
        limit = min(check_count(limit, "limit"), self.length)
        return messages.between(self.tx, self.header, limit=limit, reverse=True, active=True)[::-1]

    def messages(self) -> list[Message]:
        """Every message, archived ones too."""
        return messages.between(self.tx, self.header)

    def message(self, id: str) -> Message | None:
        return messages.find(self.tx, self.header, check_id(id, "message id"))

    def has_held(self, id: str) -> bool:
        """Whether it has a message with this id, or once had."""
        return messages.position_of(self.tx, self.header, id) != (None, 0)

    def has(self, id: str) -> bool:
        """Whether a message is in the transcript, or set aside."""
        tx, header, id = self.tx, self.header, check_id(id, "message id")
        return messages.position_of(tx, header, id)[0] is not None or set_aside.find(tx, header, id) is not None

    def line(self, id: str, limit: int | None = None) -> list[Message]:
        """The last `limit` messages up to and including one, on any line. Raises `NotFound`."""
        return tree.ending_in(self, id, None if limit is None else check_count(limit, "limit"))

    def line_ends(self) -> list[str]:
        """The id of the last message of each line that is set aside, oldest line first."""
        return set_aside.last_ids(self.tx, self.header)

    def end_at(self, id: str | None) -> None:
        """Make the transcript end in a message of any line, or be empty. Nothing is removed. Raises `NotFound`."""
        self.check_lease()
        branches.end_at(self, id)

    def unseen(self, entries: list[Encoded]) -> list[Encoded]:
        """The entries that have no id, or one that this session has never held."""
        check_entries(entries, self.id)
        self._scope.reading(self.id)
        fresh, seen = [], set()
        for entry in entries:
            if (message := entry.message) is not None:
                if message.id in seen or self.has_held(message.id):
                    continue
                seen.add(message.id)
            fresh.append(entry)
        self._unseen |= seen
        return fresh

    def only_appended(self, head: int, ids: Collection[str] | None = None) -> bool:
        """Whether the transcript has only grown at its end since it had a head, and if given, only by these ids."""
        tx, header = self.tx, self.header
        if head >= header.head:
            return head == header.head
        if cached.is_undone(tx, head, header.head):
            return False
        newer = messages.added_since(tx, header, head)
        return (ids is None or all(each.id in ids for each in newer)) and not messages.edited_positions(
            tx, header, head
        )

    def remove(self, stored: Iterable[Message]) -> None:
        """Remove messages, and with an open call its question or wait."""
        with self.edit() as edit:
            for message in stored:
                edit.remove(message)

    def clear(self) -> None:
        """Remove every message, archived and set-aside ones too. The session keeps its title, metadata and lease."""
        if self.header.branched and set_aside.lines_after(self.tx, self.header, None):
            self.check_lease()
            rewinding.forget(self.tx, self.header, set_aside.remove_descendants(self.tx, self.header, [None]))
            self.touch()
        if (first := messages.nth_position(self.tx, self.header, 1, after=0)) is not None:
            self.check_lease()
            rewinding.start(self.access.database, self.tx, self.header, first)

    def remove_leading(self, expired: Callable[[Body], bool], before: Message) -> None:
        """Remove the expired messages that come before both a message and the first active one that is not."""
        found = messages.scan(self.tx, self.header, before=before.position)
        leading = takewhile(lambda message: message.archived or expired(shared_body(message)), found)
        self.remove(message for message in leading if not message.archived or expired(shared_body(message)))

    def supersede(self, suffix: list[Message], entries: list[Encoded]) -> None:
        """Archive the last active messages and append their replacement, whose last entry is their summary."""
        self.check_lease()
        check_entries(entries, self.id)
        if self.tail(len(suffix)) != suffix:
            raise InvalidInput(f"session {self.id!r}: only its last active messages can be superseded; use `tail`")
        kept = [entry._replace(message=None) for entry in entries if entry.body is not None]
        summary = kept[-1]._replace(message=Message(kept[-1].body or {})) if kept else None
        self.update(context_epoch=self.context_epoch + 1)
        with self.edit() as edit:
            edit.append(kept[:-1])
            rewrites.record_archive(edit, suffix, self.header.last_position + 1, summary)


class _CheckedEdit(Edit):
    """An `Edit` that checks its arguments, and works only inside its `with` block, whose end writes the header."""

    __slots__ = ("_entered", "_unseen")

    def __init__(self, session: StoredSession, unseen: set[str]) -> None:
        Edit.__init__(self, session)
        self._entered, self._unseen = False, unseen

    def __enter__(self) -> Self:
        self.tx, self._entered = self._session.tx, True
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._entered = False
        Edit.__exit__(self, kind, error, traceback)

    def append(self, entries: list[Encoded], turn_id: str | None = None) -> list[str]:
        self._check_new(entries)
        return Edit.append(self, entries, turn_id)

    def insert(self, before: int, entries: list[Encoded], after: int = 0, *, reattach: bool = True) -> None:
        self._check_new(entries)
        Edit.insert(self, check_count(before, "position"), entries, after, reattach=reattach)

    def remove(self, stored: Message) -> None:
        self._check_entered()
        if not isinstance(stored, Message):
            raise InvalidInput(
                f"session {self.header.id!r}: remove takes a Message, as from `tail`, not a {type(stored).__name__}"
            )
        # The caller's copy may have a position that is out of date, or another session's.
        if (current := messages.find(self.tx, self.header, stored.id)) is None:
            raise NotFound(f"session {self.header.id!r} has no message {stored.id!r}")
        Edit.remove(self, current)

    def _check_entered(self) -> None:
        if not self._entered:
            raise InvalidInput(f"session {self.header.id!r}: edit only inside `with session.edit() as edit`")

    def _check_new(self, entries: list[Encoded]) -> None:
        self._check_entered()
        check_entries(entries, self.header.id)
        ids = set()
        for message, _, _ in entries:
            if message is None:
                continue
            if message.id in self._unseen:
                self._unseen.remove(message.id)
            elif message.id in ids or messages.position_of(self.tx, self.header, message.id)[0] is not None:
                raise InvalidInput(
                    f"session {self.header.id!r} would hold message {message.id!r} twice; filter with `unseen`"
                )
            ids.add(message.id)
