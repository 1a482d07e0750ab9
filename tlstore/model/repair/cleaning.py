"""The faults that lie within a message or a response: blank text, repeated calls, hosted calls and lone reasoning."""

from collections.abc import Iterable, Iterator

from tlstore.model.dialects.base import Block, Node, omit, replaced
from tlstore.model.dialects.parsing import UNKNOWN, Parsed, parse
from tlstore.model.dialects.views import is_prompt

UNKNOWN_OUTCOME = (
    "The outcome of this tool call is unknown: no result was recorded. It may or may not have taken effect."
)


class Excerpt:
    """Some positions of a history, parsed and cleaned. In `messages`, None stands for one that is left out."""

    def __init__(self, bodies: list[Node], positions: Iterable[int]) -> None:
        self.bodies = bodies
        self.messages: dict[int, Parsed | None] = {}
        self.hosted_spans: list[tuple[int, int]] = []  # from a hosted call to its result
        self._has_hosted = False
        for position in positions:
            # A hosted call may get its result until the next prompt, so nothing before that is skipped.
            is_waiting = False
            while position < len(bodies) and position not in self.messages:
                parsed = self.messages[position] = parse(bodies[position])
                if hosted := [block for block in parsed.blocks if block.id and block.kind.startswith("hosted")]:
                    self._has_hosted = True
                    answered = {block.id for block in hosted if block.kind == "hosted_result"}
                    is_waiting |= any(block.id not in answered for block in hosted)
                self._drop_blanks(position, parsed)
                if not is_waiting or (is_prompt(parsed) and self.messages[position]):
                    break
                position += 1
        self._drop_repeated_calls()
        if self._has_hosted:
            self._pair_hosted()

    def kept(self) -> Iterator[tuple[int, Parsed]]:
        return ((position, parsed) for position, parsed in self.messages.items() if parsed is not None)

    def edit(self, position: int, edits: dict[int, Node | None]) -> None:
        """Replace or remove nodes, by `id()`. A message goes with its last block."""
        parsed = self.messages[position]
        if parsed is None or not edits:
            return
        if edits.get(id(parsed.message), ()) is None:
            self.messages[position] = None
            return
        message = replaced(parsed.message, edits)
        # An empty list of calls is refused.
        message = {key: value for key, value in message.items() if value != [] or parsed.message.get(key) == []}
        is_emptied = all(edits.get(id(block.node), ()) is None for block in parsed.blocks)
        edited = None if is_emptied else parse(parsed.with_message(message))
        self.messages[position] = None if edited is None or edited.is_empty() else edited

    def _drop_blanks(self, position: int, parsed: Parsed) -> None:
        dialect = parsed.dialect
        if parsed.is_empty():
            if not (position and dialect.needs_empty(self.bodies[position - 1], parsed.message)):
                self.messages[position] = None
            return
        message = parsed.message
        if message.get("tool_calls") == [] and message.get("role") == "assistant" and dialect is not UNKNOWN:
            # vLLM and some SDK helpers write an empty list of calls, which OpenAI refuses.
            parsed = self.messages[position] = parse(parsed.with_message(omit(message, "tool_calls")))
        edits: dict[int, Node | None] = {}
        for block in parsed.blocks:
            if block.kind == "text" and block.node is not None and dialect.is_blank(block.value):
                edits[id(block.node)] = None
            elif block.kind == "result" and (node := dialect.without_blank_output(block.node)) is not block.node:
                edits[id(block.node)] = node
        self.edit(position, edits)

    def _drop_repeated_calls(self) -> None:
        """Leave out a call that its response already has, with the same id and arguments."""
        seen: dict[str, tuple[Parsed, Block]] = {}
        for position, parsed in self.kept():
            if position - 1 not in self.messages or (parsed.role != "assistant" and not parsed.is_bookkeeping()):
                seen.clear()
            edits: dict[int, Node | None] = {}
            for block in parsed.blocks:
                if block.kind in ("call", "hosted_call") and block.id and not block.by_name:
                    source, first = seen.setdefault(block.id, (parsed, block))
                    if first.node is not block.node or source is not parsed:
                        if source is not parsed and source.message == parsed.message:
                            edits[id(parsed.message)] = None
                        elif (first.name, first.value) == (block.name, block.value):
                            edits[id(block.node)] = None
            self.edit(position, edits)

    def _pair_hosted(self) -> None:
        """Keep each hosted call and its result within one turn. The last turn's calls may still be running."""
        calls: dict[str, tuple[int, Block, int]] = {}
        superseded: list[tuple[int, Block, int]] = []
        callers, turn = set[str | None](), 0
        for position, parsed in self.kept():
            turn += is_prompt(parsed)
            leaving: dict[int, Node | None] = {}
            for block in parsed.blocks:
                if block.kind in ("call", "result"):
                    callers.add(parsed.dialect.caller(block.node))
                elif block.kind == "hosted_call" and block.id is not None:
                    superseded += [calls[block.id]] if block.id in calls else []
                    calls[block.id] = position, block, turn
                elif block.kind == "hosted_result" and block.id is not None:
                    if block.id not in calls:
                        leaving[id(block.node)] = None
                        continue
                    start, call, its_turn = calls.pop(block.id)
                    self.hosted_spans.append((start, position))
                    if its_turn != turn and self._insert_after(start, call, block.node):
                        leaving[id(block.node)] = None
            self.edit(position, leaving)
        for position, call, its_turn in (*superseded, *calls.values()):
            if (source := self.messages[position]) is None:
                continue
            failure = source.dialect.hosted_result_for(call, UNKNOWN_OUTCOME)
            if failure is None and call.id not in callers:
                self.edit(position, {id(call.node): None})
            elif its_turn == turn:
                self.hosted_spans.append((position, len(self.bodies)))
            elif failure is not None:
                self._insert_after(position, call, failure)

    def _insert_after(self, position: int, block: Block, node: Node) -> bool:
        """Put a node after a block, unless that is a whole message."""
        parsed = self.messages[position]
        if parsed is None or (key := parsed.dialect.results_field) is None:
            return False
        nodes = [new for old in parsed.message[key] for new in ((old, node) if old is block.node else (old,))]
        self.messages[position] = parse(parsed.with_message({**parsed.message, key: nodes}))
        return True

    def drop_lone_reasoning(self) -> None:
        """Leave out reasoning that ends a response, where the provider refuses that."""
        at_end = True
        for position in reversed(self.messages):
            if position + 1 not in self.messages:
                at_end = position + 1 == len(self.bodies)
            if (parsed := self.messages[position]) is None or parsed.is_bookkeeping():
                continue
            if at_end and parsed.dialect.refuses_lone_reasoning and not parsed.of("call"):
                blocks, edits = parsed.blocks.copy(), dict[int, Node | None]()
                while blocks and blocks[-1].kind == "reasoning":
                    edits[id(blocks.pop().node)] = None
                self.edit(position, edits)
            if self.messages[position] is not None:
                at_end = parsed.role in ("user", "tool", "system", "developer")
