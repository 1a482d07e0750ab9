"""The rules that some providers set for a request as a whole: call ids are unique, and roles alternate."""

from collections import Counter, deque

from tlstore.model.codec import digest
from tlstore.model.dialects.base import Node, replaced
from tlstore.model.dialects.parsing import parse

# Bedrock takes ids of up to 64 characters.
_LONGEST_NEW_ID = 61


def with_unique_ids(history: list[Node], longest: int | None = None) -> list[Node]:
    """A history in which each later call with an id has a new one, as its results do.

    A new id depends only on the calls before it, so a provider's prompt cache outlives an append. A call that is held
    open keeps the id by which it will be answered. With `longest`, that applies in any dialect that has `with_call_id`,
    and an id of more characters is replaced too.
    """
    messages, uses = list(map(parse, history)), Counter[str]()
    waiting: dict[str, deque[tuple[int, Node, int]]] = {}
    answered: dict[str, int] = {}  # the use that further results belong to
    edits: dict[int, dict[int, Node]] = {}
    for position, parsed in enumerate(messages):
        applies = longest is not None or parsed.dialect.unique_call_ids
        for block in parsed.blocks:
            if not block.id or block.by_name:
                continue
            if block.kind == "call" and parsed.role == "assistant" and applies:
                uses[block.id] += 1
                calls = waiting.setdefault(block.id, deque())
                if calls and calls[0][0] != position and not parsed.dialect.spans_messages:
                    calls.clear()  # An earlier response's, which never got a result.
                calls.append((position, block.node, uses[block.id]))
            elif block.kind == "result" and parsed.role != "assistant" and block.id in waiting:
                pair = [(position, block.node)]
                if waiting[block.id]:
                    at, call, answered[block.id] = waiting[block.id].popleft()
                    pair.append((at, call))
                if applies and ((use := answered[block.id]) > 1 or (longest and len(block.id) > longest)):
                    suffix = f"_{digest([block.id, use]).hex()[:12]}"
                    new_id = block.id[: (longest or _LONGEST_NEW_ID) - len(suffix)] + suffix
                    for at, node in pair:
                        edits.setdefault(at, {})[id(node)] = messages[at].dialect.with_call_id(node, new_id)
    return [
        parsed.with_message(replaced(parsed.message, edits[at])) if at in edits else parsed.body
        for at, parsed in enumerate(messages)
    ]


def with_alternating_roles(history: list[Node]) -> list[Node]:
    """A history with neighbours of one role joined, where their dialect demands it."""
    runs: dict[int, list[Node]] = {}
    roles, start = [body.get("role") for body in history], 0
    for at in range(1, len(history)):
        is_repeat = roles[at] == roles[at - 1] and roles[at] in ("user", "assistant")
        if is_repeat and all(parse(body).dialect.alternates_roles for body in history[at - 1 : at + 1]):
            runs.setdefault(start, [history[start]]).append(history[at])
        else:
            start = at
    joined, done = list[Node](), 0
    for start, run in runs.items():
        joined += [*history[done:start], {**run[0], "content": [node for body in run for node in body["content"]]}]
        done = start + len(run)
    return joined + history[done:]
