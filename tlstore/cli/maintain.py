"""The commands that check a store, and that remove things from it."""

import re
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import click

import tlstore
from tlstore.cli.options import prefix, where
from tlstore.cli.terminal import (
    Exit,
    as_json,
    confirm,
    counted,
    database,
    label,
    open_store,
    print_json,
    progress_bar,
    warn,
)

_NAMED = 20
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}

_yes = click.option("-y", "--yes", is_flag=True, help="Do not ask.")
_dry_run = click.option("--dry-run", is_flag=True, help="Only say what would be removed.")


@click.command()
@database
@click.option("--rebuild-index", is_flag=True, help="Rebuild the search index.")
@as_json
def check(db: str, rebuild_index: bool, as_json: bool) -> int:
    """Verify the file and every session."""
    with open_store(db, write=rebuild_index) as repo, progress_bar("Checking") as progress:
        problems = repo.check(rebuild_index=rebuild_index, progress=progress)
    if as_json:
        print_json(problems)
    else:
        for kind, id, detail in problems:
            print(label(f"{kind}: {detail}" if id is None else f"{kind}: session {id!r}: {detail}"))
        print(f"Found {counted(len(problems), 'problem')}." if problems else "No problems.")
    return Exit.INCOMPLETE if problems else Exit.OK


def _announce(summary: str, ids: list[str], dry_run: bool) -> None:
    """Say what is about to go. A dry run's whole list is its result, and otherwise this is part of the question."""
    out, named = (sys.stdout, ids) if dry_run else (sys.stderr, ids[:_NAMED])
    print(f"{'Would' if dry_run else 'This will'} {summary}{':' if ids else '.'}", file=out)
    for id in named:
        print(f"  {label(id)}", file=out)
    if len(named) < len(ids):
        print(f"  … and {len(ids) - len(named):,} more (--dry-run lists them all)", file=out)


def _amount(deletion: tlstore.Deletion) -> str:
    return f"{counted(len(deletion.ids), 'session')} with {counted(deletion.message_count, 'message')}"


def _delete(
    planned: tlstore.Deletion, act: Callable[[], tlstore.Deletion], yes: bool, dry_run: bool, as_json: bool
) -> int:
    if planned and not (dry_run and as_json):
        _announce(f"delete {_amount(planned)}", planned.ids, dry_run)
    if planned and not dry_run and not (yes or confirm("Delete for good?")):
        return Exit.INCOMPLETE
    done = act() if planned and not dry_run else planned
    if as_json:
        print_json(done)
    elif not done:
        print("Nothing to delete.")
    elif not dry_run:
        print(f"Deleted {_amount(done)}.")
    for id in done.skipped:
        warn(f"session {id!r} is kept, because a run holds it or one of its descendants")
    return _exit_code(done.residue)


def _exit_code(residue: str | None) -> int:
    if residue is None:
        return Exit.OK
    warn(residue)
    return Exit.INCOMPLETE


def _combined(deletions: list[tlstore.Deletion]) -> tlstore.Deletion:
    ids = [id for deletion in deletions for id in deletion.ids]
    return tlstore.Deletion(ids, sum(deletion.message_count for deletion in deletions), [], deletions[-1].residue)


@click.command()
@database
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@_yes
@_dry_run
@as_json
def rm(db: str, ids: tuple[str, ...], yes: bool, dry_run: bool, as_json: bool) -> int:
    """Delete sessions, with their descendants."""
    with open_store(db, write=not dry_run) as repo:
        plans = {id: repo.delete(id, dry_run=True) for id in ids}
        for id, plan in plans.items():
            if not plan:
                raise tlstore.NotFound(f"there is no session {id!r}; nothing was deleted")
        descendants = {member for id, plan in plans.items() for member in plan.ids if member != id}
        tops = [id for id in plans if id not in descendants]

        def act() -> tlstore.Deletion:
            with progress_bar("Deleting"):
                return _combined([repo.delete(id) for id in tops])

        return _delete(_combined([plans[id] for id in tops]), act, yes, dry_run, as_json)


@click.command()
@database
@click.argument("owner", required=False)
@where
@_yes
@_dry_run
@as_json
def erase(db: str, owner: str | None, where: dict[str, Any], yes: bool, dry_run: bool, as_json: bool) -> int:
    """Remove an owner's sessions, state and names."""
    if bool(owner) == bool(where):
        raise click.UsageError("say what to erase, with either OWNER or --where")
    also = f", and the state and past ids of {label(repr(owner))}" if owner else ""
    with open_store(db, write=not dry_run) as repo:
        with progress_bar("Looking"):
            done = repo.erase(owner, where=where, dry_run=True)
        if not (dry_run and as_json):
            _announce(f"erase {_amount(done)}{also}", done.ids, dry_run)
        # Even with no session left, state and the ids of earlier deletions may be.
        if not dry_run:
            if not (yes or confirm("Erase for good?")):
                return Exit.INCOMPLETE
            with progress_bar("Erasing"):
                done = repo.erase(owner, where=where)
    if as_json:
        print_json(done)
    elif not dry_run:
        print(f"Erased {_amount(done)}{also}.")
    return _exit_code(done.residue)


def _seconds(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if (match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", text)) is None:
        raise click.BadParameter(f"{text!r} is not a number with a unit, such as 90m, 12h, 30d or 8w")
    return float(match[1]) * _UNITS[match[2]]


@click.command()
@database
@click.option("--older-than", metavar="AGE", callback=_seconds, help="Unchanged for this long, such as 30d.")
@click.option("--keep-last", type=click.IntRange(0), metavar="N", help="Keep the N that changed last.")
@prefix
@click.option("--include-pinned", is_flag=True, help="Delete pinned sessions too.")
@_yes
@_dry_run
@as_json
def prune(db: str, older_than: float | None, yes: bool, dry_run: bool, as_json: bool, **rules: Any) -> int:
    """Delete old sessions, with their descendants."""
    if older_than is None and rules["keep_last"] is None:
        raise click.UsageError("say what to delete, with --older-than or --keep-last")
    with open_store(db, write=not dry_run) as repo:
        start, run = time.monotonic(), partial(repo.prune, **rules)
        planned = run(older_than=older_than, dry_run=True)

        def act() -> tlstore.Deletion:
            # The time that the answer took must not add sessions to those that were named.
            age = None if older_than is None else older_than + time.monotonic() - start
            if not set(run(older_than=age, dry_run=True).ids) <= set(planned.ids):
                raise tlstore.Conflict("the store has changed, and others would go too; nothing was deleted")
            with progress_bar("Deleting") as progress:
                return run(older_than=age, progress=progress)

        return _delete(planned, act, yes, dry_run, as_json)


@click.command()
@database
@click.option("--text", help="Remove this string instead. With -, read it from standard input.")
@click.option("--session", metavar="ID", help="Only in this session.")
@_yes
@_dry_run
@as_json
def scrub(db: str, text: str | None, session: str | None, yes: bool, dry_run: bool, as_json: bool) -> int:
    """Remove credentials, or a given string, from what is stored."""
    if text == "-":
        text = click.prompt("Text", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.readline()
        text = str(text).removeprefix("\ufeff").rstrip("\r\n")
    with open_store(db, write=not dry_run) as repo:
        with progress_bar("Looking") as progress:
            done = repo.scrub(text, id=session, dry_run=True, progress=progress)
        if done.values and not (dry_run and as_json):
            _announce(f"rewrite {counted(done.values, 'stored value')}", done.ids, dry_run)
        if done.values and not dry_run and not (yes or confirm("Scrub for good?")):
            return Exit.INCOMPLETE
        # With nothing to rewrite, a scrub still clears what an earlier one had to leave in the files.
        if not dry_run:
            with progress_bar("Scrubbing") as progress:
                done = repo.scrub(text, id=session, progress=progress)
    if as_json:
        print_json(done)
    elif not done.values:
        print("Nothing to scrub.")
    elif not dry_run:
        print(f"Scrubbed {counted(done.values, 'stored value')} in {counted(len(done.ids), 'session')}.")
    return _exit_code(done.residue)
