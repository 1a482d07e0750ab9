"""New and edited bodies, each valid in its dialect."""

from collections.abc import Iterable

from tlstore.model.dialects import envelopes
from tlstore.model.dialects.base import Node, omit, replaced
from tlstore.model.dialects.parsing import DIALECTS, UNKNOWN, Parsed, parse


def with_error_result(body: Node, call_id: str, reason: str) -> Node:
    """A copy in which the result of `call_id` is an error that gives `reason`."""
    parsed = parse(body)
    nodes = [block.node for block in parsed.of("result") if (block.id or "") == call_id]
    edits = {id(node): parsed.dialect.with_output(node, reason, True) for node in nodes}
    return parsed.with_message(replaced(parsed.message, edits))


def summary_message(text: str, like: Iterable[Node]) -> Node:
    """A user message in the dialect of the bodies in `like`."""
    message, envelope = {"role": "user", "content": text}, {}
    for parsed in map(parse, like):
        if parsed.dialect is not UNKNOWN:
            envelope = parsed.body
            if own := parsed.dialect.user_message(text):
                return envelopes.wrapped_like(envelope, own)
            if parsed.role == "user":
                break
    return envelopes.wrapped_like(envelope, message)


def without_content(body: Node) -> Node:
    """The body minus its content or parts."""
    return omit(body, *(dialect.results_field or "content" for dialect in DIALECTS))


def without_tool_output(parsed: Parsed, placeholder: str) -> Node:
    """The body with `placeholder` for all that tools returned; the same object if that changes nothing."""
    body, dialect, edits = parsed.body, parsed.dialect, {}
    if dialect is UNKNOWN:
        body = envelopes.with_repeated_entries(body, lambda entry: without_tool_output(parse(entry), placeholder))
    for block in parsed.blocks:
        if block.kind == "result":
            edits[id(block.node)] = dialect.with_output(block.node, placeholder, dialect.result(block).is_error)
        elif block.kind == "hosted_result":
            edits[id(block.node)] = dialect.without_hosted_output(block.node, placeholder)
    if edits:
        body = edits.get(id(body)) or parsed.with_message(replaced(parsed.message, edits))
    if parsed.message is not parsed.body:
        body = envelopes.without_output_copy(body)
    return parsed.body if body is parsed.body or body == parsed.body else body


def without_reasoning(parsed: Parsed) -> Node | None:
    """The body without its reasoning: the same object if it has none, None if it has nothing else.

    An envelope always stays, because its framework links to it. So does the signature on a Gemini call or
    answer, which the provider demands back.
    """
    if parsed.dialect is UNKNOWN:
        return envelopes.with_repeated_entries(parsed.body, lambda entry: without_reasoning(parse(entry)))
    if not (thoughts := parsed.of("reasoning")):
        return parsed.body
    edited = parsed.dialect.without_reasoning(parsed.message, thoughts)
    if parsed.message is not parsed.body:
        return parsed.with_message(edited or {})
    return None if edited is None or ("role" in edited and parse(edited).is_empty()) else edited


def without_reasoning_ids(parsed: Parsed) -> Node:
    """The body without the ids by which its provider would ask for reasoning that is gone."""
    edited = parsed.dialect.without_reasoning_ids(parsed.message)
    return parsed.body if edited is parsed.message else parsed.with_message(edited)
