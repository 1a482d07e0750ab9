"""Choosing a page of hits from ranked matches."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tlstore.results import SearchHit

# A session's id and a message's.
Key = tuple[str, str]


class Match(NamedTuple):
    """`at` is a key of the `set_aside` table if `aside`, and otherwise of the transcript."""

    session_id: str
    entry_id: str
    at: int
    aside: bool = False


class Page:
    """It leaves out what earlier pages gave, so paging is exact even if the ranking changes between two pages."""

    def __init__(self, earlier: Sequence[Key], per_session: int | None) -> None:
        self._taken, self._per_session = dict.fromkeys(earlier), per_session
        self._counts = Counter(id for id, _ in earlier) if earlier else Counter[str]()

    def is_full(self, session_id: str) -> bool:
        return self._per_session is not None and self._counts[session_id] >= self._per_session

    def full_sessions(self) -> list[str]:
        return [id for id in self._counts if self.is_full(id)]

    def wants(self, match: Match) -> bool:
        return match[:2] not in self._taken and not self.is_full(match.session_id)

    def take(self, ranked: Iterable[Match]) -> Iterator[Match]:
        for match in ranked:
            if self.wants(match):
                self._taken[match[:2]] = None
                self._counts[match.session_id] += 1
                yield match


def as_cursors(earlier: Sequence[Key], hits: list[SearchHit]) -> list[SearchHit]:
    """Let each hit remember the ones up to it."""
    keys = [*earlier, *(hit[:2] for hit in hits)]
    for count, hit in enumerate(hits, len(earlier) + 1):
        hit._given = keys, count
    return hits


def given_through(cursor: SearchHit) -> list[Key] | None:
    """The hits up to a cursor, or None for one that was rebuilt from its fields."""
    return None if cursor._given is None else cursor._given[0][: cursor._given[1]]
