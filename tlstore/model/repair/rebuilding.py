"""Putting a group's results where the provider wants them."""

from tlstore.model.dialects import envelopes
from tlstore.model.dialects.base import Block, Node, is_json, replaced
from tlstore.model.dialects.parsing import Parsed
from tlstore.model.repair.cleaning import UNKNOWN_OUTCOME
from tlstore.model.repair.pairing import Call, Group, Pairing


def changes(pairing: Pairing, held: list[Call]) -> dict[int, list[Node]]:
    """What replaces each body that does not stay as it is."""
    excerpt = pairing.excerpt
    missing = {
        call: None
        for group in pairing.groups
        for call in group.calls
        if not (call.is_answered or call.block.open_ended or call in held)
    }
    for call in missing:
        call.group.broken = True
        if isinstance(call.block.value, str) and not is_json(call.block.value):  # cut off in its arguments
            excerpt.edit(
                call.position, {id(call.block.node): call.group.first.dialect.with_empty_arguments(call.block.node)}
            )
    for group in pairing.groups:
        if (dialect := group.first.dialect).results_together:
            own = [at for at in group.result_bodies if (parsed := excerpt.messages[at]) and parsed.dialect is dialect]
            group.broken |= 1 < len(own) != len(group.call_bodies)
    found = {
        position: [] if parsed is None else [parsed.body]
        for position, parsed in excerpt.messages.items()
        if parsed is None or parsed.body is not excerpt.bodies[position]
    }
    rests: dict[int, tuple[Parsed, Node | None]] = {}
    for position, (home, results) in pairing.answers.items():
        if (home is None or home.broken) and (parsed := excerpt.messages[position]):
            rests[position] = _, rest = parsed, _without(parsed, results)
            found[position] = [] if rest is None else [parsed.with_message(rest)]
    for group in pairing.groups:
        if group.broken and group.result_bodies:
            found[group.result_bodies[0]] = _results(group, missing, *rests[group.result_bodies[0]])
        elif group.broken:
            last = group.call_bodies[-1]
            found[last] = found.get(last, [excerpt.bodies[last]]) + _results(group, missing, None, None)
    return found


def _without(parsed: Parsed, results: list[Block]) -> Node | None:
    """A message without these results, unless it holds nothing else."""
    if len(results) == len(parsed.blocks):
        return None
    return replaced(parsed.message, {id(block.node): None for block in results})


def _results(group: Group, missing: dict[Call, None], carrier: Parsed | None, rest: Node | None) -> list[Node]:
    """A group's results in the order of its calls. The first message that had any keeps the `rest` of its content."""
    calls, dialect = group.calls, group.first.dialect
    by_name = [call.result[1].name for call in calls if call.result and call.result[1].id != call.block.id]
    if by_name and ("" in by_name or len({call.block.name for call in calls}) < len(calls)):
        calls = sorted(calls, key=lambda call: call.turn)  # another order could pair them otherwise
    bodies: list[Node] = []
    lists: dict[type, tuple[Parsed, list[Node]]] = {}
    for call in calls:
        if call.result:
            source, node = call.result[0], call.result[1].node
        elif call in missing:
            source, node = group.first, dialect.with_output(dialect.result_for(call.block), UNKNOWN_OUTCOME, True)
        else:
            continue
        if source.dialect.results_field is not None:
            lists.setdefault(type(source.dialect), (source, []))[1].append(node)
        else:
            bodies.append(source.body if call.result else envelopes.wrapped_like(source.body, node))
    carried = lists.pop(type(carrier.dialect), None) if carrier else None
    for source, nodes in lists.values():
        bodies.append(envelopes.wrapped_like(source.body, source.dialect.results_message(nodes)))
    if carrier and carried and (key := carrier.dialect.results_field):
        bodies.append(carrier.with_message({**carrier.message, key: carried[1] + (rest[key] if rest else [])}))
    return bodies
