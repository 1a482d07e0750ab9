"""Finding files, telling their kinds apart, and reading each."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from tlstore.errors import InvalidInput, NotFound, StorageError, Unsupported
from tlstore.repository import SessionRepository
from tlstore.storage.engine import files
from tlstore.storage.foreign.source import MAGIC
from tlstore.transfer._lines import PIECE_BYTES, Lines
from tlstore.transfer.foreign import claude_code, codex, databases, other_kinds, provider
from tlstore.transfer.foreign.tree import Bodies
from tlstore.transfer.job import Imported, Job, LeftOut
from tlstore.transfer.native.reader import ExportReader, is_export_line
from tlstore.transfer.scanning import Scanner, open_lines, parse, parse_object

StrPath = str | os.PathLike[str]
_Reader = ExportReader | claude_code.Reader | provider.Reader

# How many lines may be unreadable before one says what kind of file this is.
_PATIENCE = 20
_UNKNOWN_ENTRY = "an entry of no known kind"
_UNKNOWN = "not a tlstore export, a Claude Code or Codex transcript, a ChatGPT export, or provider messages"
# In a folder, a file with one of these in its name is expected to be of a known kind, or at least well formed.
_KNOWN_SUFFIXES = (".jsonl", ".ndjson")
_WELL_FORMED_SUFFIXES = (".json", ".json.gz", ".json.zst", ".db", ".sqlite")


class _File(NamedTuple):
    path: str
    size: int
    named: bool  # by the caller, not found in a folder


def import_paths(
    repo: SessionRepository,
    paths: StrPath | Iterable[StrPath],
    *,
    progress: Callable[[int, int], object] | None = None,
    report: Callable[[LeftOut], object] | None = None,
) -> Imported:
    """Import files and folders, whose kinds are told by their content. `"-"` is standard input.

    Repeating an import adds only what is new, and a different session with the same id is never changed. Bad
    input raises nothing: it is passed to `report` and listed in the result. `progress` gets the bytes done
    and in all. Raises `NotFound`, before anything is stored, if a path does not exist.
    """
    job = Job(repo._access, report)
    if repo._access.database.options.readonly:
        raise Unsupported(f"{repo.path} was opened with readonly=True")
    names = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    require_paths(names)
    files = [file for name in names for file in _files(job, name, repo.path)]
    total, done = sum(file.size for file in files), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress is not None:
            progress(min(done, total) if total else done, total)

    rollouts = codex.Rollouts(job, advance)
    for _, neighbours in groupby(files, lambda file: os.path.dirname(file.path)):
        summaries = claude_code.Summaries(job)
        for file in neighbours:
            job.path, end = file.path, done + file.size
            _import_file(job, file, summaries, rollouts, advance)
            if file.path not in rollouts.paths:
                advance(max(0, end - done))
        summaries.apply()
    with _stopping_at_a_failed_read(job):
        rollouts.finish()
    job.flush()
    advance(max(0, total - done))
    return job.result()


def require_paths(names: Iterable[str]) -> None:
    for name in names:
        if name != "-" and not os.path.exists(name):
            raise NotFound(f"{name} does not exist")


def _files(job: Job, name: str, store: str) -> Iterator[_File]:
    def unreadable(error: OSError) -> None:
        job.leave_out(None, error.strerror, path=error.filename)

    if name != "-" and files.belongs_to(os.path.realpath(name), store):
        job.leave_out(None, "this is the store that is being imported into", path=name)
    elif name == "-" or not os.path.isdir(name):
        yield _File(name, 0 if name == "-" else os.path.getsize(name), True)
    else:
        for folder, folders, names in os.walk(name, onerror=unreadable):
            side = other_kinds.side_files(folder, sorted(folders + names))
            for each, what in side.items():
                job.leave_out(None, what, harmless=True, path=os.path.join(folder, each))
            folders[:] = sorted(set(folders) - side.keys())
            for path in (os.path.join(folder, each) for each in sorted(set(names) - side.keys())):
                real = os.path.realpath(path)
                # Closing one of the store's own files could drop this process's locks on it.
                beside = real.startswith(f"{store}-") and "." not in real[len(store) :]
                beside = beside or files.belongs_to(real, store)
                if os.path.isfile(path) and not beside and not path.lower().endswith(("-wal", "-shm", "-journal")):
                    yield _File(path, os.path.getsize(path), False)


@contextlib.contextmanager
def _stopping_at_a_failed_read(job: Job) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        job.flush()
        raise StorageError(f"the import stopped at {job.path} ({error}); it can be repeated") from error


def _import_file(
    job: Job, file: _File, summaries: claude_code.Summaries, rollouts: codex.Rollouts, advance: Callable[[int], object]
) -> None:
    lines = None
    try:
        with _stopping_at_a_failed_read(job), open_lines(file.path, advance) as lines:
            head = lines.preview(2)
            if head and head[0].startswith(MAGIC):
                if not os.path.isfile(file.path):
                    raise InvalidInput("a SQLite database cannot be read from a pipe; name its file")
                databases.read(job, advance)
            elif head and _is_document(head):
                first = lines.piece()
                provider.Reader(job).read_document(Scanner(lines.piece, first, lines.number))
            elif head:
                with Bodies(job.access) as bodies:
                    _read_lines(job, lines, claude_code.Reader(job, bodies, summaries), rollouts)
            else:
                job.leave_out(None, "the file is empty", harmless=file.path != "-")
    except other_kinds.SideFile as error:
        job.leave_out(None, error, harmless=not file.named)
    except (InvalidInput, Unsupported) as error:
        harmless = lines is not None and _is_unrelated(file, error)
        job.leave_out(None, "no conversation in it" if harmless else error, harmless=harmless)


def _is_unrelated(file: _File, error: InvalidInput | Unsupported) -> bool:
    """Whether a file that could not be read just happens to be in a folder."""
    name = os.path.basename(file.path).lower()
    if file.named or isinstance(error, other_kinds.OtherKind) or any(suffix in name for suffix in _KNOWN_SUFFIXES):
        return False
    return isinstance(error, Unsupported) or not name.endswith(_WELL_FORMED_SUFFIXES)


def _is_document(head: list[bytes]) -> bool:
    """Whether the file is a list or an object over many lines, as opposed to an object on each."""
    first = head[0].lstrip()
    if not first.startswith(b"{") or len(head[0]) >= PIECE_BYTES - 3:
        return first.startswith(b"[")
    with contextlib.suppress(InvalidInput):
        parse(first)
        return False
    return len(head) > 1 and (first.rstrip().endswith(b"[") or not head[1].startswith(b"{"))


def _reader_for(job: Job, entry: dict[str, Any], claude: claude_code.Reader) -> _Reader | None:
    if is_export_line(entry):
        return ExportReader(job)
    if claude_code.recognises(entry):
        other_kinds.refuse_known(entry)
        return claude
    return provider.Reader(job) if provider.recognises(entry) else None


def _long_entry(lines: Lines, piece: bytes, reader: _Reader | None) -> dict[str, Any]:
    """The object on a long line. One that may be a whole conversation is never held in memory."""
    if (reader is None or isinstance(reader, provider.Reader)) and not piece.endswith(b"\n"):
        scanner, entry = Scanner(lines.more_of_line, piece, lines.number), dict[str, Any]()
        try:
            if scanner.peek() == b"{":
                provider.scan_object(scanner, entry)
            if scanner.peek():
                raise InvalidInput("the line is not one JSON object")
        except BaseException:
            provider.discard(entry)
            raise
        return entry
    return parse_object(lines.whole(piece))


def _read_lines(job: Job, lines: Lines, claude: claude_code.Reader, rollouts: codex.Rollouts) -> None:
    reader: _Reader | None = None
    # The lines ahead of the one that says what kind of file this is, each with why it is unreadable, if it is.
    unread: list[tuple[int, str | None]] = []

    def lose(line: int, reason: object) -> None:
        job.leave_out(line, reason or _UNKNOWN_ENTRY)
        if reader is not None:
            reader.lost()

    for piece in lines:
        line, is_long = lines.number, len(piece) > PIECE_BYTES // 2
        try:
            entry = _long_entry(lines, piece, reader) if is_long else parse_object(piece)
        except InvalidInput as error:
            if reader is None:
                unread.append((line, str(error)))
            else:
                lose(line, error)
        else:
            if reader is None:
                is_codex = codex.recognises(entry)
                if is_codex or (reader := _reader_for(job, entry, claude)) is not None:
                    while unread:
                        lose(*unread.pop(0))
                if is_codex:
                    rollouts.add(entry, lines)
                    return
            try:
                if reader is None:
                    unread.append((line, None))
                else:
                    reader.feed(line, entry)
            except InvalidInput as error:
                job.leave_out(line, error)
            if is_long:
                provider.discard(entry)
        if len(unread) >= _PATIENCE:
            break
    if reader is not None:
        reader.finish()
    elif unread and unread[0][1]:
        raise InvalidInput(f"nothing in it could be read; line {unread[0][0]}: {unread[0][1]}")
    else:
        raise Unsupported(_UNKNOWN)
