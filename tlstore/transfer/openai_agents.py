"""The database of an OpenAI Agents `SQLiteSession`."""

from collections.abc import Callable
from itertools import groupby

from tlstore.errors import InvalidInput
from tlstore.model.limits import MESSAGE_BYTES
from tlstore.storage import openai_file
from tlstore.transfer.conversation import Conversation, moment
from tlstore.transfer.job import Job
from tlstore.transfer.scanning import parse


def read(job: Job, advance: Callable[[int], object]) -> None:
    """Store each session under its own id, where the adapter for the SDK looks for it."""
    refused = set()
    for id, items in groupby(openai_file.items(job.path), lambda item: item.session_id):
        if id in refused:
            continue
        try:
            conversation = Conversation(job, "openai-agents", id, None, numbered=True)
        except InvalidInput as error:
            job.leave_out(None, error)
            refused.add(id)
            continue
        for item in items:
            at = moment(item.created_at)
            if item.number is None:
                conversation.started_at = at
                continue
            with job.at(item.number):
                if item.data is None:
                    raise InvalidInput(f"the message is larger than the limit of {MESSAGE_BYTES >> 20} MiB")
                advance(len(item.data))
                conversation.add(f"row-{item.number}", parse(item.data), at)
        conversation.finish()
        if conversation.refused:
            refused.add(id)
