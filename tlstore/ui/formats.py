"""Stored values as text and as HTML. Whatever is cut is masked first, since half a credential is not recognised."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markupsafe import Markup

import tlstore


def is_link(address: str | None) -> bool:
    return (address or "")[:8].lower().startswith(("http://", "https://", "mailto:"))


def _anchor(address: object) -> Markup:
    """Only a web or mail address can be followed. Any other, such as a file's path, shows when pointed at."""
    if is_link(address := tlstore.mask(str(address))):
        return Markup('<a href="{}" target="_blank" rel="noopener noreferrer">').format(address)
    return Markup('<a title="{}">').format(address[:300])


class _Renderer(RendererHTML):
    def text(self, tokens: Sequence[Token], index: int, *_: Any) -> str:
        """An escape or an entity may have kept a credential from being recognised."""
        return escapeHtml(tlstore.mask(tokens[index].content)).replace("\n", "<br>")

    def link_open(self, tokens: Sequence[Token], index: int, *_: Any) -> str:
        return str(_anchor(tokens[index].attrs["href"]))

    def image(self, tokens: Sequence[Token], index: int, *_: Any) -> str:
        """A link, since loading an image would tell its host what is being read."""
        return f"{_anchor(tokens[index].attrs['src'])}[image] {self.text(tokens, index)}</a>"

    def td_open(self, tokens: Sequence[Token], index: int, *_: Any) -> str:
        """The page's policy allows no `style` attribute."""
        side = str(tokens[index].attrs.get("style", "left")).removeprefix("text-align:")
        return f'<{tokens[index].tag} class="{side}">'

    th_open = td_open


# A reference could repeat one long address thousands of times. The rule for newlines drops a pasted text's indents.
_MARKDOWN = MarkdownIt("js-default", renderer_cls=_Renderer).disable(["reference", "newline"])
# A table's short rows are filled up, so a little text can make very many cells.
_MOST_CELLS = 20_000
_MARKS = re.compile(r"\*\*|`|(?<!\S)#{1,6} ")


@lru_cache(maxsize=512)
def markdown(text: str) -> Markup:
    """HTML of masked text. Tags stay text."""
    rows = text.split("\n")
    if len(rows) * max(row.count("|") for row in rows) > _MOST_CELLS:
        return Markup("<pre>{}</pre>").format(text)
    return Markup(str(_MARKDOWN.render(text)))


def readable(value: object) -> str:
    """A call's arguments, a question or notes, masked: a line for each key, with strings as they read."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    value = tlstore.mask(value)
    if not isinstance(value, dict):
        return "" if value is None else _as_text(value)
    return "\n".join(f"{key}: {_as_text(item)}" for key, item in value.items())


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def line(text: str, length: int = 160) -> str:
    text = tlstore.mask(text)
    words = " ".join(text[: length * 4].split())
    return words if len(words) <= length and len(text) <= length * 4 else words[: length - 1] + "…"


def plain(text: str) -> str:
    """A preview without the commonest Markdown."""
    return _MARKS.sub("", line(text))


def name(session: tlstore.SessionSummary) -> str:
    return line(session.title or session.id.removeprefix(f"{session.parent_id}/"))


def marked(snippet: str, query: str) -> Markup:
    """A hit's snippet as `plain` text, with the query's words marked in any case or accent."""
    if not _MARKS.search(query):
        snippet = tlstore.mask(_MARKS.sub("", snippet))
    words = {_unaccented(word.strip("\"'.,;:!?") or word) for word in query.split()}
    pattern = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    html, end = Markup(), 0
    for found in re.finditer(pattern, _unaccented(snippet), flags=re.IGNORECASE):
        html += Markup("{}<mark>{}</mark>").format(snippet[end : found.start()], snippet[found.start() : found.end()])
        end = found.end()
    return html + snippet[end:]


def _unaccented(text: str) -> str:
    """Each character stays in its place."""
    forms = ((character, unicodedata.normalize("NFD", character)) for character in text)
    return "".join(form[0] if unicodedata.combining(form[-1]) else character for character, form in forms)


def label(field: str) -> str:
    """The name of a usage field, as words."""
    return line(field, 60).replace("_", " ").replace(".", ": ")


def when(seconds: float, precise: bool = False) -> Markup:
    """A local time, as briefly as today allows. It is whole when pointed at."""
    try:
        moment, now = datetime.fromtimestamp(seconds), datetime.now()
    except (ValueError, OverflowError, OSError):
        return Markup("{:g}").format(seconds)
    day = "" if moment.date() == now.date() else f"{moment.day} {moment:%b}"
    day += "" if moment.year == now.year else f" {moment.year}"
    clock = f"{moment:%H:%M:%S}" if precise else f"{moment:%H:%M}"
    return Markup('<time title="{:%Y-%m-%d %H:%M:%S}">{}</time>').format(moment, f"{day}, {clock}" if day else clock)


def number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.6f}".rstrip("0").rstrip(".")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (counted, is_link, label, line, markdown, marked, name, number, plain, readable, when, tlstore.mask)
}
