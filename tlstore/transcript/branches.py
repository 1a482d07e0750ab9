"""Rewinding and forking."""

from tlstore.errors import Conflict
from tlstore.model.control import ARCHIVES, ArchiveEvent, questions_in, wait_in
from tlstore.model.dialects import tool_calls
from tlstore.model.header import Header
from tlstore.model.limits import check_id
from tlstore.model.message import encode_message, shared_body
from tlstore.model.policy import filter_message
from tlstore.model.session import Session
from tlstore.scheduling import holds
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, messages, registry, sessions, turns
from tlstore.storage.tables.editor import Editor
from tlstore.storage.tables.keys import MAX_POSITION
from tlstore.storage.tables.registry import Fork, Table
from tlstore.transaction.access import Access
from tlstore.transaction.session import SessionTx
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


def rewind(session: SessionTx, cut: int) -> int:
    """Remove the messages from a position on, with their turns and holds, and return how many."""
    tx, header, count = session.tx, session.header, session.header.message_count
    with session.edit() as editor:
        events = _archives_ending_from(tx, header, cut)
        removed = messages.scan(tx, header, cut - 1) if header.holds else ()
        calls = {call.id for message in removed for call in tool_calls(shared_body(message))}
        turns.void_from(tx, header, cut, editor.revision)
        editor.remove_from(cut)
        _unarchive(editor, events)
    session.update(context_epoch=header.context_epoch + 1, rewound=header.head)
    held = session.holds()
    wait = wait_in(held)
    asked = [question for question in questions_in(held) if question.position >= cut or question.call_id in calls]
    ends_wait = wait is not None and (wait.position >= cut or wait.call_id in calls)
    holds.clear(tx, header, asked, wait if ends_wait else None)
    return count - header.message_count


def _filter_rows(session: SessionTx, table: Table) -> None:
    """Apply the policy to copied rows, as `_apply_policy` does to messages."""
    tx, header = session.tx, session.header
    for key, values in table.scan(tx, header.sid):
        old = table.decode(values)
        new = table.filtered(old, session.access.filtered)
        if changes := {name: value for name, value in new.items() if value is not old[name]}:
            table.rewrite(tx, header, key, table.encode(changes))


def _apply_policy(access: Access, editor: Editor) -> None:
    """Filter copied messages: a writer with a looser policy may have stored the originals."""
    for message in () if access.policy is None else messages.scan(editor.tx, editor.header):
        if filter_message(shared_body(message), access.policy) is not shared_body(message):
            editor.replace(message, encode_message(message, f"message {message.id!r}", access.policy))


def fork(access: Access, id: str, new_id: str, before: str | None) -> Session:
    def body(tx: Tx) -> Header:
        source = sessions.get(tx, check_id(id))
        if sessions.find(tx, check_id(new_id)) is not None:
            raise Conflict(f"session {new_id!r} already exists; fork to a new id")
        cut = MAX_POSITION if before is None else reading.position_of(SessionTx(access, tx, source), before)
        title, model = access.filtered([source.title, source.model])
        kept = {"title_by_person": source.title_by_person, "context_epoch": source.context_epoch}
        session = SessionTx.create(access, tx, new_id, None, title=title, model=model, **kept).without_lease()
        target = session.header
        for table in registry.of_sessions():
            if table.fork is not None:
                table.fork(table, Fork(tx, source, target, cut))
                if access.policy is not None and table is not messages.TABLE:
                    _filter_rows(session, table)
        events = _archives_ending_from(tx, source, cut)
        if events or access.policy is not None:
            with session.edit() as editor:
                _unarchive(editor, events)
                _apply_policy(access, editor)
        return target.copy()

    return access.read_session(access.write(body), snapshots.snapshot)
