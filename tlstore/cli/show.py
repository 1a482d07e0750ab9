"""`tlstore show`."""

import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain

import click

import tlstore
from tlstore.cli import options
from tlstore.cli.terminal import as_json, database, label, open_store, paged, plain
from tlstore.cli.transcript import Printer, Tail
from tlstore.model import history


@click.command()
@database
@click.argument("id")
@click.option("-f", "--follow", is_flag=True, help="Keep printing messages as they arrive.")
@click.option("-n", "--last", type=click.IntRange(0), metavar="N", help="Only the last N messages.")
@click.option("--full", is_flag=True, help="Do not fold long text.")
@click.option("--ids", is_flag=True, help="Print each message's id.")
@click.option("--reveal", is_flag=True, help="Do not mask credentials.")
@click.option("--no-pager", is_flag=True, help="Print straight to the terminal.")
@as_json
def show(
    db: str, id: str, follow: bool, last: int | None, full: bool, ids: bool, reveal: bool, no_pager: bool, as_json: bool
) -> None:
    """Print a conversation."""
    with open_store(db) as repo:
        tail = Tail(repo, options.full_id(repo, id), last)
        if as_json:
            _print_json(repo, tail, follow, reveal)
            return
        with nullcontext() if follow or no_pager else paged():
            _print_text(repo, tail, follow, Printer(full=full, reveal=reveal, ids=ids))


def _print_json(repo: tlstore.SessionRepository, tail: Tail, follow: bool, reveal: bool) -> None:
    def lines() -> Iterator[str]:
        for shown in tail.unread():
            yield from (json.dumps(plain(entry)) for entry in history.entries_for(shown, reveal=reveal))

    if follow:
        for _ in _changes(repo, tail, follow):
            sys.stdout.writelines(f"{line}\n" for line in lines())
            sys.stdout.flush()
        return
    print("[", end="")
    for number, line in enumerate(lines()):
        print(f"{',' if number else ''}\n{line}", end="")
    print("\n]")


def _print_text(repo: tlstore.SessionRepository, tail: Tail, follow: bool, printer: Printer) -> None:
    printer.heading(tail.header, tail.lines_set_aside())
    for _ in _changes(repo, tail, follow):
        before, unread = tail.header, tail.unread()
        first = next(unread, None)
        if tail.header.rewound != before.rewound:
            printer.rule("rewound: some messages above were removed or set aside")
        if tail.header.title != before.title:
            printer.rule(f"renamed: {label(tail.header.title or 'no title')}")
        for shown in () if first is None else chain([first], unread):
            printer.message(shown)
        printer.end_archive()
        printer.empty_failures(tail.empty_failures())
        id = tail.header.id
        # A draft that is followed would be printed again for every chunk.
        printer.unfinished(
            {} if follow else repo.durable(id).drafts(), repo.questions.pending(id), repo.inbox.pending(id)
        )
        sys.stdout.flush()


def _changes(repo: tlstore.SessionRepository, tail: Tail, follow: bool) -> Iterator[object]:
    """Yields once for what is stored, and then whenever there may be more."""
    yield None
    if follow:
        yield from repo.watch(tail.header.revision, id=tail.header.id)
