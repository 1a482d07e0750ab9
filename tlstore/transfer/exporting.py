"""Writing a store's sessions to a stream or a file."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Literal, NamedTuple

from tlstore.errors import InvalidInput, StorageError
from tlstore.repository import SessionRepository
from tlstore.storage.openai_file import MAGIC
from tlstore.transfer import markdown
from tlstore.transfer.native import dump
from tlstore.transfer.native.dump import Row
from tlstore.transfer.native.rows import END, FORMAT, HEADER, SESSION_END, line_of
from tlstore.transfer.spool import Spool


class Exported(NamedTuple):
    """What was written. `damaged` names each stored row that could not be read, and was left out."""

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
    chosen = dump.selection(repo._access, [ids] if isinstance(ids, str) else ids)
    with (
        _private_file(os.fspath(to), repo.path)
        if isinstance(to, str | os.PathLike)
        else contextlib.nullcontext(to) as out
    ):
        writer = _Writer(out, line_of if format == "jsonl" else markdown.text_of)
        writer.mark(HEADER, format=FORMAT)
        sessions = 0
        for done, id in enumerate(chosen, 1):
            with writer.section(f"session {id!r}") as take:
                found = dump.dump_session(repo._access, id, take)
            if found:
                sessions += 1
                writer.mark(SESSION_END, rows=writer.rows - 1)
            if progress is not None:
                progress(done, len(chosen))
        with writer.section("shared state") as take:
            if ids is None:
                dump.dump_state(repo._access, take)
        writer.mark(END, sessions=sessions, states=writer.rows)
        out.flush()
    return Exported(sessions, writer.messages, writer.damaged)


class _Writer:
    """`rows` counts those of the last section."""

    def __init__(self, out: IO[bytes], render: Callable[[str, dict[str, object]], bytes]) -> None:
        self._out, self._render = out, render
        self.rows = self.messages = 0
        self.damaged: list[str] = []

    def mark(self, kind: str, **values: object) -> None:
        self._out.write(self._render(kind, values))

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[Callable[[Iterator[Row]], None]]:
        """Gives a function that sets rows aside. They are written after the block, when their view is closed."""

        def take(rows: Iterator[Row]) -> None:
            for kind, values in rows:
                try:
                    text = self._render(kind, values)
                except StorageError as error:
                    self.damaged.append(f"{name}: {error}")
                    continue
                spool.add(text, len(text))
                self.rows += 1
                self.messages += kind == "message"

        self.rows = 0
        with Spool[bytes]() as spool:
            yield take
            for text in spool:
                self._out.write(text)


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
        if real in (store, f"{store}-wal", f"{store}-shm"):
            raise InvalidInput(f"{path} is the store's own file; export to another")
        if _is_database(real):
            raise InvalidInput(f"{path} is a database, which an export would replace; to copy a store, use backup")
        descriptor, partial = tempfile.mkstemp(".partial", f".{os.path.basename(real)[:100]}.", os.path.dirname(real))
        try:
            with open(descriptor, "wb") as file:
                yield file
                os.fsync(descriptor)
            os.replace(partial, real)
        except BaseException:
            os.unlink(partial)
            raise
    except OSError as error:
        raise StorageError(f"{path} was not written: {error.strerror}") from error
