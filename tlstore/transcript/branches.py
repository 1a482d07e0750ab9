"""Going back to an earlier message: rewinding, which removes what follows it, and branching, which sets that aside."""

from collections.abc import Callable
from itertools import groupby

from tlstore.errors import Conflict
from tlstore.model.control import ARCHIVES, ArchiveEvent
from tlstore.model.frameworks import Action
from tlstore.model.limits import check_id
from tlstore.model.message import Message, encode_message
from tlstore.storage.tables import fields, message_rows, messages, set_aside, turns
from tlstore.storage.tables.keys import at_of
from tlstore.storage.tables.set_aside import Archives
from tlstore.transaction import rewinding
from tlstore.transaction.access import Access
from tlstore.transaction.session import SessionTx
from tlstore.transcript import drafts, tree


def rewind(access: Access, id: str, before: str) -> int:
    """Remove one message and all later ones of its line, and return how many."""

    def count(session: SessionTx) -> tuple[int, int]:
        line, cut = tree.locate(session, before)
        return session.header.head, 0 if line else messages.count_from(session.tx, session.header, cut)

    def body(session: SessionTx) -> int:
        tx, header, (line, cut) = session.tx, session.header, tree.locate(session, before)
        session.allow(Action.REWIND)
        session.check_lease()
        if line is not None:
            rewinding.forget(tx, header, removed := set_aside.rewind(tx, header, line, cut))
            session.touch()
            return len(removed)
        total = counted if header.head == head else count(session)[1]
        rewinding.start(access.database, tx, header, cut)
        return total

    # Counting reads every row, so it is done before the lock is taken.
    head, counted = access.read_session(id, count)
    return access.write_session(id, body)


def branch(session: SessionTx, before: str) -> int:
    """Set one message of the transcript and all later ones aside, and return how many."""
    line, cut = tree.locate(session, before)
    if line is not None:
        raise Conflict(f"message {before!r} of session {session.header.id!r} is already set aside; switch to it first")
    count = session.header.message_count
    as_rewind(session, lambda: _set_aside(session, cut))
    return count - session.header.message_count


def switch(session: SessionTx, to: str) -> None:
    """Make the line through a message the transcript."""
    tx, header = session.tx, session.header

    def change() -> None:
        for line in path:
            position = 0 if line.after is None else tree.locate(session, line.after).through
            if (cut := messages.nth_position(tx, header, 1, after=position)) is not None:
                _set_aside(session, cut)
            set_aside.require_sound(tx, header, line)
            restored, archives = set_aside.between(tx, header, line), set_aside.archives(tx, header, line)
            set_aside.remove(tx, header, line)
            append_line(session, restored, archives, whole=True)

    if path := [line for line, _ in tree.Path(session, check_id(to, "message id")).segments if line is not None]:
        tree.message(session, to)  # Raises if damage would stop the switch short of it.
        as_rewind(session, change)


def end_at(session: SessionTx, id: str | None) -> None:
    """Make the transcript end in a message, or be empty, and set aside what that displaces."""
    if id is not None and tree.locate(session, id).line is not None:
        switch(session, id)
    position = 0 if id is None else tree.locate(session, id).through
    if (cut := messages.nth_position(session.tx, session.header, 1, after=position)) is not None:
        as_rewind(session, lambda: _set_aside(session, cut))


def as_rewind(session: SessionTx, change: Callable[[], None]) -> None:
    """Snapshots from before the change can add nothing after it, and no late reply lands on the wrong line."""
    header = session.header
    session.allow(Action.BRANCH)
    session.check_lease()
    session.update(context_epoch=header.context_epoch + 1, branched=1)
    change()
    drafts.abort_all(session)
    session.update(rewound=header.head)


def _set_aside(session: SessionTx, cut: int) -> None:
    tx, header = session.tx, session.header
    message_rows.TABLE.require_sound(tx, header, (at_of(header.sid, cut - 1),))
    moved, events = messages.between(tx, header, cut - 1), rewinding.archives_ending_from(tx, header, cut)
    undone = [(session.field(ARCHIVES, str(n)), messages.archived_under(tx, header, n, cut)) for n in events]
    for turn_id in turns.containing(tx, header, [(message.id, message.turn_id) for message in moved]):
        turns.seal(tx, header, turn_id)
    set_aside.add(tx, header, messages.id_before(tx, header, cut), moved, undone)
    with session.edit() as edit:
        edit.remove_from(cut)
        while not rewinding.unarchive_some(edit, events):
            pass
    rewinding.clear_holds(tx, header, cut, rewinding.calls_in(header, moved))


def append_line(session: SessionTx, restored: list[Message], archives: Archives, *, whole: bool) -> None:
    """Append a line's messages with their turns and marks, and redo its archives.

    Without `whole` they are only the start of a line, for a fork, which applies the policy.
    """
    tx, header = session.tx, session.header
    policy = None if whole else session.access.policy
    with session.edit() as edit:
        for turn_id, run in groupby(restored, lambda message: message.turn_id):
            edit.append(
                [messages.with_summary_mark(encode_message(each, "message", policy), each) for each in run], turn_id
            )
        covered: dict[int, list[str]] = {}
        for stored, earlier in archives:
            event = ArchiveEvent(**stored)
            fields.put(tx, header, ARCHIVES, str(event.number), stored)
            covered[event.number] = list(earlier)
        for message in restored:
            if message.archived:
                covered.setdefault(messages.marks_of(message)[0], []).append(message.id)
        for number, listed in covered.items():
            if session.field(ARCHIVES, str(number)) is not None:
                found = (messages.find(tx, header, id) for id in listed)
                edit.archive([message for message in found if message and not message.archived], number)
