"""An export for people. Users' text is escaped or fenced, so that no viewer takes it for markup."""

import re
from typing import Any

from tlstore.model import dialects
from tlstore.model.display import Part, one_line, parts_of, when
from tlstore.model.redaction import redact_text
from tlstore.storage.engine.connection import decoded

_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
_MARKUP = re.compile(r"[<>&\\`*\[\]#|~$]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=\d)[.)](?= )", re.MULTILINE)
_LABELS = {"reasoning": "Reasoning", "result": "Result", "error": "Error"}


def _escaped(text: str) -> str:
    # Four spaces would start a code block, in which the escapes would show.
    text = re.sub(r"(?m)^[ \t]+", lambda match: "\u00a0" * len(match[0].expandtabs(4)), text)
    return _MARKUP.sub(lambda match: _ENTITIES.get(match[0]) or f"\\{match[0]}", text)


def _label(text: str) -> str:
    return _escaped(one_line(redact_text(text)))


def _block(part: Part) -> str:
    if part.kind in ("text", "note"):
        return re.sub(r"(?<=.)\n(?=.)", "  \n", _escaped(part.text))
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", part.text)), default=0))
    title = f"**Call** {_escaped(part.name)}" if part.kind == "call" else f"**{_LABELS[part.kind]}**"
    return f"{title}\n\n{fence}text\n{part.text}\n{fence}" if part.text else title


def _session(values: dict[str, Any]) -> list[str]:
    facts = {
        "Session": values["id"],
        "Parent": values["parent_id"],
        "Model": values["model"],
        "Started": when(values["created_at"], "%Y-%m-%d %H:%M:%S"),
    }
    listed = "\n".join(f"- {name}: {_label(value)}" for name, value in facts.items() if value)
    return [f"# {_label(values['title'] or values['id'])}", listed]


def _message(values: dict[str, Any]) -> list[str]:
    body = decoded(values["body"], f"message {values['id']!r}")
    marks = [(dialects.role(body) or "item").capitalize(), when(values["created_at"], "%Y-%m-%d %H:%M:%S")]
    marks += [name for name in ("archived", "summary") if values[name]]
    return [f"## {_label(' · '.join(marks))}", *map(_block, parts_of(body))]


def text_of(kind: str, values: dict[str, Any]) -> bytes:
    """The Markdown for one row of a dump. Only sessions and messages have any."""
    blocks = _session(values) if kind == "session" else _message(values) if kind == "message" else []
    return "".join(f"{block}\n\n" for block in blocks).encode()
