"""The commands that copy sessions into and out of a store."""

import os
import sys
from itertools import groupby
from typing import TYPE_CHECKING, Literal

import click

import tlstore
from tlstore.cli.options import full_id
from tlstore.cli.terminal import Exit, as_json, counted, database, label, open_store, print_json, progress_bar, warn

if TYPE_CHECKING:
    from tlstore.transfer import LeftOut

_LINES_NAMED = 6


@click.command()
@database
@click.argument("target")
@as_json
def backup(db: str, target: str, as_json: bool) -> None:
    """Copy the store to a new file, even while it is in use."""
    with open_store(db) as repo, progress_bar("Copying"):
        repo.backup(target)
    size = os.path.getsize(os.path.expanduser(target))
    if as_json:
        print_json({"path": target, "bytes": size})
    else:
        print(f"Wrote {label(target)} ({counted(size, 'byte')}).")


@click.command()
@click.argument("backup")
@database
@as_json
def restore(backup: str, db: str, as_json: bool) -> None:
    """Put a backup in the store's place, and keep the old store."""
    with progress_bar("Restoring"):
        kept = tlstore.restore(backup, db)
    if as_json:
        print_json({"path": db, "replaced": kept})
    else:
        print(f"Restored {label(db)}." + ("" if kept is None else f" What it held is kept in {label(kept)}."))


@click.command()
@database
@click.argument("new")
@as_json
def recover(db: str, new: str, as_json: bool) -> int:
    """Copy all that can be read from a damaged store into a new one."""
    from tlstore import transfer
    from tlstore.transfer.exporting import describe_loss

    with progress_bar("Recovering") as progress:
        result = transfer.recover(db, new, progress=progress)
    if as_json:
        print_json(result)
    else:
        for problem in result.lost:
            print(label(f"Lost from {describe_loss(problem)}"))
        saved = f"{counted(result.sessions, 'session')} with {counted(result.messages, 'message')}"
        print(f"Wrote {saved} to {label(new)}.{'' if result.lost else ' No loss was found.'}")
    return Exit.INCOMPLETE if result.lost else Exit.OK


def _report_problem(item: "LeftOut") -> None:
    if not item.harmless:
        warn(f"{item.path}{'' if item.line is None else f':{item.line}'}: {item.reason}")


def _print_harmless(left_out: "list[LeftOut]") -> None:
    """One line for each file."""
    harmless = sorted((item for item in left_out if item.harmless), key=lambda item: (item.path, item.reason))
    for path, items in groupby(harmless, lambda item: item.path):
        notes = []
        for reason, alike in groupby(items, lambda item: item.reason):
            lines = [str(item.line) for item in alike if item.line is not None]
            more = f" and {len(lines) - _LINES_NAMED:,} more" if len(lines) > _LINES_NAMED else ""
            places = f" (line{'s' * (len(lines) > 1)} {', '.join(lines[:_LINES_NAMED])}{more})" if lines else ""
            notes.append(reason + places)
        print(label(f"{path}: passed over: {'; '.join(notes)}"), file=sys.stderr)


@click.command("import")
@database
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--redact", is_flag=True, help="Mask credentials before they are stored.")
@click.option("-q", "--quiet", is_flag=True, help="Do not list the bookkeeping lines that were passed over.")
@as_json
def import_(db: str, paths: tuple[str, ...], redact: bool, quiet: bool, as_json: bool) -> int:
    """Import exports, transcripts and message lists.

    A PATH is a file, a folder, or - for standard input. It may hold a tlstore export, Claude Code transcripts,
    Codex rollouts, a ChatGPT export, provider messages, or the SQLite file of the OpenAI Agents SDK, LangGraph
    or Google ADK. DB is created if it is missing.
    """
    from tlstore.transfer.importing import import_paths, require_paths

    require_paths(paths)
    policy = tlstore.PersistencePolicy(redact_secrets=redact)
    with tlstore.open(db, policy=policy) as repo, progress_bar("Importing") as progress:
        result = import_paths(repo, paths, progress=progress, report=_report_problem)
    if as_json:
        print_json(result)
    else:
        _print_harmless([] if quiet else result.left_out)
        existing = f"; {counted(result.existing, 'session')} already there" if result.existing else ""
        problems = f"; {counted(result.problems, 'problem')}" if result.problems else ""
        added = f"{counted(result.sessions, 'new session')} and {counted(result.messages, 'new message')}"
        print(f"Imported {added}{existing}{problems}.")
    return Exit.INCOMPLETE if result.problems else Exit.OK


@click.command()
@database
@click.argument("ids", metavar="[ID...]", nargs=-1)
@click.option("-o", "--output", metavar="FILE", help="Write to a file that only you can read.")
@click.option("--format", type=click.Choice(["jsonl", "markdown"]), default="jsonl", show_default=True)
def export(db: str, ids: tuple[str, ...], output: str | None, format: Literal["jsonl", "markdown"]) -> int:
    """Write sessions as lossless JSON Lines, or as Markdown.

    It writes the named sessions with their descendants, or the whole store.
    """
    from tlstore import transfer

    target = sys.stdout.buffer if output is None or output == "-" else output
    # At the head of a pipe, the terminal belongs to whatever reads it.
    to_file = isinstance(target, str) or (target.seekable() and not target.isatty())
    with open_store(db) as repo, progress_bar("Exporting", shown=to_file) as progress:
        result = transfer.export(
            repo, target, [full_id(repo, id) for id in ids] or None, format=format, progress=progress
        )
    for reason in result.damaged:
        warn(f"left out of {reason}")
    if isinstance(target, str):
        print(f"Wrote {counted(result.sessions, 'session')} to {label(target)}.", file=sys.stderr)
    return Exit.INCOMPLETE if result.damaged else Exit.OK
