"""The database of an OpenAI Agents `SQLiteSession`."""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import groupby

from tlstore.errors import InvalidInput
from tlstore.model.limits import MESSAGE_BYTES
from tlstore.storage.foreign import openai_file
from tlstore.storage.foreign.source import Source
from tlstore.transfer.foreign import ingest
from tlstore.transfer.foreign.conversation import Conversation, moment
from tlstore.transfer.job import Job
from tlstore.transfer.scanning import parse

_ROW = "row-"
_DIVERGED = "the store's copy has messages that this database lacks, and was kept; delete that copy to import this one"


def read(job: Job, source: Source, advance: Callable[[int], object]) -> None:
    """Store each session under its own id, where the adapter for the SDK looks for it."""
    seen, refused = set[str](), set[str]()
    for id, items in groupby(openai_file.items(source), lambda item: item.session_id):
        if id in refused:
            continue
        try:
            conversation = Conversation(job, "openai-agents", id, None, numbered=True)
        except InvalidInput as error:
            job.leave_out(None, error)
            refused.add(id)
            continue
        _add(job, conversation, items, deque() if id in seen else _imported_rows(job, id), advance)
        conversation.finish()
        seen.add(id)
        if conversation.refused:
            refused.add(id)


def _imported_rows(job: Job, id: str) -> deque[int]:
    numbers = (name.removeprefix(_ROW) for name in ingest.active_ids(job.access, id) if name.startswith(_ROW))
    return deque(sorted(int(number) for number in numbers if number.isdecimal()))


def _add(
    job: Job,
    conversation: Conversation,
    items: Iterable[openai_file.Item],
    expected: deque[int],
    advance: Callable[[int], object],
) -> None:
    """Add a session's rows, unless one of those `expected` from an earlier import has gone.

    The SDK deletes rows to pop, clear and compact. What it wrote afterwards does not follow from them.
    """
    for item in items:
        at = moment(item.created_at)
        if item.number is None:
            conversation.started_at = at
            continue
        if expected and expected[0] < item.number:
            break
        if expected and expected[0] == item.number:
            expected.popleft()
        with job.at(item.number):
            if item.other_branch:
                raise InvalidInput(f"the message is outside the main branch of session {conversation.id!r}")
            if item.data is None:
                raise InvalidInput(f"the message is larger than the limit of {MESSAGE_BYTES >> 20} MiB")
            advance(len(item.data))
            conversation.add(f"{_ROW}{item.number}", parse(item.data), at)
    if expected and not conversation.refused:
        conversation.refuse(_DIVERGED)
