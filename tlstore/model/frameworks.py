"""Which repository calls may change the transcript of a session that a framework keeps.

An adapter marks each session that it writes with its framework's name. A framework whose history is a plain list of
items, as the OpenAI Agents SDK's is, needs no mark. The rules are here so that they hold with no framework installed.
"""

from enum import Enum
from typing import NamedTuple

from tlstore.errors import Unsupported
from tlstore.model.header import Header


class Action(Enum):
    """What a repository call does to a transcript, in the words of an error. Scrub and delete are always allowed."""

    ADD = "add messages to it"  # append, commit_turn, or a save
    ADMIT = "admit input to it (use inbox.pending and inbox.cancel)"
    EDIT = "edit or remove its messages"  # a save, or a staged rewrite
    REWIND = "rewind it"  # rewind or pop
    ARCHIVE = "archive its messages"
    BRANCH = "branch it"  # branch, switch, or a fork from before a message
    FORK = "fork it"


class _Rule(NamedTuple):
    name: str
    allowed: frozenset[Action] = frozenset()
    instead: str = "change it through its adapter"


_RULES = {
    "adk": _Rule(
        "Google ADK",
        frozenset({Action.REWIND, Action.FORK}),
        "use the session service's append_event, or Runner.rewind_async",
    ),
    "claude": _Rule(
        "the Claude Agent SDK",
        frozenset({Action.REWIND, Action.BRANCH}),
        "resume it with the SDK, or use its fork_session_via_store",
    ),
    "langgraph": _Rule(
        "LangGraph",
        frozenset({Action.ADD, Action.EDIT, Action.REWIND}),
        "use graph.update_state, or the saver's copy_thread",
    ),
    "pydantic-ai": _Rule(
        "Pydantic AI",
        frozenset({Action.REWIND, Action.BRANCH}),
        "use the conversation store's save or fork",
    ),
}


def name_of(framework: str) -> str:
    return _rule(framework).name


def _rule(framework: str) -> _Rule:
    return _RULES.get(framework) or _Rule(f"the framework {framework!r}")


def require_allowed(header: Header, action: Action) -> None:
    """Raise `Unsupported` if the session's framework could not follow such a change."""
    if header.framework is not None and action not in (rule := _rule(header.framework)).allowed:
        raise Unsupported(
            f"session {header.id!r} belongs to {rule.name}, so the repository cannot {action.value}; {rule.instead}"
        )
