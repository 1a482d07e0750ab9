"""Permission postures."""

from collections.abc import Mapping
from typing import Any

from tlstore._fastmerge import same
from tlstore.errors import Conflict, InvalidInput
from tlstore.model.control import GUARDED, POSTURE_SOURCE, PermissionSeed, Posture
from tlstore.model.limits import check_count, check_id
from tlstore.model.session import Session
from tlstore.results import SaveResult
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import fields
from tlstore.transaction.access import Handle
from tlstore.transaction.session import SessionTx
from tlstore.transcript.saving import Save

Seed = PermissionSeed | Posture | Mapping[str, Any]

# The source of a posture's modes is the host, or else the epoch of the run that seeded them: 0 with no lease.
_HOST = -1


def _stored(session: SessionTx) -> Posture | None:
    stored = session.field(GUARDED, "permission")
    return None if stored is None else Posture(**stored)


def _with_effective_mode(seed: PermissionSeed) -> PermissionSeed:
    return seed._replace(effective_mode=seed.effective_mode or seed.requested_mode)


def _seed_of(posture: Posture) -> PermissionSeed:
    return PermissionSeed._make(posture[: len(PermissionSeed._fields)])


def _record(session: SessionTx, seed: PermissionSeed) -> Posture:
    earlier = _stored(session)
    revision = 1 if earlier is None else earlier.revision + 1
    posture = Posture._make([*_with_effective_mode(seed), revision, session.tx.now])
    session.set_field(GUARDED, "permission", posture._asdict())
    return posture


def _set_source(session: SessionTx, source: int) -> None:
    if session.field(POSTURE_SOURCE, "") != source:
        session.touch()
        fields.put(session.tx, session.header, POSTURE_SOURCE, "", source)


def _seed(session: SessionTx, seed: PermissionSeed) -> Posture:
    _set_source(session, 0 if session.lease is None else session.header.epoch)
    return _record(session, seed)


def _record_mapping(session: SessionTx, stored: Posture, seed: PermissionSeed) -> Posture:
    """Change the executor mapping alone. Whatever else the seed gives must be what is stored."""
    for name, old, new in zip(PermissionSeed._fields, stored, seed, strict=False):
        if name != "executor_mapping" and new is not None and new not in (old, session.access.filtered(old)):
            raise Conflict(
                f"session {session.header.id!r} has {name} {old!r}, not {new!r}, and a worker declares only its "
                "executor mapping; load the posture again, or have the host call repo.permissions.set_mode"
            )
    return _record(session, _seed_of(stored)._replace(executor_mapping=seed.executor_mapping))


class Permissions(Handle):
    """Each session's permission posture. No ordinary save changes it."""

    def _checked(self, seed: Seed) -> PermissionSeed:
        """A revision or time in the seed is ignored: only the store allocates those."""
        given = seed._asdict() if isinstance(seed, PermissionSeed | Posture) else seed
        if not isinstance(given, Mapping) or given.keys() - set(Posture._fields):
            raise InvalidInput(f"a seed is a PermissionSeed, or a dict of {', '.join(PermissionSeed._fields)}")
        requested, effective, mapping, revision = (given.get(name) for name in PermissionSeed._fields)
        if revision is not None and type(revision) not in (int, str):
            raise InvalidInput(f"policy_revision must be an integer or a string, not {type(revision).__name__}")
        return PermissionSeed(
            check_id(requested, "permission mode"),
            None if effective is None else check_id(effective, "effective mode"),
            self._access.storable(mapping, "executor_mapping"),
            self._access.storable(revision, "policy_revision"),
        )

    def set_mode(
        self,
        id: str,
        mode: str,
        *,
        effective_mode: str | None = None,
        policy_revision: int | str | None = None,
    ) -> Posture:
        """The host's change of mode. It drops the executor mapping, which was for the old posture.

        Raises `Conflict` through the session's own run.
        """
        checked = _with_effective_mode(self._checked(PermissionSeed(mode, effective_mode, None, policy_revision)))

        def body(session: SessionTx) -> Posture:
            if session.lease is not None:
                raise Conflict(f"a run cannot set the mode of its own session {id!r}; use repo.permissions.set_mode")
            stored = _stored(session)
            _set_source(session, _HOST)
            if stored is not None and same(list(_seed_of(stored)), list(checked)):
                return stored
            return _record(session, checked)

        return self._access.write_session(id, body)

    def seed_activation(self, session: Session, seed: Seed) -> SaveResult:
        """Checkpoint the session and replace whatever posture a previous run left, together.

        Through the session's run it changes only the executor mapping of a posture that the host set, or that this
        run has seeded, and raises `Conflict` for other modes. Raises `SessionBusy` where a transcript write would.
        """
        checked, save = self._checked(seed), Save(self._access, session)

        def body(tx: Tx) -> SaveResult:
            stored = save.begin(tx)
            stored.check_lease()
            save.apply()
            posture = None if stored.lease is None else _stored(stored)
            if posture is not None and stored.field(POSTURE_SOURCE, "") in (_HOST, stored.header.epoch):
                _record_mapping(stored, posture, checked)
            else:
                _seed(stored, checked)
            return save.publish()

        return self._access.write(body)

    def record_activation(self, id: str, expected_revision: int | None, seed: Seed) -> Posture:
        """Record a worker's executor mapping for the posture that it was dispatched with.

        `expected_revision` is None if there was no posture. What the seed leaves as None stays as the host set it.
        Raises `Conflict` if the posture has moved, or the seed gives another mode or policy revision, and
        `SessionBusy` where a transcript write would.
        """
        checked = self._checked(seed)
        expected = 0 if expected_revision is None else check_count(expected_revision, "expected_revision")

        def body(session: SessionTx) -> Posture:
            session.check_lease()
            stored = _stored(session)
            if expected != (0 if stored is None else stored.revision):
                raise Conflict(f"the posture of session {id!r} has moved from revision {expected}; load it again")
            if stored is None:
                return _seed(session, checked)
            mapping = stored.executor_mapping if checked.executor_mapping is None else checked.executor_mapping
            return _record_mapping(session, stored, checked._replace(executor_mapping=mapping))

        return self._access.write_session(id, body)
