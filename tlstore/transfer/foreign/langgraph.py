"""The database of LangGraph's `SqliteSaver` or `AsyncSqliteSaver`."""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tlstore.adapters.interface import Backend, StoreTx, check_id, check_key
from tlstore.adapters.langgraph import restoring
from tlstore.errors import Conflict, InvalidInput, Unsupported
from tlstore.repository import SessionRepository
from tlstore.storage.foreign import langgraph_file
from tlstore.storage.foreign.langgraph_file import Step
from tlstore.storage.foreign.source import Source
from tlstore.transfer.foreign._fields import moment
from tlstore.transfer.foreign.databases import DIVERGED, OTHER_SESSION, json_object
from tlstore.transfer.job import Job
from tlstore.transfer.spool import BATCH_BYTES

# The most checkpoints in one transaction.
_BATCH = 50


class _Ready(NamedTuple):
    """What is new of one step. `fingerprint` is None if a write could not be read."""

    step: Step
    checkpoint: restoring.Prepared | None
    writes: list[restoring.NewWrite]
    fingerprint: int | None


def read(job: Job, source: Source, advance: Callable[[int], object]) -> None:
    """Store each thread under its own id, where `TLStoreSaver` looks for it."""
    backend = Backend(SessionRepository(job.access), framework="langgraph")
    for id in langgraph_file.thread_ids(source):
        try:
            _ThreadImport(job, source, backend, check_id(id, "thread id"), advance).run()
        except (Conflict, InvalidInput) as error:
            job.leave_out(None, f"thread {id!r:.200} was left out: {error}")
    if langgraph_file.memories(source):
        job.leave_out(None, "the items of its SqliteStore are not conversations; keep this file for them")


class _ThreadImport:
    def __init__(self, job: Job, source: Source, backend: Backend, id: str, advance: Callable[[int], object]) -> None:
        self._job, self._source, self._backend, self._id, self._advance = job, source, backend, id, advance
        self._restorer = restoring.Restorer(backend, id)
        self._steps = langgraph_file.steps(source, id)
        self._stored: set[tuple[str, str]] = set()
        self._imported: dict[tuple[str, str], int | None] = {}
        # The session's lifetime and revision as this import last saw them, or None while it is absent.
        self._seen: tuple[str, int] | None = None
        self._batch: list[_Ready] = []
        self._bytes = 0

    def run(self) -> None:
        self._backend.read(self._look)
        for step in self._steps:
            if (ready := self._prepare(step)) is not None:
                self._batch.append(ready)
            if len(self._batch) >= _BATCH or self._bytes > BATCH_BYTES:
                self._flush()
        self._flush()
        if self._seen is not None:
            self._job.stored(self._id, False, 0)

    def _look(self, store: StoreTx) -> None:
        if (session := store.find(self._id)) is not None:
            self._stored, self._imported = restoring.checkpoints(session), restoring.fingerprints(session)
            self._seen = session.uuid, session.revision
            if not any(step[:2] in self._imported for step in self._steps):
                raise Conflict(OTHER_SESSION)

    @contextlib.contextmanager
    def _row(self, table: str, rowid: int) -> Iterator[None]:
        try:
            yield
        except (InvalidInput, Unsupported) as error:
            self._job.leave_out(rowid, f"this row of {table}, in thread {self._id!r}: {error}")

    def _count(self, data: bytes) -> bytes:
        self._bytes += len(data)
        self._advance(len(data))
        return data

    def _fingerprint(self, step: Step) -> int | None:
        """It changes with a step's writes. Only one with a negative index, such as an interrupt, is ever replaced."""
        try:
            replaceable = [
                langgraph_file.write(self._source, key.rowid).data for key in step.writes if str(key.idx) < "0"
            ]
        except InvalidInput:
            return None
        return zlib.crc32(repr([step.rowid is None, [key[:2] for key in step.writes], replaceable]).encode())

    def _prepare(self, step: Step) -> _Ready | None:
        key, fingerprint = step[:2], self._fingerprint(step)
        if fingerprint is not None and self._imported.get(key) == fingerprint:
            return None
        checkpoint, writes = None, list[restoring.NewWrite]()
        if step.rowid is not None and key not in self._stored:
            with self._row("checkpoints", step.rowid):
                checkpoint = self._checkpoint(step, step.rowid)
            fingerprint = checkpoint and fingerprint
        for write in step.writes:
            with self._row("writes", write.rowid):
                writes.append(self._write(step, write))
        if len(writes) < len(step.writes):
            fingerprint = None
        return _Ready(step, checkpoint, writes, fingerprint) if checkpoint or writes else None

    def _checkpoint(self, step: Step, rowid: int) -> restoring.Prepared:
        row = langgraph_file.checkpoint(self._source, rowid)
        ns, id, parent = check_key(step.ns), check_key(step.id), row.parent_id and check_key(row.parent_id)
        blob = row.type, self._count(row.data)
        return self._restorer.checkpoint(ns, id, parent or None, blob, json_object(row.metadata, "its metadata"))

    def _write(self, step: Step, key: langgraph_file.WriteKey) -> restoring.NewWrite:
        row = langgraph_file.write(self._source, key.rowid)
        for name in (step.ns, step.id, key.task_id, row.task_path, row.channel):
            check_key(name)
        if type(key.idx) is not int:
            raise InvalidInput("its index is not a whole number")
        draft = self._restorer.value(row.channel, (row.type, self._count(row.data)))
        return restoring.NewWrite(key.task_id, row.task_path, key.idx, row.channel, draft)

    def _flush(self) -> None:
        batch, self._batch, self._bytes = self._batch, [], 0
        if not batch:
            return
        if self._stored - self._imported.keys():
            raise Conflict(DIVERGED)
        times = [moment(ready.checkpoint.time) if ready.checkpoint else None for ready in batch]
        known = [time for time in times if time is not None]

        def body(store: StoreTx) -> tuple[tuple[str, int], int]:
            found = store.find(self._id)
            if (found and (found.uuid, found.revision)) != self._seen:
                raise Conflict("it was changed during the import")
            session = found or store.open(self._id, created_at=min(known, default=None))
            length, updated_at = session.length, session.updated_at if found else session.created_at
            thread = self._restorer.thread(session)
            for (step, checkpoint, writes, fingerprint), time in zip(batch, times, strict=True):
                if checkpoint is not None:
                    thread.pool.now = time
                    checkpoint.store(thread)
                restoring.put_writes(thread, step.ns, step.id, writes)
                restoring.note_imported(thread, step.ns, step.id, fingerprint)
            thread.pool.flush()
            session.backdate(max([updated_at, *known]))
            return (session.uuid, session.revision), max(session.length - length, 0)

        created = self._seen is None
        self._seen, added = self._backend.write(body)
        self._job.stored(self._id, created, added)
