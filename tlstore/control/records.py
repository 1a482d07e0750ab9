"""Records: a framework's own data, kept with a session."""

from collections.abc import Iterable, Mapping

from tlstore.errors import InvalidInput
from tlstore.model.limits import MESSAGE_BYTES, check_count, check_id, check_key
from tlstore.scheduling import leases
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import records, sessions
from tlstore.transaction.access import Access


class Records:
    """Opaque bytes under ordered keys, which are exported and deleted with their session.

    Writing them needs the lease, as the transcript does. Every call raises `NotFound` for an unknown session.
    """

    def __init__(self, access: Access) -> None:
        self._access = access

    def put(self, id: str, space: str, items: Mapping[str, bytes], *, replace: bool = True) -> None:
        """Store values. Without `replace`, a key that exists keeps its first value."""
        rows = [(check_key(key), value) for key, value in items.items()]
        if not all(type(value) is bytes and len(value) <= MESSAGE_BYTES for _, value in rows):
            raise InvalidInput(f"a record is a bytes object of at most {MESSAGE_BYTES:,} bytes")

        def body(tx: Tx) -> None:
            header = sessions.get(tx, check_id(id))
            leases.guard_transcript(self._access, tx, header)
            records.put(tx, header, check_id(space, "space"), rows, replace)
            if tx.is_committed(header.revision):
                sessions.touch(tx, header)

        self._access.write(body)

    def get(self, id: str, space: str, keys: Iterable[str]) -> dict[str, bytes]:
        """The values of those keys that exist."""

        def body(tx: Tx) -> dict[str, bytes]:
            header, name = sessions.get(tx, check_id(id)), check_id(space, "space")
            return {key: value for key in keys if (value := records.get(tx, header, name, check_key(key))) is not None}

        return self._access.read(body)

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
        query = (
            check_id(space, "space"),
            check_key(prefix),
            cursor and check_key(cursor),
            check_count(limit, "limit"),
        )
        return self._access.read(lambda tx: records.scan(tx, sessions.get(tx, check_id(id)), *query, reverse))

    def delete(self, id: str, space: str, keys: Iterable[str]) -> int:
        """Remove keys, and return how many existed."""
        names = [check_key(key) for key in keys]

        def body(tx: Tx) -> int:
            header = sessions.get(tx, check_id(id))
            leases.guard_transcript(self._access, tx, header)
            if removed := records.remove(tx, header, check_id(space, "space"), names):
                sessions.touch(tx, header)
            return removed

        return self._access.write(body)
