"""The fields of a snapshot that only the store changes."""

from collections.abc import Callable
from typing import Any, Generic, NoReturn, Protocol, TypeVar

from tlstore._fastmerge import copy_tree
from tlstore.errors import InvalidInput
from tlstore.model import control
from tlstore.model.control import ARCHIVES, GUARDED
from tlstore.model.merge import State

T = TypeVar("T")


class Snapshot(Protocol):
    _base: State


class Stored(Generic[T]):
    """A field that is read from the base, and whose assignment names the call to use instead."""

    def __init__(self, read: Callable[[State], T] | None = None, changed_by: str = "the store") -> None:
        self._read, self._changed_by = read, changed_by

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, session: Snapshot, owner: type | None = None) -> T:
        if session is None:
            return self
        if self._read is not None:
            return self._read(session._base)
        value: T = getattr(session._base.header, self._name)
        return value

    def __set__(self, session: Snapshot, value: NoReturn) -> None:
        raise InvalidInput(f"session {session._base.header.id!r}: {self._name} is changed only by {self._changed_by}")


def guarded(key: str, kind: Callable[..., Any] | None = None, default: Any = None) -> Callable[[State], Any]:
    def read(state: State) -> Any:
        stored = copy_tree(state.fields.get(GUARDED, {}).get(key, default))
        return stored if stored is None or kind is None else kind(**stored)

    return read


def questions(state: State) -> list[control.Question]:
    stored = state.fields.get(control.QUESTIONS, {})
    return [control.question_of(state.header.id, copy_tree(each)) for each in stored.values()]


def archives(state: State) -> list[control.ArchiveEvent]:
    return [control.ArchiveEvent(**stored) for stored in state.fields.get(ARCHIVES, {}).values()]
