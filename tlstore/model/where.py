"""`where`: choosing sessions by their top-level metadata."""

from collections.abc import Callable, Mapping
from typing import Any

from tlstore._fastmerge import same
from tlstore.errors import InvalidInput
from tlstore.model.codec import freeze
from tlstore.model.limits import shown

Scalar = str | int | float | bool | None
Where = Mapping[str, Scalar]

_MOST_KEYS = 100


def check_where(where: object) -> dict[str, Scalar]:
    """A private copy of a caller's conditions. None stands for no condition."""
    if where is None:
        return {}
    if not isinstance(where, Mapping):
        raise InvalidInput(f"where must be a dict of metadata keys and values, not {shown(where)}")
    if len(where) > _MOST_KEYS:
        raise InvalidInput(f"where has {len(where):,} keys, and the limit is {_MOST_KEYS}")
    checked: dict[str, Any] = freeze(dict(where), "where")
    for key, value in checked.items():
        if not isinstance(value, Scalar):
            raise InvalidInput(f"where[{key!r}] must be a string, a number, a boolean or None, not {shown(value)}")
    return checked


def matching_values(stored: Any) -> list[Scalar]:
    """The scalars that match a stored value: itself, or the items of a list."""
    return [value for value in (stored if isinstance(stored, list) else [stored]) if isinstance(value, Scalar)]


def matches(where: Where, stored: Callable[[str], Any]) -> bool:
    """Whether every condition holds, type for type. `stored` gives a metadata key's value, or None if it is absent."""
    return all(any(same(wanted, value) for value in matching_values(stored(key))) for key, wanted in where.items())
