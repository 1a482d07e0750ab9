"""Printing a conversation."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import tlstore
from tlstore.cli.terminal import counted, label, styled, wrapped
from tlstore.model.display import Part, parts_of, when
from tlstore.model.header import Header
from tlstore.model.history import Shown
from tlstore.model.message import shared_body
from tlstore.model.redaction import redact
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import messages, sessions, set_aside
from tlstore.transaction.session import SessionTx
from tlstore.transcript import lines, snapshots, viewing

_PAGE = 64
_FOLDED_LINES = 8
_FOLDED_SPEECH_LINES = 60
_FOLDED_WIDTH = 100
_ROLE_STYLES = {"user": "bold green", "assistant": "bold blue", "system": "bold magenta", "developer": "bold magenta"}
_OUTCOMES = {tlstore.TurnOutcome.ERROR: "turn failed", tlstore.TurnOutcome.CANCELLED: "turn cancelled"}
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
        return viewing.shown(session, page, lines.Path(session))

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
        message = shown.message
        if not message.archived:
            self.end_archive()
        elif not self._archived:
            self.rule("archived: no longer sent to the model")
        self._archived += message.archived
        role, parts = message.role, parts_of(shared_body(message), not self._reveal)
        answers = all(part.kind in ("result", "error") for part in parts)
        speaker = "summary" if message.is_summary else role or "item"
        continues = speaker == self._speaker and speaker in ("assistant", "item")
        marks = _marks(shown)
        if self._ids or marks or self._speaker is None or not (answers or continues):
            self._speaker = speaker
            day = when(message.created_at, "%Y-%m-%d")
            stamp = when(message.created_at, "%H:%M:%S" if day == self._day else "%Y-%m-%d %H:%M:%S")
            self._day = day
            details = styled(f"{stamp}  {label(message.id)}" if self._ids else stamp, "dim")
            details += f"  {styled(marks, 'yellow')}" if marks else ""
            print(f"\n{styled(label(speaker), _ROLE_STYLES.get(speaker, 'bold yellow'))}  {details}")
        for part in parts:
            self._part(part, spoken=role in ("user", "assistant"), faint=message.archived)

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
                    self._part(part, spoken=True, faint=False)
        self._waiting = {(id, heading) for id, heading, _ in found}

    def _part(self, part: Part, spoken: bool, faint: bool) -> None:
        if part.kind == "text":
            self._text(part.text, "  ", "dim" if faint else "", _FOLDED_SPEECH_LINES if spoken else _FOLDED_LINES)
        elif part.kind in ("note", "reasoning"):
            if part.kind == "reasoning":
                print(styled("  thinking", "dim italic"))
            self._text(part.text, _GUTTER if part.kind == "reasoning" else "  ", "dim italic", _FOLDED_LINES)
        elif part.kind == "call":
            self._count += 1
            name = self._calls[part.call_id] = f"{part.name} #{self._count}"
            print(styled(f"  → {name}", "cyan"))
            self._text(part.text, _GUTTER, "dim" if faint else "", _FOLDED_LINES)
        else:
            name, failed = self._calls.pop(part.call_id, "result"), part.kind == "error"
            print(styled(f"  ← {name}{' failed' if failed else ''}", "red" if failed else "cyan"))
            self._text(part.text, _GUTTER, "dim", _FOLDED_LINES)

    def _text(self, text: str, indent: str, style: str, most: int) -> None:
        text = text.rstrip()
        # Folding away a line or two would save nothing.
        folded = not self._full and (text.count("\n") > most + 1 or len(text) > (most + 2) * _FOLDED_WIDTH)
        kept = "\n".join(text[: most * _FOLDED_WIDTH].split("\n")[:most]) if folded else text
        for row in wrapped(kept, len(indent)) if kept else ():
            print(f"{styled(indent, 'dim')}{styled(row, style)}" if row else styled(indent.rstrip(), "dim"))
        if folded:
            more = text.count("\n", len(kept))
            rest = counted(more, "more line") if more > 1 else counted(len(text) - len(kept), "more character")
            print(styled(f"{indent}… {rest} (--full shows all)", "dim italic"))


def _speech(text: str) -> dict[str, Any]:
    return {"role": "assistant", "content": text}


def _marks(shown: Shown) -> str:
    marks = [_OUTCOMES[shown.outcome]] if shown.outcome in _OUTCOMES else []
    if shown.alternatives:
        marks.append(f"alternative {shown.alternatives.index(shown.message.id) + 1} of {len(shown.alternatives)}")
    return " · ".join(marks)
