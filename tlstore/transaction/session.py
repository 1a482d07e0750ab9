"""`SessionTx`: one session inside one transaction. Every creation, transcript edit and title change goes through it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from tlstore._fastmerge import copy_tree
from tlstore.errors import InvalidInput
from tlstore.model.control import METADATA, Fields
from tlstore.model.frameworks import Action, require_allowed
from tlstore.model.header import Header, new_header
from tlstore.model.limits import METADATA_BYTES, check_text
from tlstore.model.message import Encoded, Message
from tlstore.scheduling import holds, leases
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, messages, sessions
from tlstore.storage.tables.editor import Editor
from tlstore.transaction import cached

if TYPE_CHECKING:
    from tlstore.transaction.access import Access


class Unfinished(Exception):
    """A session is in the middle of a rewind. `Access` finishes that, and runs the transaction's body again."""

    def __init__(self, header: Header) -> None:
        self.header = header.copy()


def finished(header: Header) -> Header:
    """The header of a session that callers may see."""
    if header.rewinding:
        raise Unfinished(header)
    return header


class SessionTx:
    """It must not outlive its transaction. `delta` gathers the `Editor.delta` of each finished edit."""

    __slots__ = ("_needs_lease", "access", "delta", "header", "tx")

    def __init__(self, access: Access, tx: Tx, header: Header) -> None:
        self.access, self.tx, self.header = access, tx, finished(header) if header.rewinding else header
        self.delta: dict[int, Message | None] = {}
        self._needs_lease = True

    @classmethod
    def find(cls, access: Access, tx: Tx, id: str) -> Self | None:
        header = sessions.find(tx, id)
        return None if header is None else cls(access, tx, header)

    @classmethod
    def get(cls, access: Access, tx: Tx, target: str | Header) -> Self:
        """The session with an id, or else `NotFound`; or the lifetime of a header, or else `SessionDeleted`."""
        return cls(
            access, tx, sessions.get(tx, target) if isinstance(target, str) else sessions.get_lifetime(tx, target)
        )

    @classmethod
    def create(cls, access: Access, tx: Tx, id: str, parent: Header | None = None, **columns: Any) -> Self:
        """Store a new session under an id that is free."""
        header = new_header(id, parent)
        header.update(columns)
        return cls(access, tx, sessions.insert(tx, header))

    @classmethod
    def open(cls, access: Access, tx: Tx, id: str, parent: Header | None = None, **columns: Any) -> Self:
        """The session, created if it is absent."""
        return cls.find(access, tx, id) or cls.create(access, tx, id, parent, **columns)

    @property
    def lease(self) -> leases.Lease | None:
        """The caller's lease, if it is on this session."""
        return self.access.lease_on(self.header)

    def without_lease(self) -> Self:
        """Waive the store's `require_lease`, as maintenance does. Another run's live lease still refuses a write."""
        self._needs_lease = False
        return self

    def check_lease(self, *, only_if_held: bool = False) -> None:
        """Raise `SessionBusy` unless the caller may act as the session's run. `only_if_held` waives `require_lease`."""
        tx, header = self.tx, self.header
        if (header.run_id is not None or tx.require_lease) and self.lease is None:
            leases.check_outsider(tx, header, tx.require_lease and self._needs_lease and not only_if_held)

    def allow(self, action: Action) -> None:
        """Raise `Unsupported` if the session is a framework's, and that could not follow such a change."""
        require_allowed(self.header, action)

    def edit(self) -> Edit:
        """Change messages in a `with` block, under one new head. Raises `SessionBusy`."""
        self.check_lease()
        return Edit(self)

    def append(self, entries: list[Encoded], turn_id: str | None = None) -> list[str]:
        """Add messages under a new head, and return their ids. Raises `SessionBusy`."""
        if self.header.framework is not None:
            self.allow(Action.ADD)
        before = self.header.head
        with self.edit() as edit:
            ids = edit.append(entries, turn_id)
        cached.extend(self.access.database.cache, edit.tx, self.header, before, entries)
        return ids

    def pop(self) -> Message | None:
        """Remove and return the last active message, if there is one. Raises `SessionBusy`."""
        for last in messages.between(self.tx, self.header, limit=1, reverse=True, active=True):
            self.check_lease()
            with Edit(self) as edit:
                edit.remove(last)
            return last
        return None

    def touch(self, **columns: Any) -> None:
        """Change the header under a new revision, which `watch` reports."""
        sessions.touch(self.tx, self.header, **columns)

    def update(self, **columns: Any) -> None:
        """Change the header under a new revision that snapshots pick up. The version counters follow."""
        header = self.header
        changed = {
            name for name in ("title", "model", "pinned") if name in columns and columns[name] != getattr(header, name)
        }
        if changed:
            columns.update(metadata_version=header.metadata_version + 1)
        if "title" in changed:
            columns.update(title_version=header.title_version + 1)
        sessions.touch_control(self.tx, header, **columns)

    def rename(self, title: str | None, *, generated: bool) -> bool:
        """Set the title. A generated one never replaces a person's, and then returns False."""
        header, by_person = self.header, int(not generated and title is not None)
        if title is not None:
            title = self.access.filtered_text(check_text(title, "the title"))
        if generated and header.title_by_person:
            return False
        if title != header.title:
            self.update(title=title, title_by_person=by_person)
        elif by_person != header.title_by_person:
            sessions.update(self.tx, header, title_by_person=by_person)
        return True

    def fields(self) -> Fields:
        """The fields that a snapshot holds. They belong to the cache."""
        return cached.current_fields(self.access.database.cache, self.tx, self.header)

    def holds(self) -> Fields:
        return fields.holds(self.tx, self.header)

    def field(self, space: str, key: str, default: Any = None) -> Any:
        return fields.get(self.tx, self.header, space, key, default)

    def set_field(self, space: str, key: str, value: object, **columns: Any) -> None:
        """Store a checked and filtered value, as `update` does the columns."""
        self.update(**columns)
        fields.put(self.tx, self.header, space, key, value)

    def metadata(self) -> dict[str, Any]:
        """A fresh copy of the metadata."""
        return copy_tree(self.fields().get(METADATA, {}))

    def set_metadata(self, values: Mapping[str, bytes]) -> None:
        """Replace whole keys with the result of `encode_values`, and leave the other keys."""
        if values:
            self.update()
            self.put_metadata(values)

    def put_metadata(self, values: Mapping[str, bytes]) -> None:
        """`set_metadata` under the revision of a creation or an `update` that has just been made."""
        for key, raw in values.items():
            fields.put_encoded(self.tx, self.header, METADATA, key, raw)
        if values:
            self.check_metadata_size()

    def check_metadata_size(self) -> None:
        if fields.size(self.tx, self.header, METADATA) > METADATA_BYTES:
            raise InvalidInput(
                f"session {self.header.id!r}: metadata is larger than the limit of {METADATA_BYTES:,} bytes; "
                "keep large values in messages or files"
            )


class Edit(Editor):
    """An `Editor` as a `with` block. Its end also clears the questions and waits whose calls it answered or removed."""

    __slots__ = ("_open_before", "_removed", "_session")

    def __init__(self, session: SessionTx) -> None:
        Editor.__init__(self, session.tx, session.header)
        self._session = session
        self._removed: list[Message] | None = None

    def remove(self, stored: Message) -> None:
        if self.header.holds:
            if self._removed is None:
                self._removed, self._open_before = [], holds.open_calls(self.tx, self.header)
            self._removed.append(stored)
        super().remove(stored)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is not None:
            return
        self.finish()
        if self.delta:
            self._session.delta.update(self.delta)
        if self._removed:
            holds.clear_removed_calls(self.tx, self.header, self._open_before, self._removed)
        if self.header.holds:
            holds.clear_answered_calls(self.tx, self.header, self.stored)
