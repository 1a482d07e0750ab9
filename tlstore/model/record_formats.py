"""Finding the adapter that can open a session's records, for a scrub or an import."""

from collections.abc import Callable, Iterable
from functools import cache
from pkgutil import resolve_name
from typing import Protocol

from tlstore.model.policy import PersistencePolicy
from tlstore.model.redaction.masker import Masker

# By name, since the adapter needs a framework that may not be installed.
_BUILT_IN = {
    "lg": "tlstore.adapters.langgraph.record_format:ThreadRecords",
    "pai": "tlstore.adapters.pydantic_ai.records:ConversationRecords",
}
_ENTRY_POINTS = "tlstore.records"


class RecordFormat(Protocol):
    """Opens the records of one session. It never builds a stored object, which could run code that the file names."""

    def filtered(self, space: str, raw: bytes, policy: PersistencePolicy, dropped_messages: bool) -> bytes:
        """The record as it would have been written under a policy. Raises `InvalidInput` if that cannot be."""

    def masked(self, space: str, key: str, raw: bytes, masker: Masker, scan: Callable[[str], Iterable[bytes]]) -> bytes:
        """The record with its text masked. `scan` gives the session's records in a space.

        Raises `ValueError` if the record cannot be opened.
        """


@cache
def format_of(space: str) -> Callable[[], RecordFormat] | None:
    """The class that is registered for the part of a space before its first dot.

    Raises `ImportError` if its framework is missing.
    """
    owner, dot, _ = space.partition(".")
    if not dot:
        return None
    name = _BUILT_IN.get(owner) or _registered().get(owner)
    found: Callable[[], RecordFormat] | None = None if name is None else resolve_name(name)
    return found


@cache
def _registered() -> dict[str, str]:
    from importlib.metadata import entry_points  # slow to import

    return {entry.name: entry.value for entry in entry_points(group=_ENTRY_POINTS)}
