"""Permission postures."""

from collections.abc import Mapping
from typing import Any

from tlstore._fastmerge import same
from tlstore.errors import Conflict, InvalidInput
from tlstore.model.control import GUARDED, PermissionSeed, Posture
from tlstore.model.limits import check_count, check_id
from tlstore.model.session import Session
from tlstore.results import SaveResult
from tlstore.storage.engine.connection import Tx
from tlstore.transaction.access import Handle
from tlstore.transaction.session import SessionTx
from tlstore.transcript.saving import Save

Seed = PermissionSeed | Posture | Mapping[str, Any]


def _stored(session: SessionTx) -> Posture | None:
    stored = session.field(GUARDED, "permission")
    return None if stored is None else Posture(**stored)


def _completed(values: list[Any]) -> list[Any]:
    requested, effective, *rest = values
    return [requested, effective or requested, *rest]


def _record(session: SessionTx, values: list[Any]) -> Posture:
    earlier = _stored(session)
    posture = Posture._make([*_completed(values), 1 if earlier is None else earlier.revision + 1, session.tx.now])
    session.set_field(GUARDED, "permission", posture._asdict())
    return posture


class Permissions(Handle):
    """Each session's permission posture. No ordinary save changes it."""

    def _checked(self, seed: Seed) -> list[Any]:
        """A seed's four values. A revision or time in it is ignored: only the store allocates those."""
        given = seed._asdict() if isinstance(seed, PermissionSeed | Posture) else seed
        if not isinstance(given, Mapping) or given.keys() - set(Posture._fields):
            raise InvalidInput(f"a seed is a PermissionSeed, or a dict of {', '.join(PermissionSeed._fields)}")
        requested, effective, mapping, revision = (given.get(name) for name in PermissionSeed._fields)
        if revision is not None and type(revision) not in (int, str):
            raise InvalidInput(f"policy_revision must be an integer or a string, not {type(revision).__name__}")
        return [
            check_id(requested, "permission mode"),
            None if effective is None else check_id(effective, "effective mode"),
            self._access.storable(mapping, "executor_mapping"),
            self._access.storable(revision, "policy_revision"),
        ]

    def set_mode(
        self,
        id: str,
        mode: str,
        *,
        effective_mode: str | None = None,
        policy_revision: int | str | None = None,
    ) -> Posture:
        """The host's change of mode. It drops the executor mapping, which was for the old posture."""
        values = _completed(self._checked(PermissionSeed(mode, effective_mode, None, policy_revision)))

        def body(session: SessionTx) -> Posture:
            stored = _stored(session)
            return stored if stored is not None and same(list(stored[:4]), values) else _record(session, values)

        return self._access.write_session(id, body)

    def seed_activation(self, session: Session, seed: Seed) -> SaveResult:
        """Checkpoint the session and replace whatever posture a previous run left, together."""
        values, save = self._checked(seed), Save(self._access, session)

        def body(tx: Tx) -> SaveResult:
            stored = save.begin(tx)
            save.apply()
            _record(stored, values)
            return save.publish()

        return self._access.write(body)

    def record_activation(self, id: str, expected_revision: int | None, seed: Seed) -> Posture:
        """Record a worker's executor mapping for the posture that it was dispatched with.

        `expected_revision` is None if there was no posture. What the seed leaves as None stays as the host set it.
        Raises `Conflict` if the posture has moved, or the seed requests another mode.
        """
        values = self._checked(seed)
        expected = 0 if expected_revision is None else check_count(expected_revision, "expected_revision")

        def body(session: SessionTx) -> Posture:
            stored = _stored(session)
            if expected != (0 if stored is None else stored.revision):
                raise Conflict(f"the posture of session {id!r} has moved from revision {expected}; load it again")
            if stored is None:
                return _record(session, values)
            if stored.requested_mode != values[0]:
                raise Conflict(f"session {id!r} requests mode {stored.requested_mode!r}, not {values[0]!r}")
            return _record(session, [old if new is None else new for new, old in zip(values, stored, strict=False)])

        return self._access.write_session(id, body)
