"""The commands that only read."""

import json
import re
import sys
from datetime import datetime
from typing import Any, Literal

import click

import tlstore
from tlstore.cli import options
from tlstore.cli.terminal import (
    as_json,
    database,
    label,
    open_store,
    open_to_index,
    print_json,
    print_table,
    progress_bar,
    styled,
    wrapped,
)
from tlstore.model.display import one_line, when
from tlstore.model.header import STATUSES, Status
from tlstore.model.redaction import redact, redact_text
from tlstore.storage.tables.selection import ORDERS

_COUNT = click.IntRange(0)
# With more kinds of number than this, usage is too wide for a column each.
_USAGE_COLUMNS = 4


@click.command()
@database
@options.prefix
@click.option("--parent", metavar="ID", help="Only the children of this session.")
@click.option("--roots", is_flag=True, help="Only sessions that have no parent.")
@click.option("--pinned", is_flag=True, help="Only pinned sessions.")
@options.where
@click.option("--status", type=click.Choice(STATUSES), help="Only sessions with this status.")
@click.option("--title", metavar="TEXT", help="Only titles that contain this, in any case or accent.")
@click.option("--order", type=click.Choice(list(ORDERS)), default="updated", show_default=True, help="What to sort by.")
@click.option("--metadata", "keys", multiple=True, metavar="KEY", help="Also print this metadata key.")
@click.option("-n", "--limit", type=_COUNT, metavar="N", help="At most this many.  [default: 50 in a terminal]")
@click.option("-a", "--all", "everything", is_flag=True, help="Every session, in a terminal too.")
@as_json
def ls(
    db: str,
    prefix: str | None,
    parent: str | None,
    roots: bool,
    pinned: bool,
    where: dict[str, Any],
    status: Status | None,
    title: str | None,
    order: Literal["change", "updated", "message"],
    keys: tuple[str, ...],
    limit: int | None,
    everything: bool,
    as_json: bool,
) -> None:
    """List sessions, the last updated first."""
    if roots and parent is not None:
        raise click.UsageError("--roots and --parent exclude each other")
    if limit is None:
        limit = 50 if sys.stdout.isatty() and not everything and not as_json else sys.maxsize
    with open_store(db) as repo:
        found = repo.list(
            prefix=prefix,
            parent_id=None if roots else ... if parent is None else options.full_id(repo, parent),
            pinned=pinned or None,
            where=where,
            status=status,
            title=title,
            order=order,
            metadata_keys=keys,
            limit=min(limit + 1, sys.maxsize),
        )
    shown = [
        one._replace(title=one.title and redact_text(one.title), metadata=redact(one.metadata)) for one in found[:limit]
    ]
    if as_json:
        print_json(shown)
    elif not found:
        print("No sessions.", file=sys.stderr)
    else:
        heading, column = ("LAST MESSAGE", "last_message_at") if order == "message" else ("UPDATED", "updated_at")
        rows = [
            (one.id, when(getattr(one, column)), one.message_count, *_values(one, keys), _described(one))
            for one in shown
        ]
        print_table(("ID", heading, "MSGS", *keys, "TITLE"), rows, ("cyan", "dim"))
        if len(found) > limit and sys.stdout.isatty():
            print(styled("… and more (--all shows them)", "dim italic"))


def _described(summary: tlstore.SessionSummary) -> str:
    marks = ["pinned"] * summary.pinned + [summary.status] * (summary.status != "idle")
    return "".join(f"({mark}) " for mark in marks) + " · ".join(filter(None, (summary.title, summary.preview)))


def _values(summary: tlstore.SessionSummary, keys: tuple[str, ...]) -> list[str]:
    values = (summary.metadata.get(key, "") for key in keys)
    return [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in values]


@click.command()
@database
@click.argument("words", nargs=-1, required=True)
@click.option("--session", metavar="ID", help="Only in this session.")
@options.prefix
@options.where
@click.option("--role", help="Only messages with this role, such as user, assistant or tool.")
@options.since
@options.until
@click.option("--partial", is_flag=True, help="The last word may be the start of one.")
@click.option("--set-aside", is_flag=True, help="Also search the branches that are set aside.")
@click.option("--per-session", type=click.IntRange(1), metavar="N", help="At most this many from one session.")
@click.option("-n", "--limit", type=_COUNT, default=20, show_default=True, metavar="N", help="At most this many.")
@as_json
def search(db: str, words: tuple[str, ...], session: str | None, as_json: bool, **filters: Any) -> None:
    """Find the messages that have all of the words."""
    query = " ".join(words)
    with open_to_index(db) as repo, progress_bar("Searching"):
        hits = repo.search(query, id=None if session is None else options.full_id(repo, session), **filters)
    if as_json:
        print_json(hits)
        return
    if not hits:
        print("No matches.", file=sys.stderr)
    terms = "|".join(re.escape(one_line(word)) for word in sorted(query.split(), key=len, reverse=True))
    for number, hit in enumerate(hits):
        name = f"{styled(label(hit.session_id), 'cyan')}  {styled(label(hit.title or ''), 'bold')}"
        if not number or hit.session_id != hits[number - 1].session_id:
            print("\n" * bool(number) + name.rstrip())
        source = f"  {when(hit.timestamp)} {label(hit.role or 'item'):<9}  "
        for row in wrapped(one_line(hit.snippet), len(source)):
            pieces = enumerate(re.split(f"({terms})", row, flags=re.IGNORECASE))
            print(styled(source, "dim") + "".join(styled(text, "bold yellow" * (index % 2)) for index, text in pieces))
            source = " " * len(source)


@click.command()
@database
@click.argument("id", required=False)
@click.option("--by", type=click.Choice(["model", "session", "day"]), help="A total for each. Days are in UTC.")
@options.prefix
@options.since
@options.until
@as_json
def usage(
    db: str,
    id: str | None,
    by: Literal["model", "session", "day"] | None,
    prefix: str | None,
    since: datetime | None,
    until: datetime | None,
    as_json: bool,
) -> None:
    """Add up token usage and cost."""
    with open_store(db) as repo:
        id = None if id is None else options.full_id(repo, id)
        totals = repo.usage.totals(id, by=by, prefix=prefix, since=since, until=until)
    if as_json:
        print_json(totals)
    elif not totals:
        print("No usage is recorded.", file=sys.stderr)
    elif by is None:
        print_table(("FIELD", "TOTAL"), sorted(totals.items()))
    elif len(names := sorted({name for sums in totals.values() for name in sums})) <= _USAGE_COLUMNS:
        print_table((by.upper(), *names), [(key or "unknown", *map(sums.get, names)) for key, sums in totals.items()])
    else:
        rows = [(key or "unknown", *item) for key, sums in totals.items() for item in sorted(sums.items())]
        print_table((by.upper(), "FIELD", "TOTAL"), rows, ("cyan",))


@click.command()
@database
@as_json
def stats(db: str, as_json: bool) -> None:
    """Count what the store holds."""
    with open_store(db) as repo:
        # The cache would be this command's own.
        values = {name: value for name, value in repo.stats()._asdict().items() if not name.startswith("cache_")}
    if as_json:
        print_json(values)
        return
    for name, value in values.items():
        shown = ("yes" if value else "no") if isinstance(value, bool) else f"{value:,}"
        print(f"{name.replace('_', ' '):<20}{shown:>15}")
