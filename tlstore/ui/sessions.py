"""The first screen: sessions with their children, or the hits of a search."""

import json
from contextlib import suppress
from typing import Any, NamedTuple, get_args, get_type_hints

from starlette.responses import Response

import tlstore
from tlstore.ui.pages import Fields, Query, latest_revision, page_of, render

_SESSIONS, _HITS, _CHILDREN, _DEPTH = 50, 30, 5, 2
_SESSION_CURSOR: Fields = {"id": str, "last_message_at": float}
_HIT_CURSOR: Fields = {"session_id": str, "entry_id": str}
_STATUSES = get_args(get_type_hints(tlstore.SessionSummary)["status"])


class Family(NamedTuple):
    """A session with its newest children, and whether it has `more`."""

    session: tlstore.SessionSummary
    children: "list[Family]"
    more: bool


def _family(repo: tlstore.SessionRepository, session: tlstore.SessionSummary, depth: int = _DEPTH) -> Family:
    shown = _CHILDREN if depth else 0
    found = repo.list(parent_id=session.id, order="message", limit=shown + 1)
    return Family(session, [_family(repo, child, depth - 1) for child in found[:shown]], len(found) > shown)


def _where(text: str | None) -> dict[str, Any] | None:
    """As on the command line: KEY=TEXT, or KEY:=JSON. What is still being typed filters nothing."""
    key, _, value = (text or "").partition("=")
    if value and key.endswith(":"):
        with suppress(ValueError, RecursionError):
            return {key[:-1]: json.loads(value)}
        return None
    return {key: value} if value else None


def screen(query: Query) -> Response:
    words = (query.get("q") or "").strip()
    found = _search(query, words) if words else _listing(query)
    return render(query, "sessions", words=words, statuses=_STATUSES, **found)


def _listing(query: Query) -> dict[str, Any]:
    repo, parent = query.repo, query.get("parent")
    filters: dict[str, Any] = {name: query.get(name) for name in ("prefix", "title", "status")}
    filters |= {"pinned": bool(query.get("pinned")) or None, "where": _where(query.get("where"))}
    filtered, revision = any(filters.values()), latest_revision(repo)
    rows = repo.list(
        **filters,
        # A child that passes a filter is listed even if its parent does not.
        parent_id=... if filtered and parent is None else parent,
        order="message",
        cursor=query.cursor(tlstore.SessionSummary, _SESSION_CURSOR),
        limit=_SESSIONS + 1,
    )
    rows, cursor = page_of(rows, _SESSIONS, _SESSION_CURSOR)
    families = [Family(row, [], False) if filtered else _family(repo, row) for row in rows]
    return {"families": families, "filtered": filtered, "cursor": cursor, "revision": revision}


def _search(query: Query, words: str) -> dict[str, Any]:
    hits = query.repo.search(
        words,
        id=query.get("id"),
        prefix=query.get("prefix"),
        where=_where(query.get("where")),
        role=query.get("role"),
        partial=True,
        set_aside=bool(query.get("aside")),
        cursor=query.cursor(tlstore.SearchHit, _HIT_CURSOR),
        limit=_HITS + 1,
    )
    hits, cursor = page_of(hits, _HITS, _HIT_CURSOR)
    return {"hits": hits, "cursor": cursor}
