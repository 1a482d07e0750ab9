"""Merging a snapshot's changes to its messages into the stored transcript."""

from collections.abc import Iterator
from contextlib import ExitStack

from tlstore._fastmerge import diff, same
from tlstore.errors import InvalidInput
from tlstore.model.codec import encode
from tlstore.model.frameworks import Action
from tlstore.model.limits import MESSAGE_BYTES
from tlstore.model.merge import Content, LostEdit, changes, has_body, lost_message, rewound
from tlstore.model.message import STAGED, Encoded, Message, encode_message
from tlstore.model.policy import PersistencePolicy, filter_message
from tlstore.model.transcript import Transcript
from tlstore.storage.tables import messages
from tlstore.storage.tables.editor import Editor
from tlstore.transaction.session import SessionTx


class TranscriptMerge:
    """Built before the lock is taken, then `begin` and `apply` under it.

    Under the lock it reads only the rows that either side changed. With `keep`, removed messages are forgotten
    by the snapshot instead of being removed from the store.
    """

    def __init__(self, policy: PersistencePolicy | None, base: Transcript, content: Content, keep: bool) -> None:
        self._policy, self.base, self._content = policy, base, content
        edited, removed, inserted, appended = changes(base.log, content.log)
        self._edits = [edit for old, new in edited if (edit := self._edit(old, new)) is not None]
        self._forgotten, self._removed = (removed, []) if keep else ([], removed)
        self._dropped = {message.id for message in removed} if inserted else ()
        self._is_unique = False
        self._inserted = [(before, [self._encode(message) for message in run]) for before, run in inserted]
        self._appended = [self._encode(message) for message in appended]
        self._editor: Editor | None = None

    def __bool__(self) -> bool:
        return bool(self._appended or self._edits or self._removed or self._inserted)

    def _encode(self, message: Message) -> Encoded:
        if message._archived == STAGED or message._summary == STAGED:
            raise InvalidInput("the snapshot holds a staged archive; commit it with checkpoint_retrieval_window")
        return encode_message(message, f"message {message.id!r}", self._policy)

    def _edit(self, old: Message, new: Message) -> tuple[Message, Encoded] | None:
        entry = self._encode(new)
        unchanged = old._body is new._body or (
            same(old._body, new._body) and encode(old._body, "", MESSAGE_BYTES) == encode(new._body, "", MESSAGE_BYTES)
        )
        return None if unchanged else (old, entry)

    def begin(self, session: SessionTx, lost: list[LostEdit]) -> None:
        """Fetch what others have changed since the base."""
        self._session, self._tx, self._header, self._lost = session, session.tx, session.header, lost
        self._editor = None
        self.theirs = messages.delta(session.tx, session.header, self.base.head, self.base.last_position)

    @property
    def editor(self) -> Editor:
        """The edit begins with the first change, since a save that changes no message needs no lease."""
        if self._editor is None:
            self._editor = self._edit_block.enter_context(self._session.edit())
        return self._editor

    def changed_by_others(self) -> Message | None:
        """A message of the base that another writer has edited, archived or removed."""
        current = {message.id: message for message in self.theirs.values() if message is not None}
        for position in self.theirs:
            if (old := self.base.log.at(position)) is not None:
                now = current.get(old.id)
                if now is None or now._archived != old._archived or self._was_edited(old, now):
                    return old
        return None

    def _was_edited(self, old: Message, stored: Message) -> bool:
        return stored.position in self.theirs and not self._is_stored_as(old, stored)

    def _is_stored_as(self, mine: Message, stored: Message) -> bool:
        return has_body(mine, stored._body) or same(filter_message(mine._body, self._policy), stored._body)

    def _lose(self, id: str, stored: Message | None, mine: Message | None) -> None:
        self._lost.append(lost_message(id, stored, mine))

    def apply(self, first: frozenset[str]) -> None:
        header = self._header
        if header.rewound > self.base.head and (self._appended or self._inserted):
            raise rewound(header)
        if header.rewound > self.base.head and self._policy is not None:
            self._drop_rewound_unstored()
        if header.framework is not None:
            if self._appended or self._inserted:
                self._session.allow(Action.ADD)
            if self._edits or self._removed:
                self._session.allow(Action.EDIT)
        if self:
            with ExitStack() as self._edit_block:
                self._apply_changes(first)

    def _apply_changes(self, first: frozenset[str]) -> None:
        for old, entry in self._edits:
            self._apply_edit(old, entry)
        for old in self._removed:
            stored = messages.find(self._tx, self._header, old.id)
            if stored is None:
                self.theirs.setdefault(old.position, None)
            elif self._was_edited(old, stored):
                self._lose(old.id, stored, None)
            else:
                self.editor.remove(stored)
        last = self._place_insertions() if self._inserted else []
        ahead = sum(message is not None and message.id in first for message, _, _ in self._appended) if first else 0
        if ahead:
            if run := self._place_before_stored(last + self._appended[:ahead]):
                self.editor.insert(self._end_of_base(first) + 1, run)
            last = []
        if run := self._place_before_stored(last + self._appended[ahead:]):
            self.editor.append(run)

    def _drop_rewound_unstored(self) -> None:
        """A rewind also ends the messages after its cut that only this snapshot holds."""
        for old in reversed(self.base.log):
            if messages.has(self._tx, self._header, old.id):
                return
            self.theirs.setdefault(old.position, None)

    def _place_insertions(self) -> list[Encoded]:
        """Put each run before the snapshot's next message that is still stored, and return those that have none."""
        waiting: list[Encoded] = []
        stops = [before.id for before, _ in self._inserted[1:]]
        for (before, run), stop in zip(self._inserted, [*stops, None], strict=True):
            waiting = self._place_before_stored(waiting + run)
            for follower in self._followers(before, stop) if waiting else ():
                if position := messages.position_of(self._tx, self._header, follower)[0]:
                    self.editor.insert(position, waiting, self._unstored_predecessor(before))
                    waiting = []
                    break
        return waiting

    def _followers(self, first: Message, stop: str | None) -> Iterator[str]:
        """The ids of the base's messages that the snapshot still holds, from `first` up to `stop`."""
        log = self.base.log
        for index in range(log.locate(first.position), len(log)):
            if log[index].id == stop:
                return
            if log[index].id not in self._dropped:
                yield log[index].id

    def _unstored_predecessor(self, message: Message) -> int:
        """The position of the base's message before this one, if the policy kept it off the disk."""
        index = self.base.log.locate(message.position)
        if not index or self._policy is None:
            return 0
        previous = self.base.log[index - 1]
        return previous.position if messages.position_of(self._tx, self._header, previous.id) == (None, 0) else 0

    def _end_of_base(self, first: frozenset[str]) -> int:
        """Where the base's messages end now: an insertion may have moved them past its last position."""
        changed = self.theirs | (self._editor.delta if self._editor is not None else {})
        moved = [
            at for at, now in changed.items() if now is not None and (now._born <= self.base.head or now.id in first)
        ]
        return max([self.base.last_position, *moved])

    def _apply_edit(self, old: Message, entry: Encoded) -> None:
        message, body, _ = entry
        assert message is not None
        position, removed = messages.position_of(self._tx, self._header, old.id)
        stored = None if position is None else messages.at(self._tx, self._header, position)
        if stored is not None and not self._was_edited(old, stored):
            self.editor.replace(stored, entry)
        elif stored is None and removed <= self.base.head:
            # The policy kept the old body off the disk, so this one has no row to replace.
            self.theirs.setdefault(old.position, None)
            self.editor.insert(old.position, [entry])
        elif stored is None or not same(stored._body, body):
            self._lose(old.id, stored, message)

    def _place_before_stored(self, entries: list[Encoded]) -> list[Encoded]:
        """Return the entries that are yet to be placed.

        What an earlier attempt or a copy of the snapshot has stored is left out, even if it is gone again, and
        the entries before such a message are inserted there.
        """
        fresh: list[Encoded] = []
        for entry in entries:
            message, body, _ = entry
            assert message is not None
            position, removed = messages.position_of(self._tx, self._header, message.id)
            if position is None:
                if removed <= self.base.head:
                    fresh.append(entry)
                continue
            if not self._is_unique:
                diff(self.base.messages(), self.base.length, self._content.messages())  # raises if it is held twice
                self._is_unique = True
            stored = messages.at(self._tx, self._header, position)
            if stored is None or not same(stored._body, body):
                self._lose(message.id, stored, message)
            elif position in self.theirs:
                self.theirs[position] = stored._with(content=message)
            if fresh:
                self.editor.insert(position, fresh)
                fresh = []
        return fresh

    def result(self, head: int, last_position: int) -> Transcript:
        """The new base, with every edit that was made through the session."""
        base, delta = self.base, self.theirs | self._session.delta
        if self._forgotten:
            gone = dict.fromkeys(message.position for message in self._forgotten)
            base = base.apply(gone, base.head, base.last_position, forget=True)
        if self._policy is not None:
            self._unfilter(delta)
        return base.apply(delta, head, last_position)

    def _unfilter(self, delta: dict[int, Message | None]) -> None:
        """Give the snapshot's own bodies back to the messages that were reread because they moved or were archived."""
        end = self.base.last_position
        if any(at <= end or now is None or now._archived for at, now in delta.items()):
            # Each is either where the base has a changed position, or among what the snapshot changed.
            own = {message.id: message for message in map(self.base.log.at, delta) if message is not None}
            differences = self.base.log.differences(self._content.log)
            for id in {message.id for _, old, _ in differences for message in old} & own.keys():
                del own[id]
            own |= {message.id: message for _, _, new in differences for message in new}
            for at, now in delta.items():
                if now is not None and (mine := own.get(now.id)) is not None and self._is_stored_as(mine, now):
                    delta[at] = now._with(content=mine)
