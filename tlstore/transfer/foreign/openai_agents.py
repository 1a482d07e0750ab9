"""The database of an OpenAI Agents `SQLiteSession`."""

from collections.abc import Callable, Iterator
from functools import partial

from tlstore.errors import InvalidInput
from tlstore.model.limits import MESSAGE_BYTES
from tlstore.model.message import encode_message
from tlstore.storage.engine.connection import Tx
from tlstore.storage.foreign import openai_file
from tlstore.storage.foreign.openai_file import Rows
from tlstore.storage.foreign.source import Source
from tlstore.storage.tables import messages, sessions
from tlstore.transfer.foreign._fields import moment
from tlstore.transfer.foreign.conversation import Conversation
from tlstore.transfer.foreign.databases import DIVERGED, OTHER_SESSION
from tlstore.transfer.job import Job
from tlstore.transfer.scanning import parse

_ROW = "row-"
_LACKS = "the store's copy has messages that this database lacks, and was kept; delete that copy to import this one"
_TWO_TABLES = "another table of this database has a session with the same id, which was kept"


def read(job: Job, source: Source, advance: Callable[[int], object]) -> None:
    """Store each session under its own id, where the adapter for the SDK looks for it."""
    seen, starts = set[object](), dict(_start_times(job, source))
    other_branches = openai_file.on_other_branches(source)

    def store(rows: Rows) -> None:
        try:
            conversation = Conversation(job, "openai-agents", rows.session_id, None, numbered=True)
        except InvalidInput as error:
            job.leave_out(None, error)
            return
        conversation.started_at = starts.get(rows.session_id)
        if rows.session_id in seen:
            conversation.refuse(_TWO_TABLES)
        else:
            _add(job, source, conversation, rows, other_branches, advance)
            conversation.finish()

    for rows in openai_file.conversations(source):
        store(rows)
        seen.add(rows.session_id)
    for id in starts:
        if id not in seen:
            store(Rows("", id, []))


def _start_times(job: Job, source: Source) -> Iterator[tuple[object, float | None]]:
    """The id and start of each session that has a row of its own. Damage here costs no message."""
    with job.at(None):
        for table, id, rowid in openai_file.sessions(source):
            try:
                yield id, moment(openai_file.created_at(source, table, rowid))
            except InvalidInput as error:
                job.leave_out(rowid, f"this row of {table}, with the start time of session {id!r}: {error}")


def _stored(id: str, names: list[str], tx: Tx) -> tuple[list[str], list[str]]:
    """The ids of the messages that the store's copy would resume with, and those of `names` that it has ever held."""
    if (header := sessions.find(tx, id)) is None:
        return [], []
    active = [message.id for message in messages.scan(tx, header, page=8, active=True)]
    return active, [name for name in names if messages.position_of(tx, header, name) != (None, 0)]


def _add(
    job: Job,
    source: Source,
    conversation: Conversation,
    rows: Rows,
    other_branches: set[tuple[object, ...]],
    advance: Callable[[int], object],
) -> None:
    """Add a session's new rows, if they follow on from the store's copy.

    The SDK deletes rows to pop, clear and compact. What it wrote afterwards does not follow from them.
    """
    names = [f"{_ROW}{rowid}" for rowid in rows.rowids]
    active, held = job.access.read(partial(_stored, conversation.id, names))
    if {name for name in active if name.startswith(_ROW)}.difference(names):
        conversation.refuse(_LACKS)
    unchanged, to_come = active == held, set(held)
    for rowid, name in zip(rows.rowids, names, strict=True):
        if conversation.refused:
            return
        is_new = name not in to_come
        to_come.discard(name)
        with job.at(rowid):
            if (rows.session_id, rowid) in other_branches:
                raise InvalidInput(f"the message is outside the main branch of session {conversation.id!r}")
            created_at, data = openai_file.item(source, rows.table, rowid)
            if data is None:
                raise InvalidInput(f"the message is larger than the limit of {MESSAGE_BYTES >> 20} MiB")
            advance(len(data))
            body = parse(data)
            if not is_new or (unchanged and not to_come):
                conversation.add(name, body, moment(created_at))
            elif encode_message(body, "message", job.access.policy).body is not None:
                conversation.refuse(_gap(rowid) if unchanged else DIVERGED if held else OTHER_SESSION)


def _gap(rowid: int) -> str:
    return f"the store's copy was imported without row {rowid}, and was kept; delete that copy to import this one"
