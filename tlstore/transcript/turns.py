"""Turns and appends."""

from collections.abc import Iterable, Iterator

from tlstore._fastmerge import same
from tlstore.errors import Conflict, InvalidInput, TurnConflict
from tlstore.model.codec import ERASED_DIGEST, digest
from tlstore.model.frameworks import Action
from tlstore.model.header import Header
from tlstore.model.limits import MESSAGE_BYTES, check_count, check_id, check_text, shown
from tlstore.model.message import Body, Encoded, MessageLike, encode_messages, shared_body
from tlstore.model.policy import PersistencePolicy, tighten
from tlstore.results import Turn, TurnCommit, TurnOutcome
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import messages, set_aside, turns
from tlstore.storage.tables.turns import ABORTED, REWOUND
from tlstore.transaction.access import Access
from tlstore.transaction.session import SessionTx
from tlstore.transcript import drafts

_OUTCOMES = {outcome: outcome.value for outcome in TurnOutcome}


def _check_head(header: Header, expected_head: int | None) -> None:
    if expected_head is not None and check_count(expected_head, "expected_head") != header.head:
        raise Conflict(
            f"session {header.id!r} is at head {header.head}, not the expected {expected_head}; read it again"
        )


def commit(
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
    policy = access.policy if policy is None else tighten(access.policy, policy)
    if type(items) is not list and isinstance(items, Iterator):
        items = list(items)
    entries = encode_messages(items, policy)

    def body(session: SessionTx) -> TurnCommit:
        tx, header = session.tx, session.header
        earlier = turns.find(tx, header, turn_id)
        if earlier is not None:
            if earlier.outcome != name:
                raise drafts.turn_ended(header, turn_id, earlier.outcome)
            # A writer with no policy may have made the first commit.
            stored = turns.digest_of(tx, header, earlier)
            if stored not in (_digest(entries), ERASED_DIGEST) and stored != _digest(encode_messages(items, None)):
                raise TurnConflict(
                    f"turn {turn_id!r} of session {header.id!r} was committed with other messages; "
                    "get_turn returns them"
                )
            return TurnCommit(earlier.entry_ids, False, earlier.head)
        _check_head(header, expected_head)
        fresh, adopted = _split_stored(tx, header, entries)
        if fresh:
            ids = session.append(fresh, turn_id)
        else:
            session.check_lease()
            ids = []
            session.touch()
        if adopted:
            ids = _ids_in_order(entries, ids, adopted)
        turns.put(tx, header, turn_id, name, header.head, ids, _digest(entries) if adopted else None)
        if header.drafting:
            drafts.end(session, turn_id, name)
        return TurnCommit(ids, True, header.head)

    return access.write_session(known, body)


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
                if not any(same(shared_body(stored), mine) for mine in (body, shared_body(message))):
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
    def body(session: SessionTx) -> None:
        tx, header = session.tx, session.header
        earlier = turns.find(tx, header, turn_id)
        if earlier is None:
            session.touch()
            drafts.abort(session, turn_id)
        elif earlier.outcome != ABORTED:
            raise drafts.turn_ended(header, turn_id, earlier.outcome)

    check_id(turn_id, "turn id")
    check_text(reason, "the reason", MESSAGE_BYTES)
    return access.write_session(known, body)


def get(access: Access, known: Header, turn_id: str) -> Turn | None:
    def body(session: SessionTx) -> Turn | None:
        tx, header = session.tx, session.header
        turn = turns.find(tx, header, check_id(turn_id, "turn id"))
        if turn is None or turn.outcome in (ABORTED, REWOUND):
            return None
        return Turn(TurnOutcome(turn.outcome), [message.to_dict() for message in turns.messages_of(tx, header, turn)])

    return access.read_session(known, body)


def entry_ids(access: Access, known: Header, turn_id: str) -> list[str]:
    def body(session: SessionTx) -> list[str]:
        tx, header = session.tx, session.header
        if (turn := turns.find(tx, header, check_id(turn_id, "turn id"))) is None:
            return []
        if turn.outcome in (ABORTED, REWOUND):
            return [id for id in turn.entry_ids if messages.has(tx, header, id)]
        return turn.entry_ids or [f"outcome:{turn.outcome}:{turn_id}"]

    return access.read_session(known, body)


def append(access: Access, known: Header, items: Iterable[MessageLike], expected_head: int | None) -> TurnCommit:
    entries = encode_messages(items, access.policy)

    def body(session: SessionTx) -> TurnCommit:
        tx, header = session.tx, session.header
        fresh, seen = [], set()
        for entry in entries:
            if (message := entry.message) is not None:
                position, removed = messages.position_of(tx, header, message.id)
                # A removed message comes back only from a caller who read it, never from a retry.
                aside = set_aside.message(tx, header, message.id) if removed else None
                gone = same(shared_body(aside), entry.body) if aside else removed and not message.position
                if message.id in seen or position is not None or gone:
                    continue
                seen.add(message.id)
            if entry.body is not None:
                fresh.append(entry)
        if fresh or not entries:
            _check_head(header, expected_head)
        if not fresh:
            return TurnCommit([], False, header.head)
        return TurnCommit(session.append(fresh), True, header.head)

    return access.write_session(known, body)


def pop(access: Access, known: Header) -> Body | None:
    def body(session: SessionTx) -> Body | None:
        if session.header.message_count > session.header.archived_count:
            session.allow(Action.REWIND)
        return None if (last := session.pop()) is None else last.to_dict()

    return access.write_session(known, body)
