"""A session's records inside a transaction."""

from collections.abc import Iterable

from tlstore.storage.tables import records
from tlstore.transaction.session import SessionTx


class SessionRecords:
    """Opaque bytes under ordered keys, in named spaces. A write needs the lease, as the transcript does."""

    def __init__(self, session: SessionTx) -> None:
        self._session, self._tx, self._header = session, session.tx, session.header
        self._revision = session.header.revision

    def get(self, space: str, key: str) -> bytes | None:
        return records.get(self._tx, self._header, space, key)

    def scan(
        self, space: str, prefix: str = "", cursor: str | None = None, limit: int = -1, reverse: bool = False
    ) -> list[tuple[str, bytes]]:
        """The items whose keys have a prefix, in order, after a cursor key that is excluded."""
        return records.scan(self._tx, self._header, space, prefix, cursor, limit, reverse)

    def last_keys(self, space: str, prefix: str = "", before: str | None = None, limit: int = -1) -> list[str]:
        """The keys with a prefix that are below `prefix + before`, in falling order. It reads no values."""
        return records.keys(self._tx, self._header, space, prefix, before, limit)

    def put(self, space: str, items: Iterable[tuple[str, bytes]], replace: bool = True) -> None:
        """Store values. Without `replace`, a key that exists keeps its first value."""
        self._session.check_lease()
        records.put(self._tx, self._header, space, items, replace)
        self._touch()

    def remove(self, space: str, keys: Iterable[str]) -> int:
        """Remove keys, and return how many existed."""
        self._session.check_lease()
        if removed := records.remove(self._tx, self._header, space, keys):
            self._touch()
        return removed

    def _touch(self) -> None:
        if self._header.revision == self._revision:
            self._session.touch()
