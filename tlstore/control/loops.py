"""Loop controls: commands from a parent to one run of its child."""

import math
from collections.abc import Mapping
from typing import Any, cast

from tlstore.control.inbox import require_room
from tlstore.errors import Conflict, Fenced, InvalidInput, NotFound
from tlstore.model.codec import ERASED_DIGEST, digest, encode, freeze
from tlstore.model.control import GUARDED, Loop
from tlstore.model.limits import check_count, check_id, shown
from tlstore.model.session import Session
from tlstore.results import LoopCommand, LoopOutcome, LoopStatus
from tlstore.scheduling.leases import RUN_ENDED
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import inbox, sessions
from tlstore.storage.tables.inbox import LOOP
from tlstore.transaction.access import Handle
from tlstore.transaction.session import SessionTx
from tlstore.transcript.saving import Save, check_snapshot


def _outcome(item: inbox.Item) -> LoopOutcome:
    settled = {} if item.state == "pending" else item.body()
    loop = Loop(**settled["loop"]) if settled.get("loop") else None
    return LoopOutcome(item.id, cast(LoopStatus, item.state), settled.get("reason"), loop)


def _settle(session: SessionTx, item: inbox.Item, state: LoopStatus, body: Mapping[str, Any]) -> LoopOutcome:
    raw = encode(body)
    inbox.settle(session.tx, session.header, item, state, raw)
    return _outcome(item._replace(state=state, raw=raw))


def _item(session: SessionTx, operation_id: str) -> inbox.Item:
    item = inbox.find(session.tx, session.header, LOOP, check_id(operation_id, "operation id"))
    if item is None:
        raise NotFound(f"session {session.header.id!r} has no loop command {operation_id!r}")
    return item


def _carry_out(session: SessionTx, item: inbox.Item) -> LoopOutcome:
    if item.state != "pending":
        return _outcome(item)
    stored = session.field(GUARDED, "loop")
    result = _decide(stored and Loop(**stored), LoopCommand(**item.body()), session.header.epoch)
    if isinstance(result, str):
        session.update()
        return _settle(session, item, "rejected", {"reason": result})
    session.set_field(GUARDED, "loop", result._asdict())
    return _settle(session, item, "applied", {"loop": result._asdict()})


def _decide(loop: Loop | None, command: LoopCommand, epoch: int) -> Loop | str:
    """The loop after a command, or the reason to reject it."""
    if loop is not None and loop.stopped and (command.action != "start" or loop.epoch == epoch):
        return "the loop has been stopped"
    if command.action == "start":
        if loop is not None and not loop.stopped:
            return "a loop is already running"
        return Loop(command.goal, command.bounds, 1 if loop is None else loop.revision + 1, False, epoch)
    if loop is None:
        return "no loop has been started"
    after = loop._replace(revision=loop.revision + 1, epoch=epoch)
    if command.action == "stop":
        return after._replace(stopped=True)
    if command.expected_revision != loop.revision:
        return f"the loop is at revision {loop.revision}"
    if any(bound > loop.bounds.get(name, math.inf) for name, bound in command.bounds.items()):
        return "an update may only tighten bounds"
    return after._replace(bounds=loop.bounds | command.bounds, goal=loop.goal if command.goal is None else command.goal)


class Loops(Handle):
    """A parent's commands to the bounded loop that its child is running.

    `by` is the parent's id. A command is bound to the lease epoch `epoch`, by default the present one, and is
    rejected if that run ends first. Repeating an operation id returns its outcome so far; reusing it for another
    command raises `Conflict`.
    """

    def start(
        self,
        id: str,
        operation_id: str,
        bounds: dict[str, float],
        *,
        by: str,
        goal: Any = None,
        epoch: int | None = None,
    ) -> LoopOutcome:
        """Ask the run to start a loop. `bounds` are named upper limits, such as `{"iterations": 10}`."""
        if not bounds:
            raise InvalidInput("a loop needs at least one bound")
        return self._send(id, LoopCommand(operation_id, "start", bounds, goal, None), by, epoch)

    def update(
        self,
        id: str,
        operation_id: str,
        expected_revision: int,
        bounds: dict[str, float],
        *,
        by: str,
        goal: Any = None,
        epoch: int | None = None,
    ) -> LoopOutcome:
        """Ask the run to tighten bounds, or change the goal, if the loop is still at the expected revision."""
        check_count(expected_revision, "expected_revision")
        return self._send(id, LoopCommand(operation_id, "update", bounds, goal, expected_revision), by, epoch)

    def stop(self, id: str, operation_id: str, *, by: str, epoch: int | None = None) -> LoopOutcome:
        """Ask the run to stop its loop for good."""
        return self._send(id, LoopCommand(operation_id, "stop", {}, None, None), by, epoch)

    def _send(self, id: str, command: LoopCommand, by: str, epoch: int | None) -> LoopOutcome:
        operation_id = check_id(command.operation_id, "operation id")
        given = freeze(command._asdict(), "command")
        stored = self._access.filtered(given)
        bounds = stored["bounds"]
        if type(bounds) is not dict or not all(type(n) in (int, float) and 0 <= n < math.inf for n in bounds.values()):
            raise InvalidInput("bounds must be a dict of finite numbers, zero or more")
        if epoch is not None:
            check_count(epoch, "epoch")
        fingerprint, raw = digest(stored), encode(stored, "command")

        def body(session: SessionTx) -> LoopOutcome:
            tx, header = session.tx, session.header
            if header.parent_id is None or by != header.parent_id:
                raise Conflict(f"only its parent may steer session {id!r}, and {shown(by)} is not its parent")
            if session.lease is not None:
                raise Conflict(f"only its parent may steer session {id!r}, and this run is the session's own")
            if (item := inbox.find(tx, header, LOOP, operation_id)) is not None:
                if item.digest not in (fingerprint, digest(given), ERASED_DIGEST):
                    raise Conflict(f"operation {operation_id!r} of session {id!r} was another command; use a new id")
                return _outcome(item)
            require_room(tx, header, LOOP)
            item = inbox.add(tx, header, LOOP, operation_id, False, fingerprint, raw)
            if header.run_id is None or epoch not in (None, header.epoch):
                return _settle(session, item, "rejected", RUN_ENDED)
            return _outcome(item)

        return self._access.write_session(id, body)

    def epoch(self, id: str) -> int | None:
        """The epoch of the session's present run, or None. Pass it with a command so that no retry outlives the run."""
        header = self._access.read(lambda tx: sessions.get(tx, check_id(id)))
        return None if header.run_id is None else header.epoch

    def outcome(self, id: str, operation_id: str) -> LoopOutcome:
        """What has become of a command. Raises `NotFound`."""
        return self._access.read_session(id, lambda session: _outcome(_item(session, operation_id)))

    def claim(self, limit: int = 16) -> list[LoopCommand]:
        """The commands waiting for this run, oldest first. They wait until `checkpoint` settles them."""
        if (lease := self._access.lease) is None:
            raise Fenced("only a run claims loop commands; use run.loops.claim()")

        def body(tx: Tx) -> list[LoopCommand]:
            items = inbox.pending(tx, lease.fence.check(tx), LOOP, check_count(limit, "limit"))
            return [LoopCommand(**item.body())._replace(operation_id=item.id) for item in items]

        return self._access.read(body)

    def checkpoint(self, session: Session, command: LoopCommand) -> LoopOutcome:
        """Checkpoint the snapshot, and apply or reject a claimed command, together. `session.loop` follows."""
        if self._access.lease_on(check_snapshot(session)._base.header) is None:
            raise Fenced(f"only the run that owns session {session.id!r} settles its loop commands")
        if not isinstance(command, LoopCommand):
            raise InvalidInput(f"expected a command from claim(), not {type(command).__name__}")
        save = Save(self._access, session)

        def body(tx: Tx) -> LoopOutcome:
            stored = save.begin(tx)
            save.apply()
            outcome = _carry_out(stored, _item(stored, command.operation_id))
            save.publish()
            return outcome

        return self._access.write(body)
