"""What a store leaves out of the messages that it writes."""

from typing import TYPE_CHECKING, Any, NamedTuple

from tlstore.errors import InvalidInput

if TYPE_CHECKING:
    from tlstore.model.dialects.parsing import Parsed

OMITTED_OUTPUT = "[tool output not stored]"


class PersistencePolicy(NamedTuple):
    """Filters applied before anything reaches the disk. The default stores every message exactly.

    `redact_secrets` masks credentials, though never inside signed or encrypted reasoning. Without
    `keep_reasoning`, reasoning is left out. Without `keep_tool_output`, each result becomes a short
    placeholder, so that calls stay paired. Either of those two refuses a message that tlstore does not understand.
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


def filter_message(
    body: dict[str, Any], policy: PersistencePolicy | None, path: str = "message", *, may_be_data: bool = False
) -> dict[str, Any] | None:
    """What `policy` lets through: the same object if that is everything, None if it is nothing.

    Raises `InvalidInput`, naming `path`, if the policy cannot tell what to leave out. With `may_be_data`, a body in no
    dialect is taken not to be a message.
    """
    if policy is None:
        return body
    if not (policy.keep_reasoning and policy.keep_tool_output):
        from tlstore.model.dialects import edits
        from tlstore.model.dialects.parsing import UNKNOWN, parse

        parsed = parse(body)
        if not (may_be_data and parsed.dialect is UNKNOWN):
            _require_understood(parsed, policy, path)
        if not policy.keep_reasoning and parsed.role != "tool":
            for drop in (edits.without_reasoning, edits.without_reasoning_ids):
                if (kept := drop(parsed)) is None:
                    return None
                parsed = parsed if kept is parsed.body else parse(kept)
        body = parsed.body if policy.keep_tool_output else edits.without_tool_output(parsed, OMITTED_OUTPUT)
    if not policy.redact_secrets:
        return body
    from tlstore.model.redaction.trees import redact

    return redact(body)


def _require_understood(parsed: "Parsed", policy: PersistencePolicy, path: str) -> None:
    if policy.keep_tool_output and parsed.role in ("user", "system", "developer", "tool"):
        return  # only a model reasons
    for block in parsed.blocks:
        if block.kind == "unknown":
            setting = "keep_reasoning" if policy.keep_tool_output else "keep_tool_output"
            raise InvalidInput(
                f"{path}: the policy's {setting}=False cannot be applied to {parsed.describe(block)}, which tlstore "
                "does not understand; convert it to a known dialect, or store it without that setting"
            )
