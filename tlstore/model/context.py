"""What the model gets: a repaired history, within a number of messages or tokens, in the dialect asked for."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from operator import attrgetter
from typing import Any, NamedTuple

from tlstore._fastmerge import bodies, copy_tree
from tlstore.errors import InvalidInput, Unsupported
from tlstore.model.dialects import views
from tlstore.model.dialects.base import as_json, replaced
from tlstore.model.dialects.parsing import parse
from tlstore.model.limits import check_count
from tlstore.model.message import Body, Message, Target, TokenCounter
from tlstore.model.repair import repair
from tlstore.model.repair.whole_request import with_unique_ids

# How far past the user's messages at the start to look for the provider's compaction.
_LONGEST_HEAD = 256
_LEADING = ("instruction", "compaction")
# Each recount of a budget renders all that is chosen so far, so a bound keeps the time linear.
_MOST_RECOUNTS = 8


class Request(NamedTuple):
    """The arguments of `read_messages`."""

    limit: int | None = None
    repair: bool = True
    max_tokens: int | None = None
    count_tokens: TokenCounter | None = None
    dialect: Target | None = None

    def check(self) -> None:
        if self.limit is not None:
            check_count(self.limit, "limit")
        if self.max_tokens is not None:
            check_count(self.max_tokens, "max_tokens")
            if not self.repair:
                raise InvalidInput("max_tokens bounds the repaired history, so it cannot go with repair=False")
        if self.count_tokens is not None and (self.max_tokens is None or not callable(self.count_tokens)):
            raise InvalidInput("count_tokens must be a function of one message, and needs max_tokens")
        if self.dialect not in (None, "chat"):
            raise InvalidInput(f'dialect must be "chat" or None, not {self.dialect!r:.40}')


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    if isinstance(value, dict):
        return {_without_surrogates(key): _without_surrogates(item) for key, item in value.items()}
    return [_without_surrogates(item) for item in value] if isinstance(value, list) else value


def repaired(messages: list[Message], held: Collection[str]) -> list[Body]:
    """The active messages as a provider accepts them. The bodies are private: copy them for a caller."""
    return repair(bodies(messages, _without_surrogates), held)


def converted(history: list[Body], request: Request, held: Collection[str], session_id: str) -> list[Body]:
    if request.dialect is None:
        return history
    from tlstore.model.dialects.conversion import LONGEST_CALL_ID, Conversion

    try:
        conversion = Conversion(history, held)
    except Unsupported as error:
        raise Unsupported(f"session {session_id!r}: {error}") from None
    # Chat has no call that may stay open, or be answered late.
    history = repair(conversion.messages, conversion.held) if request.repair else conversion.messages
    ids = conversion.call_ids
    if len(set(ids)) < len(ids) or max(map(len, ids), default=0) > LONGEST_CALL_ID:
        return with_unique_ids(history, LONGEST_CALL_ID)
    return history


def _head(oldest_first: Iterable[Message]) -> list[Message]:
    """The leading instructions and summaries, the provider's own included."""
    head, passed = [], 0
    for message in oldest_first:
        parsed = parse(message._body)
        if not passed and (message._summary or parsed.role in ("system", "developer")):
            head.append(message)
        elif parsed.of("compaction") or parsed.of("instruction"):
            # The calls beside it have their results further on, outside the window.
            others = {id(block.node): None for block in parsed.blocks if block.kind not in _LEADING}
            alone = Message(parsed.with_message(replaced(parsed.message, others))) if others else None
            head.append(message if alone is None else message._with(content=alone))
        elif (
            parsed.dialect.compacts_after_prompts
            and parsed.role not in ("assistant", "tool")
            and passed < _LONGEST_HEAD
        ):
            passed += 1
        else:
            break
    return head


def _recent(newest_first: Iterable[Message], limit: int | None) -> Iterator[Message]:
    """The last `limit` messages, widened back to a real user message."""
    for count, message in enumerate(newest_first if limit != 0 else (), 1):
        yield message
        if limit is not None and count >= limit and views.is_user_turn(message._body):
            return


def _after(head: list[Message], tail: list[Message]) -> list[Message]:
    if head and tail and head[-1].position >= tail[0].position:
        return sorted({message.position: message for message in head + tail}.values(), key=attrgetter("position"))
    return head + tail


def window(newest_first: Iterable[Message], oldest_first: Iterable[Message], limit: int) -> list[Message]:
    """The last `limit` messages, widened back to a real user message, after the leading instructions."""
    return _after(_head(oldest_first), list(_recent(newest_first, limit))[::-1])


def estimate_tokens(body: Body) -> int:
    """A third of the text's bytes, plus 4 for the message and 1,600 for each attachment."""
    parsed, texts = parse(body), []
    for block in parsed.blocks:
        if block.kind == "result":
            texts.append(parsed.dialect.result(block).text)
            if isinstance(block.value, list):
                media = (item.node for item in parsed.dialect.output_blocks(block) if item.kind == "media")
                texts += map(parsed.dialect.document_text, media)
        elif block.kind == "media":
            texts.append(parsed.dialect.document_text(block.node))
        elif block.kind == "unknown":
            texts.append(as_json(block.node))
        elif block.kind in ("text", "call", *_LEADING) and block.value is not None:
            texts += [block.name, block.value if isinstance(block.value, str) else as_json(block.value)]
        elif block.kind in ("hosted_call", "hosted_result", "other"):
            texts += [block.name, views.readable(block.value)]
    size = len("".join((views.reasoning_in(parsed), *texts)).encode(errors="replace"))
    return -(-size // 3) + 4 + 1600 * len(views.media_in(parsed))


class _Step(NamedTuple):
    """A person's message, or one response with its results. A budget keeps or drops it whole."""

    messages: list[Message]
    is_prompt: bool


def _steps(newest_first: Iterable[Message]) -> Iterator[_Step]:
    pending: list[Message] = []
    responded = False
    for message in newest_first:
        parsed = parse(message._body)
        is_prompt = views.is_prompt(parsed)
        if pending and (is_prompt or (responded and parsed.of("result"))):
            yield _Step(pending[::-1], False)
            pending, responded = [], False
        if is_prompt:
            yield _Step([message], True)
        else:
            pending.append(message)
            responded |= parsed.role == "assistant"
    if pending:
        yield _Step(pending[::-1], False)


class _Budget:
    def __init__(self, request: Request, held: Collection[str], session_id: str, head: list[Message]) -> None:
        self._request, self._held, self._session_id, self._head = request, held, session_id, head
        self._max = request.max_tokens or 0
        self._counts: dict[int, tuple[Body, int]] = {}  # holding a body keeps its id() from being reused

    def _count(self, history: list[Body]) -> int:
        counter = self._request.count_tokens
        for body in history:
            if id(body) not in self._counts:
                count = estimate_tokens(body) if counter is None else counter(copy_tree(body))
                if isinstance(count, bool) or not isinstance(count, int | float) or not count >= 0:
                    raise InvalidInput(f"count_tokens must return a number that is not negative, not {count!r:.40}")
                self._counts[id(body)] = body, count
        return sum(self._counts[id(body)][1] for body in history)

    def _cost(self, messages: list[Message]) -> int:
        history = repaired(messages, self._held)
        # What cannot be converted is an error only if it is chosen.
        with suppress(Unsupported):
            history = converted(history, self._request, self._held, self._session_id)
        return self._count(history)

    def _render(self, newest_first: list[_Step]) -> list[Body]:
        tail = [message for step in reversed(newest_first) for message in step.messages]
        return converted(repaired(_after(self._head, tail), self._held), self._request, self._held, self._session_id)

    def _largest(self, choices: Sequence[int], choose: Callable[[int], list[_Step]]) -> list[Body] | None:
        """The first choice that fits. Steps were costed apart, and a result may cost more once it has its call."""
        if choices and self._count(history := self._render(choose(choices[0]))) <= self._max:
            return history
        at = bisect_left(choices, True, key=lambda choice: self._count(self._render(choose(choice))) <= self._max)
        return self._render(choose(choices[at])) if at < len(choices) else None

    def fill(self, newest_first: Iterable[Message]) -> list[Body]:
        left, recounts = self._max - self._cost(self._head), 0
        head = {message.position: message for message in self._head}
        source, steps, ends = _steps(newest_first), list[_Step](), list[int]()
        for step in source:
            steps.append(step)
            left -= self._cost(step.messages)
            if counted := [head[message.position] for message in step.messages if message.position in head]:
                left += self._cost(counted)
            if left < 0 and recounts < _MOST_RECOUNTS and parse(step.messages[0]._body).dialect.alternates_roles:
                # Messages that repair joins cost less together than they did apart.
                recounts += 1
                with suppress(Unsupported):
                    left = self._max - self._count(self._render(steps))
            if left < 0:
                break
            if step.is_prompt:
                ends.append(len(steps))
        else:
            ends.append(len(steps))
        if (history := self._largest(ends[::-1], lambda end: steps[:end])) is not None:
            return history
        return self._part_of_last_exchange(chain(steps, source), len(steps))

    def _part_of_last_exchange(self, newest_first: Iterable[_Step], most: int) -> list[Body]:
        """Its prompt, its first step, and as many of the `most` newest as fit."""
        newest, oldest = list[_Step](), deque[_Step](maxlen=2)
        head = {message.position: message._body for message in self._head}
        for step in newest_first:
            if messages := [message for message in step.messages if head.get(message.position) != message._body]:
                if len(oldest) == 2 and len(newest) < most:
                    newest.append(oldest[0])
                oldest.append(step._replace(messages=messages))
            if step.is_prompt:
                break
        if len(oldest) == 2 and not oldest[1].is_prompt:  # an archive has taken the prompt
            newest.append(oldest.popleft())
        choices = range(min(len(newest), most), 0, -1) or [0]
        if (history := self._largest(choices, lambda count: [*newest[:count], *oldest])) is not None:
            return history
        needed = self._count(self._render([*newest[:1], *oldest]))
        error = InvalidInput(
            f"session {self._session_id!r} needs {needed:,} tokens for its instructions, the last message and that "
            f"message's first and newest calls, but max_tokens is {self._max:,}; raise it, or archive or shorten them"
        )
        error.needed = needed
        raise error


def within_budget(
    newest_first: Iterable[Message],
    oldest_first: Iterable[Message],
    request: Request,
    held: Collection[str],
    session_id: str,
) -> list[Body]:
    """The leading instructions and summary, then the newest whole exchanges that fit in `request.max_tokens`."""
    return _Budget(request, held, session_id, _head(oldest_first)).fill(_recent(newest_first, request.limit))


def of_snapshot(messages: list[Message], request: Request, held: Collection[str], session_id: str) -> list[Body]:
    request.check()

    def active(indexes: Iterable[int]) -> Iterator[Message]:
        # Unsaved messages have no position yet.
        return (messages[index]._with(position=index) for index in indexes if not messages[index]._archived)

    newest_first, oldest_first = active(range(len(messages) - 1, -1, -1)), active(range(len(messages)))
    if request.max_tokens is not None:
        return within_budget(newest_first, oldest_first, request, held, session_id)
    chosen = messages
    if request.limit is not None and request.repair:
        chosen = window(newest_first, oldest_first, request.limit)
    elif request.limit is not None:
        chosen = list(islice(newest_first, request.limit))[::-1]
    return converted(repaired(chosen, held) if request.repair else bodies(chosen), request, held, session_id)
