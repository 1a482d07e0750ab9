from collections.abc import Iterable
from typing import final

@final
class PrefixFinder:
    def __init__(self, groups: Iterable[Iterable[str]]) -> None: ...
    def groups_in(self, text: str) -> list[int]: ...
