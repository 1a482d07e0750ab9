"""One import: its target, its counts, and what it has left out."""

from collections.abc import Callable
from typing import NamedTuple

from tlstore.errors import InvalidInput
from tlstore.transaction.access import Access

_LISTED = 10_000
# How much the writes that share a transaction store, and what each counts for beside its bytes.
_SHARED_BYTES, _WRITE_BYTES = 1 << 20, 64 << 10


class LeftOut(NamedTuple):
    """Something that was not imported. `line` is a row's id in a database, and None for a whole file.

    It is `harmless` if no part of a conversation was lost: a program's bookkeeping, or an unrelated file.
    """

    path: str
    line: int | None
    reason: str
    harmless: bool


class Imported(NamedTuple):
    """The new sessions and messages, and how many sessions the store had already.

    `problems` counts what was left out and is not harmless. `left_out` lists up to 10,000 of each sort.
    """

    sessions: int
    messages: int
    existing: int
    problems: int
    left_out: list[LeftOut]


class Job:
    """`path` is the file being read."""

    def __init__(self, access: Access, report: Callable[[LeftOut], object] | None) -> None:
        self.access, self._report = access, report
        self.path = ""
        self._created: set[str] = set()
        self._existing: set[str] = set()
        self._messages = 0
        self._counts = {False: 0, True: 0}
        self._left_out: list[LeftOut] = []
        self._deferred: list[tuple[str, int | None, Callable[[], str | None]]] = []
        self._deferred_bytes = 0

    def defer(self, line: int | None, size: int, write: Callable[[], str | None]) -> None:
        """Let a small write wait for others, to share their commit. It returns why it was refused, if it was."""
        self._deferred.append((self.path, line, write))
        self._deferred_bytes += size + _WRITE_BYTES
        if self._deferred_bytes > _SHARED_BYTES:
            self.flush()

    def flush(self) -> None:
        """Make the deferred writes. Call this before any other write, so that the earlier source keeps an id."""
        deferred, self._deferred, self._deferred_bytes = self._deferred, [], 0
        reasons = self.access.write_once(lambda _: [write() for _, _, write in deferred]) if deferred else []
        for (path, line, _), reason in zip(deferred, reasons, strict=True):
            if reason is not None:
                self.leave_out(line, reason, path=path)

    def stored(self, id: str, created: bool, messages: int) -> None:
        if created:
            self._created.add(id)
        elif id not in self._created:
            self._existing.add(id)
        self._messages += messages

    def leave_out(self, line: int | None, reason: object, *, harmless: bool = False, path: str | None = None) -> None:
        item = LeftOut(path or self.path, line, str(reason), harmless)
        self._counts[harmless] += 1
        if self._counts[harmless] <= _LISTED:
            self._left_out.append(item)
        if self._report is not None:
            self._report(item)

    def at(self, line: int | None) -> "_Reporting":
        """Report bad input inside the block against a line, and carry on after it."""
        return _Reporting(self, line)

    def result(self) -> Imported:
        return Imported(len(self._created), self._messages, len(self._existing), self._counts[False], self._left_out)


class _Reporting:
    """Every line of a file enters one, and a class costs a third of what `contextlib` does."""

    def __init__(self, job: Job, line: int | None) -> None:
        self._job, self._line = job, line

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> bool:
        if is_bad_input := isinstance(error, InvalidInput):
            self._job.leave_out(self._line, error)
        return is_bad_input
