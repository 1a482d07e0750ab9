"""Merging a snapshot's changes to its messages into the stored transcript."""

from tlstore._fastmerge import ABSENT, copy_tree, diff, same, tail_after
from tlstore.errors import Conflict, InvalidInput
from tlstore.model.codec import encode
from tlstore.model.header import Header
from tlstore.model.limits import MESSAGE_BYTES
from tlstore.model.merge import Content, LostEdit
from tlstore.model.message import Body, Encoded, Message, encode_message
from tlstore.model.staging import STAGED
from tlstore.model.transcript import Transcript
from tlstore.operations import leases
from tlstore.operations.access import Access
from tlstore.storage import messages
from tlstore.storage.connection import Tx
from tlstore.storage.editor import Editor


class TranscriptMerge:
    """Built before the lock is taken, then `begin`, `apply` and `finish` under it.

    Under the lock it reads only the rows that either side changed. With `keep`, removed messages are forgotten
    by the snapshot instead of being removed from the store.
    """

    def __init__(self, access: Access, base: Transcript, content: Content, keep: bool) -> None:
        self._access, self.base, self._content = access, base, content
        edited: list[tuple[Message, Message]] = []
        removed: list[Message] = []
        inserted: list[tuple[Message, list[Message]]] = []
        appended = content.tail
        shares_base = content.length == base.length and tail_after(content.log, base.log, base.length) is not None
        if not shares_base or len({message.id for message in appended}) < len(appended):
            edited, removed, inserted, appended = diff(base.log, base.length, content.messages())
        self._edits = [edit for old, new in edited if (edit := self._edit(old, new)) is not None]
        self._forgotten, self._removed = (removed, []) if keep else ([], removed)
        self._inserted = [(before, [self._encode(message) for message in run]) for before, run in inserted]
        self.appended = [self._encode(message) for message in appended]
        # This many of the appended messages go ahead of those that others appended meanwhile.
        self.ahead = 0
        self._editor: Editor | None = None

    def __bool__(self) -> bool:
        return bool(self.appended or self._edits or self._removed or self._inserted)

    def _encode(self, message: Message) -> Encoded:
        if message._archived == STAGED or message._summary == STAGED:
            raise InvalidInput("the snapshot holds a staged archive; commit it with checkpoint_retrieval_window")
        return encode_message(message, f"message {message.id!r}", self._access.policy)

    def _edit(self, old: Message, new: Message) -> tuple[Message, Encoded] | None:
        entry = self._encode(new)
        unchanged = old._body is new._body or (
            same(old._body, new._body) and encode(old._body, "", MESSAGE_BYTES) == encode(new._body, "", MESSAGE_BYTES)
        )
        return None if unchanged else (old, entry)

    def begin(self, tx: Tx, header: Header, lost: list[LostEdit]) -> None:
        """Fetch what others have changed since the base."""
        self._tx, self._header, self._lost = tx, header, lost
        self.delta = messages.delta(tx, header, self.base.head, self.base.last_position)

    @property
    def editor(self) -> Editor:
        if self._editor is None:
            self._editor = leases.edit(self._access, self._tx, self._header)
        return self._editor

    def foreign_change(self) -> Message | None:
        """A message of the base that another writer has edited, archived or removed."""
        current = {message.id: message for message in self.delta.values() if message is not None}
        for position in self.delta:
            if (old := self.base.at(position)) is not None:
                now = current.get(old.id)
                if now is None or now._archived != old._archived or self._was_edited(old, now):
                    return old
        return None

    def _was_edited(self, old: Message, stored: Message) -> bool:
        if stored._position not in self.delta or same(old._body, stored._body):
            return False
        return not same(encode_message(old, "message", self._access.policy)[1], stored._body)

    def _lose(self, id: str, stored: Message | None, mine: Body | None) -> None:
        kept = ABSENT if stored is None else stored.to_dict()
        self._lost.append(LostEdit(("messages", id), kept, ABSENT if mine is None else copy_tree(mine)))

    def apply(self) -> None:
        tx, header = self._tx, self._header
        if header.rewound > self.base.head and (self.appended or self._inserted):
            raise Conflict(f"session {header.id!r} was rewound after this snapshot was loaded; load it again")
        for old, entry in self._edits:
            self._apply_edit(old, entry)
        for old in self._removed:
            stored = messages.find(tx, header, old.id)
            if stored is None:
                self.delta.setdefault(old._position, None)
            elif self._was_edited(old, stored):
                self._lose(old.id, stored, None)
            else:
                self.editor.remove(stored)
        for before, run in self._inserted:
            if run := self._unstored(run):
                self.editor.insert(messages.position_of(tx, header, before.id)[0] or before._position, run)
        if run := self._unstored(self.appended[: self.ahead]):
            self.editor.insert(self.base.last_position + 1, run)
        if run := self._unstored(self.appended[self.ahead :]):
            self.editor.append(run)

    def _apply_edit(self, old: Message, entry: Encoded) -> None:
        message, body, _ = entry
        assert message is not None
        position, removed = messages.position_of(self._tx, self._header, old.id)
        stored = None if position is None else messages.at(self._tx, self._header, position)
        if stored is not None and not self._was_edited(old, stored):
            self.editor.replace(stored, entry)
        elif stored is None and removed <= self.base.head:
            # The policy kept the old body off the disk, so this one has no row to replace.
            self.delta.setdefault(old._position, None)
            self.editor.insert(old._position, [entry])
        elif stored is None or not same(stored._body, body):
            self._lose(old.id, stored, message._body)

    def _unstored(self, entries: list[Encoded]) -> list[Encoded]:
        """Leave out what an earlier attempt or a copy of the snapshot has stored, even if it is gone again."""
        fresh = []
        for entry in entries:
            message, body, _ = entry
            assert message is not None
            position, removed = messages.position_of(self._tx, self._header, message.id)
            if position is None:
                if removed <= self.base.head:
                    fresh.append(entry)
                continue
            if position not in self.delta:
                # Raises if the snapshot holds the message twice.
                diff(self.base.log, self.base.length, self._content.messages())
            stored = messages.at(self._tx, self._header, position)
            if stored is None or not same(stored._body, body):
                self._lose(message.id, stored, message._body)
            elif position in self.delta:
                self.delta[position] = stored._with(content=message)
        return fresh

    def finish(self) -> None:
        if self._editor is not None:
            leases.finish_edit(self._editor)
            self.delta.update(self._editor.delta)
            self._editor = None

    def result(self, head: int, last_position: int) -> Transcript:
        """The new base. This may copy a list of every message, so it runs after the lock is released."""
        base = self.base
        if self._forgotten:
            gone = dict.fromkeys(message._position for message in self._forgotten)
            base = base.apply(gone, base.head, base.last_position, forget=True)
        return base.apply(self.delta, head, last_position)
