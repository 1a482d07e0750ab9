"""What a store leaves out of the messages that it writes."""

from typing import Any, NamedTuple

from tlstore.errors import InvalidInput
from tlstore.model import dialects
from tlstore.model.redaction import redact

OMITTED_OUTPUT = "[tool output not stored]"


class PersistencePolicy(NamedTuple):
    """Filters applied before anything reaches the disk. The default stores every message exactly.

    `redact_secrets` masks credentials, though never inside signed or encrypted reasoning. Without
    `keep_reasoning`, reasoning is left out. Without `keep_tool_output`, each result becomes a short
    placeholder, so that calls stay paired.
    """

    redact_secrets: bool = False
    keep_reasoning: bool = True
    keep_tool_output: bool = True


_EXACT = PersistencePolicy()


def tighten(a: PersistencePolicy | None, b: PersistencePolicy | None) -> PersistencePolicy | None:
    """The stricter of each setting, or None if that filters nothing.

    Raises InvalidInput for anything but None or a PersistencePolicy of booleans.
    """
    if a is None and b is None:
        return None
    a, b = _checked(a), _checked(b)
    strictest = PersistencePolicy(
        a.redact_secrets or b.redact_secrets,
        a.keep_reasoning and b.keep_reasoning,
        a.keep_tool_output and b.keep_tool_output,
    )
    return None if strictest == _EXACT else strictest


def _checked(policy: object) -> PersistencePolicy:
    if policy is None:
        return _EXACT
    if not isinstance(policy, PersistencePolicy):
        raise InvalidInput(f"policy must be a tlstore.PersistencePolicy or None, not {type(policy).__name__}")
    for name, setting in zip(policy._fields, policy, strict=True):
        if not isinstance(setting, bool):
            raise InvalidInput(f"policy.{name} must be True or False, not {type(setting).__name__}")
    return policy


def filter_message(body: dict[str, Any], policy: PersistencePolicy | None) -> dict[str, Any] | None:
    """What `policy` lets through: the same object if that is everything, None if it is nothing."""
    if policy is None:
        return body
    if not policy.keep_reasoning:
        kept = dialects.without_reasoning(body)
        if kept is None:
            return None
        body = kept
    if not policy.keep_tool_output:
        body = dialects.without_tool_output(body, OMITTED_OUTPUT)
    return redact(body) if policy.redact_secrets else body
