"""Turns, appends and drafts."""

from collections.abc import Iterable

from tlstore._fastmerge import same
from tlstore.control import questions
from tlstore.errors import Conflict, InvalidInput, TurnConflict
from tlstore.model.codec import digest
from tlstore.model.header import Header
from tlstore.model.limits import MESSAGE_BYTES, check_count, check_id, check_text, shown
from tlstore.model.message import Body, Encoded, Message, MessageLike, encode_messages
from tlstore.model.policy import PersistencePolicy, tighten
from tlstore.model.redaction import split_stream
from tlstore.results import Turn, TurnCommit, TurnOutcome
from tlstore.scheduling import leases
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import messages, sessions, turns
from tlstore.storage.tables.turns import ABORTED, REWOUND
from tlstore.transaction.access import Access, live_header
from tlstore.transcript import reading

_OUTCOMES = {outcome: outcome.value for outcome in TurnOutcome}


def _check_head(header: Header, expected_head: int | None) -> None:
    if expected_head is not None and check_count(expected_head, "expected_head") != header.head:
        raise Conflict(
            f"session {header.id!r} is at head {header.head}, not the expected {expected_head}; read it again"
        )


def _ended(header: Header, turn_id: str, outcome: str) -> TurnConflict:
    how = {ABORTED: "was aborted", REWOUND: "was removed by a rewind"}.get(outcome, f"already ended in {outcome}")
    return TurnConflict(f"turn {turn_id!r} of session {header.id!r} {how}; use a new turn id")


def append_entries(
    access: Access, tx: Tx, header: Header, entries: list[Encoded], turn_id: str | None = None
) -> list[str]:
    """Append new messages under a new head, and return their ids."""
    before = header.head
    editor = leases.edit(access, tx, header)
    ids = editor.append(entries, turn_id)
    leases.finish_edit(editor)
    reading.extend_cache(access.database.cache, tx, header, before, entries)
    return ids


def remove_messages(access: Access, tx: Tx, header: Header, stored: Iterable[Message]) -> None:
    """Remove messages under a new head, and with an open call its question or wait."""
    editor, calls = leases.edit(access, tx, header), []
    if header.holds:
        stored = list(stored)
        calls = questions.open_calls_of(tx, header, stored)
    for message in stored:
        editor.remove(message)
    leases.finish_edit(editor)
    if calls:
        questions.withdraw(tx, header, calls)


def finalize(
    access: Access,
    known: Header,
    turn_id: str,
    items: Iterable[MessageLike],
    policy: PersistencePolicy | None,
    outcome: TurnOutcome,
    expected_head: int | None,
) -> TurnCommit:
    turn_id = check_id(turn_id, "turn id")
    name = _OUTCOMES.get(outcome) if isinstance(outcome, str) else None
    if name is None:
        raise InvalidInput(f"outcome must be a TurnOutcome, not {shown(outcome)}")
    entries = encode_messages(items, access.policy if policy is None else tighten(access.policy, policy))

    def body(tx: Tx) -> TurnCommit:
        header = live_header(tx, known)
        earlier = turns.find(tx, header, turn_id)
        if earlier is not None:
            if earlier.outcome != name:
                raise _ended(header, turn_id, earlier.outcome)
            if turns.digest_of(tx, header, earlier) != _digest(entries):
                raise TurnConflict(
                    f"turn {turn_id!r} of session {header.id!r} was committed with other messages; "
                    "get_turn returns them"
                )
            return TurnCommit(earlier.entry_ids, False, earlier.head)
        _check_head(header, expected_head)
        fresh, adopted = _split_stored(tx, header, entries)
        if fresh:
            ids = append_entries(access, tx, header, fresh, turn_id)
        else:
            leases.guard_transcript(access, tx, header)
            ids = []
            sessions.touch(tx, header)
        if adopted:
            ids = _ids_in_order(entries, ids, adopted)
        turns.put(tx, header, turn_id, name, header.head, ids, _digest(entries) if adopted else None)
        if header.drafting:
            _end_draft(access, tx, header, turn_id)
        return TurnCommit(ids, True, header.head)

    return access.write(body)


def _digest(entries: list[Encoded]) -> bytes:
    return digest([body for _, body, _ in entries if body is not None])


def _split_stored(tx: Tx, header: Header, entries: list[Encoded]) -> tuple[list[Encoded], set[str]]:
    """Separate a turn's new messages from those that a checkpoint has already stored under their ids."""
    fresh, adopted, seen = [], set(), set()
    for entry in entries:
        message, body, _ = entry
        if message is not None and body is not None:
            if message.id in seen:
                raise InvalidInput(f"the message id {message.id!r} is repeated in the turn")
            seen.add(message.id)
            if (stored := messages.find(tx, header, message.id)) is not None:
                if not same(stored._body, body):
                    raise Conflict(f"session {header.id!r} already has another message with the id {message.id!r}")
                adopted.add(message.id)
                continue
        if body is not None:
            fresh.append(entry)
    return fresh, adopted


def _ids_in_order(entries: list[Encoded], new_ids: list[str], adopted: set[str]) -> list[str]:
    remaining = iter(new_ids)
    return [
        message.id if message is not None and message.id in adopted else next(remaining)
        for message, body, _ in entries
        if body is not None
    ]


def abort(access: Access, known: Header, turn_id: str, reason: str) -> None:
    def body(tx: Tx) -> None:
        header = live_header(tx, known)
        earlier = turns.find(tx, header, turn_id)
        if earlier is None:
            sessions.touch(tx, header)
            turns.put(tx, header, turn_id, ABORTED, header.head, [])
            _end_draft(access, tx, header, turn_id)
        elif earlier.outcome != ABORTED:
            raise _ended(header, turn_id, earlier.outcome)

    check_id(turn_id, "turn id")
    check_text(reason, "the reason", MESSAGE_BYTES)
    access.write(body)


def _finished(tx: Tx, header: Header, turn_id: str) -> turns.StoredTurn | None:
    turn = turns.find(tx, header, check_id(turn_id, "turn id"))
    return None if turn is None or turn.outcome in (ABORTED, REWOUND) else turn


def get(access: Access, known: Header, turn_id: str) -> Turn | None:
    def body(tx: Tx) -> Turn | None:
        header = live_header(tx, known)
        if (turn := _finished(tx, header, turn_id)) is None:
            return None
        return Turn(TurnOutcome(turn.outcome), [message.to_dict() for message in turns.messages_of(tx, header, turn)])

    return access.read(body)


def entry_ids(access: Access, known: Header, turn_id: str) -> list[str]:
    turn = access.read(lambda tx: _finished(tx, live_header(tx, known), turn_id))
    return [] if turn is None else turn.entry_ids or [f"outcome:{turn.outcome}:{turn_id}"]


def append(access: Access, known: Header, items: Iterable[MessageLike], expected_head: int | None) -> TurnCommit:
    entries = encode_messages(items, access.policy)

    def body(tx: Tx) -> TurnCommit:
        header = live_header(tx, known)
        fresh, seen = [], set()
        for entry in entries:
            if (message := entry[0]) is not None:
                position, removed = messages.position_of(tx, header, message.id)
                # A removed message comes back only from a caller who read it, never from a retry.
                if message.id in seen or position is not None or (removed and not message.position):
                    continue
                seen.add(message.id)
            if entry[1] is not None:
                fresh.append(entry)
        if fresh or not entries:
            _check_head(header, expected_head)
        if not fresh:
            return TurnCommit([], False, header.head)
        return TurnCommit(append_entries(access, tx, header, fresh), True, header.head)

    return access.write(body)


def pop(access: Access, known: Header) -> Body | None:
    def body(tx: Tx) -> Body | None:
        header = live_header(tx, known)
        for last in messages.between(tx, header, limit=1, reverse=True, active=True):
            remove_messages(access, tx, header, [last])
            return last.to_dict()
        return None

    return access.write(body)


def append_draft(access: Access, known: Header, turn_id: str, text: str) -> None:
    turn_id, text = check_id(turn_id, "turn id"), check_text(text, "a draft's text", MESSAGE_BYTES)
    tails, key = access.database.draft_tails, (known.born, turn_id)

    def body(tx: Tx) -> None:
        header = live_header(tx, known)
        if (earlier := turns.find(tx, header, turn_id)) is not None:
            raise _ended(header, turn_id, earlier.outcome)
        leases.guard_transcript(access, tx, header)
        chunk = text
        if access.policy is not None and access.policy.redact_secrets:
            # The end of a chunk may be the start of a credential, so it waits in memory for the next one.
            before = tails.pop(key, "")
            tx.on_rollback.append(lambda: tails.update({key: before}))
            chunk, tail = split_stream(before + text)
            if tail:
                tails[key] = tail
        sessions.touch(tx, header, drafting=1)
        turns.append_draft(tx, header, turn_id, chunk)

    access.write(body)


def drafts(access: Access, known: Header) -> dict[str, str]:
    stored = access.read(lambda tx: turns.drafts(tx, live_header(tx, known)))
    tails = access.database.draft_tails
    return {id: text + access.filtered_text(tails.get((known.born, id), "")) for id, text in stored.items()}


def _end_draft(access: Access, tx: Tx, header: Header, turn_id: str) -> None:
    tx.on_commit.append(lambda: access.database.draft_tails.pop((header.born, turn_id), None))
    sessions.update(tx, header, drafting=turns.remove_draft(tx, header, turn_id))
