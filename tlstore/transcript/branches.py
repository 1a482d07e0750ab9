"""Rewinding and forking."""

from tlstore.errors import Conflict
from tlstore.model.control import ARCHIVES, CONSUMED, METADATA, ArchiveEvent, questions_in, wait_in
from tlstore.model.dialects import tool_calls
from tlstore.model.header import Header
from tlstore.model.limits import check_id
from tlstore.model.message import encode_message
from tlstore.model.policy import filter_message
from tlstore.model.session import Session, new_header
from tlstore.scheduling import leases, queue
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, messages, sessions, turns
from tlstore.storage.tables.editor import Editor, copy_transcript
from tlstore.storage.tables.keys import MAX_POSITION
from tlstore.transaction.access import Access
from tlstore.transcript import reading, snapshots


def _archives_ending_from(tx: Tx, header: Header, position: int) -> set[int]:
    """The archive events whose summary, or else whose last message, is at or after a position."""
    found = set()
    for stored in fields.items(tx, header, ARCHIVES).values():
        event = ArchiveEvent(**stored)
        ends = (messages.position_of(tx, header, id)[0] for id in (event.summary_id, event.through) if id is not None)
        if next(filter(None, ends), 0) >= position:
            found.add(event.number)
    return found


def _unarchive(editor: Editor, events: set[int]) -> None:
    for number in events:
        editor.unarchive(number)
        fields.remove(editor.tx, editor.header, ARCHIVES, str(number))


def rewind(access: Access, id: str, before: str) -> int:
    def body(tx: Tx) -> int:
        header = sessions.get(tx, check_id(id))
        cut = reading.position_of(tx, header, before)
        editor, count = leases.edit(access, tx, header), header.message_count
        events = _archives_ending_from(tx, header, cut)
        removed = messages.scan(tx, header, cut - 1) if header.holds else ()
        calls = {call.id for message in removed for call in tool_calls(message._body)}
        turns.void_from(tx, header, cut, editor.revision)
        editor.remove_from(cut)
        _unarchive(editor, events)
        leases.finish_edit(editor, rewound=editor.revision)
        sessions.touch_control(tx, header, context_epoch=header.context_epoch + 1)
        holds = queue.holds_of(tx, header)
        wait = wait_in(holds)
        asked = [question for question in questions_in(holds) if question.position >= cut or question.call_id in calls]
        ends_wait = wait is not None and (wait.position >= cut or wait.call_id in calls)
        queue.clear(tx, header, asked, wait if ends_wait else None)
        return count - header.message_count

    return access.write(body)


def _copy_metadata(access: Access, tx: Tx, source: Header, target: Header) -> None:
    if access.policy is None:
        fields.copy(tx, source, target, METADATA)
        return
    for key, value in access.filtered(fields.items(tx, source, METADATA)).items():
        fields.put(tx, target, METADATA, key, value)


def _apply_policy(access: Access, editor: Editor) -> None:
    """Filter copied messages: a writer with a looser policy may have stored the originals."""
    for message in () if access.policy is None else messages.scan(editor.tx, editor.header):
        if filter_message(message._body, access.policy) is not message._body:
            editor.replace(message, encode_message(message, f"message {message.id!r}", access.policy))


def fork(access: Access, id: str, new_id: str, before: str | None) -> Session:
    def body(tx: Tx) -> Header:
        source = sessions.get(tx, check_id(id))
        if sessions.find(tx, check_id(new_id)) is not None:
            raise Conflict(f"session {new_id!r} already exists; fork to a new id")
        cut = MAX_POSITION if before is None else reading.position_of(tx, source, before)
        target = new_header(new_id)
        target.title, target.model = access.filtered([source.title, source.model])
        target.title_by_person, target.context_epoch = source.title_by_person, source.context_epoch
        target = sessions.insert(tx, target)
        copy_transcript(tx, source, target, cut)
        turns.copy(tx, source, target, cut)
        for space in (ARCHIVES, CONSUMED):
            fields.copy(tx, source, target, space)
        _copy_metadata(access, tx, source, target)
        events = _archives_ending_from(tx, source, cut)
        if events or access.policy is not None:
            editor = Editor(tx, target)
            _unarchive(editor, events)
            _apply_policy(access, editor)
            editor.finish()
        return target.copy()

    return snapshots.load_lifetime(access, access.write(body))
