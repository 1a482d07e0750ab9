"""Telling frameworks' SQLite files apart. One file can hold the tables of several."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from tlstore.errors import InvalidInput, Unsupported
from tlstore.storage.foreign import adk_file, langgraph_file, openai_file
from tlstore.storage.foreign.source import opened
from tlstore.transfer.job import Job
from tlstore.transfer.scanning import parse

OTHER_SESSION = "the store has another session with this id; delete that one, or import into another store"
DIVERGED = "the store's copy has changed since it was imported, and was kept; delete that copy to import this one"

# By name, since a reader may need a framework that is not installed.
_READERS = {"openai_agents": openai_file.recognises, "langgraph": langgraph_file.recognises, "adk": adk_file.recognises}


def json_object(raw: bytes, what: str) -> dict[str, Any]:
    if not isinstance(value := parse(raw), dict):
        raise InvalidInput(f"{what} is not a JSON object")
    return value


def read(job: Job, advance: Callable[[int], object]) -> None:
    """Import the database at `job.path`. Raises `Unsupported` if it is no framework's."""
    job.flush()
    with opened(job.path) as source:
        names = [name for name, recognises in _READERS.items() if recognises(source)]
        if not names:
            raise Unsupported("this SQLite database has no sessions of the OpenAI Agents SDK, LangGraph or Google ADK")
        for name in names:
            try:
                import_module(f"{__package__}.{name}").read(job, source, advance)
            except (ImportError, InvalidInput) as error:
                job.leave_out(None, error)
