"""Printing a conversation."""

import json
import sys
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import tlstore
from tlstore.cli.terminal import counted, in_style, label, styled, wants_colour, wrapped
from tlstore.model.dialects.parsing import parse
from tlstore.model.display import Part, parts_in, parts_of, when
from tlstore.model.header import Header
from tlstore.model.history import Shown
from tlstore.model.message import shared_body
from tlstore.model.redaction import redact
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import messages, sessions, set_aside
from tlstore.transaction.session import SessionTx
from tlstore.transcript import snapshots, tree, viewing

_PAGE = 128
_FOLDED_LINES = 8
_FOLDED_SPEECH_LINES = 60
_FOLDED_WIDTH = 100
_ROLE_STYLES = {"user": "bold green", "assistant": "bold blue", "system": "bold magenta", "developer": "bold magenta"}
_OUTCOMES = {tlstore.TurnOutcome.ERROR: "turn failed", tlstore.TurnOutcome.CANCELLED: "turn cancelled"}
_SUCCESS = tlstore.TurnOutcome.SUCCESS
_ANSWERS = "result", "error"
_GUTTER = "  │ "


class Tail:
    """A place in one lifetime of a session. It holds nothing open between pages."""

    def __init__(self, repo: tlstore.SessionRepository, id: str, last: int | None) -> None:
        self._access = repo._access
        self.header = snapshots.lifetime(repo._access, id, False)
        self.position = 0
        if last is not None and last < self.header.message_count:
            self.position = self._access.read(partial(self._before_last, last))

    def _before_last(self, last: int, tx: Tx) -> int:
        newest_first = enumerate(messages.scan(tx, sessions.get_lifetime(tx, self.header), reverse=True))
        return next((message.position for index, message in newest_first if index == last), 0)

    def _page(self, session: SessionTx) -> list[Shown]:
        self.header = session.header.copy()
        page = messages.between(session.tx, self.header, self.position, limit=_PAGE)
        return viewing.shown(session, page, tree.Path(session))

    def lines_set_aside(self) -> int:
        return self._access.read_session(self.header, lambda session: len(set_aside.lines(session.tx, session.header)))

    def empty_failures(self) -> dict[str, tlstore.TurnOutcome]:
        return self._access.read_session(self.header, viewing.empty_failures)

    def unread(self) -> Iterator[Shown]:
        while page := self._access.read_session(self.header, self._page):
            self.position = page[-1].message.position
            yield from page


class Printer:
    """Prints messages in order. A call and its result carry the same name and number."""

    def __init__(self, *, full: bool = False, reveal: bool = False, ids: bool = False) -> None:
        self._full, self._reveal, self._ids = full, reveal, ids
        self._style = in_style if wants_colour() else _unstyled
        self._wraps = sys.stdout.isatty()  # A pipe gets whole lines, for grep.
        self._calls: dict[str, str] = {}
        self._count = 0
        self._speaker: str | None = None
        self._day = ""
        self._archived = 0
        self._waiting: set[tuple[str, str]] = set()
        self._failures: set[str] = set()

    def heading(self, header: Header, lines_set_aside: int) -> None:
        print(styled(label(header.title or header.id), "bold"))
        facts = [
            header.id if header.title else None,
            counted(header.message_count, "message"),
            header.archived_count and f"{header.archived_count:,} archived",
            lines_set_aside and f"{counted(lines_set_aside, 'line')} set aside",
            header.model,
            header.status != "idle" and header.status,
            header.pinned and "pinned",
            header.parent_id and f"child of {header.parent_id}",
        ]
        print(styled(" · ".join(label(fact) for fact in facts if fact), "dim"))

    def rule(self, text: str) -> None:
        print("\n" + styled(f"── {text} ──", "yellow"))
        self._speaker = None

    def end_archive(self) -> None:
        if self._archived:
            self.rule(f"end of {counted(self._archived, 'archived message')}")
        self._archived = 0

    def message(self, shown: Shown) -> None:
        message, archived = shown.message, shown.message.archived
        if self._archived and not archived:
            self.end_archive()
        elif archived and not self._archived:
            self.rule("archived: no longer sent to the model")
        self._archived += archived
        parsed = parse(shared_body(message))
        parts, speaker = parts_in(parsed, not self._reveal), "summary" if message.is_summary else parsed.role or "item"
        answers = parts[0].kind in _ANSWERS and (len(parts) == 1 or all(part.kind in _ANSWERS for part in parts))
        continues = speaker == self._speaker and speaker in ("assistant", "item")
        marks, texts = _marks(shown), []
        if self._ids or marks or self._speaker is None or not (answers or continues):
            self._speaker = speaker
            texts.append(self._byline(message, speaker, marks))
        for part in parts:
            texts.append(self._part(part, parsed.role in ("user", "assistant"), archived))
        sys.stdout.write("".join(texts))

    def _byline(self, message: tlstore.Message, speaker: str, marks: str) -> str:
        day, _, clock = (stamp := _stamp(message.created_at // 1)).partition(" ")
        stamp, self._day = clock if clock and day == self._day else stamp, day
        details = self._style(f"{stamp}  {label(message.id)}" if self._ids else stamp, "dim")
        details += f"  {self._style(marks, 'yellow')}" if marks else ""
        name = speaker if speaker in _ROLE_STYLES else label(speaker)
        return f"\n{self._style(name, _ROLE_STYLES.get(speaker, 'bold yellow'))}  {details}\n"

    def empty_failures(self, failures: dict[str, tlstore.TurnOutcome]) -> None:
        """The failed turns that have no message to carry the mark. Each is printed once."""
        for id, outcome in failures.items():
            if id not in self._failures:
                self._failures.add(id)
                self.rule(f"{_OUTCOMES[outcome]} and stored no message: {label(id)}")

    def unfinished(
        self, drafts: dict[str, str], questions: list[tlstore.Question], inputs: list[tlstore.PendingInput]
    ) -> None:
        """What is not in the transcript yet. Each thing is printed once."""
        found: list[tuple[str, str, dict[str, Any]]] = [
            (id, f"draft of turn {label(id)}", _speech(text)) for id, text in drafts.items()
        ]
        for question in (one for one in questions if one.state == "pending"):
            payload = question.payload if self._reveal else redact(question.payload)
            text = payload if isinstance(payload, str) else json.dumps(payload, ensure_ascii=False)
            found.append((question.id, f"waiting for an answer to {label(question.id)}", _speech(text)))
        found += [(one.message.id, "unread input", shared_body(one.message)) for one in inputs]
        for id, heading, body in found:
            if (id, heading) not in self._waiting:
                self.rule(heading)
                for part in parts_of(body, not self._reveal):
                    print(self._part(part, spoken=True, faint=False), end="")
        self._waiting = {(id, heading) for id, heading, _ in found}

    def _part(self, part: Part, spoken: bool, faint: bool) -> str:
        """This and the next two return whole lines."""
        kind, text = part.kind, part.text
        if kind == "text":
            return self._text(text, "  ", "dim" if faint else "", _FOLDED_SPEECH_LINES if spoken else _FOLDED_LINES)
        if kind == "note":
            return self._text(text, "  ", "dim italic", _FOLDED_LINES)
        if kind == "reasoning":
            title, style = self._style("  thinking", "dim italic"), "dim italic"
        elif kind == "call":
            self._count += 1
            name = self._calls[part.call_id] = f"{part.name} #{self._count}"
            title, style = self._style(f"  → {name}", "cyan"), "dim" if faint else ""
        else:
            name, failed = self._calls.pop(part.call_id, "result"), kind == "error"
            title, style = self._style(f"  ← {name}{' failed' if failed else ''}", "red" if failed else "cyan"), "dim"
        return f"{title}\n{self._text(text, _GUTTER, style, _FOLDED_LINES)}"

    def _text(self, text: str, indent: str, style: str, most: int) -> str:
        text = text.rstrip()
        # Folding away a line or two would save nothing.
        folded = not self._full and (len(text) > (most + 2) * _FOLDED_WIDTH or text.count("\n") > most + 1)
        kept = "\n".join(text[: most * _FOLDED_WIDTH].split("\n")[:most]) if folded else text
        printed = self._rows(kept, indent, style) if kept else ""
        if folded:
            more = text.count("\n", len(kept))
            rest = counted(more, "more line") if more > 1 else counted(len(text) - len(kept), "more character")
            printed += self._style(f"{indent}… {rest} (--full shows all)", "dim italic") + "\n"
        return printed

    def _rows(self, text: str, indent: str, style: str) -> str:
        if not self._wraps:
            if text[0] != "\n" != text[-1] and "\n\n" not in text:
                return indent + text.replace("\n", f"\n{indent}") + "\n"
            return "".join([f"{indent}{row}\n" if row else f"{indent.rstrip()}\n" for row in text.split("\n")])
        margin, blank = self._style(indent, "dim"), self._style(indent.rstrip(), "dim")
        rows = wrapped(text, len(indent))
        return "".join([f"{margin}{self._style(row, style)}\n" if row else f"{blank}\n" for row in rows])


def _unstyled(text: str, _: str) -> str:
    return text


@lru_cache(1)  # Neighbouring messages often share a second.
def _stamp(seconds: float) -> str:
    return when(seconds, "%Y-%m-%d %H:%M:%S")


def _speech(text: str) -> dict[str, Any]:
    return {"role": "assistant", "content": text}


def _marks(shown: Shown) -> str:
    if not shown.alternatives and (shown.outcome is None or shown.outcome is _SUCCESS):
        return ""
    marks = [_OUTCOMES[shown.outcome]] if shown.outcome in _OUTCOMES else []
    if shown.alternatives:
        marks.append(f"alternative {shown.alternatives.index(shown.message.id) + 1} of {len(shown.alternatives)}")
    return " · ".join(marks)
