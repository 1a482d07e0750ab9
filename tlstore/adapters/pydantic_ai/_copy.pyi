from typing import TypeVar

_T = TypeVar("_T")

def copy_objects(value: _T) -> _T: ...
