from collections.abc import Callable
from typing import Generic, TypeAlias, TypeVar, overload

from typing_extensions import disjoint_base

_T = TypeVar("_T")
_U = TypeVar("_U")
_Plan: TypeAlias = Callable[[], tuple[Callable[[], _T], Callable[[], None], Callable[[], None]]]

def complete(step: Callable[[], object]) -> None: ...
def combined(errors: list[BaseException]) -> BaseException: ...

@disjoint_base
class Block(Generic[_T]):
    @overload
    def __init__(self, plan: _Plan[_T], check: None = None) -> None: ...
    @overload
    def __init__(self, plan: _Plan[_U], check: Callable[[_U], _T]) -> None: ...
    def __enter__(self) -> _T: ...
    def __exit__(self, kind: object, error: object, traceback: object) -> None: ...
