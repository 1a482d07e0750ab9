"""Task lists."""

from typing import Any

from tlstore._fastmerge import same
from tlstore.errors import Conflict, InvalidInput
from tlstore.model.codec import encode, freeze
from tlstore.model.control import GUARDED, Fields
from tlstore.model.header import Header
from tlstore.model.limits import check_count, check_id
from tlstore.model.session import Session
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields, sessions
from tlstore.transaction.access import Access

# Marks the base of a snapshot whose tasks were set in memory.
_STAGED = "staged-tasks"


def _version(tx: Tx, header: Header) -> int:
    return int(fields.get(tx, header, GUARDED, "task_version", 0))


def _holds(tx: Tx, header: Header, version: int, tasks: list[Any]) -> bool:
    return _version(tx, header) == version and same(fields.get(tx, header, GUARDED, "tasks", []), tasks)


def _store(tx: Tx, header: Header, raw: bytes, version: int) -> None:
    sessions.touch_control(tx, header)
    fields.put_encoded(tx, header, GUARDED, "tasks", raw)
    fields.put(tx, header, GUARDED, "task_version", version)


def as_list(tasks: object, what: str) -> list[Any]:
    if not isinstance(tasks, list | tuple):
        raise InvalidInput(f"{what} must be a list, not {type(tasks).__name__}")
    checked: list[Any] = freeze(tasks, what)
    return checked


def _does_not_rise(id: str, stored: int, version: int) -> Conflict:
    return Conflict(f"session {id!r} has task version {stored}, so {version} does not rise; load it again")


def set_in_memory(session: Session, tasks: list[Any], version: int) -> None:
    """`Tasks.set` on a snapshot that a custom persister is about to store."""
    tasks = as_list(tasks, "tasks")
    if check_count(version, "version") > session.task_version:
        base = session._base
        guarded = base.fields.get(GUARDED, {}) | {"tasks": tasks, "task_version": version}
        session._base = base._replace(fields=base.fields | {GUARDED: guarded, _STAGED: {}})
    elif version != session.task_version or not same(session.tasks, tasks):
        raise _does_not_rise(session.id, session.task_version, version)


def store_staged(access: Access, tx: Tx, header: Header, base: Fields) -> None:
    """Store what `set_in_memory` set, for a custom persister that hands its snapshots to a repository."""
    if _STAGED in base and (version := base[GUARDED]["task_version"]) > _version(tx, header):
        _store(tx, header, encode(access.filtered(base[GUARDED]["tasks"]), "tasks"), version)


class Tasks:
    """Each session's task list: a JSON list and a version, which start as `[]` and 0."""

    def __init__(self, access: Access) -> None:
        self._access = access

    def _checked(self, tasks: object, what: str) -> list[Any]:
        return self._access.filtered(as_list(tasks, what))

    def set(self, id: str, tasks: list[Any], version: int) -> None:
        """Replace the list. Raises `Conflict` unless the version rises, or this repeats the stored pair."""
        tasks = self._checked(tasks, "tasks")
        raw = encode(tasks, "tasks")

        def body(tx: Tx) -> None:
            header = sessions.get(tx, id)
            if version > (stored := _version(tx, header)):
                _store(tx, header, raw, version)
            elif not _holds(tx, header, version, tasks):
                raise _does_not_rise(id, stored, version)

        check_id(id)
        check_count(version, "version")
        self._access.write(body)

    def compare_and_set(
        self,
        id: str,
        expected_version: int,
        expected: list[Any],
        tasks: list[Any],
        version: int,
        *,
        shared_id: str | None = None,
    ) -> bool:
        """Replace the list if its version and contents are the expected ones, and return whether it did.

        With `shared_id` both sessions must match, and both change or neither. Raises `NotFound`.
        """
        ids = dict.fromkeys([check_id(id), id if shared_id is None else check_id(shared_id)])
        check_count(version, "version", check_count(expected_version, "expected_version") + 1)
        expected, raw = self._checked(expected, "expected"), encode(self._checked(tasks, "tasks"), "tasks")

        def body(tx: Tx) -> bool:
            headers = [sessions.get(tx, each) for each in ids]
            if not all(_holds(tx, header, expected_version, expected) for header in headers):
                return False
            for header in headers:
                _store(tx, header, raw, version)
            return True

        return self._access.write(body)
