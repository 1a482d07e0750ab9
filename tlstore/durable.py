"""`DurableSession`: one conversation, written turn by turn."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tlstore.model.entries import TranscriptEntry
from tlstore.model.header import Header
from tlstore.model.message import Body, Message, MessageLike, Target, TokenCounter
from tlstore.model.policy import PersistencePolicy
from tlstore.model.session import Session
from tlstore.results import Branch, Capabilities, Deletion, SessionSummary, Turn, TurnCommit, TurnOutcome
from tlstore.storage.engine.connection import MEMORY
from tlstore.storage.schema import LADDER
from tlstore.storage.tables import sessions
from tlstore.transaction.access import Access, Handle
from tlstore.transcript import drafts, snapshots, turns
from tlstore.transcript.streams import Stream

if TYPE_CHECKING:
    from pathlib import Path

_SUCCESS = TurnOutcome.SUCCESS  # Looking up an enum's member is slow, and every turn needs this one.


class DurableSession(Handle):
    """A handle on one lifetime of a session. It holds no state, so it is never stale.

    Every call raises `SessionDeleted` once that lifetime is over. A change to the transcript raises
    `SessionBusy` while another run holds the lease, and any call through a run that lost it raises `Fenced`.
    """

    def __init__(self, access: Access, header: Header) -> None:
        self._access, self._header = access, header

    @property
    def id(self) -> str:
        """The host's key."""
        return self._header.id

    @property
    def uuid(self) -> str:
        """This lifetime of that key."""
        return self._header.uuid

    @property
    def file_path(self) -> Path:
        """The database file."""
        from pathlib import Path

        return Path(self._access.database.path)

    def capabilities(self) -> Capabilities:
        """The format, durability and policy behind this handle, and whether its store requires a lease."""
        access = self._access
        options = access.database.options
        on_disk = options.path != MEMORY
        return Capabilities(
            format_version=len(LADDER),
            writable=not options.readonly,
            survives_process_crash=on_disk,
            survives_power_loss=on_disk and options.durability == "full",
            fenced=access.lease_on(self._header) is not None,
            policy=access.policy or PersistencePolicy(),
            lease_required=access.database.read(sessions.requires_lease),
        )

    def session(self) -> Session:
        """A fresh snapshot."""
        return self._access.read_session(self._header, snapshots.snapshot)

    def summary(self) -> SessionSummary:
        """What `list` gives for this session."""
        from tlstore.transcript import listing

        return listing.summary(self._access, self._header)

    def commit_turn(
        self,
        turn_id: str,
        messages: Iterable[MessageLike],
        policy: PersistencePolicy | None = None,
        *,
        expected_head: int | None = None,
    ) -> TurnCommit:
        """`finalize_turn` with `TurnOutcome.SUCCESS`."""
        return turns.commit(self._access, self._header, turn_id, messages, policy, _SUCCESS, expected_head)

    def finalize_turn(
        self,
        turn_id: str,
        messages: Iterable[MessageLike],
        policy: PersistencePolicy | None = None,
        outcome: TurnOutcome = TurnOutcome.SUCCESS,
        *,
        expected_head: int | None = None,
    ) -> TurnCommit:
        """Store a turn's messages and its outcome, whole and once.

        A retry with the same outcome and equal messages returns the first result and writes nothing. Any other
        reuse of the id raises `TurnConflict`. Raises `Conflict` if the head is not `expected_head`. `policy` can
        only tighten the repository's.
        """
        return turns.commit(self._access, self._header, turn_id, messages, policy, outcome, expected_head)

    def abort_turn(self, turn_id: str, reason: str = "") -> None:
        """Make any later commit of a turn conflict, and drop its draft. The reason is not stored.

        Raises `TurnConflict` if the turn is already finalized.
        """
        turns.abort(self._access, self._header, turn_id, reason)

    def get_turn(self, turn_id: str) -> Turn | None:
        """What a retried request should replay, or None if the turn is unknown, aborted or rewound."""
        return turns.get(self._access, self._header, turn_id)

    def committed_turn_entry_ids(self, turn_id: str) -> list[str]:
        """The turn's entry ids, less any that were rewound; one token if it had none; empty if unknown or aborted."""
        return turns.entry_ids(self._access, self._header, turn_id)

    def empty_failures(self) -> dict[str, TurnOutcome]:
        """The turns that failed or were cancelled and stored no message, so that no entry shows them. Oldest first."""
        from tlstore.transcript import viewing

        return self._access.read_session(self._header, viewing.empty_failures)

    def append(self, messages: Iterable[MessageLike], *, expected_head: int | None = None) -> TurnCommit:
        """Add messages atomically, outside any turn. The result lists the ids of those that were new.

        A `Message` whose id is already stored is skipped, so pass messages, not dicts, to make a retry safe.
        """
        return turns.append(self._access, self._header, messages, expected_head)

    def pop(self) -> Body | None:
        """Remove and return the last active message, or None if there is none."""
        return turns.pop(self._access, self._header)

    def append_draft(self, turn_id: str, text: str) -> None:
        """Add a chunk of streamed text that survives a crash. Raises `TurnConflict` if the turn has ended."""
        drafts.append(self._access, self._header, turn_id, text)

    def stream(self, turn_id: str) -> Stream:
        """A `with` block whose `write` adds to a turn's draft without waiting for the disk."""
        return Stream(self._access, self._header, turn_id)

    def drafts(self) -> dict[str, str]:
        """The text so far of each turn that has been neither finalized nor aborted, oldest first."""
        return drafts.texts(self._access, self._header)

    def read_messages(
        self,
        limit: int | None = None,
        *,
        repair: bool = True,
        max_tokens: int | None = None,
        count_tokens: TokenCounter | None = None,
        dialect: Target | None = None,
    ) -> list[Body]:
        """The active messages as fresh dicts, with every tool call beside its result.

        `limit` widens back to a user's message and keeps the leading instructions and summary. With
        `repair=False` the result is exactly the last `limit` messages as stored.

        `max_tokens` bounds the sum of `count_tokens(body)` over the result, which by default is an estimate. It keeps
        the leading instructions and summary, then the newest whole exchanges that fit. Raises `InvalidInput`, with
        `needed`, if the last exchange cannot be cut down to fit.

        `dialect="chat"` converts to OpenAI chat messages. Raises `Unsupported` for what has no such form.
        """
        from tlstore.model.context import Request
        from tlstore.transcript import reading

        request = Request(limit, repair, max_tokens, count_tokens, dialect)
        return reading.read_messages(self._access, self._header, request)

    def transcript(
        self,
        cursor: str | None = None,
        limit: int = 200,
        *,
        reverse: bool = False,
        around: str | None = None,
        line: str | None = None,
        reveal: bool = False,
    ) -> list[TranscriptEntry]:
        """A page of the person's view after an entry id, archived messages included, masked unless `reveal`.

        `limit` counts messages. Each tool result is an entry, so a page may be longer, but it never splits a message.
        `reverse` pages backwards, newest first. `around` centres the page on an entry, and `line` pages the line
        through one without switching to it; either may be set aside. Raises `NotFound` for an unknown id.
        """
        from tlstore.transcript import viewing

        return viewing.transcript(
            self._access, self._header, cursor, limit, reverse=reverse, around=around, line=line, reveal=reveal
        )

    def attachment(self, entry_id: str, index: int) -> bytes:
        """The bytes of `entry.attachments[index]`. Raises `NotFound`, also for a link, whose bytes are not stored."""
        from tlstore.transcript import viewing

        return viewing.attachment(self._access, self._header, entry_id, index)

    def branches(self) -> list[Branch]:
        """Each line that is set aside, oldest first."""
        from tlstore.transcript import viewing

        return self._access.read_session(self._header, viewing.branches)

    def annotate(self, entry_id: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """Merge JSON values into a message's notes, and return them. None removes a key.

        Notes never reach a provider and need no lease. Raises `NotFound`, or `InvalidInput` past 64 KiB.
        """
        from tlstore.transcript import viewing

        return viewing.annotate(self._access, self._header, entry_id, values)

    def messages(
        self, cursor: str | None = None, limit: int = 200, *, reverse: bool = False, archived: bool = True
    ) -> list[Message]:
        """A page of messages exactly as stored, with their ids. It pages as `transcript` does."""
        from tlstore.transcript import reading

        return reading.page(self._access, self._header, cursor, limit, reverse, active=not archived)

    def delete(self) -> Deletion:
        """Delete this lifetime of the session, as `SessionRepository.delete` does."""
        from tlstore.maintenance.delete import delete

        return delete(self._access, self._header)

    def __repr__(self) -> str:
        return f"<DurableSession {self.id!r}>"
