"""A session as a framework sees it: an exact log of messages, with metadata and records."""

from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from itertools import takewhile
from operator import attrgetter
from typing import Generic, Self, TypeVar, cast

from tlstore.model.header import Header
from tlstore.model.limits import check_id
from tlstore.model.message import Body, Encoded, Message, shared_body
from tlstore.storage.tables import messages, sessions, set_aside
from tlstore.transaction import cached, rewinding
from tlstore.transaction.records import SessionRecords
from tlstore.transaction.session import SessionTx
from tlstore.transcript import rewrites

T = TypeVar("T")


class _Column(Generic[T]):
    """The header's column of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._read: Callable[[Header], T] = attrgetter(name)

    def __get__(self, session: SessionTx | None, owner: type | None = None) -> T:
        return cast(T, self) if session is None else self._read(session.header)


class StoredSession(SessionTx):
    """One session inside one transaction, from `StoreTx`. Never keep it past the transaction.

    A change to its messages or records raises `SessionBusy` while another run holds its lease.
    """

    id = _Column[str]()
    uuid = _Column[str]()
    created_at = _Column[float]()
    updated_at = _Column[float]()
    revision = _Column[int]()
    head = _Column[int]()
    context_epoch = _Column[int]()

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

    def on_rollback(self, hook: Callable[[], object]) -> None:
        """Call a repeatable function if this transaction is a write and rolls back."""
        if self.tx.writing:
            self.tx.on_rollback.append(hook)

    def child(self, id: str) -> Self:
        """A child, created if it is absent. A lease on this session covers it, unless it has a run of its own."""
        child = self.open(self.access, self.tx, check_id(id), self.header)
        covered = self.lease and child.header.parent_id == self.id and child.header.run_id is None
        return child.without_lease() if covered else child

    def children(self) -> list[Self]:
        """Its children, oldest first."""
        return [self.get(self.access, self.tx, id) for id in sessions.children(self.tx, self.id)]

    def bodies(self, limit: int | None = None) -> list[Body]:
        """The last `limit` active bodies. They belong to the cache: use `copy_tree` on any that leave."""
        return cached.active_bodies(self.access.database.cache, self.tx, self.header, limit)

    def tail(self, limit: int) -> list[Message]:
        """The last active messages, oldest first."""
        return messages.between(self.tx, self.header, limit=min(limit, self.length), reverse=True, active=True)[::-1]

    def messages(self) -> list[Message]:
        """Every message, archived ones too."""
        return messages.between(self.tx, self.header)

    def message(self, id: str) -> Message | None:
        return messages.find(self.tx, self.header, id)

    def unseen(self, entries: Iterable[Encoded]) -> list[Encoded]:
        """The entries that have no id, or one that this session has never held."""
        fresh, seen = [], set()
        for entry in entries:
            if (message := entry.message) is not None:
                if message.id in seen or messages.position_of(self.tx, self.header, message.id) != (None, 0):
                    continue
                seen.add(message.id)
            fresh.append(entry)
        return fresh

    def only_appended(self, head: int, ids: Collection[str] | None = None) -> bool:
        """Whether the transcript has only grown at its end since it had a head, and if given, only by these ids."""
        tx, header = self.tx, self.header
        if head >= header.head:
            return head == header.head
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
        for first in messages.between(self.tx, self.header, limit=1):
            self.check_lease()
            rewinding.start(self.access.database, self.tx, self.header, first.position)

    def remove_leading(self, expired: Callable[[Body], bool], before: Message) -> None:
        """Remove the expired messages that come before both a message and the first active one that is not."""
        found = messages.scan(self.tx, self.header, before=before.position)
        leading = takewhile(lambda message: message.archived or expired(shared_body(message)), found)
        self.remove(message for message in leading if not message.archived or expired(shared_body(message)))

    def supersede(self, suffix: list[Message], entries: list[Encoded]) -> None:
        """Archive the last active messages and append their replacement, whose last entry is their summary."""
        kept = [entry._replace(message=None) for entry in entries if entry.body is not None]
        summary = kept[-1]._replace(message=Message(kept[-1].body or {})) if kept else None
        self.update(context_epoch=self.context_epoch + 1)
        with self.edit() as edit:
            edit.append(kept[:-1])
            rewrites.record_archive(edit, suffix, self.header.last_position + 1, summary)
