"""Masking text that is already stored.

Each batch is searched without the write lock. Only rows that hold something are read again and rewritten under it.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from tlstore.errors import SessionBusy, SessionDeleted
from tlstore.maintenance.masker import Masker
from tlstore.maintenance.purge import purge
from tlstore.model.codec import decode, encode
from tlstore.model.control import GUARDED, METADATA
from tlstore.model.header import Header
from tlstore.model.limits import LARGEST_INTEGER, check_id
from tlstore.model.message import Message, encode_message, shared_body
from tlstore.results import Progress, Scrubbed
from tlstore.scheduling import leases
from tlstore.storage import inventory, values
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import inbox, messages, sessions, turns
from tlstore.storage.tables.keys import MAX_POSITION
from tlstore.storage.values import Row, Table
from tlstore.transaction import cached
from tlstore.transaction.access import Access
from tlstore.transaction.session import SessionTx

T = TypeVar("T")

_NAMED = 10
_LEASED = "is still in leased sessions, so scrub again when their runs end"
_NAMES = "is part of an id or a key, which cannot change, in"
_NUMBERS = "is part of a number in"
_DAMAGED = "may be in damaged rows (run `tlstore check`) of"
_PICKLED = "may be in pickled records, under a key such as `password`; scrub that value as the text, in"
_FEED = "is in the ids of deleted sessions, which the change feed keeps"
_STATE = "the shared state"


def scrub(access: Access, text: str | None, id: str | None, dry_run: bool, progress: Progress | None) -> Scrubbed:
    job = _Scrub(access, Masker(text), dry_run)
    only = None if id is None else access.read(lambda tx: sessions.get(tx, check_id(id)).copy())
    if not dry_run:
        access.write(lambda tx: None)  # A read-only store refuses, whatever it holds.
    try:
        job.run(only, progress or (lambda done, total: None))
    except BaseException:
        if job.count and not dry_run:
            purge(access.database, edits=True)
        raise
    left = [f"the text {what}: {_listed(list(places))}" for what, places in job.left.items()]
    # Even with nothing to mask, an edit or a removal may have left the text in the files.
    if not dry_run and (residue := purge(access.database, edits=True)):
        left.append(residue)
    return Scrubbed(list(job.ids), job.count, "; ".join(left) or None)


def _listed(places: list[str]) -> str:
    return ", ".join(places[:_NAMED]) + (f" and {len(places) - _NAMED} more" if len(places) > _NAMED else "")


class _Scrub:
    def __init__(self, access: Access, masker: Masker, dry_run: bool) -> None:
        self.access, self.masker, self.dry_run = access, masker, dry_run
        self.ids: dict[str, None] = {}
        self.count = 0
        self.left: dict[str, dict[str, None]] = {}
        self._place = _STATE

    def _leave(self, what: str) -> None:
        self.left.setdefault(what, {})[self._place] = None

    def run(self, only: Header | None, progress: Progress) -> None:
        read = self.access.read
        if only is not None:
            self._session(only)
            progress(1, 1)
            return
        done, total, sid = 0, read(inventory.session_count), 0
        while (header := read(partial(sessions.after_sid, sid=sid))) is not None:
            self._session(header)
            done, sid = done + 1, header.sid
            progress(done, max(done, total))
        self._place = _STATE
        self._table(None, values.STATE)
        after = 0
        while page := read(partial(values.deleted_ids, after=after)):
            for _, id in page:
                if self.masker.finds(id):
                    self._place = repr(self.masker.tree(id))
                    self._leave(_FEED)
            after = page[-1][0]

    def _session(self, known: Header) -> None:
        self._place = repr(self.masker.tree(known.id))
        try:
            self._messages(known)
            for table in (values.FIELDS, values.INBOX, values.USAGE, values.RECORDS):
                self._table(known, table)
            self._change(known, self._read(known, self._find_in_header), self._mask_header)
        except SessionBusy:
            self._leave(_LEASED)
        except SessionDeleted:
            pass

    def _read(self, known: Header, body: Callable[[Tx, Header], T]) -> T:
        return self.access.read(lambda tx: body(tx, sessions.get_lifetime(tx, known)))

    def _change(self, known: Header, found: int, mask: Callable[[Tx, Header], int]) -> None:
        """Mask what a look has found, and make every cache and snapshot of the session follow."""

        def body(tx: Tx) -> int:
            header = sessions.get_lifetime(tx, known)
            if leases.is_leased(header, time.time()):
                raise leases.busy(header)
            if self.dry_run:
                return found
            sessions.touch_control(tx, header, context_epoch=header.context_epoch + (known.id not in self.ids))
            tx.on_commit.append(partial(cached.evict, self.access.database.cache, header))
            return mask(tx, header)

        if found and (count := (self.access.read if self.dry_run else self.access.write)(body)):
            self.ids[known.id] = None
            self.count += count

    def _decoded(self, raw: bytes | None) -> Any:
        """The value, or None if it cannot hold the text."""
        try:
            value = decode(raw) if raw is not None and self.masker.may_change(raw) else None
        except (ValueError, RecursionError):
            self._leave(_DAMAGED)
            return None
        if self.masker.in_number(value):
            self._leave(_NUMBERS)
        return value

    def _messages(self, known: Header) -> None:
        def look(after: int, tx: Tx, header: Header) -> tuple[int | None, list[str]]:
            rows = messages.bodies(tx, (header.sid << 32) + after, (header.sid << 32) + MAX_POSITION)
            holding = (
                at for at, raw in rows if isinstance(body := self._decoded(raw), dict) and self.masker.finds(body)
            )
            found = (messages.at(tx, header, at & MAX_POSITION) for at in holding)
            return rows[-1][0] & MAX_POSITION if rows else None, [message.id for message in found if message]

        def mask(ids: list[str], tx: Tx, header: Header) -> int:
            count = 0
            with SessionTx(self.access, tx, header).without_lease().edit() as editor:
                for id in ids:
                    stored = messages.find(tx, header, id)
                    if stored is not None and (body := self.masker.tree(shared_body(stored))) is not shared_body(
                        stored
                    ):
                        editor.replace(stored, encode_message(Message(body, id=id), f"message {id!r}", None))
                        count += 1
            return count

        after: int | None = 0
        while after is not None:
            after, ids = self._read(known, partial(look, after))
            self._change(known, len(ids), partial(mask, ids))

    def _table(self, known: Header | None, table: Table) -> None:
        sid = 0 if known is None else known.sid

        def changes(rowids: list[int], tx: Tx) -> list[tuple[Row, Row]]:
            return [(row, new) for row in values.rows(tx, table, sid, rowids) if (new := self._row(table, row)) != row]

        def mask(rowids: list[int], tx: Tx, header: Header | None = None) -> int:
            for old, new in (found := changes(rowids, tx)):
                values.rewrite(tx, table, old, new, 0 if header is None else header.control)
            return len(found)

        for batch in self.access.read(lambda tx: values.batches(tx, table, sid)):
            rowids = [row.rowid for row, _ in self.access.read(partial(changes, batch))]
            if known is not None:
                self._change(known, len(rowids), partial(mask, rowids))
            elif rowids:
                self.count += len(rowids) if self.dry_run else self.access.write(partial(mask, rowids))

    def _row(self, table: Table, row: Row) -> Row:
        """A row as it should be."""
        masker, (_, group, key, raw) = self.masker, row
        keyed = table is values.STATE or (table is values.FIELDS and group == METADATA)
        if (not keyed and masker.finds(key)) or (table in (values.STATE, values.RECORDS) and masker.finds(group)):
            self._leave(_NAMES)
        if table is values.RECORDS:
            if masker.may_remain(raw or b""):
                self._leave(_PICKLED)
            return row._replace(raw=masker.opaque(raw or b""))
        value = self._decoded(raw)
        if keyed:
            # A key can mark its value as a credential, and can hold the text itself.
            ((key, masked),) = masker.tree({key: value}).items()
        elif table is values.USAGE:
            group, masked = masker.tree(group), masker.tree(value)
        elif group == inbox.INPUT or (group, key) == (GUARDED, "tasks"):
            masked = masker.tree(value)
        else:
            masked = masker.user_parts(value)
            if masker.in_names(value):
                self._leave(_NAMES)
        return Row(row.rowid, group, key, raw if masked is value else encode(masked, "value", LARGEST_INTEGER))

    def _drafts(self, tx: Tx, header: Header) -> dict[str, str]:
        """The drafts that change. Chunks are joined first, because the text may straddle two."""
        drafts = turns.drafts(tx, header) if header.drafting else {}
        return {id: masked for id, text in drafts.items() if (masked := self.masker.tree(text)) is not text}

    def _find_in_header(self, tx: Tx, header: Header) -> int:
        finds = self.masker.finds
        if finds([header.id, header.run_id]) or any(map(finds, values.message_names(tx, header.sid))):
            self._leave(_NAMES)
        return finds(header.title) + finds(header.model) + len(self._drafts(tx, header))

    def _mask_header(self, tx: Tx, header: Header) -> int:
        title, model = self.masker.tree(header.title), self.masker.tree(header.model)
        if count := (title != header.title) + (model != header.model):
            versions = {
                "title_version": header.title_version + (title != header.title),
                "metadata_version": header.metadata_version + 1,
            }
            sessions.update(tx, header, title=title, model=model, **versions)
        for turn_id, text in (drafts := self._drafts(tx, header)).items():
            values.replace_draft(tx, header.sid, turn_id, text)
        return count + len(drafts)
