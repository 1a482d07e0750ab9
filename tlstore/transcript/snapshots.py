"""Loading and creating sessions."""

from typing import Any

from tlstore.errors import Conflict, InvalidInput
from tlstore.model.codec import encode
from tlstore.model.control import METADATA
from tlstore.model.header import Header
from tlstore.model.limits import ID_BYTES, METADATA_BYTES, check_id, check_text
from tlstore.model.merge import State
from tlstore.model.session import Session, checked_metadata, new_header
from tlstore.model.transcript import Transcript
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, sessions
from tlstore.transaction.access import Access, live_header
from tlstore.transcript import reading


def remembered(tx: Tx, header: Header) -> Header:
    """A copy of a header to keep as a base. It turns void if what it describes is rolled back."""
    kept = header.copy()
    if not tx.is_committed(max(header.head, header.control)):
        tx.on_rollback.append(lambda: setattr(kept, "void", True))
    return kept


def snapshot(access: Access, tx: Tx, header: Header, *, cached: bool = True, messages: bool = True) -> Session:
    cache = access.database.cache if cached else None
    transcript = reading.whole_transcript(cache, tx, header) if messages else unloaded(header)
    return Session._of(State(remembered(tx, header), reading.current_fields(cache, tx, header), transcript))


def unloaded(header: Header) -> Transcript:
    return Transcript([], 0, header.head, header.last_position, partial=True, loaded=False)


def load(access: Access, id: str, *, cached: bool = True, messages: bool = True) -> Session | None:
    def body(tx: Tx) -> Session | None:
        header = sessions.find(tx, id)
        return None if header is None else snapshot(access, tx, header, cached=cached, messages=messages)

    check_id(id)
    return access.read(body)


def load_lifetime(access: Access, known: Header) -> Session:
    return access.read(lambda tx: snapshot(access, tx, live_header(tx, known)))


def check_metadata_size(tx: Tx, header: Header) -> None:
    if fields.size(tx, header, METADATA) > METADATA_BYTES:
        raise InvalidInput(
            f"session {header.id!r}: metadata is larger than the limit of {METADATA_BYTES:,} bytes; "
            "keep large values in messages or files"
        )


def create(
    access: Access,
    id: str,
    model: str | None,
    parent_id: str | None,
    metadata: dict[str, Any] | None,
    exist_ok: bool,
) -> Session:
    check_id(id)
    if parent_id is not None:
        check_id(parent_id, "parent id")
    if model is not None:
        model = access.filtered_text(check_text(model, "the model", ID_BYTES))
    values = {} if metadata is None else access.filtered(checked_metadata(metadata))
    encoded = [(key, encode(value, f"metadata[{key!r}]")) for key, value in values.items()]
    if exist_ok and (existing := load(access, id)) is not None:
        return existing

    def body(tx: Tx) -> Session:
        header = sessions.find(tx, id)
        if header is None:
            header = new_header(id, None if parent_id is None else sessions.get(tx, parent_id))
            header.model = model
            header = sessions.insert(tx, header)
            for key, raw in encoded:
                fields.put_encoded(tx, header, METADATA, key, raw)
            if encoded:
                check_metadata_size(tx, header)
        elif not exist_ok:
            raise Conflict(f"session {id!r} already exists; use load_or_create")
        return snapshot(access, tx, header)

    return access.write(body)


def lifetime(access: Access, id: str, create: bool) -> Header:
    """The header of a session. Only creating one takes the write lock."""

    def insert(tx: Tx) -> Header:
        return (sessions.find(tx, id) or sessions.insert(tx, new_header(id))).copy()

    check_id(id)
    if not create or access.database.options.readonly:
        return access.read(lambda tx: sessions.get(tx, id).copy())
    header = access.read(lambda tx: sessions.find(tx, id))
    return access.write(insert) if header is None else header.copy()


def rename(access: Access, id: str, title: str | None, generated: bool) -> bool:
    check_id(id)
    if title is not None:
        title = access.filtered_text(check_text(title, "the title"))
    by_person = int(not generated and title is not None)

    def body(tx: Tx) -> bool:
        header = sessions.get(tx, id)
        if generated and header.title_by_person:
            return False
        if title != header.title:
            versions = {
                "title_version": header.title_version + 1,
                "metadata_version": header.metadata_version + 1,
            }
            sessions.touch_control(tx, header, title=title, title_by_person=by_person, **versions)
        elif by_person != header.title_by_person:
            sessions.update(tx, header, title_by_person=by_person)
        return True

    return access.write(body)
