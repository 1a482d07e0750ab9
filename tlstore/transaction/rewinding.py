"""Removing the end of a transcript.

A long rewind commits its cut as `Header.rewinding`, and then removes the messages in short transactions. Whoever
needs the session meanwhile, or after a crash, finishes it first, so nobody sees it half done.
"""

import contextlib
import time
from collections.abc import Iterable
from functools import partial

from tlstore.errors import Error, Timeout
from tlstore.model.control import ARCHIVES, ArchiveEvent, questions_in, wait_in
from tlstore.model.header import Header
from tlstore.model.message import Message, shared_body
from tlstore.scheduling import holds
from tlstore.storage.engine.connection import Tx, damaged
from tlstore.storage.engine.database import Database
from tlstore.storage.tables import fields, messages, notes, sessions, set_aside, turns
from tlstore.storage.tables.editor import Editor

# How many messages one transaction removes, moves or copies.
STEP = 500
# How long a read-only repository waits for another process to take a rewind's next step.
_STALLED_SECONDS = 2.0


def archives_ending_from(tx: Tx, header: Header, position: int) -> list[int]:
    """The archive events whose summary, or else whose last message, is at or after a position, oldest first."""
    found = []
    for stored in fields.items(tx, header, ARCHIVES).values():
        event = ArchiveEvent(**stored)
        ends = (messages.position_of(tx, header, id)[0] for id in (event.summary_id, event.through) if id is not None)
        if next(filter(None, ends), 0) >= position:
            found.append(event.number)
    return sorted(found)


def unarchive_some(editor: Editor, events: list[int]) -> bool:
    """Undo archive events from the last, taking each off the list. Returns whether a step was enough for all."""
    if events and editor.unarchive(some := events[-STEP:], STEP) < STEP:
        for _ in some:
            fields.remove(editor.tx, editor.header, ARCHIVES, str(events.pop()))
    return not events


def start(database: Database, tx: Tx, header: Header, cut: int) -> None:
    """Remove the messages from a position on, with their turns and holds. The caller has checked the lease."""
    _step(tx, header, cut, archives_ending_from(tx, header, cut))
    if header.rewinding:
        tx.on_commit.append(partial(database.afterwards.append, partial(_finish_if_possible, database, header.copy())))


def _step(tx: Tx, header: Header, cut: int, events: list[int]) -> None:
    editor, first = Editor(tx, header), None
    if unarchive_some(editor, events):
        is_short = header.message_count < STEP
        nearer = None if is_short else messages.nth_position(tx, header, STEP, after=cut, reverse=True)
        first = cut if nearer is None else nearer
        calls = calls_in(header, messages.scan(tx, header, first - 1))
        if header.branched or turns.has_any(tx, header) or notes.has_any(tx, header):
            forget(tx, header, messages.ids_from(tx, header, first))
        editor.remove_from(first)
    editor.finish()
    done = first == cut
    sessions.touch_control(
        tx, header, context_epoch=header.context_epoch + done, rewound=header.head, rewinding=0 if done else cut
    )
    if first is not None:
        clear_holds(tx, header, first, calls)


def forget(tx: Tx, header: Header, removed: list[tuple[str, str | None]]) -> None:
    """End what rests on removed messages, given as (id, turn id): the lines that follow them, their turns and notes."""
    if header.branched:
        removed = removed + set_aside.remove_descendants(tx, header, [id for id, _ in removed])
    turns.void(tx, header, removed)
    notes.remove(tx, header, [id for id, _ in removed])


def calls_in(header: Header, leaving: Iterable[Message]) -> set[str]:
    """The ids of the calls that some messages make, if any question or wait could be holding one."""
    if not header.holds:
        return set()
    from tlstore.model.dialects import tool_calls

    return {call.id for message in leaving for call in tool_calls(shared_body(message))}


def clear_holds(tx: Tx, header: Header, cut: int, calls: set[str]) -> None:
    """Clear the questions and the wait that began at or after a cut, or that hold one of these calls."""
    held = fields.holds(tx, header)
    wait = wait_in(held)
    asked = [each for each in questions_in(held) if each.position >= cut or each.call_id in calls]
    ends_wait = wait is not None and (wait.position >= cut or wait.call_id in calls)
    holds.clear(tx, header, asked, wait if ends_wait else None)


def _unfinished(known: Header, tx: Tx) -> Header | None:
    header = sessions.find(tx, known.id)
    if header is None or header.born != known.born or not header.rewinding:
        return None
    if not _cut_exists(tx, header):
        raise damaged(tx.path, f"session {header.id!r} is marked as being rewound to where no message is")
    return header


def _cut_exists(tx: Tx, header: Header) -> bool:
    """The message at the cut goes last. Without it the mark is damage, which must not empty the session."""
    return isinstance(header.rewinding, int) and messages.at(tx, header, header.rewinding) is not None


def _advance(known: Header, events: dict[int, list[int]], tx: Tx) -> bool:
    """Take the next step of a session's rewind, if it has one, and return whether there are more.

    `events` keeps the archives that are left to undo, by context epoch, since another rewind may follow this one.
    """
    if (header := _unfinished(known, tx)) is not None:
        if header.context_epoch not in events:
            events[header.context_epoch] = archives_ending_from(tx, header, header.rewinding)
        with sessions.keeping_age(tx, header):
            _step(tx, header, header.rewinding, events[header.context_epoch])
    return header is not None and bool(header.rewinding)


def finish_in(tx: Tx, known: Header) -> None:
    """Take all the steps in one transaction, for a private copy of the store."""
    step = partial(_advance, known, {})
    while step(tx):
        pass


def finish(database: Database, known: Header) -> None:
    """Return once the session is not being rewound."""
    if not database.options.readonly:
        step = partial(_advance, known, {})
        while database.write(step):
            pass
        return
    revision, since = known.revision, time.monotonic()
    while (header := database.read(partial(_unfinished, known))) is not None:
        if header.revision != revision:
            revision, since = header.revision, time.monotonic()
        elif time.monotonic() - since > _STALLED_SECONDS:
            raise Timeout(
                f"session {known.id!r} is in the middle of a rewind, which a read-only repository cannot finish; "
                "open the store for writing and read the session once"
            )
        time.sleep(0.01)


def _finish_if_possible(database: Database, known: Header) -> None:
    # The rewind has committed, so a full disk must not make it look refused. The session's next use finishes it.
    with contextlib.suppress(Error):
        finish(database, known)
