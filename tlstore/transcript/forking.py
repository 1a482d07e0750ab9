"""Copying a session's history to a new session."""

from collections.abc import Generator
from functools import partial

from tlstore.errors import Conflict
from tlstore.model.codec import encode
from tlstore.model.frameworks import Action
from tlstore.model.header import Header
from tlstore.model.limits import check_id
from tlstore.model.message import encode_message, shared_body
from tlstore.model.policy import filter_message
from tlstore.model.session import Session
from tlstore.storage.tables import messages, notes, registry, sessions, set_aside, turns
from tlstore.storage.tables.editor import Editor
from tlstore.storage.tables.registry import UNFILTERED, Fork, Table
from tlstore.storage.tables.shapes import Content
from tlstore.transaction import rewinding, staging
from tlstore.transaction.access import Access
from tlstore.transaction.rewinding import STEP
from tlstore.transaction.session import SessionTx
from tlstore.transaction.staging import Restart, Staged
from tlstore.transcript import branches, snapshots, tree
from tlstore.transcript.lazy_snapshot import LazySession
from tlstore.transcript.tree import Segment

# A fork with more messages than this returns a snapshot that reads them when they are first needed.
_EAGER_MESSAGES = 10_000


def fork(access: Access, id: str, new_id: str, before: str | None) -> Session:
    def snapshot(session: SessionTx) -> Session:
        if session.header.message_count <= _EAGER_MESSAGES:
            return snapshots.snapshot(session)
        return LazySession.of(access, snapshots.snapshot(session, messages=False))

    attempt = partial(staging.build, access, check_id(new_id), partial(_copy, check_id(id), before))
    return access.read_session(staging.with_restarts(access, attempt), snapshot)


def _require_free(staged: Staged) -> None:
    if sessions.find(staged.tx, staged.header.id) is not None:
        raise Conflict(f"session {staged.header.id!r} already exists; fork to a new id")


def _copy(id: str, before: str | None, staged: Staged) -> Generator[None, None, Header]:
    """The fork is of the source as the first step finds it. Later appends to it do not disturb the copy."""
    access, target = staged.access, staged.header
    session = SessionTx.get(access, staged.tx, id)
    session.allow(Action.FORK)
    if before is not None:
        session.allow(Action.BRANCH)
    source = staged.source = session.header.copy()
    _require_free(staged)
    *upper, (last_line, last) = (
        [Segment(None, source.last_position + 1)] if before is None else _path_to(session, before)
    )
    segments = [*upper, Segment(last_line, last - 1)]
    cut = segments[0].through + 1
    events = rewinding.archives_ending_from(staged.tx, source, cut)
    target.last_position, after = source.last_position, 0
    while True:
        through = min(messages.nth_position(staged.tx, source, STEP, after=after) or cut, cut - 1)
        for table in registry.of_sessions():
            if table.fork is not None:
                table.fork(table, Fork(staged.tx, source, target, cut, after, through))
        if (after := through) == cut - 1:
            break
        yield
        _require_unchanged(staged, source)
    if events or access.policy is not None:
        yield from _unarchive_and_filter(staged, events)
    _require_free(staged)
    if upper and _path_to(SessionTx.get(access, staged.tx, id), before or "") != [*upper, (last_line, last)]:
        raise Restart
    title, model = access.filtered([source.title, source.model])
    kept = {name: getattr(source, name) for name in ("title_by_person", "context_epoch", "framework")}
    copy = staged.publish(None, title=title, model=model, **kept).without_lease()
    for line, through in segments[1:]:
        assert line is not None
        _copy_line(SessionTx(access, staged.tx, source), copy, line, through)
    return copy.header.copy()


def _path_to(session: SessionTx, id: str) -> list[Segment]:
    return [*tree.Path(session, id).segments[:-1], tree.locate(session, id)]


def _copy_line(source: SessionTx, copy: SessionTx, line: set_aside.Line, through: int) -> None:
    """Give a fork the start of a line that is set aside, with its notes and the turns that end there."""
    tx, part = source.tx, set_aside.between(source.tx, source.header, line, before=through + 1)
    set_aside.require_sound(tx, source.header, line)
    branches.append_line(copy, part, set_aside.archives(tx, source.header, line, through + 1), whole=False)
    for id, values in notes.get(tx, source.header, [message.id for message in part]).items():
        if messages.has(tx, copy.header, id):
            notes.put(tx, copy.header, id, encode(copy.access.filtered(values)))
    for turn_id in turns.containing(tx, source.header, [(message.id, message.turn_id) for message in part]):
        turn = turns.find(tx, source.header, turn_id)
        if turn is not None and turn.entry_ids and messages.has(tx, copy.header, turn.entry_ids[-1]):
            turns.put(tx, copy.header, turn_id, turn.outcome, copy.header.head, turn.entry_ids, turn.digest)


def _require_unchanged(staged: Staged, source: Header) -> None:
    now = sessions.find(staged.tx, source.id)
    if now is None or (now.sid, now.born, now.context_epoch) != (source.sid, source.born, source.context_epoch):
        raise Restart
    if now.head != source.head and messages.edited_positions(staged.tx, now, source.head, source.last_position):
        raise Restart


def _unarchive_and_filter(staged: Staged, events: list[int]) -> Generator[None, None, None]:
    """Undo the archives whose summaries were left behind, and filter what a looser policy may have stored."""
    policy, target = staged.access.policy, staged.header
    while not rewinding.unarchive_some(Editor(staged.tx, target), events):
        messages.forget_edits(staged.tx, target)
        yield
    after = 0
    while policy is not None and (last := messages.batch_end(staged.tx, target, after)) is not None:
        if after:
            messages.forget_edits(staged.tx, target)
            yield
        editor = Editor(staged.tx, target)
        for message in messages.between(staged.tx, target, after, last + 1):
            if filter_message(shared_body(message), policy) is not shared_body(message):
                editor.replace(message, encode_message(message, f"message {message.id!r}", policy))
        after = last
    messages.forget_edits(staged.tx, target)
    for table in registry.with_rows() if policy is not None else ():
        if table.fork is not None and {*table.contents.values()} - {*UNFILTERED, Content.OWN_JSON}:
            _filter_rows(staged, table)


def _filter_rows(staged: Staged, table: Table) -> None:
    for key, values in table.scan(staged.tx, staged.header.sid):
        old = table.decode(values)
        new = table.filtered(old, staged.access.filtered)
        if changes := {name: value for name, value in new.items() if value is not old[name]}:
            table.rewrite(staged.tx, staged.header, key, table.encode(changes))
