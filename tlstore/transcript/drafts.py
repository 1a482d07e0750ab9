"""Drafts: the streamed text of turns that have not ended."""

from tlstore.errors import TurnConflict
from tlstore.model.header import Header
from tlstore.model.limits import MESSAGE_BYTES, check_id, check_text
from tlstore.storage.tables import drafts, sessions, turns
from tlstore.storage.tables.turns import ABORTED, REWOUND
from tlstore.transaction.access import Access
from tlstore.transaction.session import SessionTx

# The tail of a draft that is not stored yet, and its masking context.
_NOTHING_HELD = "", ""
# What ends a stream when a later one takes over its turn.
RESTARTED = "restarted"


def turn_ended(header: Header, turn_id: str, outcome: str) -> TurnConflict:
    if outcome == RESTARTED:
        return TurnConflict(f"turn {turn_id!r} of session {header.id!r} has a newer stream; stop writing to this one")
    how = {ABORTED: "was aborted", REWOUND: "was removed by a rewind"}.get(outcome, f"already ended in {outcome}")
    return TurnConflict(f"turn {turn_id!r} of session {header.id!r} {how}; use a new turn id")


def _require_open(session: SessionTx, turn_id: str) -> None:
    if (earlier := turns.find(session.tx, session.header, turn_id)) is not None:
        raise turn_ended(session.header, turn_id, earlier.outcome)
    session.check_lease()


def append(access: Access, known: Header, turn_id: str, text: str) -> None:
    turn_id, text = check_id(turn_id, "turn id"), check_text(text, "a draft's text", MESSAGE_BYTES)

    def body(session: SessionTx) -> None:
        _require_open(session, turn_id)
        add(session, turn_id, text)

    access.write_session(known, body)


def restart(session: SessionTx, turn_id: str) -> int | None:
    """Give a turn an empty draft in place of any that it has, and return its `drafts.first_chunk`.

    A `branch` then aborts the turn, even before its first word.
    """
    _require_open(session, turn_id)
    _take_tail(session, turn_id)
    drafts.remove(session.tx, session.header, turn_id)
    _add_chunk(session, turn_id, "")
    return drafts.first_chunk(session.tx, session.header, turn_id)


def add(session: SessionTx, turn_id: str, text: str, *, last: bool = False) -> None:
    """The end of a chunk may be the start of a credential, so a policy keeps it in memory until the next or `last`."""
    if session.access.redacts:
        from tlstore.model.redaction import redact_text, split_stream, stream_context

        tail, context = _take_tail(session, turn_id)
        if last:
            text = redact_text(tail + text, context)
        else:
            text, tail = split_stream(tail + text, context)
            session.access.database.draft_tails[session.header.born, turn_id] = tail, stream_context(context, text)
    if text or not last:
        _add_chunk(session, turn_id, text)


def _take_tail(session: SessionTx, turn_id: str) -> tuple[str, str]:
    tails, key = session.access.database.draft_tails, (session.header.born, turn_id)
    tail = tails.pop(key, _NOTHING_HELD)
    session.tx.on_rollback.append(lambda: tails.update({key: tail}))
    return tail


def _add_chunk(session: SessionTx, turn_id: str, text: str) -> None:
    session.touch(drafting=1)
    drafts.append(session.tx, session.header, turn_id, text)


def texts(access: Access, known: Header) -> dict[str, str]:
    from tlstore.model.redaction import redact_text

    stored = access.read_session(known, lambda session: drafts.texts(session.tx, session.header))
    tails = access.database.draft_tails
    return {id: text + redact_text(*tails.get((known.born, id), _NOTHING_HELD)) for id, text in stored.items()}


def abort(session: SessionTx, turn_id: str) -> None:
    """Make any later commit of an open turn conflict, and drop its draft."""
    turns.put(session.tx, session.header, turn_id, ABORTED, session.header.head, [])
    end(session, turn_id, ABORTED)


def abort_all(session: SessionTx) -> None:
    """Abort every turn that has a draft."""
    for turn_id in drafts.texts(session.tx, session.header) if session.header.drafting else ():
        abort(session, turn_id)


def end(session: SessionTx, turn_id: str, outcome: str) -> None:
    """Drop the draft of a turn that has just ended, and tell its stream if this process has one."""
    tx, header, database = session.tx, session.header, session.access.database

    def forget() -> None:
        database.draft_tails.pop((header.born, turn_id), None)
        if (notify := database.draft_watchers.get((header.born, turn_id))) is not None:
            notify(outcome)

    tx.on_commit.append(forget)
    sessions.update(tx, header, drafting=drafts.remove(tx, header, turn_id))
