"""The reader connections: opened on demand, and lent to one read at a time."""

import threading
import time
from collections.abc import Callable

from tlstore._owned_lock import OwnedLock
from tlstore.storage.engine.connection import Options, Tx
from tlstore.storage.engine.opening import connect


class ReaderPool:
    def __init__(self, options: Options, check_usable: Callable[[], None]) -> None:
        self._options, self._check_usable = options, check_usable
        self.max_idle = 8
        self.idle: list[Tx] = []
        self.reset_locks()

    def reset_locks(self) -> None:
        self.gate = OwnedLock()  # Holding it keeps new reads from starting.
        self._lock = OwnedLock()
        self.lent: dict[Tx, int] = {}  # The thread that has each.

    def lend(self, loan: list[Tx]) -> None:
        """Put a reader in `loan`. Unlike a returned value, that cannot be lost to an interrupt."""
        with self.gate:
            self._check_usable()
            if self._options.readonly:
                self._close_outdated()
            if not self.idle:
                self.idle.append(connect(self._options, writer=False))
            with self._lock:
                tx = self.idle[-1]
                self.lent[tx] = threading.get_ident()
                del self.idle[-1]
                loan.append(tx)

    def _close_outdated(self) -> None:
        with self._lock:
            for tx in [tx for tx in self.idle if not tx.is_current()]:
                self.idle.remove(tx)
                tx.discard()

    def take_back(self, loan: list[Tx]) -> None:
        """End the read of a `loan`, if it still has one."""
        if not loan or (tx := loan[0]) not in self.lent:
            return
        reusable = tx.roll_back() and (not self._options.readonly or tx.is_current())
        with self._lock:
            if reusable and len(self.idle) < self.max_idle:
                del self.lent[tx], loan[0]
                self.idle.append(tx)
                return
        tx.discard()
        del self.lent[tx], loan[0]

    def wait_for_reads(self, deadline: float) -> bool:
        """Return whether every read has ended. The calling thread's own cannot, so it is not waited for."""
        while self.lent and threading.get_ident() not in self.lent.copy().values() and time.monotonic() < deadline:
            time.sleep(0.001)
        return not self.lent

    def close_idle(self) -> None:
        with self._lock:
            while self.idle:
                self.idle[-1].discard()
                self.idle.pop()
