"""A read-only repository's own database, for tables that it derives from the store and cannot write there."""

from collections.abc import Callable
from typing import TypeVar

from tlstore._owned_lock import OwnedLock
from tlstore.storage.engine.connection import LATEST_REVISION, TEMPORARY, Options, Tx
from tlstore.storage.engine.readonly import Reader, UpgradedCopy

T = TypeVar("T")

# The store's schema name. A bare name means the sidecar's table if it has one, and otherwise the store's.
STORE = "store"


class _Connection(Tx):
    def record_schema_version(self) -> None:
        """Only a store can be restored from a backup."""


class Sidecar:
    """A temporary file that has no name. It is made when first used, and ends with `close`."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.tx: Tx | None = None
        self.lock = OwnedLock()  # Hold it around every use.
        # For its user to keep: whether reading without it has proved slow, and whether it has yet to be filled.
        self.is_wanted, self.is_new = False, True
        self._lineage: object = None
        self._copied_revision: int | None = None

    def run(self, body: Callable[[Tx], T], reader: Tx) -> T:
        """Run `body` in a transaction that can also read the store. Call it inside a read, whose locks it relies on."""
        assert isinstance(reader, Reader | UpgradedCopy)
        if (lineage := reader.lineage()) != self._lineage:
            self.close()
        if (tx := self.tx) is None:
            self.tx = tx = _Connection(TEMPORARY, readonly=False, timeout=self._options.timeout, uri="file:")
            tx.path, self._lineage = self._options.path, lineage
        try:
            if isinstance(reader, Reader):
                reader.attach_to(tx, STORE)
            else:
                self._copy(reader, tx)
            tx.run("BEGIN")
            result = body(tx)
            reader.check_read()
            tx.run("COMMIT")
            return result
        finally:
            if not tx.roll_back():
                self.close()
            elif isinstance(reader, Reader) and STORE in tx.connection.db_names():
                tx.run(f"DETACH {STORE}")  # Between reads it must hold no lock on the store.

    def _copy(self, reader: UpgradedCopy, tx: Tx) -> None:
        """An upgraded copy has no name to attach it by, so it is copied again whenever the store has changed."""
        if STORE not in tx.connection.db_names():
            tx.run(f"ATTACH '' AS {STORE}")
        if (revision := reader.value(f"SELECT {LATEST_REVISION}")) != self._copied_revision:
            with tx.connection.backup(STORE, reader.connection, "main") as backup:
                backup.step(-1)
            self._copied_revision = revision

    def close(self) -> None:
        tx, self.tx, self._copied_revision, self.is_new = self.tx, None, None, True
        if tx is not None:
            tx.discard()
