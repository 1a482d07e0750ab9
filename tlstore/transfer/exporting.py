"""Writing a store's sessions to a stream or a file."""

import contextlib
import io
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import IO, Literal, NamedTuple

from tlstore.errors import InvalidInput, StorageError
from tlstore.repository import SessionRepository
from tlstore.results import Problem
from tlstore.storage.engine import files
from tlstore.storage.engine.connection import Tx
from tlstore.storage.foreign.source import MAGIC
from tlstore.storage.tables import sessions
from tlstore.transfer import markdown
from tlstore.transfer.native import dump
from tlstore.transfer.native.dump import Row
from tlstore.transfer.native.rows import END, FORMAT, HEADER, SESSION_END, line_of
from tlstore.transfer.native.source import Source
from tlstore.transfer.spool import Spool


class Exported(NamedTuple):
    """What was written. `damaged` names what could not be read or failed its checksum, and was left out."""

    sessions: int
    messages: int
    damaged: list[str]


def export(
    repo: SessionRepository,
    to: str | os.PathLike[str] | IO[bytes],
    ids: Iterable[str] | None = None,
    *,
    format: Literal["jsonl", "markdown"] = "jsonl",
    progress: Callable[[int, int], object] | None = None,
) -> Exported:
    """Write some sessions with their descendants, or all of them with the shared state.

    `jsonl` is lossless, and `markdown` is for people, with credentials masked. Each session is as it was at one
    moment, and a slow stream holds nothing open in the store. A path gets a file with mode 0600, which appears
    only once it is whole. `progress` gets the sessions done and in all. Raises `NotFound` before writing anything.
    """
    if format not in ("jsonl", "markdown"):
        raise InvalidInput(f"format must be 'jsonl' or 'markdown', not {format!r:.60}")
    if not isinstance(to, str | os.PathLike) and (isinstance(to, io.TextIOBase) or not hasattr(to, "write")):
        raise InvalidInput(f"export needs a path or a binary stream, not a {type(to).__name__}")
    names = None if ids is None else [ids] if isinstance(ids, str) else list(ids)
    with Source(repo._access) as source:
        if names is None:
            source.verify()
        chosen = source.read(partial(dump.selection, names))
        with (
            _private_file(os.fspath(to), repo.path)
            if isinstance(to, str | os.PathLike)
            else contextlib.nullcontext(to) as out
        ):
            writer = _Writer(source, out, line_of if format == "jsonl" else markdown.text_of)
            writer.mark(HEADER, format=FORMAT)
            for done, id in enumerate(chosen, 1):
                writer.session(id)
                if progress is not None:
                    progress(done, len(chosen))
            states = writer.shared_state() if names is None else 0
            writer.mark(END, sessions=writer.sessions, states=states)
            out.flush()
        concerned = {None, *chosen}
        lost = [problem for problem in source.lost + writer.lost if problem.session_id in concerned]
    return Exported(writer.sessions, writer.messages, [*map(describe_loss, lost)])


def describe_loss(problem: Problem) -> str:
    place = "the store" if problem.session_id is None else f"session {problem.session_id!r}"
    return f"{place}: {problem.detail}"


class _Writer:
    """Rows are set aside while their view is open, since it pins the WAL, and written once it is closed."""

    def __init__(self, source: Source, out: IO[bytes], render: Callable[[str, dict[str, object]], bytes]) -> None:
        self._source, self._out, self._render = source, out, render
        self.sessions = self.messages = 0
        self.lost: list[Problem] = []

    def mark(self, kind: str, **values: object) -> None:
        self._out.write(self._render(kind, values))

    def session(self, id: str) -> None:
        def read(tx: Tx) -> tuple[dump.SessionDump, Spool[bytes], Counter[str]] | None:
            if (header := sessions.find(tx, id)) is None:
                return None
            session = dump.SessionDump(tx, header)
            return session, *self._set_aside(session.rows(), stack)

        with contextlib.ExitStack() as stack:
            if (found := self._source.read(read)) is None:
                return
            session, lines, kinds = found
            self._out.write(self._render(sessions.TABLE.kind, session.own))
            self._write(lines)
        self.mark(SESSION_END, rows=kinds.total())
        self.sessions += 1
        self.messages += kinds["message"]
        self.lost += session.lost

    def shared_state(self) -> int:
        def read(tx: Tx) -> tuple[Spool[bytes], Counter[str]]:
            lost.clear()
            return self._set_aside(dump.state_rows(tx, lost), stack)

        lost: list[Problem] = []
        with contextlib.ExitStack() as stack:
            lines, kinds = self._source.read(read)
            self._write(lines)
        self.lost += lost
        return kinds.total()

    def _set_aside(self, rows: Iterator[Row], stack: contextlib.ExitStack) -> tuple[Spool[bytes], Counter[str]]:
        lines, kinds = stack.enter_context(Spool[bytes]()), Counter[str]()
        for kind, alike in groupby(rows, itemgetter(0)):
            count = 0
            for _, values in alike:
                lines.add(line := self._render(kind, values), len(line))
                count += 1
            kinds[kind] += count
        return lines, kinds

    def _write(self, lines: Spool[bytes]) -> None:
        for chunk in lines.chunks():
            self._out.write(b"".join(chunk))


def _is_database(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC
    return False


@contextlib.contextmanager
def _private_file(path: str, store: str) -> Iterator[IO[bytes]]:
    real = os.path.realpath(path)
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as device:
                yield device
            return
        if files.belongs_to(real, store):
            raise InvalidInput(f"{path} is the store's own file; export to another")
        if (other := files.store_using(real)) is not None:
            raise InvalidInput(f"{path} is a name that the store {other} uses; export to another")
        if _is_database(real):
            raise InvalidInput(f"{path} is a database, which an export would replace; to copy a store, use backup")
        with files.partial(real) as unfinished:
            with open(unfinished, "wb") as file:
                yield file
            files.put_in_place(unfinished, real)
    except OSError as error:
        raise StorageError(f"{path} was not written: {error.strerror}") from error
