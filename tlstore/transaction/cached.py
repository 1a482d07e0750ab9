"""A session's transcript and fields through the cache, which is checked against the stored revision each time."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import NamedTuple

from tlstore._fastmerge import bodies, footprint
from tlstore.errors import StorageError
from tlstore.model.control import Fields
from tlstore.model.header import Header
from tlstore.model.message import Body, Encoded, Message
from tlstore.model.transcript import STRIDE, Transcript
from tlstore.storage.engine.cache import Cache, Key
from tlstore.storage.engine.connection import Tx
from tlstore.storage.engine.restores import FIRST_SKIPPED_TO
from tlstore.storage.tables import fields, messages

# The cache's views of a session: every message, the bodies of the active ones, its fields and its preview.
WHOLE, BODY_ONLY, FIELDS, PREVIEW = "whole", "body_only", "fields", "preview"


class _Entry(NamedTuple):
    """A cached transcript, with the lists of bodies that have been worked out from it."""

    transcript: Transcript
    views: dict[frozenset[str] | None, list[Body]]


def is_undone(tx: Tx, cached: int, stored: int) -> bool:
    """Whether what was cached at a revision is from before a restore, so that later changes do not apply to it."""
    return stored > FIRST_SKIPPED_TO and tx.is_undone(cached)


def _entry(cache: Cache | None, tx: Tx, header: Header, view: str) -> _Entry:
    """A session's transcript, fetching only what has changed since it was cached."""
    key, body_only = (header.born, header.uuid, view), view == BODY_ONLY
    entry: _Entry | None = None if cache is None else cache.get(key)
    if entry is not None and entry.transcript.head == header.head:
        return entry
    if entry is not None and is_undone(tx, entry.transcript.head, header.head):
        entry = None
    if entry is not None and entry.transcript.head < header.head:
        old = entry.transcript
        delta = messages.delta(tx, header, old.head, old.last_position, body_only=body_only)
        transcript = old.apply(delta, header.head, header.last_position)
    else:
        found = messages.all_body_only(tx, header) if body_only else messages.between(tx, header)
        transcript = Transcript.of(found, header.head, header.last_position)
    fresh = _Entry(transcript, {})
    if cache is not None and tx.is_committed(header.head) and (entry is None or entry.transcript.head < header.head):
        cache.put(key, fresh, transcript.size)
    return fresh


def whole_transcript(cache: Cache | None, tx: Tx, header: Header) -> Transcript:
    return _entry(cache, tx, header, WHOLE).transcript


def current_fields(cache: Cache | None, tx: Tx, header: Header) -> Fields:
    key = header.born, header.uuid, FIELDS
    known, revision = (None if cache is None else cache.get(key)) or ({}, 0)
    if revision == header.control:
        return known
    if is_undone(tx, revision, header.control):
        known, revision = {}, 0
    if revision > header.control:
        return fields.load(tx, header, {}, 0)
    current = fields.load(tx, header, known, revision)
    if cache is not None and tx.is_committed(header.control):
        cache.put(key, (current, header.control), footprint(current))
    return current


def preview(cache: Cache, tx: Tx, header: Header) -> str | None:
    """It is never stored, so no removal can leave its text behind, and a commit does no work for it."""
    if not header.message_count:
        return None
    key = header.born, header.uuid, PREVIEW
    head, after, text = cache.get(key) or (0, 0, None)
    if head == header.head:
        return text
    from tlstore.model import history

    if not 0 < head < header.head or is_undone(tx, head, header.head) or messages.edited_positions(tx, header, head):
        after, text = 0, None
    try:
        newest_first = messages.scan(tx, header, after, page=1, reverse=True)
        text = next(filter(None, map(history.preview_of, newest_first)), text)
    except StorageError:
        return None  # A damaged message must not hide every session. Reading this one reports it.
    if tx.is_committed(header.head):
        cache.put(key, (header.head, header.last_position, text), footprint(text))
    return text


def evict(cache: Cache, header: Header) -> None:
    for view in (WHOLE, BODY_ONLY, FIELDS, PREVIEW):
        cache.discard((header.born, header.uuid, view))


def extend(cache: Cache, tx: Tx, header: Header, before: int, entries: list[Encoded]) -> None:
    """When an append onto the head `before` commits, extend the cached history, so the next read fetches nothing."""
    if (key := (header.born, header.uuid, BODY_ONLY)) in cache:
        tx.on_commit.append(partial(_grow, cache, key, before, header.head, header.last_position, entries))


def _grow(cache: Cache, key: Key, before: int, head: int, last: int, entries: list[Encoded]) -> None:
    cached = cache.get(key)
    if cached is not None and cached.transcript.head == before:
        placed = zip(entries, count(last - STRIDE * (len(entries) - 1), STRIDE))
        added = messages.from_encoded([(at, raw) for (_, body, raw), at in placed if body is not None])
        transcript = cached.transcript.grown(added, head, last)
        cache.put(key, _Entry(transcript, {}), transcript.size)


def has_some_bodies(cache: Cache, header: Header) -> bool:
    """Whether the active bodies are cached as of any head."""
    return (header.born, header.uuid, BODY_ONLY) in cache


def has_active_bodies(cache: Cache, header: Header) -> bool:
    """Whether the active bodies can be had without reading any."""
    entry = cache.get((header.born, header.uuid, BODY_ONLY))
    return entry is not None and entry.transcript.head == header.head


def active_bodies(
    cache: Cache, tx: Tx, header: Header, limit: int | None, held: frozenset[str] | None = None
) -> list[Body]:
    """The last `limit` active bodies, repaired if the `held` calls are given. Copy them for a caller."""
    if limit is not None and limit < header.message_count - header.archived_count:
        return _view(_tail(cache, tx, header, limit, widen=held is not None), held)
    transcript, views = _entry(cache, tx, header, BODY_ONLY)
    view = views.get(held)
    if view is None:
        view = _view(transcript.messages(), held)
        views.clear()
        views[held] = view
    return view


def _view(found: list[Message], held: frozenset[str] | None) -> list[Body]:
    if held is None:
        return bodies(found)
    from tlstore.model import context

    return context.repaired(found, held)


def _tail(cache: Cache, tx: Tx, header: Header, limit: int, widen: bool) -> list[Message]:
    if widen:
        from tlstore.model import context

        newest_first, oldest_first = from_both_ends(cache, tx, header, page=limit + 4)
        return context.window(newest_first, oldest_first, limit)
    if has_some_bodies(cache, header):
        log = _entry(cache, tx, header, BODY_ONLY).transcript.log
        return log.to_list(len(log) - limit)
    return messages.between(tx, header, limit=limit, reverse=True, body_only=True)[::-1]


def from_both_ends(cache: Cache, tx: Tx, header: Header, page: int) -> tuple[Iterator[Message], Iterator[Message]]:
    """The active messages newest first, and oldest first. They are fetched only as they are asked for."""
    if has_some_bodies(cache, header):
        log = _entry(cache, tx, header, BODY_ONLY).transcript.log
        return reversed(log), iter(log)
    newest_first = messages.scan(tx, header, page=page, reverse=True, body_only=True)
    return newest_first, messages.scan(tx, header, page=2, body_only=True)
