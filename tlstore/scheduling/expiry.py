"""When a lease has expired. Everything that asks whether a session is leased asks here.

A lease is live for `ttl` seconds after its holder's last sign of life. That is normally a renewal in the database.
A holder that cannot get the write lock writes a heartbeat file instead, which needs no lock, so it does not matter
how long the lock is held or how that transaction ends.
"""

import os
import struct
import time
from contextlib import suppress

from tlstore.model.header import Header
from tlstore.scheduling import clock
from tlstore.storage.engine import system
from tlstore.storage.engine.connection import MEMORY, Tx
from tlstore.storage.tables import holders
from tlstore.storage.tables.holders import Holder, Stamp

_HEARTBEAT = struct.Struct("<128pdd")
_OPEN_FLAGS = getattr(os, "O_BINARY", 0) | getattr(os, "O_NOFOLLOW", 0)
# The heartbeats of stores that have no file, by holder.
_in_memory: dict[int, Stamp] = {}


def now() -> Stamp:
    return Stamp(clock.identity(), clock.awake(), time.time())


def _is_recent(stamp: Stamp | None, ttl: float) -> bool:
    """A stamp from the future is from another boot or machine, whose run is not alive here."""
    if stamp is None:
        return False
    age = clock.awake() - stamp.awake if stamp.clock == clock.identity() else time.time() - stamp.wall
    return 0 <= age < ttl


def _is_alive(tx: Tx, holder: Holder) -> bool:
    return _is_recent(holder.renewed, holder.ttl) or _is_recent(_read_heartbeat(tx.path, holder.id), holder.ttl)


def is_leased(tx: Tx, header: Header) -> bool:
    """Whether a run holds the session, and its lease has not expired."""
    holder = None if header.run_id is None else holders.find(tx, header.holder)
    return holder is not None and _is_alive(tx, holder)


def expired_holders(tx: Tx) -> list[Holder]:
    return [holder for holder in holders.every(tx) if not _is_alive(tx, holder)]


def _heartbeat_path(path: str, holder_id: int) -> str:
    return f"{path}-alive-{holder_id:016x}"


def _read_heartbeat(path: str, holder_id: int) -> Stamp | None:
    if path == MEMORY:
        return _in_memory.get(holder_id)
    try:
        with open(_heartbeat_path(path, holder_id), "rb") as file:
            identity, awake, wall = _HEARTBEAT.unpack(file.read(_HEARTBEAT.size))
    except (OSError, struct.error):
        return None
    return Stamp(identity.decode(errors="replace"), awake, wall)


def write_heartbeat(path: str, holder_id: int) -> None:
    """Show that a holder is alive, without the write lock. Raises `OSError`."""
    stamp = now()
    if path == MEMORY:
        _in_memory[holder_id] = stamp
        return
    heartbeat = _heartbeat_path(path, holder_id)
    os.stat(path)  # A store that has been deleted gets no heartbeat.
    # It is overwritten in place: truncating it would show a reader no heartbeat.
    descriptor = os.open(heartbeat, os.O_WRONLY | os.O_CREAT | _OPEN_FLAGS, 0o600)
    try:
        os.write(descriptor, _HEARTBEAT.pack(stamp.clock.encode(), stamp.awake, stamp.wall))
    finally:
        os.close(descriptor)
    system.copy_access(path, heartbeat)  # Whoever can read the store must be able to read this.


def remove_heartbeat(path: str, holder_id: int) -> None:
    if path == MEMORY:
        _in_memory.pop(holder_id, None)
    else:
        with suppress(OSError):
            os.unlink(_heartbeat_path(path, holder_id))
