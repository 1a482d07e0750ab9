"""Masking text that is already stored.

Each batch is searched without the write lock. Only rows that hold something are read again and rewritten under it.
"""

from functools import partial
from typing import Any

from tlstore.errors import SessionBusy, SessionDeleted, StorageError
from tlstore.maintenance.masker import Masker
from tlstore.maintenance.purge import listed, purge
from tlstore.maintenance.walk import each_session
from tlstore.model.header import Header
from tlstore.model.limits import check_id
from tlstore.model.message import Message, encode_message
from tlstore.results import Progress, Scrubbed
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import messages, registry, sessions
from tlstore.storage.tables.keys import position_at
from tlstore.storage.tables.messages import BATCH_BYTES, BATCH_ROWS
from tlstore.storage.tables.registry import RowKey, Table, Values, size_of
from tlstore.storage.tables.shapes import Content, Structure
from tlstore.transaction import cached
from tlstore.transaction.access import Access
from tlstore.transaction.session import SessionTx

# The masked values of the columns that change in each row, with JSON decoded.
_Changes = dict[RowKey, Values]

_LEASED = "is still in leased sessions, so scrub again when their runs end"
_NAMES = "is part of an id or a key, which cannot change, in"
_NUMBERS = "is part of a number in"
_DAMAGED = "may be in damaged rows (run `tlstore check`) of"
_PICKLED = "may be in pickled records, under a key such as `password`; scrub that value as the text, in"


def scrub(access: Access, text: str | None, id: str | None, dry_run: bool, progress: Progress | None) -> Scrubbed:
    job = _Scrub(access, Masker(text), dry_run)
    only = None if id is None else access.read(lambda tx: sessions.get(tx, check_id(id)).copy())
    if not dry_run:
        access.write(lambda tx: None)  # A read-only store refuses, whatever it holds.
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
    left = [f"the text {what}: {listed(list(places))}" for what, places in job.left.items()]
    # Even with nothing to mask, an edit or a removal may have left the text in the files.
    if not dry_run and (residue := purge(access.database)):
        left.append(residue)
    return Scrubbed(list(job.ids), job.count, "; ".join(left) or None)


class _Scrub:
    """`left` has the places where the text remains, by reason. A `known` of None stands for the store's own tables."""

    def __init__(self, access: Access, masker: Masker, dry_run: bool) -> None:
        self.access, self.masker, self.dry_run = access, masker, dry_run
        self.ids: dict[str, None] = {}
        self.count = 0
        self.left: dict[str, dict[str, None]] = {}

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
            self._leave(_LEASED, repr(self.masker.tree(known.id)))
        except SessionDeleted:
            pass

    def _leave(self, reason: str, place: str) -> None:
        self.left.setdefault(reason, {})[place] = None

    def _table(self, table: Table, known: Header | None) -> None:
        after: RowKey | None = None
        while True:
            keys, after = self.access.read(partial(self._search, table, known, after))
            run = self.access.read if self.dry_run else self.access.write
            if keys and (count := run(partial(self._rewrite, table, known, keys))):
                self.count += count
                if known is not None:
                    self.ids[known.id] = None
            if after is None:
                return

    def _search(
        self, table: Table, known: Header | None, after: RowKey | None, tx: Tx
    ) -> tuple[list[RowKey], RowKey | None]:
        """The rows of the next batch that have something to mask, and the batch's last key if there may be more."""
        sid = 0 if known is None else sessions.get_lifetime(tx, known).sid
        keys, size = list[RowKey](), 0
        for count, (key, values) in enumerate(table.scan(tx, sid, after), 1):
            if self._masked_columns(table, known, values):
                keys.append(key)
            size += size_of(values)
            if count >= BATCH_ROWS or size >= BATCH_BYTES:
                return keys, key
        return keys, None

    def _rewrite(self, table: Table, known: Header | None, keys: list[RowKey], tx: Tx) -> int:
        """Mask rows as they are by now, and return how many values that was."""
        session = None if known is None else SessionTx.get(self.access, tx, known).without_lease()
        if session is not None:
            session.check_lease()
        rows = ((key, table.get(tx, 0 if known is None else known.sid, key)) for key in keys)
        changes = {key: new for key, values in rows if values and (new := self._masked_columns(table, known, values))}
        if changes and not self.dry_run:
            if session is None:
                _write_rows(tx, None, table, changes)
            else:
                with sessions.keeping_age(tx, session.header):
                    _write_session(session, table, changes, first=session.header.id not in self.ids)
        return sum(map(len, changes.values())) if table is sessions.TABLE else len(changes)

    def _masked_columns(self, table: Table, known: Header | None, values: Values) -> Values:
        """The columns of a row that change. Notes what has to stay."""
        masker, reasons = self.masker, list[str]()
        if not any(masker.may_change(values[name]) for name in table.contents):
            return {}
        try:
            old = table.decode(values)
            new = table.masked(old, partial(self._mask, reasons))
        except StorageError:
            old, new, reasons = {}, {}, [_DAMAGED]
        for reason in reasons:
            names = {name: masker.tree(value) if isinstance(value, str) else value for name, value in values.items()}
            self._leave(reason, table.describe(names) if known is None else repr(masker.tree(known.id)))
        return {name: value for name, value in new.items() if value is not old[name]}

    def _mask(self, reasons: list[str], content: Content | Structure, value: Any) -> Any:
        masker = self.masker
        if content is Content.NAME:
            if masker.finds(value):
                reasons.append(_NAMES)
            return value
        if content is Content.BYTES:
            if masker.may_remain(value):
                reasons.append(_PICKLED)
            return masker.binary(value)
        if masker.in_number(value):
            reasons.append(_NUMBERS)
        if not isinstance(content, Structure):
            return masker.tree(value)
        if masker.in_names(value, content):
            reasons.append(_NAMES)
        return masker.user_parts(value, content)


def _write_rows(tx: Tx, header: Header | None, table: Table, changes: _Changes) -> None:
    for key, columns in changes.items():
        table.rewrite(tx, header, key, table.encode(columns))


def _write_session(session: SessionTx, table: Table, changes: _Changes, *, first: bool) -> None:
    """Store masked rows so that every cache and snapshot of the session follows."""
    tx, header = session.tx, session.header
    session.update(context_epoch=header.context_epoch + first)
    tx.on_commit.append(partial(cached.evict, session.access.database.cache, header))
    if table is sessions.TABLE:
        session.update(**changes[(header.sid,)])
    elif table is messages.TABLE:
        with session.edit() as editor:
            for (at,), columns in changes.items():
                stored = messages.at(tx, header, position_at(at))
                assert stored is not None
                masked = Message(columns["body"], id=stored.id)
                editor.replace(stored, encode_message(masked, f"message {stored.id!r}", None))
    else:
        _write_rows(tx, header, table, changes)
