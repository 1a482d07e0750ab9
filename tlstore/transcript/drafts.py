"""Drafts: the streamed text of turns that have not ended."""

from tlstore.errors import TurnConflict
from tlstore.model.header import Header
from tlstore.model.limits import MESSAGE_BYTES, check_id, check_text
from tlstore.model.redaction import split_stream
from tlstore.storage.tables import sessions, turns
from tlstore.storage.tables.turns import ABORTED, REWOUND
from tlstore.transaction.access import Access
from tlstore.transaction.session import SessionTx


def turn_ended(header: Header, turn_id: str, outcome: str) -> TurnConflict:
    how = {ABORTED: "was aborted", REWOUND: "was removed by a rewind"}.get(outcome, f"already ended in {outcome}")
    return TurnConflict(f"turn {turn_id!r} of session {header.id!r} {how}; use a new turn id")


def append(access: Access, known: Header, turn_id: str, text: str) -> None:
    turn_id, text = check_id(turn_id, "turn id"), check_text(text, "a draft's text", MESSAGE_BYTES)
    tails, key = access.database.draft_tails, (known.born, turn_id)

    def body(session: SessionTx) -> None:
        tx, header = session.tx, session.header
        if (earlier := turns.find(tx, header, turn_id)) is not None:
            raise turn_ended(header, turn_id, earlier.outcome)
        session.check_lease()
        chunk = text
        if access.redacts:
            # The end of a chunk may be the start of a credential, so it waits in memory for the next one.
            before = tails.pop(key, "")
            tx.on_rollback.append(lambda: tails.update({key: before}))
            chunk, tail = split_stream(before + text)
            if tail:
                tails[key] = tail
        session.touch(drafting=1)
        turns.append_draft(tx, header, turn_id, chunk)

    access.write_session(known, body)


def texts(access: Access, known: Header) -> dict[str, str]:
    stored = access.read_session(known, lambda session: turns.drafts(session.tx, session.header))
    tails = access.database.draft_tails
    return {id: text + access.filtered_text(tails.get((known.born, id), "")) for id, text in stored.items()}


def end(session: SessionTx, turn_id: str) -> None:
    tx, header, tails = session.tx, session.header, session.access.database.draft_tails
    tx.on_commit.append(lambda: tails.pop((header.born, turn_id), None))
    sessions.update(tx, header, drafting=turns.remove_draft(tx, header, turn_id))
