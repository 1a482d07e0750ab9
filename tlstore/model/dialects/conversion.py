"""A history in any dialect as OpenAI chat messages."""

import json
from collections import Counter
from collections.abc import Collection

from tlstore.errors import Unsupported
from tlstore.model.codec import digest
from tlstore.model.dialects.base import ERROR_PREFIX, Block, Media, Node, is_json, joined
from tlstore.model.dialects.parsing import CHAT, Parsed, parse
from tlstore.model.dialects.views import readable

LONGEST_CALL_ID = 40  # that OpenAI takes


def _note(label: str, text: str | None = None) -> str:
    return f"[{label}: {text}]" if text else f"[{label}]"


def _text_part(text: str) -> Node:
    return {"type": "text", "text": text}


def _media_part(media: Media) -> Node:
    """An image that any provider can load, or else a note."""
    if media.kind == "image" and media.data:
        media_type = media.media_type or ("image/jpeg" if media.data.startswith(("/9j", "_9j")) else "image/png")
        data = media.data.replace("-", "+").replace("_", "/")  # Google's SDK writes the URL-safe alphabet
        return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}
    if media.kind == "image" and media.url and media.url.startswith(("http://", "https://")):
        return {"type": "image_url", "image_url": {"url": media.url}}
    return _text_part(_note(media.kind, media.name or media.url or media.media_type))


def _arguments(value: object) -> str:
    if isinstance(value, str) and value.lstrip().startswith("{") and is_json(value):
        return value
    return json.dumps(value if isinstance(value, dict) else {"input": value} if value else {}, ensure_ascii=False)


class Conversion:
    """Converts bodies in order, into `messages`. `held` follows the held calls to their new ids."""

    def __init__(self, bodies: list[Node], held: Collection[str]) -> None:
        self.messages: list[Node] = []
        self.held = set(held)
        self.call_ids: list[str] = []
        self._waiting: list[tuple[Block, str]] = []  # calls without a result yet, and their ids in chat
        self._made: Counter[bytes] = Counter()
        self._after_results: list[Node] = []  # parts that only a user's message can carry
        self._response: Node | None = None  # the assistant message that further output joins
        for body in bodies:
            self._add(parse(body))
        self._flush()

    def _add(self, parsed: Parsed) -> None:
        for block in parsed.blocks:
            if block.kind in ("unknown", "reference") or (block.kind == "compaction" and not block.value):
                what = "an encrypted compaction" if block.kind == "compaction" else parsed.describe(block)
                raise Unsupported(f"{what} cannot be converted to chat; archive past it, or read without `dialect`")
        if parsed.is_bookkeeping() or (parsed.role is None and not parsed.of("text") and not parsed.of("media")):
            return
        if parsed.role not in (None, "user", "assistant", "tool", "system", "developer"):
            raise Unsupported(f"chat has no role {parsed.role!r:.40}; read without `dialect`")
        if parsed.role != "assistant":
            self._response = None
        if parsed.role == "tool" and CHAT.is_standard(parsed.body) and self._take_call(parsed.blocks[0], exact=True):
            self.messages.append(parsed.body)
            return
        for block in parsed.of("result"):
            self._add_result(parsed, block)
        if parsed.role == "tool":
            return
        if self._response is None:
            self._flush()
        if CHAT.is_standard(parsed.body):
            for block in parsed.of("call"):
                self._waiting.append((block, id := block.id or ""))
                self.call_ids.append(id)
            self.messages.append(parsed.body)
            self._response = None
        elif parsed.role == "assistant":
            self._add_output(parsed)
        else:
            self._add_input(parsed)

    def _add_input(self, parsed: Parsed) -> None:
        self.messages += [{"role": "system", "content": block.value} for block in parsed.of("instruction")]
        self._add_summaries(parsed)
        if parts := self._parts(parsed, parsed.blocks):
            role = "user" if parsed.role in (None, "user") else "system"
            is_text = role == "system" or all("text" in part for part in parts)
            self.messages.append({"role": role, "content": self._text(parts, "the instructions") if is_text else parts})

    def _parts(self, parsed: Parsed, blocks: list[Block]) -> list[Node]:
        parts = []
        for block in blocks:
            if block.kind == "media" and (text := parsed.dialect.document_text(block.node)):
                parts.append(_text_part(_note(f"document {block.value.name or ''}".rstrip(), text)))
            elif block.kind == "media":
                parts.append(_media_part(block.value))
            elif block.kind == "text" and block.value.strip():
                parts.append(_text_part(block.value))
            elif block.kind == "hosted_call":
                parts.append(_text_part(_note(f"called {block.name or 'a hosted tool'}", readable(block.value))))
            elif block.kind in ("hosted_result", "other") and (text := readable(block.value)):
                parts.append(_text_part(_note("result" if block.kind == "hosted_result" else "context", text)))
        return parts

    def _text(self, parts: list[Node], source: str) -> str:
        """The text of some parts. Their images wait for the next place where a user's message may stand."""
        if images := [part for part in parts if "text" not in part]:
            self._after_results += [_text_part(_note(f"images from {source}")), *images]
        return joined(part.get("text") for part in parts)

    def _flush(self) -> None:
        if self._after_results:
            self.messages.append({"role": "user", "content": self._after_results})
            self._after_results = []

    def _add_summaries(self, parsed: Parsed) -> None:
        for block in parsed.of("compaction"):
            self.messages.append({"role": "user", "content": _note("summary of the conversation so far", block.value)})
            self._response = None

    def _add_output(self, parsed: Parsed) -> None:
        self._add_summaries(parsed)
        text = self._text(self._parts(parsed, parsed.blocks), "the assistant")
        calls = [self._call(block) for block in parsed.of("call")]
        if not text and not calls:
            return
        if self._response is None:
            self._response = {"role": "assistant", "content": None}
            self.messages.append(self._response)
        self._response["content"] = joined((self._response["content"], text)) or None
        if calls:
            self._response.setdefault("tool_calls", []).extend(calls)

    def _call(self, block: Block) -> Node:
        arguments, id = _arguments(block.value), block.id
        if not id or block.by_name:
            # From the call and how often it has come before, so that appending changes no earlier id.
            key = digest([id, block.name, arguments])
            self._made[key] += 1
            id = f"call_{digest([key.hex(), self._made[key]]).hex()[:24]}"
            if block.id in self.held:
                self.held.add(id)
        self._waiting.append((block, id))
        self.call_ids.append(id)
        return {"id": id, "type": "function", "function": {"name": block.name, "arguments": arguments}}

    def _take_call(self, result: Block, exact: bool = False) -> str | None:
        """The chat id of the call that a result answers, which then waits no longer."""
        found = [(call, id) for call, id in self._waiting if (id if exact else call.id) == result.id]
        if not found and not exact:
            by_name = [entry for entry in self._waiting if result.by_name or entry[0].by_name]
            found = [entry for entry in by_name if result.name in (entry[0].name, "")]
        if not found:
            return None
        self._waiting.remove(found[0])
        return found[0][1]

    def _add_result(self, parsed: Parsed, block: Block) -> None:
        result, id = parsed.dialect.result(block), self._take_call(block)
        extras = [item for item in parsed.dialect.output_blocks(block) if item.kind in ("media", "other")]
        text = joined((result.text, self._text(self._parts(parsed, extras), f"call {id or result.call_id}")))
        if result.is_error and not text.startswith(ERROR_PREFIX):
            text = ERROR_PREFIX + text
        if id is None:  # chat takes one result a call
            self._after_results.append(_text_part(_note(f"further result of call {result.call_id}", text)))
        else:
            self.messages.append({"role": "tool", "tool_call_id": id, "content": text})
