"""A transcript as a person sees it."""

from typing import Any

from tlstore._fastmerge import copy_tree
from tlstore.model import ansi
from tlstore.model.attachments import describe
from tlstore.model.dialects import envelopes, notices
from tlstore.model.dialects.base import new_tuple, text_of
from tlstore.model.dialects.parsing import parse
from tlstore.model.dialects.views import is_prompt, media_in, reasoning_in
from tlstore.model.display import placeholder
from tlstore.model.entries import ToolCall, TranscriptEntry, TurnOutcome
from tlstore.model.message import Message
from tlstore.model.redaction import redact, redact_text, split_stream
from tlstore.model.untracked import Untracked

_PREVIEW, _PREVIEW_SOURCE = 160, 4096
# So few characters of an unfinished credential are hardly more than its prefix.
_HARMLESS_TAIL = 8


class Shown(Untracked):
    """A message, and what the session knows of it besides."""

    message: Message
    outcome: TurnOutcome | None
    notes: dict[str, Any]
    alternatives: list[str]


def _masked(text: str) -> str:
    text = redact_text(text)
    return ansi.without_colours(text) if "\x1b" in text else text


def masked_for_display(text: str, partial: bool) -> str:
    if partial:
        settled, tail = split_stream(text)
        text = text if len(tail) <= _HARMLESS_TAIL else settled + "…"
    return _masked(text)


def _entry(
    shown: Shown, role: str | None, text: str, calls: list[ToolCall], call_id: str | None = None, failed: bool = False
) -> TranscriptEntry:
    message = shown.message
    return new_tuple(TranscriptEntry, (
        message.id, message.turn_id, message.created_at, role, text, calls, call_id, failed, message._archived != 0,
        shown.outcome, shown.notes, shown.alternatives, [], "", message._summary != 0, "",
    ))  # fmt: skip


def entries_for(shown: Shown, *, reveal: bool = False) -> list[TranscriptEntry]:
    """An entry for each of a message's results, then one for the rest of it. They share its id."""
    parsed, hide = parse(shown.message._body), str if reveal else _masked
    if shown.notes and not reveal:
        shown = Shown(shown.message, shown.outcome, redact(shown.notes), shown.alternatives)
    if len(blocks := parsed.blocks) == 1 and blocks[0].kind == "text" and (text := hide(blocks[0].value or "")):
        return [_entry(shown, parsed.role, text, [])]
    entries: list[TranscriptEntry] = []
    # `with_media` is the index of the first entry that has any, and -1 stands for the last.
    calls, with_media, has_reasoning = [], None, False
    for block in blocks:
        kind = block.kind
        if kind == "result":
            inner = parsed.dialect.output_blocks(block) if with_media is None else None
            if inner and any(each.kind == "media" for each in inner):
                with_media = len(entries)
            call_id, text, failed = parsed.dialect.result(block)
            entries.append(_entry(shown, "tool", hide(text), [], call_id, failed))
        elif kind == "call":
            arguments = copy_tree(block.value if reveal else redact(block.value))
            calls.append(new_tuple(ToolCall, (block.id or "", block.name, arguments)))
        elif kind == "media" and with_media is None:
            with_media = -1
        elif kind == "reasoning":
            has_reasoning = True
    if len(entries) < len(blocks) or not entries:
        text = text_of(blocks)
        entries.append(_entry(shown, parsed.role, text and hide(text), calls))
    if has_reasoning:
        entries[-1] = entries[-1]._replace(reasoning=hide(reasoning_in(parsed)))
    last = entries[-1]
    if not (last.content or calls or last.reasoning or last.tool_call_id is not None or with_media is not None):
        entries[-1] = last._replace(placeholder=hide(placeholder(parsed, not reveal)))
    if with_media is not None:
        # One entry lists them all, so that an index into its list is also an index into the message's.
        for one in map(describe, media_in(parsed)):
            hidden = one._replace(name=one.name and hide(one.name), url=one.url and hide(one.url))
            entries[with_media].attachments.append(hidden)
    return entries


def preview_of(message: Message) -> str | None:
    """The start of what a person or the assistant wrote, masked and on one line; None for any other message."""
    parsed = parse(body := message._body)
    written = parsed.blocks if parsed.role == "assistant" else []
    if parsed.role == "user" or is_prompt(parsed):
        written = [block for block in parsed.blocks if not notices.is_notice(text_of([block]))]
    text = text_of(written) or envelopes.transcription(body)
    if not text or message._summary or notices.is_marked(body):
        return None
    # Masked before it is cut, since half a credential is no longer recognised.
    words = " ".join(_masked(text[:_PREVIEW_SOURCE]).split())
    if len(text) > _PREVIEW_SOURCE and len(words) < _PREVIEW_SOURCE // 4:
        # Blanks or masks have brought the end of the source, where a credential may be cut, close to the start.
        words = " ".join(_masked(text).split())
    return words[: _PREVIEW - 1] + "…" if len(words) > _PREVIEW else words or None
