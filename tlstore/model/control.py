"""The values of the control plane."""

from typing import Any, Literal, NamedTuple

from tlstore.model.header import Status

# A session's keyed JSON values, by space and then by key. The trees are private and never mutated.
Fields = dict[str, dict[str, Any]]

METADATA = "metadata"
GUARDED = "guarded"  # tasks, task_version, permission, child_wait, loop, outcome
QUESTIONS = "questions"
ARCHIVES = "archives"
CONSUMED = "consumed"
SNAPSHOT_SPACES = (METADATA, GUARDED, QUESTIONS, ARCHIVES, CONSUMED)
CLOSED_QUESTIONS = "closed-questions"  # kept to recognise a retry; no snapshot holds them
REUSED_QUESTIONS = "reused-questions"  # the number of the latest question that was asked under an id
WAIT_CURSOR = "wait-cursor"  # a hint: where the last search for an unfinished child stopped
POSTURE_SOURCE = "posture-source"  # who chose the modes; no snapshot holds it
IMPORTED = "imported"  # the source of an imported session as it was last read; no snapshot holds it
STAGED_TASKS = "staged-tasks"  # never stored: marks the base of a snapshot whose tasks were set in memory

WaitPolicy = Literal["all", "any", "first_error"]
ChildStatus = Literal["completed", "error", "cancelled"]


class PermissionSeed(NamedTuple):
    """The posture that a run declares. The effective mode defaults to the requested one."""

    requested_mode: str
    effective_mode: str | None = None
    executor_mapping: Any = None
    policy_revision: int | str | None = None


class Posture(NamedTuple):
    """A session's permissions, with the revision and time that the store gave them."""

    requested_mode: str
    effective_mode: str
    executor_mapping: Any
    policy_revision: int | str | None
    revision: int
    recorded_at: float


class Question(NamedTuple):
    """A question or approval. `position` is where the transcript ended when it was asked."""

    id: str
    payload: Any
    call_id: str | None
    to_parent: bool
    deadline: float | None
    position: int
    state: Literal["pending", "answered", "claimed"] = "pending"
    answer: Any = None
    answered_by: str | None = None
    answered_at: float | None = None
    session_id: str = ""

    def _stored(self) -> dict[str, Any]:
        """As a store or a session's document holds it. Both already say whose it is."""
        return {name: value for name, value in self._asdict().items() if name != "session_id"}

    def is_live(self, now: float) -> bool:
        """Whether its answer can still be claimed."""
        return self.state == "answered" or (self.state == "pending" and not is_overdue(self.deadline, now))


class ChildWait(NamedTuple):
    """A parent's wait for its children. `position` is where the transcript ended when it began."""

    child_ids: list[str]
    policy: WaitPolicy
    deadline: float | None
    call_id: str | None
    position: int


class Loop(NamedTuple):
    """The state of a bounded loop. `epoch` is that of the run that last changed it."""

    goal: Any
    bounds: dict[str, int | float]
    revision: int
    stopped: bool
    epoch: int


class ArchiveEvent(NamedTuple):
    """One archive: its number, the last message that it covers, and its summary."""

    number: int
    through: str
    summary_id: str | None
    created_at: float


def is_overdue(deadline: float | None, now: float) -> bool:
    return deadline is not None and deadline <= now


def question_of(session_id: str, stored: dict[str, Any]) -> Question:
    return Question(**stored)._replace(session_id=session_id)


def questions_in(fields: Fields) -> list[Question]:
    return [Question(**stored) for stored in fields.get(QUESTIONS, {}).values()]


def wait_in(fields: Fields) -> ChildWait | None:
    stored = fields.get(GUARDED, {}).get("child_wait")
    return None if stored is None else ChildWait(**stored)


def final_status(status: Status, has_holds: bool, has_input: bool) -> Status:
    """The status that a run leaves, given whether a question or wait remains, and whether waking input is unread."""
    if status == "running":
        status = "suspended" if has_holds else "completed"
    return "idle" if (status == "suspended" and not has_holds) or (status == "completed" and has_input) else status


def held_calls(fields: Fields, now: float) -> frozenset[str]:
    """The tool calls whose result a question or a child wait is still going to supply."""
    calls = [question.call_id for question in questions_in(fields) if question.is_live(now)]
    if (wait := wait_in(fields)) is not None and not is_overdue(wait.deadline, now):
        calls.append(wait.call_id)
    return frozenset(call for call in calls if call is not None)
