"""Streams: chunks that join a turn's draft in the background, many to a commit."""

import contextlib
import os
import threading
import time
from collections import deque
from functools import partial
from types import TracebackType
from typing import Self

from tlstore._owned_lock import OwnedLock
from tlstore.errors import Error, InvalidInput, StorageError
from tlstore.model.header import Header
from tlstore.model.limits import MESSAGE_BYTES, check_id, check_text
from tlstore.storage.engine.connection import Tx
from tlstore.storage.engine.database import Database, PerDatabase
from tlstore.storage.tables import turns
from tlstore.storage.tables.drafts import first_chunk
from tlstore.transaction.access import Access
from tlstore.transaction.session import SessionTx
from tlstore.transcript import drafts

_INTERVAL_SECONDS = 0.05


class Stream:
    """A turn's reply as it arrives, in a `with` block. Leaving the block neither commits the turn nor aborts it.

    Entering clears the turn's draft, and ends any earlier stream of that turn. It raises `TurnConflict` if the turn has
    ended, and `InvalidInput` inside `transaction()`. All the text is in the draft by the end of the block, also when
    the block raises or the repository is closed first.
    """

    def __init__(self, access: Access, known: Header, turn_id: str) -> None:
        self._access, self._known, self._turn_id = access, known, check_id(turn_id, "turn id")
        self._chunks = deque[str]()
        self._pid: int | None = None  # The process that is inside the block.
        self._ended: str | None = None  # The turn's outcome, or `RESTARTED`.
        self._start: int | None = None  # Tells this stream's draft from that of a later one, in any process.
        self._failure: Error | None = None
        self._rolled_back = self._finished = False

    def write(self, text: str) -> None:
        """Add text, which reaches the draft in about 50 ms. It never waits.

        Raises `TurnConflict` once the turn has ended or has a newer stream, and any error that kept earlier text from
        being stored.
        """
        text = check_text(text, "a stream's text", MESSAGE_BYTES)
        if self._pid != os.getpid():
            raise InvalidInput(f"the stream of turn {self._turn_id!r} is not open; write inside its `with` block")
        if self._ended is not None:
            raise drafts.turn_ended(self._known, self._turn_id, self._ended)
        if self._failure is not None:
            raise self._failure
        self._chunks.append(text)

    def __enter__(self) -> Self:
        if self._access.database.in_transaction():
            raise InvalidInput("a stream commits as it goes, so it cannot start inside a transaction; move it out")
        if self._pid is not None:
            raise InvalidInput(f"the stream of turn {self._turn_id!r} is already open")
        self._chunks.clear()
        self._ended, self._failure, self._rolled_back, self._finished = None, None, False, False
        self._start = self._access.write_session(self._known, partial(drafts.restart, turn_id=self._turn_id))
        self._pid = os.getpid()
        self._access.database.draft_watchers[self._known.born, self._turn_id] = self._end
        _flushers.of(self._access.database).add(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self._pid != os.getpid():
            return
        self._pid, database = None, self._access.database
        _flushers.of(database).remove(self)
        if database.draft_watchers.get(key := (self._known.born, self._turn_id)) == self._end:
            database.draft_watchers.pop(key, None)
        try:
            self._finish()
        except Error:
            if error is None:  # Otherwise the block's own error is the one to report.
                raise

    def _end(self, outcome: str) -> None:
        self._ended = outcome

    def _finish(self) -> None:
        """Store the rest of the text, with what a policy has held back."""
        if self._ended is None and (self._chunks or not self._finished):
            self._access.write_session(self._known, partial(self._store, last=True))
            self._finished = True

    def _store(self, session: SessionTx, last: bool = False) -> None:
        """Chunks are taken under the write lock, which keeps them in order whichever thread stores them."""
        if (turn := turns.find(session.tx, session.header, self._turn_id)) is not None:
            self._ended = turn.outcome
        elif first_chunk(session.tx, session.header, self._turn_id) != self._start:
            self._ended = drafts.RESTARTED
        elif self._rolled_back and isinstance(self._failure, StorageError):
            raise self._failure
        else:
            session.check_lease()
            text, self._rolled_back = "".join([self._chunks.popleft() for _ in range(len(self._chunks))]), False
            session.tx.on_rollback.append(partial(self._put_back, text))
            drafts.add(session, self._turn_id, text, last=last)

    def _put_back(self, text: str) -> None:
        """A write whose group was rolled back is made again, and needs its text."""
        self._chunks.appendleft(text)
        self._rolled_back = True


class _Flusher:
    """One thread that stores the text of all of a database's streams, in one commit an interval."""

    def __init__(self) -> None:
        self._lock = OwnedLock()
        self._streams: set[Stream] = set()
        self._running = False

    def add(self, stream: Stream) -> None:
        with self._lock:
            if not self._running:
                threading.Thread(target=self._run, name="tlstore-streams", daemon=True).start()
            self._running = True
            self._streams.add(stream)

    def remove(self, stream: Stream) -> None:
        with self._lock:
            self._streams.discard(stream)

    def streams(self) -> list[Stream]:
        with self._lock:
            return list(self._streams)

    def _run(self) -> None:
        while self._keep_running():
            time.sleep(_INTERVAL_SECONDS)
            self._flush()

    def _keep_running(self) -> bool:
        with self._lock:
            self._running = bool(self._streams)
            return self._running

    def _flush(self) -> None:
        due = [each for each in self.streams() if each._chunks and each._failure is None and each._ended is None]

        def body(_: Tx) -> None:
            for stream in due:
                try:
                    if stream._pid is not None:
                        stream._access.write_session(stream._known, stream._store)
                except Error as error:
                    stream._failure = error

        try:
            if due:
                due[0]._access.database.write(body, shared=True)
        except Error as error:
            for stream in due:
                stream._failure = stream._failure or error


_flushers = PerDatabase(lambda _: _Flusher())


def finish_all(database: Database) -> None:
    """Store what the open streams hold, before their repository closes."""
    if database.in_transaction():  # The close is about to be refused.
        return
    for stream in _flushers.of(database).streams():
        stream._failure = stream._failure or InvalidInput(f"the repository for {database.path} is closed")
        with contextlib.suppress(Error):  # The stream's exit raises for text that is left.
            stream._finish()
