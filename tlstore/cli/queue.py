"""The commands that show a store's queue, and that serve it."""

import os
import pkgutil
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import click

import tlstore
from tlstore.cli.terminal import as_json, database, label, open_store, print_json, print_table
from tlstore.model.redaction import redact_text
from tlstore.results import QueueState
from tlstore.scheduling.entries import STATES


def _duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


@click.command()
@database
@click.option("--queue", "name", metavar="NAME", help="Only this queue.")
@click.option("--state", type=click.Choice(STATES), help="Only this state.")
@click.option("-n", "--limit", type=click.IntRange(1), default=50, show_default=True, help="The most to list.")
@click.option("--wake", metavar="ID", help="Make this session ready now, ending its backoff or parking.")
@as_json
def queue(db: str, name: str | None, state: QueueState | None, limit: int, wake: str | None, as_json: bool) -> None:
    """List what is running, ready, waiting and parked."""
    with open_store(db, write=wake is not None) as repo:
        if wake is not None:
            repo.queue.wake(wake)
            print(f"Woke {label(wake)}.", file=sys.stderr)
        entries = repo.queue.list(queue=name, state=state, limit=limit)
        more = bool(entries and repo.queue.list(queue=name, state=state, cursor=entries[-1], limit=1))
    if as_json:
        print_json([entry._replace(error=entry.error and redact_text(entry.error)) for entry in entries])
    elif entries:
        now = time.time()
        rows = (
            [
                entry.id,
                entry.queue,
                entry.priority,
                entry.state,
                _duration(now - entry.since),
                entry.due_at and _duration(entry.due_at - now),
                entry.attempt,
                entry.run_id,
                entry.error,
            ]
            for entry in entries
        )
        print_table(["ID", "QUEUE", "PRIORITY", "STATE", "FOR", "DUE IN", "ATTEMPT", "RUN", "ERROR"], rows)
    else:
        print("Nothing is queued.")
    if more:
        print("There are more; raise --limit to list them.", file=sys.stderr)


def _load_handler(name: str) -> Callable[[Any], object]:
    if not all(name.partition(":")):
        raise tlstore.InvalidInput(f"give the handler as module:function, not {name!r}")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        handler: Callable[[Any], object] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise tlstore.InvalidInput(f"the handler {name!r} cannot be imported: {error}") from None
    return handler


def _make_worker(db: str, handler: str, options: dict[str, Any]) -> tlstore.Worker:
    import logging

    worker = tlstore.Worker(db, _load_handler(handler), **options)
    # This does nothing if the handler's module has set logging up.
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(process)d %(levelname)s %(name)s: %(message)s")
    return worker


@click.command()
@database
@click.argument("handler", metavar="MODULE:HANDLER")
@click.option("--processes", type=click.IntRange(1), default=1, show_default=True, help="How many to keep alive.")
@click.option("--queue", "queues", metavar="NAME", multiple=True, default=["default"], help="Repeat it for several.")
@click.option("--concurrency", default=1, show_default=True, help="Runs at once in each process.")
@click.option("--max-attempts", default=10, show_default=True, help="Failures in a row that park a session.")
@click.option("--ttl", default=15.0, show_default=True, help="Seconds until a dead process's sessions are free.")
@click.option("--grace", default=30.0, show_default=True, help="Seconds that runs get to finish at shutdown.")
def work(db: str, handler: str, processes: int, **options: Any) -> None:
    """Run a handler on each ready session, until SIGTERM or Ctrl-C."""
    from tlstore.cli.supervisor import supervise

    # A mistake is reported once, here, and not by each process in turn.
    _make_worker(db, handler, options)
    tlstore.open(db).close()
    supervise(partial(_make_worker, db, handler, options), processes, options["grace"])
