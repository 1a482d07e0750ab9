"""New and edited bodies, each valid in its dialect."""

from collections.abc import Iterable

from tlstore.model.dialects import envelopes
from tlstore.model.dialects.base import Node, omit, replaced
from tlstore.model.dialects.parsing import DIALECTS, parse


def with_error_result(body: Node, call_id: str, reason: str) -> Node:
    """A copy in which the result of `call_id` is an error that gives `reason`."""
    parsed = parse(body)
    nodes = [block.node for block in parsed.of("result") if (block.id or "") == call_id]
    edits = {id(node): parsed.dialect.with_output(node, reason, True) for node in nodes}
    return parsed.with_message(replaced(parsed.message, edits))


def summary_message(text: str, like: Iterable[Node]) -> Node:
    """A user message in the dialect of the bodies in `like`."""
    for parsed in map(parse, like):
        if parsed.message is parsed.body and (message := parsed.dialect.user_message(text)):
            return message
        if parsed.role == "user":
            break
    return {"role": "user", "content": text}


def without_content(body: Node) -> Node:
    """The body minus its content or parts."""
    return omit(body, *(dialect.results_field or "content" for dialect in DIALECTS))


def without_tool_output(body: Node, placeholder: str) -> Node:
    """The body with `placeholder` for all that tools returned; the same object if that changes nothing."""
    parsed = parse(body)
    dialect, edits = parsed.dialect, {}
    for block in parsed.blocks:
        if block.kind == "result":
            edits[id(block.node)] = dialect.with_output(block.node, placeholder, dialect.result(block).is_error)
        elif block.kind == "hosted_result":
            edits[id(block.node)] = dialect.without_hosted_output(block.node, placeholder)
    edited = envelopes.without_output_copy(parsed.with_message(replaced(parsed.message, edits)) if edits else body)
    edited = envelopes.with_repeated_entries(edited, lambda entry: without_tool_output(entry, placeholder))
    return body if edited is body or edited == body else edited


def without_reasoning(body: Node) -> Node | None:
    """The body without its reasoning: the same object if it has none, None if it has nothing else.

    An envelope always stays, because its framework links to it. So does the signature on a Gemini call or
    answer, which the provider demands back.
    """
    parsed = parse(body)
    if not (thoughts := parsed.of("reasoning")):
        return envelopes.with_repeated_entries(body, without_reasoning)
    edited = parsed.dialect.without_reasoning(parsed.message, thoughts)
    if parsed.message is not body:
        return parsed.with_message(edited or {})
    return None if edited is None or (parse(edited).is_empty() and "role" in edited) else edited
