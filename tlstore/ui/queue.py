"""The queue's screen."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from starlette.responses import Response

import tlstore
from tlstore.ui.pages import Fields, Query, latest_revision, page_of, render

_STATES = "running", "ready", "waiting", "parked"
_CURSOR: Fields = {"id": str, "state": str, "priority": int, "since": float, "due_at": lambda at: at and float(at)}
# A page of one state, and the start of each when all four are shown.
_PAGE, _OVERVIEW = 100, 15


class _Row(NamedTuple):
    entry: tlstore.QueueEntry
    title: str | None
    why: str


def _why(repo: tlstore.SessionRepository, entry: tlstore.QueueEntry, session: tlstore.Session) -> str:
    if entry.state == "running":
        return f"Held by {entry.run_id}"
    if entry.state == "parked":
        return "Parked until woken"
    if entry.error:
        return "Retry" if entry.state == "ready" else "Backing off"
    inputs = [one for one in repo.inbox.pending(entry.id) if one.wake]
    if entry.state == "ready":
        if any(question.state == "answered" for question in session.questions):
            return "A question was answered"
        return "Unread input" if any((one.at or 0) <= time.time() for one in inputs) else "Woken, or its wait is over"
    if any(question.deadline == entry.due_at for question in session.questions):
        return "For an answer"
    if session.child_wait is not None and session.child_wait.deadline == entry.due_at:
        return "For its children"
    return "For delayed input" if any(one.at == entry.due_at for one in inputs) else "For a timer"


def _rows(repo: tlstore.SessionRepository, entries: list[tlstore.QueueEntry]) -> Iterator[_Row]:
    for entry in entries:
        with suppress(tlstore.NotFound):  # It has just been deleted.
            if (session := repo.load_control_plane(entry.id)) is not None:
                yield _Row(entry, session.title, _why(repo, entry, session))


def screen(query: Query) -> Response:
    repo, only = query.repo, query.get("state")
    revision, size, sections = latest_revision(repo), _PAGE if only else _OVERVIEW, []
    states: Any = [only] if only else _STATES
    for state in states:
        after = query.cursor(tlstore.QueueEntry, _CURSOR)
        entries = repo.queue.list(queue=query.get("queue"), state=state, cursor=after, limit=size + 1)
        entries, cursor = page_of(entries, size, _CURSOR)
        sections.append((state, list(_rows(repo, entries)), cursor))
    return render(query, "queue", sections=sections, states=_STATES, revision=revision)
