"""The staged rewrites: each checks its remit, then commits with the base's unsaved changes."""

from collections.abc import Callable
from functools import cache

from tlstore._fastmerge import same
from tlstore.errors import Conflict, InvalidInput
from tlstore.model import archiving, dialects
from tlstore.model.control import ARCHIVES, CONSUMED, ArchiveEvent
from tlstore.model.frameworks import Action
from tlstore.model.merge import changes
from tlstore.model.message import STAGED, Encoded, Message, encode_message
from tlstore.model.session import Session
from tlstore.results import SaveResult
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, messages
from tlstore.storage.tables.editor import Editor
from tlstore.transaction.access import Access
from tlstore.transaction.session import SessionTx
from tlstore.transcript.saving import Save, check_snapshot


class _Rewrite:
    """The difference between a base and its staged copy."""

    def __init__(self, access: Access, base: Session, staged: Session, remit: str) -> None:
        if check_snapshot(base) is check_snapshot(staged) or base.uuid != staged.uuid:
            raise InvalidInput("the staged snapshot must be a copy of the base: staged = base.copy()")
        self.access, self._id, self._remit = access, base.id, remit
        self.save = Save(access, base)
        old, new = self.save.seen, staged._capture()
        self._follower = staged, new
        self.held, self.staged = old.log, new.log
        edited, removed, inserted, appended = changes(self.held, self.staged)
        self.edits = [(was, now) for was, now in edited if not same(was._body, now._body)]
        self.archived = {now.id for _, now in edited if now._archived == STAGED}
        self.added = [message for _, run in inserted for message in run] + appended
        self.marks = dict(staged._consumed)
        self.require(not removed, "removes a message")
        self.require(old.scalars == new.scalars and same(old.metadata, new.metadata), "changes other fields")

    def require(self, condition: object, fault: str) -> None:
        if not condition:
            raise InvalidInput(f"session {self._id!r}: the staged copy {fault}, but this call {self._remit}")

    def require_no_archive(self) -> None:
        self.require(not self.archived and not self.added, "archives or adds a message")

    def require_successful_requests(self) -> None:
        if self.marks:
            requests = archiving.archive_requests(self.held.to_list())
            successful = {request.key for request in requests if not request.failed}
            self.require(self.marks.keys() <= successful, "consumes an archive request that did not succeed")

    def encode(self, message: Message) -> Encoded:
        return encode_message(message, f"message {message.id!r}", self.access.policy)

    def commit(
        self, archive: Callable[[SessionTx, Editor], None] | None = None, first: frozenset[str] = frozenset()
    ) -> SaveResult:
        """Save the base, then write the edits, the marks and the archive. `first` is as in `Save.apply`."""
        entries = [(now.id, self.encode(now)) for _, now in self.edits]
        changes_context = bool(entries or archive)

        def body(tx: Tx) -> SaveResult:
            session = self.save.begin(tx, will_edit=True)
            session.check_lease()
            self.save.require_base_intact()
            for key, call_id in self.marks.items():
                if session.field(CONSUMED, key) is not None:
                    raise Conflict(
                        f"archive request {call_id!r} of session {self._id!r} has already been consumed or rejected; "
                        "load the session, and see what archive_requests() still lists"
                    )
            self.save.apply(first)
            if changes_context:
                session.allow(Action.EDIT if archive is None else Action.ARCHIVE)
                session.update(context_epoch=session.header.context_epoch + 1)
                with session.edit() as editor:
                    for id, entry in entries:
                        if (stored := messages.find(tx, session.header, id)) is not None:
                            editor.replace(stored, entry)
                    if archive is not None:
                        archive(session, editor)
            for key, call_id in self.marks.items():
                session.set_field(CONSUMED, key, call_id)
            return self.save.publish(self._follower)

        return self.access.write(body)


def retrieval_window(access: Access, base: Session, staged: Session) -> SaveResult:
    rewrite = _Rewrite(access, base, staged, "commits only staged.archive(...)")
    rewrite.require(not rewrite.edits, "edits a message")
    rewrite.require(rewrite.archived, "archives nothing")
    rewrite.require_successful_requests()
    rewrite.require(all(message._summary == STAGED for message in rewrite.added), "adds a message")
    summaries = [message for message in rewrite.added if not message._archived]
    rewrite.require(len(summaries) <= 1, "has more than one summary")
    summary = rewrite.encode(summaries[0]) if summaries else None
    held, known = rewrite.held, rewrite.save.base.transcript
    changed = (each for start, old, _ in held.differences(rewrite.staged) for each in enumerate(old, start))
    last = max(index for index, message in changed if message.id in rewrite.archived)
    saved = [one for _, old, _ in known.log.differences(rewrite.staged) for one in old if one.id in rewrite.archived]
    # The base's unsaved messages are among these, and those up to the last archived one go before the summary.
    unsaved = (each for start, old, _ in held.differences(known.log) for each in enumerate(old, start))
    first = frozenset(message.id for index, message in unsaved if index <= last)

    @cache
    def held_ids() -> set[str]:
        return {message.id for message in held}

    def archive(session: SessionTx, editor: Editor) -> None:
        tx, header = session.tx, session.header
        stored = (messages.position_of(tx, header, held[index].id)[0] for index in range(last, -1, -1))
        end = next((position for position in stored if position is not None), 0) + 1
        covered = [
            message
            for message in messages.between(tx, header, before=end, active=True)
            # What a trimmed snapshot has forgotten lies before the summary too.
            if message.id in rewrite.archived
            or (message._born <= known.head and archiving.is_archivable(message) and message.id not in held_ids())
        ]
        if unstored := rewrite.archived - {message.id for message in covered}:
            # What the policy kept off the disk leaves the snapshot's context with its neighbours.
            for message in (*saved, *filter(None, session.delta.values())):
                if message.id in unstored and not rewrite.save.was_changed_by_others(message.position):
                    editor.delta[message.position] = message._with(archived=header.context_epoch)
        record_archive(editor, covered, end, summary)

    return rewrite.commit(archive, first)


def record_archive(editor: Editor, covered: list[Message], end: int, summary: Encoded | None) -> None:
    """Archive stored messages under the header's context epoch, with a summary placed before position `end`."""
    tx, header = editor.tx, editor.header
    number, summary_id = header.context_epoch, None
    editor.archive(covered, number)
    if summary is not None and summary.message is not None:
        summary_id = summary.message.id
        if messages.has(tx, header, summary_id):
            raise InvalidInput(f"session {header.id!r} already has a message with the summary's id {summary_id!r}")
        editor.insert(end, [summary._replace(message=summary.message._with(summary=number))])
    if covered:
        event = ArchiveEvent(number, covered[-1].id, summary_id, tx.now)
        fields.put(tx, header, ARCHIVES, str(number), event._asdict())


def prompt_rewrite(access: Access, base: Session, staged: Session) -> SaveResult:
    rewrite = _Rewrite(access, base, staged, "changes only the content of system messages")
    rewrite.require_no_archive()
    rewrite.require(not rewrite.marks, "consumes an archive request")
    for was, now in rewrite.edits:
        rewrite.require(dialects.is_instruction(was._body), f"edits the {was.role} message {was.id!r}")
        rest = dialects.without_content(was._body), dialects.without_content(now._body)
        rewrite.require(same(*rest), f"changes another field of message {was.id!r}")
    return rewrite.commit()


def manual_archive_rejection(access: Access, base: Session, staged: Session) -> SaveResult:
    rewrite = _Rewrite(access, base, staged, "commits only one staged.reject_archive_request(...)")
    rewrite.require_no_archive()
    rewrite.require(len(rewrite.edits) == 1, "does not edit exactly one message")
    ((was, now),) = rewrite.edits
    before, after = dialects.tool_results(was._body), dialects.tool_results(now._body)
    rewrite.require([r.call_id for r in before] == [r.call_id for r in after], "changes which calls are answered")
    changed = [new for old, new in zip(before, after, strict=True) if old != new]
    rewrite.require(len(changed) == 1 and changed[0].is_error, "does not turn exactly one result into an error")
    call_id = changed[0].call_id
    blanked = [dialects.with_error_result(message._body, call_id, "") for message in (was, now)]
    rewrite.require(same(*blanked), "changes more of the message than the result")
    key = next(
        (
            request.key
            for request in archiving.archive_requests(rewrite.held.to_list())
            if rewrite.held[request.place].id == was.id and request.call_id == call_id
        ),
        "",
    )
    rewrite.require(key, "edits the result of another tool")
    rewrite.require(rewrite.marks.keys() <= {key}, "consumes another request")
    rewrite.marks[key] = call_id
    return rewrite.commit()


def manual_archive_consumption(access: Access, base: Session, staged: Session) -> SaveResult:
    rewrite = _Rewrite(access, base, staged, "commits only one staged.consume_archive_request(...)")
    rewrite.require_no_archive()
    rewrite.require(not rewrite.edits, "edits a message")
    rewrite.require(len(rewrite.marks) == 1, "does not consume exactly one request")
    rewrite.require_successful_requests()
    return rewrite.commit()
