"""A `ConversationRecord` in a session.

Its title and metadata are the session's, and its head is the transcript's last message. The rest is one JSON record,
which also says what the transcript was like when it was written, so that a change through the repository shows.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC
from functools import cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from pydantic_ai.conversation_store import ConversationRecord

from tlstore.adapters.interface import (
    MESSAGE_BYTES,
    Backend,
    Masker,
    PersistencePolicy,
    StoredSession,
    StoreTx,
    Summary,
    check_key,
    decode_json,
    encode_json,
    footprint,
    redact,
    split_key,
)
from tlstore.adapters.pydantic_ai._copy import copy_objects
from tlstore.adapters.pydantic_ai.entries import last_id
from tlstore.errors import InvalidInput

Document = dict[str, Any]

_RECORD, _LISTING = "pai.record", "pai.index"
# In the session's metadata: the scope, for `where`, and whether the record's metadata is a dict, which may be empty.
_SCOPE, _HAS_METADATA = "__scope__", "__metadata__"
_REQUESTS, _BRANCH_REQUESTS = "deferred_tool_requests", "branch_deferred_tool_requests"
_FEW_BRANCHES = 16


class Prepared(NamedTuple):
    """A record on its way to the store."""

    document: Document
    scope: dict[str, bytes]


@cache
def _adapter() -> TypeAdapter[ConversationRecord]:
    return TypeAdapter(ConversationRecord)


def prepare(backend: Backend, record: ConversationRecord) -> Prepared:
    document = _adapter().dump_python(record, mode="json", exclude={"conversation_id", "title", "metadata"})
    time = record.updated_at.astimezone(UTC).isoformat(timespec="microseconds")
    document["listed"] = [check_key(_listing_prefix(scope) + time) for scope in dict.fromkeys((None, record.scope))]
    return Prepared(_filtered(document, backend.policy), backend.encode_values({_SCOPE: record.scope}))


def _listing_prefix(scope: str | None) -> str:
    """No scope's prefix starts another's. None stands for every scope."""
    if not isinstance(scope, str | None):
        raise InvalidInput(f"scope must be a string or None, not {type(scope).__name__}")
    return json.dumps(scope, ensure_ascii=False)


def stored(session: StoredSession | None) -> Document | None:
    """The record as it was written. A session without one is no conversation."""
    raw = None if session is None else session.records.get(_RECORD, "")
    document: Document | None = None if raw is None else decode_json(raw)
    return document


def write(session: StoredSession, prepared: Prepared, old: Document | None) -> None:
    """Store the record, once the transcript ends in its head."""
    document = {**prepared.document, "transcript": _transcript_state(session)}
    session.records.put(_RECORD, [("", encode_json(document, "record", MESSAGE_BYTES))])
    if old is not None:
        session.records.remove(_LISTING, old["listed"])
    session.records.put(_LISTING, [(key, b"") for key in document["listed"]])
    if document["scope"] != (old and old["scope"]):
        session.set_metadata(prepared.scope)


def _transcript_state(session: StoredSession | Summary) -> list[int]:
    return [session.head, session.context_epoch, session.length]


def current(session: StoredSession, document: Document) -> Document:
    """The record after any rewind, branch or switch through the repository. A new head has a new revision."""
    is_unchanged = document["transcript"] == _transcript_state(session)
    if is_unchanged and not document["branches"]:
        return document
    ends, head = dict.fromkeys(session.line_ends()), document["head_id"]
    branches = [tip for tip in document["branches"] if tip in ends or session.has(tip)]
    if is_unchanged and branches == document["branches"]:
        return document
    last = last_id(session)
    paused = dict(document.get(_BRANCH_REQUESTS, {}))
    changes: Document = {}
    if last != head:
        paused[head] = document[_REQUESTS]
        changes = {"head_id": last, "revision": f"{document['revision']}+{last}", _REQUESTS: paused.pop(last, None)}
    tips = {tip: None for tip in (*branches, *ends) if tip != last}
    paused = {tip: requests for tip, requests in paused.items() if tip in tips and requests is not None}
    return {**document, **changes, "branches": list(tips), _BRANCH_REQUESTS: paused}


def _decoded(session: StoredSession, document: Document) -> tuple[ConversationRecord, int]:
    """The record, and about how many bytes it takes."""
    return _validated(session, dict(current(session, document)), session.metadata())


def _validated(
    session: StoredSession | Summary, fields: Document, metadata: Document
) -> tuple[ConversationRecord, int]:
    """It uses up `fields` and `metadata`."""
    metadata.pop(_SCOPE, None)
    fields["metadata"] = metadata if metadata.pop(_HAS_METADATA, None) or metadata else None
    fields["title"], fields["conversation_id"] = session.title, split_key(session.id)[-1]
    return _adapter().validate_python(fields), footprint(fields)


def read(session: StoredSession | None) -> ConversationRecord | None:
    """The record as this transaction sees it, which may be a write."""
    return None if session is None or (document := stored(session)) is None else _decoded(session, document)[0]


def read_cached(backend: Backend, id: str, store: StoreTx, *, only_if_quick: bool = False) -> ConversationRecord | None:
    """`read`, for a transaction that only reads. `only_if_quick` gives None in place of checking many branches."""
    if (session := store.find(id)) is None:
        return None
    if (record := _recall(backend, id, session.revision)) is not None:
        return record
    if (document := stored(session)) is None or (only_if_quick and len(document["branches"]) > _FEW_BRANCHES):
        return None
    return _remembered(backend, session, *_decoded(session, document))


def _remembered(
    backend: Backend, session: StoredSession | Summary, record: ConversationRecord, size: int
) -> ConversationRecord:
    """Cache a record, and return a copy."""
    backend.remember(f"{_RECORD} {session.id}", (session.revision, record), size)
    return copy_objects(record)


def _recall(backend: Backend, id: str, revision: int) -> ConversationRecord | None:
    known, record = backend.recall(f"{_RECORD} {id}") or (None, None)
    return copy_objects(record) if known == revision else None


def newest(backend: Backend, store: StoreTx, scope: str | None, limit: int | None) -> list[ConversationRecord]:
    """Only the sessions that have changed since they were last read are read again."""
    listed = store.indexed(_LISTING, _listing_prefix(scope), limit)
    known = {id: _recall(backend, id, revision) for id, revision in listed}
    for summary in store.summaries([id for id, record in known.items() if record is None], _RECORD, ""):
        document = decode_json(summary.record)
        # `current` would change any other, or need its messages to tell.
        if document["transcript"] == _transcript_state(summary) and not document["branches"]:
            known[summary.id] = _remembered(backend, summary, *_validated(summary, document, summary.metadata))
    found = (record or read_cached(backend, id, store) for id, record in known.items())
    return [record for record in found if record is not None]


def as_json(details: Mapping[str, Any]) -> Document:
    """A title and metadata, or either, as they would be read back."""
    if unknown := details.keys() - {"title", "metadata"}:
        raise NotImplementedError(f"tlstore stores a conversation's title and metadata, and not {sorted(unknown)}")
    converted: Document = _details_adapter().dump_python(dict(details), mode="json")
    return converted


@cache
def _details_adapter() -> TypeAdapter[Document]:
    return TypeAdapter(Document)


def encode_metadata(backend: Backend, metadata: object) -> dict[str, bytes]:
    if not isinstance(metadata, dict | None):
        raise InvalidInput(f"metadata must be a dict or None, not {type(metadata).__name__}")
    if metadata and (_SCOPE in metadata or _HAS_METADATA in metadata):
        raise InvalidInput(f"the metadata keys {_SCOPE!r} and {_HAS_METADATA!r} are tlstore's; use other names")
    return backend.encode_values({} if metadata is None else metadata or {_HAS_METADATA: True})


def replace_metadata(session: StoredSession, values: dict[str, bytes]) -> None:
    session.remove_metadata(session.metadata().keys() - values.keys() - {_SCOPE})
    session.set_metadata(values)


def _with_requests(document: Document, edit: Callable[[Document], Document]) -> Document:
    """A record with each of its `DeferredToolRequests` edited. Nothing else in it is the user's text."""
    edited = {**document, _REQUESTS: document[_REQUESTS] and edit(document[_REQUESTS])}
    if _BRANCH_REQUESTS in document:
        edited[_BRANCH_REQUESTS] = {tip: edit(requests) for tip, requests in document[_BRANCH_REQUESTS].items()}
    return edited


def _filtered(document: Document, policy: PersistencePolicy | None) -> Document:
    return _with_requests(document, redact) if policy is not None and policy.redact_secrets else document


def _masked(requests: Document, masker: Masker) -> Document:
    masked: Document = {}
    for key, value in requests.items():
        if key in ("calls", "approvals"):
            masked[key] = (masker.message({"kind": "response", "parts": value}) or {})["parts"]
        elif key in ("metadata", "validated_args"):
            masked[key] = masker.entries(value, masker.keep, lambda _, item: masker.value(item))
        else:
            masked[key] = masker.keep(value)
    return masked


class ConversationRecords:
    """Opens a conversation's records for a scrub, or for an import under a policy."""

    def filtered(self, space: str, raw: bytes, policy: PersistencePolicy, dropped_messages: bool) -> bytes:
        try:
            return _edited(space, raw, lambda document: _filtered(document, policy))
        except ValueError as error:
            raise InvalidInput(f"the conversation's record cannot be read ({error})") from None

    def masked(self, space: str, key: str, raw: bytes, masker: Masker, scan: Callable[[str], Iterable[bytes]]) -> bytes:
        def mask(document: Document) -> Document:
            masker.keep([value for name, value in document.items() if name not in (_REQUESTS, _BRANCH_REQUESTS)])
            return _with_requests(document, lambda requests: _masked(requests, masker))

        return _edited(space, raw, mask)


def _edited(space: str, raw: bytes, edit: Callable[[Document], Document]) -> bytes:
    """Raises `ValueError` if the bytes are not a record."""
    if space == _LISTING and not raw:
        return raw
    try:
        return encode_json(edit(decode_json(raw)), "record", MESSAGE_BYTES)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"it has an unexpected shape: {error!r}") from None
