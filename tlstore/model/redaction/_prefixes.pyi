from collections.abc import Iterable
from typing import final

@final
class PrefixFinder:
    def __init__(self, prefixes: Iterable[str]) -> None: ...
    def find(self, text: str, start: int) -> tuple[int, list[int]] | None: ...
