"""Task lists."""

from typing import Any

from tlstore._fastmerge import same
from tlstore.errors import Conflict, InvalidInput
from tlstore.model.codec import encode, freeze
from tlstore.model.control import GUARDED, STAGED_TASKS
from tlstore.model.limits import check_count, check_id
from tlstore.model.session import Session
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields
from tlstore.transaction.access import Handle
from tlstore.transaction.session import SessionTx


def _version(session: SessionTx) -> int:
    return int(session.field(GUARDED, "task_version", 0))


def _matches(session: SessionTx, version: int, tasks: list[Any]) -> bool:
    return _version(session) == version and session.access.matches(session.field(GUARDED, "tasks", []), tasks)


def _store(session: SessionTx, raw: bytes, version: int) -> None:
    session.set_field(GUARDED, "task_version", version)
    fields.put_encoded(session.tx, session.header, GUARDED, "tasks", raw)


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
        session._base = base._replace(fields=base.fields | {GUARDED: guarded, STAGED_TASKS: {}})
    elif version != session.task_version or not same(session.tasks, tasks):
        raise _does_not_rise(session.id, session.task_version, version)


class Tasks(Handle):
    """Each session's task list: a JSON list and a version, which start as `[]` and 0."""

    def set(self, id: str, tasks: list[Any], version: int) -> None:
        """Replace the list. Raises `Conflict` unless the version rises, or this repeats the stored pair."""
        tasks = as_list(tasks, "tasks")
        raw = encode(self._access.filtered(tasks), "tasks")

        def body(session: SessionTx) -> None:
            if version > (stored := _version(session)):
                _store(session, raw, version)
            elif not _matches(session, version, tasks):
                raise _does_not_rise(id, stored, version)

        check_count(version, "version")
        return self._access.write_session(id, body)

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
        expected, raw = as_list(expected, "expected"), encode(self._access.filtered(as_list(tasks, "tasks")), "tasks")

        def body(tx: Tx) -> bool:
            both = [SessionTx.get(self._access, tx, each) for each in ids]
            if not all(_matches(session, expected_version, expected) for session in both):
                return False
            for session in both:
                _store(session, raw, version)
            return True

        return self._access.write(body)
