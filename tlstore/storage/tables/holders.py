"""The `lease_holders` table. Leases of one repository and one ttl share a row, so one update renews them all."""

from typing import NamedTuple

from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables.registry import Table, register

register(Table("lease_holders", owner="store", fork=None))


class Stamp(NamedTuple):
    """A moment by two clocks."""

    clock: str  # the identity of the clock that `awake` was read from
    awake: float
    wall: float


class Holder(NamedTuple):
    id: int
    ttl: float
    renewed: Stamp

    @property
    def expires_at(self) -> float:
        """By the wall clock, to order and to show. Only `scheduling/expiry.py` says whether it has expired."""
        return self.renewed.wall + self.ttl


_SELECT = "SELECT id, ttl, clock, awake, wall FROM lease_holders"


def find(tx: Tx, id: int | None) -> Holder | None:
    row = tx.row(f"{_SELECT} WHERE id = ?", id)
    return None if row is None else Holder(row[0], row[1], Stamp(*row[2:]))


def every(tx: Tx) -> list[Holder]:
    return [Holder(id, ttl, Stamp(*renewed)) for id, ttl, *renewed in tx.rows(_SELECT)]


def put(tx: Tx, holder: Holder) -> None:
    tx.run("INSERT OR REPLACE INTO lease_holders VALUES (?, ?, ?, ?, ?)", holder.id, holder.ttl, *holder.renewed)


def leases(tx: Tx, id: int) -> list[tuple[int, int]]:
    """The sid and the epoch of each session that a holder has."""
    return tx.rows("SELECT sid, epoch FROM sessions WHERE holder = ?", id)


def remove_unused(tx: Tx) -> list[int]:
    """Delete the holders that have no session, and return their ids."""
    unused = "NOT EXISTS (SELECT 1 FROM sessions WHERE holder = lease_holders.id)"
    return [id for (id,) in tx.rows(f"DELETE FROM lease_holders WHERE {unused} RETURNING id")]
