"""A session as a framework sees it: an exact log, found by its key in each transaction.

Nothing here outlives a transaction, so a session that someone else deletes or empties is simply found that way.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import takewhile
from typing import Any

from tlstore._fastmerge import copy_tree
from tlstore.model.codec import digest
from tlstore.model.control import METADATA
from tlstore.model.header import Header
from tlstore.model.limits import ID_BYTES, LARGEST_INTEGER, check_id, check_key
from tlstore.model.message import Body, Encoded, Message, encode_message
from tlstore.model.session import new_header
from tlstore.scheduling import leases
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, messages, sessions, state
from tlstore.transaction.access import Access, Fence
from tlstore.transcript import branches, reading, rewrites, snapshots, turns

# Checked and filtered JSON values, by key.
Values = dict[str, bytes]


def encode_entry(access: Access, body: Mapping[str, Any], id: object, path: str) -> Encoded:
    """Check, filter and encode a message under a framework's own id, if that is a non-empty string."""
    if not isinstance(id, str) or not id:
        return encode_message(body, path, access.policy)
    usable = id.isascii() and len(id) <= ID_BYTES
    return encode_message(Message(body, id=id if usable else digest(id).hex()), path, access.policy)


def encode_values(access: Access, values: Mapping[str, Any]) -> Values:
    return {
        access.filtered_key(check_key(key)): access.encode_under(key, value, f"state[{key!r}]")
        for key, value in values.items()
    }


def copied_bodies(access: Access, id: str, limit: int | None, tx: Tx) -> list[Body]:
    """A session's last active bodies, for the caller to keep; none if it is absent."""
    log = Log.find(access, tx, id)
    return [] if log is None else copy_tree(log.bodies(limit))


def shared_state(tx: Tx, namespace: str) -> dict[str, Any]:
    return state.items(tx, check_id(namespace, "namespace"))


def set_shared_state(tx: Tx, namespace: str, values: Values) -> None:
    for key, raw in values.items():
        state.put(tx, namespace, key, raw)


class Log:
    """One session inside one transaction. Bodies and messages that it returns belong to the cache."""

    __slots__ = ("_access", "_tx", "header")

    def __init__(self, access: Access, tx: Tx, header: Header) -> None:
        self._access, self._tx, self.header = access, tx, header

    @classmethod
    def find(cls, access: Access, tx: Tx, id: str) -> "Log | None":
        header = sessions.find(tx, id)
        return None if header is None else cls(access, tx, header)

    @classmethod
    def open(cls, access: Access, tx: Tx, id: str, parent: "Log | None" = None, now: float | None = None) -> "Log":
        """The session, created at `now` if it is absent."""
        header = sessions.find(tx, id)
        if header is None:
            header = new_header(id, None if parent is None else parent.header)
            if now is not None:
                header.created_at = now
            header = sessions.insert(tx, header)
        return cls(access, tx, header)

    @classmethod
    def under(cls, access: Access, tx: Tx, prefix: str) -> "list[Log]":
        """The sessions that have a prefix and no parent, oldest change first."""
        headers = sessions.listing(tx, prefix, None, None, LARGEST_INTEGER, LARGEST_INTEGER)
        return [cls(access, tx, header) for header in reversed(headers)]

    def part(self, id: str) -> "Log":
        """A child, created if it is absent, that a lease on this session covers unless it has a run of its own."""
        access, tx = self._access, self._tx
        child = Log.open(access, tx, id, self)
        header = child.header
        if access.fence_on(self.header) and header.parent_id == self.header.id and header.run_id is None:
            child._access = Access(access.database, access.policy, Fence(header, {}, tx.now, False))
        return child

    def children(self) -> "list[Log]":
        tx = self._tx
        return [Log(self._access, tx, sessions.get(tx, id)) for id in sessions.children(tx, self.header.id)]

    @property
    def length(self) -> int:
        """How many messages are active."""
        return self.header.message_count - self.header.archived_count

    def bodies(self, limit: int | None = None) -> list[Body]:
        """The last `limit` active bodies, through the cache."""
        return reading.active_bodies(self._access.database.cache, self._tx, self.header, limit)

    def tail(self, limit: int) -> list[Message]:
        """The last active messages with their ids, fresh from the disk and the caller's to keep."""
        return messages.between(self._tx, self.header, limit=min(limit, self.length), reverse=True, active=True)[::-1]

    def message(self, id: str) -> Message | None:
        return messages.find(self._tx, self.header, id)

    def unseen(self, entries: Iterable[Encoded]) -> list[Encoded]:
        """The entries that have no id, or one that this session has never held."""
        fresh, seen = [], set()
        for entry in entries:
            if (message := entry[0]) is not None:
                if message.id in seen or messages.position_of(self._tx, self.header, message.id) != (None, 0):
                    continue
                seen.add(message.id)
            fresh.append(entry)
        return fresh

    def only_gained(self, head: int, ids: Collection[str]) -> bool:
        """Whether all that has happened to the transcript since it had a head is the addition of these messages."""
        tx, header = self._tx, self.header
        if head >= header.head:
            return head == header.head
        newer = takewhile(lambda message: message._born > head, messages.scan(tx, header, page=4, reverse=True))
        return all(message.id in ids for message in newer) and not messages.edited_positions(tx, header, head)

    def append(self, entries: list[Encoded]) -> None:
        turns.append_entries(self._access, self._tx, self.header, entries)

    def remove(self, stored: Iterable[Message]) -> None:
        """Remove messages, and with an open call its question or wait."""
        turns.remove_messages(self._access, self._tx, self.header, stored)

    def clear(self) -> None:
        """Remove every message, archived ones too. The session keeps its title, metadata and lease."""
        for first in messages.between(self._tx, self.header, limit=1):
            branches.rewind(self._access, self.header.id, first.id)

    def remove_leading(self, expired: Callable[[Body], bool], before: Message) -> None:
        """Remove the expired messages that come before both a message and the first active one that is not."""
        found = messages.scan(self._tx, self.header, before=before.position)
        leading = takewhile(lambda message: message.archived or expired(message._body), found)
        self.remove(message for message in leading if not message.archived or expired(message._body))

    def supersede(self, suffix: list[Message], entries: list[Encoded]) -> None:
        """Archive the last active messages and append their replacement, whose last entry is their summary."""
        tx, header = self._tx, self.header
        kept = [(body, raw) for _, body, raw in entries if body is not None]
        editor = leases.edit(self._access, tx, header)
        sessions.touch_control(tx, header, context_epoch=header.context_epoch + 1)
        editor.append([(None, body, raw) for body, raw in kept[:-1]])
        summary = (Message(kept[-1][0]), *kept[-1]) if kept else None
        rewrites.record_archive(editor, suffix, header.last_position + 1, summary)
        leases.finish_edit(editor)

    def metadata(self) -> dict[str, Any]:
        """A fresh copy."""
        return copy_tree(reading.current_fields(self._access.database.cache, self._tx, self.header).get(METADATA, {}))

    def set_metadata(self, values: Values) -> None:
        """Replace whole keys, leaving the others."""
        if values:
            sessions.touch_control(self._tx, self.header)
            for key, raw in values.items():
                fields.put_encoded(self._tx, self.header, METADATA, key, raw)
            snapshots.check_metadata_size(self._tx, self.header)

    def rename(self, title: str, *, generated: bool) -> None:
        snapshots.rename(self._access, self.header.id, title, generated)
