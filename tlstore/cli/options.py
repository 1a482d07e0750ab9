"""The ways to name sessions and times that several commands share."""

import json
from datetime import UTC, datetime
from typing import Any

import click

import tlstore
from tlstore.model.limits import check_id
from tlstore.storage.tables import selection, sessions

_NAMED = 5


def _conditions(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    where: dict[str, Any] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals or (name := key.removesuffix(":")) in where:
            raise click.BadParameter(f"{text!r} is not KEY=TEXT or KEY:=JSON, or repeats a key")
        try:
            where[name] = value if name == key else json.loads(value)
        except ValueError:
            raise click.BadParameter(f"{value!r} is not JSON; for text, write {name}={value}") from None
    return where


where = click.option(
    "--where",
    multiple=True,
    metavar="KEY=TEXT",
    callback=_conditions,
    help="Match metadata. KEY:=JSON for other types.",
)
prefix = click.option("--prefix", help="Only ids that start with this.")


def _moment(context: click.Context, option: click.Parameter, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a time such as 2027-01-31 or 2027-01-31T09:00+01:00") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


since = click.option("--since", metavar="TIME", callback=_moment, help="From this date or time on (UTC by default).")
until = click.option("--until", metavar="TIME", callback=_moment, help="Before this date or time.")


def full_id(repo: tlstore.SessionRepository, start: str) -> str:
    """The session with this id, or else the only one whose id starts with it. For commands that only read."""
    if repo._access.read(lambda tx: sessions.find(tx, check_id(start))) is not None:
        return start
    chosen = selection.Selection(prefix=start)
    ids = [header.id for header in repo._access.read(lambda tx: selection.page(tx, chosen, "change", (), _NAMED + 1))]
    if not ids:
        raise tlstore.NotFound(f"there is no session {start!r}")
    if len(ids) > 1:
        named = ", ".join(map(repr, ids[:_NAMED])) + " and more" * (len(ids) > _NAMED)
        raise tlstore.InvalidInput(f"{start!r} is the start of several ids ({named}); give more of it")
    return ids[0]
