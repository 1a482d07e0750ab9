"""What a window shows of a session: pages of entries, with their outcomes, notes and alternatives."""

from collections.abc import Mapping
from typing import Any

from tlstore._fastmerge import same
from tlstore.errors import InvalidInput
from tlstore.model import attachments, history
from tlstore.model.codec import encode, freeze
from tlstore.model.entries import TranscriptEntry
from tlstore.model.header import Header
from tlstore.model.history import Shown
from tlstore.model.limits import NOTES_BYTES, check_count, check_flag
from tlstore.model.message import Message
from tlstore.results import Branch, TurnOutcome
from tlstore.storage.tables import notes, set_aside, turns
from tlstore.transaction.access import Access
from tlstore.transaction.session import SessionTx
from tlstore.transcript import tree

# How far into a line its preview looks for something that a person or the assistant wrote.
_PREVIEW_MESSAGES = 16


def transcript(
    access: Access,
    known: Header,
    cursor: str | None,
    limit: int,
    *,
    reverse: bool,
    around: str | None,
    line: str | None,
    reveal: bool,
) -> list[TranscriptEntry]:
    check_count(limit, "limit")
    reverse, reveal = check_flag(reverse, "reverse"), check_flag(reveal, "reveal")
    if around is not None and cursor is not None:
        raise InvalidInput("pass `around` for the first page and `cursor` for the next ones, not both")

    def body(session: SessionTx) -> list[Shown]:
        path = tree.Path(session, around if line is None else line)
        if around is not None:
            page = _centred(path, path.place(around), limit)
        else:
            page = path.page(None if cursor is None else path.place(cursor), limit, reverse)
            page = page[::-1] if reverse else page
        return shown(session, path.with_its_archives(page), path)

    found = [entry for one in access.read_session(known, body) for entry in history.entries_for(one, reveal=reveal)]
    return found[::-1] if reverse else found


def attachment(access: Access, known: Header, entry_id: str, index: int) -> bytes:
    return attachments.content(access.read_session(known, lambda session: tree.message(session, entry_id)), index)


def _centred(path: tree.Path, place: tree.Place, limit: int) -> list[Message]:
    """The side that has too few messages leaves its share to the other."""
    later = path.page((place[0], place[1] - 1), limit)
    earlier = path.page(place, max(limit // 2, limit - len(later)), reverse=True)
    return earlier[::-1] + later[: limit - len(earlier)]


def shown(session: SessionTx, page: list[Message], path: tree.Path) -> list[Shown]:
    """What there is to show of consecutive messages of a path."""
    tx, header = session.tx, session.header
    noted = notes.get(tx, header, [message.id for message in page])
    outcomes = turns.outcomes(tx, header, [(message.id, message.turn_id) for message in page])
    alternatives: list[list[str]] = [[] for _ in page]
    if header.branched and page:
        first = path.page(path.place(page[0].id), 1, reverse=True)
        predecessors = [first[0].id if first else None, *(message.id for message in page[:-1])]
        alternatives = [tree.alternatives(session, id) for id in predecessors]
    return [
        Shown(message, _OUTCOMES.get(outcomes.get(message.id, "")), noted.get(message.id, {}), others)
        for message, others in zip(page, alternatives, strict=True)
    ]


_OUTCOMES = {outcome.value: outcome for outcome in TurnOutcome}


def empty_failures(session: SessionTx) -> dict[str, TurnOutcome]:
    return {id: _OUTCOMES[outcome] for id, outcome in turns.failed_without_messages(session.tx, session.header)}


def branches(session: SessionTx) -> list[Branch]:
    tx, header, found = session.tx, session.header, []
    for line in set_aside.lines(tx, header):
        previews = map(history.preview_of, set_aside.between(tx, header, line, limit=_PREVIEW_MESSAGES))
        count = set_aside.length(tx, header, line)
        found.append(Branch(line.first_id, line.after, count, line.created_at, next(filter(None, previews), None)))
    return found


def annotate(access: Access, known: Header, entry_id: str, values: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise InvalidInput(f"notes must be a dict, not {type(values).__name__}")
    changes = access.filtered(freeze(dict(values), "notes", NOTES_BYTES))

    def body(session: SessionTx) -> dict[str, Any]:
        tx, header = session.tx, session.header
        tree.locate(session, entry_id)
        stored = notes.get(tx, header, [entry_id]).get(entry_id, {})
        merged = {key: value for key, value in (stored | changes).items() if value is not None}
        if not same(merged, stored):
            if merged:
                notes.put(tx, header, entry_id, encode(merged, "notes", NOTES_BYTES))
            else:
                notes.remove(tx, header, [entry_id])
            session.touch()
        return merged

    return access.write_session(known, body)
