"""`RuntimeSessionPersistence`: what an agent loop needs of any store."""

from __future__ import annotations

import abc
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from tlstore._fastmerge import same
from tlstore.control import tasks
from tlstore.control.permissions import Permissions, Seed
from tlstore.control.tasks import Tasks
from tlstore.control.usage import Usage
from tlstore.errors import NotFound, Unsupported
from tlstore.model.control import final_status, is_overdue
from tlstore.model.session import Session
from tlstore.transaction.access import Handle
from tlstore.transcript import saving, snapshots

_LEGACY_QUEUE = "pending_messages"


def _clear_legacy_queue(session: Session, expected: list[Any], matches: Callable[[Any, Any], bool]) -> bool:
    if not matches(session.metadata.get(_LEGACY_QUEUE), expected):
        return False
    del session.metadata[_LEGACY_QUEUE]
    return True


@contextlib.contextmanager
def _runtime_save(session: Session) -> Iterator[None]:
    """Mark the snapshot, so that the port's rule for titles holds even if a persister hands it to `repo.save`."""
    earlier, session._through_port = saving.check_snapshot(session)._through_port, True
    try:
        yield
    finally:
        session._through_port = earlier


def _merge_latest(port: RuntimeSessionPersistence, session: Session) -> None:
    if (latest := port.load_runtime_session(saving.check_snapshot(session).id)) is not None:
        session.merge(latest, keep_stored=True)


def _save_and_mark(port: RuntimeSessionPersistence, session: Session) -> None:
    with _runtime_save(session):
        port.save_runtime_session(session)
    session.mark_saved()


class RuntimeSessionPersistence(abc.ABC):
    """The port between an agent loop and its storage. Only `save_runtime_session` is required.

    The defaults load, merge and save in separate steps, so they are not atomic; `repo.persistence` is. Most need
    `load_runtime_session`. A persister serializes the saves of one session and calls `Session.merge` with what
    it has stored, so that it never overwrites a person's edit.
    """

    @abc.abstractmethod
    def save_runtime_session(self, session: Session) -> None:
        """Store the session, merged with whatever has been stored since it was loaded."""

    def load_runtime_session(self, session_id: str) -> Session | None:
        """The latest snapshot, or None. The default cannot read, and always returns None."""
        return None

    def load_runtime_admission_snapshot(self, session_id: str) -> Session | None:
        """The stored snapshot, or None, past any cache. A persister that has a cache must override the default."""
        return self.load_runtime_session(session_id)

    def checkpoint_runtime_session(self, session: Session) -> None:
        """Store the session without removing any stored message."""
        _merge_latest(self, session)
        _save_and_mark(self, session)

    def save_finalized_runtime_session(self, session: Session) -> None:
        """A run's last checkpoint, which settles the status against the stored questions and child wait."""
        _merge_latest(self, session)
        now, wait = time.time(), session.child_wait
        is_waiting = wait is not None and not is_overdue(wait.deadline, now)
        has_holds = is_waiting or any(question.is_live(now) for question in session.questions)
        session.status = final_status(session.status, has_holds, has_input=False)
        _save_and_mark(self, session)

    def load_runtime_control_plane(self, session_id: str) -> Session | None:
        """What `save_runtime_control_plane` takes. The default is the whole session, as its pair saves it whole."""
        return self.load_runtime_session(session_id)

    def save_runtime_control_plane(self, session: Session) -> None:
        """Store everything but the messages, which callers must not expect it to store. The default stores all."""
        _save_and_mark(self, session)

    def update_task_list_control_plane(self, session_id: str, task_list: list[Any], version: int) -> bool:
        """Change only the task list. Returns False if the session cannot be loaded.

        Raises `Conflict` unless the version rises, or this repeats the stored pair.
        """
        if (session := self.load_runtime_session(session_id)) is None:
            return False
        tasks.set_in_memory(session, task_list, version)
        self.save_runtime_control_plane(session)
        return True

    def seed_runtime_activation(self, session: Session, seed: Seed) -> None:
        """Store the session and replace the posture of any earlier run. The default raises `Unsupported`."""
        raise Unsupported(f"{type(self).__name__} cannot seed a posture; implement seed_runtime_activation")

    def record_permission_posture_activation(
        self, session_id: str, expected_audit_revision: int | None, seed: Seed
    ) -> Session | None:
        """Record an executor mapping if the posture has not moved, and return the session, or None if absent.

        Raises `Conflict` if it has moved. The default raises `Unsupported`.
        """
        raise Unsupported(
            f"{type(self).__name__} cannot compare postures; implement record_permission_posture_activation"
        )

    def clear_legacy_pending_messages(self, session_id: str, expected: list[Any]) -> bool:
        """Remove `metadata["pending_messages"]` if it still equals `expected`, and return whether it did."""
        expected = tasks.as_list(expected, "expected")
        session = self.load_runtime_session(session_id)
        if session is None or not _clear_legacy_queue(session, expected, same):
            return False
        self.save_runtime_session(session)
        return True

    def append_token_usage_record(self, session_id: str, json_line: str) -> None:
        """Add a line to the session's usage log. The default keeps no log."""
        return


class StorePersistence(Handle, RuntimeSessionPersistence):
    """The port over a repository or a run. Each method is one transaction, and none replaces a person's title."""

    def save_runtime_session(self, session: Session) -> None:
        with _runtime_save(session):
            saving.save(self._access, session, strict=False)

    def load_runtime_session(self, session_id: str) -> Session | None:
        return snapshots.load(self._access, session_id)

    def load_runtime_admission_snapshot(self, session_id: str) -> Session | None:
        return snapshots.load(self._access, session_id, use_cache=False)

    def checkpoint_runtime_session(self, session: Session) -> None:
        with _runtime_save(session):
            saving.checkpoint(self._access, session)

    def save_finalized_runtime_session(self, session: Session) -> None:
        with _runtime_save(session):
            saving.finalize(self._access, session)

    def load_runtime_control_plane(self, session_id: str) -> Session | None:
        return snapshots.load(self._access, session_id, messages=False)

    def save_runtime_control_plane(self, session: Session) -> None:
        with _runtime_save(session):
            saving.checkpoint(self._access, session, messages=False)

    def update_task_list_control_plane(self, session_id: str, task_list: list[Any], version: int) -> bool:
        try:
            Tasks(self._access).set(session_id, task_list, version)
        except NotFound:
            return False
        return True

    def seed_runtime_activation(self, session: Session, seed: Seed) -> None:
        with _runtime_save(session):
            Permissions(self._access).seed_activation(session, seed)

    def record_permission_posture_activation(
        self, session_id: str, expected_audit_revision: int | None, seed: Seed
    ) -> Session | None:
        # Loading first leaves only the latest changes to be read under the lock.
        self.load_runtime_session(session_id)
        try:
            with self._access.database.transaction():
                Permissions(self._access).record_activation(session_id, expected_audit_revision, seed)
                return self.load_runtime_session(session_id)
        except NotFound:
            return None

    def clear_legacy_pending_messages(self, session_id: str, expected: list[Any]) -> bool:
        expected = tasks.as_list(expected, "expected")
        with self._access.database.transaction():
            session = self.load_runtime_control_plane(session_id)
            if session is None or not _clear_legacy_queue(session, expected, self._access.matches):
                return False
            self.save_runtime_control_plane(session)
        return True

    def append_token_usage_record(self, session_id: str, json_line: str) -> None:
        Usage(self._access).append(session_id, json_line)
