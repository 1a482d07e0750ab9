from collections.abc import Iterable
from typing import Any, final

PROMPT: int
SPEECH: int
REASONING: int
CALLS: int
MORE_CALLS: int
RESULTS: int
ALL_RESULTS: int
NULL_ONLY: object
TEXT: object
ID: object

@final
class Scanner:
    def __new__(cls, tables: Iterable[Iterable[tuple[int, dict[str, Any]]]], unique: Iterable[int] = ()) -> Scanner: ...
    def scan(self, bodies: list[dict[str, Any]], wanted: int = -1) -> tuple[list[int], list[str], int]: ...
