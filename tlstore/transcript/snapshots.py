"""Loading and creating sessions."""

from typing import Any

from tlstore._fastmerge import Log
from tlstore.errors import Conflict
from tlstore.model.header import Header
from tlstore.model.limits import ID_BYTES, check_id, check_text
from tlstore.model.merge import State, checked_metadata
from tlstore.model.session import Session
from tlstore.model.transcript import Transcript
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import sessions
from tlstore.transaction import cached
from tlstore.transaction.access import Access
from tlstore.transaction.session import SessionTx


def remembered(session: SessionTx) -> Header:
    """A copy of the header to keep as a base. It turns void if what it describes is rolled back."""
    kept = session.header.copy()
    if session.tx.writing and not session.tx.is_committed(max(kept.head, kept.control)):
        session.tx.on_rollback.append(lambda: setattr(kept, "void", True))
    return kept


def snapshot(session: SessionTx, *, use_cache: bool = True, messages: bool = True) -> Session:
    cache, tx, header = session.access.database.cache if use_cache else None, session.tx, session.header
    transcript = cached.whole_transcript(cache, tx, header) if messages else unloaded(header)
    return Session._of(State(remembered(session), cached.current_fields(cache, tx, header), transcript))


def unloaded(header: Header) -> Transcript:
    return Transcript(Log(), 0, header.head, header.last_position, partial=True, loaded=False)


def load(access: Access, id: str, *, use_cache: bool = True, messages: bool = True) -> Session | None:
    def body(tx: Tx) -> Session | None:
        session = SessionTx.find(access, tx, id)
        return None if session is None else snapshot(session, use_cache=use_cache, messages=messages)

    check_id(id)
    return access.read(body)


def create(
    access: Access, id: str, model: str | None, parent_id: str | None, metadata: dict[str, Any] | None, exist_ok: bool
) -> Session:
    check_id(id)
    if parent_id is not None:
        check_id(parent_id, "parent id")
    if model is not None:
        model = access.filtered_text(check_text(model, "the model", ID_BYTES))
    values = {} if metadata is None else access.encode_values(checked_metadata(metadata), "metadata")
    if exist_ok and (existing := load(access, id)) is not None:
        return existing

    def body(tx: Tx) -> Session:
        session = SessionTx.find(access, tx, id)
        if session is None:
            parent = None if parent_id is None else sessions.get(tx, parent_id)
            session = SessionTx.create(access, tx, id, parent, model=model)
            session.put_metadata(values)
        elif not exist_ok:
            raise Conflict(f"session {id!r} already exists; use load_or_create")
        return snapshot(session)

    return access.write(body)


def lifetime(access: Access, id: str, create: bool) -> Header:
    """The header of a session. Only creating one takes the write lock."""
    check_id(id)
    if not create or access.database.options.readonly:
        return access.read(lambda tx: sessions.get(tx, id)).copy()

    def look_up(tx: Tx) -> tuple[Header | None]:
        header = sessions.find(tx, id)
        return (None if header is None else header.copy(),)

    (found,) = access.try_read_nowait(look_up) or access.read(look_up)
    return found or access.write(lambda tx: SessionTx.open(access, tx, id).header.copy())
