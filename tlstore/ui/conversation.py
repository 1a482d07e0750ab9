"""A conversation's screen: which messages a page has, and how they are arranged."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, groupby
from operator import attrgetter
from typing import NamedTuple

from starlette.responses import Response

import tlstore
from tlstore.ui import content
from tlstore.ui.pages import Query, render

# Messages on a page, on one that has grown while it was open, and in one read. Only a read is held whole in memory.
_PAGE, _GROWN_PAGE, _STEP = 60, 200, 12
# The characters shown of what a person or the assistant wrote, and of any other text.
_SPEECH, _OUTPUT = 20_000, 4000


class Text(NamedTuple):
    """The start of one of a message's `content.texts`."""

    start: str
    length: int
    entry_id: str
    number: int


@dataclass
class Call:
    id: str
    name: str
    arguments: Text
    result: "Item | None" = None


@dataclass
class Item:
    """An entry whose long texts are cut. It is `first` if it is the first of its message."""

    entry: tlstore.TranscriptEntry
    first: bool
    reasoning: Text
    content: Text
    calls: list[Call]
    speaker: str = field(init=False)

    def __post_init__(self) -> None:
        role = self.entry.role
        self.speaker = "summary" if self.entry.is_summary else "assistant" if role == "tool" else role or "record"


def _items(entries: list[tlstore.TranscriptEntry]) -> list[Item]:
    """The entries of one message."""
    items, numbers = list[Item](), count()
    for entry in entries:
        most = _OUTPUT if entry.role == "tool" else _SPEECH
        reasoning, said, *arguments = (
            Text(text[: most if place < 2 else _OUTPUT], len(text), entry.entry_id, next(numbers))
            for place, text in enumerate(content.texts(entry))
        )
        calls = [Call(call.id, call.name, text) for call, text in zip(entry.tool_calls, arguments, strict=True)]
        emptied = entry._replace(content="", reasoning="", tool_calls=[], placeholder=entry.placeholder[:1])
        items.append(Item(emptied, not items, reasoning, said, calls))
    return items


def _messages(entries: list[tlstore.TranscriptEntry]) -> list[list[Item]]:
    return [_items(list(group)) for _, group in groupby(entries, attrgetter("entry_id"))]


def _walk(chat: tlstore.DurableSession, line: str | None, cursor: str | None, reverse: bool) -> Iterator[list[Item]]:
    """The messages beyond a cursor, nearest first."""
    while entries := chat.transcript(cursor, _STEP, reverse=reverse, line=line):
        cursor, found = entries[-1].entry_id, _messages(entries[::-1] if reverse else entries)
        del entries
        yield from reversed(found) if reverse else found
        if len(found) < _STEP:
            return


def _take(
    walk: Iterator[list[Item]], size: int, reverse: bool, through: str | None = None
) -> tuple[list[list[Item]], bool]:
    """At least `size` messages, then on `through` one, and so that no result is parted from its call."""
    taken: list[list[Item]] = []
    for message in walk:
        is_cut = bool(taken) and (taken[-1] if reverse else message)[0].entry.role == "tool"
        if len(taken) >= (_GROWN_PAGE if through or is_cut else size):
            return taken, True
        taken.append(message)
        through = None if through == message[0].entry.entry_id else through
    return taken, False


def _read(chat: tlstore.DurableSession, query: Query, line: str | None) -> tuple[list[Item], bool, bool]:
    """A page, and whether there are earlier and later messages."""
    around, before, after = query.get("around"), query.get("before"), query.get("after")
    if around is not None:
        above, earlier = _take(_walk(chat, line, around, True), _PAGE // 2, True)
        below, later = _take(_walk(chat, line, around, False), _PAGE // 2, False)
        page = [*above[::-1], *_messages(chat.transcript(around=around, line=line, limit=1)), *below]
    elif after is not None or query.get("start"):
        (page, later), earlier = _take(_walk(chat, line, after, False), _PAGE, False), after is not None
    else:
        above, earlier = _take(_walk(chat, line, before, True), _PAGE, True, query.get("keep"))
        page, later = above[::-1], before is not None
    return [item for message in page for item in message], earlier, later


def _paired(items: list[Item]) -> list[Item]:
    """The items, less each result that is now with its call. Providers reuse call ids, so the latest calls count."""
    rest, unanswered = [], dict[str | None, deque[Call]]()
    for item in items:
        entry = item.entry
        # A result that has alternatives needs a place for its switcher.
        if entry.role == "tool" and not entry.alternatives and (calls := unanswered.get(entry.tool_call_id)):
            calls.popleft().result = item
            continue
        rest.append(item)
        made = defaultdict[str | None, deque[Call]](deque)
        for call in item.calls:
            made[call.id].append(call)
        unanswered |= made
    return rest


def _is_set_aside(chat: tlstore.DurableSession, line: str) -> bool:
    ends = ([entry.entry_id for entry in chat.transcript(limit=1, reverse=True, line=id)][:1] for id in (line, None))
    return next(ends) != next(ends)


def screen(query: Query) -> Response:
    repo, chat, line = query.repo, query.chat(), query.get("line") or query.get("around")
    session = chat.summary()
    try:
        items, earlier, later = _read(chat, query, line)
    except tlstore.NotFound:
        if chat.summary().head == session.head:
            raise
        items, earlier, later = _read(chat, query, line)  # It branched between two reads.
    aside = line is not None and _is_set_aside(chat, line)
    at_end = not (later or aside)
    questions = [one for one in repo.questions.pending(chat.id) if one.state == "pending" and one.is_live(time.time())]
    return render(
        query,
        "conversation",
        session=session,
        has_children=bool(repo.list(parent_id=chat.id, limit=1)),
        branches=chat.branches(),
        runs=[(archived, list(run)) for archived, run in groupby(_paired(items), attrgetter("entry.archived"))],
        first=items[0].entry.entry_id if items else None,
        last=items[-1].entry.entry_id if items else None,
        earlier=earlier,
        later=later,
        aside=aside,
        line=line if aside else None,
        at_end=at_end,
        failures=list(chat.empty_failures().items()) if at_end else [],
        drafts=[(id, _draft(text)) for id, text in chat.drafts().items()] if at_end else [],
        questions=questions if at_end else [],
        held={one.call_id for one in questions},
        inputs=repo.inbox.pending(chat.id) if at_end else [],
        elements=content.ELEMENTS,
        revision=session.revision,
    )


def _draft(text: str) -> str:
    text = tlstore.mask(text, partial=True)
    return text if len(text) <= _SPEECH else "… " + text[-_SPEECH:]
