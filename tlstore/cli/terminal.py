"""What every command shares: its arguments, exit codes, and ways to print and to ask."""

import contextlib
import enum
import io
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TextIO

import click

import tlstore
from tlstore.model.display import one_line
from tlstore.model.redaction import redact_text

if TYPE_CHECKING:
    from rich.console import Console

STORE_PATH = "tlstore.path"

database = click.argument("db")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Exit(enum.IntEnum):
    OK = 0
    INCOMPLETE = 1
    USAGE = 2
    NOT_FOUND = 3
    BUSY = 4
    STORAGE = 5
    INTERRUPTED = 130
    PIPE_CLOSED = 141


def open_store(db: str, *, write: bool = False) -> tlstore.SessionRepository:
    """Open a store that exists. Opening it for writing straight away would make one of a missing or empty file."""
    repo = tlstore.open(db, readonly=True)
    click.get_current_context().meta[STORE_PATH] = db
    if not write:
        return repo
    repo.close()
    return tlstore.open(db)


def open_to_index(db: str) -> tlstore.SessionRepository:
    """Open for writing, so that the index keeps what a search reads, unless that would fail or upgrade the store."""
    repo = open_store(db)
    writable = os.access(repo.path, os.W_OK) and os.access(os.path.dirname(repo.path), os.W_OK)
    if not writable or not repo._access.read(lambda tx: tx.original() is tx):
        return repo
    repo.close()
    return tlstore.open(db)


def label(value: object) -> str:
    """Anyone's text as one harmless line, with credentials masked."""
    return one_line(redact_text(str(value)))


def warn(message: object) -> None:
    print(f"tlstore: {label(message)}", file=sys.stderr)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def plain(value: Any) -> Any:
    """Records as the objects that JSON has."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def print_json(value: Any) -> None:
    print(json.dumps(plain(value), indent=2))


@cache
def _console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def wrapped(text: str, indent: int) -> list[str]:
    """Text as rows that fit the terminal after an indent."""
    from rich.text import Text

    rows, width = [], max(20, _console().width - indent)
    for line in text.split("\n"):
        if len(line) <= width and line.isascii() and line.isprintable():
            rows.append(line.rstrip())
        else:
            rows += [row.plain.rstrip() for row in Text(line).wrap(_console(), width, tab_size=4)]
    return rows


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], styles: Sequence[str] = ()) -> None:
    """Print aligned columns. Only the last is cut to fit, and only in a terminal. Numbers go to the right."""
    import shutil

    from rich.cells import cell_len, set_cell_size

    values = list(rows)
    numeric = [any(isinstance(row[index], int | float) for row in values) for index in range(len(headings))]
    cells = [[label(heading) for heading in headings], *([_cell(value) for value in row] for row in values)]
    widths = [max(cell_len(row[index]) for row in cells) for index in range(len(headings))]
    screen = shutil.get_terminal_size().columns if sys.stdout.isatty() else 0
    if screen:
        # A very long id gets a line of its own, so that it pushes no column off the screen.
        sizes = [cell_len(row[0]) for row in cells]
        widths[0] = max(size for size in sizes if size <= max(36, screen * 2 // 5))
    for number, row in enumerate(cells):
        looks = [*styles, *[""] * len(row)] if number else ["bold"] * len(row)
        if cell_len(row[0]) > widths[0]:
            print(styled(row[0], looks[0]))
            row[0] = ""
        pads = [" " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True)]
        texts = [pad + text if right else text + pad for text, pad, right in zip(row, pads, numeric, strict=True)]
        texts[-1] = texts[-1].rstrip()
        room = screen - sum(cell_len(text) + 2 for text in texts[:-1])
        if screen and not numeric[-1] and cell_len(texts[-1]) > (room := max(room, 8)):
            texts[-1] = set_cell_size(texts[-1], room - 1) + "…"
        print("  ".join(map(styled, texts, looks)).rstrip())


def _cell(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:,.6f}".rstrip("0").rstrip(".")
    return "" if value is None else label(value)


def wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def styled(text: str, style: str) -> str:
    """Text in one of rich's styles, if standard output is a terminal that wants colour."""
    return in_style(text, style) if wants_colour() else text


def in_style(text: str, style: str) -> str:
    return _renderer(style)(text) if style else text


@cache
def _renderer(style: str) -> Callable[[str], str]:
    from rich.style import Style

    return Style.parse(style).render


class _Paged(io.TextIOBase):
    """A pager's input, which is still shown on a terminal."""

    def __init__(self, pager: TextIO) -> None:
        self._pager = pager

    def write(self, text: str) -> int:
        return self._pager.write(text)

    def isatty(self) -> bool:
        return True


@contextlib.contextmanager
def paged() -> Iterator[None]:
    """Print through `$PAGER` or less, if standard output is a terminal."""
    if not sys.stdout.isatty():
        yield
        return
    os.environ.setdefault("LESS", "FRX")  # keep colours, and leave at once if it all fits
    with click.get_pager_file(color=True) as pager, contextlib.redirect_stdout(_Paged(pager)):
        yield


@contextlib.contextmanager
def progress_bar(description: str, *, shown: bool = True) -> Iterator[Callable[[int, int], None] | None]:
    """A `progress` callback that draws on standard error, or None if that is not a terminal."""
    if not shown or not sys.stderr.isatty():
        yield None
        return
    from rich.progress import Progress

    with Progress(console=_console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)


def confirm(question: str) -> bool:
    """Ask on standard error. No answer, as when there is no input, means no."""
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer.endswith("\n") or not sys.stdin.isatty():
        print(file=sys.stderr)
    if answer.strip().lower() in ("y", "yes"):
        return True
    warn("nothing was changed" + ("" if answer else "; pass --yes to go ahead without being asked"))
    return False
