"""What every screen shares: reading its address, and filling in its template."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup, escape
from starlette.responses import HTMLResponse

import tlstore
from tlstore.ui import formats

_Row = TypeVar("_Row", tlstore.SessionSummary, tlstore.SearchHit, tlstore.QueueEntry)
# The fields that place a row in its order, each with its type.
Fields = Mapping[str, Callable[[Any], object]]


class Query(NamedTuple):
    """One request: the store, the path that all addresses start with, and the parameters. An empty one is absent."""

    repo: tlstore.SessionRepository
    root: str
    parameters: dict[str, str]

    def get(self, name: str) -> str | None:
        return self.parameters.get(name) or None

    def number(self, name: str) -> int:
        text = self.get(name) or "0"
        if not (text.isdecimal() and len(text) < 19):
            raise tlstore.InvalidInput(f"{name} must be a whole number")
        return int(text)

    def chat(self) -> tlstore.DurableSession:
        return self.repo.durable(self.get("id") or "", create=False)

    def cursor(self, kind: type[_Row], fields: Fields) -> _Row | None:
        """The row that the page starts after, with those of its fields that `page_of` put in the address."""
        if (text := self.get("cursor")) is None:
            return None
        try:
            given = {name: fields[name](value) for name, value in zip(fields, json.loads(text), strict=True)}
        except (ValueError, TypeError, OverflowError, RecursionError):
            raise tlstore.InvalidInput("the address has a broken cursor; go back to the first page") from None
        return kind._make(map(given.get, kind._fields))

    def url(self, screen: str, /, **changes: object) -> Markup:
        """The address of a screen, with this request's parameters and some changes."""
        return url(screen, **self.parameters | changes)


def page_of(rows: list[_Row], size: int, fields: Fields) -> tuple[list[_Row], str | None]:
    """From a read of one row more than `size`: the page, and the next page's `cursor` if there is one."""
    return rows[:size], json.dumps([getattr(rows[size - 1], name) for name in fields]) if len(rows) > size else None


def latest_revision(repo: tlstore.SessionRepository) -> int:
    """What a page of the whole store waits after. Ask before reading it, so that no change is missed."""
    return max((one.revision for one in repo.list(limit=1)), default=0)


def url(screen: str, /, **parameters: object) -> Markup:
    """An address relative to the root. It is not masked, or it would name another session."""
    query = urlencode({name: value for name, value in parameters.items() if value not in (None, "")})
    return escape(f"{screen}?{query}" if query else screen)


def _masked(value: object) -> object:
    """Whatever a template prints is masked, and then escaped, unless it is markup that was made here."""
    return value if isinstance(value, Markup) else tlstore.mask(str(value))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tlstore.ui"),
    autoescape=True,
    auto_reload=False,
    finalize=_masked,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.globals["url"] = url
_TEMPLATES.filters |= formats.FILTERS


def render(query: Query, template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    html = _TEMPLATES.get_template(f"{template}.html").render(query=query, **values)
    return HTMLResponse(html.encode(errors="replace"), status)
