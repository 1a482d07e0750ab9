"""The parts of a message that have an address of their own: a long text, and an attachment."""

import mimetypes
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote

from starlette.responses import Response

import tlstore
from tlstore.ui import formats
from tlstore.ui.pages import Query, render

# The types that a browser can only draw or play. Any other, SVG and HTML included, is a download.
ELEMENTS = {
    **{f"image/{kind}": "img" for kind in ("png", "jpeg", "gif", "webp", "avif")},
    **{f"audio/{kind}": "audio" for kind in ("mpeg", "mp3", "wav", "ogg", "flac")},
    **{f"video/{kind}": "video" for kind in ("mp4", "webm")},
}
_PIECE = 100_000


def texts(entry: tlstore.TranscriptEntry) -> Iterator[str]:
    """An entry's reasoning, its content, and then the arguments of each call."""
    yield entry.reasoning
    yield entry.content or entry.placeholder
    yield from (formats.readable(call.arguments) for call in entry.tool_calls)


def _entries(query: Query) -> list[tlstore.TranscriptEntry]:
    return query.chat().transcript(around=query.get("entry") or "", limit=1)


def _download(data: bytes, name: str) -> Response:
    disposition = f"attachment; filename*=UTF-8''{quote(name[-200:], safe='', errors='replace')}"
    return Response(data, headers={"Content-Disposition": disposition}, media_type="application/octet-stream")


def text(query: Query) -> Response:
    """One of a message's `texts`, a piece at a time, since a browser takes seconds to lay out megabytes."""
    found = [text for entry in _entries(query) for text in texts(entry)]
    if (index := query.number("text")) >= len(found):
        raise tlstore.NotFound("the message has no such text")
    whole = found[index]
    if query.get("download"):
        return _download(whole.encode(errors="replace"), "message.txt")
    pieces = max(1, -(-len(whole) // _PIECE))
    piece = min(query.number("piece"), pieces - 1)
    shown = whole[piece * _PIECE : (piece + 1) * _PIECE]
    return render(query, "text", text=shown, length=len(whole), piece=piece, pieces=pieces)


def attachment(query: Query) -> Response:
    listed, index = [one for entry in _entries(query) for one in entry.attachments], query.number("index")
    if index >= len(listed):
        raise tlstore.NotFound("the message has no such attachment")
    found, data = listed[index], query.chat().attachment(query.get("entry") or "", index)
    if found.media_type in ELEMENTS:
        return Response(data, media_type=found.media_type)
    with suppress(UnicodeDecodeError):
        data = tlstore.mask(data.decode()).encode()
    return _download(data, found.name or found.kind + (mimetypes.guess_extension(found.media_type or "") or ""))
