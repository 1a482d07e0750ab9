"""A session's records inside a transaction."""

from collections.abc import Iterable

from tlstore.errors import InvalidInput
from tlstore.model.limits import check_id, check_list
from tlstore.storage.tables import records
from tlstore.transaction.session import SessionTx


class SessionRecords:
    """Opaque bytes under ordered keys, in named spaces. A write needs the lease, as the transcript does."""

    def __init__(self, session: SessionTx) -> None:
        self._session, self._header = session, session.header
        self._revision = session.header.revision

    def get(self, space: str, key: str) -> bytes | None:
        return records.get(self._session.tx, self._header, space, key)

    def scan(
        self, space: str, prefix: str = "", cursor: str | None = None, limit: int = -1, reverse: bool = False
    ) -> list[tuple[str, bytes]]:
        """The items whose keys have a prefix, in order, after a cursor key that is excluded."""
        return records.scan(self._session.tx, self._header, space, prefix, cursor, limit, reverse)

    def last_keys(self, space: str, prefix: str = "", before: str | None = None, limit: int = -1) -> list[str]:
        """The keys with a prefix that are below `prefix + before`, in falling order. It reads no values."""
        return records.keys(self._session.tx, self._header, space, prefix, before, limit)

    def put(self, space: str, items: Iterable[tuple[str, bytes]], replace: bool = True) -> None:
        """Store values. Without `replace`, a key that exists keeps its first value."""
        self._session.check_lease()
        pairs = check_list(items, "the (key, value) pairs")
        for pair in pairs:
            if not (type(pair) is tuple and len(pair) == 2 and isinstance(pair[0], str) and type(pair[1]) is bytes):
                raise InvalidInput(f"session {self._header.id!r}: a record is a pair of a str key and a bytes value")
        records.put(self._session.tx, self._header, check_id(space, "space"), pairs, replace)
        self._touch()

    def remove(self, space: str, keys: Iterable[str]) -> int:
        """Remove keys, and return how many existed."""
        self._session.check_lease()
        if removed := records.remove(self._session.tx, self._header, space, check_list(keys, "keys")):
            self._touch()
        return removed

    def _touch(self) -> None:
        if self._header.revision == self._revision:
            self._session.touch()
