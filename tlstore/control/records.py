"""Records: a framework's own data, kept with a session."""

from collections.abc import Iterable, Mapping

from tlstore.errors import InvalidInput
from tlstore.model.limits import MESSAGE_BYTES, check_count, check_id, check_key, check_list
from tlstore.transaction.access import Handle
from tlstore.transaction.records import SessionRecords
from tlstore.transaction.session import SessionTx


def _checked_keys(keys: Iterable[str]) -> list[str]:
    return [check_key(key) for key in check_list(keys, "keys")]


class Records(Handle):
    """Opaque bytes under ordered keys, which are exported and deleted with their session.

    Writing them needs the lease, as the transcript does. Every call raises `NotFound` for an unknown session.
    """

    def put(self, id: str, space: str, items: Mapping[str, bytes], *, replace: bool = True) -> None:
        """Store values. Without `replace`, a key that exists keeps its first value."""
        if not isinstance(items, Mapping):
            raise InvalidInput(f"items must be a dict of bytes by key, not {type(items).__name__}")
        rows = [(check_key(key), value) for key, value in items.items()]
        if not all(type(value) is bytes and len(value) <= MESSAGE_BYTES for _, value in rows):
            raise InvalidInput(f"a record is a bytes object of at most {MESSAGE_BYTES:,} bytes")
        check_id(space, "space")
        return self._access.write_session(id, lambda session: SessionRecords(session).put(space, rows, replace))

    def get(self, id: str, space: str, keys: Iterable[str]) -> dict[str, bytes]:
        """The values of those keys that exist."""
        space, names = check_id(space, "space"), _checked_keys(keys)

        def body(session: SessionTx) -> dict[str, bytes]:
            records = SessionRecords(session)
            return {key: value for key in names if (value := records.get(space, key)) is not None}

        return self._access.read_session(id, body)

    def scan(
        self,
        id: str,
        space: str,
        prefix: str = "",
        *,
        cursor: str | None = None,
        limit: int = 1000,
        reverse: bool = False,
    ) -> list[tuple[str, bytes]]:
        """A page of the keys with a prefix, in order, after a cursor key that is excluded."""
        space, prefix, limit = check_id(space, "space"), check_key(prefix), check_count(limit, "limit")
        cursor = cursor and check_key(cursor)
        return self._access.read_session(
            id, lambda one: SessionRecords(one).scan(space, prefix, cursor, limit, reverse)
        )

    def delete(self, id: str, space: str, keys: Iterable[str]) -> int:
        """Remove keys, and return how many existed."""
        space, names = check_id(space, "space"), _checked_keys(keys)
        return self._access.write_session(id, lambda session: SessionRecords(session).remove(space, names))
