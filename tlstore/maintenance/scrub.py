"""Masking text that is already stored.

Each batch is searched without the write lock. Only rows that hold something are read again and rewritten under it.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import takewhile

from tlstore.errors import SessionBusy, SessionDeleted
from tlstore.maintenance.purge import left_by_restores, listed, purge
from tlstore.maintenance.row_masker import RowMasker
from tlstore.maintenance.walk import each_session
from tlstore.model import dialects
from tlstore.model.codec import ERASED_DIGEST, digest
from tlstore.model.control import CLOSED_QUESTIONS
from tlstore.model.header import Header
from tlstore.model.limits import check_id
from tlstore.model.message import Body, Message, encode_message, shared_body
from tlstore.model.redaction.masker import Left, Masker, without_item_id
from tlstore.results import Progress, Scrubbed
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import (
    fields,
    inbox,
    message_rows,
    messages,
    records,
    registry,
    sessions,
    set_aside,
    state,
    turns,
)
from tlstore.storage.tables.keys import at_of, position_at
from tlstore.storage.tables.registry import RowKey, Table, Values
from tlstore.transaction import cached
from tlstore.transaction.access import Access
from tlstore.transaction.session import SessionTx

# The masked values of the columns that change in each row, with JSON decoded.
_Changes = dict[RowKey, Values]


def scrub(access: Access, text: str | None, id: str | None, dry_run: bool, progress: Progress | None) -> Scrubbed:
    job = _Scrub(access, Masker(text), dry_run)
    only = None if id is None else access.read(lambda tx: sessions.get(tx, check_id(id)).copy())
    if not dry_run:
        access.require_writable()
    try:
        if only is None:
            job.store(progress)
        else:
            job.session(only)
            if progress is not None:
                progress(1, 1)
    except BaseException:
        if job.count and not dry_run:
            purge(access.database)
        raise
    left = [f"the text {reason.value}: {listed(list(places))}" for reason, places in job.left.items() if places]
    # Even with nothing to mask, an edit or a removal may have left the text in the files.
    if not dry_run and (residue := purge(access.database)):
        left.append(residue)
    if copies := left_by_restores(access.database):
        left.append(copies)
    return Scrubbed(list(job.ids), job.count, "; ".join(left) or None)


class _Scrub:
    """`left` has the places where the text remains, by reason. A `known` of None stands for the store's own tables."""

    def __init__(self, access: Access, masker: Masker, dry_run: bool) -> None:
        self.access, self.masker, self.dry_run = access, masker, dry_run
        self.ids: dict[str, None] = {}
        self.count = 0
        self.left: dict[Left, dict[str, None]] = {}

    def store(self, progress: Progress | None) -> None:
        for header in each_session(self.access, progress):
            self.session(header)
        for table in registry.with_rows(of_store=True):
            self._table(table, None)

    def session(self, known: Header) -> None:
        try:
            for table in registry.with_rows():
                self._table(table, known)
        except SessionBusy:
            self._leave(Left.LEASED, self._name(known))
        except SessionDeleted:
            pass
        # A model can only have reasoned about the text in a session that has it.
        if known.id not in self.ids:
            self.left.get(Left.REASONING, {}).pop(self._name(known), None)

    def _leave(self, reason: Left, place: str) -> None:
        self.left.setdefault(reason, {})[place] = None

    def _table(self, table: Table, known: Header | None) -> None:
        rows = RowMasker(self.masker, table)
        after: RowKey | None = None
        while True:
            keys, after = self.access.read(partial(self._search, rows, known, after))
            run = self.access.read if self.dry_run else self.access.write
            if keys and (count := run(partial(self._rewrite, rows, known, keys))):
                self.count += count
                if known is not None:
                    self.ids[known.id] = None
            if after is None:
                return

    def _search(
        self, rows: RowMasker, known: Header | None, after: RowKey | None, tx: Tx
    ) -> tuple[list[RowKey], RowKey | None]:
        """The rows of the next batch that have something to mask, and its last key, or None at the end."""
        sid = 0 if known is None else sessions.get_lifetime(tx, known).sid
        keys, last = rows.candidates(tx, sid, after)
        stored = ((key, rows.table.get(tx, sid, key)) for key in keys)
        return [key for key, values in stored if values and self._changes(rows, known, values, tx)], last

    def _rewrite(self, rows: RowMasker, known: Header | None, keys: list[RowKey], tx: Tx) -> int:
        """Mask rows as they are by now, and return how many values that was."""
        session = None if known is None else SessionTx.get(self.access, tx, known).without_lease()
        if session is not None:
            session.check_lease()
        table = rows.table
        stored = ((key, table.get(tx, 0 if known is None else known.sid, key)) for key in keys)
        changes = {key: new for key, values in stored if values and (new := self._changes(rows, known, values, tx))}
        if changes and not self.dry_run:
            if session is None:
                _write_rows(tx, None, table, changes)
            else:
                with sessions.keeping_age(tx, session.header):
                    _write_session(session, table, changes, first=session.header.id not in self.ids)
        return sum(map(len, changes.values())) if table is sessions.TABLE else len(changes)

    def _changes(self, rows: RowMasker, known: Header | None, values: Values, tx: Tx) -> Values:
        """The columns of a row that change. Notes what has to stay."""
        changes, reasons = rows.changes(values, partial(_records_in, tx, known))
        if known is not None and changes.get("body", {}) is None and _is_needed(_later(tx, known, values)):
            changes, reasons = {}, {Left.SIGNED}
        for reason in sorted(reasons, key=list(Left).index):
            self._leave(reason, self._place(rows.table, values) if known is None else self._name(known))
        return changes

    def _place(self, table: Table, values: Values) -> str:
        shown = self.masker.shown
        return table.describe(
            {name: shown(value) if isinstance(value, str) else value for name, value in values.items()}
        )

    def _name(self, known: Header) -> str:
        return repr(self.masker.shown(known.id))


def _records_in(tx: Tx, known: Header | None, space: str) -> Iterator[bytes]:
    cursor = None
    while known is not None and (page := records.scan(tx, known, space, "", cursor, 64, False)):
        yield from (raw for _, raw in page)
        cursor = page[-1][0]


def _later(tx: Tx, known: Header, values: Values) -> Iterable[Message]:
    """The messages after a row's own, on its line."""
    header = sessions.get_lifetime(tx, known)
    if "position" in values:
        return messages.scan(tx, header, values["position"], page=4)
    found = set_aside.find(tx, header, values["id"])
    return () if found is None else set_aside.between(tx, header, found[0], found[1])


def _response(later: Iterable[Message]) -> list[Message]:
    """The items that a model gave after a reasoning item, up to its next."""

    def follows(message: Message) -> bool:
        body = shared_body(message)
        return dialects.role(body) == "assistant" and body.get("type") != "reasoning"

    return list(takewhile(follows, later))


def _is_needed(later: Iterable[Message]) -> bool:
    """Whether a reasoning item is followed by one that is valid neither without it nor without its own id."""
    return any("id" in without_item_id(shared_body(message)) for message in _response(later))


def _write_rows(tx: Tx, header: Header | None, table: Table, changes: _Changes) -> None:
    for key, columns in changes.items():
        if table is state.TABLE and (stored := table.get(tx, 0, key)) is not None:
            state.erase_fingerprints(tx, stored["namespace"])
        table.rewrite(tx, header, key, table.encode(columns))


def _write_session(session: SessionTx, table: Table, changes: _Changes, *, first: bool) -> None:
    """Store masked rows so that every cache and snapshot of the session follows."""
    tx, header = session.tx, session.header
    session.update(context_epoch=header.context_epoch + first)
    if first:
        # Their text is gone, so there is no telling which of them held what is being masked.
        _erase_closed_questions(tx, header)
        inbox.erase_cancelled_digests(tx, header)
        state.erase_fingerprints(tx, header.id)
    tx.on_commit.append(partial(cached.evict, session.access.database.cache, header))
    if table is sessions.TABLE:
        session.update(**changes[(header.sid,)])
    elif table is message_rows.TABLE:
        _write_messages(session, {position_at(at): columns["body"] for (at,), columns in changes.items()})
    elif table is set_aside.TABLE:
        _write_set_aside(tx, header, {key: columns["body"] for key, columns in changes.items()})
    elif table is inbox.TABLE:
        _write_rows(tx, header, table, {key: columns | {"digest": ERASED_DIGEST} for key, columns in changes.items()})
    else:
        _write_rows(tx, header, table, changes)


def _erase_closed_questions(tx: Tx, header: Header) -> None:
    """An erased fingerprint matches no question, so that a later one under the same id is never taken for a retry."""
    for id, (_, position) in fields.items(tx, header, CLOSED_QUESTIONS).items():
        fields.put(tx, header, CLOSED_QUESTIONS, id, [ERASED_DIGEST.hex(), position])


def _write_messages(session: SessionTx, bodies: dict[int, Body | None]) -> None:
    """Give the messages at these positions new bodies, or remove them for None."""
    tx, header = session.tx, session.header
    for removed in [position for position, body in bodies.items() if body is None]:
        for message in _response(messages.scan(tx, header, removed, page=4)):
            bodies[message.position] = without_item_id(bodies.get(message.position) or shared_body(message))
    stored = [found for position in bodies if (found := messages.at(tx, header, position)) is not None]
    turns.erase_digests(tx, header, [(message.id, message.turn_id) for message in stored])
    if header.delivered:
        inbox.erase_digests(tx, header, [digest(shared_body(message)) for message in stored])
    with session.edit() as editor:
        for message in stored:
            if (body := bodies[message.position]) is None:
                editor.remove(message)
            else:
                editor.replace(message, encode_message(Message(body, id=message.id), f"message {message.id!r}", None))


def _write_set_aside(tx: Tx, header: Header, bodies: dict[RowKey, Body | None]) -> None:
    """As `_write_messages`, but a removed message leaves an empty one, since other lines may follow it."""
    table = set_aside.TABLE
    for key in [key for key, body in bodies.items() if body is None]:
        for message in _response(_later(tx, header, table.get(tx, header.sid, key) or {})):
            following = (at_of(header.sid, message.position),)
            bodies[following] = without_item_id(bodies.get(following) or shared_body(message))
    stored = [values for key in bodies if (values := table.get(tx, header.sid, key)) is not None]
    turns.erase_digests(tx, header, [(values["id"], values["turn_id"]) for values in stored])
    if header.delivered:
        inbox.erase_digests(tx, header, [digest(table.decode(values)["body"]) for values in stored])
    _write_rows(tx, header, table, {key: {"body": body or set_aside.EMPTY_BODY} for key, body in bodies.items()})
